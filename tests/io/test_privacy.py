"""No copy of a user's rows is more readable than their source, and no secret in a URL is shown or saved."""

import os
import tempfile
from pathlib import Path

import pytest
from fake_server import serve
from helpers import fit, job, write_rows

from nanorl import generate, train
from nanorl.errors import UserError
from nanorl.io.terminal import hidden_url, without_passwords
from nanorl.text.tokenizer import train_tokenizer

ROWS = [{"prompt": f"secret {n}", "answer": n} for n in range(10)]
SMALL = dict(model="tiny", cache_dir="cache", out="out", max_new_tokens=2, steps=2)


@pytest.fixture(autouse=True)
def open_folder(scratch, monkeypatch):
    """Other users can enter this one, unlike pytest's."""
    usual = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        monkeypatch.chdir(folder)
        yield
    os.umask(usual)


def copies():
    """The modes of the files that have the secret, as text or as tokens."""
    tokens = b"".join(
        id.to_bytes(4, "little") + b"\x9c\xff\xff\xff" for id in train_tokenizer().backend.encode("secret").ids
    )
    files = [path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "data"]
    found = [path for path in files if b"secret" in path.read_bytes() or tokens in path.read_bytes()]
    return {path.name: path.stat().st_mode & 0o777 for path in found}


@pytest.mark.parametrize("file, folder, mode", [(0o600, 0o755, 0o600), (0o644, 0o750, 0o600), (0o644, 0o755, 0o644)])
def test_copies_are_as_private_as_the_file(file, folder, mode):
    Path("data").mkdir(folder)
    write_rows("data/a.jsonl", ROWS).chmod(file)
    train.fit(algo="grpo", data="data/a.jsonl", reward="number", eval_share=0.2, **SMALL)
    generate.main("--model out --data data/a.jsonl --max-new-tokens 1 --out answers.jsonl".split())
    names = ["tokens", "rows", "samples.jsonl", "eval_samples.jsonl", "answers.jsonl"]
    assert copies() == dict.fromkeys(names, mode)
    assert Path("out/model/model.safetensors").stat().st_mode & 0o777 == 0o644  # a server may be another user's


def test_rows_from_memory_stay_private_also_when_an_evaluation_fails():
    def reward(completion, row):
        return 1 / (row["answer"] < 9 or not Path("out/samples.jsonl").exists())

    with pytest.raises(UserError, match="ZeroDivision"):
        train.fit(algo="grpo", data=ROWS, reward=reward, eval_share=0.1, **SMALL)
    assert {"rows.jsonl", "state.json"} <= copies().keys() and set(copies().values()) == {0o600}


@pytest.mark.parametrize("url", ["http://h/?api_key=k3y", "http://me:k3y@h?a=k3y&b=1", "http://h?a=b@k3y", "h:1?k3y"])
def test_a_query_is_hidden(url):
    assert "k3y" not in hidden_url(url)
    assert "k3y" not in without_passwords(f"{url}: it failed") or "://" not in url


def test_a_key_in_the_servers_url_is_sent_and_neither_shown_nor_saved(fresh, capsys):
    with serve("sglang", fresh) as server:
        fit(job("grpo", fresh), f"{server.flags}/?api_key=secret --steps 1")
    assert server.queries == {"api_key=secret"} and "secret" not in capsys.readouterr().out and not copies()
    with pytest.raises(UserError, match="give the flag again"):
        fit("--config out/config.yaml --out again")
