"""Giving transformers and TRL the rows and rollouts that nanorl gets, and comparing the gradients."""

import torch
import transformers
from datasets import Dataset
from helpers import nudge_, prepare, sums, with_sampler, with_world
from pytest import approx
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from nanorl.rollout import Reply

WHOLE = "--batch-size 11 --grad-clip inf --micro-tokens 100"
PLAIN = dict(output_dir="peer", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
PAIRS = [
    {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}
    for row in sums()
    for roles in [dict(prompt="user", chosen="assistant", rejected="assistant")]
]


def assert_same_gradient(ours, model, loss):
    means, grads = ours
    loss.backward()
    assert means["loss"] == approx(loss.item(), abs=1e-5) and means["grad_norm"] > 1e-3, (means, loss)
    assert_close(grads, {name: tensor.grad for name, tensor in model.named_parameters()}, atol=2e-5, rtol=1e-3)


def padded(rows, value=0):
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=value)


def encoded(folder, messages, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def rl_peer(trainer, model, args):
    peer = trainer(model, lambda **_: [], args, train_dataset=Dataset.from_list(PAIRS))
    peer.current_gradient_accumulation_steps = 1
    return peer


def rollout_for_both(run, state, peer, rewards):
    """Replies of 3 to 6 tokens from a policy that has left its reference: as our micro-batches and as TRL's inputs."""
    rollouts = []

    def generate(real, prompts, uniform):
        groups = real(prompts, uniform)
        groups = [[Reply(r.ids[: 3 + i], r.logprobs[: 3 + i], False) for i, r in enumerate(g)] for g in groups]
        rollouts.extend((prompt.tolist(), reply.ids) for prompt, group in zip(prompts, groups) for reply in group)
        return groups

    nudge_(state.params, 0.01)
    fixed = with_world(run, rewards={"fixed": lambda *_: rewards.flatten().tolist()})
    batches = prepare(with_sampler(fixed, generate), state)[0]
    prompts, replies = zip(*rollouts)
    inputs = dict(prompt_ids=padded([p[::-1] for p in prompts], -1).flip(1), completion_ids=padded(replies, -1))
    inputs |= {name.replace("ids", "mask"): (ids >= 0).long() for name, ids in inputs.items()}
    inputs = {name: tensor.clamp(min=0) for name, tensor in inputs.items()}
    for name in ("ref", "old"):
        with torch.no_grad():
            inputs[f"{name}_per_token_logps"] = peer_logprobs(peer, inputs)
        peer.model.load_state_dict(state.params)
    return batches, inputs | dict(num_items_in_batch=inputs["completion_mask"].sum())


def whole_rows(inputs):
    """The ids and the attention mask of prompts and replies together."""
    return [torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask")]


def peer_logprobs(peer, inputs):
    return peer._get_per_token_logps_and_entropies(peer.model, *whole_rows(inputs), 6)[0]
