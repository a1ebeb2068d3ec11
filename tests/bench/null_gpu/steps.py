"""train.py's command on the null GPU, with a line of counts for each step. `run` starts this file.

The model has one of Qwen2.5's shapes and no weights: `--model 7.6B`, by default 0.5B, which `--shape` may change. Any
other `--model` is loaded as usual. The rows, the reward and the teacher are made up unless they are given. Nothing is
saved. `--hide GIB` takes that much memory once the run has chosen its settings, as another program might.
`--ranks N` runs the first of N ranks in torch's fake process group, which sends nothing, and counts what it would send.
`--peer` runs TRL instead: see peer.py.
"""

import argparse
import ctypes
import json
import os
import random
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
import torch._inductor.config
import torch.distributed as dist
from torch._dynamo.utils import counters

from nanorl import model, rollout, runtime, train
from nanorl.distributed import world_size
from nanorl.runtime import evaluate, launch, setup
from nanorl.runtime.flags import as_mapping, configure
from nanorl.runtime.memory import GIB, estimate
from nanorl.text.tokenizer import write_tokenizer
from nanorl.weights.configs import shapes_of
from nanorl.weights.hf import fresh_model

SIZES = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size".split()
QWEN = {
    "0.5B": (896, 24, 14, 2, 4864),
    "1.5B": (1536, 28, 12, 2, 8960),
    "3.1B": (2048, 36, 16, 2, 11008),
    "7.6B": (3584, 28, 28, 4, 18944),
    "14.8B": (5120, 48, 40, 8, 13824),
    "32.8B": (5120, 64, 40, 8, 27648),
    "72B": (8192, 80, 64, 8, 29568),
}
VOCAB, SAMPLED, STOP = 151936, 151665, 2  # Qwen2.5's head has more rows than its tokenizer has tokens
COUNTS = "launches", "waits", "replays", "captures", "unaligned"  # driver.c keeps these
seen = argparse.Namespace(peak=0, estimate=0, limit=1, held=None, sent=0)


def around(owner, name):
    """Replaces `owner.name` with the decorated function, which gets the real one as its first argument."""
    real = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *args, **named: new(real, *args, **named))


# ── Every number that comes back from the device is 0. These are the places where the host needs a better one ──

launch.require_success = launch.export = launch.say_result = runtime.save = lambda *_: None
train.total_weight = evaluate.total_weight = lambda *args, real=train.total_weight: real(*args) or 1000.0


@around(setup, "read_weights")
def read_weights(real, source, seed=0):
    if source.name and Path(source.name).name != "made-up-teacher":
        return real(source, seed)
    shapes = shapes_of(source.config, source.arch)
    return {name: torch.zeros((), dtype=torch.bfloat16).expand(shape) for name, shape in shapes.items()}


@around(setup, "sampler_for")
def sampler_for(real, cfg, source, vocab):
    """Token 0 must not end a reply."""
    seen.limit = cfg.max_new_tokens
    vocab = vocab if source.name else min(SAMPLED, source.config["vocab_size"])
    return replace(real(cfg, source, vocab), stops=(STOP,))


@around(rollout, "extend_")
def extend_(real, sequence, new):
    """Replies end at random, and about a third reach their limit. Those with log-probs were sampled on the CPU."""
    ends = not any(new.logprobs) and random.random() < len(new.ids) / seen.limit
    real(sequence, replace(new, ids=[*new.ids[:-1], STOP], finished=True) if ends else new)


@around(model, "mixture")
def mixture(real, arch, p, x, live):
    """The experts get equal shares of the tokens."""

    def even(counts):
        torch.cuda.synchronize()
        return [len(share) for share in np.array_split(range(len(x) * arch.experts_per_token), len(counts))]

    with mock.patch.object(torch.Tensor, "tolist", even):
        return real(arch, p, x, live)


# ── One rank of many ──


def as_first_of(ranks):
    """The other ranks say whatever this one says. Bytes are counted as a ring sends them."""
    from torch.distributed import _functional_collectives as collectives
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ |= dict(RANK="0", WORLD_SIZE=str(ranks))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    dist.all_gather_object = lambda values, value: values.__setitem__(slice(None), [value] * ranks)

    def count(owner, name, copies):
        @around(owner, name)
        def counted(real, tensor, *args, **named):
            seen.sent += copies * tensor.nbytes
            return real(tensor, *args, **named)

    count(collectives, "all_gather_single", ranks - 1)
    count(collectives, "reduce_scatter_single", (ranks - 1) / ranks)
    count(dist, "all_reduce", 2 * (ranks - 1) / ranks)


# ── Counting ──


def counts():
    found = {name: ctypes.c_long.in_dll(ctypes.CDLL(None), name).value for name in COUNTS}
    sent = {"MB sent": round(seen.sent / 1e6)} if world_size() > 1 else {}
    return found | {"compilations": counters["stats"]["unique_graphs"]} | sent


def take_peak():
    """The GiB that tensors have held at once since the last call."""
    peak = torch.cuda.max_memory_allocated() / GIB
    torch.cuda.reset_peak_memory_stats()
    seen.peak = max(seen.peak, peak)
    return peak


@around(launch, "load_weights")
def load_weights(real, run, folder):
    seen.estimate = sum(estimate(run, folder, world_size()).values()) / GIB
    seen.held = torch.empty(int(seen.hide * GIB), dtype=torch.uint8, device="cuda")
    return real(run, folder)


@contextmanager
def counted(step):
    before, started, _ = counts(), time.process_time(), take_peak()
    yield
    seconds, done = time.process_time() - started, [f"{n - before[name]} {name}" for name, n in counts().items()]
    print(f"null GPU, step {step}: {', '.join(done)}, {seconds:.2f} s on the host, peak {take_peak():.1f} GiB")


@around(train, "step_")
def step_(real, run, state, flat):
    with counted(state.step + 1):
        real(run, state, flat)


# ── What is made up ──


def shape_of(size):
    tied = QWEN[size][0] <= 2048
    return dict(zip(SIZES, QWEN[size])) | dict(model_type="qwen2", vocab_size=VOCAB, tie_word_embeddings=tied)


def made_up_rows(path, algo):
    """A character is a token. A prompt has about 100, an answer 450, and each of a pair 225."""

    def text(least, most):
        return "".join(random.choices("abcdefgh ", k=random.randint(least, most)))

    def row():
        if algo.encode is runtime.encode_text:
            return dict(text=text(100, 2000))
        if algo.encode in (runtime.encode_pair, runtime.encode_scored_pair):
            return dict(prompt=text(30, 150), chosen=text(50, 400), rejected=text(50, 400))
        return dict(prompt=text(30, 150)) | ({} if algo.samples else dict(completion=text(100, 800)))

    path.write_text("".join(json.dumps(row()) + "\n" for _ in range(512)))
    return path


def made_up_reward(completion, row):
    return len(completion) % 7


def made_up_teacher(folder, shape):
    folder.mkdir()
    source = fresh_model(shape)
    (folder / "config.json").write_text(json.dumps(source.config))
    write_tokenizer(folder, source.tokenizer)
    return folder


def with_made_up_inputs(args, scratch):
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag, default in dict(model="0.5B", shape="{}", algo="sft", hide="0", ranks="1", peer=None).items():
        parser.add_argument(f"--{flag}", default=default)
    own, args = parser.parse_known_args(args)
    seen.hide, seen.peer = float(own.hide), own.peer
    if int(own.ranks) > 1:
        as_first_of(int(own.ranks))
    algo, given = train.ALGORITHMS[own.algo], {arg.split("=")[0] for arg in args}
    shape = shape_of(own.model if own.model in QWEN else "0.5B") | as_mapping(own.shape)
    flags = dict(algo=own.algo, steps=3, out=scratch / "out", cache_dir=scratch / "cache")
    flags |= dict(model="tiny", shape=json.dumps(shape)) if own.model in (*QWEN, "tiny") else dict(model=own.model)
    if "--data" not in given:
        flags["data"] = made_up_rows(scratch / "rows.jsonl", algo)
    if algo.rewards and not given & {"--reward", "--env"}:
        (scratch / "reward.py").write_text("from __main__ import made_up_reward\n")
        flags["reward"] = f"{scratch}/reward.py:made_up_reward"
    if algo.teacher and "--teacher" not in given:
        flags["teacher"] = made_up_teacher(scratch / "made-up-teacher", shape)
    return [f"--{name}={value}" for name, value in flags.items()] + args


def main(args):
    random.seed(0)
    torch._inductor.config.triton.autotune_pointwise = False  # with no times to compare, one variant is enough
    with TemporaryDirectory() as scratch:
        args = with_made_up_inputs(args, Path(scratch))
        if seen.peer:
            import peer

            cfg = configure(args, train.ALGORITHMS)
            return peer.train(cfg, train.ALGORITHMS[cfg.algo], as_mapping(seen.peer), counted)
        train.main(args)
    take_peak()
    print(f"null GPU, in all: peak {seen.peak:.1f} GiB, estimate {seen.estimate:.1f} GiB")


if __name__ == "__main__":
    runtime.run_main(main)
