"""Train a tokenizer for a fresh model: python -m nanorl.bpe --data text.jsonl --out runs/tokenizer."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nanorl.config import Config, parse_flags
from nanorl.errors import blame, one_line_errors, require
from nanorl.files import publish
from nanorl.rows import as_text, chat_of, read_rows
from nanorl.tasks import task_files
from nanorl.tokenizer import train_tokenizer, write_tokenizer


@dataclass(frozen=True)
class Flags:
    """Byte-level BPE, with ChatML's and the think markers."""

    out: Path
    """A new folder, for train.py's --tokenizer."""
    data: tuple[str, ...] = ()
    """JSONL files of texts or chats. By default, the built-in task's."""
    vocab_size: int = 6400


def texts(paths: tuple[str, ...]) -> Iterator[str]:
    for path in paths:
        for where, row, _ in read_rows(path):
            with blame(where):
                if "text" in row:
                    yield as_text(row["text"], '"text"')
                else:
                    yield from (m[key] for m in chat_of(row) for key in ("reasoning_content", "content") if key in m)


def main(args: list[str]) -> None:
    flags = parse_flags(Flags, args)
    require(not flags.out.exists() or not any(flags.out.iterdir()), f"{flags.out} is not empty; choose another --out")
    require(
        flags.vocab_size > (least := train_tokenizer().size), f"--vocab-size must be above {least}: bytes and markers"
    )
    tokenizer = train_tokenizer(texts(flags.data or task_files(Config.cache_dir)[:1]), flags.vocab_size)
    require(tokenizer.size > least, "the files hold no text to learn from")
    with publish(flags.out.resolve()) as new:
        write_tokenizer(new, tokenizer)
    print(f"Wrote {tokenizer.size:,} tokens. Next: train.py --algo pretrain --model tiny --tokenizer {flags.out}")


if __name__ == "__main__":
    with one_line_errors():
        main(sys.argv[1:])
