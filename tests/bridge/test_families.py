"""Families that transformers runs, against transformers' own forward pass and against peft."""

import json
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from families import FAMILIES, family_model, reopened
from helpers import fit, gradient, job, nudge_, prepare, setup, weights
from models import IDS, our_logits, their_logits
from pytest import approx
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from nanorl.bridge.module import to_theirs

each_family = pytest.mark.parametrize("name", FAMILIES)
WHOLE = "--batch-size 4 --grad-clip inf --micro-tokens 100"


def answer_logprobs(model, sample):
    ids, labels = torch.tensor(sample.ids), torch.tensor(sample.labels)
    return -F.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")


@each_family
@pytest.mark.parametrize("algo, more", [("sft", ""), ("dpo", "--recompute")])
def test_the_loss_and_the_gradient_equal_transformers(name, algo, more, capsys):
    model, folder = family_model(name)
    run, state = setup(job(algo, folder, count=4), WHOLE, more, "--balance 0")
    assert ("transformers, with nanorl's packing" in capsys.readouterr().out) == FAMILIES[name][2]
    groups = [samples for samples, _ in run.data]
    with torch.no_grad():
        start = [[answer_logprobs(model, sample) for sample in group] for group in groups]
    nudge_(state.params, 0.02)
    model.load_state_dict(to_theirs(run.arch.network, state.params), strict=False)
    now = [[answer_logprobs(model, sample) for sample in group] for group in groups]
    if algo == "sft":
        loss = -sum(logp for (logp,) in now) / sum(len(sample.answer) for (sample,) in groups)
    else:
        margins = [(chosen - a) - (rejected - b) for (chosen, rejected), (a, b) in zip(now, start)]
        loss = -F.logsigmoid(0.15 * torch.stack(margins)).mean()
    loss.backward()
    means, grads = gradient(run, state)
    assert means["loss"] == approx(loss.item(), abs=1e-5) and means["grad_norm"] > 1e-3
    theirs = {name: tensor.grad for name, tensor in model.named_parameters() if tensor.grad is not None}
    assert_close(to_theirs(run.arch.network, grads), theirs, atol=2e-5, rtol=1e-3)


@each_family
def test_the_sampler_agrees_with_the_trainer(name):
    """With more replies than slots, prompts of several lengths, and replies that end early or outgrow any window."""
    flags = job("grpo", family_model(name)[1]), "--max-new-tokens 12 --decode-rows 6 --lora-rank 2 --beta 0"
    run, state = setup(*flags)
    vars(run.sampler).update(stops=tuple(range(0, 259, 12)))
    nudge_(state.params, 0.05)
    (batches,) = prepare(run, state)
    assert len({n for batch in batches for n in batch.sample.bincount().tolist()}) > 3
    assert gradient(run, state, batches)[0]["rollout_gap"] < 5e-6


@each_family
def test_the_export_and_its_adapter_open_with_the_same_logits(name):
    model, folder = family_model(name)
    fit(job("sft", folder), "--steps 2 --lora-rank 2 --lr 1e-2")
    ours, before = our_logits("out/checkpoints/step-000002", IDS[:40]), their_logits(model, IDS[:40])
    assert not torch.allclose(ours, before, atol=1e-2)
    exported = reopened("out/model")
    assert json.loads(Path("out/model/config.json").read_text())["architectures"] == [type(model).__name__]
    assert weights("out").keys() == load_file(folder / "model.safetensors").keys()
    for theirs in (exported, peft.PeftModel.from_pretrained(model, "out/adapter")):
        assert_close(their_logits(theirs, IDS[:40]), ours, atol=1e-4, rtol=0)
    assert_close(our_logits("out/adapter", IDS[:40]), ours, atol=1e-4, rtol=0)
    if name == "qwen3.5-vision":  # this class is of the text model alone, and it must not skip the adapter unseen
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
    else:
        automatic = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
        assert_close(their_logits(automatic, IDS[:40]), ours, atol=1e-4, rtol=0)


def test_the_balance_term_of_padded_rows_equals_transformers():
    model, folder = family_model("gpt-oss", router_aux_loss_coef=0.5)
    run, state = setup(job("sft", folder, count=3), WHOLE)
    ids = pad_sequence([torch.tensor(sample.ids) for (sample,), _ in run.data], True, -1)
    theirs = model(ids.clamp(min=0), attention_mask=ids >= 0, output_router_logits=True).aux_loss
    assert (ids < 0).any() and gradient(run, state)[0]["balance"] == approx(0.5 * theirs.item(), rel=1e-5)
