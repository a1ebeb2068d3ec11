"""Every causal model type of the installed transformers, with a tiny random config: how it runs, and whether rightly.

PYTHONPATH=.:tests/support python tests/bench/model_types.py [TYPE ...]

The samples are longer than those of a run's own check, and longer than any window. docs/results.md has the counts.
"""

import io
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers
from helpers import fit, free_port, job, metrics, nudge_, weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from nanorl.bridge.module import _after_attention, _before_attention, to_theirs
from nanorl.compute import Compiler, Compute
from nanorl.errors import UserError
from nanorl.forward import forward, logits_of, scores, target_logprobs
from nanorl.kv_cache import Session
from nanorl.model import Model
from nanorl.packing import as_sample, pack
from nanorl.rollout import Sampler, torch_rollout
from nanorl.text.tokenizer import train_tokenizer, write_tokenizer
from nanorl.weights.hf import open_model, read_weights

SIZES = {
    272: "vocab_size vocab_size_per_layer_input text_vocab_size",
    64: "hidden_size d_model n_embd embedding_size emb_dim dim word_embed_proj_dim embed_dim attention_hidden_size "
    "lru_width mamba_d_ssm embedding_dim input_embedding_size output_embedding_size out_hidden_size",
    48: "intermediate_size ffn_dim d_ff n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "dense_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    32: "index_n_heads",  # with few, the scores that choose keys tie at 0
    16: "head_dim d_head v_head_dim kv_lora_rank q_lora_rank global_head_dim mamba_d_head mamba_head_dim kv_channels "
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim o_lora_rank swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads "
    "mamba_num_heads chunk_size mamba_chunk_size hidden_size_per_layer_input index_topk",
    6: "sliding_window window_size attention_chunk_size attention_window_size sliding_window_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_heads decoder_attention_heads encoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k eos_token_id depth o_groups swa_num_key_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
ATTEMPTS = [{}, {"num_key_value_heads": 4}, {"num_key_value_heads": 4, "head_dim": 8}, {"num_heads": 8}]
DERIVED = "layer_types mlp_layer_types no_rope_layers moe_layers per_layer_config qk_head_dim indexer_types".split()
UNSET = "num_key_value_heads pad_token_id num_experts_per_tok n_routed_experts n_group topk_group".split()
SPECIAL = {
    "ministral": dict(head_dim=16),
    "hunyuan_v1_dense": dict(head_dim=16),
    "hunyuan_v1_moe": dict(head_dim=16),
    "dots1": dict(n_shared_experts=1),
    "zaya": dict(num_experts_per_tok=1),
    "falcon_h1": dict(mamba_d_head=8),
    "xmod": dict(default_language="en_XX"),
    "reformer": dict(axial_pos_embds=False, attn_layers=["local"] * 4),
    "zamba2": dict(
        attention_head_dim=32,
        mamba_headdim=16,
        n_mamba_heads=8,
        hybrid_layer_ids=[3],
        layers_block_type=["mamba"] * 3 + ["hybrid"],
    ),
    "dbrx": dict(
        attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(hidden_size=64, ffn_hidden_size=48),
    ),
    "kimi_linear": dict(num_experts_per_token=2),
    "kolibri1_1": dict(index_layers=None),
    "dory": dict(n_input_layers=1, n_recurrent_layers=2, n_output_layers=1),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]], attention_layers=["global", "local"] * 2),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "bamba": dict(attn_layer_indices=[1, 3]),
    "lfm2": dict(layer_types=["conv", "full_attention"] * 2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "granitemoehybrid": dict(layer_types=["linear_attention", "full_attention"] * 2),
}
RANDOM = np.random.RandomState(0)
PROMPTS = [RANDOM.randint(3, 250, length) for length in (19, 4, 11)]


def shrunk(values, changes, derive):
    """With `derive`, the lists that have an entry for each layer are left to the config's class."""
    layers, result = values.get("num_hidden_layers"), {}
    for name, value in values.items():
        if derive and name in DERIVED:
            continue
        if isinstance(value, dict):
            value = shrunk(value, changes, derive)
        elif name in SMALL and (type(value) is int or value is None and name in UNSET):
            value = (SMALL | changes)[name]
        elif isinstance(value, list) and len(value) == layers:
            value = value[:2] + value[-2:]
        result[name] = True if name == "is_decoder" else value
    return result


def tiny_model(kind):
    """The first of a few tiny configs that transformers itself can run, save and open."""
    usual = transformers.CONFIG_MAPPING[kind]().to_dict()
    for derive in (False, True):
        for changes in ATTEMPTS:
            try:
                config = transformers.CONFIG_MAPPING[kind].from_dict(
                    shrunk(usual, changes, derive) | SPECIAL.get(kind, {})
                )
                whole = "text_config" in usual and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
                auto = transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM
                with torch.device("meta"):
                    assert auto.from_config(config).num_parameters() < 1e8, "it stays large"
                torch.manual_seed(0)
                model = auto.from_config(config, dtype=torch.float32).eval()
                nudge_({name: tensor.data for name, tensor in model.named_parameters()}, 0.05)
                model.save_pretrained("model")
                model = auto.from_pretrained("model")
                assert logits(model, PROMPTS[0]).isfinite().all()
                write_tokenizer(Path("model"), train_tokenizer())
                return auto, model
            except Exception as error:
                cause = error
    raise LookupError(repr(cause))


def logits(model, ids):
    return model(input_ids=torch.tensor(ids)[None], use_cache=False).logits[0]


def compiled_error(model, compute, batch):
    """The gradient through the blocks as the compiler traces them, against the plain one. No kernel is built."""
    traced = {f: torch.compile(f, fullgraph=True, backend="eager") for f in (_before_attention, _after_attention)}
    gradients = []
    compiler = Compiler(on=True, trying=True, functions=traced)  # as in the loop, where the outermost call falls back
    for way in (compute, replace(compute, compiler=compiler)):
        total = target_logprobs(forward(model, way, batch), batch).sum()
        grads = torch.autograd.grad(total, list(model.params.values()), materialize_grads=True)
        gradients.append(torch.cat([grad.flatten() for grad in grads]))
    return (gradients[1] - gradients[0]).norm() / gradients[0].norm()


def sharded_error(*flags):
    """Two forked ranks against one, in the loss, the gradient's norm and the exported weights."""
    port, ranks = free_port(), []
    for rank in "01":
        if pid := os.fork():
            ranks.append(pid)
            continue
        try:
            os.environ |= dict(RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            signal.alarm(120)
            fit(*flags, "--shard --out split")
        except Exception as error:
            Path("failure").write_text(repr(error))
        finally:
            os._exit(0)
    assert not any([os.waitpid(pid, 0)[1] for pid in ranks]), "a rank crashed or hung"
    assert not Path("failure").exists(), Path("failure").read_text()
    lines = zip(metrics("split"), fit(*flags, "--out one"), strict=True)
    found = [abs(ours[name] / theirs[name] - 1) for ours, theirs in lines for name in ("loss", "grad_norm")]
    split, one = weights("split"), weights("one")
    return max(*found, *((split[name].float() - one[name].float()).abs().max() for name in one))


def errors(auto, theirs):
    """How far each thing is from transformers', relative to its size."""
    source = open_model("model", impl="transformers")
    params = {name: tensor.clone().requires_grad_() for name, tensor in read_weights(source).items()}
    compute, model = Compute(recompute=True, decode_rows=4), Model(source.arch, params)
    replies = torch_rollout(
        model, compute, Sampler(250, tuple(range(0, 250, 9)), 1.0), Session(), PROMPTS, torch.rand(3, 2, 14)
    )
    groups = [[as_sample(prompt, reply.ids) for reply in group] for prompt, group in zip(PROMPTS, replies)]
    (batch,) = pack(groups, compute.layout)
    expected = torch.cat([logits(theirs, s.ids)[-len(s.answer) - 1 : -1] for i in batch.groups for s in groups[i]])
    out = forward(model, compute, batch)
    yield "logits", (logits_of(out["hidden"], out["head"])[0, :-1] - expected).abs().max() / expected.std()
    sampled = torch.tensor([logp for i in batch.groups for reply in replies[i] for logp in reply.logprobs])
    yield "sampler", (sampled + F.cross_entropy(expected[:, :250], batch.targets, reduction="none")).abs().max()
    target_logprobs(out, batch).sum().backward()
    (-F.cross_entropy(expected, batch.targets, reduction="sum")).backward()
    ours = to_theirs(source.arch.network, {name: t.grad for name, t in params.items() if t.grad is not None})
    ours = {theirs.get_parameter(name): grad for name, grad in ours.items()}
    wanted = {tensor: tensor.grad for tensor in theirs.parameters() if tensor.grad is not None}
    yield (
        "gradient",
        torch.cat([(ours.get(n, 0) - g).flatten() for n, g in wanted.items()]).norm()
        / torch.cat([g.flatten() for g in wanted.values()]).norm(),
    )
    if source.arch.network.traceable:
        yield "compiled", compiled_error(model, compute, batch)

    with torch.no_grad():
        half = Model(source.arch, {name: tensor.bfloat16() for name, tensor in params.items()})
        out = forward(half, replace(compute, dtype=torch.bfloat16), batch)
        yield "bf16", (logits_of(out["hidden"], out["head"])[0, :-1] - expected).std() / expected.std() / 300
    flags = "--model-impl transformers --steps 1 --lr 1e-2 --cache-dir cache"
    yield "sharded", sharded_error(job("sft", "model"), flags, "--steps 2 --lr 1e-6 --balance 0 --micro-tokens 100")
    fit(job("sft", "model"), flags, "--lora-rank 2")
    (batch,) = pack([[as_sample(PROMPTS[0], [0])]], compute.layout)

    def our_outputs(folder):
        source = open_model(f"{folder}/checkpoints/step-000001")
        return forward(Model(source.arch, read_weights(source)), compute, batch)

    out = our_outputs("out")
    trained = logits_of(out["hidden"], out["head"])[0, 0]
    exported, report = auto.from_pretrained("out/model", output_loading_info=True)
    yield "export", (logits(exported, PROMPTS[0])[-1] - trained).abs().max() / trained.std() + any(report.values())
    yield (
        "adapter",
        (logits(peft.PeftModel.from_pretrained(theirs, "out/adapter"), PROMPTS[0])[-1] - trained).abs().max()
        / trained.std(),
    )
    fit(job("reward", "model"), flags, "--out judge")
    if "only nanorl" not in sys.stdout.getvalue():
        judge, score = (
            transformers.AutoModelForSequenceClassification.from_pretrained("judge/model"),
            scores(our_outputs("judge")),
        )
        yield "reward model", (logits(judge, PROMPTS[0]) - score).abs().max() / score.abs().max().clamp(min=0.1)


def verdict(kind):
    resource.setrlimit(resource.RLIMIT_DATA, (8 * 2**30, 8 * 2**30))
    found, printed = {}, io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(printed), redirect_stderr(io.StringIO()):
        os.chdir(folder)
        try:
            made = tiny_model(kind)
        except Exception as error:
            return kind, "no tiny config", str(error)
        try:
            for name, error in errors(*made):
                found[name] = float(error)
        except Exception as error:
            refused = isinstance(error, UserError) and not found
            return (
                kind,
                "refused" if refused else "FAILED",
                f"after {list(found)[-1:]}: {error!r}" if not refused else str(error),
            )
    wrong = {name: f"{error:.1g}" for name, error in found.items() if not error < 1e-3}
    way, _, cause = printed.getvalue().partition("\n")[0].partition("transformers, ")[2].partition(", since ")
    return kind, "WRONG" if wrong else way.rstrip("."), f"{wrong} {way}" if wrong else cause


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    counts = Counter()
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for kind, outcome, detail in pool.imap_unordered(verdict, sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            print(f"{kind}: {outcome}. {' '.join(detail.split())[:240]}", flush=True)
            counts[outcome] += 1
    print(*(f"{count:4} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    sys.exit(counts["WRONG"] + counts["FAILED"] > 0)
