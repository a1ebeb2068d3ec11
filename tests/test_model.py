"""The model and its files, against transformers and peft."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import SMOL, fit, gradient, hf_model, job, setup
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from nanorl.compute import choose_compute, frozen
from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.forward import forward
from nanorl.hf import fresh_source, open_source, read_weights, write_model
from nanorl.model import Model, layers, mixture, project
from nanorl.packing import as_sample, pack

LLAMA3 = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
MODELS = {
    "llama, tied": ("llama", dict(tie_word_embeddings=True)),
    "llama with biases, sharded": ("llama", dict(attention_bias=True, mlp_bias=True, max_shard_size="20KB")),
    "llama 3": ("llama", dict(head_dim=32, rope_parameters=LLAMA3 | dict(original_max_position_embeddings=256))),
    "qwen2": ("qwen2", dict(rope_parameters=dict(rope_type="default", rope_theta=1e6))),
    "qwen3": ("qwen3", dict(head_dim=16)),
    "mistral": ("mistral", dict(head_dim=16)),
    "smollm3": ("smollm3", dict(attention_bias=True, mlp_bias=True)),
    "moe": ("qwen3_moe", dict(norm_topk_prob=True)),
    "moe, top 1, one dense layer": ("qwen3_moe", dict(num_experts_per_tok=1, mlp_only_layers=[0])),
}
IDS = np.random.RandomState(0).randint(3, 250, 600).tolist()


def our_logits(name, ids):
    source, compute = open_source(str(name)), choose_compute(Config())
    (batch,) = pack([[as_sample(ids[:1], [*ids[1:], 0])]], compute.layout)
    out = forward(Model(source.arch, frozen(read_weights(source), compute)), compute, batch)
    return out["hidden"] @ out["head"].T


def their_logits(model, ids):
    if isinstance(model, str | Path):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers_before_and_after_export(name):
    model, folder = hf_model("model", MODELS[name][0], **MODELS[name][1])
    assert_close(our_logits(folder, IDS), their_logits(model, IDS), atol=1e-4, rtol=0)
    fit(job("sft", folder), "--steps 1")
    assert_close(our_logits("out", IDS), their_logits("out/model", IDS), atol=1e-4, rtol=0)
    assert not torch.allclose(our_logits("out", IDS), our_logits(folder, IDS), atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_equal_transformers(name):
    model, folder = hf_model("model", MODELS[name][0], **MODELS[name][1])
    run, state = setup(job("sft", folder), "--grad-clip 1e9 --balance 0")
    _, grads = gradient(run, state, pack([[as_sample(IDS[:1], IDS[1:99])]], run.compute.layout))
    model(torch.tensor([IDS[:99]]), labels=torch.tensor([IDS[:99]])).loss.backward()
    theirs = {name: t.grad for name, t in model.named_parameters() if "experts" not in name}  # which it fuses
    assert_close({name: t for name, t in grads.items() if "experts" not in name}, theirs, atol=1e-5, rtol=1e-4)


def test_smollm3s_defaults():
    _, folder = hf_model("model", "smollm3", num_hidden_layers=4, no_rope_layer_interval=4)
    config = json.loads((folder / "config.json").read_text())
    for key in ("no_rope_layers", "no_rope_layer_interval", "rope_parameters", "tie_word_embeddings"):
        del config[key]
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(our_logits(folder, IDS), their_logits(folder, IDS), atol=1e-4, rtol=0)


def test_the_real_model():
    ids = open_source(SMOL).tokenizer.backend.encode("The capital of France is Paris, and 12 + 30 = 42.").ids
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert_close(our_logits(SMOL, ids), their_logits(model, ids), atol=1e-4, rtol=0)


def test_the_older_spelling_of_rope():
    model, folder = hf_model("model", "llama", **MODELS["llama 3"][1])
    scaling = dict(model.config.rope_parameters)
    edit_config(folder, rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    assert_close(our_logits(folder, IDS), their_logits(model, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [{}, {"model_type": "llama"}, {"model_type": "qwen2"}, {"num_experts": 4}])
def test_fresh_models_open_in_transformers(shape):
    source, text = fresh_source(shape), "<|im_start|>naïve <think> 12 猫"
    write_model(Path(), source, read_weights(source))
    assert_close(our_logits(".", IDS), their_logits(".", IDS), atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(".").encode(text) == source.tokenizer.backend.encode(text).ids


@pytest.mark.parametrize(
    "change, named",
    [
        (dict(rope_parameters=dict(rope_type="yarn")), "yarn"),
        (dict(use_sliding_window=True), "sliding"),
        (dict(model_type="mistral", sliding_window=4096), r"\(sliding_window\)"),
        (dict(layer_types=["sliding_attention"] * 2), "layer_types"),
        (dict(model_type="gpt2"), "gpt2"),
        (dict(hidden_act="gelu"), "gelu"),
        (dict(quantization_config={"bits": 4}), "quantized"),
        (dict(num_hidden_layers=3), "model.layers.2.* is missing"),
        (dict(num_hidden_layers=1), "model.layers.1.* is unexpected"),
        (dict(tie_word_embeddings=True), "lm_head.weight is unexpected"),
        (dict(intermediate_size=50), "down_proj.weight has shape"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_by_name(change, named):
    edit_config(hf_model("model", "qwen2")[1], **change)
    with pytest.raises(UserError, match=named):
        read_weights(open_source("model"))


def test_a_small_change_to_a_bf16_model_survives_export_in_fp32():
    _, folder = hf_model("model", "llama")
    before = {name: t.bfloat16() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(before, folder / "model.safetensors")
    edit_config(folder, dtype="bfloat16")
    fit(job("sft", folder), "--steps 1 --lr 1e-5")
    after = transformers.AutoModelForCausalLM.from_pretrained("out/model").model.norm.weight
    assert_close((after - before["model.norm.weight"]).abs(), torch.full((32,), 1e-5), atol=3e-7, rtol=0)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_peft_loads_the_adapter_and_agrees_with_the_merged_model(family):
    model, folder = hf_model("model", family)
    before = their_logits(model, IDS)
    fit(job("sft", folder), "--steps 3 --lora-rank 4 --lr 1e-2")
    adapted = their_logits(peft.PeftModel.from_pretrained(model, "out/adapter"), IDS)
    assert_close(our_logits("out", IDS), adapted, atol=1e-4, rtol=0)
    assert not torch.allclose(adapted, before, atol=1e-2)


def test_a_lora_target_that_matches_nothing(fresh):
    with pytest.raises(UserError, match="c_attn"):
        setup(job("sft", fresh), "--lora-rank 2 --lora-targets q_proj c_attn")


def test_a_top_1_router_learns_from_the_language_loss():
    _, grads = gradient(*setup(job("sft", "tiny"), "--shape '{num_experts: 4}' --balance 0"))
    assert grads["model.layers.0.mlp.gate.weight"].norm() > 1e-4


def test_the_balance_term_counts_real_tokens():
    source = fresh_source({"num_experts": 4, "num_experts_per_tok": 2})
    p, x = layers(read_weights(source))[0], 9 * torch.randn(12, 64)
    probs = (x[:9] @ p["mlp.gate.weight"].T).softmax(-1)
    shares = probs.topk(2).indices.flatten().bincount(minlength=4) / 18
    assert_close(mixture(source.arch, p, x, torch.arange(12) < 9)[1], 4 * shares @ probs.mean(0))


def test_cost_follows_the_experts_used():
    def flops(experts):
        source = fresh_source({"num_experts": experts})
        with FlopCounterMode(display=False) as counter:
            mixture(source.arch, layers(read_weights(source))[0], torch.randn(50, 64), torch.ones(50).bool())
        return counter.get_total_flops()

    assert flops(16) < 1.05 * flops(2)


@pytest.mark.parametrize("amd", [False, True])
@pytest.mark.parametrize("rows", [3, 40, 200])
def test_every_way_to_a_product_gives_the_same_numbers_and_gradients(amd, rows, monkeypatch):
    monkeypatch.setattr("nanorl.model.AMD", amd)
    x, weight, grad = torch.randn(rows, 24), torch.randn(50, 24), torch.randn(rows, 50)
    result, pullback = torch.func.vjp(project, x, weight)
    assert_close((result, *pullback(grad)), (x @ weight.T, grad @ weight, grad.T @ x), atol=1e-4, rtol=1e-4)
