"""Which way a model gets, and what is refused."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from families import family_model
from helpers import fit, hf_model, job, setup, write_rows
from models import IDS, edit_config, our_logits, their_logits
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nanorl.errors import UserError
from nanorl.weights.hf import open_model, read_weights


@pytest.mark.parametrize("zeroed", ["", "conv.out_proj.weight"])
def test_a_leak_that_is_still_tiny_or_zero_is_found(zeroed, capsys):
    _, folder = family_model("lfm2", size=0)
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: t * (not zeroed or zeroed not in name) for name, t in tensors.items()}, folder / "model.safetensors"
    )
    read_weights(open_model("model"))
    assert "one sample to a row, and its own cache, since a token's state depends on" in capsys.readouterr().out


@pytest.mark.parametrize(
    "family, options, said",
    [
        ("gemma2", dict(head_dim=8), "its own cache, since its attention takes softcap"),
        (
            "llama4_text",
            dict(attention_chunk_size=32, head_dim=8, intermediate_size_mlp=8),
            "neither causal nor a slid",
        ),
        ("mamba", {}, "one sample to a row"),
        ("openai-gpt", dict(n_positions=64), "and no cache"),
    ],
)
def test_what_packing_cannot_do_goes_the_plain_way(family, options, said, capsys):
    model, folder = hf_model("model", family, **options)
    assert_close(our_logits(folder, IDS[:50]), their_logits(model, IDS[:50]), atol=1e-4, rtol=0)
    assert said in capsys.readouterr().out
    assert fit(job("grpo", folder), "--steps 1 --lora-rank 2")[0]["rollout_gap"] < 1e-5


def test_a_model_that_sees_later_tokens_is_refused():
    hf_model("model", "bert", is_decoder=False)
    with pytest.raises(UserError, match="cannot run it as transformers does: .* depends on later tokens"):
        read_weights(open_model("model"))


def test_a_model_that_rescales_its_own_weights_is_refused():
    hf_model("model", "rwkv", attention_hidden_size=32, rescale_every=1)
    with pytest.raises(UserError, match="changes its weights as it runs"):
        read_weights(open_model("model"))


def test_logits_that_are_changed_in_an_unknown_way_are_refused(monkeypatch):
    family_model("granite")
    real = transformers.GraniteForCausalLM.forward

    def clamped(self, **inputs):
        output = real(self, **inputs)
        output.logits = output.logits.clamp(-3, 3)
        return output

    monkeypatch.setattr(transformers.GraniteForCausalLM, "forward", clamped)
    with pytest.raises(UserError, match="more than a scale and a soft cap"):
        read_weights(open_model("model"))


@pytest.mark.parametrize(
    "change, named",
    [
        (dict(quantization_config={"quant_method": "mxfp4"}), r"quantized weights \(quantization_config\)"),
        (dict(model_type="t5"), "no causal language model of the model_type 't5'"),
        (dict(num_hidden_layers=3), "model.layers.2.* is missing"),
        (dict(num_hidden_layers=1), "model.layers.1.* is unexpected"),
        (dict(intermediate_size=50), "down_proj.weight has shape"),
    ],
)
def test_files_that_do_not_fit_are_refused_by_name(change, named):
    edit_config(family_model("granite")[1], **change)
    with pytest.raises(UserError, match=named):
        read_weights(open_model("model"))


def test_code_from_the_models_folder_is_never_run():
    model, folder = family_model("phi3")
    (folder / "code.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    edit_config(folder, auto_map=dict(AutoConfig="code.Config", AutoModelForCausalLM="code.Model"))
    edit_config(folder, attn_implementation="some/kernel", experts_implementation="some/kernel")
    fit(job("sft", folder), "--steps 0")
    assert "auto_map" not in Path("out/model/config.json").read_text()
    edit_config(folder, model_type="custom")
    with pytest.raises(UserError, match="'custom', and code from a model's repository is never run"):
        open_model("model")
    assert not Path("ran").exists()


def test_without_transformers_one_line_says_how_to_install_it(monkeypatch):
    family_model("gemma3"), hf_model("llama", "llama")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"pip install -e '\.\[transformers]'"):
        open_model("model")
    assert fit(job("sft", "llama"), "--steps 1")


def test_a_sample_beyond_gpt2s_learned_positions_is_a_plain_error(capsys):
    flags = job("pretrain", family_model("gpt2", n_positions=32)[1])
    write_rows("sums.jsonl", [{"text": "a" * 40}])
    with pytest.raises(UserError, match="longer than the model's context"):
        fit(flags, "--max-len 99")
    assert "exceed 32 tokens" in capsys.readouterr().out


def test_phi3s_replies_end_where_its_longrope_switches():
    rope = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[4.0] * 4, rope_theta=1e4)
    _, folder = hf_model("model", "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert setup(job("grpo", folder))[0].sampler.context == 64


def test_lora_targets_are_named_when_one_is_unknown():
    with pytest.raises(UserError, match="projections are c_attn, c_fc, c_proj.*no projection named 'q_proj'"):
        setup(job("sft", family_model("gpt2")[1]), "--lora-rank 2 --lora-targets q_proj")


@pytest.mark.slow
def test_a_real_model_and_its_export(name="openai-community/gpt2"):
    """GPT-2's files have no prefix in their names and no end token, and hold masks that transformers skips."""
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(name), "The capital of France is Paris."
    ids, rows = (
        torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]),
        write_rows("a.jsonl", [{"text": text}]),
    )
    lines = fit(f"--algo pretrain --model {name} --steps 1 --data {rows} --eval-data {rows}")
    for line, folder in zip(lines, (name, "out/model"), strict=True):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.item()
        assert line["eval/loss"] == pytest.approx(theirs, abs=1e-4)
