"""The files of docs/examples, against TRL, torch and the papers' formulas."""

import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl
from datasets import Dataset
from helpers import (
    ROOT,
    code_lines,
    example,
    fit,
    gradient,
    hf_model,
    job,
    launch,
    metrics,
    nudge_,
    setup,
    step_,
    write_rows,
)
from peers import PAIRS, PLAIN, WHOLE, assert_same_gradient, encoded, padded, rl_peer, rollout_for_both, whole_rows
from pytest import approx
from trl.experimental.cpo import CPOTrainer
from trl.experimental.orpo import ORPOTrainer

from nanorl import train
from nanorl.errors import UserError
from nanorl.step import batch_numbers

pytestmark = pytest.mark.usefixtures("algorithms")
FILES = [path for path in sorted(ROOT.glob("docs/examples/*.py")) if "ALGORITHMS" in path.read_text()]
REWARDS = torch.randn(4, 4, generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor(2), 0.7)  # one flat
ON_CPU = SimpleNamespace(device="cpu")


def split(folder, pair, side):
    """The ids of the prompt, and of an answer up to its end-of-turn token."""
    prompt = encoded(folder, pair["prompt"], add_generation_prompt=True)
    return prompt, encoded(folder, pair["prompt"] + pair[side])[len(prompt) : -1]


def mean_logprobs(model, folder, side):
    parts = [split(folder, pair, side) for pair in PAIRS]
    labels = padded([[-100] * len(prompt) + answer for prompt, answer in parts], -100)
    logits = model(padded([prompt + answer for prompt, answer in parts])).logits
    return ORPOTrainer.get_batch_logps(logits, labels, average_log_prob=True)


def test_simpo_equals_trl(compiling):
    example("simpo")
    model, folder = hf_model("model", "llama")
    peer = SimpleNamespace(accelerator=ON_CPU, loss_type="simpo", beta=2, simpo_gamma=0.3, alpha=0, label_smoothing=0)
    losses = CPOTrainer.cpo_loss(peer, *(mean_logprobs(model, folder, side) for side in ("chosen", "rejected")))[0]
    assert_same_gradient(gradient(*setup(job("simpo", folder), WHOLE, "--gamma 0.3", compiling)), model, losses.mean())


def test_orpo_equals_the_papers_likelihood_and_trls_odds_ratio(compiling):
    """TRL's own likelihood also trains the prompt."""
    example("orpo")
    model, folder = hf_model("model", "llama")
    chosen, rejected = (mean_logprobs(model, folder, side) for side in ("chosen", "rejected"))
    odds = ORPOTrainer.odds_ratio_loss(SimpleNamespace(accelerator=ON_CPU, beta=0.4), chosen, rejected)[0]
    ours = gradient(*setup(job("orpo", folder), WHOLE, "--beta 0.4", compiling))
    assert_same_gradient(ours, model, (-chosen - odds).mean())


def labelled():
    sides = ["rejected" if i % 3 else "chosen" for i in range(len(PAIRS))]
    return [
        dict(prompt=pair["prompt"], completion=pair[side], label=side == "chosen") for pair, side in zip(PAIRS, sides)
    ]


def test_kto_equals_trl(compiling):
    example("kto")
    (model, folder), reference = hf_model("model", "llama"), hf_model("model", "llama")[0]
    flags, data = job("kto", folder), labelled()
    write_rows("sums.jsonl", data)
    run, state = setup(flags, WHOLE, compiling)
    step_(setup(job("sft", folder))[0], state)  # so that the KL is above 0, where it counts
    model.load_state_dict(state.params)
    data = [data[number] for number in batch_numbers(11, 11, 0, 0)]
    parts = [split(folder, row, "completion") for row in data]
    features = [
        dict(prompt_ids=prompt, completion_ids=answer, KL_completion_ids=parts[i - 1][1], label=data[i]["label"])
        for i, (prompt, answer) in enumerate(parts)
    ]
    peer = trl.KTOTrainer(model, reference, trl.KTOConfig(beta=0.1, **PLAIN), train_dataset=Dataset.from_list(data))
    loss = peer._compute_loss(model.train(), peer.data_collator(features), False)
    assert peer._metrics["train"]["kl"][0] > 0.5
    assert_same_gradient(gradient(run, state), model, loss)


def test_ktos_label_is_for_the_last_answer_alone_and_must_be_a_truth_value(fresh, capsys):
    example("kto")
    flags, earlier = job("kto", fresh), [*PAIRS[0]["prompt"], {"role": "assistant", "content": "Earlier."}]
    row = dict(prompt=earlier + PAIRS[1]["prompt"], completion="Last.", label=False)
    write_rows("sums.jsonl", [row])
    fit(flags, "--dry-run")
    assert re.findall("⟦(.*?)⟧", capsys.readouterr().out) == ["Last.<|im_end|>", "Trained tokens"]
    write_rows("sums.jsonl", [row, row | dict(label="false")])
    with pytest.raises(UserError, match="line 2.*label.*'false'"):
        fit(flags)


@pytest.mark.parametrize(
    "name, flags, theirs",
    [
        ("dr_grpo", "--beta 0.1", dict(loss_type="dr_grpo", max_completion_length=6)),
        ("gspo", "--beta 0.1 --clip-low 0.95 --clip-high 1.05", dict(loss_type="grpo", epsilon=0.05)),
    ],
)
def test_dr_grpo_and_gspo_equal_trl(name, flags, theirs, compiling):
    example(name)
    model, folder = hf_model("model", "llama")
    flags += " --passes 2 --minibatches 1 --grad-clip inf --micro-tokens 64"
    run, state = setup(job(name.replace("_", "-"), folder), flags, compiling)
    theirs = theirs | dict(importance_sampling_level="sequence" if name == "gspo" else "token")
    args = trl.GRPOConfig(beta=0.1, temperature=0.8, use_bias_correction_kl=False, **theirs, **PLAIN)
    peer = rl_peer(trl.GRPOTrainer, model, args)
    batches, inputs = rollout_for_both(run, state, peer, REWARDS)
    scale = REWARDS.std(1, correction=0, keepdim=True) + 1e-4 if name == "gspo" else 1
    inputs["advantages"] = ((REWARDS.double() - REWARDS.double().mean(1, True)) / scale).float().flatten()
    nudge_(state.params, 0.03)
    model.load_state_dict(state.params)
    ours = gradient(run, state, batches)
    assert 0.1 < ours[0]["clip_fraction"] < 0.95
    assert_same_gradient(ours, model, peer._compute_loss(model.train(), inputs))


def test_rloo_has_trls_gradient_plus_the_entropys_even_in_a_flat_group(compiling):
    example("rloo")
    model, folder = hf_model("model", "llama")
    run, state = setup(job("rloo", folder), "--entropy-bonus 0.3 --grad-clip inf --micro-tokens 64", compiling)
    peer = rl_peer(trl.RLOOTrainer, model, trl.RLOOConfig(beta=0.0, temperature=0.8, **PLAIN))
    batches, inputs = rollout_for_both(run, state, peer, REWARDS)
    assert not all(batch.backward for batch in batches)
    mask = inputs["completion_mask"]
    inputs["advantages"] = (REWARDS - (REWARDS.sum(1, True) - REWARDS) / 3).flatten()
    inputs["old_logps"] = (inputs["old_per_token_logps"] * mask).sum(1)
    logits = model(*whole_rows(inputs)).logits[:, -7:-1] / 0.8
    bonus = 0.3 * (torch.distributions.Categorical(logits=logits).entropy() * mask).sum(1).mean()
    means, grads = gradient(run, state, batches)
    loss = peer._compute_loss(model.train(), inputs) - bonus
    # At a ratio of 1, TRL's value counts an advantage once and ours once for each token.
    means["loss"] += (inputs["advantages"] * (mask.sum(1) - 1)).mean().item()
    assert_same_gradient((means, grads), model, loss)


def test_a_reply_with_no_score_is_no_part_of_a_baseline():
    rewards = torch.tensor([[1, 3, math.nan, 8], [math.nan, 2, math.nan, math.nan], [0.7] * 4])
    assert example("rloo").leave_one_out(rewards).tolist() == [[-4.5, -1.5, 0, 6], [0] * 4, [0] * 4]
    assert example("dr_grpo").advantages(rewards).tolist() == [[-3, -1, 0, 4], [0] * 4, [0] * 4]


def test_muon_equals_torchs_muon_and_adamw(compiling, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # so that torch too orthogonalises in fp32
    example("muon")
    model, folder = hf_model("model", "llama")
    run, state = setup(job("sft", folder), "--weight-decay 0.5 --lr-floor 1 --steps 3", compiling)
    theirs, start = dict(model.named_parameters()), {name: tensor.clone() for name, tensor in state.params.items()}
    matrices = [name for name in theirs if name.endswith("_proj.weight")]
    peers = [
        torch.optim.Muon([theirs[name] for name in matrices], 1e-3, 0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([model.lm_head.weight, model.model.embed_tokens.weight], 1e-3, weight_decay=0.5),
        torch.optim.AdamW([tensor for name, tensor in theirs.items() if "norm" in name], 1e-3, weight_decay=0),
    ]
    flat = torch.zeros(sum(tensor.numel() for tensor in start.values()))
    for _ in range(3):
        train.step_(run, state, flat)
        for name, grad in train.views(flat, start).items():
            theirs[name].grad = grad.clone()
        for peer in peers:
            peer.step()
    for name, tensor in theirs.items():
        error, moved = (state.params[name] - tensor).norm(), (tensor - start[name]).norm()
        assert error < 1e-3 * moved, name


@pytest.mark.slow
def test_simpo_learns_from_the_command_line(fresh):
    flags = job("simpo", fresh).split()[2:]
    launch(*flags, "--gamma 0.5 --steps 20 --batch-size 1 --eval-data sums.jsonl --out out", script=FILES[-1])
    first, step, *_, last = metrics()
    assert step["loss"] == approx(math.log1p(math.exp(0.5 - step["margin"])), abs=1e-5)
    assert last["eval/margin"] > first["eval/margin"] + 0.5


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_each_example_has_at_most_30_lines_of_code(path):
    assert code_lines(path) <= 30


BLOCKED = [f"nanorl.{folder}" for folder in "io text weights envs runtime".split()]
BLOCKED += "tokenizers huggingface_hub safetensors tyro yaml jinja2 httpx2 tqdm transformers".split()


@pytest.mark.slow
def test_from_scratch_learns_while_nothing_but_the_core_can_be_imported():
    script = ROOT / "docs/examples/from_scratch.py"
    Path("alone.py").write_text(
        f"import runpy, sys\nsys.modules.update(dict.fromkeys({BLOCKED}))\nrunpy.run_path({str(script)!r})"
    )
    rewards = [float(value) for value in re.findall(r"reward (\S+)", launch(script=Path("alone.py")))]
    assert rewards[0] < 0.15 and rewards[-1] > 0.8
    assert code_lines(script) <= 50
