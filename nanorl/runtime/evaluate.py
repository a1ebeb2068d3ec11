"""Evaluation: the loss on held-out rows, and the rewards of answers to held-out prompts."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from nanorl.compute import jit
from nanorl.config import Config
from nanorl.distributed import all_sum, gather, rank
from nanorl.envs.episodes import Records, World, connected, grade, opening_length, summarise
from nanorl.envs.graders import task_reward
from nanorl.errors import require
from nanorl.experience import sample_episodes
from nanorl.forward import detached
from nanorl.io.files import digest, publish, read_json, write_json
from nanorl.io.processes import Fetch, with_fetch
from nanorl.io.terminal import say
from nanorl.model import Params
from nanorl.optim import State, working_copy_
from nanorl.packing import Batch, distinct, in_parts, in_step, sample_sums
from nanorl.rollout import Sampler
from nanorl.run import Run, outputs, torch_engine, total_weight
from nanorl.runtime.export import write_adapter, write_policy
from nanorl.runtime.folder import EVAL_LOG, SCORES_LOG, Folder
from nanorl.runtime.report import append, summary
from nanorl.runtime.result import MEASURES
from nanorl.step import Terms, loss_denominator, take, weighted_sum
from nanorl.text.dataset import Dataset
from nanorl.text.messages import has_prompt, prompt_of
from nanorl.trees import Tree, copy_of, nodes, outline, rebuild, tensors_of, types_of

EVALUATION = 2**32 - 1  # in place of a step, for the random numbers
Scores = dict[str, list]  # by a measure's name, its value for each example


def evaluation_is_due(run: Run, state: State) -> bool:
    """Before the first step, every --eval-every steps, and after the last."""
    return not 0 < state.step < run.steps or run.cfg.eval_every > 0 and state.step % run.cfg.eval_every == 0


def for_evaluation(run: Run, world: World, first: int) -> Run:
    """`run` with the built-in sampler, never a server, and with evaluation's seeds for the examples from `first` on."""
    engine = partial(torch_engine, lasting={}) if run.cfg.rollout_url else run.load_engine
    return connected(replace(run, load_engine=engine), replace(world, first_held_out=first, seconds={}))


def evaluate_(run: Run, state: State, folder: Folder, terms_of: Callable) -> None:
    """Add the held-out metrics to the step's, and keep the model if it is the best so far."""
    state.unlogged |= (metrics := held_out_metrics(run, state, folder, terms_of))
    if run.cfg.keep_best:
        metric = "eval/" + re.sub("^(min:|max:)?(eval/)?", "", run.cfg.keep_best)
        require(metric in metrics, f"--keep-best {run.cfg.keep_best}: this run's metrics are {', '.join(metrics)}")
        with_fetch(partial(write_if_better, run, state, folder, metric), run.base, state.params)


@torch.no_grad()
def held_out_metrics(run: Run, state: State, folder: Folder, terms_of: Callable) -> dict:
    """The loss's terms on held-out rows, and the rewards of greedy answers. `terms_of` is train.py's `loss_terms`."""
    params, metrics, scores, logs = working_copy_(state, run.compute), dict[str, float](), Scores(), dict[str, list]()
    if folder.held_out:
        with_held_out = replace(run, data=Dataset(folder.data.files + folder.held_out.files))
        local = for_evaluation(with_held_out, folder.world, len(run.data))
        metrics, scores = held_out_terms(local, params, folder.held_out, terms_of, state.algorithm)
    if folder.questions:
        means, logs[EVAL_LOG], each = answer_questions(run, folder.world, params, folder.questions, greedy=True)
        metrics, scores = metrics | means, scores | each
    if measure := next((name for name in MEASURES if scores.get(name) and name in metrics), None):
        logs[SCORES_LOG] = [scores_record(run.cfg, folder, measure, scores[measure])]
    for log, records in logs.items() if rank() == 0 else ():
        try:
            append(folder.out / log, state.step, records, folder.private and log == EVAL_LOG)
        except OSError as error:
            say(f"warning: at step {state.step}, {log} cannot be written, so it will have gaps: {error}")
    shown = ["accuracy", *(name for name in metrics if re.fullmatch(r"pass@\d+", name)), "reward", "loss", "kd"]
    if data := folder.held_out or folder.questions:
        say(f"Held out, after step {state.step}:  {summary(metrics, shown)}")
        for source in source_names(data):
            its = {name: metrics[f"{name}/{source}"] for name in shown if f"{name}/{source}" in metrics}
            say(f"  {source}:  {summary(its, shown)}")
    return {f"eval/{name}": value for name, value in metrics.items()}


def scores_record(cfg: Config, folder: Folder, measure: str, values: list) -> dict:
    """Two runs can be compared if they have one `kind`, and two steps of a run if they have one `scale`."""
    scale, sources = scale_of(cfg, folder, f"eval/{measure}"), folder.held_out or folder.questions or Dataset([])
    rows = [file.info.get("contents") for file in sources.files]
    rewards = [cfg.reward, cfg.env, *(cfg.reward_weights if measure == "reward" else ())]
    kind = digest([measure, rows, len(values), [cfg.algo, scale] if measure == "loss" else rewards])
    return dict(measure=measure, kind=kind[:16], scale=digest([kind, scale])[:16], values=values)


def source_names(data: Dataset) -> list[str]:
    """If there are several files, their stems. Those that have the same stem get their whole paths."""
    stems = [Path(file.path.removesuffix(".gz")).stem for file in data.files if len(data.files) > 1]
    return [stem if stems.count(stem) == 1 else file.path for stem, file in zip(stems, data.files)]


def with_sources(data: Dataset, pooled: dict, each: list[dict]) -> dict:
    """The `pooled` metrics, and `each` file's as METRIC/FILE, unless that name is taken."""
    own = {f"{name}/{source}": its[name] for source, its in zip(source_names(data), each) for name in its}
    return pooled | own | pooled


def extended(own: Tree, longer: Tree, count: int) -> Tree:
    """A copy of the state `own`. Each array or list with `count` entries also gets the further ones of `longer`."""
    own, parts, more = copy_of(own), dict(nodes(longer)), tensors_of(longer)
    for path, node in list(nodes(own)):
        if isinstance(node, list) and len(node) == count and isinstance(parts.get(path), list):
            node += parts[path][count:]
    tensors = tensors_of(own)
    grown = [path for path in tensors.keys() & more if tensors[path].shape[:1] == (count,) < more[path].shape[:1]]
    tensors |= {path: torch.cat([tensors[path], more[path][count:]]) for path in grown}
    return rebuild(outline(own), lambda path, _: tensors[path], types_of(own) | types_of(longer))


def held_out_terms(run: Run, params: Params, data: Dataset, terms_of: Callable, own: Tree) -> tuple[dict, Scores]:
    """The means and scores over `data`, which is the end of `run.data`, and is prepared 256 examples at a time.

    A state that has an entry for each training example gets, for each held-out one, the entry that `init` gives.
    """
    first, init = len(run.data) - len(data), run.algo.init
    own, parts = extended(own, init(run, params), first) if init else None, Scores(accuracy=[], loss=[])

    def results_of(batch: Batch) -> tuple[Terms, dict]:
        out = detached(outputs(run, params, batch), batch, run.compute)
        terms, weights = jit(terms_of, run.compute)(run, out, batch), run.algo.weight(batch)
        each = {name: by_example(terms[name] * weights, weights, batch) for name in terms.keys() & parts}
        return {name: weighted_sum(term, weights) for name, term in terms.items()}, each

    def totals(numbers: np.ndarray) -> tuple[dict, float, float]:
        """The terms' sums, their weight, and the loss's denominator."""
        sums, total, denominator = [], 0.0, 0.0
        for some in np.split(numbers, range(256, len(numbers), 256)):
            examples, state = take(run.data, first + some), [copy_of(own)] if init else []
            batches = distinct(run.algo.prepare(run, params, examples, int(some[0]), *state)[0])
            for its_sums, each in in_step(results_of, batches, in_parts):
                sums.append(its_sums)
                parts.update({name: parts[name] + values.tolist() for name, values in each.items()})
            weight = total_weight(run, batches)
            total, denominator = total + weight, denominator + loss_denominator(run, batches, weight)
        return all_sum(sums), total, denominator

    def means(files: list[tuple[dict, float, float]]) -> dict:
        sums, totals, denominators = zip(*files)
        divisors = {name: sum(denominators if name == "loss" else totals) for its in sums for name in its}
        return {name: sum(its.get(name, 0) for its in sums) / divisor for name, divisor in divisors.items()}

    files = [totals(numbers) if len(numbers) else ({}, 0.0, 0.0) for numbers in data.spans]
    scores = {name: list(chain(*gather(values))) for name, values in parts.items()}
    denominator = sum(file[2] for file in files)  # the loss's scores are scaled so that their mean is the metric
    scores["loss"] = [value * len(scores["loss"]) / denominator for value in scores["loss"]]
    return with_sources(data, means(files), [means([file]) for file in files]), scores


def by_example(values: Tensor, weights: Tensor, batch: Batch) -> Tensor:
    """A term's values for each pair or sample. Those of a sample's tokens are not independent, so they are summed."""
    if weights.shape != batch.targets.shape or weights.count_nonzero() <= len(batch.lengths):
        return values[weights != 0]
    return sample_sums(values.where(weights != 0, 0), batch)[: len(batch.lengths)]


def answer_questions(run: Run, world: World, params: Params, questions: Dataset, greedy: bool) -> tuple:
    """Answer each question once, and show a few answers. Returns the metrics, the records and the Scores.

    With --eval-samples there is also pass@k. Every evaluation draws the same random numbers.
    """
    cfg, examples = run.cfg, take(questions, np.arange(len(questions)))
    # On the built-in task the right answers are known, whatever the rewards are.
    built_in = not (cfg.data or cfg.eval_data) and has_prompt(questions[0][1])

    def answers(count: int, sampler: Sampler) -> Records:
        local = replace(for_evaluation(run, world, 0), cfg=replace(cfg, group_size=count), sampler=sampler)
        # Enough prompts to keep the slots full, but no more open environments than slots.
        groups, at_once = [], max((1 if world.env else 16) * cfg.decode_rows // count, 1)
        for start in range(0, max(gather(len(examples))), at_once):
            some = examples[start : start + at_once]
            groups += grade(world, local, some, sample_episodes(local, params, some, EVALUATION))[1]
        return sorted(groups, key=lambda group: group[0]["group"])

    def is_right(record: dict, row: dict) -> bool:
        """With no grader and only one reward, an answer passes if that is 1 or more."""
        if graded:
            return record.get("correct", False)
        return task_reward(record["reply"], row) if built_in else sum(record["rewards"].values()) >= 1

    def right_counts(groups: Records, numbers: np.ndarray) -> list[int]:
        return [sum(is_right(record, questions[n][1]) for record in groups[n]) for n in numbers]

    def metrics_of(numbers: np.ndarray) -> dict:
        metrics = summarise([groups[number] for number in numbers])
        metrics |= {"accuracy": fmean(right_counts(groups, numbers))} if graded or built_in else {}
        right = right_counts(sampled, numbers) if n else []
        return metrics | {f"pass@{k}": fmean(pass_at(k, n, c) for c in right) for k in sizes}

    sampler, n = replace(run.sampler, vocab=world.tokenizer.size), cfg.eval_samples
    groups = answers(1, Sampler(sampler.vocab, sampler.stops, context=sampler.context) if greedy else sampler)
    for (record,), (_, row) in zip(groups[:4], questions):
        show_answer(record, row)
    sampled = answers(n, sampler) if n else []
    sizes = sorted({n, *(2**power for power in range(n.bit_length()))} - {0})
    records = [*chain(*groups), *(record | {"for_pass_at_k": True} for record in chain(*sampled))]
    graded = any("correct" in record for record in records)
    if n and not (graded or built_in) and len({name for record in records for name in record["rewards"]}) > 1:
        sizes = []
        say("There is no pass@k, since none of the rewards says right or wrong. One that returns True or False does.")
    each = [metrics_of(numbers) if len(numbers) else {} for numbers in questions.spans if len(questions.files) > 1]
    scores: Scores = {"reward": [record["reward"] for (record,) in groups]}
    scores |= {"accuracy": right_counts(groups, np.arange(len(groups)))} if graded or built_in else {}
    pooled = metrics_of(np.arange(len(questions)))
    return with_sources(questions, pooled, each), sorted(records, key=itemgetter("group")), scores


def show_answer(record: dict, row: dict) -> None:
    """On one line: the question, each turn after it, and the rewards."""
    chat = record.get("episode") or [*prompt_of(row), {"role": "assistant", "content": record["reply"]}]
    texts = [repr(message["content"][:200]) for message in chat[opening_length(chat, record.get("turns", 1)) - 1 :]]
    say(f"  {' -> '.join(texts)}  {summary(record['rewards'], list(record['rewards']))}")


def pass_at(k: int, n: int, c: int) -> float:
    """The chance that k answers include a right one, estimated without bias from n answers of which c are right.

    Chen et al. 2021, "Evaluating Large Language Models Trained on Code", arXiv:2107.03374.
    """
    return 1 - math.comb(n - c, k) / math.comb(n, k)


# ── --keep-best ──

LOSSES = ("eval/loss", "eval/value_loss", "eval/ce", "eval/kd", "eval/kl", "eval/balance")


def scale_of(cfg: Config, folder: Folder, metric: str) -> str:
    """A digest of the code and the settings that decide what a value of `metric` means."""
    if is_loss(metric) or not folder.questions:
        return digest([cfg.beta, cfg.alpha, cfg.kd_temperature, cfg.balance, *{cfg.kd_reverse} - {0}])
    code = [contents for name, contents in folder.inputs.items() if name.startswith(("--reward", "--env"))]
    sampling = [cfg.temperature, cfg.top_k, cfg.top_p] if "pass@" in metric else []
    weights = cfg.reward_weights if metric.startswith("eval/reward") else ()
    return digest([code, cfg.reward_clip, cfg.max_new_tokens, cfg.max_turns, sampling, *weights])


def is_loss(metric: str) -> bool:
    return any(f"{metric}/".startswith(f"{loss}/") for loss in LOSSES)


def write_if_better(run: Run, state: State, folder: Folder, metric: str, fetch: Fetch) -> None:
    """The best value is saved with its model, so it survives a resume. A tie keeps the earlier model."""
    cfg, path, value = run.cfg, folder.out / "best", state.unlogged[metric]
    held = [file.info["identity"] for data in (folder.held_out, folder.questions) if data for file in data.files]
    usual = "min" if is_loss(metric) else "max"
    way = next((way for way in ("min", "max") if f"{cfg.keep_best}".startswith(f"{way}:")), usual)
    measure, scale = digest([metric, held, cfg.reward, cfg.env, *{way} - {usual}]), scale_of(cfg, folder, metric)
    if not math.isfinite(value):
        return
    if state.step and (path / "best.json").exists():
        best = read_json(path / "best.json")
        if best["measure"] != measure or best.get("scale", scale) != scale:
            kept = path.rename(path.with_name(f"best-{best['step']}"))
            say(f"best/ was chosen by another metric, reward or data. It is now {kept.name}. The choice starts anew.")
        elif value >= best["value"] if way == "min" else value <= best["value"]:
            return
    with publish(path) as new:
        write_policy(new, run, state, folder, fetch)
        if cfg.lora_rank:
            write_adapter(new / "adapter", run, state, folder, fetch)
        write_json(new / "best.json", dict(metric=metric, value=value, step=state.step, measure=measure, scale=scale))
    say(f"{metric} {value:.4g} is the {'lowest' if way == 'min' else 'highest'} so far. That model is in {path}.")
