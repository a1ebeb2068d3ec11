"""GRPO and PPO in one file: the model, the sampler, the advantages, the losses and the update, from the top down.

python docs/examples/one_file.py

A new transformer learns from rewards alone to count on from a digit: after the prompt 8, the best reply is 9 0 1.
Of nanorl it uses only the formulas. docs/tour.md follows one group and one episode through it, with numbers.

B is the number of replies, which is P prompts times G replies to each. L is the most tokens in a reply, T the tokens
of a prompt and its reply, D the model's width and V the vocabulary.
"""

import torch
import torch.nn.functional as F
from einops import rearrange, repeat

from nanorl import gae, grpo_advantages, sample_logits, shifted_ce
from nanorl.losses import clipped_loss, kl_estimate, value_loss

VOCAB, END = 11, 10  # ids 0 to 9 are digits, and 10 ends a reply
PROMPT, REPLY = 1, 3  # tokens
WIDTH, HEAD, LAYERS = 32, 16, 2
PROMPTS, GROUP = 32, 4  # a step has this many prompts, and this many replies to each
STEPS, PASSES, LR = 80, 2, 2e-3  # each step's replies are used for PASSES updates
BETA = 0.02  # the weight of the KL to the starting model

# ── The model: a small Llama, as a dict of tensors ──


def new_model(outputs):
    """A policy has V outputs at each token, and a critic has one."""
    shapes = {f"{layer}.{name}": (WIDTH, WIDTH) for layer in range(LAYERS) for name in "q k v o gate up down".split()}
    params = {name: torch.randn(shape) / WIDTH**0.5 for name, shape in shapes.items()}
    return params | {"embedding": torch.randn(VOCAB, WIDTH), "head": 0.02 * torch.randn(outputs, WIDTH)}


def norm(x):
    return F.rms_norm(x, [WIDTH], eps=1e-6)


def rotate(x):
    """RoPE: turn pairs of a head's numbers by angles that grow with the position. [B,H,T,E] -> [B,H,T,E]"""
    angles = torch.arange(x.shape[2])[:, None] * 1e4 ** (-torch.arange(0, HEAD, 2) / HEAD)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def transformer(params, ids):
    """[B,T] -> [B,T,outputs]"""
    x = params["embedding"][ids]
    for layer in range(LAYERS):
        q, k, v = (rearrange(norm(x) @ params[f"{layer}.{n}"].T, "b t (h e) -> b h t e", e=HEAD) for n in "qkv")
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + rearrange(attended, "b h t e -> b t (h e)") @ params[f"{layer}.o"].T
        gate, up = norm(x) @ params[f"{layer}.gate"].T, norm(x) @ params[f"{layer}.up"].T
        x = x + (F.silu(gate) * up) @ params[f"{layer}.down"].T
    return norm(x) @ params["head"].T


def reply_logprobs(policy, ids):
    """The log-prob of each token of the replies. [B,T] -> [B,L]"""
    return -shifted_ce(transformer(policy, ids), ids)[:, PROMPT - 1 :]


def reply_values(critic, ids):
    """The reward that the critic expects, just before each token of the replies. [B,T] -> [B,L]"""
    return transformer(critic, ids)[:, PROMPT - 1 : -1, 0]


# ── Sampling and rewards ──


def sample(policy, prompts):
    """Each prompt with a reply [B,T], and a mask [B,L] that is 0 after the token that ends the reply."""
    ids = prompts
    for _ in range(REPLY):
        logits = transformer(policy, ids)[:, -1]  # [B,V]
        ids = torch.cat([ids, sample_logits(logits, uniform=torch.rand(len(ids), 1))], 1)
    is_end = (ids[:, PROMPT:] == END).float()
    ends_before = is_end.cumsum(1) - is_end
    return ids, (ends_before == 0).float()


def reward(ids, mask):
    """A third for each token of the reply that is one more than the token before it. [B,T], [B,L] -> [B]"""
    right = ids[:, PROMPT:] == (ids[:, PROMPT - 1 : -1] + 1) % 10
    return (right * mask).mean(1)


def mean(values, mask):
    """Over all tokens of all replies."""
    return (values * mask).sum() / mask.sum()


# ── GRPO: all of a reply's tokens get one advantage, which says how far it beat the other replies to its prompt ──


def prepare_grpo(params, ids, mask, rewards):
    advantages = grpo_advantages(rearrange(rewards, "(p g) -> p g", g=GROUP))
    return {"advantages": repeat(advantages, "p g -> (p g) l", l=REPLY)}


def policy_loss(params, batch):
    """The clipped loss moves each token's log-prob the way of its advantage. The KL holds the policy near its start."""
    logp = reply_logprobs(params["policy"], batch["ids"])
    loss = clipped_loss(logp, batch["old"], batch["advantages"])
    return mean(loss + BETA * kl_estimate(logp, batch["reference"]), batch["mask"])


# ── PPO: each token gets an advantage of its own, which says how far it raised the reward that a critic expects ──


def prepare_ppo(params, ids, mask, rewards):
    values = reply_values(params["critic"], ids)
    is_last = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))  # the reward comes at a reply's last token
    advantages, returns = gae(rewards[:, None] * is_last, values, mask)
    centred = advantages - mean(advantages, mask)
    whitened = centred / (mean(centred**2, mask) + 1e-8).sqrt()
    return {"advantages": whitened, "values": values, "returns": returns}


def ppo_loss(params, batch):
    """The critic learns to predict the returns."""
    errors = value_loss(reply_values(params["critic"], batch["ids"]), batch["values"], batch["returns"])
    return policy_loss(params, batch) + 0.5 * mean(errors, batch["mask"])


# ── The loop ──


def experience(prepare, params, reference, ids, mask):
    """All that the loss needs besides the weights. It stays fixed through the step's updates."""
    rewards = reward(ids, mask)
    old, at_start = reply_logprobs(params["policy"], ids), reply_logprobs(reference, ids)
    return dict(ids=ids, mask=mask, rewards=rewards, old=old, reference=at_start) | prepare(params, ids, mask, rewards)


def train(prepare, loss, params):
    """`params` has the "policy" and, for PPO, the "critic"."""
    reference = {name: tensor.clone() for name, tensor in params["policy"].items()}
    optimizer = torch.optim.Adam([tensor for model in params.values() for tensor in model.values()], LR)
    for step in range(1, STEPS + 1):
        prompts = repeat(torch.randint(END, (PROMPTS, PROMPT)), "p t -> (p g) t", g=GROUP)
        ids, mask = sample(params["policy"], prompts)
        batch = experience(prepare, params, reference, ids, mask)
        for _ in range(PASSES):
            grads = torch.func.grad(loss)(params, batch)  # nested as `params` is
            for model, tensors in params.items():
                for name, tensor in tensors.items():
                    tensor.grad = grads[model][name]
            optimizer.step()
        if step == 1 or step % 10 == 0:
            score = float(batch["rewards"].mean())
            print(f"step {step:3}  reward {score:.2f}  {'█' * round(40 * score)}")


if __name__ == "__main__":
    torch.manual_seed(0)
    print("GRPO")
    train(prepare_grpo, policy_loss, {"policy": new_model(VOCAB)})
    print("PPO")
    train(prepare_ppo, ppo_loss, {"policy": new_model(VOCAB), "critic": new_model(1)})
