"""Today's package against what each release's own code gave. pin.py wrote those files, and they never change."""

import json
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pin
import pytest
from helpers import ROOT, example, fit, launch, metrics, weights
from safetensors.torch import load_file
from torch.testing import assert_close

from nanorl.errors import UserError
from nanorl.io.files import digest

HERE = Path(__file__).parent
RUNS = json.loads((HERE / "d6bea02/runs.json").read_text())
# Each stored run, and the example that wrote it, if train.py did not.
STORED = dict.fromkeys(["f671fa8/format-1", "a8e925e/format-2", "a8e925e/format-2-sharded"])
STORED |= {"d6bea02/own-state": "curriculum", "d6bea02/sharded": "moving_reference"}
RESUME = "--config out/config.yaml --out out"


def copy_here(*folders):
    for folder in ("inputs", *folders):
        shutil.copytree(HERE / folder, ".", dirs_exist_ok=True)


def assert_same_numbers(lines, tensors, expected_lines, expected_tensors):
    """The tolerances allow for another processor. An update moves a weight by about 1e-3."""
    for ours, theirs in zip(lines, expected_lines, strict=True):
        theirs = {name: value for name, value in theirs.items() if not name.startswith("seconds")}
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert_close(tensors, expected_tensors, atol=2e-5, rtol=0)


def assert_resumed(said):
    assert "Resuming out after step 2" in said and not re.search("(?<!--shard )changes|changed|anew", said)
    assert_same_numbers(metrics(), weights("out"), metrics("expected"), weights("expected"))


@pytest.mark.parametrize("name", RUNS)
def test_each_algorithm_and_example_gives_the_last_releases_numbers(name):
    copy_here()
    if "--teacher" in (command := RUNS[name]["command"]):
        pin.run(ROOT, RUNS["sft"]["command"], "sft")
    saved = load_file(HERE / "d6bea02/weights.safetensors").items()
    expected = {key.removeprefix(f"{name}/"): tensor for key, tensor in saved if key.startswith(f"{name}/")}
    assert_same_numbers(*pin.run(ROOT, command, name), RUNS[name]["metrics"], expected)


@pytest.mark.parametrize("stored", STORED)
def test_a_stored_checkpoint_resumes_to_its_releases_numbers(stored, algorithms, capsys):
    copy_here(stored)
    if STORED[stored]:
        example(STORED[stored])
    fit(RESUME)
    assert_resumed(capsys.readouterr().out)


@pytest.mark.slow
def test_a_stored_sharded_checkpoint_resumes_on_two_ranks():
    copy_here("d6bea02/sharded")
    assert_resumed(launch(RESUME, ranks=2, script=ROOT / "docs/examples/moving_reference.py"))


@pytest.mark.slow
def test_each_stored_checkpoint_resumes_sharded_on_three_ranks():
    for stored in STORED:
        copy_here(stored)
        script = ROOT / (f"docs/examples/{STORED[stored]}.py" if STORED[stored] else "train.py")
        assert_resumed(said := launch(RESUME, "--shard", ranks=3, script=script))
        assert ", sharded" in said
        for folder in ("out", "expected"):
            shutil.rmtree(folder)


@pytest.mark.parametrize("flag", ["--eval-share 0.3 --eval-data", "--data-weights 1"])
def test_a_format_1_run_refuses_a_setting_that_it_predates(flag):
    copy_here("f671fa8/format-1")
    with pytest.raises(UserError, match=f"another {flag.split()[0]}"):
        fit(RESUME, flag)


def test_a_format_1_checkpoint_opens_as_a_model():
    copy_here("f671fa8/format-1")
    fit("--model out --data sums.jsonl --steps 0 --out again")
    saved = load_file("out/checkpoints/step-000002/params.safetensors")
    assert_close(weights("again"), {name: saved[name] for name in saved if "critic." not in name}, atol=0, rtol=0)


def test_a_run_on_a_data_set_resumes_from_before_0_3_with_a_warning(capsys):
    """Those releases knew a data set by its Arrow files."""
    copy_here()
    Path("my/set").mkdir(parents=True)
    shutil.copy("sums.jsonl", "my/set/train.jsonl")
    fit(flags := "--model tiny --data my/set", "--steps 1 --max-len 1024")
    dataset, path = datasets.load_dataset("my/set", split="train"), Path("out/checkpoints/step-000001/state.json")
    contents = digest(["train", digest(Path(dataset.cache_files[0]["filename"]))])
    saved = json.loads(path.read_text())
    identity = {"data": [digest([contents, 1024, "", ""])]}
    path.write_text(json.dumps(dict(format=1, state=saved["state"], identity=identity, settings=saved["settings"])))
    assert len(fit(flags, "--steps 2")) == 2 and "a release before 0.3" in capsys.readouterr().out


def test_a_cache_that_was_pinned_before_0_4_opens(capsys):
    """Its index had no column of keys."""
    copy_here()
    first = fit(flags := "--model tiny --data sums.jsonl --cache-dir cache --cache-tag a")
    (entry,) = (path.parent for path in Path("cache").glob("*/index"))
    np.delete(np.fromfile(entry / "index", np.int64).reshape(-1, 7), 5, axis=1).tofile(entry / "index")
    (entry / "info.json").write_text((entry / "info.json").read_text().replace('"keys": true,', ""))
    (entry / "SHA256SUMS").unlink()
    assert [line["loss"] for line in fit(flags, "--out again")] == [line["loss"] for line in first]
    fit(flags, "--out held --eval-share 0.2")
    assert capsys.readouterr().out.count("too old to show which rows are also held out") == 1
