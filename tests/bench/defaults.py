"""What the default learning rates reach, on several models and beside TRL's defaults.

python tests/bench/defaults.py task MODEL [SEED]   # DPO and GRPO on the built-in task, full and with LoRA
python tests/bench/defaults.py sft MODEL FOLDER    # on GSM8K's files: a third of the default, it, and three times it
python tests/bench/defaults.py trl MODEL FOLDER    # TRL's DPO, GRPO and SFT, for as many steps

All compute in bf16. nanorl evaluates TRL's models too.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from nanorl.config import Config
from nanorl.envs.graders import task_reward
from nanorl.text.tasks import HELD_OUT_ROWS, TRAINING_ROWS, task_rows
from nanorl.train import ALGORITHMS, fit


def show(name, measure, **flags):
    with TemporaryDirectory() as out:
        log, _ = fit(out=out, dtype="bf16", **flags)
    print(f"{name}: {measure} {log[0][measure]:.3f} -> {log[-1][measure]:.3f}", file=sys.stderr)


def gsm8k(folder):
    """16 steps on the first 64 rows of train.jsonl. The first 32 of test.jsonl are held out."""
    train, test = (Path(folder, f"{name}.jsonl").read_text().splitlines() for name in ("train", "test"))
    return dict(data=[*map(json.loads, train[:64])], eval_data=[*map(json.loads, test[:32])], batch_size=4)


def task(model, seed=0):
    for algo in ("dpo", "grpo"):
        for rank in (0, 16):
            show(f"{algo}, LoRA rank {rank}", "eval/accuracy", algo=algo, model=model, lora_rank=rank, seed=seed)


def sft(model, path):
    for factor in (1 / 3, 1, 3):
        show(f"{factor:.2g} x the default", "eval/loss", model=model, base_lr=factor * Config.base_lr, **gsm8k(path))


def trl(model, path):
    import datasets
    import trl

    def turn(role, text):
        return [{"role": role, "content": text}]

    def reward(completions, words, answer, **_):
        return [task_reward(c[-1]["content"], dict(words=w, answer=a)) for c, w, a in zip(completions, words, answer)]

    def train(trainer, config, rows, measure, flags, **options):
        with TemporaryDirectory() as out:
            plain = dict(use_cpu=True, gradient_checkpointing=False, save_strategy="no", report_to=[])
            peer = trainer(model, args=config(out, **plain, **options), train_dataset=datasets.Dataset.from_list(rows))
            peer.train()
            peer.save_model(out)
            show(f"TRL's {config.__name__}", measure, model=out, steps=0, **flags)

    def grpo(*args, **options):
        return trl.GRPOTrainer(*args, reward_funcs=reward, **options)

    rows, maths = task_rows(HELD_OUT_ROWS + TRAINING_ROWS)[HELD_OUT_ROWS:], gsm8k(path)
    pairs = [{"prompt": r["prompt"]} | {k: turn("assistant", r[k]) for k in ("chosen", "rejected")} for r in rows]
    prompts = [{key: row[key] for key in ("prompt", "words", "answer")} for row in rows]
    chats = [dict(prompt=turn("user", r["question"]), completion=turn("assistant", r["answer"])) for r in maths["data"]]
    steps, answers = {name: algo.defaults["steps"] for name, algo in ALGORITHMS.items()}, dict(algo="grpo")
    train(trl.DPOTrainer, trl.DPOConfig, pairs, "eval/accuracy", answers, max_steps=steps["dpo"])
    replies = dict(max_completion_length=20, per_device_train_batch_size=24)  # as many and as long as nanorl's
    train(grpo, trl.GRPOConfig, prompts, "eval/accuracy", answers, max_steps=steps["grpo"], **replies)
    train(trl.SFTTrainer, trl.SFTConfig, chats, "eval/loss", maths, num_train_epochs=1, per_device_train_batch_size=4)


if __name__ == "__main__":
    {"task": task, "sft": sft, "trl": trl}[sys.argv[1]](*sys.argv[2:])
