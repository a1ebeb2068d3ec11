"""A right answer passes and a neighbouring one fails, over magnitudes, notations and wrappers."""

import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from helpers import brief_model, fit, job, metrics, setup, with_sampler, world_of, write_rows

from nanorl import generate
from nanorl.envs import math_worker
from nanorl.envs.graders import final_number, math_rewards, number_reward, task_reward, unusable
from nanorl.errors import UserError
from nanorl.rollout import Reply
from nanorl.step import take
from nanorl.text.tokenizer import CHATML

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
WRAPPERS = [
    "X",
    "So it is X.",
    "After 3 steps we get $X$.",
    r"Hence \(X\)",
    "2 + 2 = 4, so\n\\[ y = X \\]",
    r"\boxed{X}, in 2 steps",
    r"First \boxed{7}. Wait, that is wrong. So $\boxed{X}$",
    "<answer>X</answer> That took 3 steps.",
    "<think>7?</think><answer>\nIt is X\n</answer>",
    r"<answer>\boxed{X}</answer>",
    "7 * 2 = 14\n#### X",
    "#### Step 1\nWe get X",
    "The answer is X. I checked it 3 times.",
    "The final answer is $X$, because 7 is prime.",
    "The answer is 7. Wait, that is wrong. It is X",
    "**Answer:** X\nIt took 2 steps.",
    "Answer: 3 + 4 = 7\nand from that we get X",
    r"\boxed{7} is a first guess. **Final answer: X**",
]


def spellings(value):
    mantissa, _, power = f"{value:e}".partition("e")
    top, bottom = value.as_integer_ratio()
    power = str(int(power))
    scientific = [rf"{mantissa}\times10^{{{power}}}", rf"{mantissa} \cdot 10^{{{power}}}", f"{mantissa} x 10^{power}"]
    scientific += [f"{mantissa}e{power}", f"{mantissa}×10{power.translate(SUPERSCRIPTS)}"]
    return [f"{value:f}", f"{value:,f}", rf"\frac{{{top}}}{{{bottom}}}", f"{top}/{bottom}", *scientific]


def test_numbers_at_any_magnitude_in_any_notation_and_wrapper():
    rng, cases = random.Random(0), []
    for wrapper in WRAPPERS * 15:
        digits, power = rng.choice([1, -1]) * rng.randint(2, 10 ** rng.randint(1, 12)), rng.randint(-30, 30)
        right, near, tenfold = (Decimal(n).scaleb(power) for n in (digits, digits + 1, digits * 10))
        for value in (right, tenfold, -right, *[near] * (digits % 10 not in (0, 9))):
            reply = wrapper.replace("X", rng.choice(spellings(value)))
            cases.append((reply, {"answer": rng.choice(spellings(right))}, value == right))
    replies, rows, expected = zip(*cases)
    for scores in (map(number_reward, replies, rows), math_rewards(replies, rows)):
        assert [case for case, score in zip(cases, scores) if score != case[2]] == []


FORMULAS = [  # the answer, an equal one, and a neighbour
    (r"\frac{1}{2^{99}}", "2^{-99}", "2^{-98}"),
    (r"\sqrt{2}\times10^{-19}", r"\frac{2}{\sqrt{2}}\cdot10^{-19}", r"\sqrt{3}\times10^{-19}"),
    (r"1.6\times10^{-19}", r"\frac{16}{10^{20}}", r"\frac{32}{10^{20}}"),
    ("10^{30}", "100^{15}", "10^{30}+1"),
    (r"(1.6\times10^{-19}, 2)", "(1.6e-19, 2)", "(3.2e-19, 2)"),
    ("x = 5e-9", "0.000000005", "0.000000006"),
    (r"2\times10^{-20} x", r"x \cdot 20\times10^{-21}", r"3\times10^{-20} x"),
    (r"\pi", "3.14159", "3.14158"),
    ("2ab", "2ba", "2"),
    ("y = 2x + 1", "y = 1 + 2x", "y = 2x + 2"),
    (r"50\%", "0.5", "0.51"),
    ("3 + 4i", "4i + 3", "3 - 4i"),
]


def test_formulas_in_any_marked_wrapper():
    wrappers = [r"\boxed{X}", "<answer>X</answer>", "As $$a = 2$$, $X$.", "The answer is X", "3 + 4\n#### X"]
    cases = [
        (wrapper.replace("X", reply), {"answer": answer}, reply == equal)
        for answer, equal, near in FORMULAS
        for reply in (equal, near)
        for wrapper in wrappers
    ]
    cases += [(r"$\boxed{2}$ and $\boxed{1}$", {"answer": "1, 2"}, 1), (r"\boxed{1} or \boxed{2}", {"answer": 2}, 0)]
    replies, rows, _ = zip(*cases)
    assert [case for case, score in zip(cases, math_rewards(replies, rows)) if score != case[2]] == []


@pytest.mark.parametrize(
    "answer, reply, right",
    [
        (r"1.6\times10^{-19}", r"\boxed{3.2\times10^{-19}}", 0),
        ("5e-3", r"\boxed{0.005}", 1),
        ("42", "<answer>42</answer>", 1),
        ("42", "<answer>42", 0),
        ("42", r"First \boxed{41}. Wait, that is wrong. So \boxed{42}", 1),
        ("42", r"Put it in \boxed{ and close it: \boxed{42}", 1),
        ("18", "9 * 2 = 18, so the answer is correct.", 1),
        ("18", "The answer is 18 or 19", 0),
        ("18", "She pays $5 and then $13, so $18.", 1),
        ("10", "They cost 5$ and 10$.", 1),
        ("10", r"We get 10 for \(x\).", 1),
        ("1/3", "0.333333", 1),
        ("1/3", "0.333334", 0),
        ("1/3", "0.333", 0),
        ("0.5", "0.500001", 0),
        ("1000000", "1000000.4", 0),
        ("1234567.5", "1234568.5", 0),
        ("3", "3.0000000000000004", 1),
        ("0", "1e-30", 0),
    ],
)
def test_both_graders_agree(answer, reply, right):
    assert [number_reward(reply, {"answer": answer})] == math_rewards([reply], [{"answer": answer}]) == [right]


def test_only_cpu_time_counts_against_a_reply():
    """The worker is stopped for twice its limit in the middle of its replies, as a busy machine would delay it."""
    program = f"import runpy; worker = runpy.run_path({math_worker.__file__!r})['main']\n"
    program += "worker.__globals__['SECONDS'] = 1; worker()"
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as worker:
        worker.stdin.write('["$x+x$", "$2x$", true]\n' * 50)
        worker.stdin.flush()
        first = worker.stdout.readline()
        worker.send_signal(signal.SIGSTOP)
        time.sleep(2)
        worker.send_signal(signal.SIGCONT)
        worker.stdin.close()
        assert first + worker.stdout.read() == "true\n" * 50


@pytest.mark.parametrize(
    "reply, answer, right",
    [
        ("So 1250.", "3 + 4\n#### 1,250", 1),
        (r"\boxed{1{,}250} after 3 steps", "#### 1250", 1),
        ("She makes $18.00", "#### 18", 1),
        ("#### 7\nThat took 2 steps", 7, 1),
        ("#### Step 1\nIt is 7", 7, 1),
        ("it is -$5", "#### -5", 1),
        ("10-5", "#### -5", 0),
        ("about .5", "0.50", 1),
        ("1,2,3", "3", 1),
        ("18 or 19", "#### 18", 0),
        (r"\boxed{\frac{1}{2}}", "1", 0),
        ("it is 3/4", "4", 0),
        ("no idea", "#### 0", 0),
        ("0.00005", 0.00005, 1),
        ("5", 0.00005, 0),
        ("5", "5e-05", 0),
        ("it is 3e5", 5, 0),
        ("it is 2.5E3", 2500, 1),
        (str(10**30 + 1), 10**30, 0),
        pytest.param("9" * 5000 + "/" + "3" * 5000, 3, 1, id="long"),
        (r"<think>maybe \boxed{7}, no</think> The answer is $9$.", 9, 1),
        (r"maybe \boxed{7}, no</think> The answer is $9$.", 9, 1),
        ("It is 9. <think>Or is it 7", 9, 1),
        ("9", "<think>#### 7</think>So 9.", 1),
        ("#### 2. Add\nThe answer is 18", 18, 1),
        ("#### 2 Add the rest\nThe answer is 18", 18, 1),
        ("#### 18 dollars\nThat took 2 steps", 18, 1),
        ("\\boxed{18}\n#### 3. Check\n18 - 2 = 16", 18, 1),
        (r"\boxed{17}, or rather \boxed{18}", 18, 1),
    ],
)
def test_the_number_reward(reply, answer, right):
    assert number_reward(reply, {"answer": answer}) == right


PLAIN = {
    2.5: [r"2\frac{1}{2}", r"2 \dfrac{1}{2}", "2 1/2", "2½", r"\frac52", r"\frac{5}2", "2.50", r"\tfrac{7.5}{3}"],
    -0.5: [r"-\frac12", r"\frac{-1}{2}", "−0.5", "–.5", "-1/2", r"-\$0.50", r"\left(-\frac{1}{2}\right)"],
    -2.5: [r"-2\frac{1}{2}", r"- \frac{5}{2}"],
    1250: ["1,250", "1{,}250", r"1,\!250", r"1\,250", "1.25e3", "€1,250", r"\$1,250.00", "1250."],
    18: [r"\text{18}", r"\mathbf{18}", r"18 \text{ eggs}", r"18\%", "18%", r"18^\circ", "18°", "18kg", "18 m", "x = 18"]
    + [r"18\text{ cm}^2", "18 m²", "18/hour", "18 miles per hour", "**18**", "$18$", r"\(18\)", r"18\,\mathrm{km}"],
}


NOT_PLAIN = [
    r"2\sqrt{3}",
    r"\sqrt{2}",
    r"\sqrt2",
    "√2",
    "sqrt(2)",
    r"2\pi",
    "2π",
    "2 pi",
    "2x",
    "2^3",
    "2^{10}",
    "2**3",
]


NOT_PLAIN += ["x^2", "2²", "10^-3", "2 + 3", "2 * 3", "3 x 4", "2 + x", "x - 2", "x > 2", r"x \le 2"]


NOT_PLAIN += [r"\frac{x}{2}", r"\frac{2}{x}", r"\frac{\sqrt{3}}{2}", "2/x", "1/0", r"2\frac{3}{2}", "2:30", "1/2/2024"]


NOT_PLAIN += [
    "1.2.3",
    "2 or 3",
    "2-3",
    r"\pm 2",
    "(2, 3)",
    "[2,3)",
    "2,3",
    "2 000",
    "2 million",
    "2k",
    r"\log 2",
    "x_2",
]


NOT_PLAIN += [r"-\frac{-1}{2}", r"\frac{1}{2}3", "-(2)"]


@pytest.mark.parametrize("form", ["So it is {}", "3 and 4 give \\boxed{{{}}} in 5 steps", "3 + 4\n#### {}"])
def test_a_number_is_read_however_it_is_dressed_and_nothing_else_is(form):
    read = {text: final_number(form.format(text)) for text in [*sum(PLAIN.values(), []), *NOT_PLAIN]}
    right = {text: Fraction(value) for value, texts in PLAIN.items() for text in texts} | dict.fromkeys(NOT_PLAIN)
    assert {text: value for text, value in read.items() if value != right[text]} == {}


@pytest.mark.parametrize(
    "text",
    [
        "3 + 4 = 7.",
        "<answer>7</answer>",
        "<b>7</b>",
        "2 steps:\n- 7",
        "It's 7!",
        "7 (seven)",
        "Answer - 7",
        "- 14/2",
        r"x\approx\frac{14}{2}",
        "(7)",
    ]
    + ["答案是7个", r"x \approx 7", "She has 7 - a lot", "<<3+4=7>>7 eggs", '{"answer": 7}', "Step 2: **7**", "2. 7"],
)
def test_prose_around_a_number_does_not_hide_it(text):
    assert final_number(text) == 7


@pytest.mark.parametrize(
    "text",
    [r"<think>so \boxed{9}", "<think>9</think>", r"9, so \boxed{9", r"9, so \boxed{}", r"9 \boxed{\text{no}}"]
    + ["4 + 5 = 9\n#### yes", r"\boxed{8, 9}", r"\boxed{8} or \boxed{9}", "<think>8</think><think>9"],
)
def test_texts_that_give_no_answer(text):
    assert final_number(text) is None


def test_no_text_makes_the_reader_fail_or_take_long():
    pieces = [
        *"0123456789 .,/-{}$e\n",
        "\\frac",
        "\\boxed{",
        "####",
        "\\text{",
        "<think>",
        "</think>",
        "/day",
        "½",
        "٣",
    ]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=12)) for _ in range(3000)]
    texts += [f"\\boxed{{1{piece * 3000}!}}" for piece in pieces]
    assert {type(final_number(text)) for text in texts} == {Fraction, type(None)}


def test_a_thought_that_the_prompt_opened_is_no_answer_to_any_checker():
    template = CHATML.replace("'assistant\\n' }}", "'assistant\\n<think>\\n' }}")
    flags = job("grpo", brief_model(template=template)[1]), "--reward number math task --group-size 2 --batch-size 1"
    write_rows("sums.jsonl", [{"prompt": "?", "answer": "9", "words": ["9"]}])
    run, state = setup(*flags)
    ids = [world_of(run).tokenizer.backend.encode(f"{text}<|im_end|>").ids for text in ("it is 9", "8?</think>it is 9")]
    run = with_sampler(run, lambda *_: [[Reply(one, [0.0] * len(one), True) for one in ids]])
    _, logged = run.algo.prepare(run, state.params, take(run.data, np.arange(1)), 0)
    assert [[s["rewards"][name] for name in ("number", "math", "task")] for s in logged["samples"]] == [
        [0] * 3,
        [1] * 3,
    ]
    assert logged["samples"][0]["reply"] == "it is 9"
    assert task_reward("<think>snow?</think>star", {"words": ["snow", "star"], "answer": "star"}) == 1


MATH = [
    (r"3\sqrt{2}", r"So $\boxed{\sqrt{18}}$.", 1),
    (r"3\sqrt{2}", r"\boxed{2}", 0),
    ("2", r"\boxed{2\sqrt{3}}", 0),
    (r"\frac{1}{2}", "The answer is 0.5", 1),
    (2.5, r"\boxed{2\frac{1}{2}}", 1),
    ("$(x+1)^2$", r"\boxed{x^2 + 2x + 1}", 1),
    (r"\{1, 2\}", r"\boxed{\{2, 1\}}", 1),
    ("(1, 2]", r"\boxed{(1, 2)}", 0),
    (r"\left( 3, \frac{\pi}{2} \right)", r"\boxed{(3, \pi/2)}", 1),
    (r"We get $x = 4$, so it is $\boxed{8}$ in 2 steps.", r"\boxed{8}", 1),
    ("9 * 2 = $<<9*2=18>>18\n#### 1,800", "So she makes 1800.", 1),
    (r"\text{Evelyn}", r"\boxed{\text{Evelyn}}", 1),
    (r"\$18.90", r"\boxed{18.9}", 1),
    ("9", r"<think>\boxed{9}</think> I cannot tell.", 0),
    ("9", r"<think>\boxed{7}</think> The answer is $9$.", 1),
    ("9", "", 0),
    ("40", "She answered 200 calls in 5 days.\n#### 40 calls", 1),
    (r"\sqrt{8}", "The answer has 2 parts.\n#### $2\\sqrt{2}$", 1),
    ("1", "#### " + "9" * 5000, 0),
    ("2", r"The answer is 2\sqrt{3}", 0),
    ("The answer is 18", r"\boxed{18}", 1),
    ("1/2 cup", "It is 0.5", 1),
    (r"\text{4:30 in the morning}", r"\boxed{\text{4:30 in the morning}}", 1),
    ("no solution", r"\boxed{\text{no solution}}", 1),
]


def test_math_is_equivalence_also_off_the_main_thread():
    answers, replies, right = zip(*MATH)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(math_rewards, replies, [{"answer": answer} for answer in answers]).result() == list(right)


@pytest.mark.slow
def test_a_reply_that_would_take_for_ever_scores_0_and_the_rest_are_graded(capsys):
    replies = [r"\boxed{2}", r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\sqrt{4}}"]
    assert math_rewards(replies, [{"answer": 2}] * 3) == [1, 0, 1]
    assert "gave up on 1 of the replies" in capsys.readouterr().out


def test_which_answers_a_checker_cannot_use():
    def refused(checker, *answers):
        return [answers[n] for n, _ in sorted(unusable(checker, [{"answer": answer} for answer in answers]))]

    bad = [r"3\sqrt{2}", "yes", None, "", True, [1, 2], "1, 2", "2 and 3", "(1, 2)", "x^2 + 1", "12:30", "(18)", "18-"]
    assert refused("number", 0, "18 eggs", "3 + 4 = 7", "2 and 5 make 7", "1,250", *bad) == bad
    bad = [None, "", " ", r"\frac{1}{", "= = =", r"2\sqrt{3} meters"]
    assert refused("math", *(answer for answer, _, _ in MATH), *bad) == bad


@pytest.mark.parametrize(
    "flags, answer, cause",
    [
        ("--algo grpo --data bad.jsonl --reward number", "yes", "no number.*--reward math"),
        ("--algo grpo --data bad.jsonl --reward number --dry-run", r"3\sqrt{2}", "--reward math"),
        ("--algo ppo --data good.jsonl --eval-data bad.jsonl --reward number", None, "null or missing"),
        ("--algo sft --data good.jsonl --eval-data bad.jsonl --reward number --dry-run", "yes", "no number"),
        ("--algo grpo --data bad.jsonl --reward math --columns '{answer: answer}'", r"\frac{1}{", "cannot read"),
    ],
)
def test_many_unusable_answers_are_refused_before_step_1_with_the_first_ones_line(fresh, flags, answer, cause):
    rows = [{"question": f"{n}?", "answer": n} for n in range(20)]
    write_rows("good.jsonl", rows)
    rows[3]["question"] *= 1000  # dropped, so the cache's rows are not the file's
    rows[9]["answer"] = rows[14]["answer"] = answer
    write_rows("bad.jsonl", rows)
    with pytest.raises(UserError, match=f"bad.jsonl, line 10: .*{cause}.*cannot use: 2 of 19$"):
        fit(flags, "--max-len 1024 --model", fresh)
    assert not metrics()


def test_a_few_unusable_answers_are_left_out_and_named(fresh, capsys):
    rows = [{"question": f"{n}?", "answer": "none" if n in (5, 100, 271) else n} for n in range(272)]
    flags = "--algo grpo --max-new-tokens 2 --steps 1 --model", fresh, "--data", write_rows("a.jsonl", rows)
    run, _ = setup(*flags, "--reward number")
    assert [row for _, row in run.data] == [row for row in rows if row["answer"] != "none"]
    said = capsys.readouterr().out
    assert "3 of 272" in said and re.findall(r"a.jsonl, line (\d+)", said) == ["6", "101", "272"]
    fit(*flags, "--reward number")
    with pytest.raises(UserError, match="another --data"):  # which would shuffle three more rows
        fit(*flags, "--reward style --steps 2")


def test_generate_refuses_unusable_answers_and_math_needs_its_extra(fresh, monkeypatch):
    write_rows("a.jsonl", [{"question": "?", "answer": "yes"}])
    with pytest.raises(UserError, match="a.jsonl, line 1"):
        generate.main(f"--model {fresh} --data a.jsonl --reward number".split())
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match=r"pip install -e '.\[math]'"):
        fit("--algo grpo --data a.jsonl --reward math --model", fresh)


def test_math_gives_an_accuracy_and_a_users_function_of_that_name_does_not():
    write_rows("a.jsonl", [{"question": "?", "answer": "0.5"}])
    write_rows("b.jsonl", [{"question": "?", "answer": answer} for answer in (r"\frac12", r"\sqrt{1/4}", "1/2", "2")])
    flags = "--model tiny --data a.jsonl --eval-data b.jsonl --max-new-tokens 5"
    assert fit(flags, "--steps 30 --lr 1e-2 --reward math")[-1]["eval/accuracy"] == 0.75
    Path("mine.py").write_text("def math(completion, row):\n    return 7\n")
    (line,) = fit(flags, "--steps 0 --reward mine.py:math --out mine")
    assert line["eval/reward/math"] == 7 and "eval/accuracy" not in line
