"""Rendering a chat so that the template shows its reasoning, and finding out what the template leaves out."""

import re
from typing import Any

from nanorl.errors import require
from nanorl.text.messages import GIVEN, REASONING_KEYS, ROLES
from nanorl.text.remarks import LEFT_OUT, remark
from nanorl.text.template import THINK
from nanorl.text.tokenizer import Tokenizer

DISGUISED = "\ufdd1/think>"  # stands for </think>, so that a template does not cut at it
USUAL = r'"(content|reasoning_content|tools|tool_calls\.function)[".]'  # the parts that any template shows
FIRST_TRACER, TRACERS = 0xF0000, 2**16  # characters for private use


def with_reasoning(tokenizer: Tokenizer, message: dict) -> dict:
    """`message` with its reasoning under a key that the template shows, or else in a <think> block."""
    key = next((key for key in REASONING_KEYS if key in message), None)
    shown = tokenizer.chat.reasoning_keys["tool_calls" in message]
    if key is None or key in shown or message["role"] != "assistant":
        return message
    rest = {name: value for name, value in message.items() if name != key}
    if known := next((known for known in REASONING_KEYS if known in shown), None):
        remark(f'whose "{key}" goes to the chat template as "{known}"')
        return rest | {known: message[key]}
    remark(f'whose "{key}" is put in a <think> block, since the chat template does not show it')
    return rest | {"content": f"<think>\n{message[key]}\n</think>\n\n{message['content']}"}


def render_chat(tokenizer: Tokenizer, messages: list, tools: list | None, generate: bool, trains: bool = False) -> str:
    """The chat as text. If its last message `trains`, that has its end token and keeps its reasoning.

    Some templates, such as DeepSeek-R1's, cut reasoning from every finished turn, so that it could never be trained.
    """
    template, messages = tokenizer.chat, [with_reasoning(tokenizer, message) for message in messages]
    said = "".join(message["content"] for message in messages if message["role"] == "assistant")
    if any(tag in tokenizer.special and tag in said for tag in THINK):
        remark("with a <think> in an answer, which is the special token")
    # After a prompt that closes the reasoning, there is no place for any.
    cuts = trains and "content" not in template.reasoning_keys[0] and "</think>" not in template.header
    if cuts and "</think>" in (content := messages[-1]["content"]):
        opening = "" if "<think>" in content else "<think>\n"  # it was part of the prompt
        messages[-1] = messages[-1] | {"content": opening + content.replace("</think>", DISGUISED)}
        remark("whose last reasoning is kept, though the chat template would cut it")
    text = template.render(messages, tools, generate).replace(DISGUISED, "</think>")
    ends = template.stops if trains and not template.closes else []
    return text + (ends[-1 if "tool_calls" in messages[-1] else 0] if ends else "")


def remark_on_omissions(tokenizer: Tokenizer, messages: list, tools: list | None, first: int = 0, **how: bool) -> None:
    """Put a unique character, a tracer, into every text from message `first` on, and see which are rendered."""
    names: list[str] = []

    def traced(value: Any, path: str, whose: str) -> Any:
        if isinstance(value, dict):
            return {k: v if k in ("type", "id") else traced(v, f"{path}.{k}", whose) for k, v in value.items()}
        if isinstance(value, list):
            return [traced(item, path, whose) for item in value]
        name = f'"{".".join(path.split(".")[:3])}"{whose}'
        if value is None:
            remark(f"with a null in {name}. If a table filled it in, store that as a JSON string")
        if not isinstance(value, str):
            return value
        pieces = re.split(r"(</?think>|</?tool_response>)", value)  # templates cut at these
        for i in range(0, len(pieces), 2):
            if body := pieces[i].strip():
                middle = pieces[i].index(body) + len(body) // 2
                pieces[i] = pieces[i][:middle] + chr(FIRST_TRACER + len(names) % TRACERS) + pieces[i][middle + 1 :]
                names.append(f"the reasoning in {name}" if "</think>" in pieces[i:] else name)
        return "".join(pieces)

    def traced_message(message: dict) -> dict:
        copy, whose = dict(message), f" of {'an' if message['role'] == 'assistant' else 'a'} {message['role']} message"
        for key in sorted(message.keys() - {"role", "tools", "tool_call_id", GIVEN}):
            count, copy[key] = len(names), traced(message[key], key, whose)
            if len(names) == count and key not in ("content", *REASONING_KEYS) and (key, copy[key]) != ("loss", False):
                remark(f'in which "{key}"{whose} is not used')  # a number or a bool
        return copy

    traced_tools = traced(tools, "tools", "") if tools and not first else tools
    chat = [*messages[:first], *map(traced_message, messages[first:])]
    shown = set(render_chat(tokenizer, chat, traced_tools, **how))
    for number, name in enumerate(names):
        if chr(FIRST_TRACER + number % TRACERS) not in shown:
            usual = not name.startswith('"content"') or name.split()[-2] in ROLES
            require(usual, f"the chat template does not show {name}. The usual roles are {', '.join(ROLES)}")
            remark(f"{LEFT_OUT} {name}")
        elif not re.search(USUAL, name):
            remark(f"with {name}, which the chat template shows")
    for name in tokenizer.args:
        if not re.search(rf"\b{re.escape(name)}\b", tokenizer.template):
            remark(f'with the argument "{name}", which the chat template does not read')
