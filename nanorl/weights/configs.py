"""Reading config.json: the settings that change the maths, and the tensors' names and shapes."""

import math

import torch

from nanorl.bridge.module import Bridge, library, new_bridge, to_ours
from nanorl.errors import UserError, blame, require
from nanorl.model import EMBEDDING, Arch

# ── The families that model.py runs ──

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "smollm3": "SmolLM3"}
FAMILIES |= {"qwen2": "Qwen2", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}


def head_width(config: dict) -> int:
    usual = 128 if config["model_type"] == "qwen3" else config["hidden_size"] // config["num_attention_heads"]
    return config.get("head_dim") or usual


def count_experts(config: dict) -> int:
    return config.get("num_experts") or config["num_local_experts"] if config["model_type"] == "qwen3_moe" else 0


def is_classifier(config: dict) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])


def rope_settings(config: dict) -> dict:
    """They may be at the top, or under the name that transformers 4 or 5 gives them."""
    return config | (config.get("rope_scaling") or config.get("rope_parameters") or {})


def read_arch(config: dict) -> Arch:
    """Refuses any setting that would change the logits and that model.py does not implement."""
    family = config.get("model_type")
    known = ", ".join(FAMILIES)
    require(family in FAMILIES, f"the architecture (model_type) {family!r} is not supported; these are: {known}")
    windows = {
        "use_sliding_window": config.get("use_sliding_window"),
        "layer_types": "sliding_attention" in (config.get("layer_types") or []),
        "sliding_window": family == "mistral" and config.get("sliding_window", 4096),  # Mistral's default
    }
    for setting, sliding in windows.items():
        require(not sliding, f"sliding windows ({setting}) are not supported")
    require(config.get("hidden_act", "silu") == "silu", f"hidden_act {config.get('hidden_act')!r} is not supported")
    heads, width = config["num_attention_heads"], head_width(config)
    require(heads % (config.get("num_key_value_heads") or heads) == 0, "num_key_value_heads must divide the heads")
    require(width > 0 and width % 2 == 0, f"a head's width must be even, not {width}")
    top = config["num_experts_per_tok"] if count_experts(config) else 0
    require(top <= count_experts(config), "num_experts_per_tok is above num_experts")

    rope = rope_settings(config)
    theta = rope.get("rope_theta", 2e6 if family == "smollm3" else 1e4)
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    require(scaling in ("default", "llama3"), f"the RoPE scaling {scaling!r} (rope_type) is not supported")
    require(rope.get("partial_rotary_factor") in (None, 1), "partial_rotary_factor is not supported")
    frequencies = 1 / theta ** (torch.arange(0, width, 2).float() / width)
    if scaling == "llama3":  # low frequencies are divided by `factor`, high ones kept, and those between blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    eps, renormalise = config.get("rms_norm_eps", 1e-6), config.get("norm_topk_prob", False)
    no_rope, pooled = unrotated(config) if family == "smollm3" else (), "router_aux_loss_coef" in config
    return Arch(tuple(frequencies.tolist()), eps, top, renormalise, no_rope, pooled_balance=pooled)


def unrotated(config: dict) -> tuple[int, ...]:
    """SmolLM3's layers without RoPE. Despite its name, no_rope_layers has a 1 for each layer with it."""
    layers, interval = range(config["num_hidden_layers"]), config.get("no_rope_layer_interval", 4)
    rotated = config.get("no_rope_layers") or [(i + 1) % interval for i in layers]
    return tuple(i for i in layers if not rotated[i])


def with_both_ropes(config: dict) -> dict:
    """transformers 5 writes only rope_parameters, which transformers 4 ignores."""
    if config.get("rope_scaling") or not (scaling := dict(config.get("rope_parameters") or {})):
        return config
    theta = {"rope_theta": scaling.pop("rope_theta")} if "rope_theta" in scaling else {}
    return config | theta | ({"rope_scaling": scaling} if scaling.get("rope_type", "default") != "default" else {})


def tensor_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor that the config describes."""
    family, d, e, heads = config["model_type"], config["hidden_size"], head_width(config), config["num_attention_heads"]
    q, kv, experts = heads * e, (config.get("num_key_value_heads") or heads) * e, count_experts(config)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (config["vocab_size"], d), "model.norm.weight": (d,)}

    def linear(name: str, outputs: int, inputs: int, bias: object = False) -> None:
        shapes.update({f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {}))

    def mlp(name: str, width: int) -> None:
        for part, outputs, inputs in [("gate", width, d), ("up", width, d), ("down", d, width)]:
            linear(f"{name}.{part}_proj", outputs, inputs, family in ("llama", "smollm3") and config.get("mlp_bias"))

    for i in range(config["num_hidden_layers"]):
        layer = f"model.layers.{i}"
        shapes |= {f"{layer}.{name}_layernorm.weight": (d,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{n}_norm.weight": (e,) for n in "qk" if family.startswith("qwen3")}
        for n, outputs, inputs in [("q", q, d), ("k", kv, d), ("v", kv, d), ("o", d, q)]:
            bias = n != "o" if family == "qwen2" else family != "mistral" and config.get("attention_bias")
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
    elif not config.get("tie_word_embeddings", family == "smollm3"):
        linear("lm_head", config["vocab_size"], d)
    return shapes


# ── Any model, whether model.py or transformers runs it ──

OWN_CLASSIFIER = "NanorlForSequenceClassification"  # where transformers has no class for it
SIZES = "vocab_size hidden_size max_position_embeddings pad_token_id router_aux_loss_coef".split()


def choose_arch(config: dict, impl: str) -> Arch:
    """As --model-impl says. Under auto, transformers gets all that model.py refuses."""
    require(not config.get("quantization_config"), "quantized weights (quantization_config) are not supported")
    if impl != "transformers":
        try:
            arch = read_arch(config)
            tensor_shapes(config)
            return arch
        except UserError as error:
            require(impl == "auto", f"{error}. Without --model-impl nanorl, transformers may run it")
    with blame("it needs transformers' code", Exception):
        text = (bridge := new_bridge(config)).module.config.get_text_config()
    balances = hasattr(text, "router_aux_loss_coef") and hasattr(text, "output_router_logits")
    return Arch((), experts_per_token=balances and getattr(text, "num_experts_per_tok", 0) or 0, network=bridge)


def text_config(config: dict, arch: Arch) -> dict:
    """The text model's settings, flat and under the usual names. GPT-2 has others, and a vision model nests them."""
    if not isinstance(bridge := arch.network, Bridge):
        return config
    usual = {name: getattr(bridge.module.config.get_text_config(), name, None) for name in SIZES}
    return {k: v for part in (usual, config.get("text_config") or {}, config) for k, v in part.items() if v is not None}


def with_settings(config: dict, **values: object) -> dict:
    """`config` with these values, for its text model too."""
    return config | values | ({"text_config": text | values} if (text := config.get("text_config")) else {})


def shapes_of(config: dict, arch: Arch) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor that can be trained."""
    if not arch.network:
        return tensor_shapes(config)
    bridge = new_bridge(config)  # an adapter may have changed the config since `arch` was made
    empty = to_ours(bridge, {path: bridge.module.get_parameter(path) for path in bridge.names})
    shapes = {name: tuple(empty[name].shape) for name in bridge.names.values()}
    if is_classifier(config):
        return without_head(shapes) | {"score.weight": (1, text_config(config, arch)["hidden_size"])}
    return shapes


def without_head(tensors: dict) -> dict:
    return {name: tensor for name, tensor in tensors.items() if name not in ("lm_head.weight", "lm_head.bias")}


def class_name(config: dict, arch: Arch, classifier: bool) -> str:
    """For "architectures" in config.json."""
    if not isinstance(bridge := arch.network, Bridge):
        return FAMILIES[config["model_type"]] + ("ForSequenceClassification" if classifier else "ForCausalLM")
    return (classifier_name(bridge) or OWN_CLASSIFIER) if classifier else type(bridge.module).__name__


def classifier_name(bridge: Bridge) -> str | None:
    """transformers' class for a reward model of this family, if it has one whose head is one layer, as ours is."""
    kind = library().MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(bridge.module.config), None)
    with torch.device("meta"):
        return kind.__name__ if kind and hasattr(kind(bridge.module.config), "score") else None
