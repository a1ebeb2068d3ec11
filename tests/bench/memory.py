"""For docs/results.md: the estimate beside measured peaks on the CPU.

python tests/bench/memory.py [--only 0 1]
python tests/bench/memory.py --sharding "--algo dpo"     a job with --shard on 1, 2 and 4 ranks
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import tyro
from workloads import random_model, words

from nanorl.runtime.report import read_log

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


def compare_ranks(model, tiny, flags):
    """The part of the peak that depends on the model is what it has above a tiny model's."""
    for ranks in (1, 2, 4):
        (expected, peak, seconds), floor = (
            measure(m, ranks, 16, f"{flags} --batch-size 4 --shard") for m in (model, tiny)
        )
        print(f"| `{flags}` | {ranks} | {seconds:.1f} | {expected} | {peak:.2f} | {peak - floor[1]:.2f} |", flush=True)


def main(only: tuple[int, ...] = tuple(range(len(RUNS))), sharding: str = ""):
    """`only` has numbers of RUNS. `sharding` has a job's flags."""
    with tempfile.TemporaryDirectory() as scratch:
        model = random_model(Path(scratch, "model"), SHAPE)
        if sharding:
            return compare_ranks(model, "tiny", sharding)
        for ranks, length, flags in (RUNS[number] for number in only):
            expected, peak, seconds = measure(model, ranks, length, flags)
            print(f"| `{flags}` | {ranks} | {length} | {seconds:.1f} | {expected} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
