"""What the tests of models share: one of each family, and its logits here and in transformers."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

from nanorl.config import Config
from nanorl.forward import forward, logits_of
from nanorl.model import Model
from nanorl.packing import as_sample, pack
from nanorl.runtime.setup import choose_compute
from nanorl.weights.hf import frozen, open_model, read_weights

LLAMA3 = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)

MODELS = {
    "llama, tied": ("llama", dict(tie_word_embeddings=True)),
    "llama with biases, sharded": ("llama", dict(attention_bias=True, mlp_bias=True, max_shard_size="20KB")),
    "llama 3": ("llama", dict(head_dim=32, rope_parameters=LLAMA3 | dict(original_max_position_embeddings=256))),
    "qwen2": ("qwen2", dict(rope_parameters=dict(rope_type="default", rope_theta=1e6))),
    "qwen3": ("qwen3", dict(head_dim=16)),
    "mistral": ("mistral", dict(head_dim=16)),
    "smollm3": ("smollm3", dict(attention_bias=True, mlp_bias=True)),
    "moe": ("qwen3_moe", dict(norm_topk_prob=True)),
    "moe, top 1, one dense layer": ("qwen3_moe", dict(num_experts_per_tok=1, mlp_only_layers=[0])),
}

IDS = np.random.RandomState(0).randint(3, 250, 600).tolist()


def our_logits(name, ids):
    source, compute = open_model(str(name)), choose_compute(Config())
    (batch,) = pack([[as_sample(ids[:1], [*ids[1:], 0])]], compute.layout)
    out = forward(Model(source.arch, frozen(read_weights(source), compute)), compute, batch)
    return logits_of(out["hidden"], out["head"])[0, :-1]


def their_logits(model, ids):
    if isinstance(model, str | Path):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
