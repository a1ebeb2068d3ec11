"""What a chat template makes of a chat: thoughts are put where it shows them, and what it leaves out is found."""

import re
from typing import Any

from nanorl.rows import THOUGHT_KEYS
from nanorl.tokenizer import Tokenizer, render

THINK = ("<think>", "</think>")
DISGUISED = "\ufdd1/think>"  # an end of thought that a template does not know for one
USUAL = r'"(content|reasoning_content|tools|tool_calls\.function)[".]'  # the parts of a chat that are no news
FIRST_TRACER, TRACERS = 0xF0000, 2**16  # characters for private use


def with_thought(tokenizer: Tokenizer, message: dict) -> dict:
    """`message` with its thought under a key that the template shows, or else in a <think> block."""
    key = next((key for key in THOUGHT_KEYS if key in message), None)
    if key is None or key in tokenizer.thought_keys or message["role"] != "assistant":
        return message
    rest = {name: value for name, value in message.items() if name != key}
    if known := next((known for known in THOUGHT_KEYS if known in tokenizer.thought_keys), None):
        tokenizer.remarks.add(f'whose "{key}" goes to the chat template as "{known}"')
        return rest | {known: message[key]}
    tokenizer.remarks.add(f'whose "{key}" is put in a <think> block, since the chat template does not show it')
    return rest | {"content": f"<think>\n{message[key]}\n</think>\n\n{message['content']}"}


def show(tokenizer: Tokenizer, messages: list[dict], tools: list | None, generate: bool, keep_thought: bool) -> str:
    """The chat as text. With `keep_thought`, the answer to the last question keeps its thought, as when it was written.

    Some templates, such as DeepSeek-R1's, cut it from every finished turn, so that it could never be trained.
    """
    messages = [with_thought(tokenizer, message) for message in messages]
    answers = "".join(message["content"] for message in messages if message["role"] == "assistant")
    if any(tag in tokenizer.special and tag in answers for tag in THINK):
        tokenizer.remarks.add("with a <think> in an answer, which is the special token")
    # After a prompt that closes the thought, there is no place for one.
    if keep_thought and "content" not in tokenizer.thought_keys and "</think>" not in tokenizer.turn_markers[0]:
        question = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
        for i, message in enumerate(messages[question:], question):
            if message["role"] == "assistant" and "</think>" in (content := message["content"]):
                opening = "" if "<think>" in content else "<think>\n"  # it was part of the prompt
                messages[i] = message | {"content": opening + content.replace("</think>", DISGUISED)}
                tokenizer.remarks.add("whose last thought is kept, though the chat template would cut it")
    return render(tokenizer, messages, tools, generate).replace(DISGUISED, "</think>")


def remark_on_omissions(tokenizer: Tokenizer, messages: list[dict], tools: list | None, *options: bool) -> None:
    """Put a tracer into every text of the chat, render it, and see which tracers come through."""
    names: list[str] = []

    def traced(value: Any, path: str, whose: str) -> Any:
        if isinstance(value, dict):
            return {k: v if k == "type" else traced(v, f"{path}.{k}", whose) for k, v in value.items()}
        if isinstance(value, list):
            return [traced(item, path, whose) for item in value]
        name = f'"{".".join(path.split(".")[:3])}"{whose}'
        if value is None:
            tokenizer.remarks.add(f"with a null in {name}. If a table filled it in, store that as a JSON string")
        if not isinstance(value, str):
            return value
        pieces = re.split(r"(</?think>|</?tool_response>)", value)  # templates cut at these
        for i in range(0, len(pieces), 2):
            if body := pieces[i].strip():
                middle = pieces[i].index(body) + len(body) // 2
                pieces[i] = pieces[i][:middle] + chr(FIRST_TRACER + len(names) % TRACERS) + pieces[i][middle + 1 :]
                names.append(f"the thought in {name}" if "</think>" in pieces[i:] else name)
        return "".join(pieces)

    def traced_message(message: dict) -> dict:
        copy, whose = dict(message), f" of {'an' if message['role'] == 'assistant' else 'a'} {message['role']} message"
        for key in sorted(message.keys() - {"role", "tools"}):
            count, copy[key] = len(names), traced(message[key], key, whose)
            if len(names) == count and key not in ("content", *THOUGHT_KEYS) and (key, copy[key]) != ("loss", False):
                tokenizer.remarks.add(f'in which "{key}"{whose} is not used')  # a number or a switch
        return copy

    chat = [traced_message(message) for message in messages], tools and traced(tools, "tools", "")
    shown = set(show(tokenizer, *chat, *options))
    for number, name in enumerate(names):
        if chr(FIRST_TRACER + number % TRACERS) not in shown:
            tokenizer.remarks.add(f"in which the chat template leaves out {name}")
        elif not re.search(USUAL, name):
            tokenizer.remarks.add(f"with {name}, which the chat template shows")
    for name in tokenizer.args:
        if not re.search(rf"\b{re.escape(name)}\b", tokenizer.template):
            tokenizer.remarks.add(f'with the argument "{name}", which the chat template does not read')
