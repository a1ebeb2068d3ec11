"""Models in and out: a Hugging Face folder, a fresh model, or an adapter or a checkpoint on top of one."""

import hashlib
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import safe_open
from torch import Tensor

from nanorl.bridge.module import bridge_of, load_, to_ours, to_stored, to_theirs
from nanorl.bridge.ways import choose_way_
from nanorl.compute import Compute
from nanorl.errors import UserError, blame, require
from nanorl.io.files import bytes_of, digest, read_json, read_tensors, write_json, write_tensors
from nanorl.io.terminal import EXPECTED, say, waiting_for
from nanorl.model import EMBEDDING, Arch, Params
from nanorl.optim import split_critic
from nanorl.sharding import placed
from nanorl.text.tokenizer import FILES, Tokenizer, read_tokenizer, train_tokenizer, with_template, write_tokenizer
from nanorl.weights import adapters, configs
from nanorl.weights.checkpoints import checkpoints, file_name, is_checkpoint, read_description, read_params, step_of
from nanorl.weights.lazy import lazily

Origins = dict[str, str]  # what each model's name resolved to when it was first used: NAME@COMMIT, or an absolute path
WEIGHTS = ["model*.safetensors", "model.safetensors.index.json"]
TINY: dict = dict(hidden_size=64, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4)
TINY |= dict(num_key_value_heads=2, tie_word_embeddings=True, rope_theta=10000.0, rms_norm_eps=1e-6)
TINY |= dict(max_position_embeddings=32768)
SHAPE_KEYS = {*TINY, "model_type", "vocab_size", "head_dim", "attention_bias"}
SHAPE_KEYS |= {"num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"}


@dataclass(frozen=True)
class ModelSpec:
    """Everything about a model except its weights."""

    config: dict  # config.json
    arch: Arch
    tokenizer: Tokenizer
    generation: dict  # generation_config.json. Only its end tokens are used; the rest is passed on
    name: str | None  # as the user gave it; None for a fresh model
    origin: str | None = None  # NAME@COMMIT or an absolute path
    base: "ModelSpec | None" = None  # what an adapter or a checkpoint goes on top of

    @property
    def text_config(self) -> dict:
        return configs.text_config(self.config, self.arch)

    @property
    def context(self) -> int:
        """The most tokens in a sequence. With LongRoPE, one over the original context would change its whole batch."""
        rope = configs.rope_settings(self.text_config)
        original = "long_factor" in rope and rope.get("original_max_position_embeddings")
        return original or rope.get("max_position_embeddings", 2**31)


# ── Opening a model, without its weights ──


def open_model(name: str, origins: Origins | None = None, impl: str = "auto", base: str | None = None) -> ModelSpec:
    """`origins` records the commit or path of each name, so that a later push to the Hub does not change the run.

    `impl` and `base` are --model-impl and --base.
    """
    origins = {} if origins is None else origins
    patterns = [*FILES, "config.json", "generation_config.json", adapters.CONFIG, adapters.WEIGHTS]
    folder = locate(name, patterns, origins)
    adapter = (folder / adapters.CONFIG).exists() and not is_checkpoint(folder)
    require(adapter or not base, f"--base is for an adapter, and {name} is none")
    if not adapter and not is_checkpoint(folder):
        return open_folder(folder, name, origins[name], impl)
    with blame(name, KeyError, RecursionError):
        under, tensors = adapter_base(name, origins, impl, base) if adapter else checkpoint_base(folder, impl)
    config, tokenizer = dict(under.config), under.tokenizer
    if "score.weight" in tensors:
        config["architectures"] = [configs.class_name(config, under.arch, classifier=True)]
    if adapter and adapters.unties(tensors):
        config = configs.with_settings(config, tie_word_embeddings=False)
    if adapter and EMBEDDING in tensors:  # it may have added tokens
        config = configs.with_settings(config, vocab_size=len(tensors[EMBEDDING]))
    if (folder / "tokenizer.json").exists():
        tokenizer = tokenizer_for(folder, configs.text_config(config, under.arch), under.generation)
    elif not adapter and (template := read_description(folder).get("exported_template")):
        tokenizer = replace(tokenizer, template=template)
    return ModelSpec(config, under.arch, tokenizer, under.generation, name, origins[name], under)


def open_folder(folder: Path, name: str, origin: str, impl: str) -> ModelSpec:
    config = read_json(folder / "config.json")
    with blame(f"{name}: config.json", KeyError, TypeError):
        arch = configs.choose_arch(config, impl)
    generation = read_json(path) if (path := folder / "generation_config.json").exists() else {}
    with blame(name):
        tokenizer = tokenizer_for(folder, configs.text_config(config, arch), generation)
    return ModelSpec(config, arch, tokenizer, generation, name, origin)


def end_ids(config: dict) -> list[int]:
    return [id for id in np.ravel(config.get("eos_token_id", [])).tolist() if id is not None]


def tokenizer_for(folder: Path, config: dict, generation: dict) -> Tokenizer:
    tokenizer = read_tokenizer(folder, config["vocab_size"])
    require(tokenizer.size <= config["vocab_size"], "the tokenizer has more tokens than the model")
    if "eos_token" not in tokenizer.named and end_ids(config):  # GPT-2's files leave it to the tokenizer's class
        named = tokenizer.config | {"eos_token": tokenizer.backend.id_to_token(end_ids(config)[0])}
        tokenizer = with_template(replace(tokenizer, config=named), tokenizer.template, tokenizer.note)
    return replace(tokenizer, extra_stops=(*end_ids(generation), *end_ids(config)), pad=config.get("pad_token_id"))


def adapter_base(name: str, origins: Origins, impl: str, base: str | None) -> tuple[ModelSpec, Params]:
    """`base`, or the model in the adapter's own folder, or else the one that it names. Also the adapter's tensors."""
    folder = locate(name, WEIGHTS, origins)
    config, tensors = adapters.read_adapter(folder)
    named, revision = config.get("base_model_name_or_path") or "", config.get("revision")
    named = f"{named}@{revision}" if revision and not Path(named).is_dir() else named
    try:
        if not base and any(folder.glob(WEIGHTS[0])):
            source = open_folder(folder, name, origins[name], impl)
        else:
            require(base or named, f"{adapters.CONFIG} has no base_model_name_or_path")
            source = open_model(base or named, origins, impl)
    except UserError as error:
        raise UserError(f"{error}. --base gives an adapter another base, such as the unquantized model") from error
    return source, in_our_names(source, tensors)


def in_our_names(source: ModelSpec, adapter: Params) -> Params:
    """An adapter for a model with a vision tower may have been trained on its text model alone."""
    if not (bridge := bridge_of(source)):
        return adapter
    if "text_config" in source.config and any(name.startswith("model.layers.") for name in adapter):
        inside = next(path for path, part in bridge.module.named_modules() if part is bridge.decoder)
        adapter = {re.sub(r"^model\b", inside, name): tensor for name, tensor in adapter.items()}
    return to_ours(bridge, adapter)


def checkpoint_base(folder: Path, impl: str = "auto") -> tuple[ModelSpec, Params]:
    """The model that the checkpoint's run started from, with that run's template. Also tensors, for their names."""
    saved = read_description(folder)
    cfg = saved["settings"]
    its = {name: at for name, at in saved["origins"].items() if on_hub(at) or Path(at).is_dir()}
    with blame("the model that it started from"):
        base = starting_model(cfg | ({} if impl == "auto" else {"model_impl": impl}), its)
    if saved["template"]:
        base = replace(base, tokenizer=with_template(base.tokenizer, saved["template"]))
    return base, split_critic(read_tensors(folder / file_name("params", 0, saved["parts"])))[0]


def starting_model(cfg: dict, origins: Origins) -> ModelSpec:
    """The model that a run with these settings starts from."""
    if cfg["model"] != "tiny":
        return open_model(cfg["model"], origins, cfg["model_impl"], cfg["base"])
    require(not cfg["base"], "--base is for an adapter, and a fresh model is none")
    source = fresh_model(cfg["shape"] or {}, cfg["tokenizer"], origins)
    return replace(source, arch=configs.choose_arch(source.config, cfg["model_impl"]))


def fresh_model(shape: dict, tokenizer_name: str | None = None, origins: Origins | None = None) -> ModelSpec:
    """A Qwen3, or with `num_experts` a Qwen3-MoE, whose config is TINY overruled by `shape`."""
    for key, value in shape.items():
        require(key in SHAPE_KEYS, f"--shape: unknown key {key!r}; the keys are {', '.join(sorted(SHAPE_KEYS))}")
        number = isinstance(value, bool) or isinstance(value, int | float) and value > 0
        require(number or key == "model_type", f"--shape: {key} must be a positive number, true or false")
    tokenizer = train_tokenizer()
    if tokenizer_name:
        folder = locate(tokenizer_name, FILES, origins)
        tokenizer = checkpoint_base(folder)[0].tokenizer if is_checkpoint(folder) else read_tokenizer(folder)
    config: dict = {**TINY, "model_type": "qwen3", "vocab_size": tokenizer.size} | shape
    if "num_experts" in shape:
        config |= dict(model_type="qwen3_moe", num_experts_per_tok=1, moe_intermediate_size=config["intermediate_size"])
    config |= {"head_dim": config["hidden_size"] // config["num_attention_heads"]} | shape
    require("num_experts" not in shape or config["model_type"] == "qwen3_moe", "--shape: only qwen3_moe has experts")
    require(tokenizer.size <= config["vocab_size"], f"--shape: vocab_size is below the tokenizer's {tokenizer.size}")
    with blame("--shape", KeyError, TypeError):
        return ModelSpec(config, configs.read_arch(config), tokenizer, {}, None)


# ── Its weights ──


def folder_weights(folder: Path) -> Params:
    sharded = not (folder / "model.safetensors").exists() and (folder / "model.safetensors.index.json").exists()
    index = read_json(folder / "model.safetensors.index.json")["weight_map"] if sharded else {"": "model.safetensors"}
    parts = [read_tensors(folder / file) for file in set(index.values())]
    return {name: tensor for part in parts for name, tensor in part.items() if not name.endswith(".inv_freq")}


def checkpoint_weights(folder: Path, base: ModelSpec) -> Params:
    """The policy. Under LoRA it is merged into the starting model, which must not have changed."""
    with blame(folder):
        saved = read_description(folder)
        params = split_critic(read_params(folder, saved))[0]
    lora, seed = saved["settings"]["lora_rank"], saved["settings"]["seed"]
    start = read_weights(base, seed) if lora or bridge_of(base) else {}  # a bridge needs the tensors that do not train
    if not lora:
        return params
    require(fingerprint(base, start) == saved["identity"]["model"], f"{folder} adapts {base.name}, which has changed")

    def merged(name: str) -> Tensor:
        its = {key: tensor for key, tensor in params.items() if key.startswith(name.removesuffix("weight"))}
        return adapters.merge({name: (start | its)[name].float()} | its, tuple(saved["token_ids"]))[name]

    return {name: lazily(merged, name) for name in [*start, *params.keys() & {"score.weight"}]}


def fingerprint(source: ModelSpec, weights: Params) -> str:
    """Identifies a model by its contents, wherever it is stored."""
    vocab = source.tokenizer.backend.get_vocab()
    vocab = {token: id for token, id in vocab.items() if token not in source.tokenizer.late}  # tokenizer.json's
    hashed = hashlib.sha256(digest([source.config, vocab, source.tokenizer.template]).encode())
    for name in sorted(weights) if source.name else []:  # a fresh model is its config and the seed
        hashed.update(bytes_of(weights[name]))
    return hashed.hexdigest()


def fresh_weights(config: dict, seed: int) -> Params:
    random = np.random.RandomState(seed)  # its numbers are the same in every version and on every machine

    def draw(state: tuple, name: str, shape: tuple) -> Tensor:
        random.set_state(state)
        values = random.normal(0, 0.02, shape) if len(shape) == 2 else np.full(shape, not name.endswith("bias"))
        return torch.from_numpy(values).float()

    return {name: lazily(draw, random.get_state(), name, size) for name, size in configs.tensor_shapes(config).items()}


def read_weights(source: ModelSpec, seed: int = 0) -> Params:
    """The weights on the CPU, in the type they were saved in. A fresh model's are drawn from `seed`.

    If transformers runs the model, this also chooses the way, and says which.
    """
    folder = locate(source.origin or source.name, WEIGHTS) if source.name else None
    if not folder or not source.base:
        params = folder_weights(folder) if folder else fresh_weights(source.config, seed)
        if bridge := bridge_of(source):
            name = source.name or "The fresh model"
            with blame(name), waiting_for(f"the check of {name} against transformers"):
                params = load_(bridge, params)
                say(f"{name} runs through transformers, {choose_way_(bridge, params)}.")
    elif is_checkpoint(folder):
        params = checkpoint_weights(folder, source.base)
    else:
        with blame(source.name, KeyError, RuntimeError):
            config, adapter = adapters.read_adapter(folder)
            params = adapters.adapted(read_weights(source.base), config, in_our_names(source, adapter))
    if (source.base or bridge_of(source)) and configs.is_classifier(source.config):
        params = configs.without_head(params)
    shapes = configs.shapes_of(source.config, source.arch)
    if "lm_head.weight" in params.keys() - shapes and torch.equal(params["lm_head.weight"], params[EMBEDDING]):
        del params["lm_head.weight"]  # tied, and saved twice
    for name in sorted(shapes.keys() | params.keys()):
        require(name in params, f"{source.name}: the tensor {name} is missing")
        require(name in shapes, f"{source.name}: the tensor {name} is unexpected")
        found = tuple(params[name].shape)
        require(found == shapes[name], f"{source.name}: the tensor {name} has shape {found}, not {shapes[name]}")
    return {name: params[name] for name in shapes}


def write_generation_config(folder: Path, source: ModelSpec) -> None:
    write_json(folder / "generation_config.json", source.generation | {"eos_token_id": list(source.tokenizer.stops)})


def write_model(folder: Path, source: ModelSpec, params: Params, plain: Callable = dict, step: int = 0) -> None:
    """A folder that transformers opens as a language model, or as a classifier if `params` has a score.

    `plain` turns some of `params` into the weights to write. It gets a layer at a time, and first only their shapes.
    """
    params = configs.without_head(params) if "score.weight" in params else params
    shapes = plain({name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in params.items()})
    dtype, tokenizer = str(shapes[EMBEDDING].dtype).removeprefix("torch."), source.tokenizer
    config = configs.with_settings(configs.with_both_ropes(source.config), dtype=dtype, torch_dtype=dtype)
    config.pop("auto_map", None)  # it names code that was not run and is not copied
    if classifier := "score.weight" in params:
        config |= {"id2label": {0: "reward"}, "label2id": {"reward": 0}}
        if source.text_config.get("pad_token_id") is None and (pad := tokenizer.padding_token):  # a batch needs one
            config = configs.with_settings(config, pad_token_id=tokenizer.special[pad])
            tokenizer = replace(tokenizer, config=tokenizer.config | {"pad_token": pad})
    else:
        write_generation_config(folder, source)
    config["architectures"] = [configs.class_name(config, source.arch, classifier)]
    write_json(folder / "config.json", config)
    write_tokenizer(folder, tokenizer)
    bridge, metadata = bridge_of(source), {"format": "pt", "step": str(step)}

    def stored(weights: Params) -> Params:
        return to_stored(bridge, to_theirs(bridge, weights)) if bridge else weights

    others, parts = bridge.others if bridge else {}, (stored(plain(layer)) for layer in by_layer(params))
    write_tensors(folder / "model.safetensors", others | stored(shapes), metadata, chain([others], parts))


def by_layer(params: Params) -> list[Params]:
    """The tensors in groups, by the first number in their names."""
    groups = defaultdict[tuple, Params](dict)
    for name, tensor in params.items():
        groups[tuple(re.findall(r"\.\d+\.", name)[:1])][name] = tensor
    return list(groups.values())


def frozen(params: Params, compute: Compute, split: bool = False) -> Params:
    """A copy that is not trained: on the device, and rounded as the policy is, so that the two start equal."""
    return {name: placed(tensor, compute.layout.device, compute.dtype, split) for name, tensor in params.items()}


# ── From a model's name to its files: a folder, a run's newest weights, or one commit on the Hub ──


def locate(name: str, patterns: list[str], origins: Origins | None = None) -> Path:
    """The folder, with at least the files that match `patterns`. A name that `origins` lacks is added to it."""
    origins = {} if origins is None else origins
    origin = origins.get(name, name)
    if Path(origin).is_dir():
        folder = newest(Path(origin))
        origins[name] = str(folder.absolute())
        return folder
    if not sys.stderr.isatty():
        disable_progress_bars()
    repository, _, revision = origin.partition("@")
    failure = f"{origin} is not a folder, and could not be fetched from the Hugging Face Hub"
    with blame(failure, Exception), waiting_for(f"the Hugging Face Hub to send {origin}"):
        # Take the commit that transformers would load. A mirror may list a newer one than it serves.
        with suppress(Exception):  # an adapter or a tokenizer has no config.json, and the next line reports all else
            revision = Path(hf_hub_download(repository, "config.json", revision=revision or None)).parent.name
        folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    origins[name] = f"{repository}@{folder.name}"
    return folder


def on_hub(origin: str) -> bool:
    return not Path(origin).is_absolute()


def newest(folder: Path) -> Path:
    """A run's exported model or its last checkpoint, whichever is later. Any other folder is returned as it is."""
    saved = checkpoints(folder)
    if (folder / "model/config.json").exists() and not (saved and step_of(saved[-1]) > (exported_step(folder) or 0)):
        return folder / "model"
    return saved[-1] if saved and not (folder / "config.json").exists() else folder


def exported_step(out: Path) -> int | None:
    with suppress(*EXPECTED), safe_open(out / "model/model.safetensors", "pt") as file:
        return int((file.metadata() or {}).get("step", -1))
    return None
