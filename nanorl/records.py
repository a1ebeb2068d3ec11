"""A record of each episode, with its text and its rewards, as samples.jsonl has it; and the metrics of many."""

from collections import Counter
from itertools import chain
from statistics import fmean

from nanorl.data import Example
from nanorl.distributed import gather
from nanorl.episodes import Episode, Episodes
from nanorl.errors import require
from nanorl.report import say
from nanorl.rewards import Reward, score
from nanorl.rows import prompt_of
from nanorl.tokenizer import Tokenizer, decode

Records = list[list[dict]]  # a group for each prompt


def reward_records(
    tokenizer: Tokenizer, rewards: dict[str, Reward], examples: list[Example], episodes: Episodes, env: bool = False
) -> Records:
    """Rewards get the last reply and the row. With an `env`, that has the whole conversation as "episode"."""

    def unscored(example: Example, episode: Episode) -> dict:
        record: dict = dict(group=example.index, prompt=decode(tokenizer, example.samples[0].ids.tolist()))
        if episode.left_out:
            return record | dict(reward=None, rewards={}, left_out=episode.left_out)
        record |= dict(reply=episode.messages[-1]["content"], reward=None, rewards={})
        record |= dict(length=len(episode.logprobs), finished=not episode.cut_off)
        return record | (dict(turns=episode.turns, episode=prompt_of(example.row) + episode.messages) if env else {})

    records = [[unscored(example, episode) for episode in group] for example, group in zip(examples, episodes)]
    kept = [
        (record, episode, example.row | ({"episode": record["episode"]} if env else {}))
        for example, *groups in zip(examples, records, episodes)
        for record, episode in zip(*groups)
        if not episode.left_out
    ]
    replies, rows = [record["reply"] for record, _, _ in kept], [row for _, _, row in kept]
    parts = score(rewards, replies, rows, [episode.in_thought for _, episode, _ in kept])
    for (record, episode, _), part in zip(kept, parts):
        record["rewards"] = part if episode.reward is None else {"env": episode.reward} | part
        record["reward"] = sum(record["rewards"].values()) if record["rewards"] else None
    return records


def from_all_ranks(records: Records) -> Records:
    return sorted(chain(*gather(records)), key=lambda group: group[0]["group"])


def summarise(groups: Records) -> dict:
    """Means over episodes, with reward first."""
    records = [record for record in chain(*groups) if "left_out" not in record]
    columns = {"reward": [record["reward"] for record in records if record["rewards"]]}
    for record in records:
        for name, value in record["rewards"].items():
            columns.setdefault(f"reward/{name}", []).append(value)
    columns |= {"reply_length": [r["length"] for r in records], "cut_off": [not r["finished"] for r in records]}
    columns["turns"] = [record["turns"] for record in records if "turns" in record]
    return {name: fmean(column) for name, column in columns.items() if column}


def count_left_out(records: list[dict]) -> int:
    """The episodes that a server's events cost. They are named, and if they are most of the step's, it stops."""
    causes = Counter(record["left_out"] for record in records if "left_out" in record)
    listed = ", ".join(f"{count} {cause}" for cause, count in causes.items())
    what = f"{causes.total()} of the server's {len(records)} replies are left out: {listed}"
    require(2 * causes.total() <= len(records), f"{what}. See the server's log, and that it has this model")
    if causes:
        say(f"warning: {what}.")
    return causes.total()
