"""What the rest needs to know of a config.json, whether model.py or transformers runs the model."""

import torch

from nanorl.bridge.files import to_ours
from nanorl.bridge.module import Bridge, library, new_bridge
from nanorl.errors import UserError, require
from nanorl.io.terminal import blame
from nanorl.model import Arch
from nanorl.weights.families import FAMILIES, is_classifier, read_arch, refuse_quantized, tensor_shapes

OWN_CLASSIFIER = "NanorlForSequenceClassification"  # where transformers has no class for it
SIZES = "vocab_size hidden_size max_position_embeddings pad_token_id".split()


def choose_arch(config: dict, impl: str) -> Arch:
    """As --model-impl says. Under auto, transformers gets all that model.py refuses."""
    refuse_quantized(config)
    if impl != "transformers":
        try:
            arch = read_arch(config)
            tensor_shapes(config)
            return arch
        except UserError as error:
            require(impl == "auto", f"{error}. Without --model-impl nanorl, transformers may run it")
    with blame("it needs transformers' code", Exception):
        return Arch((), network=new_bridge(config))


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
