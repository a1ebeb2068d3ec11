"""Hugging Face folders: find one, check that we compute what its config describes, read it, and write one."""

import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors.torch import load_file, save_file

from nanorl.errors import blame, require
from nanorl.files import read_json, write_json
from nanorl.model import EMBEDDING, LORA_SCALE, Arch, Params
from nanorl.tokenizer import FILES, Tokenizer, read_tokenizer, train_tokenizer, write_tokenizer

FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}
TINY = dict(
    hidden_size=64,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    rope_theta=10000.0,
    rms_norm_eps=1e-6,
    max_position_embeddings=32768,
)
SHAPE_KEYS = {*TINY, "model_type", "vocab_size", "head_dim", "attention_bias"}
SHAPE_KEYS |= {"num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"}


@dataclass(frozen=True)
class Source:
    """A model, but for its weights."""

    config: dict  # config.json
    arch: Arch
    tokenizer: Tokenizer
    generation: dict  # generation_config.json. Only its end tokens are used; the rest is passed on
    name: str | None  # a Hub id or a folder; None for a fresh model


def locate(name: str, patterns: list[str]) -> Path:
    """A local folder, a run's exported model, or the files of a Hub repository that match `patterns`."""
    if Path(name).is_dir():
        return Path(name, "model") if Path(name, "model", "config.json").exists() else Path(name)
    if not sys.stderr.isatty():
        disable_progress_bars()
    with blame(f"{name} is not a folder, and could not be fetched from the Hugging Face Hub", Exception):
        return Path(snapshot_download(name, allow_patterns=patterns))


def open_source(name: str) -> Source:
    folder = locate(name, [*FILES, "config.json", "generation_config.json"])
    config = read_json(folder / "config.json")
    with blame(f"{name}: config.json", KeyError, TypeError):
        arch = read_arch(config)
        tensor_shapes(config)
    generation = read_json(path) if (path := folder / "generation_config.json").exists() else {}
    stops = [
        id for part in (generation, config) for id in np.ravel(part.get("eos_token_id", [])).tolist() if id is not None
    ]
    tokenizer = replace(read_tokenizer(folder), extra_stops=tuple(stops), pad=config.get("pad_token_id"))
    require(tokenizer.size <= config["vocab_size"], f"{name}: the tokenizer has more tokens than the model")
    return Source(config, arch, tokenizer, generation, name)


def fresh_source(shape: dict, tokenizer_name: str | None = None) -> Source:
    """A Qwen3, or with `num_experts` a Qwen3-MoE, whose config is TINY overruled by `shape`."""
    for key, value in shape.items():
        require(key in SHAPE_KEYS, f"--shape: unknown key {key!r}; the keys are {', '.join(sorted(SHAPE_KEYS))}")
        number = isinstance(value, bool) or isinstance(value, int | float) and value > 0
        require(number or key == "model_type", f"--shape: {key} must be a positive number, true or false")
    tokenizer = read_tokenizer(locate(tokenizer_name, FILES)) if tokenizer_name else train_tokenizer()
    config: dict = {**TINY, "model_type": "qwen3", "vocab_size": tokenizer.size} | shape
    if "num_experts" in shape:
        config |= dict(model_type="qwen3_moe", num_experts_per_tok=1, moe_intermediate_size=config["intermediate_size"])
    config |= {"head_dim": config["hidden_size"] // config["num_attention_heads"]} | shape
    require("num_experts" not in shape or config["model_type"] == "qwen3_moe", "--shape: only qwen3_moe has experts")
    require(tokenizer.size <= config["vocab_size"], f"--shape: vocab_size is below the tokenizer's {tokenizer.size}")
    with blame("--shape", KeyError, TypeError):
        return Source(config, read_arch(config), tokenizer, {}, None)


def head_width(config: dict) -> int:
    usual = 128 if config["model_type"] == "qwen3" else config["hidden_size"] // config["num_attention_heads"]
    return config.get("head_dim") or usual


def count_experts(config: dict) -> int:
    return config.get("num_experts") or config["num_local_experts"] if config["model_type"] == "qwen3_moe" else 0


def is_classifier(config: dict) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])


def read_arch(config: dict) -> Arch:
    """Whatever would change the logits and is not built here is refused."""
    family = config.get("model_type")
    require(family in FAMILIES, f"the architecture {family!r} is not supported; these are: {', '.join(FAMILIES)}")
    sliding = config.get("use_sliding_window") or "sliding_attention" in (config.get("layer_types") or [])
    require(not sliding, "sliding windows (use_sliding_window, layer_types) are not supported")
    require(not config.get("quantization_config"), "quantized weights (quantization_config) are not supported")
    require(config.get("hidden_act", "silu") == "silu", f"hidden_act {config.get('hidden_act')!r} is not supported")
    heads, width = config["num_attention_heads"], head_width(config)
    require(heads % (config.get("num_key_value_heads") or heads) == 0, "num_key_value_heads must divide the heads")
    require(width > 0 and width % 2 == 0, f"a head's width must be even, not {width}")
    top = config["num_experts_per_tok"] if count_experts(config) else 0
    require(top <= count_experts(config), "num_experts_per_tok is above num_experts")

    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    require(scaling in ("default", "llama3"), f"the RoPE scaling {scaling!r} is not supported")
    require(rope.get("partial_rotary_factor") in (None, 1), "partial_rotary_factor is not supported")
    frequencies = 1 / rope.get("rope_theta", 10000.0) ** (torch.arange(0, width, 2).float() / width)
    if scaling == "llama3":  # slow waves are slowed by `factor`, fast ones are kept, and those between are blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    return Arch(tuple(frequencies.tolist()), config.get("rms_norm_eps", 1e-6), top, config.get("norm_topk_prob", False))


def tensor_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor that the config describes."""
    family, d, e, heads = config["model_type"], config["hidden_size"], head_width(config), config["num_attention_heads"]
    q, kv, experts = heads * e, (config.get("num_key_value_heads") or heads) * e, count_experts(config)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (config["vocab_size"], d), "model.norm.weight": (d,)}

    def linear(name: str, outputs: int, inputs: int, bias: object = False) -> None:
        shapes.update({f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {}))

    def mlp(name: str, width: int) -> None:
        for part, outputs, inputs in [("gate", width, d), ("up", width, d), ("down", d, width)]:
            linear(f"{name}.{part}_proj", outputs, inputs, family == "llama" and config.get("mlp_bias"))

    for i in range(config["num_hidden_layers"]):
        layer = f"model.layers.{i}"
        shapes |= {f"{layer}.{name}_layernorm.weight": (d,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{n}_norm.weight": (e,) for n in "qk" if family.startswith("qwen3")}
        for n, outputs, inputs in [("q", q, d), ("k", kv, d), ("v", kv, d), ("o", d, q)]:
            bias = n != "o" if family == "qwen2" else config.get("attention_bias")
            linear(f"{layer}.self_attn.{n}_proj", outputs, inputs, bias)
        dense = i in (config.get("mlp_only_layers") or []) or (i + 1) % config.get("decoder_sparse_step", 1)
        if dense or not experts:
            mlp(f"{layer}.mlp", config["intermediate_size"])
        else:
            linear(f"{layer}.mlp.gate", experts, d)
            for expert in range(experts):
                mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
    if is_classifier(config):
        linear("score", 1, d)
    elif not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], d)
    return shapes


def read_weights(source: Source, seed: int = 0) -> Params:
    """The weights on the CPU, in the type they were saved in. A fresh model's are drawn from `seed`."""
    shapes = tensor_shapes(source.config)
    if source.name is None:
        random = np.random.RandomState(seed)  # its numbers are the same in every version and on every machine
        return {
            name: torch.tensor(random.normal(0, 0.02, shape), dtype=torch.float32)
            if len(shape) == 2
            else torch.full(shape, 0.0 if name.endswith("bias") else 1.0)
            for name, shape in shapes.items()
        }
    folder, params = locate(source.name, ["model*.safetensors", "model.safetensors.index.json"]), Params()
    sharded = not (folder / "model.safetensors").exists() and (folder / "model.safetensors.index.json").exists()
    index = read_json(folder / "model.safetensors.index.json")["weight_map"] if sharded else {"": "model.safetensors"}
    for file in set(index.values()):
        with blame(folder / file, Exception):
            params |= {name: t for name, t in load_file(folder / file).items() if not name.endswith(".inv_freq")}
    if "lm_head.weight" in params.keys() - shapes and torch.equal(params["lm_head.weight"], params[EMBEDDING]):
        del params["lm_head.weight"]  # tied, and saved twice
    for name in sorted(shapes.keys() | params.keys()):
        require(name in params, f"{source.name}: the tensor {name} is missing")
        require(name in shapes, f"{source.name}: the tensor {name} is unexpected")
        found = tuple(params[name].shape)
        require(found == shapes[name], f"{source.name}: the tensor {name} has shape {found}, not {shapes[name]}")
    return {name: params[name] for name in shapes}


def write_model(folder: Path, source: Source, params: Params, step: int = 0) -> None:
    """A folder that transformers opens as a language model, or as a classifier if `params` has a score."""
    dtype, stops = str(params[EMBEDDING].dtype).removeprefix("torch."), list(source.tokenizer.stops)
    config = source.config | {"dtype": dtype, "torch_dtype": dtype}
    if "score.weight" in params:
        params = {name: tensor for name, tensor in params.items() if name != "lm_head.weight"}
        kind, config = "ForSequenceClassification", config | {"id2label": {0: "reward"}, "label2id": {"reward": 0}}
        pad = source.tokenizer.special.get(source.tokenizer.named.get("pad_token", ""))
        if config.get("pad_token_id") is None and pad != stops[0]:  # transformers needs one to score a batch
            config["pad_token_id"] = pad
    else:
        kind = "ForCausalLM"
        write_json(folder / "generation_config.json", source.generation | {"eos_token_id": stops})
    write_json(folder / "config.json", config | {"architectures": [FAMILIES[config["model_type"]] + kind]})
    write_tokenizer(folder, source.tokenizer)
    save_file(params, folder / "model.safetensors", {"format": "pt", "step": str(step)})


def write_adapter(folder: Path, source: Source, adapter: Params, rank: int, targets: tuple[str, ...]) -> None:
    """A folder that peft opens."""
    task = "SEQ_CLS" if "score.weight" in adapter else "CAUSAL_LM"
    config = dict(peft_type="LORA", task_type=task, r=rank, lora_alpha=LORA_SCALE * rank, target_modules=targets)
    write_json(folder / "adapter_config.json", config | {"base_model_name_or_path": source.name})
    save_file({f"base_model.model.{name}": t for name, t in adapter.items()}, folder / "adapter_model.safetensors")
