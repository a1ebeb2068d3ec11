"""However a run ends, it saves its last step if it can, never saves half of one, and says how to go on."""

import itertools
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from fake_server import serve
from helpers import (
    PATHS,
    ROOT,
    fit,
    job,
    launch,
    metrics,
    reward_that,
    same_weights,
    saved,
    start,
    untimed,
    wait_until,
    words,
)
from safetensors.torch import load_file

from nanorl import train
from nanorl.errors import UserError
from nanorl.optim import ADAMW, update_
from nanorl.runtime import evaluate as evaluation
from nanorl.weights.checkpoints import checkpoints


def said():
    return Path("log.txt").read_text()


def last_line():
    return said().splitlines()[-1]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("number, ranks", [(signal.SIGINT, 0), slow(signal.SIGHUP, 2)])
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
    line = f"Stopped by {number.name}. To resume from the last saved step, run it again with --out {out}"
    assert line in said() if ranks else last_line() == line and process.returncode == 128 + number


@pytest.mark.parametrize("name", ["SIGTERM", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_every_other_signal_that_asks_for_a_stop_saves_too(fresh, name):
    flags = job("grpo", fresh)
    reward_that(f"if steps == 1: signal.raise_signal(signal.{name})")
    with pytest.raises(SystemExit) as stopped:
        fit(flags)
    assert stopped.value.code == 128 + signal.Signals[name] and saved()[-1] == 2


@pytest.mark.slow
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
    [(interrupt, 0, [1]), (interrupt, 8, [2, 3]), (interrupt, 9, [3]), (interrupt, 11, [3])]
    + [
        (run_out_of_memory, 0, []),
        (run_out_of_memory, 8, [2]),
        (run_out_of_memory, 9, []),
        (run_out_of_memory, 11, []),
    ],
)
def test_only_whole_steps_are_saved(fresh, trouble, call, kept, monkeypatch):
    flags, calls, real = (
        job("ppo", fresh) + " --steps 4 --max-drift inf --group-size 2",
        itertools.count(),
        train.gradient_,
    )
    monkeypatch.setattr("nanorl.weights.checkpoints.KEEP", 9)
    fit(flags, "--out whole --save-every 1")
    saving = threading.Event()

    def gradient_(*args):
        means = real(*args)
        if next(calls) == call:
            trouble()
            assert call != 8 or saving.wait(30)  # or this short step might end before the saving thread wakes
        return means

    def slow_sync(path):
        if path.name == "metrics.jsonl":
            saving.set()
        time.sleep(0.03)  # an update that did not wait for the save would get in first

    monkeypatch.setattr(train, "gradient_", gradient_)
    monkeypatch.setattr("nanorl.runtime.folder.sync", slow_sync)
    with pytest.raises(SystemExit if trouble is interrupt else RuntimeError):
        fit(flags)
    assert saved() == kept
    for path, tree in itertools.product(checkpoints(Path("out")), ("params", "mean", "square")):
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


@pytest.mark.slow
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


# ── The terminal ──


def start_on(output, *parts, **options):
    command, env = [sys.executable, *words(ROOT / "train.py", *parts)], os.environ | PATHS
    return subprocess.Popen(command, stdout=output, stderr=output, env=env, **options)


def logged(steps):
    wait_until(
        lambda: Path("out/metrics.jsonl").exists() and Path("out/metrics.jsonl").read_text().count("\n") >= steps
    )


@pytest.mark.slow
def test_a_reader_that_leaves_stops_nothing_and_ctrl_c_then_saves(fresh):
    """As under `| head`, and under `| tee`, which the same Ctrl-C ends. The reward prints too."""
    flags = job("grpo", fresh)
    reward_that("print('scoring', flush=True)")
    process = start_on(subprocess.PIPE, flags, "--steps 100000 --save-every 0 --out out")
    logged(1)
    process.stdout.close()
    process.stderr.close()
    logged(5)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130 and saved()[-1] == len(metrics()) >= 5


@pytest.mark.slow
@pytest.mark.parametrize("nohup", [False, True])
def test_a_closed_terminal_saves_unless_nohup_says_to_go_on(fresh, nohup):
    ours, theirs = pty.openpty()
    options = dict(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL))
    process = start_on(theirs, job("dpo", fresh), "--steps 150 --save-every 0 --out out", **options)
    logged(2)
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    assert process.wait(120) == (0 if nohup else 129) and saved()[-1] == len(metrics())
    assert (len(metrics()) == 150) == nohup


def test_a_log_that_cannot_be_written_costs_no_training(fresh, capsys):
    flags = job("grpo", fresh)
    fit(flags, "--out whole")
    reward_that("if steps == 1: os.remove('out/metrics.jsonl'); os.symlink('/dev/null/x', 'out/metrics.jsonl')")
    train.main(words(flags, "--out out"))
    assert capsys.readouterr().out.count("metrics.jsonl cannot be written") == 1 and same_weights("out", "whole")
    assert metrics("out", "samples.jsonl") == metrics("whole", "samples.jsonl")


def test_a_program_whose_output_is_closed_or_absent_trains(fresh, monkeypatch):
    with open("closed", "w") as closed:
        pass
    for out, stream in [("closed-run", closed), ("absent-run", None)]:
        monkeypatch.setattr(sys, "stdout", stream)
        assert len(fit(job("sft", fresh), "--out", out)) == 3


def test_a_reward_that_lasts_is_named(fresh, monkeypatch, capsys):
    flags = job("grpo", fresh)
    reward_that(
        "if steps == 1 and row['prompt'] == '4+4' and not Path('slept').exists(): Path('slept').touch(); time.sleep(1)"
    )
    monkeypatch.setattr("nanorl.io.terminal.PATIENCE", 0.5)
    fit(flags, "--batch-size 11 --steps 2")
    assert (
        'Waiting, 0.5 s so far, for your reward or environment, vowels, on the row {"text": "4 and 4'
        in capsys.readouterr().out
    )


@pytest.mark.slow
def test_a_rank_that_hangs_is_waited_for_aloud_and_then_given_up(fresh):
    flags = job("grpo", fresh)
    reward_that("if steps == 2 and os.environ['RANK'] == '1': time.sleep(10)")
    Path("hasty.py").write_text(
        "from datetime import timedelta\nfrom nanorl import train\nfrom nanorl.io import processes as ranks, terminal\n"
        "assert ranks.TRAINING <= timedelta(minutes=30)\n"
        "terminal.PATIENCE, ranks.TRAINING = 2, timedelta(seconds=6)\ntrain.cli()\n"
    )
    launch(flags, "--out out", ranks=2, script=Path("hasty.py"), code=1)
    assert "Rank 0 is waiting, 2 s so far, for the other ranks" in said()
    assert "Rank 1 is waiting, 2 s so far, for your reward" in said()
    assert "error: rank 0 lost touch with another" in said() and "Timed out" in said() and saved() == [2]


# ── Errors ──


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, does, cause",
    [
        ("", "exit()", "SystemExit"),
        ("--wandb test", "return 'high'", "not a number"),
        ("", "raise GeneratorExit('\\x1b[2J')", r"\x1b[2J"),
    ],
)
def test_the_last_line_says_why_and_how_to_go_on(fresh, flags, does, cause):
    flags = job("grpo", fresh), flags
    reward_that(f"if steps == 2: {does}")
    launch(*flags, "--out out", code=1)
    assert saved() == [2] and cause in last_line() and "\x1b[2J" not in said()
    assert last_line().startswith("error: ") and last_line().endswith("run it again with --out out")
    assert "Traceback" not in said() or "return" not in does


def test_a_forks_exit_is_a_failure_and_saves(fresh, algorithms):
    def prepare(run, params, examples, step):
        return sys.exit(0) if step == 2 else train.prepare_rows(run, params, examples, step)

    algorithms["sft"] = replace(algorithms["sft"], prepare=prepare)
    with pytest.raises(SystemExit, match=r"error: exit\(0\) was called. To resume"):
        fit(job("sft", fresh))
    assert saved() == [2]


@pytest.mark.parametrize("step", [1, 2, 4])
def test_an_evaluation_that_fails_loses_no_step_and_is_made_up_for(fresh, step, monkeypatch):
    flags = job("grpo", fresh) + " --steps 4 --eval-every 1 --eval-data sums.jsonl --keep-best reward"
    real = evaluation.held_out_metrics
    fit(flags, "--out whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(evaluation, "held_out_metrics", lambda *args: real(*args) if args[1].step < step else 1 / 0)
        fit(flags)
    assert saved() == [step] and metrics()[-1]["step"] == step
    fit(flags)
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")
    assert metrics("out", "samples.jsonl") == metrics("whole", "samples.jsonl")
    assert Path("out/best/best.json").read_text() == Path("whole/best/best.json").read_text()


def test_an_update_that_fails_halfway_is_never_saved(fresh, algorithms, capsys):
    def update_(params, grads, state, rates, count, cfg):
        return (
            ADAMW.update(params, grads, state, rates, count, cfg) if count < 2 else params.popitem()[1].zero_()[9, 9, 9]
        )

    algorithms["sft"] = replace(algorithms["sft"], optimizer=replace(ADAMW, update=update_))
    with pytest.raises(IndexError):
        fit(job("sft", fresh))
    assert saved() == [] and "step 2 cannot be saved" in capsys.readouterr().out


@pytest.mark.parametrize("every, back, kept", [(2, "its checkpoint of step 2", [2]), (0, "its start", [])])
def test_an_error_between_updates_goes_back_to_the_last_checkpoint(fresh, every, back, kept, monkeypatch, capsys):
    flags, real = job("ppo", fresh) + f" --steps 5 --max-drift inf --save-every {every}", train.gradient_
    fit(flags, "--out whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            train, "gradient_", lambda run, state, *args: 1 / (state.updates - 14) and real(run, state, *args)
        )
        fit(flags)
    said = capsys.readouterr().out
    assert saved() == kept and "step 3 cannot be saved" in said and f"goes back to {back}." in said
    fit(flags)
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")


def test_a_signal_during_the_updates_saves_when_they_end_and_before_the_evaluation_does(fresh, monkeypatch):
    flags = job("ppo", fresh) + " --steps 4 --max-drift inf --eval-every 2 --eval-data sums.jsonl"
    fit(flags, "--out whole")
    real_gradient, real_evaluate, real_step = train.gradient_, evaluation.held_out_metrics, train.end_step_

    def gradient_(run, state, *args):
        if state.updates == 6:
            interrupt()
        return real_gradient(run, state, *args)

    def end_step_(*args):
        time.sleep(0.2)  # a save at this moment would lack the step's metrics
        real_step(*args)

    def evaluate(run, state, *args):
        if state.step:  # torchrun's patience ends here
            wait_until(saved)
            shutil.copytree("out", "killed")
        return real_evaluate(run, state, *args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(train, "gradient_", gradient_)
        patch.setattr(train, "end_step_", end_step_)
        patch.setattr(evaluation, "held_out_metrics", evaluate)
        fit(flags)
    for out in ("out", "killed"):
        assert saved(out) == [2]
        fit(flags, "--out", out)
        assert untimed(out) == untimed("whole") and same_weights(out, "whole")


def test_the_loop_calls_the_algorithms_own_functions(fresh, algorithms):
    """Directly: nothing stands between train.py and them, with a server or without."""
    callers, plain = set(), algorithms["grpo"]

    def noted(function):
        return lambda *args: callers.add(sys._getframe(1).f_code) or function(*args)

    algorithms["grpo"] = replace(
        plain, prepare=noted(plain.prepare), optimizer=replace(ADAMW, update=noted(ADAMW.update))
    )
    with serve("sglang", fresh) as server:
        assert "server_gap" in fit(job("grpo", fresh), server.flags)[-1]
    assert callers == {train.step_.__code__, update_.__code__}
