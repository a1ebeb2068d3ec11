"""The model, against transformers."""

import pytest
import torch
import torch.nn.functional as F
from helpers import gradient, hf_model, job, setup
from models import IDS, MODELS, our_logits, their_logits
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from nanorl.compute import project
from nanorl.forward import sampled_logprobs
from nanorl.model import layers, mixture
from nanorl.packing import Layout, as_sample, pack
from nanorl.weights.hf import fresh_model, read_weights


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_equal_transformers(name):
    model, folder = hf_model("model", MODELS[name][0], **MODELS[name][1])
    assert_close(our_logits(folder, IDS), their_logits(model, IDS), atol=1e-4, rtol=0)
    run, state = setup(job("sft", folder), "--grad-clip 1e9 --balance 0")
    _, grads = gradient(run, state, pack([[as_sample(IDS[:1], IDS[1:99])]], run.compute.layout))
    model(torch.tensor([IDS[:99]]), labels=torch.tensor([IDS[:99]])).loss.backward()
    theirs = {name: t.grad for name, t in model.named_parameters() if "experts" not in name}  # which it fuses
    assert_close({name: t for name, t in grads.items() if "experts" not in name}, theirs, atol=1e-5, rtol=1e-4)


def test_a_top_1_router_learns_from_the_language_loss():
    _, grads = gradient(*setup(job("sft", "tiny"), "--shape '{num_experts: 4}' --balance 0"))
    assert grads["model.layers.0.mlp.gate.weight"].norm() > 1e-4


def test_the_experts_load_counts_real_tokens():
    source = fresh_model({"num_experts": 4, "num_experts_per_tok": 2})
    p, x = layers(read_weights(source))[0], 9 * torch.randn(12, 64)
    probs = (x[:9] @ p["mlp.gate.weight"].T).softmax(-1)
    shares = probs.topk(2).indices.flatten().bincount(minlength=4) / 18
    assert_close(mixture(source.arch, p, x, torch.arange(12) < 9)[1], torch.stack([shares, probs.mean(0)]))


def test_cost_follows_the_experts_used():
    def flops(experts):
        source = fresh_model({"num_experts": experts})
        with FlopCounterMode(display=False) as counter:
            mixture(source.arch, layers(read_weights(source))[0], torch.randn(50, 64), torch.ones(50).bool())
        return counter.get_total_flops()

    assert flops(16) < 1.05 * flops(2)


@pytest.mark.parametrize("amd, avx512", [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("rows", [1, 3, 40, 200, 300])
@pytest.mark.parametrize("outputs", [50, 96, 2800])
def test_every_way_to_a_product_gives_the_same_numbers_and_gradients(amd, avx512, rows, outputs, monkeypatch):
    monkeypatch.setattr("nanorl.compute.AMD", amd)
    monkeypatch.setattr("nanorl.compute._AVX512", avx512)
    x, weight, grad = torch.randn(rows, 24), torch.randn(outputs, 24), torch.randn(rows, outputs)
    with torch.no_grad():
        assert_close(project(x, weight), x @ weight.T, atol=1e-4, rtol=1e-4)
    result, pullback = torch.func.vjp(project, x, weight)
    assert_close((result, *pullback(grad)), (x @ weight.T, grad @ weight, grad.T @ x), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("at_once", [2**26, 2000])
def test_sharp_logits_send_no_denormal_number_into_the_heads_products(at_once, monkeypatch):
    class Denormals(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args, kwargs=None):
            if op is torch.ops.aten.mm.default:
                self.count += sum(int(((x != 0) & (x.abs() < torch.finfo().tiny)).sum()) for x in args)
            return op(*args, **kwargs or {})

    def ours(out):
        return sampled_logprobs(out, batch, 500, 0.3)[0].sum()

    def plain(out):
        return -F.cross_entropy(out["hidden"] @ out["head"].T / 0.3, batch.targets, reduction="sum")

    monkeypatch.setattr("nanorl.forward.LOGITS_AT_ONCE", {"cpu": at_once})
    (batch,), grads, counts = pack([[as_sample([1], list(range(40)))]], Layout()), [], []
    out = {"hidden": torch.randn(40, 32), "head": torch.randn(500, 32)}
    for loss in (ours, plain):
        with Denormals() as seen:
            grads.append(torch.func.grad(loss)(out))
        counts.append(seen.count)
    assert counts[0] == 0 and counts[1] > 1000
    assert_close(*grads, atol=1e-3, rtol=1e-3)
