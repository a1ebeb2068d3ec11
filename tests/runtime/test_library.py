"""`fit`, as a notebook or a script calls it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import transformers
from helpers import ROOT, job, launch, metrics, same_weights, sums, untimed
from helpers import fit as command

from nanorl.errors import UserError
from nanorl.train import fit

SMALL = dict(algo="grpo", batch_size=4, lr=1e-3, max_new_tokens=6, group_size=4)


def vowels(completion, row):
    return sum(map(completion.count, "aeiouAEIOU")) / 4


def test_rows_and_a_function_train_as_the_command_does_and_twice(fresh):
    command(job("grpo", fresh), "--out command")
    handler = signal.getsignal(signal.SIGINT)
    results = [fit(model=fresh, data=rows, reward=vowels, **SMALL) for rows in (sums(), iter(sums()))]
    for lines, model in results:
        assert lines == metrics(model.parent) and untimed(model.parent) == untimed("command")
        assert same_weights(model.parent, "command")
    assert results[0].model != results[1].model and signal.getsignal(signal.SIGINT) is handler
    assert transformers.AutoModelForCausalLM.from_pretrained(results[0].model).config.num_hidden_layers


def test_the_manuals_script(capsys):
    section = (ROOT / "docs/forking.md").read_text().split("## From Python")[1]
    exec(section.split("```python")[1].split("```")[0], names := {})
    assert f"{names['metrics'][-1]['reward']} runs/grpo-" in capsys.readouterr().out and names["model"].is_dir()


def test_flags_are_python_values_and_any_thread_may_call():
    def number(completion, row):  # the name of a built-in reward
        return 2

    flags = dict(shape={"hidden_size": 32, "rms_norm_eps": 1e-6}, recompute=True, steps=np.int64(1), critic_lr=None)
    flags |= dict(data=sums(), eval_data=sums(2), reward=[lambda *_: 1, lambda *_: 3, number, "style"], out=Path("out"))
    with ThreadPoolExecutor() as pool:
        (_, line), model = pool.submit(fit, **SMALL, **flags).result()
    assert model == Path("out/model") and line["reward"] == pytest.approx(6 + line["reward/style"])
    assert "eval/reward" in line and "eval/accuracy" not in line
    assert fit(**SMALL, **flags).metrics[-1] == line  # a finished run gives its result again


@pytest.mark.parametrize(
    "flags, message",
    [
        (dict(lrr=1), "--lrr"),
        (dict(lr="fast"), "--lr"),
        (dict(data=[]), "data has no rows"),
        (dict(data=[{"prompt": "a"}, {"prompt": {1, 2}}]), r"data\[1\].*set"),
        (dict(data=[{"prompt": "a"}, {"promt": "b"}]), "line 2.*promt"),
        (dict(reward=lambda completion, row: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_an_error_is_an_exception_and_the_next_call_works(fresh, flags, message):
    good = SMALL | dict(model=fresh, data=sums(), reward=vowels, steps=1, out="out")
    with pytest.raises(UserError, match=message):
        fit(**good | flags)
    assert len(fit(**good).metrics) == 1


def test_an_interrupted_call_saves_raises_and_resumes(fresh, capsys):
    calls = []

    def reward(completion, row):
        if calls.append(None) or len(calls) == 20:
            os.kill(os.getpid(), signal.SIGINT)
        return vowels(completion, row)

    flags = SMALL | dict(model=fresh, data=sums(), reward=reward)
    with pytest.raises(KeyboardInterrupt):
        fit(**flags, out="out")
    assert "Saved step 2. To resume, make the same call with out='out'." in capsys.readouterr().out
    assert same_weights(fit(**flags, out="out").model.parent, fit(**flags).model.parent)


@pytest.mark.slow
def test_under_torchrun_every_rank_gets_each_result_and_each_error(fresh):
    Path("script.py").write_text(
        "import os, pytest\nfrom nanorl.train import fit\n"
        f"flags = dict(model={str(fresh)!r}, data={sums()}, **{SMALL})\n"
        "with pytest.raises(Exception, match='ZeroDivision'):\n    fit(**flags, reward=lambda *_: 1 / 0)\n"
        "for _ in range(2):\n    lines, model = fit(**flags, reward=lambda text, row: len(text))\n"
        "    os.write(1, f'got {len(lines)} {model.is_dir()}'.encode())\n"  # in one piece, or the ranks' words mix
        "assert not any('gloo' in open(f'/proc/self/task/{t}/comm').read() for t in os.listdir('/proc/self/task'))\n"
    )
    assert launch(ranks=2, launcher="--standalone", script=Path("script.py")).count("got 3 True") == 4


def test_a_call_that_finds_an_earlier_run_says_that_it_cannot_compare_the_functions(fresh, capsys):
    for factor in (1, 2):
        fit(**SMALL, model=fresh, data=sums(4), reward=partial(lambda k, text, row: k * len(text), factor), out="out")
        assert ("cannot compare the functions" in capsys.readouterr().out) == (factor == 2)
