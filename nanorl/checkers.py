"""Rewards that say right or wrong by a row's "answer", and the check that they can use every row's."""

import json
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator

from nanorl import math_worker
from nanorl.errors import UserError, extra, require
from nanorl.numerals import final_number, is_list, without_thoughts
from nanorl.report import say
from nanorl.rows import as_text
from nanorl.tasks import task_reward


def answer_of(row: dict) -> str:
    return as_text(row.get("answer"), '"answer"')


def number_reward(completion: str, row: dict) -> float:
    """1 if the reply's final number is that of the row's "answer", else 0."""
    right = final_number(answer := answer_of(row))
    plain = right is not None and not is_list(answer)
    require(plain, f'"answer" has no number that is plainly its one result: {answer[-60:]!r}. Try --reward math')
    return float(final_number(completion) == right)


def equivalent(pairs: list[tuple[str, str]]) -> list[bool | None]:
    """math-verify's verdict on each (answer, reply). None if it cannot read the answer, or runs out of time."""
    verdicts: list[bool | None] = []
    while rest := pairs[len(verdicts) :]:
        command = [sys.executable, "-P", math_worker.__file__]  # as a file, which spares it importing torch
        lines = "".join(json.dumps(pair) + "\n" for pair in rest)
        worker = subprocess.run(command, input=lines, capture_output=True, text=True, process_group=0)
        timed_out = worker.returncode == -signal.SIGALRM
        require(
            timed_out or not worker.returncode, f"math-verify ended with {worker.returncode}: {worker.stderr[-300:]}"
        )
        verdicts += [*map(json.loads, worker.stdout.splitlines()), *[None] * timed_out]
    return verdicts


def math_rewards(completions: list[str], rows: list[dict]) -> list[float | None]:
    """1 for each reply that is mathematically equivalent to its row's "answer", else 0."""
    verdicts = equivalent([(answer_of(row), without_thoughts(text)) for text, row in zip(completions, rows)])
    if slow := verdicts.count(None):
        say(f"warning: math-verify gave up on {slow} of the replies, after {math_worker.SECONDS} s each. They score 0.")
    return [float(bool(verdict)) for verdict in verdicts]


def unusable(checker: str, rows: Iterable[dict]) -> Iterator[tuple[int, str]]:
    """The numbers of the rows whose answers `checker` cannot use, with the cause."""
    for_math: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        try:
            if checker == "math":
                for_math.setdefault(answer_of(row), []).append(number)
            else:
                {"task": task_reward, "number": number_reward}[checker]("", row)
        except UserError as error:
            yield number, str(error)
    if checker == "math":
        extra("math_verify", "math")
        answers = [answer for answer in for_math if not answer.isdigit()]
        for answer, verdict in zip(answers, equivalent([(answer, "") for answer in answers])):
            if verdict is None:
                yield from (
                    (number, f'math-verify cannot read "answer": {answer[-60:]!r}') for number in for_math[answer]
                )
