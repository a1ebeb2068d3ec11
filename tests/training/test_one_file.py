"""docs/examples/one_file.py against train.py, and the tour's numbers against the formulas."""

import re
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, code_lines, example, gradient, launch, nudge_
from pytest import approx
from torch.testing import assert_close

from nanorl import gae, grpo_advantages, train
from nanorl.config import Config
from nanorl.model import EMBEDDING, Arch, Model
from nanorl.optim import new_state
from nanorl.packing import as_sample
from nanorl.rollout import Sampler, trim
from nanorl.run import Example, Run

FILE = ROOT / "docs/examples/one_file.py"


def names_of(model, head):
    """nanorl's name for each of the example's tensors."""
    names = {"embedding": EMBEDDING, "head": head}
    for layer, name in (name.split(".") for name in model if "." in name):
        names[f"{layer}.{name}"] = f"model.layers.{layer}.{'self_attn' if name in 'qkvo' else 'mlp'}.{name}_proj.weight"
    return names


def converted(one, params):
    """In nanorl's names, with norms whose weights are 1."""
    result, norms = {}, [f"layers.{i}.{n}_layernorm" for i in range(one.LAYERS) for n in ("input", "post_attention")]
    for model, tensors in params.items():
        prefix, head = ("critic.", "score.weight") if model == "critic" else ("", "lm_head.weight")
        result |= {prefix + ours: tensors[name].clone() for name, ours in names_of(tensors, head).items()}
        result |= {f"{prefix}model.{name}.weight": torch.ones(one.WIDTH) for name in [*norms, "norm"]}
    return result


@pytest.mark.parametrize("algo, loss", [("grpo", "policy_loss"), ("ppo", "ppo_loss")])
def test_its_loss_and_gradient_are_train_pys_on_the_same_replies(algo, loss):
    one = example("one_file")
    torch.manual_seed(0)
    params = {"policy": one.new_model(one.VOCAB)} | ({"critic": one.new_model(1)} if algo == "ppo" else {})
    reference, digits = one.new_model(one.VOCAB), torch.arange(10)
    ids, mask = one.sample(params["policy"], digits.repeat_interleave(one.GROUP)[:, None])
    batch = one.experience(getattr(one, f"prepare_{algo}"), params, reference, ids, mask)
    assert set(mask.sum(1).tolist()) == {1, 2, 3}

    replies = [trim(row[1:].tolist(), logp.tolist(), (one.END,)) for row, logp in zip(ids, batch["old"])]
    groups = [replies[i : i + one.GROUP] for i in range(0, len(replies), one.GROUP)]
    cfg = Config(group_size=one.GROUP, max_new_tokens=one.REPLY, beta=one.BETA, passes=2, grad_clip=float("inf"))
    arch = Arch(tuple(1e4 ** (-i / one.HEAD) for i in range(0, one.HEAD, 2)))
    run = Run(cfg=cfg, algo=train.ALGORITHMS[algo], arch=arch, sampler=Sampler(one.VOCAB, (one.END,), 1.0), steps=1)
    run = replace(run, reference=Model(arch, converted(one, {"policy": reference})))
    run = replace(run, load_engine=lambda *_: lambda *_: groups, score=lambda *_: (batch["rewards"].view(10, -1), {}))
    examples = [Example([as_sample([digit], [])], {}, digit) for digit in range(10)]
    with torch.no_grad():
        updates, _ = run.algo.prepare(run, converted(one, params), examples, 0)

    for tensors in params.values():  # as after a first update, so that the clips act
        nudge_(tensors, 0.05)
    means, theirs = gradient(run, new_state(converted(one, params)), updates[0])
    grads, value = torch.func.grad_and_value(getattr(one, loss))(params, batch)
    assert 0.1 < means["clip_fraction"] < 0.9 and value.item() == approx(means["loss"], abs=1e-5)
    ours = {name: grad for name, grad in converted(one, grads).items() if "norm" not in name}
    assert_close(ours, {name: theirs[name] for name in ours}, atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_both_rewards_rise():
    for part in launch(script=FILE).split("PPO"):
        first, *_, last = map(float, re.findall(r"reward (\S+)", part))
        assert first < 0.2 and last > 0.85


def test_it_is_short_and_takes_only_the_formulas_from_nanorl():
    imports = re.findall(r"(?m)^(?:from|import) ([\w.]+)", FILE.read_text())
    assert set(imports) == {"torch", "torch.nn.functional", "einops", "nanorl", "nanorl.losses"}
    assert code_lines(FILE) <= 150


def row_of(title):
    """The numbers in the tour's first table row with this title."""
    cells = re.search(rf"(?m)^\| {re.escape(title)}[^|]*\|(.*)", (ROOT / "docs/tour.md").read_text())[1]
    return torch.tensor([[float(cell.replace("−", "-")) for cell in cells.split("|") if cell.strip()]])


def test_the_tours_numbers_follow_from_each_other():
    assert_close(grpo_advantages(row_of("Reward of the reply")), row_of("Advantage of the reply"), atol=0.01, rtol=0)
    advantages, returns = gae(row_of("Reward R"), row_of("Value V"), torch.ones(1, 3))
    assert_close((advantages, returns), (row_of("Advantage A"), row_of("Return")), atol=0.002, rtol=0)
