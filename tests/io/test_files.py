"""Bytes that changed are found, and the user's files stay."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import error_of, fit, flip_a_bit, job, same_weights, sums, untimed

from nanorl import generate, plot, train
from nanorl.errors import UserError
from nanorl.io.files import publish


@pytest.mark.parametrize("renamed", [False, True])
def test_the_users_files_outlast_a_kill_between_the_renames(renamed):
    for folder in [".model.old"] + ["model"] * renamed:
        Path(folder).mkdir()
        Path(folder, "weights").write_text("old")
    Path(".model.old/README.md").write_text("mine")
    with publish(Path("model")) as new:
        (new / "weights").write_text("new")
    assert {str(path): path.read_text() for path in Path().glob("*/*")} == {
        "model/weights": "new",
        "model/README.md": "mine",
    }


def zero_after_8_kb(path):
    path.write_bytes(path.read_bytes()[:8192].ljust(path.stat().st_size, b"\0"))


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def change_the_step(path):
    path.write_text(path.read_text().replace('"step": 3', '"step": 2'))


@pytest.mark.parametrize(
    "name, harm",
    [("params.safetensors", zero_after_8_kb), ("square.safetensors", flip_a_bit), ("state.json", change_the_step)]
    + [("optimizer.safetensors", Path.unlink), ("SHA256SUMS", Path.unlink), ("SHA256SUMS", cut_in_half)],
)
def test_a_checkpoint_whose_bytes_changed_is_passed_over(fresh, name, harm, capsys):
    flags = f"{job('sft', fresh)} --save-every 1"
    fit(flags, "--out whole")
    shutil.copytree("whole", "out", ignore=shutil.ignore_patterns("model"))
    harm(Path("out/checkpoints/step-000003", name))
    if name.startswith("params"):
        assert "params.safetensors has changed" in error_of(generate.main, "--model out --prompt a")
    fit(flags)
    assert "Passing over out/checkpoints/step-000003, which is damaged" in capsys.readouterr().out
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")
    subprocess.run("sha256sum --quiet --check SHA256SUMS".split(), cwd="out/checkpoints/step-000003", check=True)


@pytest.mark.parametrize("harm", [cut_in_half, flip_a_bit, Path.unlink])
@pytest.mark.parametrize("name, tag", [("tokens", ""), ("index", "--cache-tag a"), ("rows", ""), ("info.json", "")])
def test_a_cache_whose_bytes_changed_is_rebuilt(fresh, name, tag, harm, capsys):
    flags = job("grpo", fresh), "--cache-dir cache --steps 1", tag
    fit(*flags, "--dry-run")
    (path,) = Path("cache").glob(f"*/{name}")
    before = path.read_bytes()
    harm(path)
    fit(*flags, "--dry-run")
    assert f"which is damaged: {name}" in capsys.readouterr().out and path.read_bytes() == before


def test_a_cache_that_the_first_release_pinned_is_used_unless_it_is_cut_short(fresh):
    flags = job("sft", fresh), "--cache-dir cache --cache-tag a --dry-run"
    fit(*flags)
    (folder,) = Path("cache").iterdir()
    (folder / "SHA256SUMS").unlink()
    os.remove("sums.jsonl")
    fit(*flags)
    for size in (5 * 48, 100):
        os.truncate(folder / "index", size)
        with pytest.raises(UserError, match="is damaged; remove it"):
            fit(*flags)


def test_the_users_files_outlast_more_steps(fresh):
    flags = job("sft", fresh), "--lora-rank 2 --save-every 1 --eval-data sums.jsonl --keep-best loss"
    fit(*flags)
    mine = ["model/README.md", "model/gguf/a.gguf", "adapter/README.md", "best/notes", "checkpoints/step-000002/notes"]
    for path in (Path("out", name) for name in mine):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    fit(*flags, "--steps 6")
    assert [Path("out", name).read_text() for name in mine] == ["mine"] * 5
    assert (
        os.listdir("out/checkpoints/step-000002") == ["notes"]
        and json.loads(Path("out/best/best.json").read_text())["step"] == 6
    )


def test_what_a_save_that_was_killed_left_is_removed(fresh):
    flags = job("sft", fresh), "--save-every 1"
    fit(*flags)
    Path("out/checkpoints/.step-000004.new").mkdir()
    Path("out/checkpoints/.step-000004.new/.tmpik528Q").write_text("half of a safetensors file")
    fit(*flags, "--steps 6")
    assert sorted(os.listdir("out/checkpoints")) == ["step-000003", "step-000005", "step-000006"]


@pytest.mark.parametrize("umask, mode", [(0o002, 0o664), (0o077, 0o600)])
def test_weights_have_the_permissions_of_any_new_file(fresh, umask, mode):
    flags, before = job("sft", fresh), os.umask(umask)
    try:
        fit(flags, "--lora-rank 2")
    finally:
        os.umask(before)
    modes = {path.name: path.stat().st_mode & 0o777 for path in Path("out").rglob("*.safetensors")}
    assert {"model.safetensors", "adapter_model.safetensors", "params.safetensors"} <= set(modes)
    assert set(modes.values()) == {mode}


@pytest.mark.parametrize("garbled", [b'{"step": 2, "lo', b"\xff\x00", b"[]", b'{"step": "a"}'])
def test_a_garbled_line_of_a_log_is_named_and_costs_no_other(fresh, garbled, capsys):
    flags = dict(model=fresh, data=sums(), out="out")
    train.fit(**flags, steps=3)
    first, _, last = Path("out/metrics.jsonl").read_bytes().splitlines(keepends=True)
    Path("out/metrics.jsonl").write_bytes(first + garbled + b"\n" + last)
    plot.main(["out"])
    assert capsys.readouterr().out.count("metrics.jsonl, line 2 is garbled") == 1
    assert [line["step"] for line in train.fit(**flags, steps=4).metrics] == [1, 3, 4]
