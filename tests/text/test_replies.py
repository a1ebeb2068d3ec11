"""A grader reads only a reply's words, under any chat template."""

import re

import pytest
from chats import FOLDER, chat, tokenizer_for
from helpers import hf_model, job, setup, step_, write_rows
from playing import scripted

from nanorl.envs.graders import number_reward
from nanorl.errors import UserError
from nanorl.text.replies import final_reply
from nanorl.text.tokenizer import write_tokenizer

CALL = {"id": "call12345", "type": "function", "function": {"name": "add", "arguments": {"a": "The answer is 42."}}}
WHY = dict.fromkeys(["reasoning_content", "reasoning", "thinking"], r"So it is \boxed{41}.")


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
def test_what_any_template_writes_as_reasoning_or_as_a_call_is_no_answer(name):
    tokenizer, (question, answer), row = tokenizer_for(name), chat("Q", "It is 42."), {"answer": 42}
    stops = [token for token, id in tokenizer.special.items() if id in tokenizer.stops]
    prompt, call = tokenizer.chat.render([question], generate=True), answer | {"content": "", "tool_calls": [CALL]}
    for message, right in [(answer, True), (answer | WHY, True), (call, False), (call | WHY, False)]:
        try:
            whole = tokenizer.chat.render([question, message])
        except UserError:
            continue
        if whole.startswith(prompt) and not (prompt.rstrip().endswith("<think>") and "</think>" not in whole):
            reply = re.split("|".join(map(re.escape, stops)), whole.removeprefix(prompt))[0]
            final = final_reply(tokenizer.chat, prompt, reply)
            assert "41" not in final and number_reward(reply, row | {"final_reply": final}) == right, (reply, final)
            assert not right or final == "It is 42."
    assert final_reply(tokenizer.chat, prompt, "") == ""


THOUGHT = "<|channel>thought\nIt must be \\boxed{41}.\n<channel|>It is 42."


@pytest.mark.parametrize(
    "name, reply, right",
    [(name, THOUGHT, True) for name in ("gemma4", "gemma4_v2", "gemma4_v5", "gemma4_v10")]
    + [
        ("gemma4_v5", "<|channel>thought\nIt is 42.", False),
        ("gemma4_v5", "<|tool_call>call:add{a:41}<tool_call|>It is 42.", True),
        ("qwen3", '<tool_call>\n{"name": "calc", "arguments": {"x": 42}}\n</tool_call>', False),
        ("qwen3", 'It is 42. <tool_call>{"name": "calc", "arguments": {"x": 7', True),
        ("smollm2", '<tool_call>{"name": "calc", "arguments": {"x": 42}}</tool_call>', False),
        ("llama3_2", '{"name": "calc", "parameters": {"x": 42}}', False),
        ("gptoss", '<|channel|>commentary to=functions.calc <|constrain|>json<|message|>{"x": 42}', False),
        ("deepseek_r1_distill", "It is 42.", False),  # its prompt has opened the reasoning
        ("deepseek_r1_distill", "41</think>It is 42.", True),
    ],
)
def test_a_run_grades_by_its_templates_markers_and_a_users_reward_gets_the_whole_reply(name, reply, right):
    _, folder = hf_model("model", "llama", vocab_size=320)
    write_tokenizer(folder, tokenizer_for(name))
    flags = job("grpo", folder)
    write_rows("sums.jsonl", [{"question": "What is <think>?", "answer": 42}])
    run, state = setup(flags, "--reward number --max-new-tokens 200")
    end = run.tokenizer.backend.id_to_token(run.sampler.stops[0])
    record = step_(scripted(run, reply + end), state)["samples"][0]
    assert record["reply"] == reply and record["correct"] == right
    assert record["rewards"]["vowels"] == sum(map(reply.count, "aeiouAEIOU")) / 4


@pytest.mark.parametrize(
    "reply, right",
    [
        ("答案是42，共3步。", True),
        ("答案：42。用了3步。", True),
        ("答案为４２个，共3步", True),
        ("答：42（共3步）", True),
    ]
    + [
        ("答えは42です。3ステップ。", True),
        ("정답은 42입니다. 3단계.", True),
        ("答案是42万", False),
        ("答案是-42，共42步。", False),
    ]
    + [("答案是41，不对，应该是42", True), ("答案是3，共42步。", False)],
)
def test_an_answer_is_marked_in_chinese_japanese_and_korean_too(reply, right):
    assert number_reward(reply, {"answer": 42}) == right
