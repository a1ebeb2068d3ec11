"""The defaults that follow the model: the learning rate and the lengths, and what a resumed run keeps of them."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
import trl
import yaml
from fake_server import serve
from families import family_model
from helpers import ROOT, SMOL, brief_model, configure, fit, hf_model, metrics, prepare, setup, sums, write_rows
from playing import episodic
from pytest import approx

from nanorl import generate, rollout
from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.lora import token_rate
from nanorl.optim import ADAMW, new_state, update_
from nanorl.runtime.defaults import matrix_rms, reply_room
from nanorl.text.tokenizer import train_tokenizer, with_template

DATA = "--data sums.jsonl --batch-size 4"


@pytest.fixture(autouse=True)
def rows(scratch):
    write_rows("sums.jsonl", sums())


def model_of_size(rms, folder="model", family="llama"):
    """Every number in its layers' matrices is ±rms. Its embeddings, norms and biases are far larger."""
    model, _ = hf_model(folder, family)
    for name, tensor in model.named_parameters():
        tensor.data = tensor.sign() * (rms if tensor.ndim == 2 and (".layers." in name or ".h." in name) else 1)
    model.save_pretrained(folder)


# ── The learning rate ──


@pytest.mark.parametrize(
    "family, rms, flags, lr",
    [
        ("llama", 0.02, "--algo sft", 1.3e-5),
        ("llama", 0.2, "--algo dpo", 1e-5),
        ("llama", 0.2, "--algo dpo --lora-rank 2", 3e-4),
        ("llama", 0.02, "--algo sft --lora-rank 32", 6.5e-5),
        ("gpt2", 0.1, "--base-lr 1e-4", 5e-4),
        ("llama", 0.2, "--lr 3e-4 --lora-rank 2", 3e-4),
    ],
)
def test_the_learning_rate_is_in_proportion_to_the_weights(family, rms, flags, lr, capsys):
    model_of_size(rms, family=family)
    assert fit(DATA, "--model model --steps 1", flags)[0]["lr"] == approx(lr)
    assert capsys.readouterr().out.count(f"The learning rate is {lr:g}") == ("--lr" not in flags)


def test_tensors_that_multiply_nothing_do_not_count_as_matrices():
    weights = {"layers.0.in_proj.weight": torch.full((9, 9), 0.1), "layers.0.experts.up": torch.full((2, 9, 9), -0.1)}
    assert matrix_rms(weights | {"layers.0.A_log": torch.full((9, 9), 3.0)}) == approx(0.1)


@pytest.mark.slow
def test_smollm2_gets_the_rate_that_was_found_by_hand():
    assert setup(DATA, "--algo dpo --model", SMOL)[0].cfg.lr == approx(9.6e-6, rel=0.01)


def test_a_forks_learning_rate_is_absolute_unless_the_user_gives_a_base(algorithms):
    model_of_size(0.2)
    algorithms["sft"] = replace(algorithms["sft"], defaults=dict(lr=7e-4))
    rates = [setup(DATA, "--model model", more)[0].cfg.lr for more in ("", "--lora-rank 2", "--base-lr 1e-6")]
    assert rates == approx([7e-4, 7e-3, 1e-5])


def test_either_rates_flag_beats_the_file_and_both_are_refused():
    Path("a.yaml").write_text("lr: 0.5")
    Path("b.yaml").write_text("base-lr: 0.5")
    assert "lr" in configure("--config a.yaml --base-lr 1e-6").automatic
    assert configure("--config b.yaml --lr 0.1").lr == 0.1
    with pytest.raises(UserError, match="does not go with --base-lr"):
        configure("--lr 1 --base-lr 1")


def test_a_resumed_run_keeps_its_rate_and_warmup_until_a_flag_changes_them(algorithms, capsys):
    model_of_size(0.04)
    flags = DATA, "--model model --lr-floor 1 --max-len 32 --batch-size 1"
    assert [line["lr"] for line in fit(*flags, "--steps 67")[:3]] == approx([1.3e-5, 2.6e-5, 2.6e-5])
    algorithms["sft"] = replace(algorithms["sft"], defaults=dict(base_lr=1.0))  # as a later release might
    capsys.readouterr()
    assert fit(*flags, "--steps 68")[-1]["lr"] == approx(2.6e-5) and capsys.readouterr().out.count("changes") == 1
    assert fit(*flags, "--steps 69 --base-lr 1e-6")[-1]["lr"] == approx(2e-6)


def test_a_runs_config_follows_another_model():
    model_of_size(0.2), model_of_size(0.02, "small")
    first = fit(DATA, "--model model --steps 1")[0]
    assert fit("--config out/config.yaml --out again")[0]["lr"] == first["lr"]
    assert fit("--config out/config.yaml --out other --model small")[0]["lr"] == approx(first["lr"] / 10)
    assert "# lr: 0.00013 (automatic)" in Path("out/config.yaml").read_text()


def test_a_run_of_an_earlier_release_resumes_with_its_own_values_when_none_are_given(algorithms):
    for folder in ("inputs", "a8e925e/format-2"):
        shutil.copytree(ROOT / "tests/checkpoints" / folder, ".", dirs_exist_ok=True)
    before = yaml.safe_load(Path("out/config.yaml").read_text())
    names = ["batch_size", "warmup", "max_len", "max_new_tokens", "balance", "reward_clip"]
    Path("given.yaml").write_text(yaml.safe_dump({name: before[name] for name in before.keys() - names}))
    fit("--config given.yaml --out out")
    after = yaml.safe_load(Path("out/config.yaml").read_text())
    assert {name: after[name] for name in names} == {name: before[name] for name in names}
    assert metrics()[-1]["loss"] == approx(metrics("expected")[-1]["loss"], rel=1e-3, abs=1e-5)


def test_the_rate_of_token_rows_is_scaled_to_the_model_only_once():
    rows, derived = torch.full((2, 4), 0.4), Config(base_lr=2e-5, lr=2e-3, automatic=("lr",))  # matrices of RMS 0.2
    assert token_rate(rows, 2e-3, derived) == approx(4e-3) == token_rate(rows, 2e-4, Config(lr=2e-4))


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_the_same_tensors_decay_as_in_transformers_trainer(family):
    model, _ = hf_model("model", family)
    state = new_state({name: tensor.detach().clone() for name, tensor in model.named_parameters()})
    update_(ADAMW, state, {name: 0 * p for name, p in state.params.items()}, 1.0, 1.0, Config(weight_decay=0.1))
    decayed = {name for name, tensor in model.named_parameters() if not torch.equal(tensor, state.params[name])}
    assert decayed == set(transformers.Trainer.get_decay_parameter_names(None, model)) & state.params.keys()


# ── Lengths ──


def chats(*lengths):
    """Rows whose prompts have about these many tokens."""
    return write_rows("long.jsonl", [{"question": f"{i:02}" + "?" * n, "answer": "7"} for i, n in enumerate(lengths)])


@pytest.mark.parametrize("algo", ["sft", "dpo"])
def test_long_reasoning_trains_whole(algo, fresh):
    answer = f"<think>{'hm' * 1000}</think>7"
    write_rows("long.jsonl", [dict(prompt="?", completion=answer, chosen=answer, rejected="8")])
    run, _ = setup(f"--algo {algo} --data long.jsonl --model", fresh)
    assert run.data[0][0][0].answer == train_tokenizer().backend.encode(f"{answer}<|im_end|>").ids


@pytest.mark.parametrize("algo", ["sft", "grpo --reward number"])
def test_a_row_over_the_context_is_dropped_whole_and_many_refuse_the_run(algo, capsys):
    hf_model("model", "llama", max_position_embeddings=64)
    flags = f"--model model --data long.jsonl --algo {algo}"
    chats(*[5] * 9, 90)
    assert len(setup(flags)[0].data) == 9 and "1 row dropped, since the" in capsys.readouterr().out
    chats(*[5] * 8, 90, 90)
    with pytest.raises(UserError, match="2 of 10 rows have more than the 64 tokens that fit. Give --max-len"):
        setup(flags)
    assert len(setup(flags, "--max-len 64")[0].data) == 8


def test_a_given_limit_truncates_where_the_same_default_drops():
    hf_model("model", "llama", max_position_embeddings=64)
    write_rows("a.jsonl", [{"prompt": f"{n}", "completion": "!" * (90 if n == 0 else 1)} for n in range(10)])
    assert [len(setup("--model model --data a.jsonl", more)[0].data) for more in ("", "--max-len 64")] == [9, 10]


def test_the_default_limit_is_the_context_up_to_32768_and_1024_for_pretraining():
    def limit(algo, context):
        hf_model("model", "llama", max_position_embeddings=context)
        return setup(DATA, f"--model model --algo {algo}")[0].cfg.max_len

    assert [limit("sft", 4096), limit("sft", 2**17)] == [4096, 32768]
    assert [limit("pretrain", 4096), limit("pretrain", 512)] == [1024, 512]


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_by_default_no_sample_changes_the_rope_of_the_others(kind, capsys):
    factors = dict(long_factor=[4.0] * 8, short_factor=[1.0] * 8, original_max_position_embeddings=64)
    rope = dict(rope_type=kind, rope_theta=1e4, factor=4.0) | (factors if kind == "longrope" else {})
    family_model("llama-yarn", rope_parameters=rope, max_position_embeddings=256 if kind == "longrope" else 64)
    chats(*range(9), 90)
    flags = "--model model --data long.jsonl --batch-size 10 --steps 1"
    together, alone = (fit(flags, f"--micro-tokens {n} --out out{n}")[0]["loss"] for n in (2048, 1))
    assert together == approx(alone, rel=1e-5) and "warning" not in capsys.readouterr().out
    fit(flags, "--max-len 200")
    assert "warning: --max-len lets samples exceed 64 tokens" in capsys.readouterr().out


def endless_gpt2():
    """It fails beyond its 64 positions, and its replies never end."""
    model, _ = family_model("gpt2", n_positions=64)
    model.transformer.ln_f.bias.data = 99 * model.lm_head.weight.data[50]
    model.save_pretrained("model")


@pytest.mark.parametrize("dialect", ["torch", "vllm"])
def test_each_reply_has_all_the_room_that_the_context_leaves(dialect):
    endless_gpt2(), chats(1, 30)
    with nullcontext() if dialect == "torch" else serve(dialect, Path("model")) as server:
        fit(
            "--algo grpo --model model --data long.jsonl --reward number --group-size 2", server.flags if server else ""
        )
    encode = train_tokenizer().backend.encode
    assert [len(encode(r["prompt"]).ids) + r["length"] for r in metrics(name="samples.jsonl")] == [63] * 4


def test_generate_stays_within_the_context(capsys):
    endless_gpt2()
    generate.main(f"--model model --data {chats(1)}".split())
    assert "reply_length 41 " in capsys.readouterr().out
    with pytest.raises(UserError, match="over --max-len 64"):
        generate.main(["--model", "model", "--prompt", "?" * 99])


@pytest.mark.parametrize(
    "name, args, room",
    [("qwen2_5", {}, 1024), ("qwen3", {}, 4096), ("qwen3", {"enable_thinking": False}, 1024), ("gptoss", {}, 4096)],
)
def test_a_template_that_thinks_gets_longer_replies(name, args, room):
    template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    assert reply_room(replace(with_template(train_tokenizer(), template), args=args)) == room


def test_memory_follows_the_real_lengths_and_not_the_limits(monkeypatch):
    sizes, grow_ = [], rollout.grow_
    monkeypatch.setattr(rollout, "grow_", lambda cache, *shape: (grow_(cache, *shape), sizes.append(shape[1])))
    flags = episodic("grpo", brief_model()[1]).replace("--max-new-tokens 40", "").replace("--max-new-tokens 6", "")
    run, state = setup(flags, "--micro-tokens 200")
    batches = prepare(run, state)[0]
    longest = max(int(batch.positions.max()) for batch in batches)
    assert (run.cfg.max_len, run.cfg.max_new_tokens) == (2048, 1024) and longest < 170
    assert len(sizes) > 1 and max(sizes) < 2 * (longest + 16) and max(len(batch.ids) for batch in batches) <= 200


@pytest.mark.parametrize("grader", ["number", "math"])
def test_a_reply_that_is_cut_off_has_no_answer(grader):
    write_rows("a.jsonl", [{"question": "?", "answer": 18}])
    fit("--model tiny --data a.jsonl --steps 30 --lr 1e-2")
    Path("reward.py").write_text("def cut(completion, row): return row['cut_off']")
    for limit, expected in [(2, {grader: 0, "cut": 1}), (3, {grader: 1, "cut": 0})]:
        flags = f"--model out --data a.jsonl --reward {grader} reward.py:cut --max-new-tokens {limit} --out {limit}"
        generate.main(flags.split())
        record = json.loads(Path(f"{limit}").read_text())
        assert (record["reply"], record["rewards"]) == ("18", expected)
