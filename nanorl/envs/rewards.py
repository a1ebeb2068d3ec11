"""Rewards. Each is `fn(completion, row)` or a reward model, and whatever it returns becomes a Score."""

import copy
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from nanorl.compute import Compute
from nanorl.config import Config
from nanorl.envs.calls import Call, CallInfo, call_all
from nanorl.envs.graders import CJK, math_rewards, number_reward, task_reward
from nanorl.errors import blame, require
from nanorl.forward import forward, scores
from nanorl.io.files import load_function
from nanorl.io.terminal import say
from nanorl.model import Model, Params
from nanorl.packing import pack
from nanorl.text.chat import scored_sample
from nanorl.text.messages import prompt_of, tools_of
from nanorl.text.remarks import LEFT_OUT, collecting_remarks
from nanorl.weights.configs import is_classifier
from nanorl.weights.hf import ModelSpec, Origins, fingerprint, frozen, open_model, read_weights

Reward = Callable[[list[str], list[dict]], list]  # a result for each of many completions and their rows
Score = dict[str, Any]  # a reply's "reward", whether it is "correct", and other numbers and texts. Any may be absent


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
CHECKERS = ("task", "number", "math")  # the built-in graders


def as_plain_value(value: Any, name: str) -> bool | float | str | None:
    """A text, a truth value or a finite number, which may be NumPy's or torch's."""
    value = value.item() if hasattr(value, "item") else value
    if value is None or isinstance(value, bool | str):
        return value
    require(hasattr(value, "__float__") and math.isfinite(value), f"the {name} {value!r:.200} is not a finite number")
    return float(value)


def as_details(given: dict) -> Score:
    return {str(key): as_plain_value(value, key) for key, value in given.items() if value is not None}


def as_score(result: Any) -> Score:
    """From what a reward returned: a number, None, True or False, or a dict that has one of those as its "reward"."""
    with blame(f"it returned {result!r:.200}"):
        require("reward" in (given := result if isinstance(result, dict) else {"reward": result}), 'add a "reward"')
        reward = (score := as_details(given)).get("reward")
        require(not isinstance(reward, str), "a text is not a number")
        require(score.get("correct", 0) in (0, 1), '"correct" must be True or False')
        require(isinstance(score.get("feedback", ""), str), '"feedback" must be a text')
    if "correct" in score or isinstance(reward, bool):
        score["correct"] = bool(score.get("correct", reward))
    return score if reward is None else score | {"reward": float(reward)}


def call_each(function: Callable, completions: list[str], rows: list[dict], workers: int | None = None) -> list:
    calls = [Call(CallInfo(row, text), function, (text, copy.deepcopy(row))) for text, row in zip(completions, rows)]
    return call_all(calls, workers)


def model_reward(source: ModelSpec, weights: Params, compute: Compute, cfg: Config) -> Reward:
    """A classifier's score for each chat, in its own tokens and template, clamped to ±--reward-clip."""
    eager = Compute(replace(compute.layout, fixed=False), compute.dtype)  # uncompiled, since the lengths are unknown
    model, tokenizer = Model(source.arch, frozen(weights, compute)), source.tokenizer
    tokenizer = replace(tokenizer, date=cfg.date or tokenizer.date)
    warn_once, clip = cache(say), cfg.reward_clip or math.inf

    def reward(completions: list[str], rows: list[dict]) -> list:
        replies = [{"role": "assistant", "content": text} for text in completions]
        chats = [row["episode"] if cfg.env else [*prompt_of(row), reply] for reply, row in zip(replies, rows)]
        with collecting_remarks() as remarks:
            groups = [[scored_sample(tokenizer, chat, tools_of(row, chat))] for chat, row in zip(chats, rows)]
        for text in sorted(text for text in remarks if text.startswith(LEFT_OUT)):
            warn_once(f"warning: a reward model scores chats {text}.")
        longest = max((len(sample.ids) for (sample,) in groups), default=0)
        too_long = f"a chat has {longest:,} tokens, but its context has {source.context:,}"
        require(longest <= source.context, f"{too_long}. Lower --max-new-tokens or --max-len")
        values = np.zeros(len(groups))
        for batch in pack(groups, eager.layout):
            values[list(batch.groups)] = scores(forward(model, eager, batch)).tolist()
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
    require(len(set(cfg.reward)) == len(cfg.reward), "--reward names the same reward twice")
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
            weights = {} if cfg.dry_run else read_weights(source)
            digests[f"--reward {spec}"] = fingerprint(source, weights)
            reward = model_reward(source, weights, compute, cfg) if weights else lambda *_: [None]
        name = Path(spec).name.rpartition(":")[2]
        rewards[spec if name in rewards or name in taken else name] = reward
    return rewards


def score(rewards: dict[str, Reward], completions: list[str], rows: list[dict]) -> list[dict[str, Score]]:
    """For each completion, its Score from each reward."""
    scores: list[dict[str, Score]] = [{} for _ in completions]
    for name, reward in rewards.items():
        with blame(f"the reward {name}"):
            for its, result, completion, row in zip(scores, reward(completions, rows), completions, rows):
                with blame(CallInfo(row, completion), Exception):
                    its[name] = as_score(result)
    return scores
