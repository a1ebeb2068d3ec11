"""Any algorithm, with any state and encoder, that is stopped or fails at any point, resumes as if it had not been."""

import itertools
import random
import signal
import zlib
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from helpers import Killed, fit, job, same_weights, sums, untimed, write_rows

from nanorl import train
from nanorl.optim import ADAMW
from nanorl.packing import with_extra
from nanorl.runtime import Drop, encode_text

Pair = namedtuple("Pair", "first second")


@dataclass
class Derived:
    given: object
    hidden: np.ndarray = field(init=False)

    def __post_init__(self):
        self.hidden, self.gained, self.given = np.zeros(2), [0], [self.given]


@dataclass(frozen=True, slots=True)
class Frozen:
    inner: object


def random_tree(rng, params, depth=3):
    """It may hold one array twice, views, and the weights themselves."""
    shared, matrix = np.arange(3.0), torch.arange(6.0).view(2, 3)
    leaves = [None, 1, 0.5, "a", True, np.int64(2), np.zeros(()), [shared, shared, shared[1:]], (matrix.T, matrix[0])]
    leaves += [torch.ones(2).bfloat16(), {"weight": params["model.norm.weight"]}]
    if not depth:
        return rng.choice(leaves)
    a, b = (random_tree(rng, params, rng.randrange(depth)) for _ in range(2))
    return rng.choice([[a, b], (a, b), {"a": a, 7: b}, Pair(a, b), Derived(a), Frozen(b)])


def visit_(node):
    """A description of all that can be seen of a tree, whose arrays and lists are then changed in place."""
    if isinstance(node, np.ndarray | torch.Tensor):
        node[...] += 1
        return [type(node).__name__, str(node.dtype), node.tolist()]
    if isinstance(node, list):
        node.append(len(node))
    if isinstance(node, Derived | Frozen):
        return [type(node).__name__, visit_(vars(node) if isinstance(node, Derived) else node.inner)]
    if isinstance(node, list | tuple | dict):
        return [
            type(node).__name__,
            [(k, visit_(v)) for k, v in (node.items() if isinstance(node, dict) else enumerate(node))],
        ]
    return repr(node)


def random_algorithm(seed, trouble):
    """Its rows, its loss and its log all depend on its state. It calls `trouble()` wherever its own code runs."""
    seen, draws = set(), random.Random(seed)

    def encode(row, tokenizer, max_len):
        trouble()
        if row["text"] in seen or draws.random() < 0.1:
            raise Drop("it is not wanted")
        seen.add(row["text"])
        return encode_text(row, tokenizer, max_len)

    def choose(run, step, rng, own):
        number = zlib.crc32(repr(visit_(own)).encode())
        trouble()
        return [number % len(run.data), rng.randint(len(run.data))]

    def prepare(run, params, examples, step, own):
        number, rng = zlib.crc32(repr(visit_(own)).encode()), random.Random(f"{seed} {step}")
        trouble()
        updates = with_extra(train.prepare_rows(run, params, examples, step)[0], lambda _: {"scale": 1 + number % 7})
        new = random_tree(rng, params)
        return updates * (1 + seed % 2), {"state": np.int64(number)}, rng.choice([own, own, [own, new], new, None])

    def loss(run, out, batch):
        trouble()
        return {"loss": train.next_token_loss(run, out, batch)["loss"] * batch.extra["scale"]}

    def update(*args):
        state = ADAMW.update(*args)
        trouble()
        return state

    parts = dict(encode=encode, choose=choose, prepare=prepare, loss=loss, optimizer=replace(ADAMW, update=update))
    return replace(train.ALGORITHMS["sft"], init=lambda run, params: random_tree(random.Random(seed), params), **parts)


@pytest.mark.parametrize("seed", range(16))
def test_a_run_with_errors_signals_and_kills_at_random_points_equals_one_without(seed, fresh, algorithms, monkeypatch):
    rng, calls = random.Random(seed), itertools.count()
    flags = f"{job('own', fresh, 5)} --data more.jsonl --eval-data held.jsonl --steps 6 --eval-every 2"
    flags += f" --save-every {rng.choice([0, 1, 2])} --dtype {rng.choice(['fp32', 'bf16'])}"
    write_rows("more.jsonl", sums(8)[3:]), write_rows("held.jsonl", sums(14)[7:])
    algorithms["own"] = random_algorithm(seed, calls.__next__)
    fit(flags, "--out whole")
    total = next(calls)

    def kill():
        patch.setattr("nanorl.runtime.endings.rescue", lambda *_: True)
        raise Killed

    for _ in range(4):
        event = rng.choice([lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGINT), kill])
        calls, at = itertools.count(), rng.randrange(total * 3 // 4)
        algorithms["own"] = random_algorithm(
            seed, lambda calls=calls, at=at, event=event: next(calls) == at and event()
        )
        with monkeypatch.context() as patch, suppress(ZeroDivisionError, KeyboardInterrupt, Killed):
            fit(flags)
    algorithms["own"] = random_algorithm(seed, lambda: None)
    fit(flags)
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")
