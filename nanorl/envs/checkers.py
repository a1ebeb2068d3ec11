"""Rewards that compare a reply with the row's "answer", and the check that they can use every row's answer."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction

from nanorl.envs import math_worker
from nanorl.envs.answers import final_answer, final_number, has_words, is_ambiguous, number_in, without_reasoning
from nanorl.envs.math_worker import same_number
from nanorl.errors import UserError, require
from nanorl.io.terminal import import_extra, say
from nanorl.text.rows import as_text


def task_reward(completion: str, row: dict) -> float:
    """1 if the reply names the right word and no other word of the list, else 0."""
    require({"words", "answer"} <= row.keys(), 'the built-in task\'s rows have "words" and "answer"; this one does not')
    return float(set(re.findall(r"\w+", without_reasoning(completion).lower())) & set(row["words"]) == {row["answer"]})


def answer_of(row: dict) -> str:
    return as_text(row.get("answer"), '"answer"')


def number_reward(completion: str, row: dict) -> float:
    """1 if the reply's final answer is the number that the row's "answer" gives, else 0."""
    right, given = number_in(final_answer(answer := answer_of(row), whole=True)), final_number(completion)
    if right is None or is_ambiguous(answer):
        raise UserError(f'"answer" has no number that is plainly its one result: {answer[-60:]!r}. Try --reward math')
    return float(given is not None and same_number(given, right))


def plain_number(answer: str) -> Fraction | None:
    """Its value, if it is surely a number. In `2 ab`, unlike in `2 eggs`, the letters may be variables."""
    rest = re.sub(r"\\(text\w*|mathrm|mbox) ?\{[^{}]*}|\\[a-zA-Z]+|\d[eE][-+]?\d| ?x ?10| [a-zA-Z]{3,}.*", "", answer)
    return None if re.search("[a-zA-Z=]", rest) else number_in(answer)


def as_fraction(number: Fraction) -> str:
    return f"{Decimal(number.numerator)}/{Decimal(number.denominator)}"  # str refuses an int of over 4,300 digits


def as_box(answer: str) -> str:
    """An answer for math-verify, which would take `18 eggs` for a product, 5e-3 for a difference, and 2ab for 2."""
    left, equals, result = re.sub(r"(?<!\\)(\$|\\[][()])|\*\*(?!\d)", "", answer).strip(" .\n").rpartition("=")
    if (number := plain_number(result)) is not None and "%" not in result:
        result = as_fraction(number)
    result = re.sub(r"(?<=\d)[eE]([-+]?\d+)", r"\\times10^{\1}", result)
    result = re.sub(r"(?<=\d)(?!([kcm]m|[km]g|ml|ft|lb|oz|hr|i|e)$)([a-z]{1,2})$", r"{\2}", result)
    return f"\\boxed{{{left}{equals}{result}}}"


def right_answer(row: dict) -> str:
    answer = final_answer(answer_of(row), whole=True)
    mixed = has_words(answer) and re.search(r"\d", re.sub(r"\{[^{}]*}", "", answer)) and plain_number(answer) is None
    require(
        not mixed or "\\boxed" in answer_of(row), f'"answer" mixes words and maths: {answer[-60:]!r}. Box its result'
    )
    return answer


def equivalent(pairs: list[tuple[str, str]]) -> list[bool | None]:
    """math-verify's verdict on each (answer, reply). None if it cannot read the answer, or runs out of time."""
    # Outside marked LaTeX it would read 2\sqrt{3} as 2, so it looks there only in a reply that has a plain number.
    requests = [json.dumps([answer, reply, final_number(reply) is None]) + "\n" for answer, reply in pairs]
    command = [sys.executable, "-P", math_worker.__file__]  # as a file, so that it does not import torch
    verdicts: list[bool | None] = []
    while lines := "".join(requests[len(verdicts) :]):
        worker = subprocess.run(command, input=lines, capture_output=True, text=True, process_group=0)
        timed_out = worker.returncode == -signal.SIGPROF
        require(timed_out or not worker.returncode, f"math-verify failed ({worker.returncode}): {worker.stderr[-300:]}")
        verdicts += [*map(json.loads, worker.stdout.splitlines()), *[None] * timed_out]
    return verdicts


def compare_plainly(right: str, given: str) -> bool | None:
    """The verdict, if it needs no algebra. 50% may stand for 50 or for 0.5."""
    a, b = plain_number(right), plain_number(given)
    if a is None or b is None:
        return None if given.strip() else False
    return same_number(a, b) or (None if "%" in right + given else False)


def math_rewards(completions: list[str], rows: list[dict]) -> list[float | None]:
    """1 for each reply whose final answer is mathematically equivalent to its row's "answer", else 0."""
    pairs = [(right_answer(row), final_answer(text)) for text, row in zip(completions, rows)]
    verdicts = {pair: compare_plainly(*pair) for pair in pairs}
    hard = [pair for pair, verdict in verdicts.items() if verdict is None]
    verdicts |= zip(hard, equivalent([(as_box(right), as_box(given)) for right, given in hard]))
    if slow := sum(verdicts[pair] is None for pair in pairs):
        say(f"warning: math-verify gave up on {slow} of the replies, after {math_worker.SECONDS} s each. They score 0.")
    return [float(bool(verdicts[pair])) for pair in pairs]


def unusable(checker: str, rows: Iterable[dict]) -> Iterator[tuple[int, str]]:
    """The numbers of the rows whose answers `checker` cannot use, with the cause."""
    for_math: dict[str, list[int]] = {}
    for number, row in enumerate(rows):
        try:
            if checker == "math":
                for_math.setdefault(right_answer(row), []).append(number)
            else:
                {"task": task_reward, "number": number_reward}[checker]("", row)
        except UserError as error:
            yield number, str(error)
    if checker == "math":
        import_extra("math_verify", "math")
        answers = [answer for answer in for_math if plain_number(answer) is None]
        for answer, verdict in zip(answers, equivalent([(as_box(answer), "") for answer in answers])):
            if verdict is None:
                cause = f'math-verify cannot read "answer": {answer[-60:]!r}'
                yield from ((number, cause) for number in for_math[answer])
