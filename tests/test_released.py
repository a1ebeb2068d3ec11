"""Programs written against the first release. release-1/train.py is that release's own, unchanged."""

import runpy

import numpy as np
import pytest
import torch
from helpers import ROOT, fit, job, metrics, prepare, setup, words
from torch.testing import assert_close

import train
from nanorl import model, packing, rollout
from nanorl.config import Losses
from nanorl.forward import forward

RELEASED = runpy.run_path(str(ROOT / "tests/release-1/train.py"))
SINCE = ("approx_kl", "drift", "clip_fraction", "explained_variance")


@pytest.mark.parametrize("algo", train.ALGORITHMS)
@pytest.mark.parametrize("flags", ["", "--lora-rank 2 --dtype bf16"])
def test_its_train_py_trains_as_todays_does(fresh, algo, flags):
    flags = job(algo, fresh), flags, "--steps 2 --sampler-cap 0 --eval-data sums.jsonl"
    RELEASED["main"](words(*flags, "--out old"))
    for old, new in zip(metrics("old"), fit(*flags), strict=True):
        assert new.keys() - old.keys() <= {f"{at}{name}" for name in SINCE for at in ("", "eval/")}
        assert old | {"seconds": 0} == pytest.approx({name: new[name] for name in old} | {"seconds": 0}, 2e-2, 1e-4)


def test_settings_keep_their_places():
    assert Losses(0.1, "grpo", 0.8, 1.2, 5.0, "a teacher").teacher == "a teacher"


def test_its_model_and_decoding_functions(fresh):
    run, state = setup(job("dpo", fresh))
    ((batch,),), policy = prepare(run, state), model.Model(run.source.arch, state.params)
    embedding, masks = state.params[model.EMBEDDING], packing.attention_masks(batch, torch.float32)
    hidden, _ = model.hidden_states(policy, embedding[batch.ids], batch.positions, masks, batch.segments > 0)
    assert_close(hidden[batch.index], forward(policy, run.compute, batch)["hidden"])

    prompt, sampler = np.arange(5, 12), rollout.Sampler(261, (2,), 1.0)
    cache, x, at = rollout.prefill(policy, run.compute, [prompt], 1, 9), embedding[prompt[-1:]], torch.tensor([6])
    for p, keys, values in zip(model.layers(state.params), cache[::2], cache[1::2], strict=True):
        x = rollout.decode_block_(policy.arch, p, x, model.rope_table(policy.arch, at), keys, values, at)
    ids, logps = next(rollout.decode(policy, run.compute, sampler, [prompt], torch.full((1, 1, 1), 0.5)))
    assert_close(rollout.pick(policy, sampler, x, torch.full((1, 1), 0.5)), (ids[0], logps[0]))
