"""How settings get their values: a flag beats the YAML file, which beats the algorithm's default.

The command line, the file and `fit`'s arguments each give a dict of values, and `resolve` makes one Config of them.
"""

import io
import json
import os
import re
from collections.abc import Iterable
from contextlib import redirect_stderr
from dataclasses import asdict, field, fields, make_dataclass
from functools import cache
from pathlib import Path
from types import GenericAlias, NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

import tyro
import yaml
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec

from nanorl.config import Config
from nanorl.envs.episodes import can_reset
from nanorl.errors import UserError, require
from nanorl.io.files import load_function
from nanorl.io.terminal import blame, hidden_url
from nanorl.run import Algorithm

TYPES = {field.name: field.type for field in fields(Config)}
GROUPS = {group.__name__.lower(): group for group in reversed(Config.__bases__)}
PATHS = "out model base teacher tokenizer data eval_data chat_template tokenize_fn reward env".split()

# ── The command line ──


def parse_flags(kind: Any, args: list[str], **options: Any) -> Any:
    """tyro.cli, with its boxed error reduced to one line. A dict is one word of YAML."""
    word = PrimitiveConstructorSpec(1, "YAML", lambda words: as_mapping(words[0]), lambda _: True, lambda v: [str(v)])
    (registry := ConstructorRegistry()).primitive_rule(lambda info: word if info.type is dict else None)
    try:
        with redirect_stderr(io.StringIO()) as complaint:
            return tyro.cli(kind, args=args, config=(tyro.conf.OmitArgPrefixes,), registry=registry, **options)
    except SystemExit as stop:
        if not stop.code:
            raise
        text = re.sub(r"\x1b\[[\d;]*m|╭.*|[│─╰╯]", " ", complaint.getvalue())
        raise UserError(re.split("Argument helptext|For full helptext", text)[0].strip()) from None


def join_repeats(args: list[str], defaults: dict) -> list[str]:
    """`args`, with each repeat of a list flag given the earlier values too, since tyro keeps only the last."""
    result: list[str] = []
    lists: dict[str, list[str]] = {name: [] for name, value in defaults.items() if isinstance(value, tuple)}
    values = None
    for word in args:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            if (values := lists.get(flag[2:].replace("-", "_"))) is not None:
                values += [value] * bool(equals)
                result += [flag, *values]
                continue
        elif values is not None:
            values.append(word)
        result.append(word)
    return result


def given_flags(kind: Any, args: list[str]) -> dict:
    """The values of those fields of the dataclass `kind` that `args` name."""
    values = vars(parse_flags(kind, join_repeats(args, {field.name: field.default for field in fields(kind)})))
    named = {word.partition("=")[0].replace("-", "_") for word in args}
    return {name: value for name, value in values.items() if named & {f"__{name}", f"__no_{name}"}}


def configure(args: list[str], algorithms: dict[str, Algorithm]) -> Config:
    """The settings of a command. Rows may give one flag different types, so theirs are words until `resolve`."""
    own = own_flags(algorithms)
    words = {name: {bool: False, tuple: ()}.get(type(value), "") for name, value in own.items()}
    plain = [arg for arg in args if arg not in ("-h", "--help")]
    kind = make_dataclass("Flags", typed_fields(words), bases=(Config,), frozen=True)
    cfg = resolve(given_flags(kind, plain), algorithms)
    if plain != args:  # show each group of flags with this algorithm's defaults
        rows = make_dataclass("Fork", typed_fields(own), namespace={"__doc__": "Flags that rows of the table add."})
        groups, values = GROUPS | ({"fork": rows} if own else {}), own | without_secrets(vars(cfg))
        kind = make_dataclass("Flags", groups.items())
        default = kind(*(group(**{f.name: values[f.name] for f in fields(group)}) for group in groups.values()))
        parse_flags(kind, ["--help"], default=default, description="Train a language model.")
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
        if node.tag.endswith(":null"):
            require(node.value and NoneType in get_args(types[name]), f"{line}: {key.value} has no value")
            values[name] = None
        elif node.value == "None" and not node.style and NoneType in get_args(types[name]):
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
    """The flags that the rows of the table add, with their defaults."""
    return {name: value for row in algorithms.values() for name, value in row.flags.items()}


def types_of(flags: dict) -> dict:
    """Each of a row's own flags has the type of its default."""

    def kind(value: Any) -> Any:
        return GenericAlias(tuple, (type(value[0]) if value else str, ...)) if type(value) is tuple else type(value)

    return {name: kind(value) for name, value in flags.items()}


def typed_fields(flags: dict) -> list:
    """A row's own flags as the fields of a dataclass."""
    return [(name, kind, field(default=flags[name])) for name, kind in types_of(flags).items()]


def config_of(values: dict) -> Config:
    """A Config, or a subclass that also has rows' own flags."""
    own = tuple(sorted(values.keys() - TYPES))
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
    types, file = TYPES | types_of(own_flags(algorithms)), {}
    if path := given.get("config"):
        with blame(path, yaml.YAMLError):
            file = read_yaml(os.path.expanduser(path), types)
            with_types({name: file[name] for name in file if name in TYPES}, TYPES)  # so that an error names the file
    algo = as_type((file | given).get("algo", Config.algo), str)
    require(algo in algorithms, f"--algo {algo} is unknown; choose from {', '.join(algorithms)}")
    row = algorithms[algo]
    if given.get("epochs") and "steps" in file:
        file["steps"] = None  # the flag --epochs beats the file's steps
    chosen = with_types(file | given, types | types_of(row.flags))
    require(chosen.get("data") or "data" not in given, "--data names no file")

    defaults = row.defaults | row.flags
    defaults["lr"] = defaults.get("lr", Config.lr) * (10 if chosen.get("lora_rank") else 1)
    if fresh := chosen.get("model") == "tiny" or chosen.get("shape") is not None:
        defaults |= {"model": "tiny", "lr": 1e-3}
    env, built_in = chosen.get("env"), not chosen.get("data")
    if env and built_in:  # the environment may make its own problems
        built_in = not can_reset((functions or {}).get(env) or load_function(expand_home(env)), {})
    if not built_in or chosen.get("epochs"):
        defaults.pop("steps", None)  # the table's are for the built-in task
    if built_in:
        defaults |= {"reward": () if env else ("task",), "max_new_tokens": 32 if fresh else 20}
    values = defaults | chosen
    values |= {name: expand_home(values[name]) for name in PATHS if values.get(name)}
    if shape := values.get("shape"):
        values["shape"] = with_floats(shape)
    return config_of(values)


def with_floats(shape: dict) -> dict:
    """To YAML, 1e-6 is text."""
    return {k: float(v) if re.fullmatch(r"[\d.]+e[-+]?\d+", str(v)) else v for k, v in shape.items()}


def expand_home(value: Any) -> Any:
    """A shell puts the home folder in place of ~, but nothing does in a YAML file or a call."""
    return tuple(map(expand_home, value)) if isinstance(value, tuple) else os.path.expanduser(value)


def settings(cfg: Config) -> dict:
    """The settings that repeat the run, as plain data."""
    values = {name: value for name, value in asdict(cfg).items() if name not in ("config", "out", "dry_run")}
    return without_secrets({name: list(value) if isinstance(value, tuple) else value for name, value in values.items()})


def without_secrets(values: dict) -> dict:
    """The settings as they may be shown and saved."""
    return values | ({"rollout_url": hidden_url(url)} if (url := values.get("rollout_url")) else {})
