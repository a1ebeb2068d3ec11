"""The built-in task: name the first or the last word of a list. Both are asked, so copying one position scores 50%."""

import json
import random
from pathlib import Path

from nanorl.errors import blame
from nanorl.io.files import cached_files, digest
from nanorl.io.privacy import only_for_owner
from nanorl.text.rows import as_plain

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


def is_task(path: str, cache_dir: str) -> bool:
    return path.startswith(str(Path(cache_dir).expanduser() / "task-"))


def rows_file(name: str, rows: list, cache_dir: str) -> Path:
    """Rows as a file named by its contents, so that they are checked, cached and resumed as any data is."""
    lines = []
    for number, row in enumerate(rows):
        with blame(f"{name}[{number}]", TypeError, ValueError, RecursionError):
            lines.append(json.dumps(row, default=as_plain) + "\n")
    folder = Path(cache_dir).expanduser() / f"rows-{digest(lines)[:16]}"
    with only_for_owner(any(rows)):
        return Path(*cached_files(folder, {"rows.jsonl": "".join(lines)}))


def task_files(cache_dir: str) -> tuple[str, ...]:
    """The training rows and the held-out rows as files, so that they take the same path as anyone's data."""
    lines = [json.dumps(row) + "\n" for row in task_rows(HELD_OUT_ROWS + TRAINING_ROWS)]
    folder = Path(cache_dir).expanduser() / f"task-{digest(lines)[:16]}"
    texts = {"train.jsonl": "".join(lines[HELD_OUT_ROWS:]), "held-out.jsonl": "".join(lines[:HELD_OUT_ROWS])}
    return tuple(cached_files(folder, texts))
