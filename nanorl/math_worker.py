"""math-verify in a process of its own: a line of JSON in, [answer, reply], and a line out.

That is whether the two are equivalent, or null if the answer cannot be read. SymPy can take for ever over one
expression, in code that Python cannot interrupt, so an alarm that nothing catches ends the process.
"""

import json
import re
import signal
import sys

SECONDS = 5


def as_latex(answer: str) -> str:
    """An answer is bare LaTeX, unless it marks its mathematics as a reply would."""
    if "\\boxed" in answer:
        return answer
    answer = answer.rpartition("####")[2].strip()
    return answer if re.search(r"(?<!\\)(\$.+\$|\\[(\[])", answer) else f"\\boxed{{{answer}}}"


def main() -> None:
    from math_verify import parse, verify  # type: ignore[import-untyped]

    for line in sys.stdin:
        answer, reply = json.loads(line)
        signal.alarm(SECONDS)
        right = parse(as_latex(answer), parsing_timeout=0)
        readable = any(not isinstance(form, str) for form in right)
        verdict = verify(right, parse(reply, parsing_timeout=0), timeout_seconds=0) if readable else None
        signal.alarm(0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
