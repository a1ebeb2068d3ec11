"""Rewards. Each is `fn(completion, row) -> float | None`, or a reward model, and they add up."""

import copy
import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path

from nanorl.chat import scored_sample
from nanorl.compute import Compute, frozen
from nanorl.errors import blame, require
from nanorl.families import is_classifier
from nanorl.files import load_function
from nanorl.forward import forward, scores
from nanorl.hf import open_source, read_weights
from nanorl.model import Model
from nanorl.origins import Origins
from nanorl.packing import collate, fill
from nanorl.rows import as_text, prompt_of, tools_of
from nanorl.tasks import task_reward
from nanorl.tokenizer import Tokenizer

Reward = Callable[[list[str], list[dict]], list[float | None]]  # the same over many completions and their rows
NUMBER = r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
NUMBER += r"(?:[eE][-+]?\d{1,4}(?!\d))?(?:/[1-9]\d*)?"
CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####` or `\\boxed{`, or else the text's last number."""
    text = re.sub(r"\{,}|,\\!", ",", text).replace("\\$", "$").replace("\u2212", "-")
    text = re.sub(r"\\[dt]?frac\{(-?\d+)}\{(\d+)}", r"\1/\2", text)
    *marked, rest = re.split(r"####(?= *[-$\d.])|\\boxed\{", text)
    numbers = re.findall(NUMBER, rest, re.ASCII)
    if not numbers:
        return None
    top, _, bottom = re.sub("[$,]", "", numbers[0 if marked else -1]).partition("/")
    return Fraction(Decimal(top)) / Fraction(Decimal(bottom or 1))  # exact, at any length


def number_reward(completion: str, row: dict) -> float:
    """1 if the reply's final number is that of the row's "answer", else 0."""
    right = final_number(as_text(row.get("answer"), '"answer"'))
    require(right is not None, '"answer" has no number')
    return float(final_number(completion) == right)


def style_parts(completion: str) -> dict[str, float]:
    """minimind's reward for form: a sensible length, one short think block, and no repetition."""
    parts, answer = {"length": 0.5 if 20 <= len(completion.strip()) <= 800 else -0.5}, completion
    if "</think>" in completion:
        thought, answer = completion.split("</think>", 1)
        parts["think_length"] = 1.0 if 20 <= len(thought.strip()) <= 300 else -0.5
        parts["one_think"] = -0.25 if "</think>" in answer else 0.25
    words = re.findall(rf"[{CJK}]|[^\W{CJK}]+", answer.lower())
    grams = list(zip(words, words[1:], words[2:]))
    return parts | {"repetition": -min(1 - len(set(grams)) / len(grams), 0.5) if grams else 0.0}


def style_reward(completion: str, row: dict) -> float:
    return sum(style_parts(completion).values())


BUILT_IN = {"task": task_reward, "number": number_reward, "style": style_reward}
CHECKERS = ("task", "number")  # these say right or wrong, so their mean is an accuracy


def call_each(function: Callable, completions: list[str], rows: list[dict]) -> list[float | None]:
    values = []
    for completion, row in zip(completions, rows):
        with blame(describe(completion, row), Exception):
            value = function(completion, copy.deepcopy(row))
            require(value is None or hasattr(value, "__float__"), f"it returned {value!r}, not a number or None")
            values.append(None if value is None else float(value))
    return values


def call_model(model: Model, tokenizer: Tokenizer, compute: Compute, completions: list[str], rows: list[dict]) -> list:
    """A classifier's score for each chat, in its own tokens and template, clamped to ±3."""
    chats = [[*prompt_of(row), {"role": "assistant", "content": text}] for text, row in zip(completions, rows)]
    samples = [scored_sample(tokenizer, chat, tools_of(row, chat)) for chat, row in zip(chats, rows)]
    values: dict[int, float] = {}
    for numbers in fill([len(sample.ids) for sample in samples], compute.layout.tokens):
        batch = collate([[[samples[i]]] for i in numbers], compute.layout)
        values |= zip(numbers, scores(forward(model, compute, batch)).clamp(-3, 3).tolist())
    return [values[i] for i in range(len(samples))]


def describe(completion: str, row: dict) -> str:
    return f"on the row {json.dumps(row, ensure_ascii=False)[:2000]} and the reply {completion!r}"


def load_rewards(
    specs: tuple[str, ...], compute: Compute, functions: dict | None = None, origins: Origins | None = None
) -> dict[str, Reward]:
    """Each reward under the name that it is logged by. `functions` has those that a program passed, by their specs."""
    rewards: dict[str, Reward] = {}
    functions = BUILT_IN | (functions or {})
    for spec in specs:
        reward: Reward
        if spec in functions or ".py:" in spec or spec.endswith(".py"):
            reward = partial(call_each, functions.get(spec) or load_function(spec))
        else:
            known = "/" in spec or Path(spec).is_dir()
            require(known, f"--reward {spec} is not one of {', '.join(BUILT_IN)}, a folder or FILE.py:fn")
            source = open_source(spec, origins)
            require(is_classifier(source.config), f"--reward {spec} is not a classifier; --algo reward trains one")
            eager = replace(compute, compiled=False, layout=replace(compute.layout, fixed=False))  # lengths are unknown
            model = Model(source.arch, frozen(read_weights(source), compute))
            reward = partial(call_model, model, source.tokenizer, eager)
        name = Path(spec).name.rpartition(":")[2]
        rewards[spec if name in rewards or name in BUILT_IN else name] = reward
    require(len(rewards) == len(specs), "--reward names the same reward twice")
    return rewards


def score(rewards: dict[str, Reward], completions: list[str], rows: list[dict]) -> list[dict[str, float]]:
    """For each completion, its score from each reward that gave one."""
    parts: list[dict[str, float]] = [{} for _ in completions]
    for name, reward in rewards.items():
        with blame(f"the reward {name}"):
            for part, value, completion, row in zip(parts, reward(completions, rows), completions, rows):
                if value is not None:
                    require(math.isfinite(value), f"{describe(completion, row)}: it returned {value}")
                    part[name] = value
    return parts
