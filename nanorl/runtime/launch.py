"""A run from its flags to its model, started by a command or by a call. The training is train.py's."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nanorl.config import Config
from nanorl.envs.servers import wait_for_server
from nanorl.errors import require
from nanorl.io.processes import on_first_rank, process_group, sharding, with_fetch
from nanorl.optim import State
from nanorl.run import Algorithm, Run
from nanorl.runtime.collapse import require_no_collapse
from nanorl.runtime.dry_run import preview, show_estimate
from nanorl.runtime.endings import explain_failure, require_success
from nanorl.runtime.export import export
from nanorl.runtime.flags import as_list, check_values, configure, resolve
from nanorl.runtime.folder import METRICS_LOG, Folder, claim_folder, resume_
from nanorl.runtime.memory import fitted, free_memory
from nanorl.runtime.report import read_log
from nanorl.runtime.result import say_result
from nanorl.runtime.setup import load_weights, plan
from nanorl.text.formats import rows_in_memory
from nanorl.text.tasks import rows_file

Train = Callable[[Run, State, Folder], None]


class Result(NamedTuple):
    metrics: list[dict]  # the lines of metrics.jsonl
    model: Path  # a Hugging Face folder


def plan_to_fit(cfg: Config, algo: Algorithm, functions: dict | None) -> tuple[Run, Folder]:
    free = free_memory()  # before any reward model is loaded
    run, folder = plan(cfg, algo, functions)
    return fitted(run, folder, free) if free else run, folder


def launch(train: Train, algo: Algorithm, cfg: Config, functions: dict | None = None) -> Config:
    """Set up or resume, `train`, and export. A call passes `functions`, its rewards and environment by their specs."""
    check_values(cfg)
    library = functions is not None
    if cfg.dry_run:
        require(not library, "a dry run has no result to return; use the command with --dry-run")
        with process_group() if "RANK" in os.environ else nullcontext():  # WORLD_SIZE alone gives its estimate
            run, folder = plan_to_fit(cfg, algo, functions)
            preview(run, folder)
            show_estimate(run, folder)
        return cfg
    with process_group() as begin_training, sharding(cfg.shard), claim_folder(cfg) as cfg:
        run, folder = plan_to_fit(cfg, algo, functions)
        run, state = load_weights(run, folder)
        if not resume_(run, state, folder):
            say_result(run, folder)
            return cfg
        logged = on_first_rank(partial(read_log, folder.out / METRICS_LOG))
        folder.log = [line for line in logged if 0 < line["step"] <= state.step - bool(state.unlogged)]
        require_no_collapse(run, state, folder)
        if cfg.rollout_url:
            on_first_rank(lambda: wait_for_server(cfg))
        if library and run.compute.compiler.on:
            torch.compiler.reset()  # earlier calls' graphs would count towards the compiler's limit
        begin_training()
        with explain_failure(str(folder.out), library):
            train(run, state, folder)
            require_success(state, folder)
            with_fetch(partial(export, run, state, folder), run.base, state.params)
        say_result(run, folder)
    return cfg


def run_command(train: Train, algorithms: dict[str, Algorithm], args: list[str]) -> None:
    cfg = configure(args, algorithms)
    launch(train, algorithms[cfg.algo], cfg)


def run_call(train: Train, algorithms: dict[str, Algorithm], flags: dict[str, Any]) -> Result:
    """A run whose flags are Python values. Data may also be rows, and a reward or `env` a callable."""
    given, functions = {name.replace("-", "_"): value for name, value in flags.items()}, {}
    require(given.get("data", ()) is not None, "data is None. For the built-in task, leave it out")
    given = {name: value for name, value in given.items() if value is not None or getattr(Config, name, 0) != ()}
    for name in given.keys() & {"data", "eval_data"}:
        items = as_list(given[name]) if (rows := rows_in_memory(name, given[name])) is None else rows
        require(items, f"{name} has no rows")
        paths = all(isinstance(item, str | os.PathLike) for item in items)
        given[name] = items if paths else rows_file(name, items, given.get("cache_dir", Config.cache_dir))
    for name in given.keys() & {"reward", "env"}:
        given[name] = items = as_list(given[name])
        for n, function in enumerate(items):
            if callable(function):
                place = f"function-{n + 1}" if name == "reward" else name
                items[n] = f"{place}:{getattr(function, '__name__', type(function).__name__)}"
                functions[items[n]] = function
    cfg = resolve(given, algorithms, functions)
    out = Path(f"{launch(train, algorithms[cfg.algo], cfg, functions).out}")
    return Result(read_log(out / METRICS_LOG), out / "model")
