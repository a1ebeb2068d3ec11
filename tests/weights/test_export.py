"""What was trained is what is exported, and nothing that a user would keep is overwritten."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import fit, job, saved, setup, weights
from safetensors.torch import load_file

from nanorl.errors import UserError
from nanorl.text.tokenizer import CHATML, decode, train_tokenizer

SYSTEM = 'Be "brief" {{ now }} {% raw %}\n\\ it\'s 😀'


def test_a_source_in_fp32_stays_so_where_the_default_is_to_compute_in_16_bits(fresh, monkeypatch):
    monkeypatch.setattr("nanorl.runtime.setup.DTYPES", {"fp32": torch.bfloat16})
    fit(job("sft", fresh))
    masters = load_file("out/checkpoints/step-000003/params.safetensors")
    torch.testing.assert_close(weights("out"), masters, atol=0, rtol=0)


@pytest.mark.parametrize("source", ["out/model", "out/adapter", "out/checkpoints/step-000003"])
def test_the_system_message_and_the_templates_arguments_come_along(fresh, source):
    Path("t.jinja").write_text("{{ 'Loud. ' if loud }}" + CHATML)
    flags = "--chat-template t.jinja --template-args '{loud: true}' --lora-rank 2 --system"
    fit(job("sft", fresh), flags, Path(SYSTEM))
    trained = setup(job("sft", fresh), flags, Path(SYSTEM))[0].data[0][0][0]
    assert setup(job("sft", source))[0].data[0][0][0].ids.tolist() == trained.ids.tolist()
    if "checkpoints" not in source:
        render = transformers.AutoTokenizer.from_pretrained(source).apply_chat_template
        question, own = {"role": "user", "content": "0+0"}, {"role": "system", "content": "Mine."}
        assert render([question], add_generation_prompt=True, tokenize=False) == decode(
            train_tokenizer(), trained.prompt
        )
        assert render([own, question], loud=False, tokenize=False).startswith("<|im_start|>system\nMine.<|im_end|>")


def test_extending_a_finished_run_keeps_its_checkpoint(fresh):
    fit(job("sft", fresh))
    finished = weights("out")
    fit(job("sft", fresh), "--steps 12 --lr 1 --save-every 2")
    fit(job("sft", "out/checkpoints/step-000003"), "--steps 0 --out again")
    assert saved() == [3, 10, 12]
    torch.testing.assert_close(weights("again"), finished, atol=0, rtol=0)


@pytest.mark.parametrize("model", ["tiny", "out/best"])
def test_a_new_run_does_not_overwrite_a_best_model(model):
    fit(job("sft", "tiny"), flags := "--eval-data sums.jsonl --keep-best loss")
    shutil.rmtree("out/checkpoints"), shutil.rmtree("out/model")
    with pytest.raises(UserError, match="would overwrite out/best"):
        fit(job("sft", model), flags)


def test_a_best_model_of_another_measure_is_set_aside():
    fit(job("dpo", "tiny"), "--eval-data sums.jsonl --keep-best loss")
    best = Path("out/best/model.safetensors").read_bytes()
    fit(job("dpo", "tiny"), "--eval-data sums.jsonl --keep-best margin --steps 4")
    assert Path("out/best-3/model.safetensors").read_bytes() == best != Path("out/best/model.safetensors").read_bytes()
