"""The path that CUDA takes, run on the CPU: what is compiled, what is recorded, and when the host waits."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from families import family_model
from helpers import brief_model, fit, gradient, hf_model, job, nudge_, prepare, setup, step_, sums, untimed, write_rows
from playing import episodic
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from nanorl import rollout, train
from nanorl.attention import _by_tiles
from nanorl.optim import working_copy_
from nanorl.rounding import rounded

HALVES = ("qkv", "after_attention")


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch._dynamo.reset()


def count_graphs(monkeypatch, compiler):
    """Counts how often each function is compiled, and how often the result runs."""
    built, ran, real = Counter(), Counter(), torch.compile

    def backend(name, options, graph, inputs):
        built[name] += 1
        settings = {"config_patches": options} if compiler == "inductor" else {}
        compiled = torch._dynamo.lookup_backend(compiler)(graph, inputs, **settings)
        return lambda *args: (ran.update([name]), compiled(*args))[1]

    def compile(function, options, **others):
        assert others["fullgraph"]  # so a graph break is an error
        return real(function, backend=partial(backend, function.__name__, options), **others)

    monkeypatch.setattr(torch, "compile", compile)
    return built, ran


def uneven(algo, model="tiny"):
    """A job whose micro-batches have many sizes, and whose epoch ends with a single row."""
    flags = job(algo, model)
    long = {key: text * 30 for key, text in sums()[5].items()}
    write_rows("sums.jsonl", [*sums(39), long])
    return f"{flags} --batch-size 13 --micro-tokens 700 --steps 5 --lr 1e-4"


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo, flags, graphs",
    [
        ("sft", "--recompute", dict.fromkeys(HALVES, 1)),
        ("sft", "--shape '{num_experts: 2}'", {"qkv": 1}),
        # The reference; the first layer, whose input is frozen; the rest.
        ("dpo", "--lora-rank 2 --lora-targets q_proj", dict.fromkeys(HALVES, 3) | {"data_logprobs": 1}),
        ("reward", "", dict.fromkeys(HALVES, 1)),
        ("ppo", "--loss cispo", dict.fromkeys(HALVES, 2) | {"policy_logprobs": 1, "pick": 1}),
        ("distill-on-policy", "", dict.fromkeys(HALVES, 3) | {"pick": 1}),
    ],
)
def test_compiled_parts_run_compiled_and_compile_once(algo, flags, graphs, monkeypatch):
    monkeypatch.setattr("nanorl.forward.LOGITS_AT_ONCE", {"cpu": 7_500})  # two chunks
    built, ran = count_graphs(monkeypatch, "aot_eager")
    compiled = fit(uneven(algo), flags, "--compile on")
    assert built == graphs | {"value_and_grad": 1}
    assert ran["value_and_grad"] >= 5 and ran["qkv"] >= 2 * ran["value_and_grad"]
    for ours, plain in zip(compiled, fit(uneven(algo), flags, "--out plain"), strict=True):
        expected = pytest.approx((plain["loss"], plain["grad_norm"]), rel=2e-3, abs=1e-5)
        assert (ours["loss"], ours["grad_norm"]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["dpo", "reward", "ppo", "distill"])  # these call every other loss
def test_inductor_in_bf16_with_a_real_vocabulary_gives_the_eager_gradient(algo, monkeypatch):
    shape = "--shape '{vocab_size: 151936, hidden_size: 16}'"
    flags = job(algo, "tiny"), shape, "--dtype bf16 --batch-size 11 --grad-clip inf"
    write_rows("sums.jsonl", [*sums(10), sums()[5] | {"text": "x" * 500, "prompt": "?" * 500}])
    monkeypatch.setattr("nanorl.forward.LOGITS_AT_ONCE", {"cpu": 2**25})
    built, _ = count_graphs(monkeypatch, "inductor")
    (run, state), (eager, _) = setup(*flags, "--compile on --micro-tokens 4096"), setup(*flags)
    nudge_(state.params)
    batches = prepare(run, state)[0]
    assert batches[0].layout.tokens * 151936 > 16 * 2**25  # so the head is cut into chunks
    (means, grads), (eager_means, eager_grads) = gradient(run, state, batches), gradient(eager, state, batches)
    ours, plain = (torch.cat([grad.flatten() for grad in tree.values()]) for tree in (grads, eager_grads))
    assert built["value_and_grad"] == 1 and plain.norm() > 1e-3 and (ours - plain).norm() < 0.05 * plain.norm()
    assert means == pytest.approx(eager_means, rel=0.03, abs=5e-3) and means.get("rollout_gap", 0) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_compiled_working_copy_has_the_same_bits(dtype, monkeypatch):
    built, _ = count_graphs(monkeypatch, "inductor")
    run, state = setup(job("sft", "tiny"), "--compile on --shape '{num_hidden_layers: 3}' --dtype", dtype)
    nudge_(state.params)
    assert_close(working_copy_(state, run.compute), rounded(state.params, run.compute.dtype), atol=0, rtol=0)
    assert built["_round_layer_"] == 2  # the layers, and the rest


@pytest.mark.slow
def test_a_small_step_does_not_pay_for_a_large_micro_batch(monkeypatch):
    count_graphs(monkeypatch, "aot_eager")
    flags = job("dpo", "tiny"), "--compile on --shape '{vocab_size: 49152}' --max-len 3000"
    write_rows("sums.jsonl", [*sums(99), sums()[1] | {"prompt": "?" * 2000}])  # a long row, in some other step
    runs, work = [setup(*flags, f"--micro-tokens {tokens}") for tokens in (8192, 1024)], []
    for run, state in runs:
        gradient(run, state)
        with torch.profiler.profile(with_flops=True) as profile:
            gradient(run, state)
        work.append(sum(event.flops for event in profile.key_averages()))
    assert runs[0][0].compute.layout.tokens > 8000 and 0 < work[0] < 1.4 * work[1]


class Tape(TorchDispatchMode):
    """What a CUDA graph is: the operations of one call, on the very tensors that it used, and nothing of its Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags and "lift" not in str(op), f"{op} needs the host"
        assert torch.Tag.dynamic_output_shape not in op.tags or op is torch.ops.aten.index.Tensor  # ours is by integers
        self.calls.append((op, args, kwargs or {}, op(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def replay(self, output):
        new = {}
        for op, *inputs, recorded in self.calls:
            args, kwargs = tree_map(lambda x: new.get(id(x), x), inputs)
            results = zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)))
            new.update((id(old), result) for old, result in results if isinstance(old, torch.Tensor))
        return output.copy_(new[id(output)])


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--dtype bf16 --lora-rank 2 --top-k 99 --top-p 0.99", "episodes", "gemma4"])
def test_graphs_are_captured_again_only_when_the_cache_grows_and_replays_see_new_weights_and_prompts(
    flags, monkeypatch
):
    shapes, caches = [], set()

    def record(step_, slots):
        before = [(value, value.clone()) for value in tree_leaves(vars(slots)) if isinstance(value, torch.Tensor)]
        with Tape() as tape:
            output = step_()
        for tensor, value in before:  # recording runs nothing
            tensor.copy_(value)
        shapes.append((slots.ids.shape, *step_.args[-2:]))
        caches.add(slots.kv[0])
        return partial(tape.replay, output)

    if flags == "episodes":  # each turn has another number of replies
        flags = episodic("grpo", brief_model()[1], "Uneven", 12), "--steps 3 --max-len 200"
    elif flags == "gemma4":
        flags = job("grpo", family_model("gemma4")[1], 12), "--steps 3 --lr 1e-2 --max-new-tokens 20"
    else:
        base = hf_model("base", "llama", eos_token_id=0)[1]  # so under LoRA, each step has a new embedding
        flags = job("grpo", base, 12), flags, "--steps 5 --lr 1e-2 --max-new-tokens 100"
    write_rows("held.jsonl", [*sums(29), {"prompt": "?" * 150}])  # more replies than a step has, and longer ones
    flags += ("--eval-data held.jsonl --eval-every 2 --decode-rows 24",)
    monkeypatch.setattr(rollout, "_can_capture", lambda *_: True)
    monkeypatch.setattr(rollout, "capture_graph", lambda step_, slots: step_)
    fit(*flags, "--out unrecorded")
    monkeypatch.setattr(rollout, "capture_graph", record)
    lines = fit(*flags)
    assert shapes and len(shapes) == len(set(shapes)) and max(line["rollout_gap"] for line in lines[1:]) < 0.02
    assert len(caches) <= 2 and untimed("out") == untimed("unrecorded")
    assert Path("out/samples.jsonl").read_text() == Path("unrecorded/samples.jsonl").read_text()


class Count(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    reads = {"item", "tolist", "numpy", "cpu", "nonzero", "bincount", "__float__", "__int__", "__bool__", "__index__"}
    waits = 0

    def __torch_function__(self, function, types, args, kwargs=None):
        masks = [x for x in tree_leaves(args[1:2]) if getattr(x, "dtype", None) == torch.bool]
        self.waits += function.__name__ in self.reads or function.__name__ == "__getitem__" and bool(masks)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("algo", ["sft", "ppo"])
def test_uncompiled_the_host_waits_no_more_often_for_more_layers(algo):
    def waits(layers):
        run, state = setup(job(algo, "tiny"), f"--shape '{{num_hidden_layers: {layers}}}' --dtype bf16 --max-drift inf")
        run = replace(run, sampler=replace(run.sampler, stops=()))  # so that both decode equally many tokens
        with Count() as count:
            step_(run, state)
        return count.waits

    assert 0 < waits(1) == waits(5)


@pytest.mark.parametrize("algo", ["sft", "dpo", "grpo", "ppo", "distill"])
def test_the_host_waits_no_more_often_for_more_micro_batches(fresh, algo, monkeypatch):
    def tiles_alone(arch, compute, batch):
        """The CPU has no backward pass for FlexAttention, so this is all of it but the kernel."""
        _by_tiles(compute, batch)
        return lambda q, k, v: (q + (k + v).mean(1, keepdim=True)).flatten(1)

    def waits(tokens):
        run, state = setup(
            job(algo, fresh, 40), "--passes 1", f"--batch-size 40 --micro-tokens {tokens} --dtype bf16 --compile on"
        )
        batches, flat = prepare(run, state)[0], torch.zeros(sum(tensor.numel() for tensor in state.params.values()))
        with Count() as count:
            train.step_(run, state, flat)
        return len(batches), count.waits

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr("nanorl.forward.packed_attention", tiles_alone)
    (few, waits_of_few), (many, waits_of_many) = waits(9000), waits(128)
    assert few == 1 and many > 8 and 0 < waits_of_few == waits_of_many
