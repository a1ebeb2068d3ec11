"""One adapter from many stages of LoRA, and the tokens that an adapter must learn."""

import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from families import family_model
from helpers import fit, hf_model, job, nudge_, setup, stop_after, write_rows
from models import IDS, our_logits, their_logits
from torch.testing import assert_close

close = partial(assert_close, atol=1e-4, rtol=0)
CHAT = [1, 2, 259, 260, *IDS[:20]]
LORA = "--lr 1e-2 --lora-rank"


def config_of(adapter):
    return json.loads(Path(adapter, "adapter_config.json").read_text())


def in_peft(adapter, ids=CHAT):
    return their_logits(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), ids)


def peft_adapter(model, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options)).eval()
    nudge_({name: tensor.data for name, tensor in adapted.named_parameters() if tensor.requires_grad}, 0.05)
    adapted.save_pretrained("adapter")
    return adapted


@pytest.mark.parametrize("start", ["one", "one/model", "one/adapter", "one/best", "one/checkpoints/step-000003"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_three_stages_give_one_adapter_on_the_original_base(start, family):
    _, base = hf_model("base", family, eos_token_id=0) if family == "llama" else family_model(family, "base")
    fit(job("sft", base), LORA, "2 --eval-data sums.jsonl --keep-best loss --out one")
    close(in_peft("one/best/adapter"), their_logits("one/best", CHAT))
    fit(job("grpo", start), LORA, "3 --steps 1 --out two", "--lora-targets q_proj" * (family == "llama"))
    fit(job("dpo", "two"), LORA, "1 --steps 1 --out three")
    expected = their_logits("three/model", CHAT)
    assert (expected - their_logits("two/model", CHAT)).abs().max() > 1e-3
    for folder in ("one", "two", "three/model"):
        shutil.rmtree(folder)
    config = config_of("three/adapter")
    assert (config["base_model_name_or_path"], config["r"]) == (str(base.absolute()), 6)
    close(in_peft("three/adapter"), expected)
    close(our_logits("three/adapter", CHAT), expected)


def test_the_base_is_the_hubs_commit_and_a_first_stage_that_goes_on_meanwhile_changes_nothing(hub, monkeypatch):
    hub.push("us/base", hf_model("base", "llama")[1])
    first = job("sft", "us/base"), LORA, "2 --out one"
    fit(*first)
    before = config_of("one/adapter")
    stop_after(1, monkeypatch, job("sft", "one"), LORA, "2")
    monkeypatch.setattr("nanorl.runtime.save", lambda *_: shutil.rmtree("one"))
    fit(job("sft", "one"), LORA, "2")
    config = config_of("out/adapter")
    assert (config["base_model_name_or_path"], config["revision"]) == ("us/base", before["revision"])
    adapted = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), "out/adapter")
    close(their_logits(adapted, CHAT), their_logits("out/model", CHAT))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options, stacks",
    [
        (dict(use_rslora=True, rank_pattern={"v_proj": 2}, alpha_pattern={"layers.1.self_attn.q_proj": 40}), True),
        (dict(trainable_token_indices=[260, 1], layers_to_transform=[1]), True),
        (dict(modules_to_save=["norm"]), False),
        (dict(target_modules=["embed_tokens", "lm_head"]), False),
    ],
    ids=str,
)
@pytest.mark.parametrize("tied", [False, True])
def test_pefts_adapter_is_a_stage_if_it_is_lora_on_the_layers(options, stacks, tied):
    hf_model("model", "qwen2", tie_word_embeddings=tied)
    peft_adapter(transformers.AutoModelForCausalLM.from_pretrained("model"), **options)
    fit(job("sft", "adapter"), LORA, "2 --lora-targets up_proj v_proj")
    assert config_of("out/adapter")["base_model_name_or_path"] == str(
        Path("model" if stacks else "out/base").absolute()
    )
    close(in_peft("out/adapter"), their_logits("out/model", CHAT))
    Path("config.yaml").write_text("lora_rank: 0")
    fit(job("sft", "model"), LORA, "2 --out beside")  # model/ and adapter/ side by side are not yet a run
    close(in_peft("beside/adapter"), their_logits("beside/model", CHAT))


def test_a_reward_model_holds_the_stage_before_it():
    fit(job("sft", hf_model("base", "llama", eos_token_id=0)[1]), LORA, "2 --out one")
    fit(job("reward", "one"), LORA, "2")
    merged = transformers.AutoModelForSequenceClassification.from_pretrained("out/model")
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained("out/adapter", num_labels=1)
    assert config_of("out/adapter")["r"] == 4
    close(their_logits(adapted, CHAT), their_logits(merged, CHAT))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
def test_a_resized_adapter_that_saves_the_embedding_and_the_head_gives_pefts_logits(tied):
    hf_model("model", "qwen2", tie_word_embeddings=tied)
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    model.resize_token_embeddings(280)
    expected = their_logits(peft_adapter(model, modules_to_save=["embed_tokens", "lm_head"]), ids := [279, *CHAT])
    close(our_logits("adapter", ids), expected)


def with_added_tokens(tied, template="", **options):
    model, _ = hf_model("model", "llama", tie_word_embeddings=tied)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.add_tokens(["<glad>", "<sad>", "<unused>"])
    tokenizer.chat_template += template
    model.resize_token_embeddings(len(tokenizer), **options)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    write_rows("a.jsonl", [{"prompt": "win", "completion": "<glad>"}, {"prompt": "lose", "completion": "<sad>"}])
    return tokenizer


@pytest.mark.parametrize("tied, template, mean", [(True, "", True), (False, "", False), (False, "{# <glad> #}", True)])
def test_lora_learns_the_tokens_that_the_user_added(tied, template, mean):
    tokenizer = with_added_tokens(tied, template, mean_resizing=mean)
    fit("--model model --data a.jsonl --steps 60", LORA, "2")
    assert {tuple(ids) for ids in config_of("out/adapter")["trainable_token_indices"].values()} == {(261, 262)}
    for prompt, token in [("win", 261), ("lose", 262)]:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        assert in_peft("out/adapter", ids["input_ids"])[-1].softmax(-1)[token] > 0.9


def test_the_tokens_that_a_chat_model_knows_do_not_train():
    flags = job("sft", hf_model("model", "llama")[1])
    write_rows("sums.jsonl", [{"prompt": "a", "completion": "<think>b</think>c"}])
    assert setup(flags, "--lora-rank 2")[0].token_ids == ()


def test_an_end_token_that_the_tokenizer_lacks_is_not_trained():
    hf_model("model", "llama", vocab_size=272, eos_token_id=270)
    write_rows("a.jsonl", [{"prompt": "Is it?", "completion": "Yes"}])
    lora, full = (fit(f"--model model --data a.jsonl --lora-rank {rank} --out out{rank}") for rank in (2, 0))
    assert lora[0]["loss"] == pytest.approx(full[0]["loss"])


def test_an_adapter_on_a_base_model_stops_in_peft():
    hf_model("model", "llama", eos_token_id=0, tie_word_embeddings=False)
    write_rows("a.jsonl", [{"prompt": "Is it?", "completion": "Yes"}])
    fit("--model model --data a.jsonl --steps 80", LORA, "8")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out/adapter")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Is it?"}], add_generation_prompt=True)[
        "input_ids"
    ]
    model, own = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter"), transformers.GenerationConfig
    for config, end in [(None, "<|endoftext|>"), (own.from_pretrained("out/adapter"), "")]:
        reply = model.generate(torch.tensor([ids]), generation_config=config, max_new_tokens=20)[0, len(ids) :]
        assert tokenizer.decode(reply) == "Yes<|im_end|>" + end
