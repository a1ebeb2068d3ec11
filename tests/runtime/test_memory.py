"""The settings that a run chooses for its free memory. The CPU stands in here; tests/bench/null_gpu has real peaks."""

import re
from pathlib import Path

import pytest
from helpers import assert_same_run, fit, job, setup_with_folder, write_rows
from playing import ENV

from nanorl.errors import UserError
from nanorl.runtime import launch, memory
from nanorl.runtime.memory import GIB, USABLE, estimate, fitted
from nanorl.weights.checkpoints import last_saved

LONG = "--algo grpo --reward style --model tiny --data a.jsonl --batch-size 32 --group-size 8"


@pytest.fixture
def free(monkeypatch):
    """Sets the free memory, in GiB."""
    monkeypatch.setitem(memory.OVERHEAD, "cpu", 0)
    return lambda gib: monkeypatch.setattr(launch, "free_memory", lambda: gib * GIB)


def chosen(cfg):
    return cfg.micro_tokens, cfg.recompute, cfg.decode_rows


def test_less_memory_gives_leaner_settings_that_fit_and_given_ones_stay(free):
    write_rows("a.jsonl", [{"prompt": "a" * 99}] * 32)
    for flags, place, value in [("", 0, None), ("--micro-tokens 3000", 0, 3000), ("--no-recompute", 1, False)]:
        run, _, folder = setup_with_folder(LONG, flags)
        runs = {mib: fitted(run, folder, mib * 2**20) for mib in (999, 230, 200, 185, 120, 60)}
        assert all(sum(estimate(run, folder, 1).values()) <= USABLE * mib * 2**20 for mib, run in runs.items())
        choices = [chosen(run.cfg) for run in runs.values()]
        assert choices[0] == (value or 16384, False, 256) and choices[-1][2] < 256 and len(set(choices)) > 2
        assert not flags or {choice[place] for choice in choices} == {value}
        assert all(
            (r.compute.layout.tokens, r.compute.recompute, r.compute.decode_rows) == chosen(r.cfg)
            for r in runs.values()
        )


def test_episodes_that_could_fill_the_context_do_not_cost_the_slots(free):
    write_rows("a.jsonl", [{"prompt": "a" * 99}] * 32)
    Path("env.py").write_text(ENV)
    run, _, folder = setup_with_folder(LONG, "--max-turns 2 --env env.py:Uneven")
    assert sum(estimate(run, folder, 1).values()) > 4 * GIB
    assert chosen(fitted(run, folder, GIB / 2).cfg)[1:] == (False, 256)


def test_a_resumed_run_keeps_its_settings_while_they_fit(free, fresh, capsys):
    flags = job("pretrain", fresh), "--batch-size 8 --lr-floor 1 --lr 1e-4"
    write_rows("sums.jsonl", [{"text": str(n) * 999} for n in range(8)])
    found = []
    for steps, gib in enumerate([0.06, 9, 0.02], 1):
        free(gib)
        fit(*flags, f"--steps {steps}")
        found.append(last_saved("out")["settings"]["micro_tokens"])
        assert capsys.readouterr().out.count(f"With --micro-tokens {found[-1]} ") == 1
    assert 16384 > found[0] == found[1] > found[2]
    assert f"# micro_tokens: {found[2]} (automatic)" in Path("out/config.yaml").read_text()
    fit(*flags, "--steps 3 --micro-tokens 2000 --recompute --out given")
    assert_same_run("out", "given")


def test_a_job_that_cannot_fit_is_refused_before_it_loads_and_what_it_names_fits(free, monkeypatch, capsys):
    flags = job("sft", "tiny"), "--shape '{hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 24}'"
    monkeypatch.setattr(launch, "load_weights", None)
    free(15)
    advice = "the GPU has 15.0 free. It would fit with --lora-rank 16 .* --shard on 2"
    with pytest.raises(UserError, match=advice) as error:
        fit(*flags)
    lora, shard = re.findall(r"\((\S+) GiB\)", str(error.value))
    fit(*flags, "--dry-run --lora-rank 16 --recompute")
    monkeypatch.setenv("WORLD_SIZE", "2")
    fit(*flags, "--dry-run --shard")
    said = [float(size) for size in re.findall(r"it needs up to (\S+) GiB", capsys.readouterr().out)]
    assert said == pytest.approx([float(lora), float(shard)], abs=0.11) and max(said) < 15
