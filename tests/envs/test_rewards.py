"""Reward models' bounds, and the user's rewards: slow ones, async ones and broken ones."""

import asyncio
import random
import re
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import peft
import pytest
import transformers
from helpers import fit, hf_model, job, launch, metrics, same_weights, sums, untimed
from pytest import approx

from nanorl import train
from nanorl.compute import Compute
from nanorl.config import Config
from nanorl.envs.episodes import environments, take_turns
from nanorl.envs.graders import task_reward
from nanorl.envs.rewards import call_each, load_rewards, score, style_parts, style_reward
from nanorl.errors import UserError
from nanorl.text.tokenizer import read_tokenizer, write_tokenizer


def test_a_reward_models_scores_are_clamped_only_if_asked(fresh, capsys):
    judge, folder = hf_model("judge", "llama", "SequenceClassification", num_labels=1)
    judge.score.weight.data *= 100
    judge.save_pretrained(folder)
    scores = {}
    for clip in ("--reward-clip 3", "--reward-clip 10", ""):
        fit(job("grpo", fresh), "--reward judge --steps 2 --lr 0", clip, f"--out out{len(scores)}")
        scores[clip] = [sample["rewards"]["judge"] for sample in metrics(f"out{len(scores)}", "samples.jsonl")]
        assert capsys.readouterr().out.count("--reward-clip") == bool(clip)
    usual, wider, raw = scores.values()
    assert max(map(abs, raw)) > 10
    assert usual == approx([min(max(x, -3), 3) for x in raw]) and wider == approx([min(max(x, -10), 10) for x in raw])


def test_a_reward_model_scores_no_chat_beyond_its_context(fresh):
    hf_model("judge", "llama", "SequenceClassification", num_labels=1, max_position_embeddings=64)
    assert fit(job("grpo", fresh), "--reward judge --steps 1")
    with pytest.raises(UserError, match=r"the reward judge: a chat has \d+ tokens, but its context has 64"):
        fit(job("grpo", fresh), "--reward judge --steps 1 --max-new-tokens 64 --out long")


def sleeper(kind, seconds):
    """A reward, and the most calls that it has seen in flight."""
    flight = {"now": [], "most": 0, "threads": set()}

    def enter():
        flight["now"].append(1)
        flight["most"] = max(flight["most"], len(flight["now"]))
        flight["threads"].add(threading.current_thread())

    def plain(completion, row):
        enter()
        time.sleep(seconds())
        return flight["now"].pop() * len(completion)

    async def coroutine(completion, row):
        enter()
        await asyncio.sleep(seconds())
        return flight["now"].pop() * len(completion)

    return {"plain": plain, "async": coroutine}[kind], flight


@pytest.mark.parametrize("kind, workers", [("async", None), ("instance", None), ("plain", 32)])
def test_32_rewards_run_at_once(kind, workers):
    """Each waits at a barrier until all have begun."""
    threads, tasks = threading.Barrier(32, timeout=60), asyncio.Barrier(32)

    def plain(completion, row):
        threads.wait()
        return len(completion)

    async def coroutine(completion, row):
        await asyncio.wait_for(tasks.wait(), 60)
        return len(completion)

    class Instance:
        async def __call__(self, completion, row):
            return await coroutine(completion, row)

    reward = {"plain": plain, "async": coroutine, "instance": Instance()}[kind]
    assert call_each(reward, ["x" * n for n in range(32)], [{}] * 32, workers) == list(range(32))


@pytest.mark.parametrize("kind, workers, most", [("plain", None, 1), ("plain", 3, 3), ("async", 3, 3), ("async", 1, 1)])
def test_workers_bound_the_calls_in_flight(kind, workers, most):
    reward, flight = sleeper(kind, lambda: 0.03)
    call_each(reward, [""] * 8, [{}] * 8, workers)
    assert flight["most"] == most and (flight["threads"] == {threading.main_thread()}) == (workers is None)


def test_the_order_in_which_calls_finish_changes_nothing(fresh):
    flags = dict(algo="grpo", model=fresh, data=sums(), batch_size=4, lr=1e-3, max_new_tokens=6, group_size=4)
    for out, workers in [("plain", None), ("async", None), ("plain", 5)]:
        reward, _ = sleeper(out, lambda: random.random() / 200)
        train.fit(
            **flags, reward=lambda *args, reward=reward: reward(*args), reward_workers=workers, out=f"{out}{workers}"
        )
    train.fit(**flags, reward=sleeper("async", lambda: random.random() / 200)[0], out="many")
    assert all(same_weights("plainNone", out) for out in ("asyncNone", "plain5", "many"))
    assert untimed("plainNone") == untimed("plain5")


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_reward_may_fill_the_same_dict_at_each_call(kind):
    result = {}

    def plain(completion, row):
        result["reward"] = len(completion)
        return result

    async def coroutine(completion, row):
        return plain(completion, row)

    reward = {"plain": plain, "async": coroutine}[kind]
    assert call_each(reward, ["x" * n for n in range(64)], [{}] * 64) == [{"reward": n} for n in range(64)]


def test_environments_may_share_the_lists_and_dicts_that_they_return():
    class Echo:
        messages, details = [{"role": "user"}], {}

        def step(self, reply):
            self.messages[0]["content"], self.details["length"] = reply, len(reply)
            return self.messages, 0, False, self.details

    outcomes = take_turns([(Echo(), reply, {}) for reply in ("a", "bb")], None)
    assert [(o.messages[0]["content"], o.numbers["length"]) for o in outcomes] == [("a", 1), ("bb", 2)]


def test_an_environment_itself_is_never_copied():
    class Logging(NamedTuple):
        log: list

        def step(self, reply):
            self.log.append(reply)
            return [], 0, True

    log = []
    with environments(lambda row: Logging(log), [{}], None) as (env,):
        take_turns([(env, "a", {})], None)
    assert log == ["a"]


def test_async_rewards_keep_one_loop_even_where_a_notebooks_is_running():
    gate = asyncio.Semaphore(2)  # like a client, it is tied to the first loop that waits on it

    async def reward(completion, row):
        async with gate:
            return await asyncio.sleep(0.001, 1)

    async def cell():
        return [call_each(reward, [""] * 8, [{}] * 8) for _ in range(2)]

    assert asyncio.run(cell()) == [[1] * 8] * 2


@pytest.mark.parametrize("kind, workers", [("def", ""), ("def", "--reward-workers 4"), ("async def", "")])
@pytest.mark.parametrize("body, cause", [("{}['k']", "KeyError: 'k'"), ("exit(0)", "SystemExit: 0")])
def test_a_reward_that_raises_shows_the_users_traceback(fresh, kind, workers, body, cause):
    flags = job("grpo", fresh), workers
    Path("reward.py").write_text(f"from sys import exit\ndef inner():\n    {body}\n{kind} vowels(*_):\n    inner()\n")
    with pytest.raises(UserError, match=f"the reward vowels: on the row .*{cause}") as error:
        fit(*flags)
    assert re.findall(r'File ".*?(\w+.py)", line (\d+)', str(error.value))[:2] == [
        ("reward.py", "5"),
        ("reward.py", "3"),
    ]


POOLED = """import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from neighbour import WEIGHT

def count(text):
    return WEIGHT * len(text)

def by(method):
    def reward(completion, row, pools={}):
        if not pools:
            pools[method] = ProcessPoolExecutor(1, multiprocessing.get_context(method))
        return pools[method].submit(count, completion).result()
    return reward

forked, spawned = by("fork"), by("spawn")
"""


@pytest.mark.slow
def test_a_rewards_file_imports_its_neighbour_and_uses_process_pools(fresh):
    Path("mine").mkdir()
    Path("mine/neighbour.py").write_text("WEIGHT = 3\n")
    for name in ("pooled", "code"):  # the second is also a module of Python's
        Path(f"mine/{name}.py").write_text(POOLED)
    rewards = "--reward mine/pooled.py:forked mine/pooled.py:spawned mine/code.py:forked"
    launch(job("grpo", fresh), rewards, "--steps 1 --out out")
    for sample in metrics(name="samples.jsonl"):
        assert list(sample["rewards"].values())[1:] == [3 * len(sample["reply"])] * 3


@pytest.mark.parametrize("lora", [0, 2])
def test_a_reward_model_opens_elsewhere_and_drives_a_run(fresh, lora):
    base = hf_model("model", "qwen2")[1]
    write_tokenizer(base, replace(tokenizer := read_tokenizer(base), template="!" + tokenizer.template))
    fit(job("reward", base), f"--steps 3 --lora-rank {lora} --out judge")
    fit(job("grpo", fresh), "--steps 1 --reward judge/model style")
    judges = [transformers.AutoModelForSequenceClassification.from_pretrained("judge/model")]
    if lora:
        bare = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        judges.append(peft.PeftModel.from_pretrained(bare, "judge/adapter"))
    for sample in metrics(name="samples.jsonl"):
        assert sample["reward"] == approx(sum(sample["rewards"][name] for name in ("vowels", "model", "style")))
    chat = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2."}]
    ids = transformers.AutoTokenizer.from_pretrained("judge/model").apply_chat_template(chat, return_tensors="pt")
    (ours,) = score(load_rewards(Config(reward=("judge",)), Compute(), {}, {}, {}), ["2."], [{"prompt": "1+1"}])
    theirs = [judge(ids["input_ids"]).logits.item() for judge in judges]
    assert theirs == approx([ours["judge"]["reward"]] * len(judges), abs=1e-5)
    assert {"reward/model", "reward/style"} < metrics()[0].keys()


def test_the_style_and_task_rewards():
    assert style_reward("short", {}) == -0.5
    assert style_reward("<think>" + "x" * 30 + "</think>one two three four", {}) == 1.75
    assert style_parts("a</think>b</think>") == dict(length=-0.5, think_length=-0.5, one_think=-0.25, repetition=0)
    assert style_parts("a b c a b c")["repetition"] == style_parts("我爱你我爱你")["repetition"] == -0.25
    assert style_parts("la " * 50)["repetition"] == -0.5
    row = {"words": ["snow", "star"], "answer": "star"}
    assert [task_reward(text, row) for text in ('"Star."', "snow star", "snow", "stars")] == [1, 0, 0, 0]


@pytest.mark.parametrize("body, cause", [("1 / 0", "ZeroDivision"), ("float('nan')", "nan"), ("'1'", "not a number")])
def test_a_broken_reward_stops_the_run_with_the_row_and_the_reply(fresh, body, cause):
    flags = job("grpo", fresh)
    Path("reward.py").write_text(f"def vowels(completion, row):\n    return {body}\n")
    with pytest.raises(UserError, match=f'the reward vowels: on the row .*"prompt".* and the reply .*{cause}'):
        fit(flags)
