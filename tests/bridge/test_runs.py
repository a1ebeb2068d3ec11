"""Whole runs on models that transformers runs: by the fast way on Gemma 4, and by the plain way on LFM2."""

import pytest
import torch
import transformers
from families import GRANITE_4, family_model, reopened
from helpers import (
    assert_same_run,
    fit,
    gradient,
    hf_model,
    job,
    metrics,
    nudge_,
    setup,
    setup_with_folder,
    weights,
    write_rows,
)
from models import IDS, our_logits, their_logits
from playing import episodic
from pytest import approx
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nanorl import generate, train
from nanorl.bridge import ways
from nanorl.bridge.module import call
from nanorl.forward import forward
from nanorl.model import Model
from nanorl.packing import as_sample, pack
from nanorl.runtime.memory import estimate
from nanorl.weights.hf import open_model, read_weights

both_ways = pytest.mark.parametrize("name", ["gemma4", "lfm2"])


@pytest.mark.parametrize("algo", train.ALGORITHMS)
@pytest.mark.parametrize("more", ["", pytest.param("--lora-rank 2 --recompute", marks=pytest.mark.slow)])
def test_a_llama_gives_the_same_run_by_either_implementation(algo, more, capsys):
    flags = job(algo, hf_model("model", "llama", pad_token_id=2)[1]), more, "--steps 2 --lr 1e-4"
    fit(*flags, "--out ours")
    assert "through transformers" not in capsys.readouterr().out
    fit(*flags, "--model-impl transformers --out theirs")
    assert "model runs through transformers, with nanorl's packing" in capsys.readouterr().out
    assert_same_run("ours", "theirs")


def test_a_fresh_model_too():
    for impl in ("nanorl", "transformers"):
        fit(job("sft", "tiny"), f"--lr 1e-4 --model-impl {impl} --out {impl}")
    assert_same_run("nanorl", "transformers")


@both_ways
@pytest.mark.parametrize("algo", ["ppo", "distill-on-policy"])
def test_episodes_train_in_16_bits(name, algo):
    flags = episodic(algo, family_model(name)[1], "Uneven") + " --dtype bf16 --steps 2"
    assert 0 < max(line["rollout_gap"] for line in fit(flags, "--batch-size 2 --max-new-tokens 9")) < 0.05
    assert weights("out")["model.embed_tokens.weight"].dtype == torch.bfloat16


@both_ways
def test_later_turns_are_sampled_from_the_trainers_distribution(name):
    model, folder = family_model(name)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(2, 259, 5))}}}')
    (line,) = fit(episodic("grpo", folder), "--steps 1 --decode-rows 8")
    assert line["turns"] > 2.5 and line["rollout_gap"] < 5e-6


@pytest.mark.parametrize("name", ["gemma4", "granite", "phi2", "lfm2"])
def test_a_teachers_logits_have_its_cap_its_scale_and_its_bias(name):
    (teacher, _), (student, _) = family_model(name, "other"), hf_model("student", "llama")
    flags = job("distill", "student", count=1), "--teacher other --alpha 0 --kd-temperature 1 --steps 1"
    (((sample,), _),) = setup(*flags)[0].data
    trained = torch.tensor(sample.labels[1:] != -100)
    p, q = (
        their_logits(model, sample.ids.tolist())[:-1, :261][trained].log_softmax(-1) for model in (teacher, student)
    )
    assert fit(*flags)[0]["loss"] == approx((p.exp() * (p - q)).sum(1).mean().item(), abs=1e-5)


@pytest.mark.parametrize("name", ["gemma3-vision", "gpt2", "phi2", "qwen3.5"])
def test_a_reward_model_opens_in_transformers_and_scores_as_it_does(name):
    fit(job("reward", family_model(name)[1]), "--lr 1e-2 --out judge")
    judge, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        "judge/model", output_loading_info=True
    )
    assert not any(report.values())
    fit(job("grpo", "tiny"), "--reward judge --reward-clip 0 --steps 1 --top-k 1")
    record, tokenizer = metrics("out", "samples.jsonl")[0], transformers.AutoTokenizer.from_pretrained("judge/model")
    ids = tokenizer.encode(record["prompt"] + record["reply"] + "<|im_end|>\n")
    assert record["rewards"]["judge"] == approx(their_logits(judge, ids).item(), abs=1e-5)


def test_a_reward_model_that_transformers_has_no_class_for_still_serves_nanorl(capsys):
    fit(job("reward", family_model("lfm2")[1]), "--lora-rank 2 --lr 1e-2 --out judge")
    assert "only nanorl will open" in capsys.readouterr().out
    parts = "model", "adapter", "checkpoints/step-000003"
    scores = [
        fit(job("grpo", "tiny"), f"--reward judge/{p} --steps 1 --out run{n}")[0]["reward"] for n, p in enumerate(parts)
    ]
    assert scores == approx([scores[0]] * 3, abs=1e-5)


@both_ways
def test_generate_prints_transformers_greedy_reply_and_nothing_else(name, capsys):
    model, folder = family_model(name)
    tokenizer, others = transformers.AutoTokenizer.from_pretrained(folder), [*range(3), *range(97, 272)]
    model.lm_head.weight.data[others] = 0  # so that it writes ASCII
    model.save_pretrained(folder)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(model.generate(torch.tensor([ids]), max_new_tokens=9)[0, -9:])
    capsys.readouterr()
    generate.main("--model model --max-new-tokens 9 --prompt hi".split())
    printed = capsys.readouterr()
    assert printed.out == expected + "\n" and "through transformers" in printed.err


def test_a_vision_tower_and_the_layers_that_transformers_skips_are_exported_as_they_came():
    _, folder = family_model("qwen3.5-vision")
    before = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.rand(3, 4)}
    save_file(before, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    fit(job("sft", folder), "--weight-decay 0.1 --out first")
    fit(job("sft", "first/checkpoints/step-000003"), "--steps 0")
    after = weights("out")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert after.keys() == before.keys() and changed == {
        name for name in before if "language" in name or "lm_head" in name
    }
    assert type(reopened("out/model")).__name__ == "Qwen3_5ForConditionalGeneration"
    assert (folder.parent / "out/model/preprocessor_config.json").read_text() == '{"patch_size": 16}'


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_a_file_of_16_bits_gives_the_logits_of_transformers_in_fp32(name):
    """Opened in bf16, Gemma rounds the scale of its embedding. Qwen3.5 keeps a few tensors in fp32."""
    model, folder = family_model(name)
    tensors = {
        name: t if "A_log" in name else t.bfloat16() for name, t in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_close(our_logits(folder, IDS[:40]), their_logits(theirs, IDS[:40]), atol=1e-5, rtol=0)


def test_windows_are_right_in_a_long_packed_batch():
    model, folder = family_model("gemma3", sliding_window=300)
    run, state = setup(job("sft", folder))
    pair = [as_sample(IDS[:350], answer) for answer in (IDS[100:500], IDS[7:290])]
    (batch,) = pack([pair], run.compute.layout)
    out = forward(Model(run.arch, state.params), run.compute, batch)
    expected = torch.cat([their_logits(model, sample.ids.tolist())[349:-1] for sample in pair])
    assert_close(out["hidden"] @ out["head"].T, expected, atol=1e-4, rtol=0)


def test_the_plain_way_recomputes_when_a_prompts_copies_outgrow_the_micro_batch(monkeypatch):
    run, state = setup(job("sft", family_model("lfm2")[1]), "--micro-tokens 300")
    seen = []
    monkeypatch.setattr("nanorl.bridge.ways.call", lambda m, c, **k: seen.append(c.recompute) or call(m, c, **k))
    for size in (2, 8):
        (batch,) = pack([[as_sample(IDS[:100], [n, 5]) for n in range(size)]], run.compute.layout)
        forward(Model(run.arch, state.params), run.compute, batch)
    assert seen == [False, True, True, True, True]


@pytest.mark.parametrize("name", ["gemma3", "granite", "phi3"])
def test_a_dry_run_needs_no_weights_and_estimates_the_activations(name, capsys):
    _, folder = family_model(name)
    run, state, books = setup_with_folder(job("sft", folder), "--batch-size 11")
    (batch,), kept = pack([samples for samples, _ in run.data], run.compute.layout), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        train.outputs(run, {name: tensor.requires_grad_() for name, tensor in state.params.items()}, batch)
    assert estimate(run, books, 1)["activations"] == approx(sum(kept.values()), rel=0.5)
    (folder / "model.safetensors").unlink()
    fit(job("grpo", folder), "--dry-run --lora-rank 2")
    assert "KV cache" in capsys.readouterr().out


@both_ways
def test_the_compiled_loss_has_the_cap_and_ignores_padding(name, compiling):
    flags = job("grpo", family_model(name)[1]), "--steps 1 --lr 1e-5"
    fit(*flags, "--out plain")
    fit(*flags, compiling)
    assert_same_run("plain", "out")


def test_the_plain_way_reads_prompts_within_the_micro_batch(monkeypatch):
    flags, sizes = (job("sft", family_model("gpt-oss")[1]), "--steps 0 --reward style --eval-data held.jsonl"), []
    prompts = [f"{n}?" for n in range(30)] + ["x" * 300]
    write_rows("held.jsonl", [dict(prompt=prompt, completion="a") for prompt in prompts[::-1]])
    fit(*flags, "--micro-tokens 99999 --out whole")
    monkeypatch.setattr(ways, "call", lambda *a, **k: sizes.append(k["input_ids"].numel()) or call(*a, **k))
    fit(*flags, "--micro-tokens 400")
    assert 300 < max(sizes) <= 400
    assert metrics("out", "eval_samples.jsonl") == metrics("whole", "eval_samples.jsonl")


@pytest.mark.parametrize(
    "family, options, static",
    [
        ("granitemoehybrid", GRANITE_4, True),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)), False),
        ("mixtral", dict(num_local_experts=4), False),
    ],
)
def test_only_code_that_reads_no_value_goes_into_a_cuda_graph(family, options, static):
    read_weights(source := open_model(str(hf_model("model", family, **options)[1])))
    assert source.arch.network.decode is None and source.arch.network.static == static


@pytest.mark.slow
@pytest.mark.parametrize("name, more", [("gemma4", "--recompute"), ("granite", "--lora-rank 2"), ("gpt2", "")])
def test_compiled_blocks_give_the_same_gradient_and_serve_every_length(name, more, monkeypatch):
    real, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile(function, options, **others):
        return real(function, backend=backend, **others) if "_attention" in function.__name__ else function

    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", compile)
    flags = job("sft", family_model(name)[1]), more
    (run, state), (eager, _) = setup(*flags, "--compile on"), setup(*flags)
    nudge_(state.params)
    counts = []
    for length in (200, 300, 500):
        batches = pack([[as_sample(IDS[:50], IDS[50:length])]], run.compute.layout)
        assert_close(gradient(run, state, batches), gradient(eager, state, batches), atol=1e-5, rtol=1e-3)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] >= 2
