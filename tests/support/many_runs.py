"""Run under torchrun by the tests: many runs in one launch, which is far quicker than a launch for each."""

import json
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from helpers import example
from kinds import BUILT_IN, KINDS, table_for
from safetensors.torch import save_file

import nanorl.runtime as runtime
from nanorl import train
from nanorl.distributed import rank
from nanorl.io.processes import process_group
from nanorl.optim import Optimizer, working_copy_
from nanorl.sharding import whole


def save(run, state, folder, real=runtime.save):
    real(run, state, folder)
    weights = whole(working_copy_(state, run.compute), run.compute.dtype, "the test")
    save_file(weights, f"{run.cfg.out}/rank-{rank()}.safetensors")


def factored_update_(params, grads, state, rates, count, cfg):
    """Adafactor's kind of state, made at the first update by sums along either axis."""
    state = state or {name: {} for name in params}
    for name, grad in grads.items():
        old, square = state[name], grad.square() + 1e-12
        sums = {"rows": square.sum(-1, keepdim=True), "columns": square.sum(0, keepdim=True), "all": square.sum()}
        state[name] = new = {key: value + old.get(key, 0) for key, value in sums.items()}
        params[name] -= rates[name] * grad / (new["rows"] * new["columns"] / new["all"]).sqrt()
    return state


def lasting_gloo_threads(seconds=10):
    """Linux may still list a thread that has been joined. Those of a group that is kept alive never end."""
    for _ in range(10 * seconds):
        names = []
        for path in Path("/proc/self/task").glob("*/comm"):
            with suppress(OSError):  # it has just ended
                names += [name for name in path.read_text().split() if "gloo" in name]
        if not names:
            break
        time.sleep(0.1)
    return names


if __name__ == "__main__":
    runtime.save = save
    muon, factored = example("muon"), Optimizer(lambda _: {}, factored_update_)
    optimizers = {"muon": Optimizer(muon.init, muon.update_), "factored": factored}
    with process_group():
        for args in json.loads(Path(sys.argv[1]).read_text()):
            table_for(args.pop(0) if args[0] in KINDS else "sft", train.ALGORITHMS)
            train.ALGORITHMS |= {name: replace(BUILT_IN["sft"], optimizer=own) for name, own in optimizers.items()}
            train.main(args)
    assert not (left := lasting_gloo_threads()), f"{left} outlive their group, and can abort the exit"
