"""Today's package against what each release's own code gave. pin.py wrote those files, and they never change."""

import json
import shutil
from pathlib import Path

import pin
import pytest
from helpers import ROOT, example, fit, launch, metrics, weights
from safetensors.torch import load_file
from torch.testing import assert_close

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
    assert "Resuming out after step 2" in said and "change" not in said and "anew" not in said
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
def test_a_stored_checkpoint_resumes_to_its_releases_numbers(stored, rows, capsys):
    copy_here(stored)
    if STORED[stored]:
        example(STORED[stored])
    fit(RESUME)
    assert_resumed(capsys.readouterr().out)


@pytest.mark.slow
def test_a_stored_sharded_checkpoint_resumes_on_two_ranks():
    copy_here("d6bea02/sharded")
    assert_resumed(launch(RESUME, ranks=2, script=ROOT / "docs/examples/moving_reference.py"))
