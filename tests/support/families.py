"""Small random models of families that only transformers builds."""

from pathlib import Path

import torch
import transformers
from helpers import nudge_

from nanorl.text.tokenizer import train_tokenizer, write_tokenizer

SHAPE = dict(vocab_size=272, hidden_size=32, intermediate_size=48, num_hidden_layers=2, head_dim=16)
SHAPE |= dict(num_attention_heads=4, num_key_value_heads=2, bos_token_id=1, eos_token_id=2, pad_token_id=0)
SLIDING = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
QWEN = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
QWEN |= dict(layer_types=["linear_attention", "full_attention"])
GEMMA4 = dict(sliding_window=5, layer_types=2 * SLIDING["layer_types"], num_hidden_layers=4, num_kv_shared_layers=2)
GEMMA4 |= dict(vocab_size_per_layer_input=272, hidden_size_per_layer_input=8, global_head_dim=32)
GEMMA4 |= dict(final_logit_softcapping=3.0)
GRANITE_4 = dict(layer_types=["attention"] * 2, num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=48)
GRANITE_4 |= dict(position_embedding_type="rope", mamba_n_heads=8)
TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)

# Each family's model_type, its settings, and whether it gets nanorl's packing and cache.
FAMILIES = {
    "qwen3.5": ("qwen3_5_text", QWEN, False),
    "qwen3.5-vision": ("qwen3_5", dict(text_config=QWEN, vision_config=QWEN_TOWER), False),
    "gemma3": ("gemma3_text", SLIDING, True),
    "gemma3-vision": ("gemma3", dict(text_config=SLIDING, vision_config=TOWER | dict(image_size=32)), True),
    "gemma4": ("gemma4_text", GEMMA4, True),
    "gemma4-vision": ("gemma4", dict(text_config=GEMMA4, vision_config=TOWER | dict(num_key_value_heads=2)), True),
    "granite": ("granite", dict(logits_scaling=4.0, attention_multiplier=0.1, embedding_multiplier=3.0), True),
    "olmo3": ("olmo3", SLIDING, True),
    "phi3": ("phi3", dict(sliding_window=7), True),
    "lfm2": ("lfm2", dict(layer_types=["conv", "full_attention"]), False),
    "gpt-oss": ("gpt_oss", SLIDING | dict(num_local_experts=4, num_experts_per_tok=2), False),
    "gpt2": ("gpt2", {}, True),
    "phi2": ("phi", {}, True),  # its head has a bias
    "mistral-window": ("mistral", dict(sliding_window=5), True),
    "llama-yarn": ("llama", dict(rope_parameters=dict(rope_type="yarn", factor=4.0, rope_theta=1e4)), True),
}


def auto_class(config):
    whole = "text_config" in config.sub_configs
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


def family_model(name, folder="model", size=0.1, **changes):
    """transformers makes and saves it, with the byte tokenizer. Its weights are moved by noise of this `size`."""
    kind, options, _ = FAMILIES[name]
    nested = options | {"text_config": SHAPE | options["text_config"]} if "text_config" in options else None
    config = transformers.AutoConfig.for_model(kind, **(nested or SHAPE | options) | changes)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config).eval()
    nudge_({name: tensor.data for name, tensor in model.named_parameters()}, size)
    model.save_pretrained(folder)
    write_tokenizer(Path(folder), train_tokenizer())
    return model, Path(folder)


def reopened(folder):
    """The model in transformers, which must find every tensor that it expects and no other."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = auto_class(config).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model
