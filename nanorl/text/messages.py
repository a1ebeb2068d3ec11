"""A row's many layouts as one list of messages."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from itertools import takewhile
from typing import Any

from nanorl.errors import UserError, blame, require
from nanorl.text.remarks import UNUSED_KEY, Drop, remark
from nanorl.text.rows import ANSWER_KEYS, FILLED, PROMPT_KEYS, UnknownLayout, is_blank, parse, parts, peek, unused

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
    if not isinstance(value, str):
        return value
    with blame(name):
        return parse(value)


def without_blanks(record: dict, *read: str) -> dict:
    """`record` without the keys `read` and without empty values, which tables fill in for keys that it lacks."""
    return {key: value for key, value in record.items() if key not in read and value not in (None, "", [], {})}


def as_call(raw: Any) -> dict:
    function = raw.get("function") or raw if isinstance(raw, dict) else {}
    named = isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]
    require(named, "tool_calls must be a list of calls with names")
    call = {"name": function["name"], "arguments": as_json(function.get("arguments") or {}, "arguments")}
    while isinstance(call["arguments"], str):  # it was turned into a JSON string more than once
        call["arguments"] = as_json(call["arguments"] or {}, "arguments")
    others = without_blanks(function | raw, "name", "arguments", "function")
    return others | {"type": "function", "function": call}


def as_message(raw: Any) -> dict:
    """Keys that are not known here go on to the template. "loss": False marks an assistant turn as context."""
    require(isinstance(raw, dict), "a message must be an object with a role and content")
    if len(raw) == 2 and raw.get("role") in ("system", "user", "assistant") and isinstance(raw.get("content"), str):
        return {"role": raw["role"], "content": raw["content"]}  # most are so, and this saves time
    role, key = str(raw.get("role") or raw.get("from")), "content" if raw.get("content") is not None else "value"
    require(raw.get("role") or raw.get("from"), f'a message must have a "role", but this has {list(raw)}')
    if (role := role.strip().lower() if role_of(raw) else role) not in ROLES:
        remark(f'with the role "{role}", whose messages are only context')
    require(raw.get("weight") in (None, 0, 1), 'a message\'s "weight" must be 0 or 1')
    if role == "function_call":  # ShareGPT's: the content is one call or several
        calls = as_json(raw.get(key), role)
        raw = raw | {key: "", "tool_calls": calls if isinstance(calls, list) and calls else [calls]}
    role, content = ROLES.get(role, role), raw.get(key)
    if thoughts := [part for part in parts(content).values() if parts(part).get("type") in REASONING_KEYS]:
        texts = [part.get("text") or part.get(part["type"]) or part.get("value") or "" for part in thoughts]
        reasoning = "".join(as_text(text, "reasoning") for text in [raw.get("reasoning_content") or "", *texts])
        raw = raw | {"reasoning_content": reasoning}
        content = [part for part in parts(content).values() if part not in thoughts]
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
        others = without_blanks(part, "type", "text" if part.get("text") is not None else "value")
        message |= {f"content.{name}": value for name, value in others.items()}
    return {"role": role, "content": text} | message


def role_of(value: Any) -> str | None:
    """If it is a message with one of the usual roles, that role."""
    return ROLES.get(str(parts(value).get("role") or parts(value).get("from")).strip().lower())


def is_message(value: Any) -> bool:
    return bool(role_of(value) and value.keys() & {"content", "value", "tool_calls"})


def chats_in(value: Any, path: str) -> dict[str, list]:
    """Each list of messages in `value`, by its path."""
    if isinstance(value, list) and any(map(is_message, value)):
        return {path: value}
    return {at: chat for key, item in parts(value).items() for at, chat in chats_in(item, f"{path}.{key}").items()}


def unwrapped(value: Any, name: str) -> Any:
    """If `value` is no message but holds one list of them, at any depth, that list. All else in it gets a remark."""
    if isinstance(value, dict) and isinstance(value.get("role", value.get("from")), list):  # as `datasets` may save it
        with blame(name, ValueError, TypeError):
            return [dict(zip(value, message)) for message in zip(*value.values(), strict=True)]
    if is_message(value) or len(chats := chats_in(value, name)) != 1 or name in chats:
        return value
    for path in unused(value, set(chats), f"{name}."):
        remark(f'{UNUSED_KEY} "{path}", which is not used')
    return chats.popitem()[1]


def in_calls_order(messages: list[dict]) -> list[dict]:
    """Most templates show no ids, so each result must have its call's place. They match by id, or else by name."""
    for i in (i for i, message in enumerate(messages, 1) if "tool_calls" in message):
        results = list(takewhile(lambda message: message["role"] == "tool", messages[i:]))
        calls = [(call["function"]["name"], call.get("id")) for call in messages[i - 1]["tool_calls"]]
        for key, order in zip(("name", "tool_call_id"), zip(*calls)):
            if all(order.count(result.get(key)) == 1 for result in results):
                results.sort(key=lambda result: order.index(result.get(key)))
        messages[i : i + len(results)] = results
    return messages


def as_messages(row: dict, key: str, role: str) -> list[dict]:
    """`row[key]` is some messages, which may be a JSON string, one message, or the content of one from `role`."""
    value = unwrapped(row.get(key), key)
    value = [value] if isinstance(value, dict) else value
    if isinstance(value, str) and re.match(r"\s*\[\s*\{", value):
        with suppress(UserError):
            if any(map(is_message, items := parse(value))):
                value = items
                remark(f'whose "{key}" is read as messages in a JSON string')
        if isinstance(value, str) and re.search(r"""["'](role|from)["']: *["'](user|human|assistant|gpt)""", value):
            remark(f'whose "{key}" looks like messages but is not a JSON list, so it is taken as text')
    if isinstance(value, list) and any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value):
        return [as_message(item) for item in value]
    as_text(value, f'"{key}"')
    return [as_message({"role": role, "content": value})]


def with_system(row: dict, messages: list[dict]) -> list[dict]:
    wanted = messages[0]["role"] not in ("system", "developer") and row.get("system")
    return in_calls_order(as_messages(row, "system", "system") + messages if wanted else messages)


def present(row: dict, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that the row has. Any that --columns filled come first."""
    found = [key for key in keys if peek(row, key) is not None]
    return sorted(found, key=lambda key: key not in (peek(row, FILLED) or ()))


def only_chat(row: dict, answered: bool) -> list[str]:
    """Its key, if the row has just one list of messages, and that is a whole chat."""
    found = [(key, chat) for key in row for chat in chats_in(peek(row, key), key).values()]
    whole = [key for key, chat in found if role_of(chat[0]) != "assistant"]
    return whole if len(found) == 1 and (not answered or role_of(found[0][1][-1]) == "assistant") else []


def chat_of(row: dict, answered: bool = True) -> list[dict]:
    """The row's messages. Unless `answered`, a last assistant message is dropped or need not be there."""
    if not (keys := present(row, PROMPT_KEYS) or only_chat(row, answered)):
        raise UnknownLayout(row, f"expected {', '.join(PROMPT_KEYS)}", "prompt", *["completion"] * answered)
    require(not row.get("history"), '"history" is not supported; put earlier turns in "messages"')
    key = next((key for key in keys if not is_blank(peek(row, key))), keys[0])
    if key != keys[0]:
        remark(f'whose "{keys[0]}" is empty, so "{key}" is the prompt')
    if key not in ANSWER_KEYS:
        turns = unwrapped(as_json(row[key], key), key)
        require(isinstance(turns, list) and turns, f'"{key}" must be a list of messages')
        if not answered and role_of(turns[-1]) == "assistant":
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
            raise UnknownLayout(row, f'expected "{ANSWER_KEYS[key]}" beside "{key}"', key, ANSWER_KEYS[key])
        context = [message | {"loss": False} if message["role"] == "assistant" else message for message in messages]
        messages = joined(context, as_messages(row, [*answers, ANSWER_KEYS[key]][0], "assistant"))
    return with_system(row, messages)


def joined(prompt: list[dict], answer: list[dict]) -> list[dict]:
    """If the prompt ends with the start of an assistant's turn, the answer continues that turn."""
    last, first = prompt[-1], answer[0]
    if not last["role"] == first["role"] == "assistant" or "tool_calls" in last:
        return prompt + answer
    remark("whose answer continues the prompt's last assistant message")
    texts = {"content": last["content"] + first["content"], GIVEN: last["content"]}
    return [*prompt[:-1], without_blanks(last, "loss") | first | texts, *answer[1:]]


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
        raise UnknownLayout(row, 'expected "chosen" and "rejected"', "prompt", "chosen", "rejected")

    def whole_chat(key: str) -> list[dict]:
        if isinstance(row[key], str) and row[key].lstrip().startswith("Human:") and not present(row, PROMPT_KEYS):
            return with_system(row, transcript(row[key]))
        side = as_messages(row, key, "assistant")
        return with_system(row, joined(chat_of(row, False), side) if side[0]["role"] == "assistant" else side)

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
    words = message["content"].removeprefix(message.get(GIVEN, "")).strip()
    return not words and not message.keys() & {"tool_calls", *REASONING_KEYS}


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
