"""Environments that make their own problems and log their own numbers."""

import re
import runpy
import time
from pathlib import Path

import pytest
import transformers
from helpers import ROOT, brief_model, configure, fit, metrics, same_weights, setup, untimed, write_rows
from playing import episodic, played
from pytest import approx

from nanorl import generate, train
from nanorl.errors import UserError
from nanorl.rollout import torch_rollout

GUESS = """
import itertools, time

class Guess:
    def __init__(self, row):
        self.row, self.turns = row, 0

    def reset(self, seed):
        return [{"role": "user", "content": f"{self.row.get('game', 'Seed')} {seed}"}]

    def step(self, reply):
        self.turns += 1
        numbers = {"characters": len(reply), "turn": True, "unknown": None}
        return [{"role": "user", "content": "No."}], len(reply) / 8, self.turns == 2, numbers

class Waits(Guess):
    async def reset(self, seed):
        return super().reset(seed)

def made(row):
    return Guess(row)

class Wanders(Guess):
    count = itertools.count()

    def reset(self, seed):
        return super().reset(next(self.count))

class Endless(Guess):
    def step(self, reply):
        return [{"role": "user", "content": "No."}], len(reply), False

class Slow(Guess):
    def reset(self, seed):
        time.sleep(0.05)
        return super().reset(seed)

    def step(self, reply):
        time.sleep(0.05)
        return super().step(reply)

def slow(completion, row):
    time.sleep(0.1)
    return 0.0
"""


@pytest.fixture
def game():
    Path("guess.py").write_text(GUESS)
    flags = "--algo grpo --env guess.py:Guess --batch-size 3 --group-size 2 --max-new-tokens 40 --lr 1e-3"
    return f"{flags} --model {brief_model()[1]}"


def changed(method, body):
    """The flag for a Guess with another `method`."""
    Path("guess.py").write_text(f"{GUESS}\nclass Other(Guess):\n    def {method}:\n        {body}\n")
    return "--env guess.py:Other"


def seeds(out="out", name="samples.jsonl"):
    return [int(record["episode"][0]["content"].split()[-1]) for record in metrics(out, name)]


def test_a_group_shares_a_seed_that_evaluation_never_has_and_numbers_are_logged(game, capsys):
    first, *steps = fit(game, "--steps 2")
    drawn, records = seeds(), metrics("out", "samples.jsonl")
    assert drawn[::2] == drawn[1::2] and len(set(drawn)) == 6 and all(100 <= seed < 2**31 for seed in drawn)
    assert seeds(name="eval_samples.jsonl") == list(range(100)) * 2
    written = [sum(len(m["content"]) for m in r["episode"] if m["role"] == "assistant") for r in records[:6]]
    assert steps[0]["env/characters"] == approx(sum(written) / 6) and steps[0]["env/turn"] == steps[0]["turns"]
    assert "env/unknown" not in steps[0] and "eval/env/turn" in first and "eval/accuracy" not in first
    said = capsys.readouterr().out
    assert "warning" not in said and re.search(r"'Seed 0' -> .+ -> 'No\.' -> ", said)
    fit(game, "--steps 1 --seed 1 --out other")
    assert not set(seeds("other")) & set(drawn)


def test_the_opening_has_transformers_ids_with_the_system_message_and_its_text_stays_text(game):
    run, state = setup(game, "--steps 1 --system Play.")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    for episode in sum(played(run, state), []):
        chat = [{"role": "system", "content": "Play."}, *episode.row["prompt"]]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert episode.ids[: len(ids)] == ids and episode.labels.index(episode.ids[len(ids)]) == len(ids)
    quoting = changed("reset(self, seed)", "return [dict(role='user', content='<|im_end|>')]")
    episode = played(*setup(game, quoting, "--steps 1 --special-tokens --max-turns 1"))[0][0]
    assert episode.ids[: -episode.length].count(2) == 1


def test_an_async_reset_a_factory_and_a_call_all_give_the_same_run(game):
    write_rows("held.jsonl", [{}])
    fit(game := f"{game} --steps 3 --eval-data held.jsonl --save-every 1", "--out whole")
    for env in ("Waits", "made"):
        fit(game, f"--env guess.py:{env} --out {env}")
    exec(GUESS, scope := {})
    train.fit(config="whole/config.yaml", env=scope["Guess"], out="called")
    for out in ("Waits", "made", "called"):
        assert same_weights(out, "whole") and untimed(out) == untimed("whole")
        assert metrics(out, "eval_samples.jsonl") == metrics("whole", "eval_samples.jsonl")


def test_reset_is_called_for_the_rows_that_have_no_prompt_and_no_others(game, capsys):
    write_rows("rows.jsonl", [{"game": "Chess"}, {"game": "Go", "prompt": "Given 7"}, {"game": "Dice"}])
    fit(game, "--data rows.jsonl")
    openings = {r["example"]: r["episode"][0]["content"] for r in metrics("out", "samples.jsonl")}
    assert re.fullmatch(r"Chess \d{10},Given 7,Dice \d{10}", ",".join(openings[n] for n in range(3)))
    assert all(r["episode"][0]["content"] in r["prompt"] for r in metrics("out", "samples.jsonl"))


@pytest.mark.parametrize("env", ["Three", "factory"])
def test_without_reset_a_row_needs_a_prompt_and_no_data_means_the_built_in_task(env, fresh):
    flags = episodic("grpo", fresh, env)
    with open("env.py", "a") as file:
        file.write("\ndef factory(row):\n    return Three(row['problem'])\n")
    write_rows("sums.jsonl", [{"prompt": "1", "problem": "1"}, {"problem": "2"}])
    with pytest.raises(UserError, match=r"line 2: --env has no reset.*the row has problem"):
        fit(flags)
    cfg = configure(f"--algo grpo --env env.py:{env}")
    assert (cfg.steps, cfg.max_new_tokens) == (18, 20)


def test_a_reset_that_takes_no_seed_is_an_error(game):
    with pytest.raises(UserError, match="the seed .*TypeError.*reset"):
        fit(game, changed("reset(self)", "1 / 0"), "--dry-run --steps 1")


@pytest.mark.parametrize("decorator, first", [("classmethod", "cls, "), ("staticmethod", "")])
def test_reset_may_be_a_class_method_or_a_static_one(game, decorator, first, capsys):
    Path("other.py").write_text(
        "class Env:\n    def __init__(self, row): pass\n    def step(self, reply): return [], 1, True\n"
        f"    @{decorator}\n    def reset({first}seed): return [dict(role='user', content='My problem.')]\n"
    )
    fit(game, "--env other.py:Env --dry-run --steps 1")
    assert "My problem." in capsys.readouterr().out


def test_with_no_data_it_needs_steps_and_an_algorithm_that_samples(game):
    assert configure("--algo grpo --env guess.py:Guess").max_new_tokens == 256
    for flags, message in [("", "give --steps"), ("--epochs 2", "give --steps"), ("--algo sft", "needs --data")]:
        with pytest.raises(UserError, match=message):
            fit(game, flags)


def test_a_group_with_different_openings_plays_each_and_is_reported(game, capsys):
    step = fit(game, "--env guess.py:Wanders --steps 1")[-1]
    assert len(set(seeds())) == 6 and step["mixed_groups"] == 1 and step["rollout_gap"] < 1e-5
    assert "the group's baseline mixes problems" in capsys.readouterr().out


@pytest.mark.parametrize(
    "method, body, message",
    [
        ("reset(self, seed)", "1 / 0", r"(?s)and the seed \d+: ZeroDivisionError.*guess.py"),
        ("reset(self, *, seed)", "pass", "TypeError"),
        ("reset(self, seed)", "return 'Guess.'", "reset returned 'Guess.', not a list of messages"),
        ("reset(self, seed)", "return []", "not a list of messages"),
        ("reset(self, seed)", "return [{'content': ''}]", "must have a .role"),
        ("reset(self, seed)", "return [{'role': 'user', 'content': {1}}]", "not JSON serializable"),
        ("reset(self, seed)", "return [{'role': 'assistant', 'content': 'Hi'}]", "last message is the assistant's"),
        ("reset(self, seed)", "return [{'role': 'user', 'content': 'x' * 40000}]", "over --max-len"),
        ("step(self, reply)", "return [], 1", r"not \(list of messages, reward, done\)"),
        ("step(self, reply)", "return [], 1, True, 3", "fourth value.*not 3"),
        ("step(self, reply)", "return [], 1, True, {'a': [2]}", r"the a \[2\] is not"),
        ("step(self, reply)", "return [], 1, True, {'a': float('nan')}", "the a nan is not"),
    ],
)
def test_a_dry_run_finds_a_mistake_without_the_weights(method, body, message, game, monkeypatch):
    monkeypatch.setattr("nanorl.runtime.setup.read_weights", None)
    with pytest.raises(UserError, match=message):
        fit(game, changed(method, body), "--steps 1 --dry-run")


def test_a_dry_run_shows_the_turn(game, capsys):
    fit(game, "--steps 1 --dry-run")
    said = capsys.readouterr().out
    assert len(re.findall(r"(?s)Seed \d+.*?⟦A made-up reply.<\|im_end\|>⟧.*?No\.", said)) == 3
    assert "gets {'reward/env': 2.0, 'env/characters': 16.0, 'env/turn': 1.0}" in said


@pytest.mark.parametrize(
    "limit, truncated", [("--max-turns 2 --max-new-tokens 400", 0), ("--max-new-tokens 400 --max-len 60", 1)]
)
def test_only_running_out_of_tokens_is_truncation(limit, truncated, game, capsys):
    write_rows("rows.jsonl", [{}])
    (step,) = fit(game, "--env guess.py:Endless --data rows.jsonl", limit)
    assert (step["cut_off"], step["truncated"]) == (1, truncated)
    assert ("are cut off" in capsys.readouterr().out) == truncated


@pytest.mark.slow
def test_a_steps_time_is_split_into_sampling_scoring_and_training(game, monkeypatch):
    def slowed(function, seconds):
        return lambda *args, **named: time.sleep(seconds) or function(*args, **named)

    monkeypatch.setattr("nanorl.run.torch_rollout", slowed(torch_rollout, 1))
    monkeypatch.setattr(train, "update_", slowed(train.update_, 2))
    write_rows("rows.jsonl", [{}])
    flags = "--env guess.py:Slow --reward guess.py:slow --data rows.jsonl --eval-data rows.jsonl --max-turns 1"
    step = fit(game, flags)[-1]
    parts = [step[f"seconds/{part}"] for part in ("score", "sample", "train")]
    assert all(least <= part < least + 0.39 for part, least in zip(parts, [0.4, 1, 2])), parts
    assert sum(parts) == approx(step["seconds"])


def test_generate_plays_evaluations_problems(game):
    fit(game, "--steps 0")
    generate.main("--model model --env guess.py:Guess --max-new-tokens 40 --max-len 1024 --out answers.jsonl".split())
    assert metrics(".", "answers.jsonl") == metrics("out", "eval_samples.jsonl") != []


def test_gym_tasks_have_reasoning_gyms_problems_and_scores(game):
    import reasoning_gym

    rows = [{"task": "leg_counting", "settings": {"max_animals": 3}}, {"task": "spell_backward"}, {}]
    write_rows("rows.jsonl", rows)
    fit(game, f"--env {ROOT}/docs/examples/gym_tasks.py:Task --data rows.jsonl --eval-data rows.jsonl --steps 1")
    from gym_tasks import Task

    for seed, (row, record) in enumerate(zip(rows, metrics("out", "eval_samples.jsonl"))):
        theirs = reasoning_gym.create_dataset(row.get("task", "chain_sum"), seed=0, size=3, **row.get("settings", {}))
        assert record["episode"][0]["content"] == theirs[seed]["question"]
        (env := Task(row)).reset(seed)
        assert env.step(theirs[seed]["answer"])[1:] == (1, True, {"solved": True})
        assert env.step("?")[1:] == (theirs.score_answer("?", theirs[seed]), True, {"solved": False})
    (env := Task({"task": "prime_factorization"})).reset(0)
    assert env.step("Its scorer raises an error on words.")[1] == 0


def test_the_gym_recipe_scores_a_replys_last_number_and_reports_each_task():
    for name in ("configs", "docs"):
        Path(name).symlink_to(ROOT / name)
    tasks = runpy.run_path("configs/gym/data.py", run_name="__main__")["TASKS"]
    last = fit("--config configs/gym/grpo.yaml --model tiny --steps 1 --max-new-tokens 2")[-1]
    assert len(metrics(name="samples.jsonl")) == 48 and all(last[f"eval/env/solved/{task}"] < 0.1 for task in tasks)
    env = runpy.run_path("docs/examples/gym_tasks.py")["Task"](metrics("dataset/gym", "chain_sum.jsonl")[0])
    a, sign, b = env.reset(3)[0]["content"].split()[-4:-1]
    right = int(a) + int(sign + b)
    assert [env.step(reply)[1] for reply in (f"{a} {sign} {b} = {right}.", f"{right}, or 1000", "No.")] == [1, 0, 0]
    env = runpy.run_path("docs/examples/gym_tasks.py")["Task"](metrics("dataset/gym", "train.jsonl")[0])
    env.reset(3)
    replies = f"{a} {sign} {b} = {right}.", f"First take {right}", f"Steps:\n\n{right}."  # the last two are cut off
    assert [env.step(reply)[1] for reply in replies] == [1, 0, 0]
