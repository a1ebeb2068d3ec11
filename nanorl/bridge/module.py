"""A model of transformers with no weights of its own. Each call lends it ours, by `torch.func.functional_call`.

A path is the module's name for a tensor. Ours is the same, except for the embedding and the head, which the core knows.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from nanorl.compute import Compute, jit, mark_dynamic
from nanorl.errors import UserError, blame, require
from nanorl.io.files import write_json
from nanorl.io.terminal import import_extra
from nanorl.model import EMBEDDING, Model, Network, Params, linear
from nanorl.sharding import whole

library = partial(import_extra, "transformers", "transformers")


@dataclass(eq=False, kw_only=True)
class Bridge(Network):
    """Reading the weights chooses the Network's functions, and fills in the fields that have defaults."""

    module: Any  # its parameters are on the meta device, so they take no memory
    decoder: Any  # the part of it that takes ids to the last hidden states
    names: dict[str, str]  # our name for the path of each parameter that trains. Tied ones share a name
    linears: dict[str, Any]  # the layers that can have a LoRA adapter, by path
    blocks: dict[str, tuple[Any, dict[str, str]]]  # see `split_into_blocks`
    buffers: Params = field(default_factory=dict)  # by path, on the CPU
    placed: tuple = ()  # the device and the type for which the module now has them
    others: Params = field(default_factory=dict)  # what is exported as it came, such as a vision tower
    traceable: bool = False  # whether `compiled_block` serves
    scale: float = 1.0  # the logits are scale·z, where z is the head's output,
    cap: float = 0.0  # or with a cap, cap·tanh(scale·z/cap)


def bridge_of(owner: Any) -> Any:
    """The Bridge of a Model, a ModelSpec or a Run. None if model.py runs it."""
    return owner.arch.network


def empty_module(config: dict) -> Any:
    """The model that `config` describes, with any vision tower. Only classes that transformers itself has are used."""
    transformers, kind = library(), config.get("model_type")
    unknown = f"transformers {transformers.__version__} has no causal language model of the model_type {kind!r}"
    require(kind in transformers.CONFIG_MAPPING, f"{unknown}, and code from a model's repository is never run")
    with TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), config)
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    settings._attn_implementation = settings._experts_implementation = None  # a config may name code on the Hub
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if "text_config" in config else {}
    model_class = whole.get(type(settings), None) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(settings), None)
    require(model_class and not settings.is_encoder_decoder, unknown)

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):  # buffers keep their values
        return model_class(settings).eval()


def new_bridge(config: dict) -> Bridge:
    module = empty_module(config)
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    require(type(head) is nn.Linear, "its output layer is not a plain linear layer")
    embedding.padding_idx = None  # that row would get no gradient, and it is often the end of a turn's
    *_, decoder = (m for m in module.modules() if isinstance(m, library().PreTrainedModel) and embedding in m.modules())
    trained = {*(decoder if "text_config" in config else module).parameters(), *head.parameters()}
    ours = {tensor: path for path, tensor in module.named_parameters()}
    ours |= {head.bias: "lm_head.bias", head.weight: "lm_head.weight", embedding.weight: EMBEDDING}
    names = {path: ours[t] for path, t in module.named_parameters(remove_duplicate=False) if t in trained}
    linears = {path: m for path, m in module.named_modules() if m is not head and adaptable(path, m, names)}
    for layer in linears.values():
        layer.forward = partial(linear_forward, layer)
    adapters = {f"{path}.lora_{half}": f"{path}.lora_{half}.weight" for path in linears for half in "AB"}
    parts: dict = dict(module=module, decoder=decoder, names=names, linears=linears, forward=None, step=None)
    return Bridge(**parts, kv_shapes=[], blocks=split_into_blocks(module, names | adapters))


def adaptable(path: str, layer: nn.Module, names: dict[str, str]) -> bool:
    """Not a subclass, which may compute anything. Nor the last projection of a Mamba layer, which peft refuses."""
    in_mamba = path.endswith(".out_proj") and path.removesuffix("out_proj") + "D" in names
    untied = names.get(f"{path}.weight") == f"{path}.weight"
    return type(layer) in (nn.Linear, library().Conv1D) and untied and not in_mamba


def linear_forward(layer: nn.Module, x: Tensor) -> Tensor:
    """A linear layer by the core's `linear`, which adds a LoRA adapter if the call has lent the layer one."""
    names = {".weight": "weight", ".bias": "bias", ".lora_A.weight": "lora_A", ".lora_B.weight": "lora_B"}
    p = {name: tensor for name, key in names.items() if (tensor := getattr(layer, key, None)) is not None}
    return linear(p, "", x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], len(p[".weight"]))


def split_into_blocks(module: Any, names: dict[str, str]) -> dict[str, tuple[Any, dict[str, str]]]:
    """By each block's path: a twin of it that keeps its own `forward`, and the `names` in it. The rest is under "".

    A block borrows its tensors by itself, so it can run again in the backward pass, when the outer call has returned.
    transformers' own checkpointing would then find the module empty.
    """
    rest, blocks = dict(names), {}
    for path, block in module.named_modules():
        if isinstance(block, library().GradientCheckpointingLayer):
            inside = [name for name in rest if name.startswith(f"{path}.")]
            blocks[path] = copy.copy(block), {name.removeprefix(f"{path}."): rest.pop(name) for name in inside}
    return {path: block for path, block in blocks.items() if block[1]} | {"": (module, rest)}


def place_buffers_(bridge: Bridge, device: torch.device, dtype: torch.dtype) -> None:
    """As in transformers, RoPE's frequencies keep their type, and so do the buffers that the model lists."""
    kept, bridge.placed = ["inv_freq", *bridge.module._keep_in_fp32_modules_strict], (device, dtype)
    for path, buffer in bridge.buffers.items():
        owner, _, name = path.rpartition(".")
        exact = any(word in path for word in kept) or not buffer.is_floating_point()
        setattr(bridge.module.get_submodule(owner), name, buffer.to(device, buffer.dtype if exact else dtype))


def compiled_block(compute: Compute, block: nn.Module, *args: Any, attend: Callable, **keywords: Any) -> Any:
    """A block as two graphs with our attention between them, as in forward.py.

    Each traces the whole block, and the compiler drops the half that its result does not need.
    """
    inputs = args, keywords
    mark_dynamic(compute, *(x for x in tree_leaves(inputs) if torch.is_tensor(x) and x.ndim > 1), dim=1)  # [1,T,...]
    attended = attend(*jit(_before_attention, compute)(block, *inputs))
    return jit(_after_attention, compute)(block, *inputs, attended)


def _before_attention(block: nn.Module, args: tuple, keywords: dict) -> list:
    given: list = []

    def note(q: Tensor, *rest: Any) -> Tensor:
        given.extend([q, *rest])
        return q.flatten(1)

    type(block).forward(block, *args, **keywords, attend=note)
    return given


def _after_attention(block: nn.Module, args: tuple, keywords: dict, attended: Tensor) -> Any:
    return type(block).forward(block, *args, **keywords, attend=lambda *_: attended)


def call(model: Model, compute: Compute, head: Callable = lambda x: x[..., :1], **inputs: Any) -> tuple[Any, Tensor]:
    """The module's output, and the hidden states [B,T,D] for our head. `head` stands in for its costly one."""
    bridge, seen = bridge_of(model), dict[str, Tensor]()
    if bridge.placed != (compute.layout.device, compute.dtype):
        place_buffers_(bridge, compute.layout.device, compute.dtype)

    def run(path: str, *args: Any, **keywords: Any) -> Any:
        part, names = bridge.blocks[path]
        ours = {key: model.params[name] for key, name in names.items() if name in model.params}
        tensors = {key: t.to(compute.dtype) for key, t in whole(ours, compute.dtype, path or "the model").items()}
        if path:
            compiles = compute.compiler.on and bridge.traceable
            part.forward = partial(compiled_block, compute, part) if compiles else partial(type(part).forward, part)
        return torch.func.functional_call(part, tensors, args, keywords, tie_weights=False)

    def recomputed(path: str, *args: Any, **keywords: Any) -> Any:
        return checkpoint(partial(run, path, **keywords), *args, use_reentrant=False)

    block = recomputed if compute.recompute and torch.is_grad_enabled() else run
    for path in filter(None, bridge.blocks):
        bridge.module.get_submodule(path).forward = partial(block, path)
    bridge.module.get_output_embeddings().forward = lambda x: head(seen.setdefault("head", x))
    try:
        with bridge.decoder.register_forward_hook(lambda _, __, output: seen.update(last=output[0])):
            output = run("", **{"use_cache": False} | inputs)
    except IndexError as error:
        raise UserError(f"a sample may be longer than the model's context (IndexError: {error})") from error
    if "score.weight" in model.params:  # a classifier reads the last state, with nothing that belongs to the logits
        return output, seen["last"].to(compute.dtype)
    # What the model does to its logits goes into the hidden states, as the core's `head` and `unembed` expect.
    hidden = F.pad(seen["head"], (0, 8), value=1.0) if "lm_head.bias" in model.params else seen["head"]
    hidden = (hidden * (bridge.scale / (bridge.cap or 1))).to(compute.dtype)
    return output, F.pad(hidden, (0, 1), value=bridge.cap) if bridge.cap else hidden


# ── Between the tensors in a model's files and ours. transformers renames and fuses some when it loads them ──


def load_(bridge: Bridge, stored: Params) -> Params:
    """Our weights, from those `stored` in the files. The bridge keeps all that is not trained."""
    module, score = bridge.module, {name: stored.pop(name) for name in stored.keys() & {"score.weight"}}
    heads = [path for path, name in bridge.names.items() if name in ("lm_head.weight", "lm_head.bias") and score]
    stored = {path: torch.zeros(module.get_parameter(path).shape) for path in heads} | stored  # a classifier has none
    options: dict = dict(config=module.config, dtype=max(stored.values(), key=torch.numel).dtype, use_kernels=False)
    options |= dict(output_loading_info=True, ignore_mismatched_sizes=True, tqdm_class=partial(tqdm, disable=True))
    with blame("transformers cannot load it", Exception):
        loaded, report = type(module).from_pretrained(None, state_dict=dict(stored), **options)
    faults = [f"{name} has shape {tuple(found)}, not {tuple(size)}" for name, found, size in report["mismatched_keys"]]
    faults += [f"{name} is {fault}" for fault in ("missing", "unexpected") for name in report[f"{fault}_keys"]]
    require(not faults, f"the tensor {min(faults, default='')}")

    module._weight_conversions, state = loaded._weight_conversions, loaded.state_dict()  # the export undoes those
    for path in state.keys() & stored.keys():  # in a file of 16 bits, a few tensors may have 32
        if stored[path].dtype != state[path].dtype and torch.equal(stored[path].to(state[path].dtype), state[path]):
            state[path] = stored[path]
    bridge.buffers = {path: state.get(path, buffer) for path, buffer in module.named_buffers(remove_duplicate=False)}
    bridge.others, bridge.placed = to_stored(bridge, {path: state[path] for path in state.keys() - bridge.names}), ()
    known = to_stored(bridge, module.state_dict()).keys()
    for name, tensor in stored.items():  # also what transformers skips, such as layers for speculative decoding
        skipped = any(re.search(pattern, name) for pattern in module._keys_to_ignore_on_load_unexpected or [])
        if skipped and not known & {name, f"{module.base_model_prefix}.{name}"}:
            bridge.others[name] = tensor
    return to_ours(bridge, {path: state[path] for path in paths_of(bridge).values()}) | score


def paths_of(bridge: Bridge) -> dict[str, str]:
    """The path for each of our names. Of tied tensors, it is the one that the others are tied to."""
    return {name: path for path, name in bridge.names.items() if path not in bridge.module.all_tied_weights_keys}


def renamed(bridge: Bridge, tensors: Params, names: dict[str, str]) -> Params:
    """A layer's adapter is renamed with its weight. GPT-2 keeps weights as [in,out], and we keep all as [out,in]."""
    result = {}
    for name, tensor in tensors.items():
        layer = re.split(r"\.(?:weight$|lora_|token_adapter)", name)[0]
        turned = name == f"{layer}.weight" and type(bridge.linears.get(layer)).__name__ == "Conv1D"
        new = names.get(f"{layer}.weight", layer).removesuffix(".weight") + name.removeprefix(layer)
        result[names.get(name, new)] = tensor.T.contiguous() if turned else tensor
    return result


def to_ours(bridge: Bridge, tensors: Params) -> Params:
    return renamed(bridge, tensors, {path: name for name, path in paths_of(bridge).items()})


def to_theirs(bridge: Bridge, tensors: Params) -> Params:
    return renamed(bridge, tensors, paths_of(bridge))


def to_stored(bridge: Bridge, tensors: Params) -> Params:
    """From the module's paths and layout to those of the files that it came from."""
    revert = import_extra("transformers.core_model_loading", "transformers").revert_weight_conversion
    return {name: tensor.contiguous() for name, tensor in revert(bridge.module, tensors).items()}
