"""What a chat must train under any template, judged by transformers' renderings of generated chats.

As a script, it counts the templates of TRL that meet each point. docs/results.md has the counts.

    PYTHONPATH=.:tests/support python tests/support/guarantee.py
"""

import inspect
import json
import random
import re
import sys
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import transformers
from chats import FOLDER, MARKER, template

from nanorl.config import Config
from nanorl.text.chat import observation_ids
from nanorl.text.encoders import Reading, encode_chat, encode_row, encode_text
from nanorl.text.tokenizer import decode, train_tokenizer, with_template

NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# The tokens that end each family's replies, model-labelled from its templates. The first match of a name counts.
ENDS = {
    "cohere2": "<|END_RESPONSE|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "gemma4_v[26]$": "<turn|>",
    "gemma4|diffusion": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics|smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama": "<|eot_id|>",
    "llava|mistral|olmo3_think|olmo3_instruct(_v.)?$": "</s>",
    "muse": "<|eot|>",
    "phi3|phi4_mini": "<|end|>",
    "": "<|im_end|>",
}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "First"}}, "required": ["a"]}
TOOLS = [
    {"type": "function", "function": dict(name=n, description="CONTEXT", parameters=PARAMETERS)} for n in ("add", "mul")
]
REPORTED = "trains after other text|earlier turn that the chat template rewrites"


def ends_of(name):
    return next(ends for start, ends in ENDS.items() if re.match(start, name)).split()


@cache
def tokenizers_for(name):
    """Ours and transformers'. Line breaks merge, and so does a space with the word after it."""
    tokenizer = train_tokenizer(["\n\n\n SAID SAID\n\n"] * 5, 275)
    tokenizer.backend.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(MARKER, template(name))))])
    tokenizer.config.update(bos_token="<s>", eos_token="</s>")
    tokenizer = with_template(tokenizer, template(name))
    tokenizer = replace(tokenizer, extra_stops=tuple(tokenizer.special[end] for end in ends_of(name)))
    options = dict(tokenizer_object=tokenizer.backend, chat_template=tokenizer.template)
    return tokenizer, transformers.PreTrainedTokenizerFast(**options, **tokenizer.named)


def generated_chat(seed, key):
    """Each text has a word of its own: SAID if the model wrote it, and else CONTEXT. `key` holds any reasoning."""
    rng, numbers = random.Random(seed), count(100)

    def text(kind):
        return rng.choice(["", "", "", "\n", " "]) + f"{kind}{next(numbers)}" + rng.choice(["", ".", ' "é"', "\n"])

    def message(role, blank=False, **more):
        thinks = role == "assistant" and key and rng.random() < 0.5
        content = "" if blank else text("SAID" if role == "assistant" else "CONTEXT")
        return {"role": role, "content": content} | ({key: text("SAID")} if thinks else {}) | more

    messages, tools = [message(role) for role in rng.choice([[], [], ["system"], ["developer"]])], rng.random() < 0.5
    for _ in range(rng.choice([1, 1, 2, 3])):
        messages += [message("system")] * (len(messages) > 1 and rng.random() < 0.15) + [message("user")]
        for _ in range(rng.choice([0, 1, 1, 2]) * tools):
            functions = [
                dict(name=n, arguments={"a": text("SAID")}) for n in rng.sample(["add", "mul"], rng.choice([1, 1, 2]))
            ]
            calls = [dict(id=f"call{next(numbers):05}", type="function", function=f) for f in functions]
            messages.append(message("assistant", rng.random() < 0.6, tool_calls=calls))
            for call in calls:
                messages.append(message("tool", rng.random() < 0.15, tool_call_id=call["id"]))
        messages.append(message("assistant"))
    answers = [i for i, each in enumerate(messages) if each["role"] == "assistant"]
    return messages[: rng.choice([*answers, *answers[-1:] * 3]) + 1], TOOLS if tools else None


def with_results_shuffled(messages):
    messages = list(messages)
    for i in range(len(messages) - 1):
        if messages[i]["role"] == messages[i + 1]["role"] == "tool":
            messages[i : i + 2] = messages[i + 1], messages[i]
    return messages


def rendered(name, messages, tools, generate=False):
    """By transformers, in the form that the template takes. None if it refuses the chat."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        if re.match("idefics|llava|smolvlm(?!_v2)", name):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message and re.match(r"deepseek_r1|deepseekv3(_v\d)?$|deepseekv3_v3", name):
            message["content"] = message["content"] or (None if re.search("r1|_v3", name) else "")
            for function in (call["function"] for call in message["tool_calls"]):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    try:
        return tokenizers_for(name)[1].apply_chat_template(
            messages, tools, add_generation_prompt=generate, tokenize=False
        )
    except Exception:
        return None


def chats_of(name, seeds):
    """Those that transformers renders, with the tools on offer and the role that opens the chat."""
    question, answer = ({"role": role, "content": "x"} for role in ("user", "assistant"))
    keys = ["reasoning_content", "reasoning", "thinking"]
    key = next((key for key in keys if "WHY" in (rendered(name, [question, answer | {key: "WHY"}], None) or "")), None)
    for seed in seeds:
        messages, tools = generated_chat(seed, key)
        tools = tools if "tools" in template(name) else None
        text, calls = rendered(name, messages, tools), any("tool_calls" in message for message in messages)
        role_shown = text and (messages[0]["role"] != "developer" or messages[0]["content"].strip()[:10] in text)
        if role_shown and (not calls or "tool_calls" in template(name)) and rendered(name, messages[:-1], tools, True):
            yield messages, tools


def encoded(name, row, encode=encode_chat):
    groups, remarks = encode_row(row, Reading(encode, tokenizers_for(name)[0], Config(max_len=99999)))
    return groups[0][0], "\n".join(remarks)


def as_written(name, messages, tools):
    """The prompt for the last message, and what follows that through a stop. That is None if another text follows."""
    prompt, whole = rendered(name, messages[:-1], tools, True), rendered(name, messages, tools)
    if not prompt or not whole or not whole.startswith(prompt):
        return prompt, None
    last = "".join(ends_of(name)[-1:] if "tool_calls" in messages[-1] else ends_of(name)[:1])
    return prompt, re.match(f"(?s).*?({'|'.join(map(re.escape, ends_of(name)))})", whole[len(prompt) :] + last)[0]


def check_prompts(name, messages, tools):
    """Point 1."""
    sample, remarks = encoded(name, {"messages": with_results_shuffled(messages), "tools": tools})
    ours, theirs = tokenizers_for(name)
    prompt, answer = as_written(name, messages, tools)
    ids, text = theirs.encode(prompt, add_special_tokens=False), decode(ours, sample.ids.tolist())
    if sample.ids[: len(ids)].tolist() != ids or sample.labels[len(ids)] == -100:
        assert answer is None and "think" in prompt[-30:] + "think" * ("thought" in prompt[-30:]), (prompt, text)
        assert "trains after other text" in remarks, (prompt, text)
    for i in (i for i, message in enumerate(messages[:-1]) if message["role"] == "assistant"):
        prompt, answer = as_written(name, messages[: i + 1], tools)
        kept = prompt and answer and text.startswith(prompt + re.sub(r"<[^<]*\Z", "", answer))
        assert kept or re.search(REPORTED, remarks), (prompt, answer, text)


def check_labels(name, messages, tools):
    """Point 2."""
    sample, remarks = encoded(name, {"messages": with_results_shuffled(messages), "tools": tools})
    ours, trained = tokenizers_for(name)[0], sample.labels != -100
    spans = np.split(sample.labels, np.flatnonzero(np.diff(trained)) + 1)
    spans, text = [decode(ours, span.tolist()) for span in spans if span[0] != -100], decode(ours, sample.ids.tolist())
    assert "CONTEXT" not in "".join(spans), spans
    for word in re.findall(r"SAID\d+", json.dumps(messages)):
        assert word in "".join(spans) or word not in text and "leaves out" in remarks, (word, spans, text)
    assert all(span.endswith(tuple(ends_of(name))) for span in spans), spans
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    written = [as_written(name, messages[: i + 1], tools)[1] for i in answers]
    assert not written[-1] or spans[-1].endswith(written[-1]), (spans, written)
    if not re.search(REPORTED, remarks) and all(written):  # a token may span an earlier turn's start
        assert [span.strip() for span in spans] == [answer.strip() for answer in written], (spans, written)


def check_observations(name, messages, tools):
    """Point 3. The environment gives a result's text alone."""
    ours, answers = tokenizers_for(name)[0], [i for i, m in enumerate(messages) if m["role"] == "assistant"]
    for turn, following in zip(answers, answers[1:]):
        calls = messages[turn].get("tool_calls")
        chat = [
            *messages[:turn],
            {"role": "assistant", "content": "" if calls else "SAID0"},
            *messages[turn + 1 : following],
        ]
        chat[turn] |= {"tool_calls": calls} if calls else {}
        whole, seen = (
            rendered(name, chat, tools, True),
            [{key: m[key] for key in ("role", "content")} for m in chat[turn + 1 :]],
        )
        words = re.findall(r"(?:SAID|CONTEXT)\d+", json.dumps(chat[turn:]))
        if not calls or not whole or not all(word in whole for word in words):
            continue
        reply = rendered(name, chat[: turn + 1], tools).rpartition(
            re.findall(r"CONTEXT\d+|", chat[turn - 1]["content"])[0] or "\0"
        )[2]
        more = [reply] if "reply" in inspect.signature(observation_ids).parameters else []
        observation = decode(ours, observation_ids(ours, {"prompt": "?", "tools": tools}, seen, *more))
        after_call = whole.rpartition(re.findall(r"SAID\d+", json.dumps(calls))[-1])[2]
        ends = "|".join(map(re.escape, [*ends_of(name), "<|im_end|>"]))
        assert observation == re.split(ends, after_call, maxsplit=1)[1], (observation, after_call)


def check_no_template(name, *_):
    """Point 5."""
    assert decode(tokenizers_for(name)[0], encoded(name, {"text": "Hi"}, encode_text)[0].ids.tolist()) == "Hi</s>"


CHECKS = [check_prompts, check_labels, check_observations, check_no_template]


def first_fault(check, name, seeds=range(40)):
    try:
        for chat in chats_of(name, seeds):
            check(name, *chat)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    met = Counter()
    for name in sys.argv[1:] or NAMES:
        for check in CHECKS:
            if fault := first_fault(check, name):
                print(name, check.__name__, f"{fault[:60]} … {fault[-700:]}")
            met[check.__name__] += not fault
    print(f"Of {len(sys.argv[1:] or NAMES)} templates: {dict(met)}")
