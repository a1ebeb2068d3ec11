"""A signal or an error in the middle of a step loses no finished step, and never saves half of one."""

import itertools
import os
import re
import shlex
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import VOWELS, fit, job, launch, metrics, same_weights, start, untimed, wait_until
from safetensors.torch import load_file

import train
from nanorl.checkpoint import TREES, checkpoints, step_of
from nanorl.errors import UserError


def said():
    return Path("log.txt").read_text()


def saved(out="out"):
    return [step_of(path) for path in checkpoints(Path(out))]


def reward_that(does):
    """Rewrite the job's reward, so that it runs this line first. `steps` is the number of steps logged."""
    Path("reward.py").write_text(
        "import multiprocessing, os, signal, time\nfrom pathlib import Path\n"
        + VOWELS.replace(
            "    return",
            "    steps = sum(log.read_text().count('\\n') for log in Path().glob('out/metrics.jsonl'))\n"
            f"    {does}\n    return",
        )
    )


@pytest.mark.parametrize("number, ranks", [(signal.SIGINT, 0), (signal.SIGTERM, 2)])
def test_a_signal_saves_and_prints_the_command(fresh, number, ranks):
    flags = f"{job('dpo', fresh)} --steps 100000 --save-every 0"
    process = start(flags, ranks=ranks)
    wait_until(lambda: "step 3/" in said())
    process.send_signal(number)
    assert process.wait(60) != 0
    (out,) = Path("runs").iterdir()
    last = len(metrics(out))
    assert saved(out) in ([last], [last - 1, last])
    assert set(re.findall(r"Saved step (\d+)\. To resume:", said())) == {str(step) for step in saved(out)}
    command = said().split(f"Saved step {last}. To resume:\n")[1].splitlines()[0]
    assert command.endswith(f"train.py {flags} --out {out}")
    assert shlex.split(command)[0] == ("torchrun" if ranks else "python")


def test_a_step_that_outlasts_the_kill_loses_no_finished_step(fresh):
    """Rank 1 is stuck in its reward, and rank 0 in a collective, where no signal handler can run."""
    flags = job("grpo", fresh) + " --save-every 0"
    reward_that("if steps == 2 and os.environ['RANK'] == '1': time.sleep(2); Path('stuck').touch(); time.sleep(300)")
    agent = start(flags, "--out out", ranks=2)
    wait_until(Path("stuck").exists)
    workers = psutil.Process(agent.pid).children()
    agent.terminate()
    try:
        wait_until(lambda: "Saved step 2. To resume:" in said(), 25)
    finally:
        for worker in workers:
            worker.kill()
    agent.wait(60)
    assert saved() == [2]
    job("grpo", fresh)
    fit(flags)
    for ours, theirs in zip(untimed("out"), fit(flags, "--out whole"), strict=True):
        assert ours["reward"] == theirs["reward"] and ours["kl"] == pytest.approx(theirs["kl"], rel=1e-2)


def test_a_second_ctrl_c_abandons_the_step(fresh):
    flags = job("grpo", fresh)
    reward_that("if steps == 2: Path('stuck').touch(); time.sleep(300)")
    process = start(flags, "--out out")
    wait_until(Path("stuck").exists)
    for expected in ("Stopping", "Saved step 2"):
        process.send_signal(signal.SIGINT)
        wait_until(lambda expected=expected: expected in said())
    assert process.wait(60) == 130 and saved() == [2] and "Traceback" not in said()


def interrupt():
    signal.raise_signal(signal.SIGTERM)


def run_out_of_memory():
    torch.empty(2**58)


# PPO computes four gradients a step, so 8 is the last before step 3 changes anything, and 9 the first after.
@pytest.mark.parametrize(
    "trouble, call, kept",
    [(interrupt, 0, [1]), (interrupt, 8, [2, 3]), (interrupt, 9, [2, 3]), (interrupt, 11, [2, 3])]
    + [
        (run_out_of_memory, 0, []),
        (run_out_of_memory, 8, [2]),
        (run_out_of_memory, 9, [2]),
        (run_out_of_memory, 11, [2]),
    ],
)
def test_only_whole_steps_are_saved(fresh, trouble, call, kept, monkeypatch):
    flags, calls, real = job("ppo", fresh) + " --steps 4 --max-drift inf", itertools.count(), train.gradient_
    monkeypatch.setattr("nanorl.checkpoint.KEEP", 9)
    fit(flags, "--out whole --save-every 1")

    def gradient_(*args):
        means = real(*args)
        if next(calls) == call:
            trouble()
        return means

    def slow_sync(path):
        time.sleep(0.03)  # an update that did not wait for the save would get in first

    monkeypatch.setattr(train, "gradient_", gradient_)
    monkeypatch.setattr("nanorl.checkpoint.sync", slow_sync)
    with pytest.raises(SystemExit if trouble is interrupt else RuntimeError):
        fit(flags)
    assert saved() == kept
    for path, tree in itertools.product(checkpoints(Path("out")), TREES):
        ours, theirs = (load_file(f"{out}/checkpoints/{path.name}/{tree}.safetensors") for out in ("out", "whole"))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    fit(flags)
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")


def test_a_reward_that_fails_loses_no_finished_step(fresh):
    flags = job("ppo", fresh)
    fit(flags, "--out whole")
    reward_that("assert steps < 2")
    with pytest.raises(UserError, match="AssertionError"):
        fit(flags)
    assert os.listdir("out/checkpoints") == ["step-000002"]
    fit(job("ppo", fresh))
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")


def test_a_rank_that_dies_loses_no_finished_step(fresh):
    flags = job("grpo", fresh)
    reward_that("if steps == 2 and os.environ['RANK'] == '1': time.sleep(1); os.kill(os.getpid(), signal.SIGKILL)")
    assert "Saved step 2" in launch(flags, "--out out", ranks=2, code=1) and saved() == [2]


def test_a_reward_may_use_alarms_and_terminate_its_own_processes(fresh, capfd):
    flags = job("grpo", fresh) + " --batch-size 1 --group-size 2 --steps 2"
    reward_that(
        "signal.signal(signal.SIGALRM, lambda *_: None); signal.raise_signal(signal.SIGALRM); "
        "fork = multiprocessing.get_context('fork'); up = fork.Event(); "
        "child = fork.Process(target=lambda: (up.set(), time.sleep(5))); "
        "child.start(); up.wait(); child.terminate(); child.join(); assert child.exitcode == -signal.SIGTERM"
    )
    assert len(fit(flags)) == 2 and saved() == [2]
    assert "Stopping" not in "".join(capfd.readouterr())
