"""TRL's GRPO on the problems and settings of configs/gym/grpo.yaml, and the picture of accuracy against minutes.

python tests/bench/gym.py trl runs/gym/seed-0 runs/gym/trl    # for as long as that run of nanorl trained
python tests/bench/gym.py plot runs/gym/*

Minutes are those of the steps, without loading and evaluation. nanorl evaluates TRL's models too.
"""

import json
import sys
import time
from itertools import accumulate
from pathlib import Path

from nanorl import train
from nanorl.envs.episodes import problem_seed
from nanorl.runtime import draw
from nanorl.runtime.flags import configure
from nanorl.runtime.report import append, read_log
from nanorl.runtime.setup import plan
from nanorl.weights.hf import locate

SOLVED = "eval/env/solved"


def curve(folder):
    """The seconds of training before each evaluation, and its metrics."""
    lines = read_log(Path(folder, "metrics.jsonl"))
    seconds = accumulate(line.get("seconds", 0) for line in lines)
    return [(second, line) for second, line in zip(seconds, lines) if SOLVED in line]


def train_peer(ours, out):
    """Stops for an evaluation at the first step's end after each of the times at which `ours` had one."""
    import datasets
    import transformers
    import trl

    out, config = Path(out), Path(ours, "config.yaml")
    cfg = configure(["--config", str(config)], train.ALGORITHMS)
    (run, folder), due, saved = plan(cfg, train.ALGORITHMS["grpo"], None), [second for second, _ in curve(ours)], []
    problems = [
        (e.row, problem_seed(folder.world, cfg, e, step)) for step in range(2 * run.steps) for e in draw(run, step)
    ]
    envs = [folder.world.env(row) for row, _ in problems]
    rows = [dict(prompt=env.reset(seed), number=n) for n, (env, (_, seed)) in enumerate(zip(envs, problems))]

    def reward(completions, number, **_):
        return [envs[n].step(completion[-1]["content"])[1] for completion, n in zip(completions, number)]

    class Clock(transformers.TrainerCallback):
        seconds = 0.0

        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, args, state, control, model, processing_class, **_):
            self.seconds += time.perf_counter() - self.started
            if self.seconds >= due[len(saved) + 1]:
                saved.append((state.global_step, self.seconds))
                for part in (model, processing_class):
                    part.save_pretrained(out / f"step-{state.global_step}")
                control.should_training_stop = len(saved) + 1 == len(due)

    lr = max(line.get("lr", 0) for line in read_log(Path(ours, "metrics.jsonl")))
    same = dict(learning_rate=lr, warmup_steps=run.cfg.warmup, beta=cfg.beta, temperature=cfg.temperature)
    same |= dict(lr_scheduler_type="constant_with_warmup")
    same |= dict(num_generations=cfg.group_size, per_device_train_batch_size=cfg.batch_size * cfg.group_size)
    same |= dict(max_completion_length=cfg.max_new_tokens, loss_type="dapo", seed=cfg.seed, shuffle_dataset=False)
    plain = dict(use_cpu=True, bf16=False, gradient_checkpointing=False, model_init_kwargs={"dtype": "float32"})
    args = trl.GRPOConfig(out, num_train_epochs=1, logging_steps=1, save_strategy="no", report_to=[], **same, **plain)
    data = datasets.Dataset.from_list(rows)
    start = str(locate(cfg.model, ["*.json", "*.safetensors"]))  # the name may have a revision
    trl.GRPOTrainer(start, reward_funcs=reward, args=args, train_dataset=data, callbacks=[Clock()]).train()

    append(out / "metrics.jsonl", 0, [curve(ours)[0][1]])  # both start from the same model
    for (step, seconds), (_, before) in zip(saved, [(0, 0.0), *saved]):
        folder = out / f"step-{step}"
        (line,), _ = train.fit(config=str(config), model=folder, steps=0, out=folder / "evaluation")
        append(out / "metrics.jsonl", step, [line | {"step": step, "seconds": seconds - before}])


def plot(*folders):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel="Minutes of training on 2 cores", ylabel="Held-out accuracy", ylim=(0, 1))
    for folder in map(Path, folders):
        points = curve(folder)
        axes.plot([s / 60 for s, _ in points], [line[SOLVED] for _, line in points], "o-", label=folder.name)
        for seconds, line in points:
            shown = {name: round(value, 3) for name, value in line.items() if name.startswith((SOLVED, "eval/reward"))}
            print(folder.name, f"step {line['step']}, {seconds / 60:.1f} min", json.dumps(shown))
    axes.legend(loc="lower right")
    figure.savefig("runs/gym/minutes.png", dpi=110)


if __name__ == "__main__":
    {"trl": train_peer, "plot": plot}[sys.argv[1]](*sys.argv[2:])
