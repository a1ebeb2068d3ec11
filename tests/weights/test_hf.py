"""Models in and out, against transformers: folders, commits of the Hub, runs and checkpoints."""

import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from chats import chat
from helpers import SMOL, fit, hf_model, job, same_weights, stop_after, weights, write_rows
from models import IDS, MODELS, edit_config, our_logits, their_logits
from torch.testing import assert_close

from nanorl.errors import UserError
from nanorl.text.chat import scored_sample
from nanorl.weights.hf import fresh_model, open_model, read_weights, write_model


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_transformers_after_export(name):
    _, folder = hf_model("model", MODELS[name][0], **MODELS[name][1])
    fit(job("sft", folder), "--steps 1")
    assert_close(our_logits("out", IDS), their_logits("out/model", IDS), atol=1e-4, rtol=0)
    assert not torch.allclose(our_logits("out", IDS), our_logits(folder, IDS), atol=1e-3)


def test_smollm3s_defaults():
    _, folder = hf_model("model", "smollm3", num_hidden_layers=4, no_rope_layer_interval=4)
    config = json.loads((folder / "config.json").read_text())
    for key in ("no_rope_layers", "no_rope_layer_interval", "rope_parameters", "tie_word_embeddings"):
        del config[key]
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(our_logits(folder, IDS), their_logits(folder, IDS), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_real_model():
    ids = open_model(SMOL).tokenizer.backend.encode("The capital of France is Paris, and 12 + 30 = 42.").ids
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    assert_close(our_logits(SMOL, ids), their_logits(model, ids), atol=1e-4, rtol=0)


def test_the_older_spelling_of_rope():
    model, folder = hf_model("model", "llama", **MODELS["llama 3"][1])
    scaling = dict(model.config.rope_parameters)
    edit_config(folder, rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    assert_close(our_logits(folder, IDS), their_logits(model, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [{}, {"model_type": "llama"}, {"model_type": "qwen2"}, {"num_experts": 4}])
def test_fresh_models_open_in_transformers(shape):
    source, text = fresh_model(shape), "<|im_start|>naïve <think> 12 猫"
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
        read_weights(open_model("model", impl="nanorl"))


close = partial(assert_close, atol=1e-4, rtol=0)


def test_a_name_is_the_commit_that_its_files_come_from_though_a_mirror_lists_a_newer(hub, fresh):
    commit = hub.push("us/model", fresh)
    hub.listed = "f" * 40
    assert open_model("us/model").origin == f"us/model@{commit}"


def test_a_run_keeps_its_commits_through_training_a_resume_and_the_export(hub, monkeypatch):
    first = hub.push("us/model", hf_model("first", "llama")[1])
    hub.push("us/judge", hf_model("judge", "llama", "SequenceClassification", num_labels=1)[1])
    flags = job("grpo", "us/model"), "--lora-rank 2 --reward us/judge"
    fit(*flags, "--out whole")
    stop_after(1, monkeypatch, *flags)
    hub.push("us/model", hf_model("second", "qwen3")[1])
    hub.push("us/judge", hf_model("judge", "qwen3", "SequenceClassification", num_labels=1)[1])
    close(our_logits("us/model", IDS), their_logits("second", IDS))
    close(our_logits(f"us/model@{first}", IDS), their_logits("first", IDS))
    fit(*flags)
    assert same_weights("out", "whole")
    config = peft.PeftConfig.from_pretrained("out/adapter")
    assert (config.base_model_name_or_path, config.revision) == ("us/model", first)
    for part in ("adapter", "checkpoints/step-000003"):
        close(our_logits(f"out/{part}", IDS), their_logits("out/model", IDS))


def test_revisions_serve_the_teacher_and_the_tokenizer_too(hub):
    hub.push("us/model", hf_model("model", "llama")[1], "v2")
    assert "kd" in fit(job("sft", "tiny"), "--algo distill --teacher us/model@v2 --tokenizer us/model@v2")[0]
    with pytest.raises(UserError, match="us/model@v3 is not a folder"):
        open_model("us/model@v3")


@pytest.mark.parametrize(
    "algo, flags",
    [
        ("sft", ""),
        ("ppo", ""),
        ("sft", "--lora-rank 2"),
        ("ppo", "--lora-rank 2"),
        ("reward", ""),
        ("reward", "--lora-rank 2"),
    ],
)
@pytest.mark.parametrize("start", ["tiny", "base"])
def test_a_stopped_run_gives_the_weights_that_it_would_export(algo, flags, start, monkeypatch):
    hf_model("base", "llama", eos_token_id=0)
    flags = job(algo, start), flags, "--lr-floor 1 --seed 3"
    fit(*flags, "--steps 2 --out whole")
    fit(*flags, "--steps 1")
    stop_after(2, monkeypatch, *flags, "--steps 3")  # its export is now older than its checkpoint
    expected, out = weights("whole"), Path("out").absolute()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert_close(read_weights(open_model(str(out))), expected)
    shutil.rmtree(out / "model")
    for name in (out, out / "checkpoints/step-000002"):
        assert_close(read_weights(open_model(str(name))), expected)


def test_a_reward_model_that_pads_with_its_end_of_turn_scores_a_batch():
    _, folder = hf_model("model", "llama", pad_token_id=None)
    (folder / "tokenizer_config.json").write_text(json.dumps(dict(eos_token="<|im_end|>", pad_token="<|im_end|>")))
    turns = "{% for m in messages %}{{ m.role + m.content }}<|im_end|>{% endfor %}"
    (folder / "chat_template.jinja").write_text(turns + "{{ 'assistant' if add_generation_prompt }}")
    chats, flags = [chat("1+1", "2"), chat("1+1", "no, 3")], job("reward", folder)
    write_rows("sums.jsonl", [dict(zip(["chosen", "rejected"], chats))])
    fit(flags, "--lr 1e-2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out/model")
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    chosen, rejected = transformers.AutoModelForSequenceClassification.from_pretrained("out/model")(**batch).logits
    loss = fit(
        job("reward", "out"),
        "--steps 0 --out again --eval-data",
        write_rows("a.jsonl", [dict(zip(["chosen", "rejected"], chats))]),
    )[0]["eval/loss"]
    assert loss == pytest.approx(-torch.nn.functional.logsigmoid(chosen - rejected).item(), abs=1e-5)
    assert scored_sample(open_model("out").tokenizer, chats[0]).ids[-2] == 2


def test_an_export_spells_rope_for_transformers_4_too():
    rope = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
    rope |= dict(original_max_position_embeddings=256)
    model, folder = hf_model("model", "llama", rope_parameters=rope | dict(rope_theta=5e5))
    fit(job("sft", folder), "--steps 0")
    config = json.loads(Path("out/model/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, rope)
    edit_config("out/model", rope_parameters=None)
    close(their_logits("out/model", IDS), their_logits(model, IDS))
