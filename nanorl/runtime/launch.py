"""A run from its flags to its model, started by a command or by a call. The training is train.py's."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nanorl.config import Config
from nanorl.distributed import world_size
from nanorl.envs.servers import wait_for_server
from nanorl.errors import require
from nanorl.io.processes import local_device, on_first_rank, process_group
from nanorl.io.terminal import say
from nanorl.run import Algorithm
from nanorl.runtime.checkpoint import explain_failure, require_finite
from nanorl.runtime.dry_run import preview, show_estimate
from nanorl.runtime.export import export, gathered
from nanorl.runtime.flags import as_list, check_values, configure, resolve
from nanorl.runtime.report import how_to_resume, next_commands, read_log
from nanorl.runtime.resume import claim_folder, resume_
from nanorl.runtime.setup import load_weights, plan
from nanorl.runtime.signals import stop
from nanorl.text.formats import rows_in_memory
from nanorl.text.tasks import rows_file
from nanorl.weights.sharding import new_mesh


class Result(NamedTuple):
    metrics: list[dict]  # the lines of metrics.jsonl
    model: Path  # a Hugging Face folder


def launch(train: Callable, algo: Algorithm, cfg: Config, functions: dict | None = None) -> Config:
    """Set up or resume, `train(run, state)`, and export. A call passes `functions`, its rewards by their specs."""
    check_values(cfg)
    library, functions = functions is not None, functions or {}
    if cfg.dry_run:
        require(not library, "a dry run has no result to return; use the command with --dry-run")
        preview(run := plan(cfg, algo, functions))
        show_estimate(run)
        return cfg
    with process_group() as begin_training, claim_folder(cfg) as cfg:
        mesh = new_mesh(local_device()) if cfg.shard and world_size() > 1 else None
        run, state = load_weights(replace(plan(cfg, algo, functions), library=library, mesh=mesh))
        if not resume_(run, state):
            return cfg
        if cfg.rollout_url:
            on_first_rank(lambda: wait_for_server(cfg))
        if library and run.compute.compiled:
            torch.compiler.reset()  # earlier calls' graphs would count towards the compiler's limit
        begin_training()
        with explain_failure(run):
            if caught := train(run, state):
                say(how_to_resume(cfg, state.step, library))
                stop(caught)
            require_finite(run, state)
            on_first_rank(partial(export, run, gathered(run, state)))
        if run.token_ids:
            say(f"To serve it, use {cfg.out}/model: vLLM refuses the adapter's token rows, and SGLang ignores them.")
        say(f"The model is in {cfg.out}/model. Next:\n  {next_commands(cfg, run.algo.classifier)}")
    return cfg


def run_command(train: Callable, algorithms: dict[str, Algorithm], args: list[str]) -> None:
    cfg = configure(args, algorithms)
    launch(train, algorithms[cfg.algo], cfg)


def run_call(train: Callable, algorithms: dict[str, Algorithm], flags: dict[str, Any]) -> Result:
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
    log = out / "metrics.jsonl"
    return Result(read_log(log) if log.is_file() else [], out / "model")
