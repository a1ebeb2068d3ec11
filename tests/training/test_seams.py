"""Self-distillation, GDPO and replay, against transformers and plain arithmetic. kinds.py has ranks and resumes."""

import copy
import json
import math
import runpy
from dataclasses import replace
from pathlib import Path
from statistics import fmean, pstdev

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import ROOT, by_sample, example, fit, gradient, hf_model, job, metrics, nudge_, setup, step_, with_world
from peers import assert_same_gradient
from pytest import approx
from torch.testing import assert_close

from nanorl import kd_loss
from nanorl.errors import UserError
from nanorl.experience import after_other_prompts
from nanorl.io.files import load_function
from nanorl.packing import as_sample, divided, pack
from nanorl.step import draw

pytestmark = pytest.mark.usefixtures("algorithms")


def prepared(run, state, *own):
    with torch.no_grad():
        return run.algo.prepare(run, state.params, draw(run, state.step), state.step, *own)


def logits_after(model, prompt, answer):
    return model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]


@pytest.mark.parametrize("reverse", [0, 0.3, 1])
def test_kd_loss_mixes_both_directions_of_torchs_kl(reverse):
    teacher, student = torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(0), requires_grad=True)
    t, s = (torch.distributions.Categorical(logits=logits / 2) for logits in (teacher.detach(), student))
    expected = 4 * (
        (1 - reverse) * torch.distributions.kl_divergence(t, s) + reverse * torch.distributions.kl_divergence(s, t)
    )
    ours = kd_loss(*(F.pad(logits, (0, 2), value=-math.inf) for logits in (teacher, student)), 2, reverse=reverse)
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(loss.sum(), student, retain_graph=True) for loss in (ours, expected)))


def test_a_teacher_with_two_more_tokens_teaches_the_students_by_reverse_kl():
    student, folder = hf_model("model", "llama")
    flags = job("distill", folder, count=1), "--alpha 0 --kd-temperature 1 --kd-reverse 1 --grad-clip inf"
    tokenizer = transformers.AutoTokenizer.from_pretrained("teacher")
    tokenizer.add_tokens(["<a>", "<b>"])
    tokenizer.save_pretrained("teacher")
    run, state = setup(*flags)
    (sample,), teacher = run.data[0][0], transformers.AutoModelForCausalLM.from_pretrained("teacher")
    s, t = (logits_after(m, sample.prompt, sample.answer)[:, :261].log_softmax(-1) for m in (student, teacher))
    assert_same_gradient(gradient(run, state), student, (s.exp() * (s - t.detach())).sum(-1).mean())


def verdict(completion):
    return [True, {"reward": False, "feedback": f"No {len(completion)}. <|im_end|>"}, False][
        sum(map(ord, completion)) % 5 % 3
    ]


def test_self_distillation_has_the_reverse_kl_to_a_moving_average_that_read_the_hint(compiling):
    example("self_distillation")
    model, folder = hf_model("model", "llama", tie_word_embeddings=False)
    flags = "--teacher-rate 0.25 --group-size 2 --batch-size 11 --grad-clip inf --micro-tokens 64"
    run, state = setup(job("self-distillation", folder), flags, compiling)
    run, teacher = with_world(run, rewards={"check": lambda texts, _: [*map(verdict, texts)]}), copy.deepcopy(model)
    nudge_(state.params, 0.05)
    teacher.load_state_dict({name: 0.75 * t + 0.25 * state.params[name] for name, t in model.state_dict().items()})
    model.load_state_dict(state.params)
    (batches,), logged, _ = prepared(run, state, state.algorithm)

    tokenizer, kls, kinds = transformers.AutoTokenizer.from_pretrained(folder), [], set()
    samples = [sample for batch in batches for group in batch.groups.values() for sample in group]
    sampled = {(tokenizer.decode(sample.prompt), tuple(sample.answer)) for sample in samples}
    for record in logged["samples"]:
        (other,) = (r for r in logged["samples"] if r["group"] == record["group"] and r is not record)
        kinds.add(kind := "solved" if other["correct"] else "feedback" if "feedback" in record else None)
        if kind:
            told = f"An earlier answer got this feedback: {record.get('feedback')}"
            hint = f"A correct answer is: {other['reply']}" if kind == "solved" else told
            question = f"{run.data[record['example']][1]['prompt']}\n\n{hint}\n\nNow answer correctly."
            spelled = tokenizer.encode(f"user\n{question}", split_special_tokens=True)
            hinted = [1, *spelled, *tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n")]
            mine = [ids for prompt, ids in sampled if prompt == record["prompt"]]
            (answer,) = (ids for ids in mine if tokenizer.decode(ids[: -record["finished"] or None]) == record["reply"])
            s = logits_after(model, tokenizer.encode(record["prompt"]), answer).log_softmax(-1)
            kls.append((s.exp() * (s - logits_after(teacher, hinted, answer).detach().log_softmax(-1))).sum(-1))
    assert kinds == {"solved", "feedback", None}
    assert_same_gradient(gradient(run, state, batches), model, torch.cat(kls).mean())
    halves = [half for batch in batches for half in divided(batch, 1)]  # as after memory has run out
    assert gradient(run, state, halves)[0]["loss"] == approx(torch.cat(kls).mean().item(), abs=1e-5)


def test_other_prompts_may_be_missing_shared_or_too_long(fresh):
    run, _ = setup(job("sft", fresh))
    others = [None, [7] * 9, [5], [7] * 9, [8] * 40]
    samples = [replace(as_sample([1, 2, 3], [9] * n), other_prompt=other) for n, other in enumerate(others, 1)]
    (batch,) = pack([samples[:3], samples[3:]], replace(run.compute.layout, tokens=30, width=30, fixed=True))
    places = after_other_prompts(run, lambda other: other.positions[other.index], batch)
    assert [part.tolist() for part in by_sample(places, batch)] == [
        list(range(start, start + len(sample.answer)))
        for group in batch.groups.values()
        for sample in group
        for start in [len(sample.other_prompt or [1, 2, 3]) - 1]
    ]
    with pytest.raises(UserError, match="45 tokens, over the model's context"):
        after_other_prompts(replace(run, sampler=replace(run.sampler, context=44)), None, batch)


def test_gdpo_normalises_each_reward_in_its_group_and_the_sum_in_the_batch(fresh):
    example("gdpo")
    flags = job("gdpo", fresh)
    Path("more.py").write_text(
        "def big(text, row):\n    return 1000 * sum(map(ord, text))\n"
        "def some(text, row):\n    return len(text) % 2 and ord(text[0]) or None\n"
    )
    run, state = setup(flags, "--reward more.py:big more.py:some --reward-weights 1 0 0.5 -2")
    (batches,), logged = prepared(run, state)
    sums = []
    for record in logged["samples"]:
        sums.append(0)
        for name, value in record["rewards"].items():
            group = [
                r["rewards"][name] for r in logged["samples"] if r["group"] == record["group"] and name in r["rewards"]
            ]
            sums[-1] += dict(vowels=1, even=0, big=0.5, some=-2)[name] * (value - fmean(group)) / (pstdev(group) + 1e-4)
    assert 0 < sum("some" in record["rewards"] for record in logged["samples"]) < 16
    groups = {number: group for batch in batches for number, group in batch.groups.items()}
    ours = sorted(sample.extra["advantage"] for group in groups.values() for sample in group)
    assert ours == approx(sorted((value - fmean(sums)) / (pstdev(sums) + 1e-4) for value in sums), abs=1e-4)


def test_replayed_groups_have_their_ratio_to_the_policy_that_sampled_them(compiling):
    example("replay")
    model, folder = hf_model("model", "llama")
    run, state = setup(job("replay", folder), "--beta 0 --grad-clip inf --lr 1e-2 --steps 9", compiling)
    sampler = copy.deepcopy(model)
    assert step_(run, state)["clip_fraction"] == 0
    model.load_state_dict(state.params)
    (_, batches), _, _ = prepared(run, state, list(state.algorithm))
    losses, ratios = [], []
    for sample in sum(state.algorithm, []):
        logits = (logits_after(m, sample.prompt, sample.answer) / 0.8 for m in (model, sampler))
        now, then = (-F.cross_entropy(x, torch.tensor(sample.answer), reduction="none") for x in logits)
        ratios.append(ratio := (now - then.detach()).exp())
        losses.append(
            -torch.minimum(ratio * sample.extra["advantage"], ratio.clamp(0.8, 1.2) * sample.extra["advantage"])
        )
    ours, ratio = gradient(run, state, batches), torch.cat(ratios).detach()
    assert ours[0]["approx_kl"] == approx((ratio - ratio.log() - 1).mean().item(), rel=1e-3)
    assert 0.1 < ours[0]["clip_fraction"] == approx(((ratio - 1).abs() > 0.2).float().mean().item())
    assert_same_gradient(ours, model, torch.cat(losses).mean())
    logged = step_(run, state)
    assert logged["approx_kl"] > 0.01 and logged["clip_fraction"] > 0.05 and logged["rollout_gap"] < 1e-4


SETUP = "CREATE TABLE t(a); INSERT INTO t VALUES " + ", ".join(f"({n})" for n in range(30))


@pytest.mark.parametrize(
    "query, feedback",
    [
        ("select a from t where a < 2 order by a desc;", None),
        ("SELECT a FROM t", "result is wrong"),
        ("", "result is wrong"),
        ("SELECT b FROM t", "no such column: b"),
        ("DELETE FROM t", "not authorized"),
        ("ATTACH 'new.db' AS new", "not authorized"),
        ("VACUUM INTO 'new.db'", "authoriz"),
        ("SELECT 1; DROP TABLE t", "one statement"),
        ("SELECT zeroblob(1e9)", "not authorized"),
        ("WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT count(*) FROM r", "not authorized"),
        ("SELECT count(*) FROM t, t b, t c, t d, t e, t f, t g", "interrupted"),
        ("SELECT 1\0", "null"),
        ("SELECT '\ud800'", "surrogate"),
    ],
)
def test_the_sql_recipes_query_cannot_write_or_hang(query, feedback):
    result = load_function(f"{ROOT}/configs/sql/check.py:sql")(query, {"answer": "VALUES (0), (1)", "setup": SETUP})
    assert result["reward"] == (feedback is None) and (feedback or "") in result.get("feedback", "")
    assert not list(Path().glob("*.db"))


@pytest.mark.slow
def test_each_stage_of_the_sql_recipe_takes_a_step_and_its_rows_own_queries_are_right(fresh):
    example("self_distillation")
    Path("configs").symlink_to(ROOT / "configs")
    runpy.run_path("configs/sql/data.py", run_name="__main__")
    check, rows = load_function("configs/sql/check.py:sql"), metrics("dataset/sql", "held-out.jsonl")
    assert len(rows) == 200 and all(check(row["answer"], row)["reward"] for row in rows)
    for stage in ("1-sft", "2-grpo", "2-self-distillation"):
        start = f"--model {fresh}" * (stage == "1-sft")
        last = fit(f"--config configs/sql/{stage}.yaml --steps 1 --max-new-tokens 4 --out runs/sql/{stage[2:]}", start)
        assert last[-1]["updates"] == 1 and last[-1]["eval/accuracy"] == 0
    config = json.loads(Path("runs/sql/self-distillation/adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"]) == (str(fresh), 32)
