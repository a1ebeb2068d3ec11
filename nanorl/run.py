"""The records that a step works with, and how it makes models of the trained weights.

A Run is all that stays the same from step to step. What changes is the State in optim.py.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from numpy.random import RandomState
from torch import Tensor

from nanorl.compute import Compute, T, jit
from nanorl.config import Config
from nanorl.distributed import gather, is_sharded
from nanorl.errors import UserError
from nanorl.forward import Outputs, detached, forward, sampled_logprobs, scores
from nanorl.kv_cache import Session
from nanorl.lora import LORA_RATE, with_token_rows
from nanorl.model import Arch, Model, Params
from nanorl.optim import ADAMW, Optimizer, split_critic
from nanorl.packing import Batch, Group, per_token
from nanorl.rollout import Generate, Sampler, torch_rollout
from nanorl.rounding import rounded
from nanorl.sharding import whole, with_whole_ends
from nanorl.trees import Tree


@dataclass(frozen=True)
class Example:
    """One item of a step's batch: a sample, a pair, or a prompt."""

    samples: Group
    row: dict  # for a prompt, the row of the data that it came from
    index: int  # its place among the step's examples, over all ranks. It decides its random numbers
    number: int = -1  # its place in the data: this is `run.data[number]`


@dataclass(frozen=True)
class Episode:
    ids: list[int]
    labels: list[int]
    logprobs: list[float] = field(default_factory=list)  # the sampler's, for the ids that train
    turns: int = 0
    cut_off: bool = False  # whether a limit ended it
    left_out: str = ""  # if a server failed to give a reply, why. Such an episode is neither scored nor trained

    @property
    def length(self) -> int:
        """The tokens that the model wrote, in all its turns."""
        return len(self.logprobs)


Episodes = list[list[Episode]]  # G for each of this rank's P prompts
Turns = dict[int, Episode]  # some episodes by their numbers. Episode g of prompt p has the number p·G + g
Respond = Callable[[Turns], Turns]  # adds an observation to each episode that goes on after its turn


@dataclass(frozen=True)
class Algorithm:
    """An entry of the table in train.py. The loss is Σ weight·loss / Σ weight, over all micro-batches and ranks."""

    encode: Callable[..., list[Group]]  # (row, tokenizer, max_len). It runs once for each row, before training
    prepare: Callable[..., tuple]  # (run, params, examples, step) -> (updates, metrics). It runs once a step
    loss: Callable[[Run, Outputs, Batch], dict[str, Tensor]]  # "loss" and any terms to log, none of them averaged
    weight: Callable[[Batch], Tensor] = per_token  # the weight of each element of those terms in their mean
    _: KW_ONLY
    denominator: Callable[[Run, Batch], float] | None = None  # its sum divides the loss in place of Σ weight
    optimizer: Optimizer = ADAMW
    init: Callable[[Run, Params], Tree] | None = None  # its own state, which `prepare` then takes and returns too
    choose: Callable[[Run, int, RandomState, Tree], list[int]] | None = None  # the numbers of a step's examples
    samples: bool = False  # it generates replies. So does any algorithm whose encoder gives prompts
    rewards: bool = False  # --reward scores the replies
    reference: bool = False  # `run.reference` is the starting model, if --beta is above 0
    critic: bool = False  # a value model trains beside the policy
    teacher: bool = False  # `run.teacher` is --teacher
    classifier: bool = False  # the output layer gives one score, not logits
    lora_rate: float = LORA_RATE  # up to rank 16, an adapter's default learning rate over the full model's
    defaults: dict = field(default_factory=dict)  # its defaults for existing flags
    flags: dict = field(default_factory=dict)  # its own flags, each with a default, which also gives the type


def torch_engine(run: Run, params: Params, lasting: dict | None = None) -> Generate:
    """The built-in sampler. Its calls share their keys and values, so it must be loaded again after an update.

    With CUDA graphs, its KV cache stays in `lasting` from one step to the next. Under --shard it has a whole copy
    of the policy, so that each rank can decode at its own pace. That copy and the cache are freed before training.
    """
    model = Model(run.arch, whole(policy(run, params).params, run.compute.dtype, "the sampler's copy of the model"))
    session = Session({} if lasting is None or is_sharded() else lasting)
    return partial(torch_rollout, model, run.compute, run.sampler, session)


def no_environment(run: Run, examples: list[Example], step: int) -> AbstractContextManager[tuple[Turns, Respond]]:
    """An environment gives the episodes whose prompts it has written, and its `Respond`. This one does neither."""
    return nullcontext(({}, lambda turns: turns))


def no_score(run: Run, examples: list[Example], episodes: Episodes) -> tuple[Tensor, dict]:
    """A score gives the rewards [P,G], with NaN where there is none, and metrics."""
    raise UserError("this Run has no `score`")


@dataclass(frozen=True, kw_only=True)
class Run:
    """The runtime builds one from the flags. docs/examples/from_scratch.py builds one by hand."""

    cfg: Config
    algo: Algorithm
    arch: Arch
    sampler: Sampler
    steps: int
    data: Sequence[tuple[Group, dict]] = ()  # each example's samples and its row
    compute: Compute = field(default_factory=Compute)
    tokenizer: Any = None  # the policy's, for forks. The core never uses it
    reward_weights: dict[str, float] = field(default_factory=dict)  # by the names that a record's "rewards" has
    # Frozen weights, for the algorithms that use them.
    reference: Model | None = None  # the starting policy
    teacher: Model | None = None
    base: Params = field(default_factory=dict)  # under LoRA, the weights that are not trained
    token_ids: tuple[int, ...] = ()  # under LoRA, the tokens whose embeddings train too
    # The three places where a step meets the world.
    load_engine: Callable[[Run, Params], Generate] = torch_engine
    environment: Callable[[Run, list[Example], int], AbstractContextManager[tuple[Turns, Respond]]] = no_environment
    score: Callable[[Run, list[Example], Episodes], tuple[Tensor, dict]] = no_score


def _with_base(run: Run, trained: Params) -> Params:
    """In the compute type. Split weights are rounded later, as they are gathered."""
    return run.base | (trained if is_sharded() else rounded(trained, run.compute.dtype))


def policy(run: Run, params: Params) -> Model:
    """The model that is being trained."""
    weights = _with_base(run, split_critic(params)[0])
    weights = with_whole_ends(weights, run.compute.dtype) if run.token_ids else weights
    return Model(run.arch, with_token_rows(weights, run.token_ids))


def critic(run: Run, params: Params) -> Model:
    return Model(run.arch, _with_base(run, split_critic(params)[1]), "the critic")


def outputs(run: Run, params: Params, batch: Batch) -> Outputs:
    """The policy up to its last hidden state, and the critic's values if there is one."""
    out = forward(policy(run, params), run.compute, batch)
    if run.algo.critic:
        valued = forward(critic(run, params), run.compute, batch)
        out |= {"values": scores(valued), "balance": out["balance"] + valued["balance"]}
    return out


def infer(run: Run, read: Callable[[Run, Outputs, Batch], T], model: Model | None, batch: Batch) -> T:
    """`read(run, outputs, batch)` with no gradient, compiled as a loss is."""
    assert model, "there is no such model. For `run.reference`, the algorithm needs reference=True and a --beta above 0"
    return jit(read, run.compute)(run, detached(forward(model, run.compute, batch), batch, run.compute), batch)


def policy_logprobs(run: Run, out: Outputs, batch: Batch) -> tuple[Tensor, ...]:
    """Log-probs [N] and entropies [N] of sampled tokens, at the sampler's temperature."""
    return sampled_logprobs(out, batch, run.sampler.vocab, run.sampler.temperature)


def total_weight(run: Run, batches: list[Batch]) -> float:
    """What a term's sum is divided by: the weights of these micro-batches and of the other ranks'."""
    return sum(gather(float(sum(run.algo.weight(batch).sum() for batch in batches))))
