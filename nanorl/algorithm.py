"""A row of the table in train.py, and which flags go with it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, asdict, dataclass, field

from torch import Tensor

from nanorl.config import Config
from nanorl.encoders import Encoder
from nanorl.errors import require
from nanorl.optim import ADAMW, Optimizer
from nanorl.packing import Batch, per_token
from nanorl.rewards import names_a_model


@dataclass(frozen=True)
class Algorithm:
    """All that sets an algorithm apart. The loss is Σ weight·loss / Σ weight, over all micro-batches and ranks."""

    encode: Encoder  # a row of data -> groups of samples. Once, into the cache
    prepare: Callable  # (run, params, examples, step) -> (updates, metrics). Once a step, with no gradient
    loss: Callable  # (run, outputs, batch) -> {"loss": ..., and terms to log}, none of them averaged
    weight: Callable[[Batch], Tensor] = per_token  # of each element of those terms in their mean
    _: KW_ONLY
    denominator: Callable | None = None  # (run, batch) -> a number, whose sum divides the loss in place of Σ weight
    optimizer: Optimizer = ADAMW
    samples: bool = False  # it generates replies. So does any algorithm whose encoder gives prompts
    rewards: bool = False  # --reward scores them
    reference: bool = False  # `run.reference` is the starting model, if --beta is above 0
    critic: bool = False  # a value model trains beside the policy
    teacher: bool = False  # `run.teacher` is --teacher
    classifier: bool = False  # the head gives one score, not logits
    defaults: dict = field(default_factory=dict)  # for flags that exist
    flags: dict = field(default_factory=dict)  # new flags, each with its default, which gives its type

    def __post_init__(self) -> None:
        existing = vars(Config())
        for name in self.defaults:
            require(name in existing, f"defaults: there is no flag {name!r}. A new one goes in `flags`")
        for name, value in self.flags.items():
            require(name not in existing, f"flags: {name!r} exists already. Its value goes in `defaults`")
            typed = type(value) in (bool, int, float, str, tuple)
            require(typed, f"flags: the default of {name!r} must be a bool, a number, a string or a tuple")


def check_flags(cfg: Config, algo: Algorithm) -> None:
    """Refuse a run that lacks what the algorithm needs, or names a model or a function that would go unused."""
    name = f"--algo {cfg.algo}"
    require(cfg.teacher or not algo.teacher, f"{name} needs --teacher")
    require(algo.teacher or not cfg.teacher, f"{name} does not use --teacher")
    require(cfg.reward or cfg.env or not algo.rewards, f"{name} on your own data needs --reward or --env")
    scored = algo.rewards or cfg.eval_data or not cfg.data
    require(scored or not cfg.reward, f"{name} uses --reward only with --eval-data")
    require(not cfg.env or not algo.classifier, f"{name} writes no text, so it does not use --env")
    require(cfg.group_size > 1 or algo.critic or not algo.rewards, f"{name} needs a --group-size of 2 or more")
    own_tokens = algo.samples or algo.rewards or algo.classifier
    require(not cfg.tokenize_fn or not own_tokens, f"{name} cannot use --tokenize-fn")


def check_sampling(cfg: Config, algo: Algorithm, tools: bool = False) -> None:
    """The checks that wait for the data, which may show that the algorithm samples. --env may offer `tools`."""
    name = f"--algo {cfg.algo}"
    if algo.samples:
        require(cfg.temperature > 0, f"{name} samples its replies, so --temperature must be above 0")
    else:
        require(cfg.rollout == "torch", f"{name} samples nothing, so it does not use --rollout")
        require(cfg.eval_data or not cfg.data or not cfg.env or tools, f"{name} uses --env only with --eval-data")
        require(cfg.beta > 0 or not algo.reference, f"{name} needs a --beta above 0")


def ignored_flags(cfg: Config, algo: Algorithm, experts: bool, chats: bool) -> list[str]:
    """Flags that were changed and have no effect. A row says that it reads one by naming it in `defaults`."""
    read_if = {
        "beta": algo.reference,
        "loss sampler_cap": algo.rewards,
        "clip_low clip_high": algo.rewards and cfg.loss == "grpo",
        "cispo_cap": algo.rewards and cfg.loss == "cispo",
        "alpha kd_temperature": algo.teacher,
        "critic_lr": algo.critic,
        "group_size passes minibatches max_drift": algo.samples,
        "temperature top_k top_p": algo.samples or cfg.eval_samples,
        "max_new_tokens decode_rows": algo.samples or cfg.reward or cfg.env,
        "reward_workers": cfg.env or any(":" in spec for spec in cfg.reward),
        "reward_clip": any(map(names_a_model, cfg.reward)),
        "max_turns": cfg.env,
        "rollout_timeout max_gap": cfg.rollout_url,
        "lora_targets": cfg.lora_rank,
        "balance": experts,
        "system template_args": chats,
        "eval_share": cfg.data and not cfg.eval_data,
    }
    usual, given = vars(Config()), asdict(cfg)
    unread = [name for names, read in read_if.items() if not read for name in names.split()]
    changed = [name for name in unread if given[name] != usual[name] and name not in algo.defaults]
    of_other_rows = [name for name in given if name not in usual and name not in algo.flags]
    return ["--" + name.replace("_", "-") for name in changed + of_other_rows]
