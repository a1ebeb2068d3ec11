"""The rows' many layouts, reduced to one list of messages."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from nanorl.errors import UserError, require
from nanorl.io.terminal import blame
from nanorl.text.columns import ANSWER_KEYS, FILLED, PROMPT_KEYS, Drop, is_blank, peek, remark, unknown_layout
from nanorl.text.values import parse

ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}
ROLES |= {"function_call": "assistant", "observation": "tool"}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
GIVEN = "_given"  # a message's key for the start of its content, if that is part of the prompt
SAMPLED_ANEW = "with a last assistant message that is not part of the prompt"


def as_text(value: Any, name: str) -> str:
    """A string, a number's digits, or a list of text parts."""
    if isinstance(value, list):
        for part in value:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            require(kind == "text", f"{name} has a part of type {kind!r}; only text parts can be trained")
        return "".join(as_text(part.get("value") if part.get("text") is None else part["text"], name) for part in value)
    number = type(value) is int or type(value) is float and math.isfinite(value)
    if not (number or isinstance(value, str)):
        raise UserError(f"{name} must be text, but is {'null or missing' if value is None else json.dumps(value)[:40]}")
    return f"{Decimal(str(value)):f}" if number else value  # str alone would give 5e-05


def as_json(value: Any, name: str) -> Any:
    """A field that may hold its value as a JSON string."""
    with blame(name):
        return parse(value) if isinstance(value, str) else value


def without_blanks(record: dict, *read: str) -> dict:
    """`record` without the keys `read` and without empty values, which tables fill in for keys that it lacks."""
    return {key: value for key, value in record.items() if key not in read and value not in (None, "", [], {})}


def as_call(raw: Any) -> dict:
    function = raw.get("function") or raw if isinstance(raw, dict) else {}
    named = isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]
    require(named, "tool_calls must be a list of calls with names")
    call = {"name": function["name"], "arguments": as_json(function.get("arguments") or {}, "arguments")}
    others = without_blanks(function | raw, "name", "arguments", "function")
    return others | {"type": "function", "function": call}


def as_message(raw: Any) -> dict:
    """Keys that are not known here go on to the template. "loss": False marks an assistant turn as context."""
    require(isinstance(raw, dict), "a message must be an object with a role and content")
    role, key = str(raw.get("role") or raw.get("from")), "content" if raw.get("content") is not None else "value"
    require(role in ROLES, f"unknown role {role!r}; the roles are {', '.join(ROLES)}")
    require(raw.get("weight") in (None, 0, 1), 'a message\'s "weight" must be 0 or 1')
    if role == "function_call":  # ShareGPT's: the content is one call or several
        calls = as_json(raw.get(key), role)
        raw = raw | {key: "", "tool_calls": calls if isinstance(calls, list) and calls else [calls]}
    role, content = ROLES[role], raw.get(key)
    switches = [name for name in ("loss", "weight") if raw.get(name) in (0, role == "assistant")]
    message = without_blanks(raw, "role", "from", key, *switches)
    if role == "assistant" and not all(raw[name] for name in switches):
        message["loss"] = False
    for name in message.keys() & REASONING_KEYS:
        message[name] = as_text(message[name], name)
    if calls := as_json(message.pop("tool_calls", None), "tool_calls"):
        require(isinstance(calls, list), "tool_calls must be a list of calls with names")
        message["tool_calls"] = [as_call(call) for call in calls]
    content = "" if content is None and message.keys() & {"tool_calls", *REASONING_KEYS} else content
    text = as_text(content, f"the {role} message")
    for part in content if isinstance(content, list) else []:
        message |= {
            f"content.{name}": value
            for name, value in without_blanks(part, "type", "text" if part.get("text") is not None else "value").items()
        }
    return {"role": role, "content": text} | message


def is_message(value: Any) -> bool:
    known = isinstance(value, dict) and str(value.get("role") or value.get("from")) in ROLES
    return known and bool(value.keys() & {"content", "value", "tool_calls"})


def as_messages(row: dict, key: str, role: str) -> list[dict]:
    """`row[key]` is some messages, which may be a JSON string, one message, or the content of one from `role`."""
    value = [row[key]] if isinstance(row.get(key), dict) else row.get(key)
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        with suppress(UserError):
            if all(map(is_message, items := parse(value))):
                value = items
                remark(f'whose "{key}" is read as messages in a JSON string')
        if isinstance(value, str) and re.search(r"""["'](role|from)["']: *["'](user|human|assistant|gpt)""", value):
            remark(f'whose "{key}" looks like messages but is not a JSON list, so it is taken as text')
    if isinstance(value, list) and any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value):
        return [as_message(item) for item in value]
    as_text(value, f'"{key}"')
    return [as_message({"role": role, "content": value})]


def with_system(row: dict, messages: list[dict]) -> list[dict]:
    if messages[0]["role"] != "system" and row.get("system"):
        return as_messages(row, "system", "system") + messages
    return messages


def present(row: dict, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that the row has. Any that --columns filled come first."""
    found = [key for key in keys if peek(row, key) is not None]
    return sorted(found, key=lambda key: key not in (peek(row, FILLED) or ()))


def chat_of(row: dict, answered: bool = True) -> list[dict]:
    """The row's messages. Unless `answered`, a last assistant message is dropped or need not be there."""
    if not (keys := present(row, PROMPT_KEYS)):
        raise unknown_layout(row, f"expected {', '.join(PROMPT_KEYS)}", "prompt", *["completion"] * answered)
    require(not row.get("history"), '"history" is not supported; put earlier turns in "messages"')
    key = next((key for key in keys if not is_blank(peek(row, key))), keys[0])
    if key != keys[0]:
        remark(f'whose "{keys[0]}" is empty, so "{key}" is the prompt')
    if key not in ANSWER_KEYS:
        turns = as_json(row[key], key)
        require(isinstance(turns, list) and turns, f'"{key}" must be a list of messages')
        last = turns[-1] if isinstance(turns[-1], dict) else {}
        if not answered and ROLES.get(str(last.get("role") or last.get("from"))) == "assistant":
            turns = turns[:-1]
            remark(SAMPLED_ANEW)
        require(turns, "the chat has no prompt")
        return with_system(row, [as_message(turn) for turn in turns])
    messages = as_messages(row, key, "user")
    if (key == "instruction" or "input" in (peek(row, FILLED) or ())) and row.get("input") not in (None, ""):
        messages[-1]["content"] += "\n\n" + as_text(row["input"], '"input"')
    if not any(message["content"].strip() for message in messages):
        remark("with an empty prompt")
    if answered:
        answers = present(row, [ANSWER_KEYS[key], *ANSWER_KEYS.values()])
        if not answers and ANSWER_KEYS[key] not in row:
            raise unknown_layout(row, f'expected "{ANSWER_KEYS[key]}" beside "{key}"', key, ANSWER_KEYS[key])
        context = [message | {"loss": False} if message["role"] == "assistant" else message for message in messages]
        messages = joined(context, as_messages(row, [*answers, ANSWER_KEYS[key]][0], "assistant"))
    return with_system(row, messages)


def joined(prompt: list[dict], answer: list[dict]) -> list[dict]:
    """If the prompt ends with the start of an assistant's turn, the answer continues that turn."""
    last, first = prompt[-1], answer[0]
    if not last["role"] == first["role"] == "assistant" or "tool_calls" in last:
        return prompt + answer
    remark("whose answer continues the prompt's last assistant message")
    turn = (
        without_blanks(last, "loss") | first | {"content": last["content"] + first["content"], GIVEN: last["content"]}
    )
    return [*prompt[:-1], turn, *answer[1:]]


def transcript(text: str) -> list[dict]:
    """hh-rlhf's chats, in which "\\n\\nHuman: " and "\\n\\nAssistant: " take turns. Out of turn, they are text."""
    rest, messages = text.lstrip().removeprefix("Human:"), list[dict]()
    while True:
        role, following = [("user", "\n\nAssistant:"), ("assistant", "\n\nHuman:")][len(messages) % 2]
        content, found, rest = rest.partition(following)
        messages.append({"role": role, "content": content.removeprefix(" ")})
        if not found:
            return messages


def comparable(message: dict) -> list:
    """The parts of a message that decide whether two are the same. Ids and scores do not."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return [calls, *map(message.get, ("role", "content", *REASONING_KEYS))]


def pair_of(row: dict) -> tuple[list[dict], list[dict], int]:
    """The chosen chat, the rejected chat, and the number of messages that they start with in common."""
    if not {"chosen", "rejected"} <= row.keys():
        raise unknown_layout(row, 'expected "chosen" and "rejected"', "prompt", "chosen", "rejected")

    def whole_chat(key: str) -> list[dict]:
        if isinstance(row[key], str) and row[key].lstrip().startswith("Human:") and not present(row, PROMPT_KEYS):
            return with_system(row, transcript(row[key]))
        side = as_messages(row, key, "assistant")
        return joined(chat_of(row, False), side) if side[0]["role"] == "assistant" else with_system(row, side)

    a, b = whole_chat("chosen"), whole_chat("rejected")
    common = next((i for i, (x, y) in enumerate(zip(a, b)) if comparable(x) != comparable(y)), None)
    if common is None and len(a) != len(b):
        raise Drop("chosen and rejected are identical until one of them ends")
    if common is None:
        return a, b, len(a) - 1
    answers = a[common]["role"] == b[common]["role"] == "assistant"
    require(answers, "chosen and rejected must share a prompt, and first differ in an assistant message")
    if is_empty(a[common]):
        remark("whose chosen answer is empty, which trains as it is")
    return a, b, common


def is_empty(message: dict) -> bool:
    return not (
        message["content"].removeprefix(message.get(GIVEN, "")).strip()
        or message.keys() & {"tool_calls", *REASONING_KEYS}
    )


def has_prompt(row: dict) -> bool:
    return "chosen" in row or bool(present(row, PROMPT_KEYS))


def prompt_of(row: dict) -> list[dict]:
    """The messages that a sampled reply follows."""
    if "chosen" in row and not present(row, PROMPT_KEYS):
        messages, _, end = pair_of(row)
    else:
        messages = chat_of(row, answered=False)
        end = len(messages) - (messages[-1]["role"] == "assistant")
    require(end, "the chat has no prompt")
    if end < len(messages):
        remark(SAMPLED_ANEW)
    return messages[:end]


def tools_of(row: dict, messages: list[dict]) -> list | None:
    """The tools on offer, from the row or a message."""
    offers = [offer for offer in (row.get("tools"), *(message.get("tools") for message in messages)) if offer]
    tools, *others = [as_json(offer, "tools") for offer in offers] or [None]
    require(tools is None or isinstance(tools, list), '"tools" must be a list')
    if any(other != tools for other in others):
        remark('with several lists of "tools", of which only the first is shown')
    return tools or None
