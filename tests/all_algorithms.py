"""Run under torchrun by test_ranks.py: many runs in one launch, which is far quicker than a launch for each."""

import json
import sys
from pathlib import Path

from safetensors.torch import save_file

import train
from nanorl.distributed import process_group, rank
from nanorl.run import working_copy_


def save(run, state, real=train.save):
    real(run, state)
    save_file(working_copy_(run, state.params), f"{run.cfg.out}/rank-{rank()}.safetensors")


if __name__ == "__main__":
    train.save = save
    with process_group():
        for args in json.loads(Path(sys.argv[1]).read_text()):
            train.main(args)
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not [name for name in threads if "gloo" in name], "a gloo thread that outlives its group can abort the exit"
