"""LoRA adapters, to and from peft, and on base models."""

import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from fake_server import serve
from families import family_model, reopened
from helpers import fit, gradient, hf_model, job, nudge_, prepare, same_weights, setup, stop_after, weights
from models import IDS, edit_config, our_logits, their_logits
from safetensors.torch import load_file
from torch.testing import assert_close

import nanorl.runtime as runtime
from nanorl import generate
from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.lora import TOKEN_ROWS
from nanorl.optim import ADAMW, new_state, update_
from nanorl.weights.hf import open_model, read_weights

CHAT_IDS = [1, 2, 259, 260, *IDS[:40]]


close = partial(assert_close, atol=1e-4, rtol=0)


def test_a_base_that_changes_during_a_run_is_not_merged_into_the_export(monkeypatch):
    flags, real = (job("sft", hf_model("model", "llama")[1]), "--lora-rank 2"), runtime.save
    fit(*flags, "--out whole")
    monkeypatch.setattr(runtime, "save", lambda *args: (real(*args), hf_model("model", "llama", hidden_size=64)))
    fit(*flags)
    assert same_weights("out", "whole")
    with pytest.raises(UserError, match="adapts model, which has changed"):
        read_weights(open_model("out/checkpoints/step-000003"))


@pytest.mark.parametrize("start", ["tiny", "parent", "parent/checkpoints/step-000003", "parent/adapter"])
def test_autopeft_opens_the_adapter_whatever_the_run_started_from(fresh, start, monkeypatch):
    fit(job("sft", fresh), "--lora-rank 2 --out parent")
    fit(job("sft", start), "--lora-rank 4 --lr 1e-2")
    out = Path("out").absolute()
    monkeypatch.chdir("parent")
    close(their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"), IDS), our_logits(out, IDS))


ADAPTERS = [
    dict(lora_alpha=7),
    dict(use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"layers.1.self_attn.q_proj": 40}),
    dict(target_modules=["embed_tokens", "lm_head", "up_proj"]),
    dict(modules_to_save=["lm_head", "norm"], bias="all"),
    dict(trainable_token_indices=[2, 1]),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", ADAPTERS, ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_pefts_adapter_is_applied_alone_or_beside_its_base(options, tied, hub):
    _, folder = hf_model("model", "qwen2", tie_word_embeddings=tied)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options)).eval()
    nudge_({name: tensor.data for name, tensor in adapted.named_parameters() if tensor.requires_grad}, 0.05)
    adapted.save_pretrained("adapter")
    expected = their_logits(adapted, CHAT_IDS)
    hub.push("us/adapter", "adapter")
    for name in ("adapter", "us/adapter"):
        close(our_logits(name, CHAT_IDS), expected)
    shutil.copytree("adapter", folder.rename("both"), dirs_exist_ok=True)
    fit(job("sft", "both"), "--steps 0")
    close(their_logits("out/model", CHAT_IDS), expected)


@pytest.mark.parametrize(
    "change",
    [dict(use_dora=True), dict(init_lora_weights="pissa"), dict(peft_type="IA3"), dict(base_model_name_or_path=None)],
)
def test_other_adapters_are_refused_by_their_setting(fresh, change):
    fit(job("sft", fresh), "--lora-rank 2 --steps 0")
    path = Path("out/adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=next(iter(change))):
        open_model("out/adapter")


@pytest.mark.parametrize("tied", [False, True])
def test_a_base_models_markers_train_with_pefts_gradient_and_logits(tied):
    _, folder = hf_model("model", "llama", eos_token_id=0, tie_word_embeddings=tied)
    flags = job("sft", folder), "--lora-rank 2"
    fit(*flags, "--lr 1e-2")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter", is_trainable=True)
    close(their_logits(theirs, CHAT_IDS), their_logits("out/model", CHAT_IDS))
    before, after = read_weights(open_model("model")), weights("out")
    for table in {"model.embed_tokens.weight", "lm_head.weight"} & before.keys():
        assert {1, 2} <= set((before[table] != after[table]).any(1).nonzero()[:, 0].tolist()) <= {1, 2, 259, 260}

    run, state = setup(*flags, "--grad-clip 1e9 --batch-size 1")
    state.params |= {k.removeprefix("base_model.model."): t for k, t in peft.load_peft_weights("out/adapter").items()}
    ((batch,),) = prepare(run, state)
    labels = torch.full_like(batch.ids, -100).index_copy(0, batch.index + 1, batch.targets)
    theirs(batch.ids[None], labels=labels[None]).loss.backward()
    grads = {k[17:].replace(".default", ""): t.grad for k, t in theirs.named_parameters() if t.requires_grad}
    close(gradient(run, state)[1], grads)


@pytest.mark.parametrize("size, factor", [(0.001, 1), (0.1, 5)])
def test_large_embeddings_move_at_a_rate_to_match(size, factor):
    state = new_state({"lm_head" + TOKEN_ROWS: torch.full((2, 4), size), "other": torch.full((4,), size)})
    update_(ADAMW, state, {name: -torch.ones_like(t) for name, t in state.params.items()}, 1e-3, 0, Config())
    assert [float(t.mean()) - size for t in state.params.values()] == pytest.approx([factor * 1e-3, 1e-3], rel=1e-3)


def test_the_sampler_and_a_server_get_the_markers_rows_in_bf16():
    flags = job("grpo", model := hf_model("model", "llama", eos_token_id=0)[1]), "--lora-rank 2 --dtype bf16 --out out"
    run, state = setup(*flags)
    nudge_(state.params, 0.3)
    assert gradient(run, state)[0]["rollout_gap"] < 0.05
    with serve("sglang", model, torch.bfloat16) as server:
        run, _ = setup(*flags, server.flags)
        run.load_engine(run, state.params)
    pushed, rows = load_file(server.loaded[-1] / "model.safetensors"), state.params["lm_head" + TOKEN_ROWS]
    assert pushed.keys() == run.base.keys()
    assert_close(pushed["lm_head.weight"][list(run.token_ids)].float(), rows, atol=0, rtol=1e-2)


def test_only_chats_on_a_model_that_has_seen_none_train_markers(fresh):
    fit(job("pretrain", "tiny"), "--out pretrained")
    runs = [("sft", "pretrained"), ("grpo", "pretrained"), ("pretrain", "pretrained"), ("sft", fresh)]
    assert [bool(setup(job(*run), "--lora-rank 2")[0].token_ids) for run in runs] == [True, True, False, False]


def as_the_first_release_wrote(out):
    for path in Path(out).glob("checkpoints/*/state.json"):
        saved = json.loads(path.read_text())
        del saved["identity"]["eval-share"]
        path.write_text(json.dumps({"format": 1} | {key: saved[key] for key in ("state", "identity", "settings")}))


def test_a_first_release_adapter_on_a_base_model_resumes_as_it_was(monkeypatch, capsys):
    flags = job("sft", hf_model("model", "llama", eos_token_id=0)[1]), "--lora-rank 2"
    with monkeypatch.context() as patch:
        patch.setattr("nanorl.runtime.setup.untrained_markers", lambda source: ())
        fit(*flags, "--out whole")
        stop_after(1, monkeypatch, *flags)
    as_the_first_release_wrote("out")
    fit(*flags)
    assert same_weights("out", "whole") and "hardly learn to stop" in capsys.readouterr().out


def peft_adapter(model, folder="adapter", **options):
    """Saves a LoRA adapter that changes `model`, and returns the adapted model."""
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options)).eval()
    nudge_({name: tensor.data for name, tensor in adapted.named_parameters() if tensor.requires_grad}, 0.05)
    adapted.save_pretrained(folder)
    return adapted


def base_model(family, tied):
    folder = (
        hf_model("model", family, tie_word_embeddings=tied)
        if family == "qwen2"
        else family_model(family, tie_word_embeddings=tied)
    )[1]
    return reopened(folder)


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "gpt2"])
@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules=["lm_head"], trainable_token_indices=[2, 1]),
        dict(target_modules="all-linear", trainable_token_indices=[2, 1]),
        dict(target_modules=["embed_tokens", "wte"]),
        dict(target_modules=["lm_head"], modules_to_save=["mlp"]),
    ],
    ids=str,
)
def test_an_adapter_on_a_tied_base_gives_pefts_logits(family, options):
    expected = their_logits(peft_adapter(base_model(family, True), **options), ids := [1, 2, *IDS[:20]])
    close(our_logits("adapter", ids), expected)
    fit(job("sft", "adapter"), "--steps 0")
    close(their_logits(reopened("out/model"), ids), expected)


@pytest.mark.parametrize("family, tied", [("qwen2", True), ("qwen2", False), ("gemma3", True), ("gpt2", True)])
@pytest.mark.parametrize("options", [{}, dict(trainable_token_indices=[261])], ids=str)
def test_an_adapter_that_added_a_token_gives_pefts_logits(family, tied, options):
    model = base_model(family, tied)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(280)
    adapted = peft_adapter(model, target_modules="all-linear", **options)
    adapted.save_pretrained("adapter", save_embedding_layers=True)
    tokenizer.save_pretrained("adapter")
    ids = open_model("adapter").tokenizer.backend.encode("a <new> token").ids
    assert 261 in ids
    close(our_logits("adapter", ids), their_logits(adapted, ids))
    fit(job("sft", "adapter"), "--steps 0")
    close(their_logits(reopened("out/model"), ids), their_logits(adapted, ids))


def test_an_adapter_for_the_text_model_alone_applies_to_the_whole():
    family_model("qwen3.5-vision")
    adapted = peft_adapter(transformers.AutoModelForCausalLM.from_pretrained("model"), target_modules="all-linear")
    close(our_logits("adapter", IDS[:20]), their_logits(adapted, IDS[:20]))


def test_a_qlora_adapter_opens_on_the_base_that_the_user_gives(capsys):
    expected = their_logits(peft_adapter(base_model("qwen2", False)), IDS)
    shutil.copytree("model", "full")
    edit_config("model", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    with pytest.raises(UserError, match="quantized weights.*--base"):
        fit(job("sft", "adapter"))
    fit(job("sft", "adapter"), "--base full --lr 0 --lora-rank 2")
    for part in ("model", "checkpoints/step-000003"):
        close(our_logits(f"out/{part}", IDS), expected)
    generate.main("--model adapter --base full --prompt hi --max-new-tokens 1".split())
    for model in ("full", "tiny"):
        with pytest.raises(UserError, match="--base is for an adapter"):
            fit(job("sft", model), "--base full --out other")


@pytest.mark.parametrize("targets", ["gate_proj", "up_proj q_proj", "gate_proj up_proj", "down_proj"])
@pytest.mark.parametrize("dense", [[], [0]])
def test_peft_opens_an_adapter_on_some_of_the_experts_projections(targets, dense):
    model, folder = hf_model("model", "qwen3_moe", mlp_only_layers=dense)
    before = their_logits(model, IDS)
    fit(job("sft", folder), f"--lora-rank 2 --lr 1e-2 --lora-targets {targets}")
    adapted = their_logits(peft.PeftModel.from_pretrained(model, "out/adapter"), IDS)
    close(adapted, their_logits("out/model", IDS))
    close(adapted, our_logits("out/adapter", IDS))
    assert (adapted - before).abs().max() > 1e-3


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "phi2"])
def test_lora_on_a_base_model_says_to_serve_the_merged_model(family, capsys):
    folder = (hf_model("model", family, eos_token_id=0) if family == "llama" else family_model(family, eos_token_id=0))[
        1
    ]
    fit(job("sft", folder), "--lora-rank 2 --lr 1e-2")
    assert "To serve it, use out/model" in "".join(capsys.readouterr().out.splitlines()[-5:])
    ids = [1, 2, *IDS[:20]]
    close(
        their_logits(peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter"), ids), their_logits("out/model", ids)
    )
    close(our_logits("out/adapter", ids), their_logits("out/model", ids))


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
