import math

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import tensor

from nanorl import cosine_lr, dpo_loss, gae, grpo_advantages, kd_loss, sample_logits, shifted_ce
from nanorl.config import Config
from nanorl.losses import cispo_loss, clipped_loss, entropy, kl_estimate, value_loss
from nanorl.optim import ADAMW, new_state, update_
from nanorl.sampling import apply_temperature, filter_top_k, filter_top_p

INF = math.inf


def test_shifted_ce_predicts_the_next_label():
    logits, labels = torch.randn(2, 4, 7).bfloat16(), tensor([[1, -100, 3, 4], [-100, 6, -100, 0]])
    expected = [
        [0 if (y := labels[b, t + 1]) < 0 else -math.log(logits[b, t].double().softmax(-1)[y]) for t in range(3)]
        for b in range(2)
    ]
    torch.testing.assert_close(shifted_ce(logits, labels), tensor(expected))


def test_dpo_loss():
    losses = dpo_loss(tensor([0.0, 3.0, -4000.0]), tensor([0.0, 1.0, 0.0]))
    assert losses.tolist() == approx([math.log(2), math.log(1 + math.exp(-0.3)), 600])


def test_cosine_lr():
    assert [cosine_lr(step, 2.0, 10) for step in (0, 5, 10)] == approx([2.0, 1.1, 0.2])
    assert cosine_lr(0, 2.0, 10, warmup=4) == approx(0.5)
    assert cosine_lr(3, 2.0, 10, warmup=4) == cosine_lr(3, 2.0, 10)


def test_grpo_advantages():
    assert grpo_advantages(torch.full((1, 7), 0.7)).tolist() == [[0.0] * 7]
    rewards = tensor([[-3, -1, math.nan], [math.nan] * 3, [math.nan, 5, math.nan]])
    assert grpo_advantages(rewards).flatten().tolist() == approx([-1, 1] + [0] * 7, abs=2e-4)
    rewards = torch.randn(5, 6)
    expected = (rewards - rewards.mean(1, True)) / (rewards.std(1, correction=0, keepdim=True) + 1e-4)
    torch.testing.assert_close(grpo_advantages(rewards), expected)


@pytest.mark.parametrize("padding", [99, math.nan])
def test_gae_ignores_padding(padding):
    rewards, values = tensor([[0, 0, 1.0, padding]]), tensor([[0.1, 0.5, 0.3, padding]])
    advantages, returns = gae(rewards, values, tensor([[1, 1, 1, 0]]), lam=0.5)
    assert advantages[0].tolist() == approx([0.475, 0.15, 0.7, 0])
    assert returns[0].tolist() == approx([0.575, 0.65, 1.0, 0])


def test_gae_is_the_discounted_sum_of_td_errors():
    rewards, values, lengths = torch.randn(3, 6), torch.randn(3, 6), [6, 1, 4]
    advantages, _ = gae(rewards, values, torch.arange(6) < tensor(lengths)[:, None], 0.9, 0.8)
    for b, n in enumerate(lengths):
        errors = [rewards[b, t] + 0.9 * (values[b, t + 1] if t + 1 < n else 0) - values[b, t] for t in range(n)]
        expected = [float(sum(0.72 ** (u - t) * errors[u] for u in range(t, n))) for t in range(6)]
        assert advantages[b].tolist() == approx(expected, abs=1e-5)


def test_kd_loss():
    teacher, student = (torch.randn(1, 9, requires_grad=True) for _ in range(2))
    expected = F.kl_div((student / 1.5).log_softmax(-1), (teacher / 1.5).softmax(-1), reduction="sum").item() * 2.25
    loss = kd_loss(teacher.expand(340, 9), student.expand(340, 9)).mean()
    assert [loss.item(), kd_loss(teacher, student).item()] == approx([expected] * 2, abs=1e-5)
    loss.backward()
    assert teacher.grad is None and student.grad.any()
    assert kd_loss(tensor([0, -INF]), tensor([0.0, 0]), 1).item() == approx(math.log(2))


def test_a_far_reference_leaves_loss_and_gradient_finite():
    logp = tensor([-101.0, -101.0], requires_grad=True)
    loss = (kl_estimate(logp, tensor([-1.0, -1.0])) * tensor([1.0, 0.0])).sum()
    assert loss.isfinite() and torch.autograd.grad(loss, logp)[0].isfinite().all()


def test_the_kl_estimate_has_the_right_direction():
    p, q = tensor([0.9, 0.1]), tensor([0.5, 0.5])
    assert (p @ kl_estimate(p.log(), q.log())).item() == approx((p @ (p / q).log()).item())
    assert entropy(p.log()).item() == approx(-0.9 * math.log(0.9) - 0.1 * math.log(0.1))


def test_cispo_keeps_the_gradient_that_clipping_loses():
    logp, old, one = tensor(math.log(0.6), requires_grad=True), tensor(math.log(0.2)), tensor(1.0)
    assert torch.autograd.grad(cispo_loss(logp, old, one, cap=2), logp)[0] == -2
    assert torch.autograd.grad(clipped_loss(logp, old, one), logp)[0] == 0


def test_value_loss_takes_the_worse_of_clipped_and_not():
    assert value_loss(tensor([1.0, -1.0]), torch.zeros(2), torch.ones(2)).tolist() == approx([0.32, 2.0])


def test_filters():
    assert apply_temperature(tensor([[4.0, 3.1]]), 0.5).diff().item() == approx(-1.8)
    assert filter_top_k(tensor([[4.0, 1, 3, 2]]), 2).tolist() == [[4, -INF, 3, -INF]]
    assert filter_top_k(tensor([[4.0, 3, 3, 2]]), 2).tolist() == [[4, 3, 3, -INF]]
    assert all(filter_top_k(tensor([[4.0, 1]]), k).tolist() == [[4, 1]] for k in (-1, 0, 2, 9))
    kept = filter_top_p(tensor([[0.08, 0.54, 0.06, 0.10, 0.22]]).log(), 0.8).isfinite()
    assert kept.tolist() == [[False, True, False, True, True]]


def test_sampling_follows_the_distribution_to_its_edges():
    uniform = (torch.arange(1000)[:, None] + 0.5) / 1000
    assert (sample_logits(tensor([[math.log(3), 0]]).expand(1000, 2), uniform, 0.5) == 0).sum() == 900
    edges = tensor([[0.0], [1 - 2**-24]])
    assert sample_logits(tensor([[1.0, 4, 2]] * 2), edges, temperature=0).tolist() == [[1], [1]]
    assert sample_logits(tensor([[0.0, 4, 3, 1]] * 2), edges, top_k=2).tolist() == [[1], [2]]


def test_adamw_equals_torchs_and_gives_the_critic_its_rate():
    state = new_state({"w": torch.randn(5, 2), "critic.w": torch.randn(3, 2)})
    twins = [t.clone().requires_grad_() for t in state.params.values()]
    optimiser = torch.optim.AdamW([dict(params=twins[:1], lr=0.1), dict(params=twins[1:], lr=0.5)], weight_decay=0.1)
    for _ in range(4):
        for twin in twins:
            twin.grad = torch.randn_like(twin)
        grads = {name: twin.grad for name, twin in zip(state.params, twins)}
        update_(ADAMW, state, grads, 0.1, 0.5, Config(weight_decay=0.1))
        optimiser.step()
    torch.testing.assert_close(list(state.params.values()), twins)
