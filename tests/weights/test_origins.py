"""Any model at hand: commits of the Hub, runs, checkpoints and adapters. And LoRA on base models."""

import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from chats import chat
from fake_hub import serving
from helpers import fit, gradient, hf_model, job, nudge_, prepare, same_weights, setup, weights, write_rows
from huggingface_hub import hf_hub_download, snapshot_download
from models import IDS, edit_config, our_logits, their_logits
from torch.testing import assert_close

import nanorl.runtime as runtime
from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.lora import TOKEN_ROWS
from nanorl.optim import ADAMW, new_state, update_
from nanorl.runtime.run import merged_policy
from nanorl.text.chat import scored_sample
from nanorl.weights.hf import open_model, read_weights

CHAT_IDS = [1, 2, 259, 260, *IDS[:40]]
close = partial(assert_close, atol=1e-4, rtol=0)


@pytest.fixture
def hub(monkeypatch):
    with serving() as hub:
        for download in (snapshot_download, hf_hub_download):
            local = partial(download, endpoint=hub.url, cache_dir="hf")
            monkeypatch.setattr(f"nanorl.weights.hf.{download.__name__}", local)
        yield hub


def test_a_name_is_the_commit_that_its_files_come_from_though_a_mirror_lists_a_newer(hub, fresh):
    commit = hub.push("us/model", fresh)
    hub.listed = "f" * 40
    assert open_model("us/model").origin == f"us/model@{commit}"


def stop_after(step, monkeypatch, *flags):
    """A run that has saved `step`, and then dies."""
    real = runtime.save

    def save(run, state):
        real(run, state)
        if state.step == step:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(runtime, "save", save)
        fit(*flags, "--save-every 1")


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


def test_a_base_that_changes_during_a_run_is_not_merged_into_the_export(monkeypatch):
    flags, real = (job("sft", hf_model("model", "llama")[1]), "--lora-rank 2"), runtime.save
    fit(*flags, "--out whole")
    monkeypatch.setattr(runtime, "save", lambda *args: (real(*args), hf_model("model", "llama", hidden_size=64)))
    fit(*flags)
    assert same_weights("out", "whole")
    with pytest.raises(UserError, match="adapts model, which has changed"):
        read_weights(open_model("out/checkpoints/step-000003"))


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
    flags = job("grpo", hf_model("model", "llama", eos_token_id=0)[1]), "--lora-rank 2 --dtype bf16"
    run, state = setup(*flags)
    nudge_(state.params, 0.3)
    assert gradient(run, state)[0]["rollout_gap"] < 0.05
    pushed, rows = merged_policy(run, state.params).params, state.params["lm_head" + TOKEN_ROWS]
    assert pushed.keys() == run.base.keys()
    assert_close(pushed["lm_head.weight"][list(run.token_ids)].float(), rows, atol=0, rtol=1e-2)


def test_only_chats_on_a_model_that_has_seen_none_train_markers(fresh):
    fit(job("pretrain", "tiny"), "--out pretrained")
    runs = [("sft", "pretrained"), ("grpo", "pretrained"), ("pretrain", "pretrained"), ("sft", fresh)]
    assert [bool(setup(job(*run), "--lora-rank 2")[0].token_ids) for run in runs] == [True, True, False, False]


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
