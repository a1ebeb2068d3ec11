"""The records that a step works with, and how it makes models of the trained weights.

A Run is all that stays the same from step to step. What changes is the State in optim.py.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from nanorl.compute import Compute, jit
from nanorl.config import Config
from nanorl.distributed import gather
from nanorl.errors import require
from nanorl.forward import Outputs, detached, forward, sampled_logprobs, scores
from nanorl.kv_cache import Session
from nanorl.lora import with_token_rows
from nanorl.model import Arch, Model, Params
from nanorl.optim import ADAMW, Optimizer, split_critic
from nanorl.packing import Batch, Group, per_token
from nanorl.rollout import Sampler, torch_rollout
from nanorl.rounding import rounded


@dataclass(frozen=True)
class Example:
    """One item of a step's batch: a sample, a pair, or a prompt."""

    samples: Group
    row: dict  # for a prompt, the row of the data that it came from
    index: int  # its place among the step's examples, over all ranks. It decides its random numbers
    number: int = field(default=-1, kw_only=True)  # its place in the data: this is `run.data[number]`


@dataclass(frozen=True)
class Algorithm:
    """A row of the table in train.py. The loss is Σ weight·loss / Σ weight, over all micro-batches and ranks."""

    encode: Callable  # (row, tokenizer, max_len) -> groups of samples. It runs once for each row, before training
    prepare: Callable  # (run, params, examples, step) -> (updates, metrics). It runs once a step, with no gradient
    loss: Callable  # (run, outputs, batch) -> {"loss": ..., and terms to log}, none of them averaged
    weight: Callable[[Batch], Tensor] = per_token  # the weight of each element of those terms in their mean
    _: KW_ONLY
    denominator: Callable | None = None  # (run, batch) -> a number, whose sum divides the loss in place of Σ weight
    optimizer: Optimizer = ADAMW
    init: Callable | None = None  # (run, params) -> its own state. `prepare` then also takes that, and returns the next
    choose: Callable | None = None  # (run, step, rng, own state) -> the numbers of a step's examples
    samples: bool = False  # it generates replies. So does any algorithm whose encoder gives prompts
    rewards: bool = False  # --reward scores the replies
    reference: bool = False  # `run.reference` is the starting model, if --beta is above 0
    critic: bool = False  # a value model trains beside the policy
    teacher: bool = False  # `run.teacher` is --teacher
    classifier: bool = False  # the output layer gives one score, not logits
    defaults: dict = field(default_factory=dict)  # its defaults for existing flags
    flags: dict = field(default_factory=dict)  # its own flags, each with a default, which also gives the type

    def __post_init__(self) -> None:
        for name in self.defaults:
            require(hasattr(Config, name), f"defaults: there is no flag {name!r}. A new one goes in `flags`")
        for name, value in self.flags.items():
            require(not hasattr(Config, name), f"flags: {name!r} exists already. Its value goes in `defaults`")
            typed = type(value) in (bool, int, float, str, tuple)
            require(typed, f"flags: the default of {name!r} must be a bool, a number, a string or a tuple")


def torch_engine(run: "Run", params: Params) -> Callable:
    """The built-in sampler with the policy's weights: `generate(prompts, uniform) -> replies`.

    Its calls share their keys and values, so it must be loaded again after an update.
    """
    weights, session = policy(run, params).params, Session(run.kv_cache)
    return partial(torch_rollout, run.arch, run.compute, run.sampler, weights, kept=session)


@dataclass(frozen=True, kw_only=True)
class Run:
    """The runtime builds one from the flags. docs/examples/from_scratch.py builds one by hand."""

    cfg: Config
    algo: Algorithm
    arch: Arch
    sampler: Sampler
    steps: int
    data: Sequence[tuple[Group, dict]] = ()  # each example's samples and its row
    compute: Compute = Compute()
    # Frozen weights, for the algorithms that use them.
    reference: Model | Any = None  # the starting policy
    teacher: Model | Any = None
    base: Params = field(default_factory=dict)  # under LoRA, the weights that are not trained
    token_ids: tuple[int, ...] = ()  # under LoRA, the tokens whose embeddings train too
    # Where RL meets the world. See `experience.sample_episodes` for the first two.
    load_engine: Callable = torch_engine  # (run, params) -> generate, which is good until the next update
    environment: Callable = lambda run, examples, step: nullcontext(({}, lambda turns: turns))  # answers no turn
    score: Any = None  # (run, examples, episodes) -> (rewards [P,G] with NaN for no score, metrics)
    # Memory that every step reuses, since CUDA graphs point into it.
    working: Params = field(default_factory=dict)  # in 16 bits or under --shard, a whole copy of the trained weights
    kv_cache: dict = field(default_factory=dict)


def policy(run: Run, params: Params) -> Model:
    """The model that is being trained, in the compute type."""
    trained = rounded(split_critic(params)[0], run.compute.dtype)
    return Model(run.arch, with_token_rows(run.base | trained, run.token_ids))


def critic(run: Run, params: Params) -> Model:
    return Model(run.arch, run.base | rounded(split_critic(params)[1], run.compute.dtype))


def outputs(run: Run, params: Params, batch: Batch) -> Outputs:
    """The policy up to its last hidden state, and the critic's values if there is one."""
    out = forward(policy(run, params), run.compute, batch)
    if run.algo.critic:
        valued = forward(critic(run, params), run.compute, batch)
        out |= {"values": scores(valued), "balance": out["balance"] + valued["balance"]}
    return out


def infer(run: Run, read: Callable, model: Model, batch: Batch) -> Any:
    """`read(run, outputs, batch)` with no gradient, compiled as a loss is."""
    return jit(read, run.compute)(run, detached(forward(model, run.compute, batch), batch, run.compute), batch)


def policy_logprobs(run: Run, out: Outputs, batch: Batch) -> tuple[Tensor, ...]:
    """Log-probs [N] and entropies [N] of sampled tokens, at the sampler's temperature."""
    return sampled_logprobs(out, batch, run.sampler.vocab, run.cfg.temperature)


def total_weight(run: Run, batches: list[Batch]) -> float:
    """What a term's sum is divided by: the weights of these micro-batches and of the other ranks'."""
    return sum(gather(float(sum(run.algo.weight(batch).sum() for batch in batches))))


def loss_denominator(run: Run, batches: list[Batch], total: float) -> float:
    """What the loss's sum is divided by: the `total` weight, unless the algorithm has its own denominator."""
    own = run.algo.denominator
    return sum(gather(float(sum(own(run, batch) for batch in batches)))) if own else total
