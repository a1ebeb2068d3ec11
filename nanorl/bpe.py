"""Train a tokenizer for a fresh model: python -m nanorl.bpe --data text.jsonl --out runs/tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nanorl.config import Config
from nanorl.errors import blame, require
from nanorl.io.files import publish
from nanorl.io.terminal import run_main
from nanorl.runtime.flags import given_flags
from nanorl.text.formats import read_rows
from nanorl.text.messages import REASONING_KEYS, as_text, chat_of
from nanorl.text.rows import with_columns
from nanorl.text.tasks import task_files
from nanorl.text.tokenizer import train_tokenizer, write_tokenizer


@dataclass(frozen=True)
class Flags:
    """Byte-level BPE, with ChatML's and the think markers."""

    out: Path
    """A new folder, for train.py's --tokenizer."""
    data: tuple[str, ...] = ()
    """Files or data sets of texts or chats. By default, the built-in task's."""
    vocab_size: int = 6400
    columns: dict | None = None
    """As in training."""


def texts(paths: tuple[str, ...], columns: dict | None) -> Iterator[str]:
    for path in paths:
        for where, row, _ in read_rows(path):
            with blame(where):
                if "text" in (row := with_columns(row, columns, None)):
                    yield as_text(row["text"], '"text"')
                else:
                    yield from (m[key] for m in chat_of(row) for key in (*REASONING_KEYS, "content") if key in m)


def main(args: list[str]) -> None:
    flags = Flags(**given_flags(Flags, args))
    require(not flags.out.exists() or not any(flags.out.iterdir()), f"{flags.out} is not empty; choose another --out")
    least = train_tokenizer().size
    require(flags.vocab_size > least, f"--vocab-size must be above {least}: bytes and markers")
    tokenizer = train_tokenizer(texts(flags.data or task_files(Config.cache_dir)[:1], flags.columns), flags.vocab_size)
    require(tokenizer.size > least, "the files hold no text to learn from")
    with publish(flags.out) as new:
        write_tokenizer(new, tokenizer)
    print(f"Wrote {tokenizer.size:,} tokens. Next: train.py --algo pretrain --model tiny --tokenizer {flags.out}")


if __name__ == "__main__":
    run_main(main)
