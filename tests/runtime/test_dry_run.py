"""The dry run's estimate, against the tensors that a run really holds and the peak that it really reaches."""

import importlib
import re

import pytest
import torch
from helpers import PATHS, ROOT, example, fit, hf_model, job, prepare, setup_with_folder, write_rows
from pytest import approx

from nanorl import rollout, train
from nanorl.runtime.memory import estimate
from nanorl.trees import tensors_of


def size(*trees):
    return sum(tensor.nbytes for tensor in tensors_of(trees).values())


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/bench")
    return importlib.import_module("memory")


@pytest.mark.parametrize("flags", ["", "--dtype bf16", "--dtype bf16 --lora-rank 2"])
@pytest.mark.parametrize("algo", ["sft", "dpo", "reward", "ppo", "distill", "muon"])
def test_weights_and_state_are_counted_to_the_byte(fresh, algorithms, algo, flags):
    if algo == "muon":
        example("muon")  # which changes every row
        algo = "sft"
    run, state, folder = setup_with_folder(job(algo, fresh), flags)
    parts, frozen = estimate(run, folder, 1), [run.reference.params if run.reference else run.base]
    assert parts["master weights and optimiser"] == size(state.params, state.optimizer)
    assert (parts["gradient"], parts["working copy"]) == (size(state.params), size(state.working))
    assert parts["frozen models"] == size(*frozen, run.teacher and run.teacher.params)


def test_a_reward_model_and_the_cache_are_counted(fresh, monkeypatch):
    judge, path = hf_model("judge", "llama", "SequenceClassification", num_labels=1)
    run, state, folder = setup_with_folder(
        job("grpo", fresh), "--beta 0 --batch-size 11 --decode-rows 24 --reward", path
    )
    made, real = [], rollout.load_prompts_
    monkeypatch.setattr(rollout, "load_prompts_", lambda *args: made.append(args[2]) or real(*args))
    prepare(run, state)
    assert estimate(run, folder, 1)["frozen models"] == 4 * judge.num_parameters()
    assert estimate(run, folder, 1)["KV cache"] == approx(
        max(sum(layer.nbytes for layer in cache.kv) for cache in made), rel=0.3
    )


@pytest.mark.parametrize("shape", ["{}", "{num_experts: 4, num_experts_per_tok: 2}"])
def test_activations_are_about_what_autograd_keeps(shape):
    write_rows("a.jsonl", [{"text": "a" * 999}] * 2)
    run, state, folder = setup_with_folder("--algo pretrain --data a.jsonl --batch-size 2 --shape", repr(shape))
    (batch,), kept = prepare(run, state)[0], {}
    params = {name: tensor.requires_grad_() for name, tensor in state.params.items()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        train.outputs(run, params, batch)
    assert estimate(run, folder, 1)["activations"] == approx(sum(kept.values()) - size(params), rel=0.2)


def test_a_dry_run_of_a_huge_model_makes_no_weights_and_follows_the_ranks(capsys, monkeypatch):
    shape = "--shape '{hidden_size: 16384, intermediate_size: 65536, num_hidden_layers: 100}' --dry-run --shard"
    for ranks in ("1", "8"):
        monkeypatch.setenv("WORLD_SIZE", ranks)
        fit(shape)
    said = capsys.readouterr().out
    one, eight = map(float, re.findall(r"(\S+)  master weights and optimiser", said))
    assert one == approx(12 * 100 * 16384 * (3 * 16384 + 3 * 65536) / 2**30, rel=0.001) == 8 * eight
    assert re.search(r"on 8 x cpu, float32: (\S+) GiB", said)[1] == re.search(r"(\S+) GiB on 8", said)[1]


@pytest.mark.slow
def test_sharding_lowers_the_measured_peak_as_estimated(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PATHS["PYTHONPATH"])
    shape = bench.SHAPE | dict(num_hidden_layers=4, vocab_size=8192)
    model = bench.random_model(tmp_path / "model", shape)
    whole, split = (bench.measure(model, 2, 2, f"--dtype bf16 --batch-size 4 {f}") for f in ("", "--shard"))
    assert whole[0] == approx(whole[1], rel=0.2) and split[0] == approx(split[1], rel=0.2) and split[1] < whole[1]
