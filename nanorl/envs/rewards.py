"""Rewards. Each is `fn(completion, row) -> float | None`, or a reward model, and they add up."""

import copy
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from nanorl.compute import Compute
from nanorl.config import Config, Rollouts
from nanorl.envs.calls import Call, CallInfo, call_all
from nanorl.envs.checkers import math_rewards, number_reward, task_reward
from nanorl.errors import require
from nanorl.forward import forward, scores
from nanorl.io.files import load_function
from nanorl.io.terminal import blame, say
from nanorl.losses import IGNORE
from nanorl.model import Model
from nanorl.packing import pack
from nanorl.run import Example
from nanorl.text.chat import scored_sample
from nanorl.text.rows import LEFT_OUT, collecting_remarks, prompt_of, tools_of
from nanorl.text.tokenizer import Tokenizer, decode
from nanorl.weights.configs import is_classifier
from nanorl.weights.hf import Origins, fingerprint, frozen, open_model, read_weights

Reward = Callable[[list[str], list[dict]], list[float | None]]  # the same over many completions and their rows
CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"


def style_parts(completion: str) -> dict[str, float]:
    """minimind's reward for form: a sensible length, one short think block, and no repetition."""
    parts, answer = {"length": 0.5 if 20 <= len(completion.strip()) <= 800 else -0.5}, completion
    if "</think>" in completion:
        reasoning, answer = completion.split("</think>", 1)
        parts["think_length"] = 1.0 if 20 <= len(reasoning.strip()) <= 300 else -0.5
        parts["one_think"] = -0.25 if "</think>" in answer else 0.25
    words = re.findall(rf"[{CJK}]|[^\W{CJK}]+", answer.lower())
    grams = list(zip(words, words[1:], words[2:]))
    return parts | {"repetition": -min(1 - len(set(grams)) / len(grams), 0.5) if grams else 0.0}


def style_reward(completion: str, row: dict) -> float:
    return sum(style_parts(completion).values())


BUILT_IN = {"task": task_reward, "number": number_reward, "style": style_reward}
CHECKERS = ("task", "number", "math")  # these say right or wrong, so their mean is an accuracy


def as_score(value: Any) -> float | None:
    require(value is None or hasattr(value, "__float__"), f"it returned {value!r}, not a number or None")
    return None if value is None else float(value)


def call_each(function: Callable, completions: list[str], rows: list[dict], workers: int | None = None) -> list:
    calls = [Call(CallInfo(row, text), function, (text, copy.deepcopy(row))) for text, row in zip(completions, rows)]
    values = []
    for call, value in zip(calls, call_all(calls, workers)):
        with blame(call.about, Exception):
            values.append(as_score(value))
    return values


def model_reward(model: Model, tokenizer: Tokenizer, compute: Compute, cfg: Rollouts) -> Reward:
    """A classifier's score for each chat, in its own tokens and template, clamped to ±--reward-clip."""
    eager = replace(compute, compiled=False, layout=replace(compute.layout, fixed=False))  # the lengths are unknown
    warn_once, clip = cache(say), cfg.reward_clip or math.inf

    def reward(completions: list[str], rows: list[dict]) -> list:
        replies = [{"role": "assistant", "content": text} for text in completions]
        chats = [row["episode"] if cfg.env else [*prompt_of(row), reply] for reply, row in zip(replies, rows)]
        with collecting_remarks() as remarks:
            groups = [[scored_sample(tokenizer, chat, tools_of(row, chat))] for chat, row in zip(chats, rows)]
        for text in sorted(text for text in remarks if text.startswith(LEFT_OUT)):
            warn_once(f"warning: a reward model scores chats {text}.")
        values = np.zeros(len(groups))
        for batch in pack(groups, eager.layout):
            values[batch.groups] = scores(forward(model, eager, batch)).tolist()
        if (abs(values) > clip).any():
            warn_once(f"warning: a reward model's scores beyond ±{clip:g} are clamped, so they tie. See --reward-clip.")
        return values.clip(-clip, clip).tolist()

    return reward


def names_a_model(spec: str) -> bool:
    built_in_or_file = spec in (*BUILT_IN, *CHECKERS) or ".py:" in spec or spec.endswith(".py")
    return not built_in_or_file and ("/" in spec or Path(spec).is_dir())


def load_rewards(cfg: Config, compute: Compute, functions: dict, origins: Origins, digests: dict) -> dict[str, Reward]:
    """Each reward under the name that it is logged by. `functions` has those that a program passed, by their specs.

    Each reward model adds its fingerprint to `digests`.
    """
    rewards: dict[str, Reward] = {}
    functions, taken = BUILT_IN | functions, {*BUILT_IN, *cfg.reward, cfg.env and "env"}
    for spec in cfg.reward:
        reward: Reward
        if spec == "math":
            reward = math_rewards
        elif spec in functions or ".py:" in spec or spec.endswith(".py"):
            reward = partial(call_each, functions.get(spec) or load_function(spec), workers=cfg.reward_workers)
        else:
            others = f"{', '.join(BUILT_IN)}, math, a folder or FILE.py:fn"
            require(names_a_model(spec), f"--reward {spec} is not one of {others}")
            source = open_model(spec, origins, cfg.model_impl)
            require(is_classifier(source.config), f"--reward {spec} is not a classifier; --algo reward trains one")
            weights = read_weights(source)
            digests[f"--reward {spec}"] = fingerprint(source, weights)
            reward = model_reward(Model(source.arch, frozen(weights, compute)), source.tokenizer, compute, cfg)
        name = Path(spec).name.rpartition(":")[2]
        rewards[spec if name in rewards or name in taken else name] = reward
    require(len(rewards) == len(cfg.reward), "--reward names the same reward twice")
    return rewards


def checkers(rewards: dict[str, Reward]) -> list[str]:
    """The names of the rewards that say right or wrong. A user's own function that is named math is not one."""
    return [name for name in CHECKERS if name in rewards and (name != "math" or rewards[name] is math_rewards)]


def score(rewards: dict[str, Reward], completions: list[str], rows: list[dict], in_reasoning: list[bool]) -> list[dict]:
    """For each completion, its score from each reward that gave one. Checkers see a <think> that the prompt opened."""
    parts: list[dict[str, float]] = [{} for _ in completions]
    opened = ["<think>" * inside + text for text, inside in zip(completions, in_reasoning)]
    for name, reward in rewards.items():
        with blame(f"the reward {name}"):
            values = reward(opened if name in checkers(rewards) else completions, rows)
            for part, value, completion, row in zip(parts, values, completions, rows):
                if value is not None:
                    with blame(CallInfo(row, completion)):
                        require(math.isfinite(value), f"it returned {value}")
                    part[name] = value
    return parts


# ── A record of each episode, as samples.jsonl has it, and the metrics of many ──

Records = list[list[dict]]  # a group for each prompt


def reward_records(tokenizer: Tokenizer, rewards: dict, examples: list[Example], episodes: list, env: bool) -> Records:
    """Rewards get the last reply and the row. With an `env`, the row has the whole conversation as "episode"."""
    records: Records = [[] for _ in examples]
    scored, rows = [], []
    for example, group, its_records in zip(examples, episodes, records):
        for episode in group:
            row, prompt = example.row, example.samples[0].ids.tolist()
            if episode.row:  # the environment wrote the prompt
                row, prompt = episode.row, episode.ids[: np.argmax(np.array(episode.labels) != IGNORE)]
            record = dict[str, Any](group=example.index, example=example.number, prompt=decode(tokenizer, prompt))
            its_records.append(record)
            if episode.left_out:
                record |= dict(reward=None, rewards={}, left_out=episode.left_out)
                continue
            chat = {"episode": prompt_of(row) + episode.messages} if env else {}
            record |= dict(reply=episode.messages[-1]["content"], reward=None, rewards={}, length=len(episode.logprobs))
            record |= dict(finished=not episode.cut_off, truncated=episode.cut_off and not episode.out_of_turns)
            record |= (dict(turns=episode.turns, env=episode.numbers) if env else {}) | chat
            scored.append((record, episode))
            rows.append(row | chat)
    parts = score(rewards, [record["reply"] for record, _ in scored], rows, [e.in_reasoning for _, e in scored])
    for (record, episode), part in zip(scored, parts):
        record["rewards"] = part if episode.reward is None else {"env": episode.reward} | part
        record["reward"] = sum(record["rewards"].values()) if record["rewards"] else None
    return records


def opening_length(chat: list[dict], turns: int) -> int:
    """How many of an episode's messages came before the model's first turn."""
    return [i for i, message in enumerate(chat) if message["role"] == "assistant"][-turns]


def summarise(groups: Records) -> dict:
    """Means over episodes, with reward first."""
    records = [record for record in chain(*groups) if "left_out" not in record]
    columns = {"reward": [record["reward"] for record in records if record["rewards"]]}
    for record in records:
        for name, value in record["rewards"].items():
            columns.setdefault(f"reward/{name}", []).append(value)
        for name, value in record.get("env", {}).items():
            columns.setdefault(f"env/{name}", []).append(value)
    columns |= {"reply_length": [r["length"] for r in records], "cut_off": [not r["finished"] for r in records]}
    columns |= {name: [record[name] for record in records if name in record] for name in ("truncated", "turns")}
    return {name: fmean(column) for name, column in columns.items() if column}


def count_left_out(records: list[dict]) -> int:
    """Count and report the episodes that a server failed to finish. If they are most of the step's, the run stops."""
    causes = Counter(record["left_out"] for record in records if "left_out" in record)
    listed = ", ".join(f"{count} {cause}" for cause, count in causes.items())
    what = f"{causes.total()} of the server's {len(records)} replies are left out: {listed}"
    require(2 * causes.total() <= len(records), f"{what}. See the server's log, and that it has this model")
    if causes:
        say(f"warning: {what}.")
    return causes.total()
