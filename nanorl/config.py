"""Every setting, and how it gets its value: a flag beats the YAML file, which beats the algorithm's default."""

import io
import json
import os
import re
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import asdict, dataclass, field, fields, make_dataclass
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, Literal

import tyro
import yaml

from nanorl.errors import UserError, blame, require
from nanorl.formats import format_of
from nanorl.terminal import HIDDEN, hidden_url


def yaml_word(read: Callable[[str], dict]) -> Any:
    """A dict on the command line is one word of YAML."""
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="YAML",
        instance_from_str=lambda words: read(words[0]),
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [str(value)],
    )


Shape = Annotated[dict, yaml_word(lambda text: read_shape(text))]
Mapping = Annotated[dict, yaml_word(lambda text: read_mapping(text))]


@dataclass(frozen=True)
class Job:
    """What to train, and where it goes."""

    algo: str = "sft"
    """pretrain, sft, dpo, reward, grpo, ppo, distill or distill-on-policy. `--algo X --help` shows X's defaults."""
    config: str | None = None
    """A YAML file whose keys are the names of these flags."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hub NAME or NAME@REVISION; the folder of a model, run, checkpoint or adapter; or `tiny`, a fresh model."""
    shape: Shape | None = None
    """Train a fresh model with these config.json values, such as '{hidden_size: 256, num_experts: 4}'."""
    tokenizer: str | None = None
    """A fresh model's tokenizer: a Hub id or a folder. By default, bytes."""
    out: str | None = None
    """The run's folder; one that holds a checkpoint is resumed. By default, a new one under runs/."""
    save_every: int = 200
    """Steps between checkpoints, or 15 minutes if that is sooner. 0 saves only when the run ends or stops."""
    eval_every: int = 0
    """Steps between evaluations. There is always one before the first step and one after the last."""
    eval_samples: int = field(default=0, kw_only=True)
    """Also sample this many answers to each held-out prompt, and log pass@k."""
    keep_best: str | None = field(default=None, kw_only=True)
    """Keep OUT/best, the model with the best value of this metric, such as eval/accuracy or eval/loss."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    dry_run: bool = False
    """Show what would be trained and the memory that it needs, and stop."""


@dataclass(frozen=True)
class Data:
    """Without --data, the built-in task is used."""

    data: tuple[str, ...] = ()
    """JSONL, Parquet, CSV, TSV or text files, or data sets of the Hub as OWNER/NAME:CONFIG:SPLIT."""
    eval_data: tuple[str, ...] = ()
    """Held-out files or data sets."""
    eval_share: float = field(default=0.0, kw_only=True)
    """Without --eval-data, hold out this share at the end of each file."""
    columns: Mapping | None = field(default=None, kw_only=True)
    """Keys to fill from a row's own, such as '{question: problem, answer: reward_model.ground_truth}'."""
    chat_template: str | None = field(default=None, kw_only=True)
    """A Jinja file in place of the model's template. The export carries it."""
    template_args: Mapping | None = field(default=None, kw_only=True)
    """For the template, such as '{enable_thinking: false}'. A row's chat_template_kwargs win."""
    system: str | None = field(default=None, kw_only=True)
    """The system message of rows that have none."""
    special_tokens: bool = field(default=False, kw_only=True)
    """Special tokens that the data spells out are those tokens, not text."""
    max_len: int = 1024
    """The longest sample, in tokens. Where replies are sampled, the longest context that one may start from."""
    tokenize_fn: str | None = None
    """FILE.py:fn, where fn(row, tokenizer) returns input_ids and labels."""
    cache_dir: str = "~/.cache/nanorl"
    """Where encoded data is kept."""
    cache_tag: str | None = None
    """With the same tag and path, reuse the encoded data whatever has changed."""


@dataclass(frozen=True)
class Training:
    """The optimiser, AdamW, and its cosine schedule."""

    steps: int | None = None
    """Wins over --epochs, and wraps around the data."""
    epochs: float | None = None
    """By default, one."""
    batch_size: int = 8
    """Samples, pairs or prompts a step, over all ranks."""
    lr: float = 2e-5
    """The peak rate. The default is ten times larger with LoRA, and 1e-3 for a fresh model."""
    lr_floor: float = field(default=0.1, kw_only=True)
    """The share of --lr at which the cosine ends. 1 is a constant rate."""
    warmup: int = 0
    """Steps over which the rate rises."""
    weight_decay: float = 0.0
    grad_clip: float = 1.0
    """The largest gradient norm."""
    seed: int = 0
    lora_rank: int = 0
    """Above 0, train a LoRA adapter of this rank in place of the weights."""
    lora_targets: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    """The projections that get an adapter."""


@dataclass(frozen=True)
class Losses:
    """The weights and bounds in the formulas."""

    beta: float = 0.0
    """DPO's β, or the weight of RL's KL to the starting policy."""
    loss: Literal["grpo", "cispo"] = "grpo"
    """RL's policy loss."""
    clip_low: float = 0.8
    """`--loss grpo` clips the probability ratio: its lower bound."""
    clip_high: float = 1.2
    """Its upper bound."""
    cispo_cap: float = 5.0
    """`--loss cispo` caps the ratio at this."""
    sampler_cap: float = field(default=2.0, kw_only=True)
    """RL weights a token by its probability in the trainer over that in the sampler, up to this. 0 is off."""
    teacher: str | None = None
    """Distillation's teacher: a Hub id or a folder."""
    alpha: float = 0.5
    """Distillation's loss is α·cross-entropy + (1 - α)·KL."""
    kd_temperature: float = 1.5
    """The temperature of that KL."""
    balance: float = 5e-4
    """The weight of a mixture of experts' balance term."""


@dataclass(frozen=True)
class Rollouts:
    """Sampling replies and learning from them."""

    reward: tuple[str, ...] = ()
    """Any of: task, number, math, style, a reward model's folder, FILE.py:fn. They add up."""
    reward_clip: float = field(default=3.0, kw_only=True)
    """A reward model's scores are clamped to ± this. 0 is off."""
    reward_workers: int | None = field(default=None, kw_only=True)
    """Calls of a reward or an environment in flight at once. By default 1, or 32 for `async def`."""
    env: str | None = field(default=None, kw_only=True)
    """FILE.py:make, where make(row) has step(reply) -> (next messages, reward, done)."""
    max_turns: int = field(default=8, kw_only=True)
    """The model's turns in an episode."""
    group_size: int = 6
    """Replies to each prompt."""
    max_new_tokens: int = 256
    """The longest reply, or turn of an episode."""
    temperature: float = 0.8
    top_k: int = 0
    """0 is off."""
    top_p: float = 1.0
    """1 is off."""
    passes: int = 1
    """Times that each rollout is trained on."""
    minibatches: int = 1
    """Updates in each pass."""
    max_drift: float | None = None
    """End a step's updates once the policy is this far, in KL, from the one that sampled."""
    critic_lr: float | None = None
    """The peak rate of PPO's critic. By default, --lr."""
    rollout: Literal["torch", "sglang", "vllm"] = "torch"
    """Who samples: this process, or a server."""
    rollout_url: str | None = None
    """The server's address."""
    rollout_timeout: float = 600.0
    """Seconds to wait for the server to start, and for each of its answers."""
    max_gap: float = 0.1
    """Stop when the server's log-probs are this far from the trainer's, on average."""


@dataclass(frozen=True)
class Hardware:
    """Speed and memory. Apart from rounding, these leave the result as it is."""

    dtype: Literal["auto", "float32", "bfloat16", "float16", "fp32", "bf16", "fp16"] = "auto"
    """The compute type; weights are trained in float32. auto is bfloat16 on CUDA, float32 on the CPU."""
    micro_tokens: int | None = None
    """Tokens in one forward pass. By default, 8192 on CUDA and 2048 on the CPU."""
    decode_rows: int = 256
    """Replies that are generated at once."""
    recompute: bool = False
    """Save memory by running each block again in the backward pass."""
    compile: Literal["auto", "on", "off"] = "auto"
    """torch.compile. auto is on for CUDA."""
    shard: bool = field(default=False, kw_only=True)
    """Save memory by splitting the master weights and the optimiser's state over the ranks."""


@dataclass(frozen=True)
class Config(Hardware, Rollouts, Losses, Training, Data, Job):
    """All settings, flat. The groups above are the sections of --help."""


GROUPS = {group.__name__.lower(): group for group in reversed(Config.__bases__)}
FORK = "Flags that rows of the table add."
POSITIVE = "batch_size group_size max_new_tokens passes minibatches micro_tokens decode_rows epochs grad_clip "
POSITIVE += "kd_temperature cispo_cap max_drift max_gap rollout_timeout top_p max_turns reward_workers"
PATHS = "out model teacher tokenizer data eval_data chat_template tokenize_fn reward env".split()


def parse_flags(kind: Any, args: list[str] | None, **options: Any) -> Any:
    """tyro.cli, with its boxed complaint reduced to one line."""
    try:
        with redirect_stderr(io.StringIO()) as complaint:
            return tyro.cli(kind, args=args, config=(tyro.conf.OmitArgPrefixes,), **options)
    except SystemExit as stop:
        if not stop.code:
            raise
        text = re.sub(r"\x1b\[[\d;]*m|╭.*|[│─╰╯]", " ", complaint.getvalue())
        raise UserError(re.split("Argument helptext|For full helptext", text)[0].strip()) from None


def as_fields(own: dict) -> list:
    """A fork's flags as the fields of a dataclass. Each has the type of its default."""

    def kind(value: Any) -> Any:
        return GenericAlias(tuple, (type(value[0]) if value else str, ...)) if type(value) is tuple else type(value)

    return [(name, kind(value), field(default=value)) for name, value in own.items()]


def parse_groups(args: list[str], defaults: dict, own: dict | None = None, lenient: bool = False) -> Config:
    """`own` has a fork's flags with their defaults. `lenient` passes over flags that are unknown."""
    groups = GROUPS | ({"fork": make_dataclass("Fork", as_fields(own), namespace={"__doc__": FORK})} if own else {})
    flags = make_dataclass("Flags", groups.items())
    default = flags(*(g(**{f.name: defaults.get(f.name, f.default) for f in fields(g)}) for g in groups.values()))
    parsed = parse_flags(
        flags, args, default=default, description="Train a language model.", return_unknown_args=lenient
    )
    sections = asdict(parsed[0] if lenient else parsed)
    return config_of({name: value for section in sections.values() for name, value in section.items()})


def config_of(values: dict) -> Config:
    """A Config, or a subclass that also has a fork's flags."""
    own = {name: value for name, value in values.items() if not hasattr(Config, name)}
    return (make_dataclass("Config", as_fields(own), bases=(Config,), frozen=True) if own else Config)(**values)


def read_mapping(text: str, flag: str = "") -> dict:
    with blame(flag or repr(text), yaml.YAMLError):
        value = yaml.safe_load(text)
    named = isinstance(value, dict) and all(isinstance(key, str) for key in value)
    spaced = named and not any(":" in key for key in value)
    require(spaced, f"{flag or repr(text)} must be a mapping, such as '{{name: value}}', with a space after each colon")
    return json.loads(json.dumps(value, default=str))  # a date stays text


def read_shape(text: str) -> dict:
    """To YAML, 1e-6 is a string."""
    shape = read_mapping(text, "--shape")
    return {k: float(v) if re.fullmatch(r"[\d.]+e[-+]?\d+", str(v)) else v for k, v in shape.items()}


def add_up(args: list[str], defaults: dict) -> list[str]:
    """`args`, in which a repeated flag that takes a list has all its values so far. The parser keeps the last."""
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


def yaml_flags(path: str, own: dict | None = None) -> list[str]:
    """A YAML file as the flags that it stands for, so that one parser reads and checks both."""
    root, flags, seen = yaml.compose(Path(path).read_bytes()), [], set()
    require(root is None or isinstance(root, yaml.MappingNode), "expected lines of `name: value`")
    defaults = {f.name: f.default for f in fields(Config) if f.name != "config"} | (own or {})
    for key, node in root.value if root else []:
        name = str(key.value).replace("-", "_")
        require(name in defaults, f"line {key.start_mark.line + 1}: unknown key {key.value!r}")
        require(name not in seen, f"line {key.start_mark.line + 1}: {key.value!r} is given twice")
        seen.add(name)
        flag = name.replace("_", "-")
        if node.tag.endswith(":null"):
            require(node.value and defaults[name] is None, f"line {key.start_mark.line + 1}: {key.value} has no value")
        elif isinstance(defaults[name], bool):
            require(node.tag.endswith(":bool"), f"{key.value} must be true or false")
            flags.append(f"--{flag}" if yaml.SafeLoader.bool_values[node.value.lower()] else f"--no-{flag}")
        elif name in ("shape", "columns", "template_args"):
            flags += [f"--{flag}", yaml.serialize(node)]
        else:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            require(all(isinstance(item, yaml.ScalarNode) for item in items), f"{key.value} must not be nested")
            words = [item.value.replace(".inf", "inf") if item.tag.endswith(":float") else item.value for item in items]
            flags += [f"--{flag}={words[0]}"] if name == "system" and len(words) == 1 else [f"--{flag}", *words]
    return flags


def parse_config(args: list[str], algorithms: dict[str, dict], flags: dict[str, dict] | None = None) -> Config:
    """`algorithms` gives each one's defaults and `flags` its own flags. A first reading finds which of them apply."""
    flags = flags or {}
    of_any_row = {name: value for own in flags.values() for name, value in own.items()}
    args = add_up(args, vars(Config()) | of_any_row)
    plain = [arg for arg in args if arg not in ("-h", "--help")]
    first, from_file = parse_groups(plain, {}, lenient=True), []
    if first.config:
        with blame(first.config, yaml.YAMLError):
            from_file = yaml_flags(at_home(first.config), of_any_row)
            parse_groups(from_file, {}, lenient=True)
        if first.epochs and "--steps" in from_file and first.steps is None:
            from_file += ["--steps", "None"]  # the flag --epochs beats the file's steps
        first = parse_groups(from_file + plain, {}, lenient=True)
    require(first.algo in algorithms, f"--algo {first.algo} is unknown; choose from {', '.join(algorithms)}")
    defaults = dict(algorithms[first.algo])
    defaults["lr"] = defaults.get("lr", Config.lr) * (10 if first.lora_rank else 1)
    if fresh := first.model == "tiny" or first.shape is not None:
        defaults |= {"model": "tiny", "lr": 1e-3}
    if first.data or first.epochs:
        defaults.pop("steps", None)  # the table's are for the built-in task
    if not first.data:
        defaults |= {"reward": () if first.env else ("task",), "max_new_tokens": 32 if fresh else 20}
    own = flags.get(first.algo, {})
    values = vars(parse_groups(from_file + args, defaults, of_any_row | own))
    untouched = [name for name, value in of_any_row.items() if name not in own and values[name] == value]
    values |= {name: at_home(values[name]) for name in PATHS}
    cfg = config_of({name: value for name, value in values.items() if name not in untouched})
    require(cfg.data or "--data" not in args, "--data names no file")
    check(cfg)
    return cfg


def at_home(value: Any) -> Any:
    """A shell puts the home folder in place of ~, but nothing does in a YAML file or a call."""
    return tuple(map(at_home, value)) if isinstance(value, tuple) else value and os.path.expanduser(value)


def check(cfg: Config) -> None:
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
        found = Path(path).is_file() or format_of(path) == "dataset"
        require(found or cfg.cache_tag, f"{path}: no such file")  # a pinned cache needs no file
    require(cfg.temperature > 0 or not cfg.eval_samples, "--eval-samples needs a --temperature above 0")
    require(cfg.data or not cfg.columns, "--columns needs --data")
    with blame("--system is not UTF-8", UnicodeError):
        f"{cfg.system}".encode()


def settings(cfg: Config) -> dict:
    """What repeats the run, as plain data."""
    values = {name: value for name, value in asdict(cfg).items() if name not in ("config", "out", "dry_run")}
    return public({name: list(value) if isinstance(value, tuple) else value for name, value in values.items()})


def public(values: dict) -> dict:
    """Settings that may be shown and saved."""
    return values | ({"rollout_url": hidden_url(url)} if (url := values.get("rollout_url")) else {})
