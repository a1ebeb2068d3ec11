"""A row of data: what it may hold, the keys that --columns fills, and its many layouts as one list of messages."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

import numpy as np

from nanorl.errors import UserError, blame, require

# ── Values: JSON's types, within limits of size and nesting ──

MAX_ROW = 2**23  # characters: a few long novels
MAX_DEPTH = 100  # of lists and objects inside each other
TOO_LONG = f"the row is over the limit of {MAX_ROW:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
Values = Iterator[tuple[str, Any, int]]  # each value's place in the file, the value, and its size in characters


def utf8(text: str) -> str:
    require(not re.search("[\0\ud800-\udfff]", text), "not UTF-8 text, or it holds a NUL; save the file as UTF-8")
    return text


def unique_keys(pairs: list[tuple[str, Any]]) -> dict:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise UserError(f"the key {next(a for a, b in zip(keys, keys[1:]) if a == b)!r} is given twice")
    return result


def parse(text: str) -> Any:
    try:
        value = json.loads(utf8(text), object_pairs_hook=unique_keys)
    except ValueError as error:
        raise UserError(f"not valid JSON: {str(error).replace('line 1 ', '')}") from error
    except RecursionError as error:
        raise UserError(TOO_DEEP) from error
    if text.count("[") + text.count("{") > MAX_DEPTH:
        require(is_shallow(value, MAX_DEPTH), TOO_DEEP)
    return value


def is_shallow(value: Any, levels: int) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return not isinstance(value, dict | list) or levels > 0 and all(is_shallow(item, levels - 1) for item in items)


def as_plain(value: Any) -> Any:
    """For `json.dumps`, a value that JSON has no type for. A date or a decimal is its text, and bytes are a count."""
    if isinstance(value, np.floating):
        return float(str(value))  # widened directly, the float32 0.1 would be 0.10000000149
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else value[()]
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, bytes):
        return {"bytes": len(value)}
    textual = hasattr(value, "isoformat") or type(value).__name__ in ("Decimal", "UUID", "timedelta", "Timedelta")
    require(textual, f"a row cannot hold a value of type {type(value).__name__}")
    return str(value)


# ── Keys ──

FILLED = "_columns"  # the key that lists those which --columns filled
ANSWER_KEYS = {"prompt": "completion", "instruction": "output", "question": "answer"}
PROMPT_KEYS = ("messages", "conversations", *ANSWER_KEYS)
TARGET_KEYS = {"text", "chosen", "rejected", *ANSWER_KEYS.values()}
KEYS = {*PROMPT_KEYS, "input", "system", "tools", *TARGET_KEYS}


class Row(dict):
    """A dict that records which keys are `read`, so that the others can be reported as unused."""

    def __init__(self, row: dict) -> None:
        super().__init__(row)
        self.read = set[str]()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:  # type: ignore[override]
        self.read.add(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:  # with this, a copy or `**row` reads each key
        return super().__iter__()


def peek(row: dict, key: str) -> Any:
    """Look at a value without counting it as read."""
    return dict.get(row, key)


def is_blank(value: Any) -> bool:
    return value in (None, [], {}) or isinstance(value, str) and not value.strip()


def parts(value: Any) -> dict:
    """What one step of a dotted path can reach: a dict's values by key, or a list's by index."""
    if isinstance(value, list):
        return {str(number): item for number, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def lookup(row: dict, path: str) -> Any:
    value: Any = row
    for key in [path] if path in row else path.split("."):
        require(key in parts(value), f"--columns names {path!r}, but finds only {keys_of(parts(value))}")
        value = parts(value)[key]
    return value


def has_any(row: dict, columns: dict) -> bool:
    """Whether the row has one of the keys that --columns names."""
    return any(path in row or path.split(".")[0] in row for path in map(str, columns.values()))


def respelled(row: dict, columns: dict | None) -> dict:
    """The known keys that the row has only in another letter case, each with the row's own spelling.

    A row that has its prompt already gets no more of it: beside "question", a "System" may be anything.
    """
    given = {*row, *(columns or ())}
    wanted = (TARGET_KEYS if given & {*PROMPT_KEYS, "chosen"} else KEYS) - given
    keys = [(known, key) for key in row if (known := key.strip().lower()) in wanted]
    return {known: key for known, key in keys if sum(known == other for other, _ in keys) == 1}


def with_columns(row: dict, columns: dict | None, system: str | None) -> dict:
    """`row` with its known keys in lower case too, those that `columns` names, and `system` if it has none."""
    row = row | {known: row[key] for known, key in respelled(row, columns).items()}
    if columns:
        row = row | {key: lookup(row, str(path)) for key, path in columns.items()} | {FILLED: list(columns)}
    return row | {"system": system} if system and not row.get("system") else row


def unused(value: Any, used: set[str], prefix: str = "") -> Iterator[str]:
    """The paths in `value` that hold something and are not among those `used`."""
    for key, item in parts(value).items():
        path = prefix + key
        if path not in used and not is_blank(item):
            partly = any(other.startswith(path + ".") for other in used)
            yield from unused(item, used, path + ".") if partly else [path]


def keys_of(row: dict) -> str:
    return ", ".join(f"{key}{' (null)' if value is None else ''}" for key, value in row.items())[:200] or "no keys"


def unknown_layout(row: dict, expected: str, *keys: str) -> UserError:
    """An error that suggests a --columns, which maps the `keys` that the row lacks to its other text fields."""
    missing = [key for key in keys if peek(row, key) is None]
    texts = [key for key, value in row.items() if isinstance(value, str | list) and key not in (*keys, FILLED)]
    texts.sort(key=lambda key: key.lower().endswith(("id", "url")))
    quoted = [text if text.isidentifier() else json.dumps(text, ensure_ascii=False) for text in texts]
    pairs = ", ".join(f"{key}: {text}" for key, text in zip(missing, quoted + ["KEY"] * len(missing)))
    return UserError(f"{expected}, but the row has {keys_of(row)}. Name its keys, as in --columns '{{{pairs}}}'")


# ── Remarks tell the user that a row does not train exactly as it is written ──

LEFT_OUT, UNUSED_KEY = "in which the chat template leaves out", "with the key"  # how two kinds of remark begin
COLLECTED: ContextVar[set[str]] = ContextVar("remarks")


class Drop(Exception):
    """An encoder raises it for a row that is well formed but cannot be trained. Such rows are counted and reported."""


def remark(text: str) -> None:
    """`text` continues the sentence "3 rows ...". It is ignored unless remarks are being collected."""
    COLLECTED.get(set()).add(text)


@contextmanager
def collecting_remarks() -> Iterator[set[str]]:
    """Gives the remarks that this thread makes during the block."""
    token = COLLECTED.set(set())
    try:
        yield COLLECTED.get()
    finally:
        COLLECTED.reset(token)


# ── Messages ──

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
