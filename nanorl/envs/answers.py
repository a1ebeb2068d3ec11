"""Finding a text's final answer, and reading it as a number. `number` and `math` use this on replies and on rows."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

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
    (r"[−–]", "-"),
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
    r" ?(?:pi|sqrt|squared|cubed|dozen|hundred|thousand|[mb]illion|trillion|and a half)\b",
]
UNIT = r"(?: ?(?:/ ?)?(?!or\b|and\b)(?:[a-z]{2,}|[mgshL])\b)*"  # miles per hour, km/h


def without_formatting(text: str) -> str:
    text = re.sub("[¼-¾⅐-⅞]", lambda part: " " + unicodedata.normalize("NFKC", part[0]).replace("⁄", "/"), text)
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
MARK = re.compile(rf"(?P<box>{BOX})|(?P<tag><answer>)|(?P<heading>####+)|\banswer\**(?P<said> is\b:?|:)", re.I)
BETWEEN_BOXES = r"[\s$]*(,|,? ?(\\text\{)? ?(and|or) ?}?)[\s$]*"
LATEX = re.compile(r"(?s)(?<![\\\d])(?:\$\$([^$]+)\$\$|\$([^$]+)\$|\\\[(.+?)\\]|\\\((.+?)\\\))")
WORD = r"(?i)(?<![\\\w])(?!(and|sin|cos|tan|log|exp|sqrt)\b)([^\W\d_]{3,}|(so|it|is|we|of) )"
CLAUSE_END = r"\n|[.!] |[,;] (?=[a-z]{2,} )| because | since "
RETRACTION = r"(?i)\b(wait|wrong|actually|rather|mistake|incorrect)\b"


def without_reasoning(text: str) -> str:
    """`text` without its <think> blocks. One may be unfinished, or have been opened by the prompt."""
    return re.sub(r"(?s)<think>.*?(</think>|\Z)", "\n", text).rpartition("</think>")[2]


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
        answer, *more = re.split(CLAUSE_END if "is" in (mark["said"] or "") else r"\n", rest, maxsplit=1)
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
