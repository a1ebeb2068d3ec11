"""Print a step's episodes, by group and turn by turn: python -m nanorl.show runs/NAME [--step N] [--eval]."""

import json
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import tyro

from nanorl.envs.episodes import named_values, opening_length
from nanorl.errors import blame, require
from nanorl.io.terminal import run_main, say
from nanorl.runtime.flags import given_flags
from nanorl.runtime.folder import EVAL_LOG, SAMPLES_LOG
from nanorl.runtime.report import summary, whole_lines
from nanorl.text.messages import REASONING_KEYS


@dataclass(frozen=True)
class Flags:
    """Text from the data, the model and the environment stands behind a bar, with its control characters escaped."""

    run: tyro.conf.Positional[Path]
    """A run's folder, or a file from nanorl.generate --out."""
    step: int | None = None
    """By default, the last."""
    eval: bool = False
    """Show evaluation's episodes, and not training's."""


def records_of(path: Path, step: int | None) -> list[dict]:
    """Those of one step. The log may be far larger than memory."""
    steps, found = [], list[dict]()
    for number, records in groupby((record for _, record in whole_lines(path) if record), lambda r: r["step"]):
        steps.append(number)
        found = list(records) if step in (None, number) else found
    listed = ", ".join(map(str, steps if len(steps) < 12 else [*steps[:3], "...", *steps[-3:]])) or "none"
    require(found, f"{path} has no such step. It has: {listed}")
    return found


def show_messages(messages: list[dict]) -> None:
    for message in messages:
        thoughts = [f"({key}) {message[key]}" for key in REASONING_KEYS if key in message]
        calls = [f"(call) {json.dumps(call['function'], ensure_ascii=False)}" for call in message.get("tool_calls", [])]
        for number, line in enumerate("\n".join(filter(None, [*thoughts, message["content"], *calls])).split("\n")):
            say(f"  {'' if number else message['role']:9} │ {line}")


def show_group(records: list[dict]) -> None:
    """The opening is shown once, unless the episodes differ in it."""
    shown = None
    for number, record in enumerate(records, 1):
        reply = {"role": "assistant", "content": record.get("reply", "")}
        chat = record.get("episode") or [{"role": "prompt", "content": record["prompt"]}, reply]
        start = opening_length(chat, record.get("turns", 1))
        if chat[:start] != shown:
            show_messages(shown := chat[:start])
        values = {"reward": record["reward"]} | named_values(record)
        texts = {name: values.pop(name) for name in list(values) if isinstance(values[name], str | None)}
        verdict = {True: "right", False: "wrong"}.get(record.get("correct", ""))
        notes = [summary(values, list(values)) or "no reward", verdict, record.get("left_out")]
        notes += ["cut off" * (record.get("finished") is False), "sampled for pass@k" * ("for_pass_at_k" in record)]
        say(f"\nEpisode {number}:  {'  '.join(filter(None, notes))}")
        texts["feedback"] = record.get("feedback")
        show_messages(chat[start:] + [{"role": name, "content": text} for name, text in texts.items() if text])


def main(args: list[str]) -> None:
    flags = Flags(**given_flags(Flags, args, "run"))
    path = flags.run if flags.run.is_file() else flags.run / (EVAL_LOG if flags.eval else SAMPLES_LOG)
    hint = ". Try --eval" * (not flags.eval and (flags.run / EVAL_LOG).exists())
    require(path.is_file(), f"{path}: no such file, so there are no episodes to show{hint}")
    with blame(f"{path} is no log of episodes", KeyError):
        for (step, group), records in groupby(records_of(path, flags.step), lambda r: (r["step"], r["group"])):
            say(f"── Step {step}, group {group} ──")
            show_group(list(records))
            say("")


if __name__ == "__main__":
    run_main(main)
