"""Writes the agent's data to dataset/agent/: calls on bare sums for SFT, and word problems for GRPO and evaluation.

No word problem is ever shown solved, so which sum it asks for is left for GRPO to find out.
"""

import json
import random
from pathlib import Path

PROBLEMS = {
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
    """(a, operator, b, result), all different."""
    rng, found = random.Random(0), dict[tuple, None]()
    while len(found) < count:
        operator = "+-*/"[len(found) % 4]
        x, y = (rng.randint(112, 989) if operator in "*/" else rng.randint(1112, 9889) for _ in range(2))
        a, b, result = {"+": (x, y, x + y), "-": (x + y, y, x), "*": (x, y, x * y), "/": (x * y, y, x)}[operator]
        found[a, operator, b, result] = None
    return list(found)


def shown(a: int, operator: str, b: int, result: int) -> dict:
    call = {"name": "calc", "arguments": {"expression": f"{a} {operator} {b}"}}
    messages = [
        {"role": "user", "content": f"What is {a} {operator} {b}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(result)},
        {"role": "assistant", "content": f"It is {result}."},
    ]
    return {"messages": messages}


def asked(a: int, operator: str, b: int, result: int) -> dict:
    return {"question": random.Random(a + b).choice(PROBLEMS[operator]).format(a, b), "answer": result}


if __name__ == "__main__":
    rest, folder = sums(1300), Path("dataset/agent")
    folder.mkdir(parents=True, exist_ok=True)
    for name, count, row in [("held-out", 100, asked), ("calls", 200, shown), ("problems", 1000, asked)]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row(*one)) + "\n" for one in rest[:count]))
        rest = rest[count:]
    print(f"Wrote {folder}")
