"""The settings: how they get their values, and which values are refused.

A flag beats the YAML file, which beats the algorithm's default. The command line, the file and `fit`'s arguments each
give a dict of values, and `resolve` makes one Config of them.
"""

import json
import math
import os
import re
from collections.abc import Container, Iterable
from dataclasses import asdict, fields, make_dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import yaml
from tyro import cli, conf
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from nanorl.config import Config
from nanorl.envs.episodes import can_reset
from nanorl.envs.rewards import names_a_model
from nanorl.errors import blame, require
from nanorl.io.files import import_file, load_function
from nanorl.io.terminal import HIDDEN, hidden_url
from nanorl.lora import LORA_RATE
from nanorl.run import Algorithm
from nanorl.text.formats import format_of

GROUPS = {group.__name__.lower(): group for group in reversed(Config.__bases__)}
TYPES = {field.name: field.type for group in GROUPS.values() for field in fields(group)}
DERIVED: tuple = ("lr", "warmup", "max_len", "max_new_tokens", "balance", "date")  # see defaults.py
DERIVED += ("micro_tokens", "recompute", "decode_rows")  # and memory.py
CHANGED = ("base_lr", "batch_size", "reward_clip")  # defaults that a release has changed. A resumed run keeps its own
RATES = {"lr", "base_lr"}
HELP = {"-h", "--help"}
PATHS = "out model base teacher tokenizer data eval_data chat_template tokenize_fn reward env".split()

# ── The command line ──


def words_by_flag(args: list[str], types: dict, positional: str = "") -> dict:
    """The words after each flag. Repeating a list's flag extends the list. Any other word is the `positional`'s."""
    given, name = dict[str, Any](), positional
    for word in args:
        if flag := re.fullmatch(r"(?s)--([\w-]+)(?:=(.*))?", word):
            name, word = flag[1].replace("-", "_"), flag[2]
            if name.startswith("no_") and name not in types and types.get(name[3:]) is bool:
                name, word = name[3:], "False"
            require(name in types, f"--{flag[1]}: there is no such flag. See --help")
            word = word or "True" if types[name] is bool else word
            given[name] = given.get(name, []) if get_origin(types[name]) is tuple else []
        if word is not None:
            require(name, f"{word!r} follows no flag that takes it. A value with spaces needs quotes")
            given.setdefault(name, []).append(None if word == "None" and NoneType in get_args(types[name]) else word)
            name = name if get_origin(types[name]) is tuple else positional
    return given


def show_help(kind: Any, **options: Any) -> None:
    """Print the help that tyro makes of a dataclass's docstrings, and exit. A dict is one word of YAML."""
    word: Any = PrimitiveConstructorSpec(1, "YAML", str, lambda _: True, lambda value: [str(value)])
    (registry := ConstructorRegistry()).primitive_rule(lambda info: word if info.type is dict else None)
    cli(kind, args=["--help"], config=(conf.OmitArgPrefixes,), registry=registry, **options)


def given_flags(kind: Any, args: list[str], positional: str = "", inherited: Container[str] = ()) -> dict:
    """The values that `args` give to a dataclass's own fields, and to those that are `inherited`."""
    types = {n: hint for n, hint in get_type_hints(kind).items() if n in kind.__annotations__ or n in inherited}
    if set(args) & HELP:
        hidden = [(f.name, Annotated[f.type, conf.Suppress], f.default) for f in fields(kind) if f.name not in types]
        show_help(make_dataclass("Flags", hidden, bases=(kind,), frozen=True, kw_only=True), description=kind.__doc__)
    given = with_types(words_by_flag(args, types, positional), types)
    missing = [name for name in types if name not in given and not hasattr(kind, name)]
    require(not missing, f"no {' or '.join(missing)} is given. See --help")
    return given


def with_automatic(group: type, cfg: Config) -> type:
    """A group of flags, whose help gives no number for a default that will follow the model or the GPU."""
    hint, names = conf.arg(help_behavior_hint="(default: automatic)"), set(DERIVED) & set(cfg.automatic)
    marked = [(f.name, Annotated[f.type, hint], f.default) for f in fields(group) if f.name in names]
    return make_dataclass("Group", marked, bases=(group,), namespace={"__doc__": group.__doc__}, frozen=True)


def configure(args: list[str], algorithms: dict[str, Algorithm]) -> Config:
    """The settings of train.py's command. Its help shows each group of flags with the chosen algorithm's defaults."""
    own = own_flags(algorithms)
    cfg = resolve(words_by_flag([arg for arg in args if arg not in HELP], TYPES | flag_types(own)), algorithms)
    if set(args) & HELP:
        fork = make_dataclass("Fork", flag_types(own).items(), namespace={"__doc__": "Flags that algorithms add."})
        groups = {name: with_automatic(group, cfg) for name, group in GROUPS.items()} | ({"fork": fork} if own else {})
        values = own | without_secrets(vars(cfg))
        kind = make_dataclass("Flags", groups.items())
        default = kind(*(group(**{f.name: values[f.name] for f in fields(group)}) for group in groups.values()))
        show_help(kind, default=default, description="Train a language model.")
    return cfg


# ── Values ──


def as_list(value: Any) -> list:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | dict) else [value]


def as_mapping(text: str) -> dict:
    with blame(repr(text), yaml.YAMLError):
        value = yaml.safe_load(text)
    named = isinstance(value, dict) and all(isinstance(key, str) and ":" not in key for key in value)
    require(named, f"{text!r} must be a mapping, such as '{{name: value}}', with a space after each colon")
    return json.loads(json.dumps(value, default=str))  # a date stays text


def as_type(value: Any, kind: Any) -> Any:
    """A word, a list of words or a Python value, as the type `kind` of a setting."""
    kind, *others = get_args(kind) if isinstance(kind, UnionType) else [kind]
    if get_origin(kind) is tuple:
        return tuple(as_type(item, get_args(kind)[0]) for item in as_list(value))
    require(len(items := as_list(value)) == 1, f"it takes one value, not {len(items)}")
    value, word = items[0], str(items[0])
    if NoneType in others and (value is None or word == "None" and kind is not str):
        return None
    if kind is dict:
        return json.loads(json.dumps(value)) if isinstance(value, dict) else as_mapping(word)
    if kind is bool:
        require(word in ("True", "False"), "it must be true or false")
        return word == "True"
    require(not isinstance(value, bool | dict), f"it cannot be {word}")
    if get_origin(kind) is Literal:
        require(word in get_args(kind), f"{word!r} is not one of {', '.join(get_args(kind))}")
        return word
    return kind(word)


def with_types(values: dict, types: dict) -> dict:
    typed = {}
    for name, value in values.items():
        with blame("--" + name.replace("_", "-"), ValueError, TypeError):
            require(name in types, "there is no such flag")
            typed[name] = as_type(value, types[name])
    return typed


def read_yaml(path: str, types: dict) -> dict:
    """The file's settings. YAML's own types are not used, since to YAML 007 is 7, and 3e-6 is text."""
    root, values = yaml.compose(Path(path).read_bytes()), dict[str, Any]()
    require(root is None or isinstance(root, yaml.MappingNode), "expected lines of `name: value`")
    for key, node in root.value if root else []:
        name, line = str(key.value).replace("-", "_"), f"line {key.start_mark.line + 1}"
        require(name in types and name != "config", f"{line}: unknown key {key.value!r}")
        require(name not in values, f"{line}: {key.value!r} is given twice")
        optional = NoneType in get_args(types[name])
        if node.tag.endswith(":null") or optional and node.value == "None" and not node.style:
            require(node.value and optional, f"{line}: {key.value} has no value")
            values[name] = None
        elif node.tag.endswith(":bool") and types[name] is bool:
            values[name] = yaml.SafeLoader.bool_values[node.value.lower()]
        elif dict in get_args(types[name]):
            values[name] = yaml.serialize(node)
        else:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            require(all(isinstance(item, yaml.ScalarNode) for item in items), f"{line}: {key.value} must not be nested")
            values[name] = [i.value.replace(".inf", "inf") if i.tag.endswith(":float") else i.value for i in items]
    return {name: value for name, value in values.items() if value is not None}  # null leaves the default


# ── The Config ──


def own_flags(algorithms: dict[str, Algorithm]) -> dict:
    """The flags that the algorithms add, with their defaults."""
    flags = {name: value for algo in algorithms.values() for name, value in algo.flags.items()}
    for name in (name for algo in algorithms.values() for name in algo.defaults):
        require(name in TYPES, f"defaults: there is no flag {name!r}. A new one goes in `flags`")
    for name, value in flags.items():
        require(name not in TYPES, f"flags: {name!r} exists already. Its value goes in `defaults`")
        typed = type(value) in (bool, int, float, str, tuple)
        require(typed, f"flags: the default of {name!r} must be a bool, a number, a string or a tuple")
    return flags


def flag_types(flags: dict) -> dict:
    """Each of an algorithm's own flags has the type of its default."""

    def kind(value: Any) -> Any:
        return GenericAlias(tuple, (type(value[0]) if value else str, ...)) if type(value) is tuple else type(value)

    return {name: kind(value) for name, value in flags.items()}


def config_of(values: dict) -> Config:
    """A Config, or a subclass that also has algorithms' own flags."""
    own = tuple(sorted(values.keys() - vars(Config())))
    return (config_class(own) if own else Config)(**values)


@cache
def config_class(own: tuple[str, ...]) -> type:
    """Pickle cannot find this class by name, so it is told to call `config_of`."""
    methods = {"__reduce__": lambda cfg: (config_of, (vars(cfg),))}
    return make_dataclass("Config", own, bases=(Config,), namespace=methods, frozen=True, kw_only=True)


def resolve(given: dict, algorithms: dict[str, Algorithm], functions: dict | None = None) -> Config:
    """The Config for the `given` values, the file that they name, and the algorithm's defaults.

    `functions` are those that a program passed, by their specs.
    """
    types, file = TYPES | flag_types(own_flags(algorithms)), {}
    import_file.cache_clear()  # each run imports the user's files anew, so they remember nothing of an earlier one
    if path := with_types({"config": given.get("config")}, TYPES)["config"]:
        with blame(path, yaml.YAMLError):
            file = read_yaml(os.path.expanduser(path), types)
            with_types({name: file[name] for name in file if name in TYPES}, TYPES)  # so that an error names the file
    name = with_types({"algo": (file | given).get("algo", Config.algo)}, TYPES)["algo"]
    require(name in algorithms, f"--algo {name} is unknown; choose from {', '.join(algorithms)}")
    algo = algorithms[name]
    if given.get("epochs") not in (None, [None]) and "steps" in file:
        file["steps"] = None  # the flag --epochs beats the file's steps
    if RATES & given.keys():  # and either rate beats both of the file's
        file = {name: value for name, value in file.items() if name not in RATES}
    chosen = with_types(file | given, types | flag_types(algo.flags))
    require(RATES - chosen.keys(), "--lr is the learning rate itself, so it does not go with --base-lr")
    require(chosen.get("data") or "data" not in given, "--data names no file")

    defaults = algo.defaults | algo.flags
    if "lr" in defaults and chosen.get("lora_rank"):
        defaults["lr"] *= LORA_RATE
    if fresh := chosen.get("model") == "tiny" or chosen.get("shape") is not None:
        defaults |= {"model": "tiny", "lr": 1e-3}
    if "base_lr" in chosen:
        defaults.pop("lr", None)
    env, built_in = chosen.get("env"), not chosen.get("data")
    if env and built_in:  # the environment may make its own problems
        built_in = not can_reset((functions or {}).get(env) or load_function(expand_home(env)), {})
    if not built_in or chosen.get("epochs"):
        defaults.pop("steps", None)  # the table's are for the built-in task
    if built_in:
        defaults |= {"reward": () if env else ("task",), "max_new_tokens": 32 if fresh else 20}
    values, fixed = defaults | chosen, chosen.keys() | defaults.keys() - {*CHANGED, "max_len"}
    values["automatic"] = tuple(name for name in DERIVED + CHANGED if name not in fixed)
    values |= {name: expand_home(values[name]) for name in PATHS if values.get(name)}
    if shape := values.get("shape"):  # to YAML, 1e-6 is text
        values["shape"] = {k: float(v) if re.fullmatch(r"[\d.]+e[-+]?\d+", str(v)) else v for k, v in shape.items()}
    return config_of(values)


def expand_home(value: Any) -> Any:
    """A shell puts the home folder in place of ~, but nothing does in a YAML file or a call."""
    return tuple(map(expand_home, value)) if isinstance(value, tuple) else os.path.expanduser(value)


def settings(cfg: Config) -> dict:
    """The settings that repeat the run, as plain data."""
    values = {k: v for k, v in asdict(cfg).items() if k not in ("config", "out", "dry_run", "truncates")}
    return without_secrets({name: list(value) if isinstance(value, tuple) else value for name, value in values.items()})


def without_secrets(values: dict) -> dict:
    """The settings as they may be shown and saved."""
    return values | ({"rollout_url": hidden_url(url)} if (url := values.get("rollout_url")) else {})


# ── Checks ──

POSITIVE = "batch_size group_size max_new_tokens passes minibatches micro_tokens decode_rows epochs grad_clip "
POSITIVE += "kd_temperature cispo_cap max_drift max_gap rollout_timeout top_p max_turns reward_workers"


def check_values(cfg: Config) -> None:
    for name in TYPES:
        flag, value = name.replace("_", "-"), getattr(cfg, name)
        if type(value) in (int, float) and name != "top_k":
            require(value > 0 or name not in POSITIVE.split(), f"--{flag} must be above 0, not {value}")
            require(value >= 0, f"--{flag} must be at least 0, not {value}")
            require(value < 2**32 or name in ("max_drift", "max_gap", "grad_clip"), f"--{flag} is too large: {value}")
    require(cfg.max_len >= 2, "--max-len must be at least 2")
    for name in ("alpha", "kd_reverse", "top_p", "lr_floor", "eval_share"):
        require(getattr(cfg, name) <= 1, f"--{name.replace('_', '-')} must be at most 1")
    require(cfg.clip_low <= 1 <= cfg.clip_high, "--clip-low and --clip-high bound a ratio, so 1 must lie between them")
    require(not 0 < cfg.sampler_cap < 1, "--sampler-cap bounds a ratio near 1, so it must be at least 1, or 0 for off")
    require(cfg.model == "tiny" or not (cfg.shape or cfg.tokenizer), "--shape and --tokenizer need --model tiny")
    require((cfg.rollout != "torch") == bool(cfg.rollout_url), "--rollout sglang or vllm goes with --rollout-url")
    require(HIDDEN not in f"{cfg.rollout_url}", "--rollout-url: its secrets are never saved, so give the flag again")
    require(cfg.lora_targets, "--lora-targets needs at least one name")
    for path in [*cfg.data, *cfg.eval_data]:
        found = Path(path).exists() or format_of(path) == "dataset"
        require(found or cfg.cache_tag, f"{path}: no such file")  # a pinned cache needs no file
    require(cfg.temperature > 0 or not cfg.eval_samples, "--eval-samples needs a --temperature above 0")
    if weights := cfg.data_weights:
        require(len(weights) == len(cfg.data), f"--data-weights needs one number for each --data: {len(cfg.data)}")
        require(min(weights) >= 0 and 0 < sum(weights) < math.inf, "--data-weights must be 0 or more, and not all 0")
    one_each = len(cfg.reward_weights) in (0, len(cfg.reward)) and math.isfinite(sum(cfg.reward_weights))
    require(one_each, f"--reward-weights needs one finite number for each --reward: {len(cfg.reward)}")
    require(cfg.data or not cfg.columns, "--columns needs --data")
    with blame("--date", ValueError):
        datetime.fromisoformat(cfg.date or "2026-01-31")
    with blame("--system is not UTF-8", UnicodeError):
        f"{cfg.system}".encode()


def check_flags(cfg: Config, algo: Algorithm) -> None:
    """Refuse a run that lacks what the algorithm needs, or names a model or a function that would go unused."""
    name = f"--algo {cfg.algo}"
    require(cfg.teacher or not algo.teacher, f"{name} needs --teacher")
    require(algo.teacher or not cfg.teacher, f"{name} does not use --teacher")
    require(cfg.reward or cfg.env or not algo.rewards, f"{name} on your own data needs --reward or --env")
    require(any(cfg.reward_weights or [1]) or cfg.env or not algo.rewards, "--reward-weights must not all be 0")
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


def ignored_flags(cfg: Config, algo: Algorithm, experts: bool, chats: bool, exempt: Iterable[str]) -> list[str]:
    """Flags that were changed and have no effect. An algorithm says that it reads one by naming it in `defaults`."""
    read_if = {
        "beta": algo.reference,
        "loss sampler_cap": algo.rewards,
        "clip_low clip_high": algo.rewards and cfg.loss == "grpo",
        "cispo_cap": algo.rewards and cfg.loss == "cispo",
        "alpha kd_temperature kd_reverse": algo.teacher,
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
    changed = [name for name in unread if given[name] != usual[name] and name not in [*algo.defaults, *exempt]]
    of_others = [name for name in given if name not in usual and name not in algo.flags]
    return ["--" + name.replace("_", "-") for name in changed + of_others]
