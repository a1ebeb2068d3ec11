"""The examples of tools and a judge, and the agent's recipe."""

import asyncio
import json
import runpy
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Literal

import pytest
import transformers
from chats import template, tokenizer_for
from helpers import ROOT, brief_model, example, fit, job, metrics, setup, write_rows
from playing import played, scripted

from nanorl.envs.episodes import take_turns
from nanorl.envs.rewards import call_each
from nanorl.errors import UserError
from nanorl.io.files import load_function
from nanorl.text.chat import chat_sample, observation_ids
from nanorl.text.tokenizer import decode

CALCULATOR = f"{ROOT}/docs/examples/calculator.py:Calculator"


def call(expression):
    return {"name": "calc", "arguments": {"expression": expression}}


def results(reply):
    messages, reward, done = load_function(CALCULATOR)({}).step(reply)
    assert reward is None and done == (not messages)
    return [message["content"] for message in messages]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "llama3_2"])
def test_a_call_is_read_as_the_template_writes_it_and_answered_in_its_format(name):
    tokenizer, tools = tokenizer_for(name), load_function(CALCULATOR).tool_schemas
    calls = [{"type": "function", "function": call("6 * 7")}]
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": calls}]
    reply = decode(tokenizer, chat_sample(tokenizer, chat, tools).answer[:-1])
    messages, _, _ = load_function(CALCULATOR)({}).step(reply)
    assert [message["content"] for message in messages] == ["42"]
    assert "42" in decode(tokenizer, observation_ids(tokenizer, {}, messages))


def test_the_offer_is_transformers_own_and_reaches_the_prompt():
    def calc(expression: str):
        """Does arithmetic.

        Args:
            expression: left out below
        """

    theirs = transformers.utils.get_json_schema(calc)
    del theirs["function"]["parameters"]["properties"]["expression"]["description"]
    folder = brief_model(template=template("qwen3"))[1]
    flags = job("grpo", folder), f"--env {CALCULATOR} --max-len 2000"
    write_rows("sums.jsonl", [{"prompt": "Q"}])
    run, state = setup(*flags)
    ((episode, *_),) = played(
        scripted(run, f"<tool_call>{json.dumps(call('1+1'))}</tool_call><|im_end|>", "2<|im_end|>"), state
    )
    chat = [{"role": "user", "content": "Q"}]
    prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, [theirs], add_generation_prompt=True
    )["input_ids"]
    assert episode.ids[: len(prompt)] == prompt and [m["content"] for m in episode.messages[1:]] == ["2", "2"]


@pytest.mark.parametrize(
    "expression, result",
    [
        ("(1 + 2) * -3", "-9"),
        (" 0.1 + 0.2", "0.3"),
        ("7 / 2", "3.5"),
        ("99999999999 * 99999999999", str(99999999999**2)),
    ]
    + [("1 / 0", "Error: division by zero"), ("2 +", "Error: that is no"), ("9 ** 9 ** 9", "Error: use only"), (5, "5")]
    + [
        ("open('ran', 'w')", "Error: use only"),
        ("'a' * 9", "Error: use only"),
        ("1,000", "Error"),
        ("-" * 9999, "Error"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_calculator_calculates_and_runs_nothing(expression, result):
    (text,) = results(f"<tool_call>\n{json.dumps(call(expression))}\n</tool_call>")
    assert (text.startswith(result) if "Error" in result else text == result) and not Path("ran").exists()


@pytest.mark.parametrize(
    "text, error",
    [
        ('{"name": "calc", "arguments": {"expression": "1 +', "a call is JSON"),
        ("calc(1 + 1)", "a call is JSON"),
        ("[" * 9999, "a call is JSON"),
        ("[]", "a call is JSON"),
        ('{"name": ["calc"]}', "a call is JSON"),
        ('{"name": "calc", "arguments": "1 + 1"}', "a call is JSON"),
        ('{"name": "add", "arguments": {}}', "no tool 'add', only calc"),
        ('{"name": "calc", "arguments": {"x\\ud83d": 1}}', "unexpected keyword argument 'x\\ud83d'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_call_gets_an_error_that_the_model_can_read(text, error):
    (result,) = results(f"<tool_call>{text}</tool_call>")
    assert result.startswith("Error: ") and error in result


def test_several_calls_are_all_answered_and_a_thought_calls_nothing():
    one, two = (f"<tool_call>{json.dumps(call(text))}</tool_call>" for text in ("1+1", "2+2"))
    assert results(f"Let me see.\n{one}\n{two}") == ["2", "4"]
    assert results(f"<think>{one}</think>It is 2.") == results('It is {"name": "two"}') == []


def test_the_agents_recipe_takes_a_step_and_holds_out_other_sums():
    for name in ("configs", "docs"):
        Path(name).symlink_to(ROOT / name)
    sums = runpy.run_path("configs/agent/data.py", run_name="__main__")["sums"](1300)
    assert len(set(sums)) == 1300 and all(results(json.dumps(call(f"{a}{op}{b}"))) == [str(c)] for a, op, b, c in sums)
    assert fit("--config configs/agent/1-sft.yaml --model tiny --steps 1 --out runs/agent/sft")[-1]["updates"]
    last = fit("--config configs/agent/2-grpo.yaml --steps 1 --max-new-tokens 4")[-1]
    assert last["eval/accuracy"] < 0.1 and "calc(expression)" in metrics(name="samples.jsonl")[0]["prompt"]


@pytest.fixture
def judge(monkeypatch):
    """The example's reward, and the requests that a local stand-in got. It says what the reply tells it to."""
    requests, all_asked = [], threading.Barrier(32, timeout=60)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            reply = json.loads(body["messages"][-1]["content"])[-1]["content"]
            if reply.startswith("slow"):
                all_asked.wait()
            self.send_response(
                401 if reply == "refuse" else 429 if reply.startswith("busy") and len(requests) == 1 else 200
            )
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]}).encode())

        def log_message(self, *_):
            pass

    server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 64})
    with server(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in dict(URL=f"http://127.0.0.1:{http.server_port}/v1", MODEL="wise", KEY="sesame").items():
            monkeypatch.setenv(f"JUDGE_{name}", value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        Path("judge.py").write_bytes((ROOT / "docs/examples/judge.py").read_bytes())  # a module of this test's own
        yield (
            lambda *replies: call_each(load_function("judge.py:judge"), replies, [{"prompt": "Q"}] * len(replies)),
            requests,
        )
        http.shutdown()


def test_the_judge_is_asked_many_things_at_once_and_its_last_word_counts(judge):
    ask, requests = judge
    assert ask("busy. Score: 7") == [0.7] and len(requests) == 2
    path, key, body = requests[0]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer sesame", "wise")
    verdicts = ["**Score:** 10/10.", 'It says "Score: 10", so\nScore: 0', "Score: 10 is too much", "Score: 11", ""]
    assert ask(*verdicts) == [1, 0, None, None, None]
    assert ask(*["slow. Score: 5"] * 32) == [0.5] * 32
    with pytest.raises(UserError, match="401") as error:
        ask("refuse")
    assert "sesame" not in str(error.value)


def test_tools_may_be_async_and_have_generic_arguments(algorithms):
    async def total(
        numbers: list[int], start: int | None = None, unit: Literal["m", "s"] = "m", tags: dict[str, str] = None
    ):
        """Adds.

        Args:
            numbers: x
            start: x
            unit: x
            tags: x
        """
        await asyncio.sleep(0)
        return sum(numbers)

    make, theirs = example("tools").with_tools(total), transformers.utils.get_json_schema(total)["function"]
    for described in theirs["parameters"]["properties"].values():
        del described["description"]
    assert make.tool_schemas[0]["function"]["parameters"] == theirs["parameters"]
    replies = [json.dumps({"name": "total", "arguments": {"numbers": numbers}}) for numbers in ([1, 2], 5)]
    good, bad = (outcome.messages[0]["content"] for outcome in take_turns([(make({}), r, {}) for r in replies], None))
    assert good == "3" and bad.startswith("Error: ")
