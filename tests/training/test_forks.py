"""The seams that a fork uses: its row, its flags, its encoder, its loss and its optimiser."""

import copy
import math
import os
import pickle
import runpy
from collections import namedtuple
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    configure,
    crash_before,
    fit,
    gradient,
    hf_model,
    job,
    launch,
    nudge_,
    prepare,
    same_weights,
    setup,
    setup_with_folder,
    untimed,
    write_rows,
)
from pytest import approx
from torch.testing import assert_close

from nanorl import train
from nanorl.errors import UserError
from nanorl.forward import target_logprobs
from nanorl.optim import Optimizer
from nanorl.packing import Sample, as_sample, group_sums, pair_sums, per_group, per_token, with_extra
from nanorl.run import Algorithm
from nanorl.runtime.flags import resolve
from nanorl.step import take
from nanorl.text.encoders import encode_pair, encode_prompt, encode_text

# ── The row ──


def test_a_misspelt_field_or_flag_is_refused():
    parts = encode_pair, train.prepare_dpo, train.preference_loss
    with pytest.raises(TypeError, match="refrence"):
        Algorithm(*parts, refrence=True)
    for options, message in [
        (dict(defaults=dict(gamma=1.0)), "'gamma'.*`flags`"),
        (dict(flags=dict(beta=1.0)), "'beta' exists already"),
        (dict(flags=dict(gamma=None)), "default of 'gamma'"),
    ]:
        with pytest.raises(UserError, match=message):
            resolve({}, {"sft": Algorithm(*parts, **options)})


@pytest.mark.parametrize(
    "algo, flags, named",
    [
        ("dpo", "--loss cispo --passes 4", "--loss, --passes"),
        ("sft", "--beta 0.1 --lora-targets q_proj --balance 1", "--beta, --lora-targets, --balance"),
        ("grpo", "--cispo-cap 2 --alpha 0.1 --critic-lr 1 --max-gap 1", "--cispo-cap, --alpha, --critic-lr, --max-gap"),
        ("ppo", "--loss cispo --clip-high 2 --critic-lr 1", "--clip-high"),
        *[(algo, "", None) for algo in train.ALGORITHMS],
    ],
)
def test_a_flag_that_has_no_effect_is_named(fresh, algo, flags, named, capsys):
    fit(job(algo, fresh), "--max-new-tokens 256 --dry-run", flags)
    warnings = [line for line in capsys.readouterr().out.splitlines() if "ignores" in line]
    assert warnings == ([f"warning: this run of --algo {algo} ignores {named}."] if named else [])


def test_a_forks_settings_can_be_pickled_for_another_process(algorithms):
    algorithms["mine"] = replace(algorithms["sft"], flags=dict(gamma=1.0, cuts=(1.0,)))
    cfg = configure("--algo mine --gamma 0.25 --cuts 2 3 --lr 0.5")
    assert pickle.loads(pickle.dumps(cfg)) == cfg == copy.deepcopy(cfg) != replace(cfg, gamma=1.0)
    Path("cfg").write_bytes(pickle.dumps(cfg))
    Path("read.py").write_text("import pickle\nc = pickle.load(open('cfg', 'rb'))\nprint(c.gamma, c.cuts, c.lr)")
    assert launch(script=Path("read.py")) == "0.25 (2.0, 3.0) 0.5\n"


def test_an_algorithms_own_flags(fresh, algorithms, capsys):
    algorithms["mine"] = replace(algorithms["sft"], flags=dict(gamma=1.0, top_n=2, strict=False, mode="a", cuts=(1.0,)))
    algorithms["other"] = replace(algorithms["sft"], flags=dict(gamma=3))
    Path("c.yaml").write_text("algo: mine\ngamma: -2e-1\nstrict: true\ncuts: [1, 2.5]\ntop-n: 5\n")
    flags = job("mine", fresh), "--config c.yaml --top-n 7 --steps 1 --grad-clip inf"
    fit(*flags)
    expected = dict(gamma=-0.2, top_n=7, strict=True, mode="a", cuts=(1.0, 2.5), grad_clip=math.inf)
    for cfg in (setup(*flags)[0].cfg, configure("--config out/config.yaml")):
        assert {name: getattr(cfg, name) for name in expected} == expected
    assert yaml.safe_load(Path("out/config.yaml").read_text())["gamma"] == -0.2
    assert configure("--algo other").gamma == 3 and not hasattr(configure("--algo other"), "mode")
    assert configure("--algo mine --gamma 0.5").gamma == 0.5  # though another row has an int there
    with pytest.raises(UserError, match="--gamma"):
        configure("--algo other --gamma 0.5")
    fit(*flags, "--steps 2 --gamma 4")
    fit(job("sft", fresh), "--mode b --dry-run")
    with pytest.raises(SystemExit):
        configure("--help")
    said = capsys.readouterr().out
    assert "--gamma changes from -0.2 to 4.0" in said and ", --mode." in said and "--top-n" in said


# ── The encoder ──


def three_answers(row, tokenizer, max_len):
    """Each has a number of its own, and one for each of its tokens."""
    n = len(row["text"])
    return [[as_sample([5, 6, n], [10 + i] * (i + 1), rank=i, ramp=np.arange(i + 1) + n / 4) for i in range(3)]]


def test_a_group_of_three_reaches_the_loss_with_its_numbers(fresh, algorithms):
    def loss(run, out, batch):
        best_first = group_sums(target_logprobs(out, batch), batch, 3).log_softmax(0)[0]
        return {"loss": -best_first, "ranks": group_sums(batch.extra["rank"], batch, 3).sum(0)}

    algorithms["three"] = Algorithm(three_answers, train.prepare_rows, loss, partial(per_group, size=3))
    for _ in ("encoded", "read from the cache"):
        run, state = setup(job("three", fresh), "--max-len 5")
        group = take(run.data, np.arange(1))[0].samples
        assert [sample.ids.tolist() for sample in group] == [[5, 6, 14, 10], [5, 6, 14, 11, 11], [5, 6, 14, 12, 12]]
        assert [sample.extra["ramp"].tolist() for sample in group] == [[3.5], [3.5, 4.5], [3.5, 4.5]]
        ((batch,),) = prepare(run, state)
        assert batch.extra["rank"].tolist() == (batch.targets - 10).tolist()
        assert gradient(run, state)[0]["ranks"] == 0 + 1 * 2 + 2 * 2
    algorithms["pairs"] = replace(algorithms["dpo"], encode=three_answers)
    with pytest.raises(UserError, match="groups of 2"):
        fit(job("pairs", fresh))


def test_a_rows_weight_is_the_row_repeated(fresh, algorithms):
    def weighted(row, tokenizer, max_len):
        return [
            [replace(sample, extra={"weight": row["weight"]})] for (sample,) in encode_text(row, tokenizer, max_len)
        ]

    algorithms["weighted"] = replace(
        algorithms["pretrain"], encode=weighted, weight=lambda batch: batch.extra["weight"]
    )
    flags = job("weighted", fresh)
    write_rows("sums.jsonl", [dict(text="one", weight=1), dict(text="three", weight=3)])
    ours = gradient(*setup(flags))
    write_rows("sums.jsonl", [dict(text="one")] + [dict(text="three")] * 3)
    assert_close(ours, gradient(*setup(flags, "--algo pretrain")), atol=1e-6, rtol=1e-4)
    with pytest.raises(UserError, match="sums.jsonl, line 1.*weight"):
        setup(flags)


def test_a_prompts_numbers_reach_its_replies(fresh, algorithms):
    def encode(row, tokenizer, max_len):
        ((prompt,),) = encode_prompt(row, tokenizer, max_len)
        return [[replace(prompt, extra={"length": len(prompt.ids)})]]

    algorithms["grpo"] = replace(algorithms["grpo"], encode=encode)
    ((batch,),) = prepare(*setup(job("grpo", fresh)))
    firsts = batch.sample.diff(prepend=torch.tensor([-1])) > 0
    assert batch.extra["length"][firsts].tolist() == (batch.positions[batch.index][firsts] + 1).tolist()


class Wrapper:
    def __call__(self, *args):
        return encode_prompt(*args)


@pytest.mark.parametrize("encode", [partial(encode_prompt), lambda *args: encode_prompt(*args), Wrapper()])
def test_any_callable_encodes_as_the_plain_one_does(fresh, algorithms, encode):
    flags = job("grpo", fresh), "--steps 2"
    fit(*flags, "--out plain")
    algorithms["grpo"] = replace(
        algorithms["grpo"], encode=encode, samples=False
    )  # even where the row forgets to say so
    fit(*flags, "--cache-tag pinned" * isinstance(encode, Wrapper))
    assert untimed("out") == untimed("plain")
    with pytest.raises(UserError, match="--temperature"):
        fit(*flags, "--temperature 0")


def test_an_encoder_runs_at_every_start_and_equal_examples_are_stored_once(fresh, algorithms):
    source = (
        "from functools import partial\nfrom nanorl.packing import as_sample\nBASE = {base}\n"
        "def helper(n):\n    return BASE + n + {code}\n"
        "def make(captured):\n    return lambda *_, bound: [[as_sample([1], [helper(captured + bound)])]]\n"
        "encode = partial(make({captured}), bound={bound})\n# {comment}\n"
    )

    def token(**changes):
        Path("mine.py").write_text(source.format(**dict(base=10, code=0, captured=0, bound=0, comment="") | changes))
        algorithms["mine"] = replace(algorithms["sft"], encode=runpy.run_path("mine.py")["encode"])
        return take(setup(job("mine", fresh), "--cache-dir cache")[0].data, np.arange(1))[0].samples[0].ids[-1]

    assert [token(), token(base=11), token(code=2), token(captured=3), token(bound=4)] == [10, 11, 12, 13, 14]
    assert token(comment="an edit elsewhere") == 10 and len(os.listdir("cache")) == 5


@pytest.mark.parametrize(
    "result, message",
    [
        (None, "list of groups"),
        ([as_sample([1], [2])], "list of groups"),
        ([[Sample(np.array([1, 2]), np.array([2]))]], "same length"),
        ([[as_sample([1], [999])]], "outside 0 to 260"),
        ([[as_sample([1], [2], label="good")]], "must hold numbers"),
        ([[as_sample([1], [2], label=math.nan)]], "must hold numbers"),
        ([[as_sample([1], [2], ramp=[1, 2])]], "each of the 1 trained"),
        ([[as_sample([1], [2], a=1)], [as_sample([1], [2], b=1)]], "but one has"),
    ],
)
def test_an_encoder_that_breaks_the_contract_is_named_with_the_line(fresh, algorithms, result, message):
    algorithms["sft"] = replace(algorithms["sft"], encode=lambda *_: result)
    with pytest.raises(UserError, match=f"sums.jsonl, line 1: .*{message}"):
        setup(job("sft", fresh))


def test_a_sample_longer_than_the_layout_has_transformers_log_probs(compiling):
    """As when `prepare` joins two samples, which the layout knew nothing of."""
    model, folder = hf_model("model", "llama")
    run, state = setup(job("sft", folder), "--micro-tokens 128", compiling)
    ids = np.random.RandomState(0).randint(5, 261, 1201)
    groups = [[as_sample(ids[:1], ids[1:].tolist())], [as_sample([7], [8, 9])]]
    assert run.compute.layout.width < 200
    batches = train.pack(groups, run.compute.layout)
    with torch.no_grad():
        ours = target_logprobs(train.outputs(run, state.params, batches[0]), batches[0])
        theirs = model(torch.tensor(ids[None])).logits[0, :-1].log_softmax(-1)[range(1200), ids[1:]]
    assert_close(ours[:1200], theirs, atol=1e-4, rtol=0)
    assert gradient(run, state, batches[:1])[0]["loss"] == approx(-theirs.mean().item(), abs=1e-5)


# ── The loss ──


def test_padding_has_no_part_in_any_sum(fresh, algorithms, compiling, monkeypatch):
    """Log odds are infinite on padded tokens, and 0/0 on padded pairs."""

    def loss(run, out, batch):
        logp = target_logprobs(out, batch)
        chosen, rejected = pair_sums(logp - (-logp.expm1()).log(), batch) / pair_sums(per_token(batch), batch)
        return {"loss": (rejected - chosen).sigmoid()}

    algorithms["odds"] = replace(algorithms["dpo"], prepare=train.prepare_rows, loss=loss)
    plain = gradient(*setup(job("odds", fresh)))
    monkeypatch.setattr("nanorl.forward.LOGITS_AT_ONCE", {"cpu": 2000 if "off" in compiling else 10_000})
    run, state = setup(job("odds", fresh), compiling)
    run = replace(run, compute=replace(run.compute, layout=replace(run.compute.layout, fixed=True)))
    assert plain[0]["grad_norm"] > 1e-3
    assert_close(gradient(run, state), plain, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("logits_at_once", [2**26, 2000])
@pytest.mark.parametrize("term", ["entropy", "kl", "approx_kl"])
def test_a_logged_term_has_its_gradient(fresh, algorithms, term, logits_at_once, monkeypatch):
    """Against a central difference along the gradient."""
    monkeypatch.setattr("nanorl.forward.LOGITS_AT_ONCE", {"cpu": logits_at_once})
    algorithms["grpo"] = replace(algorithms["grpo"], loss=lambda *args: {"loss": train.policy_loss(*args)[term]})
    run, state = setup(job("grpo", fresh), "--grad-clip inf --passes 2")
    batches = prepare(run, state)[0]
    nudge_(state.params, 0.05)
    means, grads = gradient(run, state, batches)

    def at(step):
        moved = {name: tensor + step * grads[name] / means["grad_norm"] for name, tensor in state.params.items()}
        return gradient(run, replace(state, params=moved), batches)[0]["loss"]

    assert means["grad_norm"] > 0.01 and (at(0.005) - at(-0.005)) / 0.01 == approx(means["grad_norm"], rel=0.02)


def test_a_denominator_divides_the_loss_alone_also_when_held_out(fresh, algorithms):
    flags = job("sft", fresh), "--steps 1 --batch-size 11 --micro-tokens 50 --eval-data sums.jsonl --grad-clip inf"
    algorithms["sft"] = replace(
        algorithms["sft"], loss=lambda *args: (terms := train.next_token_loss(*args)) | {"ce": terms["loss"]}
    )
    plain = fit(*flags, "--out plain")
    algorithms["sft"] = replace(algorithms["sft"], denominator=lambda run, batch: 4 * per_token(batch).sum())
    before, step = fit(*flags)
    assert 4 * before["eval/loss"] == approx(plain[0]["eval/loss"]) == before["eval/ce"]
    assert (4 * step["loss"], 4 * step["grad_norm"], step["ce"]) == approx(
        [plain[1][k] for k in ("loss", "grad_norm", "ce")]
    )


def test_preparing_changes_no_record_that_it_was_given(fresh):
    run, state = setup(job("ppo", fresh))
    examples = take(run.data, np.arange(4))
    with torch.no_grad():
        updates, _ = run.algo.prepare(run, state.params, examples, 0)
    names, fuller = set(updates[0][0].extra), with_extra(updates, lambda batch: {"new": 1.0})
    assert not any(example.samples[0].extra for example in examples) and set(updates[0][0].extra) == names
    assert set(fuller[0][0].extra) == names | {"new"} and fuller[0][0] is fuller[2][0]  # both passes share a batch


def test_approx_kl_and_clip_fraction_cover_every_update(fresh, monkeypatch):
    seen, real = [], train.gradient_

    def gradient_(run, state, params, batches, *args):
        with torch.no_grad():
            ratios = torch.cat(
                [
                    (train.policy_logprobs(run, train.outputs(run, state.params, b), b)[0] - b.extra["old"]).exp()
                    for b in batches
                ]
            ).numpy()
        seen.append([np.mean(ratios - 1 - np.log(ratios)), np.mean(abs(ratios - 1) > 0.2)])
        return real(run, state, params, batches, *args)

    monkeypatch.setattr(train, "gradient_", gradient_)
    (line,) = fit(job("grpo", fresh), "--passes 2 --minibatches 2 --steps 1 --lr 1e-2")
    assert len(seen) == 4 and line["drift"] < 1e-9 and line["approx_kl"] > 0.01 and line["clip_fraction"] > 0.1
    assert [line["approx_kl"], line["clip_fraction"]] == approx(np.mean(seen, 0), rel=1e-4)


def test_explained_variance(fresh):
    run, state, folder = setup_with_folder(job("ppo", fresh), "--passes 1")
    nudge_(state.params)
    folder.world.rewards = {"vowels": lambda *_: [None, *np.linspace(-1, 2, 15)]}
    with torch.no_grad():
        updates, logged = run.algo.prepare(run, state.params, take(run.data, np.arange(4)), 0)
    values, returns = (
        torch.cat([batch.extra[name][batch.extra["reward"].isfinite()] for (batch,) in updates]).numpy()
        for name in ("value", "return")
    )
    assert logged["explained_variance"] == approx(1 - np.var(returns - values) / np.var(returns), abs=1e-5)


# ── The optimiser ──

Pair = namedtuple("Pair", "first second")


@dataclass
class Memory:
    average: dict
    norms: list
    pair: Pair
    count: int = 0


def odd_init(params):
    """It shares tensors with the weights and with itself, and it grows."""
    zeros = torch.zeros(2, 3)
    return {"memory": Memory(dict(params), [], Pair(zeros, zeros.T)), 7: (None, "text", math.inf)}


def odd_update_(params, grads, state, rates, count, cfg):
    old = state["memory"]
    assert old.count == count == len(old.norms) and state[7] == (None, "text", math.inf)
    average = {name: 0.5 * old.average[name] + grads[name] for name in params}
    norms, pair = [*old.norms, grads["model.norm.weight"].norm()], Pair(old.pair.first + 1, old.pair.second)
    for name in params:
        params[name] -= rates[name] * average[name] * sum(norms) * (pair.first.mean() - pair.second.mean())
    return state | {"memory": Memory(average, norms, pair, count + 1)}


def test_an_optimisers_state_is_resumed_whatever_it_holds(fresh, algorithms, monkeypatch):
    flags, plain = job("ppo", fresh) + " --steps 3 --save-every 1", algorithms["ppo"]
    algorithms["ppo"] = replace(plain, optimizer=Optimizer(odd_init, odd_update_))
    fit(flags, "--out whole")
    for step in (2, 3):
        crash_before(step, flags, monkeypatch)
    fit(flags)
    assert untimed("out") == untimed("whole") and same_weights("out", "whole")
    algorithms["ppo"] = plain
    with pytest.raises(UserError, match="another optimiser's state"):
        fit(flags, "--steps 4")


def test_a_state_that_cannot_be_saved_is_refused_before_any_training(fresh, algorithms):
    algorithms["sft"] = replace(
        algorithms["sft"], optimizer=Optimizer(lambda params: {"random": torch.Generator()}, None)
    )
    with pytest.raises(UserError, match="cannot hold a state's Generator"):
        fit(job("sft", fresh))


@pytest.mark.parametrize("floor", [0, 0.1, 1])
def test_the_rate_follows_torchs_cosine_down_to_its_floor(fresh, floor):
    peer, expected = torch.optim.SGD([torch.zeros(1)], 1e-3), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer, 4, 1e-3 * floor)
    for _ in range(4):
        expected += schedule.get_last_lr()
        peer.step()
        schedule.step()
    lines = fit(job("sft", fresh), "--steps 4", f"--lr-floor {floor}" * (floor != 0.1))
    assert [line["lr"] for line in lines] == approx(expected)
