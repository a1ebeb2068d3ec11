"""GRPO with the core alone: no tokenizer, no files and no flags. A new model learns to count on from a digit.

python docs/examples/from_scratch.py

Ids 0 to 9 are digits, and 10 ends a reply. After the prompt [7], the best reply is [8, 9, 0, 1].
Where one_file.py writes out the model, the sampler and the batch, this takes them from the core.
"""

import torch

from nanorl import grpo_advantages
from nanorl.config import Config
from nanorl.experience import as_groups, minibatches, sample_episodes
from nanorl.losses import clipped_loss
from nanorl.model import EMBEDDING, Arch
from nanorl.optim import new_state, update_
from nanorl.packing import as_sample
from nanorl.rollout import Sampler
from nanorl.run import Algorithm, Example, Run, outputs, policy_logprobs, total_weight

WIDTH, VOCAB, LENGTH = 64, 11, 4


def new_weights():
    """A Llama of one layer, under Hugging Face's names."""
    layer = "model.layers.0."
    linear = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = [f"{layer}input_layernorm", f"{layer}post_attention_layernorm", "model.norm"]
    params = {f"{layer}{name}_proj.weight": 0.02 * torch.randn(WIDTH, WIDTH) for name in linear}
    params |= {name: 0.02 * torch.randn(VOCAB, WIDTH) for name in (EMBEDDING, "lm_head.weight")}
    return params | {f"{name}.weight": torch.ones(WIDTH) for name in norms}


def reward(ids):
    """The share of the reply's tokens that are one more than the token before."""
    return sum(after == (before + 1) % 10 for before, after in zip(ids, ids[1:])) / LENGTH


def prepare(run, params, examples, step):
    episodes = sample_episodes(run, params, examples, step)
    rewards = torch.tensor([[reward(episode.ids) for episode in group] for group in episodes])  # [P,G]
    groups = as_groups(examples, episodes, advantage=grpo_advantages(rewards))
    return minibatches(run, examples, groups), {"reward": rewards.mean().item()}


def loss(run, out, batch):
    logp, _ = policy_logprobs(run, out, batch)  # [N]
    return {"loss": clipped_loss(logp, batch.extra["sampled"], batch.extra["advantage"])}


def mean_loss(params, run, batches):
    total = sum(loss(run, outputs(run, params, batch), batch)["loss"].sum() for batch in batches)
    return total / total_weight(run, batches)


torch.manual_seed(0)
cfg, state = Config(group_size=16, max_new_tokens=LENGTH, lr=1e-3), new_state(new_weights())
arch = Arch(frequencies=tuple(1e4 ** (-i / 8) for i in range(8)))  # heads of width 16
sampler = Sampler(VOCAB, stops=(10,), temperature=1.0)
run = Run(cfg=cfg, algo=Algorithm(None, prepare, loss), arch=arch, sampler=sampler, steps=80)
examples = [Example([as_sample([digit], [])], row={}, index=digit) for digit in range(10)]

for step in range(run.steps):
    (batches,), metrics = run.algo.prepare(run, state.params, examples, step)
    grads = torch.func.grad(mean_loss)(state.params, run, batches)
    update_(run.algo.optimizer, state, grads, cfg.lr, cfg.lr, cfg)
    print(f"step {step + 1:2}  reward {metrics['reward']:.2f}  {'█' * round(40 * metrics['reward'])}")
