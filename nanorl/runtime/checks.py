"""Refusing settings that are out of range or do not fit the algorithm, and finding flags that have no effect."""

import math
from dataclasses import asdict
from pathlib import Path

from nanorl.config import Config
from nanorl.envs.rewards import names_a_model
from nanorl.errors import require
from nanorl.io.terminal import HIDDEN, blame
from nanorl.run import Algorithm
from nanorl.text.formats import format_of

POSITIVE = "batch_size group_size max_new_tokens passes minibatches micro_tokens decode_rows epochs grad_clip "
POSITIVE += "kd_temperature cispo_cap max_drift max_gap rollout_timeout top_p max_turns reward_workers"


def check_values(cfg: Config) -> None:
    for name in vars(Config()):
        flag, value = name.replace("_", "-"), getattr(cfg, name)
        if type(value) in (int, float) and name != "top_k":
            require(value > 0 or name not in POSITIVE.split(), f"--{flag} must be above 0, not {value}")
            require(value >= 0, f"--{flag} must be at least 0, not {value}")
            require(value < 2**32 or name in ("max_drift", "max_gap", "grad_clip"), f"--{flag} is too large: {value}")
    require(cfg.max_len >= 2, "--max-len must be at least 2")
    for name in ("alpha", "top_p", "lr_floor", "eval_share"):
        require(getattr(cfg, name) <= 1, f"--{name.replace('_', '-')} must be at most 1")
    require(cfg.clip_low <= 1 <= cfg.clip_high, "--clip-low and --clip-high bound a ratio, so 1 must lie between them")
    require(not 0 < cfg.sampler_cap < 1, "--sampler-cap bounds a ratio near 1, so it must be at least 1, or 0 for off")
    require(cfg.model == "tiny" or not (cfg.shape or cfg.tokenizer), "--shape and --tokenizer need --model tiny")
    require((cfg.rollout != "torch") == bool(cfg.rollout_url), "--rollout sglang or vllm goes with --rollout-url")
    require(HIDDEN not in f"{cfg.rollout_url}", "--rollout-url: its password is never saved, so give the flag again")
    require(cfg.lora_targets, "--lora-targets needs at least one name")
    for path in [*cfg.data, *cfg.eval_data]:
        found = Path(path).exists() or format_of(path) == "dataset"
        require(found or cfg.cache_tag, f"{path}: no such file")  # a pinned cache needs no file
    require(cfg.temperature > 0 or not cfg.eval_samples, "--eval-samples needs a --temperature above 0")
    if weights := cfg.data_weights:
        require(len(weights) == len(cfg.data), f"--data-weights needs one number for each --data: {len(cfg.data)}")
        require(min(weights) >= 0 and 0 < sum(weights) < math.inf, "--data-weights must be 0 or more, and not all 0")
    require(cfg.data or not cfg.columns, "--columns needs --data")
    with blame("--system is not UTF-8", UnicodeError):
        f"{cfg.system}".encode()


def check_flags(cfg: Config, algo: Algorithm) -> None:
    """Refuse a run that lacks what the algorithm needs, or names a model or a function that would go unused."""
    name = f"--algo {cfg.algo}"
    require(cfg.teacher or not algo.teacher, f"{name} needs --teacher")
    require(algo.teacher or not cfg.teacher, f"{name} does not use --teacher")
    require(cfg.reward or cfg.env or not algo.rewards, f"{name} on your own data needs --reward or --env")
    scored = algo.rewards or cfg.eval_data or cfg.eval_share or not cfg.data
    require(scored or not cfg.reward, f"{name} uses --reward only with --eval-data or --eval-share")
    require(not cfg.env or not algo.classifier, f"{name} writes no text, so it does not use --env")
    require(cfg.group_size > 1 or algo.critic or not algo.rewards, f"{name} needs a --group-size of 2 or more")
    own_tokens = algo.samples or algo.rewards or algo.classifier
    require(not cfg.tokenize_fn or not own_tokens, f"{name} cannot use --tokenize-fn")


def check_sampling(cfg: Config, algo: Algorithm, tools: bool = False) -> None:
    """The checks that depend on whether the algorithm samples, which only its data may show. --env may have `tools`."""
    name = f"--algo {cfg.algo}"
    if algo.samples:
        require(cfg.temperature > 0, f"{name} samples its replies, so --temperature must be above 0")
    else:
        require(cfg.rollout == "torch", f"{name} samples nothing, so it does not use --rollout")
        evaluated = cfg.eval_data or cfg.eval_share or not cfg.data
        require(evaluated or not cfg.env or tools, f"{name} uses --env only with --eval-data or --eval-share")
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
        "data_weights": not algo.choose,
        "eval_share": cfg.data and not cfg.eval_data,
    }
    usual, given = vars(Config()), asdict(cfg)
    unread = [name for names, read in read_if.items() if not read for name in names.split()]
    changed = [name for name in unread if given[name] != usual[name] and name not in algo.defaults]
    of_other_rows = [name for name in given if name not in usual and name not in algo.flags]
    return ["--" + name.replace("_", "-") for name in changed + of_other_rows]
