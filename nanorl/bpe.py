"""Train a tokenizer for a fresh model: python -m nanorl.bpe --data text.jsonl --out runs/tokenizer."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nanorl.columns import filled
from nanorl.config import Config, Mapping, add_up, parse_flags
from nanorl.errors import blame, one_line_errors, require
from nanorl.folders import publish
from nanorl.formats import read_rows
from nanorl.rows import THOUGHT_KEYS, as_text, chat_of
from nanorl.tasks import task_files
from nanorl.tokenizer import train_tokenizer, write_tokenizer


@dataclass(frozen=True)
class Flags:
    """Byte-level BPE, with ChatML's and the think markers."""

    out: Path
    """A new folder, for train.py's --tokenizer."""
    data: tuple[str, ...] = ()
    """Files or data sets of texts or chats. By default, the built-in task's."""
    vocab_size: int = 6400
    columns: Mapping | None = None
    """As in training."""


def texts(paths: tuple[str, ...], columns: dict | None = None) -> Iterator[str]:
    for path in paths:
        for where, row, _ in read_rows(path):
            with blame(where):
                if "text" in (row := filled(row, columns, None)):
                    yield as_text(row["text"], '"text"')
                else:
                    yield from (m[key] for m in chat_of(row) for key in (*THOUGHT_KEYS, "content") if key in m)


def main(args: list[str]) -> None:
    flags = parse_flags(Flags, add_up(args, vars(Config())))
    require(not flags.out.exists() or not any(flags.out.iterdir()), f"{flags.out} is not empty; choose another --out")
    require(
        flags.vocab_size > (least := train_tokenizer().size), f"--vocab-size must be above {least}: bytes and markers"
    )
    tokenizer = train_tokenizer(texts(flags.data or task_files(Config.cache_dir)[:1], flags.columns), flags.vocab_size)
    require(tokenizer.size > least, "the files hold no text to learn from")
    with publish(flags.out) as new:
        write_tokenizer(new, tokenizer)
    print(f"Wrote {tokenizer.size:,} tokens. Next: train.py --algo pretrain --model tiny --tokenizer {flags.out}")


if __name__ == "__main__":
    with one_line_errors():
        main(sys.argv[1:])
