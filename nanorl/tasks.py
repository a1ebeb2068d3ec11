"""The built-in task: name the first or the last word of a list. Both are asked, so copying one position scores 50%."""

import json
import random
import re
from pathlib import Path

from nanorl.errors import require
from nanorl.files import digest
from nanorl.folders import build_once
from nanorl.numerals import without_thoughts

WORDS = "apple bread chair cloud dance eagle field glass horse house lemon money music night ocean".split()
WORDS += "paper plant queen river smile snow star stone sugar table tiger train water wheel window".split()
TRAINING_ROWS, HELD_OUT_ROWS = 4000, 100


def task_rows(count: int, seed: int = 0) -> list[dict]:
    """Rows with different lists. Each is a text, a chat, a pair and a prompt at once, to serve any algorithm."""
    rng, rows = random.Random(seed), dict[str, dict]()
    while len(rows) < count:
        words, which = rng.sample(WORDS, 4), ("first", "last")[len(rows) % 2]
        answer = words[0 if which == "first" else -1]
        count_named = rng.randint(2, 4)
        several = " ".join(words[:count_named] if which == "first" else words[-count_named:])
        wrong = rng.choice([several, several, rng.choice([word for word in words if word != answer])])
        question = f"What is the {which} word in this list: {' '.join(words)}?"
        chosen, rejected = (f'The {which} word is "{word}."' for word in (answer, wrong))
        prompt = [{"role": "system", "content": ""}, {"role": "user", "content": question}]
        row = dict(text=f"{question}\n{chosen}", prompt=prompt, completion=chosen, chosen=chosen, rejected=rejected)
        rows.setdefault(" ".join(words), row | dict(words=words, answer=answer))
    return list(rows.values())


def task_reward(completion: str, row: dict) -> float:
    """1 if the reply names the right word and no other word of the list, else 0."""
    require({"words", "answer"} <= row.keys(), 'the built-in task\'s rows have "words" and "answer"; this one does not')
    return float(set(re.findall(r"\w+", without_thoughts(completion).lower())) & set(row["words"]) == {row["answer"]})


def is_task(path: str, cache_dir: str) -> bool:
    return path.startswith(str(Path(cache_dir).expanduser() / "task-"))


def task_files(cache_dir: str) -> tuple[str, str]:
    """The training rows and the held-out rows as files, so that they take the same path as anyone's data."""
    lines = [json.dumps(row) + "\n" for row in task_rows(HELD_OUT_ROWS + TRAINING_ROWS)]
    folder = Path(cache_dir).expanduser() / f"task-{digest(lines)[:16]}"

    def write(new: Path) -> None:
        (new / "train.jsonl").write_text("".join(lines[HELD_OUT_ROWS:]))
        (new / "held-out.jsonl").write_text("".join(lines[:HELD_OUT_ROWS]))

    build_once(folder, write, ["train.jsonl", "held-out.jsonl"])
    return str(folder / "train.jsonl"), str(folder / "held-out.jsonl")
