"""Stores what a release gives: python tests/checkpoints/pin.py COMMIT

The release's own code, taken from git, writes tests/checkpoints/COMMIT: the metrics and weights of a small run of each
algorithm and example, and checkpoints to resume. Run it once for a release. Later versions are compared with its files.
"""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from safetensors.torch import load_file, save_file

HERE = Path(__file__).absolute().parent
SHAPE = "hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2"
SMALL = f"--shape '{{{SHAPE}}}' --batch-size 4 --steps 2 --max-new-tokens 4"
DATA = "--data sums.jsonl --eval-data sums.jsonl"
RL = f"{DATA} --reward reward.py:checksum --group-size 4"
COMMANDS = {
    **{algo: f"train.py --algo {algo} {DATA}" for algo in ("pretrain", "sft", "dpo", "reward")},
    **{algo: f"train.py --algo {algo} {RL}" for algo in ("grpo", "ppo")},
    **{algo: f"train.py --algo {algo} {DATA} --teacher sft/model" for algo in ("distill", "distill-on-policy")},
    "cispo-lora": f"train.py --algo grpo {RL} --loss cispo --passes 2 --lora-rank 2",
    "experts": f"train.py {DATA} --shape '{{{SHAPE}, num_experts: 2}}'",
    "mix": "train.py --data sums.jsonl more.jsonl --data-weights 1 3 --eval-share 0.3",
    "episodes": "train.py --algo grpo --env env.py:TwoTurns --group-size 2 --max-new-tokens 80 --steps 1",
    **{name: f"docs/examples/{name}.py {DATA}" for name in ("simpo", "orpo", "kto", "muon")},
    **{name: f"docs/examples/{name}.py {RL}" for name in ("dr_grpo", "gspo", "rloo", "dapo", "curriculum")},
    **{name: f"docs/examples/{name}.py {RL}" for name in ("moving_reference", "expert_iteration")},
}
# Each is a command and its number of ranks.
CHECKPOINTS = {"own-state": (COMMANDS["curriculum"], 1), "sharded": (COMMANDS["moving_reference"] + " --shard", 2)}


def words_of(root, command, more):
    script, *flags = shlex.split(command)
    return [str(root / script), *shlex.split(SMALL), *flags, *more.split()]


def run(root, command, out):
    """Run a command in this process. Returns the lines of its log, without times, and its weights."""
    from nanorl.train import ALGORITHMS

    with patch.object(sys, "argv", words_of(root, command, f"--out {out}")), patch.dict(ALGORITHMS):
        runpy.run_path(sys.argv[0], run_name="__main__")
    lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    untimed = [{key: value for key, value in line.items() if not key.startswith("seconds")} for line in lines]
    return untimed, load_file(Path(out, "model/model.safetensors"))


def write_checkpoint(root, folder, command, ranks):
    """`out` is a run that was killed after step 2 of 4, and `expected` is what it would have become."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    subprocess.run([*torchrun, *words_of(root, command, "--steps 4 --save-every 2 --out whole")], check=True)
    unneeded = shutil.ignore_patterns("model", "step-000004", ".lock", "*samples.jsonl")
    shutil.copytree("whole", folder / "out", ignore=unneeded)
    (folder / "expected/model").mkdir(parents=True)
    for name in ("metrics.jsonl", "model/model.safetensors"):
        shutil.copy(Path("whole", name), folder / "expected" / name)
    shutil.rmtree("whole")


def record(root, folder):
    """Runs in a process whose nanorl is the release's."""
    import nanorl

    assert Path(nanorl.__file__).is_relative_to(root)
    for name, (command, ranks) in CHECKPOINTS.items():
        write_checkpoint(root, folder / name, command, ranks)
    runs, weights = {}, {}
    for name, command in COMMANDS.items():
        lines, tensors = run(root, command, name)
        runs[name] = {"command": command, "metrics": lines}
        weights |= {f"{name}/{key}": tensor for key, tensor in tensors.items()}
    (folder / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    save_file(weights, folder / "weights.safetensors")


def pin(commit):
    (HERE / commit).mkdir()
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as scratch:
        files = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", root], input=files, check=True)
        shutil.copytree(HERE / "inputs", scratch, dirs_exist_ok=True)
        env = os.environ | {"PYTHONPATH": root, "HOME": scratch, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([sys.executable, HERE / "pin.py", root, HERE / commit], cwd=scratch, env=env, check=True)


if __name__ == "__main__":
    pin(sys.argv[1]) if len(sys.argv) == 2 else record(*map(Path, sys.argv[1:]))
