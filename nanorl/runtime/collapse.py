"""A collapse of RL: the policy has changed sharply, and its reward has fallen far and stayed there.

A curriculum lowers the reward too, but by changing the problems and not the policy.
"""

import math
from pathlib import Path

import numpy as np

from nanorl.errors import UserError
from nanorl.io.files import read_json
from nanorl.optim import State
from nanorl.run import Run
from nanorl.runtime.folder import Folder, save
from nanorl.weights.checkpoints import checkpoints, step_of

WINDOW = 8  # steps


class Collapse(UserError):
    """Such a run cannot be resumed."""


def find_collapse(log: list[dict]) -> tuple[float, float, int] | None:
    """Compare the last steps with the best earlier ones. Gives both mean rewards, and the last step before the fall."""
    if len(log := [line for line in log if line.get("reward") is not None]) <= WINDOW:
        return None
    rewards, size = np.array([line["reward"] for line in log]), min(WINDOW, len(log) - WINDOW)
    best = int((earlier := np.convolve(rewards[:-WINDOW], np.ones(size), "valid")).argmax())
    good, now = rewards[best : best + size], rewards[-WINDOW:]
    fall, halfway = good.mean() - now.mean(), (good.mean() + now.mean()) / 2
    variance = (size * good.var() + WINDOW * now.var()) / (size + WINDOW - 2)  # of one step's reward
    error = math.sqrt(variance * (1 / size + 1 / WINDOW))
    by_chance = error * (3.5 + 1.5 * math.log10(len(earlier)))  # the best of many windows has been lucky
    far = fall > max(0.75 * abs(good.mean()), by_chance) and now.max() < halfway
    if not far or not has_changed(log[best : best + size], log[-WINDOW:]):
        return None
    return good.mean(), now.mean(), max(line["step"] for line in log if line["reward"] >= halfway)


def has_changed(then: list[dict], now: list[dict]) -> bool:
    """Whether the KL to the reference has doubled or halved. With no reference, the entropy or the replies' length."""
    for name in ["kl"] if "kl" in now[-1] else ["entropy", "reply_length"]:
        low, high = sorted(np.mean([line.get(name) or 0 for line in lines]) for lines in (then, now))
        if high > 2 * low + 0.25:
            return True
    return False


def last_good_model(run: Run, out: Path, step: int) -> str:
    """The replies of `step` came from the weights before it."""
    saved = {step_of(path): path for path in checkpoints(out)}
    if (out / "best/best.json").exists():
        saved[read_json(out / "best/best.json")["step"]] = out / "best"
    last = max((number for number in saved if number < step), default=0)
    return f"{saved[last]}" if last else f"the starting one, {run.cfg.model}"


def require_no_collapse(run: Run, state: State, folder: Folder) -> None:
    """All ranks call it. An algorithm that chooses its problems is judged only by its KL."""
    judged = run.algo.samples and (run.reference or not run.algo.choose)
    if not judged or not (found := find_collapse(folder.log)):
        return
    if state.step > folder.saved:  # first, since saving removes an older checkpoint
        save(run, state, folder)
    before, now, step = found
    fall = f"the policy has collapsed: its reward fell from {before:.3g} to {now:.3g} after step {step}"
    advice = f"The usual cause is too high a learning rate, so start a new run with --lr {run.cfg.lr / 3:.2g}"
    raise Collapse(f"{fall}. {advice}. The last good model is {last_good_model(run, folder.out, step)}")
