"""Data files as people save them, read into rows, and the rows' many layouts reduced to one list of messages."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from nanorl.errors import UserError, blame, require

MAX_ROW = 2**23  # characters: a few long novels
TOO_LONG = f"the row is over the limit of {MAX_ROW:,} characters"
ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}
ANSWER_KEYS = {"prompt": "completion", "instruction": "output", "question": "answer"}


def unique_keys(pairs: list[tuple[str, Any]]) -> dict:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise UserError(f"the key {next(a for a, b in zip(keys, keys[1:]) if a == b)!r} is given twice")
    return result


def parse(text: str) -> Any:
    try:
        text.encode()
        return json.loads(text, object_pairs_hook=unique_keys)
    except UnicodeEncodeError as error:
        raise UserError("not UTF-8 text; save the file as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"not valid JSON: {str(error).replace('line 1 ', '')}") from error


def read_rows(path: str) -> Iterator[tuple[str, dict, int]]:
    """Where each row stands, the row, and its size. The file has a JSON object on each line, or is one JSON array."""
    for where, row, size in read_values(path):
        require(isinstance(row, dict), f"{where}: a row must be a JSON object, not {type(row).__name__}")
        yield where, row, size


def read_values(path: str) -> Iterator[tuple[str, Any, int]]:
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:  # parse() names the line of a bad byte
        array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if array:
            with blame(f"{path}, read as one JSON array"):
                items = parse(file.read())
            for number, item in enumerate(items, 1):
                size = len(json.dumps(item, ensure_ascii=False))
                require(size <= MAX_ROW, f"{path}, item {number}: {TOO_LONG}")
                yield f"{path}, item {number}", item, size
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
            with blame(f"{path}, line {number}"):
                require(len(line) <= MAX_ROW, TOO_LONG)
                row = parse(line.strip()) if line.strip() else None
            if line.strip():
                yield f"{path}, line {number}", row, len(line)


def as_text(value: Any, name: str) -> str:
    """A string, a number's digits, or a list of text parts."""
    if isinstance(value, list):
        for part in value:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            require(kind == "text", f"{name} has a part of type {kind!r}; only text parts can be trained")
        return "".join(as_text(part.get("text"), name) for part in value)
    number = type(value) is int or type(value) is float and math.isfinite(value)
    if not (number or isinstance(value, str)):
        raise UserError(f"{name} must be text, but is {'null or missing' if value is None else json.dumps(value)[:40]}")
    return f"{Decimal(str(value)):f}" if number else value  # str alone would give 5e-05


def as_json(value: Any, name: str) -> Any:
    """A field that may hold its value as a JSON string."""
    with blame(name):
        return parse(value) if isinstance(value, str) else value


def as_message(raw: Any) -> dict:
    require(isinstance(raw, dict), "a message must be an object with a role and content")
    role, content = str(raw.get("role") or raw.get("from")), raw.get("content", raw.get("value"))
    require(role in ROLES, f"unknown role {role!r}; the roles are {', '.join(ROLES)}")
    require(raw.get("weight") in (None, 1), 'a message\'s "weight" is not supported; use --tokenize-fn')
    message: dict = {"role": ROLES[role]}
    if raw.get("reasoning_content"):
        message["reasoning_content"] = as_text(raw["reasoning_content"], "reasoning_content")
    if raw.get("tools"):
        message["tools"] = raw["tools"]
    for call in as_json(raw.get("tool_calls") or [], "tool_calls") or []:
        function = call.get("function", call) if isinstance(call, dict) else {}
        require(isinstance(function, dict) and function.get("name"), "tool_calls must be a list of calls with names")
        named = {"name": function["name"], "arguments": as_json(function.get("arguments") or {}, "arguments")}
        message.setdefault("tool_calls", []).append({"type": "function", "function": named})
    content = "" if content is None and "tool_calls" in message else content
    return message | {"content": as_text(content, f"the {role} message")}


def as_messages(row: dict, key: str, role: str) -> list[dict]:
    """`row[key]` is some messages, one message, or the content of a message from `role`."""
    value = [row[key]] if isinstance(row.get(key), dict) else row.get(key)
    if isinstance(value, list) and any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value):
        return [as_message(item) for item in value]
    return [{"role": role, "content": as_text(value, f'"{key}"')}]


def with_system(row: dict, messages: list[dict]) -> list[dict]:
    if row.get("system") and messages[0]["role"] != "system":
        return as_messages(row, "system", "system") + messages
    return messages


def chat_of(row: dict, answered: bool = True) -> list[dict]:
    """The row's messages. Unless `answered`, a last assistant message is dropped or need not be there."""
    key = next((key for key in ("messages", "conversations", *ANSWER_KEYS) if row.get(key) is not None), None)
    if key is None:
        raise UserError(f"expected messages, conversations, {', '.join(ANSWER_KEYS)}, but the row has {keys_of(row)}")
    require(not row.get("history"), '"history" is not supported; put earlier turns in "messages"')
    if key in ANSWER_KEYS:
        messages = as_messages(row, key, "user")
        if key == "instruction" and row.get("input") not in (None, ""):
            messages[-1]["content"] += "\n\n" + as_text(row["input"], '"input"')
        return with_system(row, messages + (as_messages(row, ANSWER_KEYS[key], "assistant") if answered else []))
    turns = as_json(row[key], key)
    require(isinstance(turns, list) and turns, f'"{key}" must be a list of messages')
    if (
        not answered
        and isinstance(last := turns[-1], dict)
        and last.get("role", last.get("from")) in ("assistant", "gpt")
    ):
        turns = turns[:-1]
    require(turns, "the chat has no prompt")
    return with_system(row, [as_message(turn) for turn in turns])


def pair_of(row: dict) -> tuple[list[dict], list[dict], int]:
    """The chosen chat, the rejected chat, and the number of messages that they start with in common."""
    require({"chosen", "rejected"} <= row.keys(), f'expected "chosen" and "rejected", but the row has {keys_of(row)}')
    sides = [as_messages(row, key, "assistant") for key in ("chosen", "rejected")]
    a, b = (chat_of(row, False) + side if side[0]["role"] == "assistant" else with_system(row, side) for side in sides)
    common = next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)) - 1)
    answers = a == b or a[common]["role"] == b[common]["role"] == "assistant" and a[common] != b[common]
    require(answers, "chosen and rejected must share a prompt, and first differ in an assistant message")
    return a, b, common


def prompt_of(row: dict) -> list[dict]:
    """The messages that a sampled reply follows."""
    if "chosen" in row and not row.keys() & {"messages", "conversations", *ANSWER_KEYS}:
        chosen, _, common = pair_of(row)
        return chosen[:common]
    return chat_of({"messages": chat_of(row, answered=False)}, answered=False)


def tools_of(row: dict, messages: list[dict]) -> list | None:
    """The tools on offer, from the row or its first message."""
    tools = as_json(row.get("tools") or messages[0].get("tools"), "tools")
    require(tools is None or isinstance(tools, list), '"tools" must be a list')
    return tools or None


def keys_of(row: dict) -> str:
    return ", ".join(f"{key}{' (null)' if value is None else ''}" for key, value in row.items())[:200] or "no keys"
