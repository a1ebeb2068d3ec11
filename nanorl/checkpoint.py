"""When the state is saved, and which checkpoints are kept."""

import time
from contextlib import suppress
from pathlib import Path

from nanorl.config import Config, settings
from nanorl.distributed import gather, rank, together, world_size
from nanorl.errors import EXPECTED, blame
from nanorl.folders import replace_folder, sync
from nanorl.logs import LOGS
from nanorl.optim import State
from nanorl.origins import checkpoints, step_of
from nanorl.run import Run
from nanorl.snapshot import Snapshot, remove, snapshot, write_part

KEEP = 2


def writes(run: Run) -> bool:
    """Without --shard all ranks hold the same state, and rank 0 saves it."""
    return rank() == 0 or run.mesh is not None


def write_snapshot(run: Run, taken: Snapshot) -> bool:
    """Returns whether that made the checkpoint whole. Only then does it get its name, and do old ones go."""
    out, step, parts = Path(f"{run.cfg.out}"), taken.numbers["step"], 1 if run.mesh is None else world_size()
    described: dict = dict(identity=run.identity, inputs=run.inputs, settings=settings(run.cfg), origins=run.origins)
    described |= dict(template=run.source.tokenizer.template, token_ids=run.token_ids, vocab=run.sampler.vocab)
    new = out / f"checkpoints/.step-{step:06}.new"
    with run.saves.lock, blame(f"saving step {step}", *EXPECTED):
        for log in LOGS:
            with suppress(OSError):
                sync(out / log)
        try:
            complete = write_part(new, taken, described, parts)
        except EXPECTED:
            if parts == 1:  # else the others' parts may be whole, and this rank may yet add its own
                remove(new)
            raise
        run.saves.step = step
        if complete:
            replace_folder(out / f"checkpoints/step-{step:06}", new)
            sync(out)
            older = [path for path in checkpoints(out) if step_of(path) <= step]
            for path in [*older[:-KEEP], *(path for path in unfinished(out) if path.name < new.name)]:
                remove(path)
    return complete


def unfinished(out: Path) -> list[Path]:
    return list(out.glob("checkpoints/.step-*"))


def write_checkpoint(run: Run, state: State) -> None:
    write_snapshot(run, snapshot(state))


def save(run: Run, state: State) -> None:
    """All ranks call it, and go on once the checkpoint is whole."""
    together(lambda: write_checkpoint(run, state) if writes(run) else None)


def save_is_due(cfg: Config, step: int, saved: float) -> bool:
    """Every --save-every steps, or 15 minutes after the time `saved` if that is sooner."""
    overdue = any(gather(time.monotonic() - saved > 900))
    return cfg.save_every > 0 and (step % cfg.save_every == 0 or overdue)
