"""nanorl beside TRL and transformers, on the same model, data and precision. docs/results.md has the results.

python tests/bench/compare.py --gsm8k train.jsonl [--only sft dpo] [--steps 4]
"""

import asyncio
import io
import json
import math
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
import tyro
from sides import CUDA, now
from workloads import build

from nanorl.compute import project
from nanorl.experience import sample_episodes
from nanorl.runtime.flags import configure
from nanorl.runtime.setup import load_weights, plan, tune_malloc
from nanorl.step import take
from nanorl.train import ALGORITHMS
from nanorl.weights.configs import count_experts, shapes_of
from nanorl.weights.hf import open_model

USUAL = (
    "sft",
    "dpo",
    "grpo",
    "decode",
    "decode-unequal",
    "episodes",
    "refill",
    "encode",
    "ppo",
    "distill",
    "moe",
    "granite-sft",
    "granite-grpo",
    "qwen3.5-sft",
    "qwen3.5-grpo",
    "scale-1",
    "scale-batch",
    "scale-length",
)


def ceiling():
    """Operations a second of a large matrix product, at its best."""
    tune_malloc()
    size, times = 8192 if CUDA else 2048, []
    x = torch.randn(size, size, device="cuda" if CUDA else "cpu", dtype=torch.bfloat16 if CUDA else torch.float32)
    for _ in range(20):
        start = now()
        project(x, x)
        times.append(now() - start)
    return 2 * size**3 / min(times)


def active_weights(model):
    source = open_model(model)
    share = source.arch.experts_per_token / (count_experts(source.config) or 1)
    shapes = shapes_of(source.config, source.arch)
    return sum(math.prod(shape) * (share if ".experts." in name else 1) for name, shape in shapes.items())


def measure(work, side, options, steps):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(vars(work) | dict(side=side, options=options, steps=steps)))
        command, start = [sys.executable, Path(__file__).resolve().with_name("sides.py"), "job.json"], time.time()
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if process.returncode:
            print(f"{side} with {options} failed: {process.stderr[-600:]}", file=sys.stderr)
            return None
        result = json.loads(Path(folder, "result.json").read_text())
    return figures(result, start) | dict(side=side, options=options)


def figures(result, start):
    steps = result["steps"]
    seconds = np.diff([start, *(step["time"] for step in steps)])
    rates, warm = [step["tokens"] for step in steps] / seconds, slice(min(1, len(steps) - 1), None)
    medians = dict(seconds=np.median(seconds[warm]), rate=np.median(rates[warm]))
    return medians | dict(first=seconds[0], peak=result["peak"], loss=steps[0]["loss"])


async def awaits(completion, row):
    return await asyncio.sleep(0.5, 1.0)


def sleeps(completion, row):
    return time.sleep(0.5) or 1.0


def slow_rewards(scratch):
    """The time that a step takes to score 32 replies, with a reward that waits half a second for each."""
    for name, more in [("awaits", ""), ("sleeps", "--reward-workers 32")]:
        flags = f"--algo grpo --model tiny --group-size 8 --cache-dir {scratch} --reward {__file__}:{name} {more}"
        with redirect_stdout(io.StringIO()):
            run, state = load_weights(*plan(configure(flags.split(), ALGORITHMS), ALGORITHMS["grpo"], None))
        examples = take(run.data, np.arange(4))
        episodes, start = sample_episodes(run, state.params, examples, 0), time.time()
        rewards, _ = run.score(run, examples, episodes)
        print(f"{rewards.numel()} replies, with a reward that {name} 0.5 s: scored in {time.time() - start:.2f} s.")


def main(gsm8k: Path | None = None, only: tuple[str, ...] = USUAL, steps: int = 12 if CUDA else 4):
    """`gsm8k` is GSM8K's train.jsonl, for the CPU, `encode` and the other families. `only` also takes lora-long."""
    best, problems = ceiling(), []
    print(torch.cuda.get_device_name() if CUDA else f"{torch.get_num_threads()} CPU threads", torch.__version__)
    print(f"Matrix products reach {best / 1e9:,.0f} GFLOP/s.\n")
    print("| Workload | Side | s/step | Tokens/s | Of ceiling | Peak GiB | To first step, s | First loss | Speed-up |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in only if gsm8k or not name.startswith(("encode", "granite", "qwen3.5"))):
            work = build(name, Path(scratch), gsm8k)
            ours = measure(work, "nanorl", {}, steps) or sys.exit(1)
            peers = [result for options in work.peers if (result := measure(work, "peer", options, steps))]
            peer = max(peers, key=lambda result: result["rate"], default=None)
            alone = [measure(work, "nanorl", {"cores": 1}, steps) or sys.exit(1)] if name == "encode" else []
            for row in [ours, *alone, *peers]:
                share = row["rate"] * work.operations * active_weights(work.model) / best
                side = f"{row['side']} {' '.join(f'{k}={v}' for k, v in row['options'].items())}".strip()
                loss = f"{row['loss']:.4f}" if work.kind in ("sft", "dpo", "distill") else ""
                gain = f"{ours['rate'] / peer['rate']:.2f}x" if peer and row is ours else ""
                cells = [
                    name,
                    side,
                    f"{row['seconds']:.3g}",
                    f"{row['rate']:,.0f}",
                    f"{share:.0%}" if share else "",
                    f"{row['peak'] / 2**30:.1f}",
                ]
                print("| " + " | ".join([*cells, f"{row['first']:.0f}", loss, gain]) + " |", flush=True)
                # The two sides sample different replies, so RL's losses are compared in the tests, on shared ones.
                if loss and abs(row["loss"] - ours["loss"]) > (2e-2 if CUDA else 1e-3):
                    problems.append(f"{name}: the first losses differ")
        print()
        slow_rewards(scratch)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    tyro.cli(main)
