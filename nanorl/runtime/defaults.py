"""The defaults that follow the model. `cfg.automatic` names the settings that nobody has given.

A resumed run is `kept` at the values that it started with, whichever release chose them.
"""

import math
import re
from dataclasses import replace
from typing import Any

from nanorl.config import Config
from nanorl.distributed import gather
from nanorl.io.terminal import say
from nanorl.lora import USUAL_RMS
from nanorl.model import Params
from nanorl.rollout import Sampler
from nanorl.run import Algorithm
from nanorl.text.tokenizer import Tokenizer
from nanorl.weights.hf import ModelSpec

LONGEST = 32768  # the default --max-len of a model whose context is longer
WARMUP = 0.03  # as a share of the steps


def as_started(cfg: Config, saved: dict) -> tuple[Config, dict]:
    """`cfg` with a checkpoint's values for its automatic settings, and those values. One that was given stays so."""
    before = saved.get("settings", {})
    kept = {name: before[name] for name in cfg.automatic if name in before}
    if "base_lr" not in cfg.automatic and cfg.base_lr != before.get("base_lr"):
        kept.pop("lr", None)
    automatic = tuple(name for name in cfg.automatic if name not in kept or name in before["automatic"])
    return replace(cfg, automatic=automatic, **kept), kept


def with_defaults(cfg: Config, kept: dict, **values: Any) -> Config:
    """`cfg` with each of these values that was neither given nor kept."""
    return replace(cfg, **{name: value for name, value in values.items() if name in cfg.automatic} | kept)


def sampler_for(cfg: Config, source: ModelSpec, vocab: int) -> Sampler:
    """Replies end at the model's context, unless --max-len asks for more."""
    context = source.context if cfg.max_len <= source.context else Sampler.context
    return Sampler(vocab, source.tokenizer.stops, cfg.temperature, cfg.top_k, cfg.top_p, context)


def reply_room(tokenizer: Tokenizer) -> int:
    """A template thinks if it has a place for reasoning, and the prompt does not close that place."""
    thinks = re.search(r"think\b|thinking|reasoning", tokenizer.template)
    return 4096 if thinks and not tokenizer.chat.closes_thought(tokenizer.chat.header) else 1024


def for_model(cfg: Config, kept: dict, algo: Algorithm, source: ModelSpec) -> Config:
    """The lengths, and the weight of the experts' balance. An algorithm's own --max-len truncates as a user's does."""
    context, balance = source.context, source.text_config.get("router_aux_loss_coef", cfg.balance)
    max_len, room = min(algo.defaults.get("max_len", LONGEST), context), min(reply_room(source.tokenizer), context)
    cfg = replace(cfg, truncates="max_len" not in cfg.automatic or "max_len" in algo.defaults)
    return with_defaults(cfg, kept, max_len=max_len, max_new_tokens=room, balance=balance)


def matrix_rms(weights: Params) -> float:
    """The root mean square of the numbers in the layers' matrices, and in their stacks of experts' matrices."""
    in_layers = {name: tensor for name, tensor in weights.items() if re.search(r"\.\d+\.", name)}
    matrices = [t for name, t in in_layers.items() if t.ndim > 2 or t.ndim == 2 and name.endswith(".weight")]
    return math.sqrt(sum(float(m.float().square().sum()) for m in matrices) / sum(m.numel() for m in matrices))


def with_learning_rate(cfg: Config, kept: dict, algo: Algorithm, weights: Params) -> Config:
    """Adam moves each weight by about the learning rate, so that rate must be in proportion to the weights."""
    if "lr" not in cfg.automatic or "lr" in kept:
        return cfg
    rms = gather(matrix_rms(weights))[0]  # one process's, since machines may round differently
    factor = algo.lora_rate * min(16 / cfg.lora_rank, 1) if cfg.lora_rank else 1  # a wider adapter moves further
    lr = float(f"{cfg.base_lr * rms / USUAL_RMS * factor:.3g}")
    rule = f"--base-lr {cfg.base_lr:g} x the matrices' RMS {rms:.3g} / {USUAL_RMS}"
    say(f"The learning rate is {lr:g}: {rule}{f' x {factor:.3g} for LoRA' * bool(cfg.lora_rank)}.")
    return replace(cfg, lr=lr)
