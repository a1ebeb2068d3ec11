"""For docs/results.md: the estimate beside measured peaks on the CPU, and what it gives for GPUs.

python tests/bench/memory.py [--only 0 1]
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import tyro
from workloads import QWEN, random_model, words

from nanorl.model import Arch
from nanorl.runtime.dry_run import GIB, count, estimate, shapes_only
from nanorl.runtime.flags import configure
from nanorl.runtime.report import read_log
from nanorl.runtime.setup import plan
from nanorl.train import ALGORITHMS
from nanorl.weights.hf import fresh_model

SHAPE = dict(model_type="llama", hidden_size=768, num_hidden_layers=16, num_attention_heads=12, num_key_value_heads=4)
SHAPE |= dict(intermediate_size=2560, vocab_size=49152)
SAMPLING = "--reward style --batch-size 2 --group-size 4 --max-new-tokens 32"
RUNS = [  # ranks, tokens in a prompt and in an answer, flags
    (4, 16, "--algo sft --dtype bf16 --batch-size 4"),
    (4, 16, "--algo sft --dtype bf16 --batch-size 4 --shard"),
    (1, 250, "--algo sft"),
    (1, 250, "--algo sft --recompute"),
    (1, 250, "--algo sft --lora-rank 16"),
    (2, 150, "--algo dpo --shard"),
    (1, 100, f"--algo grpo {SAMPLING}"),
    (1, 100, f"--algo ppo {SAMPLING}"),
]
# A child starts with its parent's peak, so a small process stands between. It prints KiB.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def qwen(width, layers, heads, key_heads, inner, tied):
    shape = dict(hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=key_heads)
    return QWEN | shape | dict(intermediate_size=inner, tie_word_embeddings=tied)


MODELS = [QWEN, qwen(1536, 28, 12, 2, 8960, True), qwen(2048, 36, 16, 2, 11008, True)]
MODELS += [qwen(3584, 28, 28, 4, 18944, False), qwen(5120, 48, 40, 8, 13824, False)]
MODELS += [qwen(5120, 64, 40, 8, 27648, False)]
COLUMNS = [(1, "--lora-rank 16"), (1, ""), (8, "--shard")]


def write_rows(folder, length):
    rng, keys = random.Random(0), ("prompt", "completion", "chosen", "rejected")
    rows = [{key: words(rng, length) for key in keys} for _ in range(32)]
    Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"--data {folder}/rows.jsonl --cache-dir {folder}/cache"


def measure(model, ranks, length, flags):
    """The dry run's estimate and the largest rank's peak, in GiB, and the seconds of a step after the first."""
    with tempfile.TemporaryDirectory() as folder:
        job = f"-m nanorl.train --model {model} {write_rows(folder, length)} --steps 3 {flags} --out {folder}/out"
        dry_run = [sys.executable, *job.split(), "--dry-run"]
        said = subprocess.check_output(dry_run, text=True, env=os.environ | {"WORLD_SIZE": str(ranks)})
        run = [sys.executable, *f"-m torch.distributed.run --standalone --nproc-per-node {ranks} {job}".split()]
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK, *run]))
        seconds = median(line["seconds"] for line in read_log(Path(folder, "out/metrics.jsonl"))[1:])
        return float(re.search(r"Estimated .*: (\S+) GiB", said)[1]), peak / 2**20, seconds


def on_gpus(shape, ranks, flags):
    """The estimate in GiB, for full micro-batches and, in GRPO, 256 episodes of 1,024 tokens a rank."""
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(None):
        data = write_rows(scratch, 70)
        sampling = "--reward style --group-size 8 --max-new-tokens 512" if "grpo" in flags else ""
        usual = f"--model tiny --dtype bf16 --compile on --micro-tokens 8192 --recompute --batch-size {32 * ranks}"
        cfg = configure(f"{usual} {data} {sampling} {flags}".split(), ALGORITHMS)
        run, folder = plan(cfg, ALGORITHMS[cfg.algo], None)
    compute = replace(
        run.compute,
        layout=replace(run.compute.layout, device=torch.device("cuda")),
        cache_shape=(256 * run.algo.samples, 1024),
    )
    return (
        sum(estimate(replace(run, compute=compute), replace(folder, source=fresh_model(shape)), ranks).values()) / GIB
    )


def gpu_table():
    for shape in MODELS:
        sizes = [on_gpus(shape, n, f"--algo {algo} {flags}") for n, flags in COLUMNS for algo in ("sft", "grpo")]
        cells = [f"{size:.0f}" if size < 79 else f"({size:.0f})" for size in sizes]
        yield f"| {count(shapes_only(fresh_model(shape).config, Arch(()))) / 1e9:.1f}B | {' | '.join(cells)} |"


def main(only: tuple[int, ...] = tuple(range(len(RUNS)))):
    """`only` has numbers of RUNS."""
    print(*gpu_table(), sep="\n", end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        model = random_model(Path(scratch, "model"), SHAPE)
        for ranks, length, flags in (RUNS[number] for number in only):
            expected, peak, seconds = measure(model, ranks, length, flags)
            print(f"| `{flags}` | {ranks} | {length} | {seconds:.1f} | {expected} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
