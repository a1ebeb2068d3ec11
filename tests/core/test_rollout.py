"""Decoding with the KV cache, against transformers' forward pass."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import hf_model, nudge_
from torch.testing import assert_close

from nanorl import rollout
from nanorl.compute import Compute
from nanorl.config import Config
from nanorl.experience import sample_episodes
from nanorl.kv_cache import Session
from nanorl.losses import IGNORE
from nanorl.model import Model
from nanorl.packing import Layout, as_sample
from nanorl.rollout import Reply, Sampler, torch_rollout, trim
from nanorl.run import Example, Run
from nanorl.weights.hf import fresh_model, open_model, read_weights

COMPUTE = Compute(Layout(tokens=12))
SAMPLER = Sampler(261, tuple(range(20)), 0.7)  # replies end at very different times


@pytest.fixture(params=["plain", "graphs"])
def graphs(request, monkeypatch):
    """With graphs, the sampler pads its shapes and looks at its tokens less often. Here a graph is the step itself."""
    monkeypatch.setattr(rollout, "_can_capture", lambda *_: request.param == "graphs")
    monkeypatch.setattr(rollout, "capture_graph", lambda step_, cache: step_)
    return request.param == "graphs"


@pytest.fixture
def embedded(monkeypatch):
    """How many tokens enter the model in each of its passes."""
    counts, real = [], F.embedding
    monkeypatch.setattr(F, "embedding", lambda ids, table: counts.append(len(ids)) or real(ids, table))
    return counts


def assert_sampled_by(model, prompts, groups, uniform):
    for prompt, group, draws in zip(prompts, groups, uniform, strict=True):
        for reply, u in zip(group, draws, strict=True):
            with torch.no_grad():
                logits = model(torch.tensor([[*prompt, *reply.ids]])).logits[0, len(prompt) - 1 : -1, :261]
            logp, at = (logits / 0.7).log_softmax(-1), (range(len(reply.ids)), reply.ids)
            assert_close(torch.tensor(reply.logprobs), logp[at], atol=1e-4, rtol=0)
            into = logp.exp().cumsum(-1)[at] - u[: len(reply.ids)]
            assert (into > -1e-4).all() and (into < logp[at].exp() + 1e-4).all()
            assert reply.finished == (reply.ids[-1] < 20) and (reply.finished or len(reply.ids) == len(u))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "smollm3"])
def test_cached_decoding_equals_the_full_forward_pass(family):
    model, folder = hf_model("model", family, vocab_size=400)
    source, prompts = open_model(str(folder)), [np.arange(5, 14), np.array([7]), np.arange(40, 45)]
    compute, uniform = replace(COMPUTE, decode_rows=10), torch.rand(3, 5, 30)
    groups = torch_rollout(Model(source.arch, read_weights(source)), compute, SAMPLER, Session(), prompts, uniform)
    assert len({len(reply.ids) for group in groups for reply in group}) > 4
    assert_sampled_by(model, prompts, groups, uniform)


@pytest.mark.parametrize("slots", [1, 3, 40])
def test_any_prompts_may_follow_those_in_the_cache(slots, graphs):
    """Each call's prompts repeat, extend, cut or change earlier sequences, and come in any order and number."""
    model, folder = hf_model("model", "llama")
    source, random, session = open_model(str(folder)), np.random.RandomState(slots), Session({})
    weights, compute, earlier = read_weights(source), replace(COMPUTE, decode_rows=slots), [np.arange(30, 50)]
    for _ in range(6):
        prompts = [earlier[-random.randint(min(len(earlier), 9)) - 1] for _ in range(random.randint(1, 6))]
        prompts = [ids[: random.choice([1, 9, 999, 999])] for ids in prompts]
        prompts = [np.append(ids, random.randint(20, 261, random.choice([0, 1, 20]))) for ids in prompts]
        uniform = torch.rand(len(prompts), random.randint(1, 4), random.choice([1, 7, 20]))
        groups = torch_rollout(Model(source.arch, weights), compute, SAMPLER, session, prompts, uniform)
        assert_sampled_by(model, prompts, groups, uniform)
        earlier += [np.append(ids, reply.ids) for ids, group in zip(prompts, groups) for reply in group]


@pytest.mark.parametrize("before", [0.1, float("nan")])
def test_keys_and_values_of_other_weights_are_never_used(before, graphs):
    source, prompts, uniform, kept = fresh_model({}), [np.arange(30, 50), np.arange(30, 33)], torch.rand(2, 3, 9), {}
    weights, other = read_weights(source), read_weights(source)
    expected = torch_rollout(Model(source.arch, weights), COMPUTE, SAMPLER, Session(), prompts, uniform)
    for first, second in [(Session(kept), Session(kept)) for _ in range(2)]:
        nudge_(other, before)
        torch_rollout(Model(source.arch, other), COMPUTE, SAMPLER, first, prompts[::-1], uniform)
        for name, tensor in other.items():  # in place, as an update is
            tensor.copy_(weights[name])
        assert torch_rollout(Model(source.arch, other), COMPUTE, SAMPLER, second, prompts, uniform) == expected
        assert len(kept) == graphs


def test_a_call_that_fails_leaves_no_half_read_prompt(monkeypatch, graphs):
    source, session = fresh_model({}), Session({})
    call = partial(torch_rollout, Model(source.arch, read_weights(source)), COMPUTE, SAMPLER)
    asked = [np.arange(30, 50)], torch.rand(1, 2, 9)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("nanorl.kv_cache.blocks", None)
        call(session, *asked)
    assert call(session, *asked) == call(Session(), *asked)


@pytest.mark.parametrize("slots", [256, 8])
def test_six_turns_read_no_token_twice_however_few_the_slots(slots, embedded):
    def respond(turns):
        def observe(i, episode):
            seen = [30 + (i + episode.turns) % 50] * (5 + i % 7) * (episode.turns < 6 - i % 2)
            return replace(episode, ids=episode.ids + seen, labels=episode.labels + [IGNORE] * len(seen))

        return {i: observe(i, episode) for i, episode in turns.items()}

    def play(slots):
        cfg, compute = Config(group_size=4, max_new_tokens=20, env="own"), Compute(decode_rows=slots)
        run = Run(cfg=cfg, algo=None, arch=source.arch, sampler=SAMPLER, steps=1, compute=compute)
        run = replace(run, environment=lambda *_: nullcontext(({}, respond)))
        return [e for group in sample_episodes(run, read_weights(source), examples, 0) for e in group]

    source = fresh_model({})
    examples = [Example([as_sample([100 + i] * (10 + i), [])], {}, i) for i in range(5)]
    episodes = play(slots)
    # An episode's last token is never read, and all but the last of a prompt's are read once for its group.
    assert sum(embedded) <= sum(len(e.ids) - 1 for e in episodes) - 3 * sum(9 + i for i in range(5))
    assert {e.turns for e in episodes} == {5, 6} and [e.ids for e in episodes] == [e.ids for e in play(20)]


def test_slots_are_refilled_so_that_most_of_those_computed_are_live(graphs, embedded):
    source, lengths = fresh_model({}), np.random.RandomState(0).permutation(np.linspace(4, 256, 128).astype(int))
    uniform = torch.full((32, 4, 256), 0.5)
    uniform.view(128, 256)[range(128), lengths - 1] = 0  # which picks id 0, the only stop
    prompts, compute = [np.array([9 + i]) for i in range(32)], Compute(decode_rows=32)
    groups = torch_rollout(
        Model(source.arch, read_weights(source)), compute, Sampler(261, (0,), 1.0), Session(), prompts, uniform
    )
    assert [len(reply.ids) for group in groups for reply in group] == lengths.tolist()
    assert max(embedded) == 32 and lengths.sum() / sum(embedded) >= (0.8 if graphs else 1)
    assert len(embedded) < 0.75 * lengths.reshape(4, 32).max(1).sum()  # the passes that fixed batches would take


def test_no_prompts_give_no_replies():
    source = fresh_model({})
    assert (
        torch_rollout(Model(source.arch, read_weights(source)), COMPUTE, SAMPLER, Session(), [], torch.rand(0, 4, 9))
        == []
    )


def test_a_reply_ends_at_its_first_stop():
    assert trim([9, 5, 0, 0], [-1.0] * 4, (2, 5)) == Reply([9, 5], [-1.0] * 2, True)
    assert not trim([9, 0], [-1.0] * 2, (2, 5)).finished
