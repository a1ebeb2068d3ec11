"""A run from its flags to its model, started by a command or by a call. The training is train.py's."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nanorl.algorithm import Algorithm
from nanorl.config import Config, parse_config
from nanorl.distributed import local_device, on_first_rank, process_group, world_size
from nanorl.ending import last_words
from nanorl.errors import blame, require
from nanorl.evaluate import preview
from nanorl.export import export, gathered
from nanorl.files import digest
from nanorl.folders import build_once
from nanorl.logs import read_log
from nanorl.memory import show_estimate
from nanorl.report import how_to_resume, next_commands, say
from nanorl.resume import claim, resume_
from nanorl.run import load_weights, plan
from nanorl.servers import wait_for_server
from nanorl.sharding import new_mesh
from nanorl.signals import stop


class Result(NamedTuple):
    metrics: list[dict]  # the lines of metrics.jsonl
    model: Path  # a Hugging Face folder


def configure(args: list[str], algorithms: dict[str, Algorithm]) -> Config:
    defaults = {name: row.defaults for name, row in algorithms.items()}
    return parse_config(args, defaults, {name: row.flags for name, row in algorithms.items()})


def launch(train: Callable, algorithms: dict[str, Algorithm], args: list[str], functions: dict | None = None) -> Config:
    """Set up or resume, `train(run, state)`, and export. A call passes `functions`, its rewards by their specs."""
    cfg, library = configure(args, algorithms), functions is not None
    if cfg.dry_run:
        require(not library, "a dry run has no result to return; use the command with --dry-run")
        preview(run := plan(cfg, algorithms[cfg.algo]))
        show_estimate(run)
        return cfg
    with process_group() as begin_training, claim(cfg) as cfg:
        mesh = new_mesh(local_device()) if cfg.shard and world_size() > 1 else None
        run, state = load_weights(replace(plan(cfg, algorithms[cfg.algo], functions), library=library, mesh=mesh))
        if not resume_(run, state):
            return cfg
        if cfg.rollout_url:
            on_first_rank(lambda: wait_for_server(cfg))
        if library and run.compute.compiled:
            torch.compiler.reset()  # earlier calls' graphs would count towards the compiler's limit
        begin_training()
        with last_words(run):
            if caught := train(run, state):
                say(how_to_resume(cfg, state.step, library))
                stop(caught)
            on_first_rank(partial(export, run, gathered(run, state)))
        say(f"The model is in {cfg.out}/model. Next:\n  {next_commands(cfg, run.algo.classifier)}")
    return cfg


def call(train: Callable, algorithms: dict[str, Algorithm], flags: dict[str, Any]) -> Result:
    """`launch`, with flags as Python values. Data may also be rows, and a reward or `env` a callable."""
    args, functions = [], {}
    for name, value in flags.items():
        values = listed(value)
        if name in ("data", "eval_data"):
            require(values and value is not None, f"{name} has no rows")
            if not all(isinstance(item, str | os.PathLike) for item in values):
                values = [rows_file(name, values, flags.get("cache_dir", Config.cache_dir))]
        if name in ("reward", "env"):
            for n, function in enumerate(values):
                if callable(function):
                    place = f"function-{n + 1}" if name == "reward" else name
                    values[n] = f"{place}:{getattr(function, '__name__', type(function).__name__)}"
                    functions[values[n]] = function
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            args.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            args += [
                f"--{flag}",
                *(json.dumps(item, ensure_ascii=False) if isinstance(item, dict) else str(item) for item in values),
            ]
    out = Path(f"{launch(train, algorithms, args, functions).out}")
    log = out / "metrics.jsonl"
    return Result(read_log(log) if log.is_file() else [], out / "model")


def listed(value: Any) -> list:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | dict) else [value]


def rows_file(name: str, rows: list, cache_dir: str) -> Path:
    """Rows as a file named by its contents, so that they are checked, cached and resumed as any data is."""
    lines = []
    for number, row in enumerate(rows):
        with blame(f"{name}[{number}]", TypeError, ValueError):
            lines.append(json.dumps(row) + "\n")
    file = Path(cache_dir).expanduser() / f"rows-{digest(lines)[:16]}" / "rows.jsonl"

    def write(new: Path) -> None:
        (new / file.name).write_text("".join(lines))

    build_once(file.parent, write, [file.name])
    return file
