"""A user's code cannot lose, move or hang a run, and a run reports no success that it did not have."""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import VOWELS, brief_model, job, metrics, same_weights, saved, start, sums, untimed, wait_until
from helpers import fit as command

from nanorl.errors import UserError
from nanorl.train import fit

SMALL = dict(algo="grpo", data=sums(), batch_size=2, max_new_tokens=4, group_size=2, steps=2)
WANDER = (
    "import os, tempfile\ndef wander():\n    with tempfile.TemporaryDirectory() as there:\n        os.chdir(there)\n"
)


@pytest.mark.parametrize("kind, workers", [("", ""), ("", "--reward-workers 4"), ("async ", "")])
def test_a_reward_that_changes_the_directory_has_no_effect(fresh, kind, workers):
    flags, here = job("grpo", fresh) + " --eval-data sums.jsonl --keep-best reward --save-every 1", os.getcwd()
    command(flags, "--out plain")
    Path("reward.py").write_text(f"{WANDER}wander()\n{kind}{VOWELS.replace('return', 'wander(); return')}")
    command(flags, workers)
    assert os.getcwd() == here and untimed("out") == untimed("plain") and same_weights("out", "plain")


def test_an_environment_or_a_tokenizer_that_changes_the_directory_has_no_effect(fresh):
    Path("mine.py").write_text(
        f"{WANDER}class Env:\n    def __init__(self, row): wander()\n    def close(self): wander()\n"
        "    def step(self, reply): return wander() or [], len(reply), True\n"
        "def ids(row, tokenizer): return wander() or dict(input_ids=[1, 2], labels=[1, 2])\n"
    )
    for algo, flag in [("grpo", "--env mine.py:Env"), ("sft", "--tokenize-fn mine.py:ids")]:
        assert len(command(job(algo, fresh), flag, "--out", algo)) == 3 and Path(algo, "model").is_dir()


def test_a_signal_saves_in_the_right_place_while_a_reward_is_elsewhere(fresh):
    here = Path.cwd()
    Path("elsewhere").mkdir()

    def reward(completion, row):
        if metrics() and not saved():
            os.chdir("elsewhere")
            signal.raise_signal(signal.SIGTERM)
            wait_until(lambda: saved(here / "out"), 20)
        return len(completion)

    with pytest.raises(SystemExit):
        fit(**SMALL, model=fresh, reward=reward, out="out")
    assert saved() == [1, 2] and not os.listdir("elsewhere")


async def leave():
    sys.exit(0)


async def be_cancelled():
    asyncio.current_task().cancel()
    await asyncio.sleep(9)


@pytest.mark.parametrize("trouble, name", [(leave, "SystemExit"), (be_cancelled, "CancelledError")])
def test_exit_or_a_cancelled_task_inside_gather_is_an_error_like_any(fresh, trouble, name):
    async def reward(completion, row):
        await asyncio.gather(asyncio.sleep(0), *[trouble()] if failing and metrics() else [])
        return len(completion)

    failing = True
    with pytest.raises(UserError, match=f"on the row .*prompt.*{name}"):
        fit(**SMALL, model=fresh, reward=reward, out="out")
    failing = False
    assert saved() == [1] and len(fit(**SMALL, model=fresh, reward=reward, out="out").metrics) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, flags",
    [
        ("async def vowels(*_): await asyncio.to_thread(hang); return 1", ""),
        ("def vowels(*_): hang(); return 1", "--reward-workers 4"),
    ],
)
def test_a_second_ctrl_c_ends_a_run_whose_concurrent_rewards_hang(fresh, function, flags):
    flags = job("grpo", fresh), flags, "--out out"
    hang = "def hang():\n    if Path('out/metrics.jsonl').exists(): Path('stuck').touch(); time.sleep(300)\n"
    Path("reward.py").write_text(f"import asyncio, time\nfrom pathlib import Path\n{hang}{function}\n")
    process = start(*flags)
    try:
        wait_until(Path("stuck").exists)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: "Saved step 1" in Path("log.txt").read_text() and "Stopping" in Path("log.txt").read_text())
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and "Traceback" not in Path("log.txt").read_text()
    finally:
        process.kill()


def test_a_close_that_waits_for_the_step_does_not_hold_up_an_interrupt(fresh, monkeypatch):
    monkeypatch.setattr("nanorl.envs.episodes.GRACE", 0.1)
    released, closing = threading.Event(), threading.Event()

    class Env:
        def __init__(self, row):
            pass

        def step(self, reply):
            raise KeyboardInterrupt

        def close(self):
            closing.set()
            released.wait(60)

    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        fit(**SMALL, model=fresh, env=Env, reward_workers=4)
    assert closing.wait(30) and time.monotonic() - started < 50
    released.set()


def test_a_plain_reward_may_call_asyncio_run_in_a_notebook(fresh):
    def reward(completion, row):
        return asyncio.run(asyncio.sleep(0, result=2))

    async def cell():
        lines = fit(**SMALL, model=fresh, reward=reward).metrics
        return await asyncio.create_task(asyncio.sleep(0, result=lines))

    assert [line["reward"] for line in asyncio.run(cell())] == [2, 2]


def test_a_huge_observation_cuts_the_episode_off_without_being_tokenized(fresh):
    class Env:
        def __init__(self, row):
            pass

        def step(self, reply):
            return [{"role": "user", "content": "x " * 5_000_000}], 1, False

    started = time.process_time()
    flags = SMALL | dict(model=brief_model()[1], max_new_tokens=60, steps=1)
    (line,) = fit(**flags, env=Env).metrics
    assert line["turns"] == line["truncated"] == 1 and time.process_time() - started < 5


# ── No false success ──


def test_a_finished_run_is_not_passed_off_as_one_with_other_settings(fresh):
    flags = dict(model=fresh, data=sums(), lr=1e-4, steps=2, out="out")
    first = fit(**flags)
    for name, value in dict(lr=1e-2, steps=1, weight_decay=0.1).items():
        with pytest.raises(UserError, match=f"already finished.*--{name.replace('_', '-')} changes"):
            fit(**flags | {name: value})
    assert fit(**flags, micro_tokens=99, save_every=1) == first


def test_a_finished_run_refuses_an_edited_reward_and_more_steps_choose_the_best_anew(fresh, capsys):
    flags = job("grpo", fresh) + " --eval-data sums.jsonl --keep-best reward"
    Path("reward.py").write_text("def vowels(completion, row): return 100")
    command(flags, "--steps 1")
    Path("reward.py").write_text("def vowels(completion, row): return 1")
    with pytest.raises(UserError, match="already finished.*reward.py:vowels has changed"):
        command(flags, "--steps 1")
    command(flags, "--steps 2")
    assert json.loads(Path("out/best/best.json").read_text())["value"] == 1 and "anew" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--lr 1e9 --steps 4", "--lr 4e9 --steps 2 --eval-data sums.jsonl"])
def test_a_run_that_ends_diverged_fails_and_exports_nothing(fresh, flags):
    for _ in range(2):
        with pytest.raises(UserError, match="not finite; lower --lr"):
            command(job("sft", fresh), flags)
    assert not Path("out/model").exists()


def test_help_gives_the_reply_length_on_your_own_data(capsys):
    with pytest.raises(SystemExit):
        command("--algo grpo --help")
    assert "By default 1024, or 4096" in " ".join(capsys.readouterr().out.replace("│", " ").split())


@pytest.mark.filterwarnings("error")
def test_help_marks_automatic_defaults_and_gives_no_warning(capsys):
    for flags, default in [("", "automatic"), ("--warmup 7", "7")]:
        with pytest.raises(SystemExit):
            command(flags, "--help")
        said = " ".join(capsys.readouterr().out.replace("│", " ").split())
        assert f"3% of them. (default: {default})" in said and "--warmup INT" in said
