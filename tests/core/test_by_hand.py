"""A Run that is built by hand, with token ids alone."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import step_
from torch.testing import assert_close

from nanorl import train
from nanorl.config import Config
from nanorl.experience import as_groups, minibatches, sample_episodes
from nanorl.losses import IGNORE
from nanorl.optim import new_state
from nanorl.packing import as_sample
from nanorl.rollout import Sampler
from nanorl.run import Example, Run, infer, policy, policy_logprobs
from nanorl.weights.hf import fresh_model, read_weights

END = 2


def by_hand(algo, data, **more):
    source, cfg = fresh_model({}), Config(batch_size=4, group_size=4, max_new_tokens=3, temperature=1.0, lr=3e-3)
    sampler = Sampler(8, (END,), cfg.temperature)
    run = Run(cfg=cfg, algo=train.ALGORITHMS[algo], arch=source.arch, sampler=sampler, steps=30, data=data, **more)
    return run, new_state(read_weights(source))


def all_steps(run, state):
    return [step_(run, state) for _ in range(run.steps)]


def test_train_pys_step_fine_tunes_it():
    lines = all_steps(*by_hand("sft", [([as_sample([n], [n + 1, END])], {}) for n in range(3, 7)]))
    assert lines[0]["loss"] == pytest.approx(np.log(261), abs=0.3) and lines[-1]["loss"] < 0.6 * lines[0]["loss"]


def test_train_pys_step_raises_its_reward():
    def score(run, examples, episodes):
        rewards = torch.tensor([[episode.ids[1:].count(7) / 3 for episode in group] for group in episodes])
        return rewards, {"reward": rewards.mean().item()}

    lines = all_steps(*by_hand("grpo", [([as_sample([n], [])], {}) for n in range(3, 7)], score=score))
    assert lines[0]["reward"] < 0.3 and lines[-1]["reward"] > 0.7 and lines[-1]["rollout_gap"] < 1e-5


def test_an_episode_goes_on_while_the_environment_adds_to_it():
    def respond(turns):
        """Episode i gets i % 3 observations."""
        again = {i: episode for i, episode in turns.items() if episode.turns <= i % 3}
        return turns | {i: replace(e, ids=[*e.ids, 99], labels=[*e.labels, IGNORE]) for i, e in again.items()}

    run, state = by_hand("grpo", [], environment=lambda run, examples, step: nullcontext(({}, respond)))
    examples = [Example([as_sample([n, n], [])], {}, n) for n in (3, 4)]
    groups = sample_episodes(run, state.params, examples, step=0)
    episodes = sum(groups, [])
    assert [episode.turns for episode in episodes] == [1, 2, 3, 1, 2, 3, 1, 2]
    assert [episode.ids.count(99) + 1 for episode in episodes] == [episode.turns for episode in episodes]
    for batch in minibatches(run, examples, as_groups(examples, groups))[0]:
        assert 99 not in batch.targets
        assert_close(infer(run, policy_logprobs, policy(run, state.params), batch)[0], batch.extra["sampled"])


def test_a_prompts_replies_depend_on_its_place_and_the_step_and_not_on_its_neighbours():
    run, state = by_hand("grpo", [])
    examples = [Example([as_sample([5], [])], {}, index) for index in range(3)]

    def ids(examples, step):
        return [[episode.ids for episode in group] for group in sample_episodes(run, state.params, examples, step)]

    assert ids(examples, 0)[2:] == ids(examples[2:], 0) and ids([], 0) == []
    assert ids(examples, 0)[0] not in (ids(examples, 0)[1], ids(examples, 1)[0])
