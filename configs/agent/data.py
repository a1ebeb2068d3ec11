"""Writes the agent's data to dataset/agent/: solved problems for SFT, and other stories for GRPO and evaluation.

Those are never shown solved, so which operation each asks for is left for GRPO to find out.
"""

import json
import random
from pathlib import Path

SHOWN = {
    "+": ["A jar holds {} beans. Tom puts in {}. What is the new count?"],
    "-": ["A rope of {} inches loses {}. What is its length?"],
    "*": ["Each of {} boxes weighs {} grams. What do they weigh?"],
    "/": ["Cut {} yards into {} equal parts. How long is one?"],
}
ASKED = {
    "+": [
        "A town had {} people, and {} more moved in. How many live there now?",
        "Ana has {} stamps and Ben has {}. How many do they have together?",
    ],
    "-": [
        "A shop had {} pens and sold {}. How many are left?",
        "One tower has {} steps and another has {}. How many more has the first?",
    ],
    "*": [
        "An orchard has {} rows of {} trees. How many trees has it?",
        "A hall sold {} tickets at {} dollars each. How much did it take?",
    ],
    "/": [
        "{} coins are shared equally among {} sailors. How many does each get?",
        "{} eggs are packed in crates of {}. How many crates are filled?",
    ],
}


def sums(count: int) -> list[tuple[int, str, int, int]]:
    """(a, operator, b, result), all different. Always b divides a, so the numbers do not give the operator away."""
    rng, found = random.Random(0), dict[tuple, None]()
    while len(found) < count:
        operator, b = "+-*/"[len(found) % 4], rng.randint(112, 989)
        a = b * rng.randint(112, 989)
        found[a, operator, b, {"+": a + b, "-": a - b, "*": a * b, "/": a // b}[operator]] = None
    return list(found)


def shown(a: int, operator: str, b: int, result: int) -> dict:
    call = {"name": "calc", "arguments": {"expression": f"{a} {operator} {b}"}}
    messages = [
        {"role": "user", "content": random.Random(a).choice(SHOWN[operator]).format(a, b)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(result)},
        {"role": "assistant", "content": f"It is {result}."},
    ]
    return {"messages": messages}


def asked(a: int, operator: str, b: int, result: int) -> dict:
    return {"question": random.Random(a).choice(ASKED[operator]).format(a, b), "answer": result}


if __name__ == "__main__":
    rest, folder = sums(1300), Path("dataset/agent")
    folder.mkdir(parents=True, exist_ok=True)
    for name, count, row in [("held-out", 100, asked), ("calls", 200, shown), ("problems", 1000, asked)]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row(*one)) + "\n" for one in rest[:count]))
        rest = rest[count:]
    print(f"Wrote {folder}")
