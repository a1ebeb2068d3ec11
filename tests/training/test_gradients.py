"""Losses and gradients of the real training path, against transformers and TRL."""

import math
from dataclasses import replace

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from helpers import fit, gradient, hf_model, job, nudge_, prepare, setup
from peers import PAIRS, PLAIN, WHOLE, assert_same_gradient, encoded, padded, rl_peer, rollout_for_both
from pytest import approx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from nanorl import train
from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.optim import ADAMW, update_
from nanorl.packing import as_sample, pack
from nanorl.text.tokenizer import train_tokenizer

(NEWLINE,) = train_tokenizer().backend.encode("\n").ids


def sft_inputs(folder):
    chats = [encoded(folder, pair["prompt"] + pair["chosen"])[:-1] for pair in PAIRS]  # up to the end-of-turn token
    starts = [len(encoded(folder, pair["prompt"], add_generation_prompt=True)) for pair in PAIRS]
    return chats, [[-100] * n + ids[n:] for ids, n in zip(chats, starts)]


@pytest.mark.parametrize("tied", [True, False])
def test_sft_equals_transformers_and_trl(tied):
    model, folder = hf_model("model", "qwen2", tie_word_embeddings=tied, vocab_size=272)
    ours, (ids, labels) = gradient(*setup(job("sft", folder), WHOLE)), sft_inputs(folder)
    assert_same_gradient(ours, model, model(padded(ids), labels=padded(labels, -100)).loss)
    model.zero_grad()
    data = Dataset.from_dict({"input_ids": ids, "labels": labels})
    peer = trl.SFTTrainer(model, trl.SFTConfig(**PLAIN), train_dataset=data)
    assert_same_gradient(ours, model, peer.compute_loss(model, peer.data_collator(list(peer.train_dataset))))


@pytest.mark.parametrize(
    "family, flags",
    [("mixtral", ""), ("mixtral", "--recompute"), ("qwen3_moe", ""), ("qwen3_moe", "--model-impl transformers")],
)
def test_a_loaded_mixture_of_experts_gets_trls_balance_term(family, flags):
    model, folder = hf_model("model", family, router_aux_loss_coef=0.5)
    ours, (ids, labels) = gradient(*setup(job("sft", folder), WHOLE, "--micro-tokens 2048", flags)), sft_inputs(folder)
    ids, labels = [[*row, NEWLINE] for row in ids], [[*row, -100] for row in labels]  # the router sees every token
    data = Dataset.from_dict({"input_ids": ids, "labels": labels})
    peer = trl.SFTTrainer(model, trl.SFTConfig(**PLAIN), train_dataset=data)
    (loss := peer.compute_loss(model, peer.data_collator(list(peer.train_dataset)))).backward()
    assert ours[0]["balance"] > 0.9 and ours[0]["loss"] == approx(loss.item(), abs=1e-5)
    router = next(name for name in ours[1] if name.endswith("mlp.gate.weight"))
    assert_close(ours[1][router], model.get_parameter(router).grad, atol=2e-5, rtol=1e-3)


def test_dpo_equals_trl():
    model, folder = hf_model("model", "llama")
    run, state = setup(job("dpo", folder), WHOLE)
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(folder), hf_model("model", "llama")[0]
    # TRL also trains the line break after the end-of-turn token, so its template leaves that out.
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "{{ '<|im_end|>' + '\\n' }}{% endfor %}", "<|im_end|>{{ '\\n' if message.role == 'user' }}{% endfor %}"
    )
    args = trl.DPOConfig(beta=0.15, **PLAIN)
    peer = trl.DPOTrainer(model, reference, args, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer)
    nudge_(state.params)
    model.load_state_dict(state.params)
    loss = peer.compute_loss(model, peer.data_collator(list(peer.train_dataset)))
    assert_same_gradient(gradient(run, state), model, loss)


def test_the_reward_loss_equals_transformers_classifier():
    model, folder = hf_model("model", "llama", "SequenceClassification", num_labels=1)
    chosen, rejected = (
        model(padded([encoded(folder, pair["prompt"] + pair[side]) for pair in PAIRS])).logits
        for side in ("chosen", "rejected")
    )
    loss = -(chosen - rejected).sigmoid().log().mean()
    assert_same_gradient(gradient(*setup(job("reward", folder), WHOLE)), model, loss)


def test_distillation_across_families_and_head_widths():
    student, folder = hf_model("model", "qwen3", head_dim=8, vocab_size=264)
    ours, (ids, labels) = gradient(*setup(job("distill", folder), WHOLE, "--alpha 0.3")), sft_inputs(folder)
    teacher, targets = transformers.AutoModelForCausalLM.from_pretrained("teacher"), padded(labels, -100)[:, 1:]
    s, t = (model(padded(ids)).logits[:, :-1, :261][targets >= 0] for model in (student, teacher))
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x / 1.5) for x in (t.detach(), s)))
    ce = torch.nn.functional.cross_entropy(s, targets[targets >= 0])
    assert_same_gradient(ours, student, 0.3 * ce + 0.7 * 2.25 * kl.mean())


def test_a_teacher_with_a_wider_head_but_equal_logits_has_no_kl_and_other_tokens_are_refused():
    model, folder = hf_model("model", "llama")
    flags = job("distill", folder)
    model.resize_token_embeddings(300)
    model.save_pretrained("teacher")
    assert gradient(*setup(flags))[0]["kd"] == approx(0, abs=1e-6)
    path = folder.with_name("teacher") / "tokenizer.json"
    path.write_text(path.read_text().replace('"a":', '"@@":').replace('"b":', '"a":').replace('"@@":', '"b":'))
    with pytest.raises(UserError, match="--teacher teacher has other tokens.*'a'"):
        setup(flags)


@pytest.mark.parametrize("loss, theirs", [("grpo", dict(loss_type="dapo")), ("cispo", dict(epsilon_high=1.3))])
def test_grpo_and_cispo_equal_trl(loss, theirs):
    model, folder = hf_model("model", "llama")
    run, state = setup(
        job("grpo", folder), f"--loss {loss} --cispo-cap 1.3 --passes 2 --grad-clip inf --micro-tokens 64"
    )
    args = trl.GRPOConfig(
        beta=0.1, temperature=0.8, use_bias_correction_kl=False, **{"loss_type": loss} | theirs, **PLAIN
    )
    peer = rl_peer(trl.GRPOTrainer, model, args)
    rewards = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
    batches, inputs = rollout_for_both(run, state, peer, rewards)
    inputs["advantages"] = (
        (rewards - rewards.mean(1, True)) / (rewards.std(1, correction=0, keepdim=True) + 1e-4)
    ).flatten()
    nudge_(state.params, 0.03)
    model.load_state_dict(state.params)
    ours = gradient(run, state, batches)
    assert ours[0]["drift"] > 0.02  # so some ratios are clipped
    assert_same_gradient(ours, model, peer._compute_loss(model.train(), inputs))


@pytest.mark.parametrize("micro_tokens", [2, 99])
def test_the_mean_is_over_tokens_not_micro_batches(fresh, micro_tokens):
    run, state = setup(job("sft", fresh), f"--micro-tokens {micro_tokens}")
    run = replace(
        run, algo=replace(run.algo, loss=lambda run, out, batch: {"loss": batch.targets + 0 * out["hidden"][:, 0]})
    )
    batches = pack([[as_sample([1], [6])], [as_sample([1], [2, 2, 2])]], run.compute.layout)
    assert gradient(run, state, batches)[0]["loss"] == 3.0


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("algo", train.ALGORITHMS)
def test_memory_settings_leave_the_gradient_alone(fresh, algo, lora, monkeypatch):
    def result(flags, fixed=False):
        run, state = setup(job(algo, fresh), f"--lora-rank {lora}", flags)
        nudge_(state.params)
        layout = replace(run.compute.layout, fixed=fixed)
        return gradient(replace(run, compute=replace(run.compute, layout=layout)), state)

    means, grads = result("")
    monkeypatch.setattr("nanorl.forward.LOGITS_AT_ONCE", {"cpu": 2000})
    for other in (result("--micro-tokens 40 --recompute --decode-rows 4"), result("--micro-tokens 200", fixed=True)):
        assert other[0] == approx(means, abs=1e-5, rel=1e-4)
        assert_close(other[1], grads, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("algo", ["sft", "dpo", "grpo", "distill"])
def test_the_logits_never_exist_all_at_once(fresh, algo, monkeypatch):
    def peak(limit):
        monkeypatch.setattr("nanorl.forward.LOGITS_AT_ONCE", {"cpu": limit})
        storages, sizes = {}, [0]

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args, kwargs=None):
                result = op(*args, **kwargs or {})
                if (
                    isinstance(result, torch.Tensor)
                    and result.ndim > 1
                    and result.shape[-1] == 261
                    and result.shape[0] != 64
                ):
                    storages[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
                    sizes.append(sum(size for storage, size in storages.items() if not storage.expired()))
                return result

        run, state = setup(job(algo, fresh, 40), "--batch-size 20")
        batches = prepare(run, state)[0]
        with Watch():
            gradient(run, state, batches)
        return max(sizes)

    assert 0 < peak(20_000) < peak(2**30) / 6


def test_dpo_starts_at_ln_2_even_from_a_lora_tuned_model(fresh):
    fit(job("sft", fresh), "--lora-rank 2 --lr 1e-2")
    for flags in ("", "--lora-rank 2"):
        means, _ = gradient(*setup(job("dpo", "out/model"), flags))
        assert means["loss"] == approx(math.log(2)) and means["grad_norm"] > 0.01


def test_small_updates_add_up_in_bf16(fresh):
    _, state = setup(job("sft", fresh), "--dtype bfloat16")
    ones = {name: torch.ones_like(tensor) for name, tensor in state.params.items()}
    for _ in range(1000):
        update_(ADAMW, state, ones, 1e-5, 0, Config())
    assert state.params["model.norm.weight"][0].item() == approx(0.99, abs=1e-4)


def test_fp16_lowers_its_scale_until_the_gradient_is_right(fresh):
    run, state = setup(job("sft", fresh), "--dtype float16")
    state.loss_scale = 2.0**24
    assert_close(gradient(run, state)[1], gradient(*setup(job("sft", fresh)))[1], atol=1e-3, rtol=0)
    assert 1 < state.loss_scale < 2**24


def test_clipping(fresh):
    means, grads = gradient(*setup(job("sft", fresh), "--grad-clip 0.01"))
    assert means["grad_norm"] > 1 and torch.cat([g.flatten() for g in grads.values()]).norm() == approx(0.01, rel=1e-3)


@pytest.mark.parametrize("algo", train.ALGORITHMS)
def test_the_balance_term_is_in_every_loss(algo):
    flags = job(algo, "tiny"), "--shape '{num_experts: 4}' --grad-clip inf"
    (off, plain), (on, balanced) = (gradient(*setup(*flags, f"--balance {weight}")) for weight in (0, 0.5))
    assert on["balance"] > 0.9 and on["loss"] == approx(off["loss"] + on["balance"], abs=1e-4)
    assert not torch.allclose(*(grads["model.layers.0.mlp.gate.weight"] for grads in (plain, balanced)), atol=1e-3)
