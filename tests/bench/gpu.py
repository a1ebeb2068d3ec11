"""All that needs a GPU, in one command, with no network and no data.

PYTHONPATH=. python tests/bench/gpu.py [--small] [--only tests readme sft]

First the tests run and the jobs compile, side by side. Then each job is timed alone, the most telling first.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
import tyro
from compare import figures
from workloads import QWEN, SMOL_SHAPE, random_model, synthetic

from nanorl.io.terminal import say

ROOT = Path(__file__).resolve().parents[2]
WORKLOADS = ("sft", "dpo", "grpo", "decode", "episodes", "refill", "uncompiled")
PARTS = ("tests", "learning", "readme", *WORKLOADS)
VOWELS = "def vowels(completion, row):\n    return sum(map(completion.count, 'aeiou')) / max(len(completion), 16)\n"
SMALL = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1, vocab_size=6400)
SMALL |= dict(num_hidden_layers=2)
LIGER = {"use_liger_kernel": True}
PEERS = {  # the likely best first
    "sft": [LIGER | {"padding_free": True}, LIGER, {"torch_compile": True}, {}],
    "dpo": [LIGER, {}, {"torch_compile": True}],
    "grpo": [LIGER, {}, {"cache_implementation": "static"}],
    "decode": [{"cache_implementation": "static"}, {}],
}


@dataclass
class Job:
    name: str
    folder: Path
    process: subprocess.Popen

    def log(self):
        return (self.folder / "log.txt").read_text(errors="replace").strip()

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def succeeds(self, deadline):
        """Wait for the end. A failure is printed, and is not the end of the benchmark."""
        try:
            self.process.wait(max(deadline - time.time(), 0))
        except subprocess.TimeoutExpired:
            self.stop()
            say(f"{self.name}: OUT OF TIME")
            return False
        if self.process.returncode:
            say(f"{self.name}: FAILED\n{self.log()[-1500:]}\n")
        fell_back = [line for line in self.log().splitlines() if line.startswith("warning: compiling failed")]
        if fell_back:  # its figures are then those of uncompiled code
            say(f"{self.name}: FAILED to compile. {fell_back[0]}")
        return self.process.returncode == 0 and not fell_back


def start(name, scratch, arguments, spec=None, **env):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "job.json").write_text(json.dumps(spec))
    paths = os.pathsep.join([str(ROOT), *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))])
    env = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"} | env
    with open(folder / "log.txt", "w") as log:
        options = dict(stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        return Job(name, folder, subprocess.Popen([sys.executable, *arguments], cwd=folder, env=env, **options))


def start_tests(scratch, small):
    """A process for each CUDA test, since each spends its time compiling."""
    pytest, files = (
        ["-m", "pytest", "-q", "-m", "cuda"],
        ["tests/training/test_cuda.py", "tests/core/test_attention.py"],
    )
    listed = subprocess.run([sys.executable, *pytest, "--co", *files], cwd=ROOT, capture_output=True, text=True)
    names = [line for line in listed.stdout.splitlines() if "::" in line][: 1 if small else None]
    if listed.returncode:
        say(f"tests: FAILED\n{(listed.stdout + listed.stderr)[-1500:]}\n")
    return [start(name, scratch, [*pytest, "--tb=short", "--show-capture=no", f"{ROOT}/{name}"]) for name in names]


def start_learning(scratch):
    """GRPO teaches a fresh model to write vowels, by the whole default path."""
    (scratch / "reward.py").write_text(VOWELS)
    (scratch / "prompts.jsonl").write_text("".join(json.dumps({"prompt": f"Say {i}"}) + "\n" for i in range(64)))
    flags = f"--algo grpo --model tiny --data {scratch}/prompts.jsonl --reward {scratch}/reward.py:vowels --beta 0"
    flags += " --group-size 8 --max-new-tokens 16 --lr 3e-3 --steps 60 --out out --cache-dir cache"
    return start("learning", scratch, [ROOT / "train.py", *flags.split()])


def has_learnt(job, deadline):
    if not job.succeeds(deadline):
        return False
    first, *_, last = map(json.loads, (job.folder / "out/metrics.jsonl").read_text().splitlines())
    learnt = last["reward"] > first["reward"] + 0.5
    say(f"learning: reward {first['reward']:.2f} at step 1, {last['reward']:.2f} at 60{'' if learnt else ': FAILED'}")
    return learnt


def start_sides(kinds, scratch, small):
    """Each job warms up and then waits for its turn. The list is in the order of the turns."""
    shape = QWEN | SMALL if small else QWEN
    model = random_model(scratch / "qwen", shape)
    shallow = random_model(scratch / "shallow", shape | {"num_hidden_layers": 2})  # the same graphs, in less memory
    turns = []
    for kind in kinds:
        work = vars(synthetic(kind, model, shrink=16 if small else 1))
        work |= dict(name=kind, steps=8 if work["kind"] in ("sft", "dpo") and not small else 3, wait=True)
        turn = 0 if kind in PEERS else 0.5  # after each workload's likeliest peer
        turns.append((turn, work | dict(side="nanorl", options={}, warm_up=shallow, profile=kind in PEERS)))
        for rank, options in enumerate([{}] if small and kind in PEERS else PEERS.get(kind, [])):
            warm_up = model if kind == "decode" and options else None  # the other peers would not fit side by side
            turn = 9 if "torch_compile" in options else rank  # last, since it may take minutes
            turns.append((turn, work | dict(side="peer", options=options, warm_up=warm_up)))
    script = [Path(__file__).resolve().with_name("sides.py"), "job.json"]
    specs = [spec for _, spec in sorted(turns, key=lambda turn: turn[0])]
    return [start(" ".join([s["name"], s["side"], *s["options"]]), scratch, script, s) for s in specs]


def run_readme(scratch, small, deadline):
    """The README's command on SmolLM2's shape, alone and with empty caches."""
    shape = SMOL_SHAPE | SMALL if small else SMOL_SHAPE
    command = ["-m", "torch.distributed.run", "--standalone", ROOT / "train.py", "--algo", "dpo", "--beta", "0.15"]
    command += ["--model", random_model(scratch / "smol", shape), "--out", "out", "--cache-dir", "cache"]
    caches = {name: str(scratch / "cold") for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    began, threads = time.time(), str(len(os.sched_getaffinity(0)))
    job = start("readme", scratch, command, TORCHINDUCTOR_COMPILE_THREADS=threads, **caches)
    if not job.succeeds(deadline):
        return False
    _, *lines = map(json.loads, (job.folder / "out/metrics.jsonl").read_text().splitlines())
    seconds = [line["seconds"] for line in lines]
    say(
        f"readme: {time.time() - began:.0f} s in all; step 1 {seconds[0]:.1f} s, the others {median(seconds[1:]):.3f} s"
    )
    return True


def run_side(job, deadline, rates):
    began = time.time()
    with suppress(BrokenPipeError):
        job.process.stdin.close()  # its turn
    if not job.succeeds(deadline):
        return False
    result = json.loads((job.folder / "result.json").read_text())
    row, (kind, side, *_) = figures(result, began), job.name.split()
    rates.setdefault(kind, {}).setdefault(side, []).append(row["rate"])
    text = f"{job.name}: {row['rate']:,.0f} tokens/s, {row['seconds']:.3g} s a step, {row['peak'] / 2**30:.1f} GiB"
    if kind in ("sft", "dpo", "uncompiled"):
        text += f", first loss {row['loss']:.3f}"
    if len(rates[kind]) == 2:
        text += f". Speed-up over the best peer so far: {rates[kind]['nanorl'][0] / max(rates[kind]['peer']):.2f}x"
    say("\n".join([text, *result["profile"]]))
    return True


def main(small: bool = False, only: tuple[str, ...] = PARTS, seconds: float = 530):
    """`small` shrinks every job, so that a CPU can run it. After `seconds`, what is left is given up."""
    if set(only) - set(PARTS) or not (small or torch.cuda.is_available()):
        sys.exit(f"--only takes {', '.join(PARTS)}, and without a GPU, --small is needed")
    say(f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}")
    began, tests, sides, passed, rates = time.time(), [], [], [], {}
    halfway, deadline, learning = began + seconds / 2, began + seconds, []
    with tempfile.TemporaryDirectory() as folder:
        try:
            if "tests" in only:
                tests = start_tests(Path(folder), small)
                passed.append(bool(tests))
            learning = [start_learning(Path(folder))] if "learning" in only else []
            if kinds := [kind for kind in only if kind in WORKLOADS]:
                sides = start_sides(kinds, Path(folder), small)
            for job in tests:
                passed.append(job.succeeds(halfway))
                if passed[-1]:
                    say(f"{job.name}: {job.log().splitlines()[-1]}")
            passed += [has_learnt(job, halfway) for job in learning]
            for job in sides:
                while job.process.poll() is None and not (job.folder / "ready").exists():
                    if time.time() > halfway:  # it would disturb the others' timing
                        say(f"{job.name}: OUT OF TIME while warming up")
                        job.stop()
                    time.sleep(0.1)
            say(f"Tested and compiled in {time.time() - began:.0f} s.")
            if "readme" in only:
                passed.append(run_readme(Path(folder), small, deadline))
            passed += [run_side(job, deadline, rates) for job in sides]
        finally:
            for job in tests + learning + sides:
                job.stop()
    say(f"{passed.count(False)} jobs failed or ran out of time, in {time.time() - began:.0f} s.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    tyro.cli(main)
