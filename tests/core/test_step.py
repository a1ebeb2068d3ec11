"""The order of the examples, and what a step refuses."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, fit, job, reward_that, setup, step_

from nanorl import kd_loss, train
from nanorl.errors import UserError
from nanorl.experience import as_groups, minibatches, sample_episodes
from nanorl.packing import Layout, as_sample, pack
from nanorl.step import assign_ranks, batch_numbers, draw, steps_per_epoch


def test_an_epochs_last_batch_is_short():
    assert [len(batch_numbers(11, 4, 0, step)) for step in range(6)] == [4, 4, 3, 4, 4, 3]


@pytest.mark.parametrize("seed", range(20))
def test_each_row_comes_once_an_epoch_and_ranks_get_equal_work(seed):
    rng = np.random.RandomState(seed)
    count, size, ranks = rng.randint(20, 60), rng.randint(1, 25), rng.randint(1, 6)
    lengths, steps, epochs = rng.randint(1, 100, count), steps_per_epoch(count, size), [[], []]
    for step in range(2 * steps):
        numbers = batch_numbers(count, size, seed, step)
        shares = [numbers[assign_ranks(lengths[numbers], ranks) == rank] for rank in range(ranks)]
        assert np.ptp([lengths[share].sum() for share in shares]) <= lengths[numbers].max()
        epochs[step // steps] += np.concatenate(shares).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(count)) and epochs[0] != epochs[1]


@pytest.fixture
def sampled(fresh):
    """A run, one example, and its two episodes."""
    run, state = setup(job("grpo", fresh), "--group-size 2")
    examples = draw(run, 0)[:1]
    return run, examples, sample_episodes(run, state.params, examples, 0)


@pytest.mark.parametrize("shape", [(3, 4), (1, 3), (2, 2), (2,), ()])
def test_advantages_of_another_shape_than_the_episodes_are_refused(sampled, shape):
    with pytest.raises(UserError, match=r"advantage has the shape .*, but \[P,G] is \[1, 2]"):
        as_groups(*sampled[1:], advantage=torch.ones(shape))


def test_groups_and_examples_that_differ_in_number_are_refused(sampled):
    run, examples, episodes = sampled
    groups = as_groups(examples, episodes)
    for call in [
        lambda: minibatches(run, examples, groups * 2),
        lambda: minibatches(run, examples * 2, groups),
        lambda: as_groups(examples * 2, episodes),
    ]:
        with pytest.raises(UserError, match="groups need as many examples"):
            call()


def test_numbers_for_other_tokens_than_a_samples_own_are_refused():
    """Their total is right, so they would move on to the next sample."""
    with pytest.raises(UserError, match="one for each trained token"):
        pack([[as_sample([1], [2, 3], a=[0.0]), as_sample([1], [2], a=[0.0, 1.0])]], Layout())


def test_a_term_that_would_broadcast_against_the_weights_is_refused(fresh, algorithms):
    algorithms["sft"] = replace(
        algorithms["sft"], loss=lambda *args: {"loss": train.next_token_loss(*args)["loss"][:, None]}
    )
    with pytest.raises(UserError, match="shape of the algorithm's `weight`"):
        fit(job("sft", fresh))


def test_a_loss_with_no_gradient_is_named_at_once_and_the_run_fails(fresh, algorithms, monkeypatch, capsys):
    monkeypatch.setattr(train, "kd_loss", lambda teacher, student, *rest: kd_loss(student, teacher, *rest))
    with pytest.raises(UserError, match="at every step, the loss had no gradient"):
        fit(job("distill", fresh), "--alpha 0")
    assert "at step 1, the loss had no gradient" in capsys.readouterr().out and not Path("out/model").exists()


def test_flat_groups_are_not_taken_for_a_loss_with_no_gradient(fresh, capsys):
    flags = job("grpo", fresh)
    reward_that("return 1")
    assert {line["grad_norm"] for line in fit(flags)} == {0} and "no gradient" not in capsys.readouterr().out


def test_the_samplers_temperature_is_also_the_trainers(fresh):
    run, state = setup(job("grpo", fresh))
    assert step_(replace(run, sampler=replace(run.sampler, temperature=0.3)), state)["rollout_gap"] < 1e-5


def test_a_step_calls_nothing_but_the_core_and_the_algorithm(fresh):
    """Its data is a list here, and it has neither rewards nor an environment."""
    (run, state), files = setup(job("dpo", fresh), "--dtype bf16"), set()
    run = replace(run, data=list(run.data))
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename).parent))
    try:
        step_(run, state)
    finally:
        sys.setprofile(None)
    assert {folder for folder in files if folder.is_relative_to(ROOT / "nanorl")} == {ROOT / "nanorl"}
