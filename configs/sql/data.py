"""Writes dataset/sql/: questions about small random tables, each with a query that answers it.

SFT sees each kind of question in its first wording alone. The other wordings are left for the later stages to learn.
"""

import json
import random
from pathlib import Path

TABLES = {
    "staff": ("city", "age", "salary"),
    "books": ("genre", "pages", "price"),
    "ships": ("port", "length", "crew"),
    "songs": ("album", "seconds", "plays"),
    "farms": ("county", "acres", "cows"),
    "teams": ("league", "wins", "goals"),
}
LABELS = "Alder Birch Cedar Elm Maple Oak Pine Willow".split()
QUESTIONS = {
    "SELECT COUNT(*) FROM {table} WHERE {x} > {n}": (
        "How many have {x} greater than {n}?",
        "Count those whose {x} exceeds {n}.",
    ),
    "SELECT name FROM {table} WHERE {x} < {n}": (
        "Which names have {x} less than {n}?",
        "Name those with {x} under {n}.",
    ),
    "SELECT AVG({x}) FROM {table} WHERE {kind} = '{label}'": (
        "What is the average {x} where the {kind} is {label}?",
        "Give the mean {x} in {kind} {label}.",
    ),
    "SELECT SUM({x}) FROM {table} WHERE {y} > {n}": (
        "What is the sum of {x} where {y} is greater than {n}?",
        "Add up the {x} of those with {y} above {n}.",
    ),
    "SELECT name FROM {table} ORDER BY {x} DESC LIMIT 1": (
        "Which name has the highest {x}?",
        "Name the one that leads in {x}.",
    ),
    "SELECT {kind}, MIN({x}) FROM {table} GROUP BY {kind}": (
        "For each {kind}, what is the minimum {x}?",
        "List every {kind} with its lowest {x}.",
    ),
}


def problem(rng: random.Random, wordings: int) -> dict:
    """The row's "setup" makes the table. Its numbers all differ, so a wrong query seldom gives the right rows."""
    table, (kind, *numeric) = rng.choice(list(TABLES.items()))
    labels, numbers = rng.sample(LABELS, 3), rng.sample(range(10, 100), 48)
    values = ", ".join(str((f"item {i}", labels[i % 3], numbers[i], numbers[24 + i])) for i in range(24))
    schema = f"{table}({', '.join(['name', *rng.sample([kind, *numeric], 3)])})"
    setup = f"CREATE TABLE {schema}; INSERT INTO {table}(name, {kind}, {', '.join(numeric)}) VALUES {values};"
    x, y = rng.sample(numeric, 2)
    parts = dict(table=table, kind=kind, x=x, y=y, n=rng.randint(30, 80), label=labels[0])
    query, questions = rng.choice(list(QUESTIONS.items()))
    question = rng.choice(questions[:wordings]).format(**parts)
    return {"question": f"Table {schema}. {question}", "answer": query.format(**parts), "setup": setup}


if __name__ == "__main__":
    rng, seen, folder = random.Random(0), set[str](), Path("dataset/sql")
    folder.mkdir(parents=True, exist_ok=True)
    for name, count, wordings in [("held-out", 200, 2), ("solved", 80, 1), ("problems", 1000, 2)]:
        with (folder / f"{name}.jsonl").open("w") as file:
            start = len(seen)
            while len(seen) < start + count:
                if (row := problem(rng, wordings))["question"] not in seen:
                    seen.add(row["question"])
                    file.write(json.dumps(row) + "\n")
    print(f"Wrote {folder}")
