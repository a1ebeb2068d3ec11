"""--dry-run: which tokens would train, and the memory that a rank would need."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from nanorl.distributed import world_size
from nanorl.envs.episodes import World, named_values, reward_records
from nanorl.experience import with_reply
from nanorl.io.terminal import say
from nanorl.losses import IGNORE
from nanorl.rollout import Reply
from nanorl.run import Episode, Example, Run
from nanorl.runtime.evaluate import for_evaluation
from nanorl.runtime.folder import Folder
from nanorl.runtime.memory import GIB, estimate
from nanorl.step import examples_before, take, usual_numbers
from nanorl.text.dataset import Dataset
from nanorl.text.tokenizer import decode


def preview(run: Run, folder: Folder) -> None:
    """Print the first step's first rows, with what trains between ⟦ and ⟧, and how the sources are mixed."""
    tokenizer, examples = folder.source.tokenizer, take(run.data, usual_numbers(run, 0, 0)[:3])
    samples: list = [sample for example in examples for sample in example.samples]
    if run.algo.samples:
        episodes = play_one_turn(run, folder.world, examples)
        samples = episodes if run.cfg.env else samples
    elif folder.questions:
        play_one_turn(for_evaluation(run, folder.world, 0), folder.world, take(folder.questions, np.arange(1)))
    for sample in samples:
        spans = groupby(zip(map(int, sample.ids), np.array(sample.labels) != IGNORE), key=lambda token: token[1])
        texts = [(decode(tokenizer, (id for id, _ in span)), trained) for trained, span in spans]
        say("".join(f"⟦{text}⟧" if trained else text for text, trained in texts) + "\n" + "-" * 40)
    low, median, high, most = np.percentile(folder.data.lengths, [0, 50, 95, 100])
    say("⟦Trained tokens⟧ are marked.")
    if most > 1:  # or `reset` writes all the prompts
        say(f"Tokens an example: min {low:.0f}, median {median:.0f}, 95% {high:.0f}, max {most:.0f}.")
    if len(folder.data.files) > 1 and not run.algo.choose:
        show_mix(run, folder.data)


def play_one_turn(run: Run, world: World, examples: list[Example]) -> list:
    """An episode of each example, after a made-up reply and the environment's answer. Each reward scores the first."""
    ids = world.tokenizer.literal.encode("A made-up reply.", add_special_tokens=False).ids + [run.sampler.stops[0]]
    episodes = {i: Episode(e.samples[0].ids.tolist(), e.samples[0].labels.tolist()) for i, e in enumerate(examples)}
    with run.environment(replace(run, cfg=replace(run.cfg, group_size=1)), examples, 0) as (opened, respond):
        played: dict = respond({i: with_reply(e, Reply(ids, [], True)) for i, e in (episodes | opened).items()})
    for (record,) in reward_records(world, run, examples[:1], [[played[0]]] if played else []):
        said = named_values(record) | {key: record[key] for key in ("correct", "feedback") if key in record}
        say(f"A made-up reply gets {said or 'no score'}.")
    return list(played.values())


def show_mix(run: Run, data: Dataset) -> None:
    total, weights = examples_before(len(data), run.cfg.batch_size, run.steps), run.cfg.data_weights or data.sizes
    for file, size, share in zip(data.files, data.sizes, np.divide(weights, sum(weights))):
        say(f"{file.path}: {size:,} examples, {share:.1%} of the mix, each seen {share * total / size:.3g} times.")


def show_estimate(run: Run, folder: Folder) -> None:
    parts, dtype = estimate(run, folder, world_size()), str(run.compute.dtype).removeprefix("torch.")
    where = f"{world_size()} x {run.compute.layout.device.type}, {dtype}"
    say(f"Estimated memory of a rank, on {where}: {sum(parts.values()) / GIB:.1f} GiB.")
    for name, size in parts.items():
        if size:
            say(f"  {size / GIB:6.2f}  {name}")
    if run.algo.samples:
        say("That is if all replies reach their limits. Shorter ones take less.")
    split = replace(run, cfg=replace(run.cfg, shard=True))
    totals = [f"{sum(estimate(split, folder, ranks).values()) / GIB:.1f} GiB on {ranks}" for ranks in (2, 8)]
    say(f"With --shard: {' ranks, '.join(totals)}.")
