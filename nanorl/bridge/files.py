"""Between the tensors in a model's files and ours. transformers renames and fuses some when it loads them."""

import re
from functools import partial

import torch
from tqdm import tqdm

from nanorl.bridge.module import Bridge
from nanorl.errors import require
from nanorl.io.terminal import blame, import_extra
from nanorl.model import Params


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
