import math
import os
import re
from dataclasses import fields, replace
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, configure, fit, job, metrics, same_weights, words, write_rows
from torch.distributed.run import get_args_parser

from nanorl import bpe, generate, plot, show, train
from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.runtime.flags import given_flags, resolve
from nanorl.weights.configs import tensor_shapes
from nanorl.weights.hf import fresh_model

USER, ANSWER = {"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "2", "reasoning_content": "Hm."}
CALL = {"role": "assistant", "content": "", "tool_calls": '[{"name": "add", "arguments": {"a": 1}}]'}
SYSTEM = {"role": "system", "content": "", "tools": '[{"function": {"name": "add"}}]'}
MINIMIND = {
    "pretrain": {"text": "一加一等于二。"},
    "sft": {"conversations": [SYSTEM, USER, CALL, {"role": "tool", "content": "2"}, ANSWER]},
    "dpo": {"chosen": [USER, ANSWER], "rejected": [USER, ANSWER | {"content": "3"}]},
    "rlaif": {"conversations": [USER, {"role": "assistant", "content": "空"}]},
    "gsm8k/train": {"question": "1+1?", "answer": "#### 2"},
    "gsm8k/test": {"question": "1+2?", "answer": "#### 3"},
}


def test_a_flag_beats_the_file_which_beats_the_default():
    Path("c.yaml").write_text(
        "\ufeffalgo: dpo\r\nlr: 3e-6\nbatch-size: 3\nmax_len: 50\nrecompute: yes\nout: 007\nsteps: 9\n"
    )
    cfg = configure("--config c.yaml --batch-size 5")
    assert (cfg.lr, cfg.batch_size, cfg.max_len, cfg.beta, cfg.recompute, cfg.out) == (3e-6, 5, 50, 0.15, True, "007")
    cfg = configure("--algo ppo --no-recompute --epochs 2 --config c.yaml")
    assert (cfg.beta, cfg.recompute, cfg.steps) == (0.02, False, None)


@pytest.mark.parametrize(
    "text, named",
    [("lrr: 1", "unknown key 'lrr'"), ("lr: fast", "--lr"), ("lr: 1\nlr: 2", "twice"), ("- a", "name: value")]
    + [
        ("data:", "data has no value"),
        ("lr: [", "line 1"),
        ("lr: {a: 1}", "nested"),
        ("recompute: maybe", "true or false"),
    ],
)
def test_a_bad_file_is_named(text, named):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=f"(?s)c.yaml: .*{named}"):
        configure("--config c.yaml")


@pytest.mark.parametrize(
    "flags, named",
    [
        ("--lrr 1", "--lrr"),
        ("--lr nan", "--lr"),
        ("--batch-size 0", "--batch-size"),
        ("--algo dop", "dop"),
        ("--data", "names no file"),
        ("--data absent.jsonl", "absent.jsonl: no such file"),
        ("--model ./absent", "./absent is not a folder"),
        ("--shape '{hidden: 8}'", "hidden"),
        ("--algo grpo --temperature 0", "--temperature"),
        ("--algo grpo --group-size 1", "--group-size"),
        ("--algo grpo --reward styel", "styel"),
        ("--algo grpo --reward absent.py:fn", "absent.py"),
        ("--algo grpo --rollout vllm", "--rollout-url"),
        ("--algo distill", "--teacher"),
        ("--algo dpo --beta 0", "--beta"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(flags, named, short_task):
    with pytest.raises(UserError, match=named):
        fit("--model tiny", flags)
    assert not Path("out").exists() or set(os.listdir("out")) <= {".lock"}


def test_torchrun_lets_every_flag_through():
    for field in fields(Config):
        flag = "--" + field.name.replace("_", "-")
        assert get_args_parser().parse_args(["train.py", flag, "1"]).training_script_args == [flag, "1"]


def test_the_saved_config_repeats_the_run():
    flags = job("ppo", "tiny"), "--shape '{hidden_size: 32, rms_norm_eps: 1e-5}' --lr 1e-5"
    fit(*flags)
    again = replace(configure("--config out/config.yaml"), config=None, automatic=())
    assert again == replace(configure(*flags), automatic=())
    fit("--config out/config.yaml --out again")
    assert same_weights("out", "again")


@pytest.mark.slow
def test_every_recipe_takes_a_step_on_the_last_ones_model(short_task):
    Path("dataset/gsm8k").mkdir(parents=True)
    for name, row in MINIMIND.items():
        write_rows(f"dataset/{name}.jsonl", [row] * 3)
    bpe.main("--data dataset/pretrain.jsonl dataset/sft.jsonl --out runs/minimind/tokenizer".split())
    bpe.main("--out runs/task/tokenizer".split())
    for path in sorted(ROOT.glob("configs/**/*.yaml")):
        if path.parent.name in ("agent", "gym", "sql"):  # tests/envs and test_seams.py have these
            continue
        recipe = yaml.safe_load(path.read_text())
        shrunk = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        flags = f'--shape "{recipe["shape"] | shrunk}"' if "shape" in recipe else "--model tiny" * ("out" not in recipe)
        last = fit("--config", path, flags, "--steps 1 --max-new-tokens 4 --out", recipe.get("out", path.stem))[-1]
        assert last["step"] == 1 and last["updates"] > 0, path


@pytest.mark.parametrize("name, millions", [("1-pretrain", 63.9), ("1-pretrain-moe", 198.4)])
def test_minimind_has_its_size(name, millions):
    shape = yaml.safe_load((ROOT / f"configs/minimind/{name}.yaml").read_text())["shape"] | {"rope_theta": 1e6}
    assert round(sum(map(math.prod, tensor_shapes(fresh_model(shape).config).values())) / 1e6, 1) == millions


def test_a_command_a_file_and_a_call_give_the_same_settings():
    values = dict(
        algo="ppo", lr=3e-6, steps=7, recompute=True, loss="cispo", lora_targets=["q_proj", "v_proj"], out="007"
    )
    values |= dict(shape={"hidden_size": 32, "rms_norm_eps": 1e-6}, template_args={"enable_thinking": False})
    Path("c.yaml").write_text(yaml.safe_dump(values))
    command = configure(
        "--algo ppo --lr 3e-6 --steps=7 --recompute --loss cispo --lora-targets q_proj --lora_targets v_proj --out 007",
        "--shape '{hidden_size: 32, rms_norm_eps: 1e-6}' --template-args '{enable_thinking: false}'",
    )
    assert command == replace(configure("--config c.yaml"), config=None) == resolve(values, train.ALGORITHMS)
    assert (command.beta, command.model, command.shape["rms_norm_eps"], command.out) == (0.02, "tiny", 1e-6, "007")


@pytest.mark.parametrize(
    "given", [dict(steps=2.5), dict(lr=[1, 2]), dict(wandb=False), dict(recompute=1), dict(loss="ppo"), dict(lr=None)]
)
def test_a_python_value_of_the_wrong_type_is_refused_by_its_flag(given):
    with pytest.raises(UserError, match=f"^--{next(iter(given))}: "):
        resolve(given, train.ALGORITHMS)


def test_help_shows_the_algorithms_defaults_and_no_password(capsys):
    with pytest.raises(SystemExit):
        configure("--algo ppo --rollout-url http://me:s3cr3t@host --help")
    shown = " ".join(re.sub(r"\x1b\[[\d;]*m|│", "", capsys.readouterr().out).split())
    assert re.search(r"--beta FLOAT [^(]*\(default: 0.02\)", shown) and "--shape {None}|YAML" in shown
    assert "@host" in shown and "s3cr3t" not in shown


def test_a_tilde_in_a_file_is_the_home_folder(fresh, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    job("grpo", fresh)
    Path("a.yaml").write_text(
        "out: ~/x\ndata: ~/sums.jsonl\nreward: ~/reward.py:vowels\nalgo: grpo\nmax_new_tokens: 2\n"
    )
    train.main(words("--config a.yaml --model", fresh))
    assert len(metrics("x")) == 3 and not Path("~").exists()


def test_the_command_line_takes_each_way_to_write_a_value():
    cfg = configure(
        "--system '- be brief' --top-k -1 --wandb=--odd --teacher None --no-shard --recompute --lr 1 --lr 2"
    )
    assert (cfg.system, cfg.top_k, cfg.wandb, cfg.teacher, cfg.recompute, cfg.lr) == (
        "- be brief",
        -1,
        "--odd",
        None,
        True,
        2,
    )
    assert configure("--system=").system == "" and given_flags(show.Flags, "--step 3 a --eval".split(), "run") == dict(
        step=3, run=Path("a"), eval=True
    )


@pytest.mark.parametrize(
    "flags, message",
    [("--system be brief", "'brief' follows no flag"), ("--lr --steps 3", "--lr: it takes one value, not 0")]
    + [("dpo", "'dpo' follows no flag"), ("--recompute false", "'false' follows"), ("--no-lr", "no such flag")],
)
def test_a_word_out_of_place_is_named(flags, message):
    with pytest.raises(UserError, match=message):
        configure(flags)


@pytest.mark.parametrize(
    "command, shown", [(generate, "--max-turns"), (show, "--eval"), (plot, "--curves"), (bpe, "--out")]
)
def test_each_command_has_help_and_takes_no_flag_of_training(command, shown, capsys, monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0)  # under pytest, tyro checks a random tenth of its cache's hits
    with pytest.raises(SystemExit):
        command.main(["--help"])
    assert shown in (text := capsys.readouterr().out) and "--lr" not in text
    with pytest.raises(UserError, match="--lr: there is no such flag"):
        command.main(["--lr", "1"])
