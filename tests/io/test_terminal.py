"""What reaches the terminal: an error's one line, and no secret or escape."""

import os
from pathlib import Path

import pytest
import torch
from fake_server import serve
from helpers import configure, error_of, fit, job, words, write_rows

from nanorl import generate, train
from nanorl.errors import UserError
from nanorl.runtime.report import how_to_resume


def test_running_out_of_memory_names_the_flags():
    assert "--micro-tokens" in error_of(lambda args: torch.empty(2**58))


def test_an_error_is_one_line_but_keeps_the_spaces_of_what_it_quotes():
    def main(args):
        raise UserError("my  rows.csv has\n\n    the answer '    return x'\n")

    assert error_of(main) == "error: my  rows.csv has the answer '    return x'"


def test_a_password_is_sent_but_never_shown_or_saved(fresh, capfd, monkeypatch):
    with serve("sglang", fresh) as server:
        flags = job("grpo", fresh), server.flags.replace("://", "://me:s3cr3t@"), "--wandb test --out out"
        monkeypatch.setattr("sys.argv", ["train.py", *words(*flags)])
        fit(*flags, "--steps 1")
        server.fault = "short"
        errors = [error_of(train.main, *flags, "--steps 2")]
    errors += [
        error_of(train.main, *flags, "--steps 2 --rollout-timeout 0.1", more)
        for more in ("", "--rollout-url http://me:s3cr3t/@x")
    ]
    errors += [error_of(train.main, "--rolout-url http://me:s3cr3t@x"), how_to_resume(configure(*flags), 1, False)]
    files = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert "s3cr3t" not in "".join([*errors, *capfd.readouterr()]) and not any(b"s3cr3t" in file for file in files)
    assert "give the flag again" in error_of(train.main, "--config out/config.yaml")


@pytest.mark.parametrize("row", [{"\x1b]0;x\x07": 1}, {"messages": [{"role": "\x1b[2J", "content": "\x9b2J"}]}])
def test_a_rows_text_never_reaches_the_terminal_as_an_escape(fresh, row, capsys):
    write_rows("rows.jsonl", [{"prompt": "\x1b[2J", "completion": "b", "\x1b[2J": 1}])
    fit("--dry-run --data rows.jsonl --model", fresh)
    write_rows("rows.jsonl", [row])
    shown = capsys.readouterr().out + error_of(train.main, "--data rows.jsonl --model", fresh)
    assert shown.count(r"\x1b") >= 3 and not {"\x1b", "\x07", "\x9b"} & set(shown)


@pytest.mark.parametrize("flag", ["--prompt", "--prompt a --system"])
def test_latin_1_on_the_command_line_is_one_line(fresh, flag):
    assert "UTF-8" in error_of(generate.main, "--model", fresh, flag, os.fsdecode("café".encode("latin-1")))
