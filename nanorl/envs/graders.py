"""The rewards that say right or wrong: `number` and `math`, which find a text's final answer, and the task's."""

import json
import re
import signal
import subprocess
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction

from nanorl.envs import math_worker
from nanorl.envs.math_worker import same_number
from nanorl.errors import UserError, require
from nanorl.io.terminal import import_extra, say
from nanorl.text.messages import as_text
from nanorl.text.replies import without_reasoning

# ── Numbers as people write them. What is not plainly one number is not read as one ──

DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)}}])-)?(?:(?P<whole>\d+) +(?=\d+/\d))?"
    rf"(?P<top>{DIGITS}(?:[eE][-+]?\d{{1,4}}(?!\d))?)(?:/(?P<bottom>{DIGITS}))?",
    re.ASCII,
)
# Replacements that turn LaTeX and other formatting around a number into plain text, in this order.
TO_PLAIN = [
    (r"\{,}|,\\!|(?<=\d)(?:\\[, ]|[\u2009\u202f])(?=\d{3}(?!\d))", ","),  # between thousands
    (r"- (?=\\[dt]?frac)", "-"),
    (r"(?<=\d)(?=\\[dt]?frac)|(?<=})(?=\d)", " "),  # so that no digits run into a fraction's
    (r"\\(?:text\w*|math(?:bf|rm|it)|mbox)\s*\{([^{}]*)}", r" \1 "),  # fonts
    (r"\\?[$%]|[€£¥₹°]|\^(?:\\circ|\{\\circ})", ""),  # money, per cent and degrees
    (r"\\[][()!]|\\(?:left|right|displaystyle)\b|(?<!\d)\*\*|\*\*(?!\d)", ""),  # markup
    (r"\\[,;: ]|[~\t\xa0]|\\(?:approx|q?quad|[rR]ightarrow|implies|end\{[^}]*})", " "),  # what only separates
    (r"[−–－]", "-"),
    (r"(?<=\d) *(?:\\times|\\cdot|[×x*·]) *10(?:\^|\*\*)(?:[{(] *([-+]?\d+) *[})]|([-+]?\d+))", r"e\1\2"),  # 3×10^5
    (r"\b([ckm]?m|in|ft|yd|mi|units?|inches|feet|meters?) *(?:\^[23]|\^\{[23]}|[²³])", r"\1"),  # areas and volumes
    (r"\\[dt]?frac *(?:(\d)|\{ *(-?[\d.,]+) *}) *(?:(\d)|\{ *([\d.,]+) *})", r"\1\2/\3\4"),  # \frac12, \frac{1}{2}
    (r" +", " "),
]
OPERAND = r"(?:[\d)}π]|(?<![\w<'])[a-zA-Z])"
OPERATOR = r"(?:[-+*×·÷/±<>≤≥≠]|[<>]=|\*\*)"
# What makes a number part of something larger, if it stands just before it or just after.
BEFORE = [
    r"[a-zA-Z_/±]|[-^√]\(?",  # x2, 10-5, 2^10
    r"\d[ :.]|\d or ",  # 2 000, 3:30, 18 or 19
    rf"{OPERAND} ?{OPERATOR} ?\(?|\d x |= - ",  # 3 + 4, x > 2
    r"[\w}^]\{[^}]*|\\[a-zA-Z]+ ?\(?",  # \sqrt{2}, \pm 2
    r"\b(?:sqrt|log|ln|sin|cos|tan|exp) ?\(?",
    r"(?<![\d,])\d+,|[(\[][^()\[\]]*\d, ?",  # 3,14 and (1, 2)
]
AFTER = [
    r"[a-fi-ln-rt-zA-KM-Z]\b",  # 2x, but not the units in 2m or 2kg
    r"[²³_(]|\)?\^| ?[√π∞]| ?\\[a-zA-Z]",  # 2^n, 2\pi
    rf" ?{OPERATOR} ?(?:[(√π\\]|(?![aI] )[a-zA-Z]\b(?!>))",  # 2 + x, but not "2 - a lot" or 2</b>
    r" ?(?:pi|sqrt|squared|cubed|dozen|hundred|thousand|[mb]illion|trillion|and a half)\b| ?[十百千万萬亿億천만억]",
]
CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
UNIT = rf"(?: ?(?:/ ?)?(?!or\b|and\b)(?:[a-z]{{2,}}|[mgshL])\b)*(?: ?[{CJK}]{{1,4}})?"  # km/h, 个


def without_formatting(text: str) -> str:
    text = re.sub("[¼-¾⅐-⅞]", lambda part: " " + unicodedata.normalize("NFKC", part[0]).replace("⁄", "/"), text)
    text = re.sub("[０-９．／％]", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    text = re.sub("(?<=10)[⁻⁺]?[⁰¹²³⁴-⁹]+", lambda power: "^" + unicodedata.normalize("NFKC", power[0]), text)
    for pattern, plain in TO_PLAIN:
        text = re.sub(pattern, plain, text)
    return text


def value_of(number: re.Match) -> Fraction | None:
    """Exact, at any length. None if it is part of an expression, or an improper mixed number."""
    before, after = number.string[: number.start()][-40:], number.string[number.end() :]
    if any(re.search(f"(?:{p})\\Z", before) for p in BEFORE) or any(re.match(p, after) for p in AFTER):
        return None
    digits = number["whole"] or "0", number["top"], number["bottom"] or "1"
    whole, top, bottom = (Fraction(Decimal(part.replace(",", ""))) for part in digits)
    if not bottom or number["whole"] and top >= bottom:
        return None
    return (whole + top / bottom) * (-1 if number["sign"] else 1)


def only_number(text: str) -> Fraction | None:
    """The number, if `text` has nothing else but an `x =` before it and a unit after."""
    text = re.sub(r"^[a-zA-Z] ?= ?|^\+|^\((.*)\)$", r"\1", text.strip()).strip()
    number = NUMBER.match(text)
    return value_of(number) if number and re.fullmatch(UNIT + r" ?\.?", text[number.end() :]) else None


def last_number(text: str) -> Fraction | None:
    numbers = list(NUMBER.finditer(text))
    return value_of(numbers[-1]) if numbers else None


def is_ambiguous(text: str) -> bool:
    """Whether it is several numbers and no words, as `1, 2` and `2 and 3` are, or may be a ledger's `(18)` or `18-`."""
    rest, count = NUMBER.subn("", without_formatting(text).strip())
    return rest in ("()", "-") or count > 1 and not re.sub(r"and|[^\w=#]", "", rest)


# ── The final answer ──

BOX = r"\\(?:boxed|fbox) ?\{"
SAID = r"\banswer\**(?: is\b:?|(?P<label>:))|(?:答案|答え|답)\**(?:[是为為は은][:：]?|[:：])|答[:：]"
MARK = re.compile(rf"(?P<box>{BOX})|(?P<tag><answer>)|(?P<heading>####+)|(?P<said>{SAID})", re.I)
BETWEEN_BOXES = r"[\s$]*(,|,? ?(\\text\{)? ?(and|or) ?}?)[\s$]*"
LATEX = re.compile(r"(?s)(?<![\\\d])(?:\$\$([^$]+)\$\$|\$([^$]+)\$|\\\[(.+?)\\]|\\\((.+?)\\\))")
WORD = r"(?i)(?<![\\\w])(?!(and|sin|cos|tan|log|exp|sqrt)\b)([^\W\d_]{3,}|(so|it|is|we|of) )"
CLAUSE_END = r"\n|[.!] |[,;] (?=[a-z]{2,} )| because | since |[，。；！（]"
RETRACTION = r"(?i)\b(wait|wrong|actually|rather|mistake|incorrect)\b|等等|不对|错了"


def has_words(text: str) -> bool:
    """Whether it has prose outside braces. Functions and LaTeX's commands are not prose."""
    return bool(re.search(WORD, re.sub(r"\{[^{}]*}", "", text)))


def boxed_answer(text: str) -> str:
    """What the last box holds, or several boxes as a list if only commas, "and" or "or" join them."""
    answers, end = list[str](), 0
    for box in list(re.finditer(BOX, text))[-20:]:
        depth, joined = 1, box.start() >= end and re.fullmatch(BETWEEN_BOXES, text[end : box.start()])
        for brace in re.compile(r"(?<!\\)[{}]").finditer(text, box.end()):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                answers, end = answers * bool(joined) + [text[box.end() : brace.start()]], brace.end()
                break
        else:
            answers = []  # the box was never closed
    return ", ".join(dict.fromkeys(answers))


def last_result(text: str, whole: bool) -> str:
    """The last number or marked LaTeX in prose. If `text` is the `whole` answer, it may also be bare maths or words."""
    if whole and not has_words(text):
        return text
    formulas = [match for match in LATEX.finditer(text) if re.search(r"[\d\\]", "".join(match.groups("")))]
    if formulas and not has_words(formulas[-1][0]) and not re.search(r"\d", text[formulas[-1].end() :]):
        return formulas[-1][0]
    numbers = list(NUMBER.finditer(without_formatting(text)))
    if numbers and value_of(numbers[-1]) is not None:
        return numbers[-1][0]
    return text if whole or not has_words(text) else ""


def final_answer(text: str, whole: bool = False) -> str:
    """The last answer that is marked by a box, <answer>, #### or "the answer is", or else the last result.

    It is empty if there is none. `whole` says that an unmarked `text` is nothing but the answer.
    """
    text = without_reasoning(text).rstrip()
    for mark in reversed(list(MARK.finditer(text))):
        rest = text[mark.end() :]
        if mark["box"]:
            return boxed_answer(text)
        if mark["tag"]:
            inside, closed, _ = rest.partition("</answer>")
            return last_result(inside, True) if closed else ""
        answer, *more = re.split(CLAUSE_END if mark["said"] and not mark["label"] else r"\n", rest, maxsplit=1)
        if mark["said"] and re.search(RETRACTION, rest):
            continue
        if only_number(without_formatting(answer)) is not None or LATEX.fullmatch(answer.strip(" .")):
            return boxed_answer(answer) or answer
        if not more and (mark["heading"] or re.search(r"\w", answer) and not has_words(answer)):  # else it opens a text
            return last_result(answer, True)
    return last_result(text, whole)


def number_in(answer: str) -> Fraction | None:
    """The value of an answer that is one number, or a calculation that ends in one."""
    plain = without_formatting(answer.replace("\\approx", "="))
    worked = "=" in plain and not re.search(r", |\b(or|and)\b", plain)
    return last_number(plain) if worked else only_number(plain)


def final_number(text: str) -> Fraction | None:
    return number_in(final_answer(text))


def is_number(answer: object) -> bool:
    """Whether a row's "answer" is a number or marks one as its result, where other text may merely end in one."""
    return number_in(final_answer(text) if MARK.search(text := str(answer)) else text.replace("=", " ")) is not None


# ── Comparing it with the row's "answer" ──


def reply_of(completion: str, row: dict) -> str:
    """All that a grader reads. In a run, the row has the reply without its reasoning and tool calls."""
    return row.get("final_reply", without_reasoning(completion))


def task_reward(completion: str, row: dict) -> bool:
    """Whether the reply names the right word and no other word of the list."""
    require({"words", "answer"} <= row.keys(), 'the built-in task\'s rows have "words" and "answer"; this one does not')
    return set(re.findall(r"\w+", reply_of(completion, row).lower())) & set(row["words"]) == {row["answer"]}


def answer_of(row: dict) -> str:
    return as_text(row.get("answer"), '"answer"')


def number_reward(completion: str, row: dict) -> bool:
    """Whether the reply's final answer is the number that the row's "answer" gives. One that was cut off has none."""
    right, given = number_in(final_answer(answer := answer_of(row), True)), final_number(reply_of(completion, row))
    if right is None or is_ambiguous(answer):
        raise UserError(f'"answer" has no number that is plainly its one result: {answer[-60:]!r}. Try --reward math')
    return given is not None and same_number(given, right) and not row.get("cut_off")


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
    boxed = "\\boxed" in answer_of(row)
    require(boxed or not mixed, f'"answer" mixes words and maths: {answer[-60:]!r}. Box its result')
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


def math_rewards(completions: list[str], rows: list[dict]) -> list[bool]:
    """Whether each reply's final answer is mathematically equivalent to its row's "answer"."""
    answers = ["" if row.get("cut_off") else final_answer(reply_of(text, row)) for text, row in zip(completions, rows)]
    pairs = list(zip(map(right_answer, rows), answers))
    verdicts = {pair: compare_plainly(*pair) for pair in pairs}
    hard = [pair for pair, verdict in verdicts.items() if verdict is None]
    verdicts |= zip(hard, equivalent([(as_box(right), as_box(given)) for right, given in hard]))
    if slow := sum(verdicts[pair] is None for pair in pairs):
        say(f"warning: math-verify gave up on {slow} of the replies, after {math_worker.SECONDS} s each. They score 0.")
    return [bool(verdicts[pair]) for pair in pairs]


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
