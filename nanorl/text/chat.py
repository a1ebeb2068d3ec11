"""From text and chats to ids and labels.

A chat is rendered and tokenized whole, as at inference, and the assistant's turns are then found by their markers.
A marker that a message merely quotes is text: it opens no turn and does not become a special token.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from os.path import commonprefix
from typing import Any

import numpy as np

from nanorl.errors import UserError, blame, require
from nanorl.losses import IGNORE
from nanorl.packing import Sample, as_sample
from nanorl.text.rows import GIVEN, LEFT_OUT, REASONING_KEYS, collecting_remarks, prompt_of, remark, tools_of
from nanorl.text.tokenizer import Tokenizer, for_row, for_tools, render

MASK = "\ufdd0"  # a non-character, which stands in for the first character of a quoted marker


@cache
def any_of(*markers: str) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or MASK)


def hide(value: Any, markers: re.Pattern) -> Any:
    """`value` with the markers in all its strings masked. Lengths stay, so offsets hold for the true text too."""
    if isinstance(value, str):
        return markers.sub(lambda match: MASK + hide(match[0][1:], markers), value)
    if isinstance(value, dict):
        return {hide(key, markers): hide(item, markers) for key, item in value.items()}
    return [hide(item, markers) for item in value] if isinstance(value, list) else value


def tokenize(tokenizer: Tokenizer, text: str, hidden: str, add_bos: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Ids [T], and where each ends in `text` [T]. Special tokens that are masked in `hidden` are spelled out."""
    text.encode()  # gives a clear error for half of a surrogate pair
    encoding = tokenizer.backend.encode(text, add_special_tokens=add_bos)
    ids, offsets = encoding.ids, encoding.offsets
    if any(token in text for token in tokenizer.late):
        remark("with a token that only tokenizer_config.json lists, which gets its id from there")
    if hidden != text and not tokenizer.parse_special:
        special, pieces = set(tokenizer.special.values()), []
        for id, (start, end) in zip(ids, offsets):
            if quoted := id in special and hidden[start:end] != text[start:end]:
                remark(f"in which {text[start:end]} is spelled out; --special-tokens makes it the token")
            pieces.append(tokenizer.literal.encode(text[start:end], add_special_tokens=False).ids if quoted else [id])
        ids, offsets = [id for piece in pieces for id in piece], [o for o, piece in zip(offsets, pieces) for _ in piece]
    return np.array(ids, np.int64), np.array([end for _, end in offsets], np.int64)


def text_ids(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """A document: BOS if the tokenizer adds one, the text, and EOS."""
    ids, _ = tokenize(tokenizer, text, hide(text, any_of(*tokenizer.special)), add_bos=True)
    return ids if tokenizer.eos in ids[-1:] else np.append(ids, tokenizer.eos)


def hide_quoted(tokenizer: Tokenizer, messages: list[dict], tools: list | None) -> tuple[list[dict], list | None]:
    """Hide the markers that are quoted. In an assistant's turn, <think> is a real marker."""
    markers = [*tokenizer.special, *tokenizer.turn_markers]
    quoted, in_answers = any_of(*markers), any_of(*(marker for marker in markers if marker not in THINK))
    return [hide(m, in_answers if m["role"] == "assistant" else quoted) for m in messages], hide(tools, quoted)


def render_hidden(
    tokenizer: Tokenizer, messages: list[dict], tools: list | None, generate: bool, keep_reasoning: bool = False
) -> tuple[str, str]:
    """The chat as text, and the same with quoted markers hidden. Whatever the template leaves out gets a remark."""
    calls = any("tool_calls" in message for message in messages)
    require(not calls or "tool_calls" in tokenizer.template, "the model's chat template cannot show tool calls")
    shows_tools = "tools" in tokenizer.template
    require(not tools or shows_tools, "the model's chat template cannot show tools; see --chat-template")
    text = render_chat(tokenizer, messages, tools, generate, keep_reasoning)
    remark_on_omissions(tokenizer, messages, tools, generate, keep_reasoning)
    masked = hide_quoted(tokenizer, messages, tools)
    hidden = text if masked == (messages, tools) else render_chat(tokenizer, *masked, generate, keep_reasoning)
    require(len(hidden) == len(text), "a message quotes a marker that the chat template acts on")
    return text, hidden


def chat_ids(tokenizer: Tokenizer, messages: list, tools: list | None = None, generate: bool = False) -> np.ndarray:
    """The chat's ids [T]. With `generate`, they are a prompt for the assistant's next turn."""
    return tokenize(tokenizer, *render_hidden(for_tools(tokenizer, tools), messages, tools, generate))[0]


@contextmanager
def all_shown(messages: list[dict]) -> Iterator[None]:
    """Around rendering an environment's `messages`. The chat template must not leave out any of them."""
    with blame(f"the environment's messages {messages!r:.300}", UnicodeError), collecting_remarks() as remarks:
        yield
        lost = [text for text in remarks if text.startswith(f'{LEFT_OUT} "content"')]
        require(not lost, f"a turn {', '.join(sorted(lost))}. Use another role, or --chat-template")


def prompt_ids(tokenizer: Tokenizer, row: dict, messages: list[dict]) -> list[int]:
    """A prompt that a program wrote, with the row's tools. As in an observation, its text is never a special token."""
    with all_shown(messages):
        return chat_ids(for_row(tokenizer, row, parse_special=False), messages, tools_of(row, messages), True).tolist()


def observation_ids(tokenizer: Tokenizer, row: dict, messages: list[dict]) -> list[int]:
    """The ids between a sampled turn's end token and the next turn: `messages`, and the assistant's header.

    They are rendered after a made-up turn, since a template may change a real one: Qwen3's cuts its reasoning.
    """
    tokenizer = for_row(tokenizer, row, parse_special=False)
    tokenizer = for_tools(tokenizer, tools_of(row, prompt_of(row))) if tokenizer.other_templates else tokenizer
    made_up = [{"role": "user", "content": "[question]"}, {"role": "assistant", "content": "[answer]"}]
    with all_shown(messages):
        text, hidden = render_hidden(tokenizer, made_up + messages, None, generate=True)
        stops = any_of(*(token for token, id in tokenizer.special.items() if id in tokenizer.stops))
        end = re.search(rf"(?s)\[answer].*?(?:{stops.pattern})", hidden)  # OLMo 3 ends only a last turn with EOS
        if not end:
            raise UserError("the chat template gives the turn before them no end-of-turn token")
        ids, ends = tokenize(tokenizer, text, hidden)
    after = np.searchsorted(ends, end.end()) + 1
    return ids[after:].tolist()


def turn_starts(tokenizer: Tokenizer, messages: list[dict], tools: list | None, hidden: str) -> dict[int, int]:
    """Where each assistant message starts in the text: after its header or, if headers vary, where its prompt ends."""
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    starts = [match.end() for match in any_of(tokenizer.turn_markers[0]).finditer(hidden)]
    if len(starts) != len(turns):
        unclear = f"the chat template shows {len(starts)} of {len(turns)} assistant turns"
        (messages, tools), starts = hide_quoted(tokenizer, messages, tools), []
        for turn in turns:
            before, prompt = (render_chat(tokenizer, messages[:turn], tools, header, True) for header in (False, True))
            starts.append(len(commonprefix([prompt, hidden])))
            require(starts[-1] >= len(before), unclear)
    return dict(zip(turns, starts))


def closing_texts(message: dict) -> list[str]:
    """The end of its content, and the names of the tools that it calls."""
    calls = [call["function"]["name"] for call in message.get("tool_calls", [])]
    return [message["content"].split("</think>")[-1].strip()[-20:], *calls]


def chat_sample(tokenizer: Tokenizer, messages: list[dict], tools: list | None = None, first: int = 0) -> Sample:
    """Train each assistant turn from message `first` on: all after its header, through its end-of-turn token."""
    tokenizer = for_tools(tokenizer, tools)
    text, hidden = render_hidden(tokenizer, messages, tools, generate=False, keep_reasoning=True)
    (ids, ends), starts = tokenize(tokenizer, text, hidden), turn_starts(tokenizer, messages, tools, hidden)
    markers = [id for id in tokenizer.stops if id in tokenizer.special.values()]  # a config may name an ordinary token
    stops = [i for i, id in enumerate(ids.tolist()) if id in markers and MASK not in hidden[ends[i - 1] : ends[i]]]
    labels = np.full(len(ids), IGNORE)
    for (turn, start), following in zip(starts.items(), [*starts.values(), len(text)][1:]):
        if GIVEN in messages[turn]:  # a template may respace the reasoning in it, or trim its start
            given = messages[turn][GIVEN].rpartition("<think>")[2].rpartition("</think>")[2].lstrip()
            found = text.find(given, start, following)
            require(found >= 0, "the chat template changes the start of the answer, which the prompt gives")
            start = found + len(given)
        begin = ends.searchsorted(start, side="right")  # the first token that reaches past the header
        end = next((i for i in stops if i >= begin and ends[i] <= following), 0)
        require(end, "the chat template gives an assistant turn no end-of-turn token")
        within, after = text[start : ends[end]], text[ends[end] : following]
        if any(words in after and words not in within for words in closing_texts(messages[turn])):
            remark("in which the chat template ends a turn before its answer, which is then context")
        if turn >= first and messages[turn].get("loss") is False:
            remark("with an assistant turn that is only context, as the row says")
        elif turn >= first:
            labels[begin : end + 1] = ids[begin : end + 1]
    return Sample(ids, labels)


def scored_sample(tokenizer: Tokenizer, messages: list[dict], tools: list | None = None) -> Sample:
    """A chat for a reward model. A dummy target follows it, so that its last token is the one to reach the head.

    transformers scores the last token that is not padding, so padding tokens at the end are left off.
    """
    ids = chat_ids(tokenizer, messages, tools)
    return as_sample(ids[: np.flatnonzero(ids != tokenizer.pad)[-1] + 1], [0])


# ── Rendering a chat so that the template shows its reasoning, and finding out what the template leaves out ──

THINK = ("<think>", "</think>")
DISGUISED = "\ufdd1/think>"  # stands for </think>, so that a template does not cut at it
USUAL = r'"(content|reasoning_content|tools|tool_calls\.function)[".]'  # the parts that any template shows
FIRST_TRACER, TRACERS = 0xF0000, 2**16  # characters for private use


def with_reasoning(tokenizer: Tokenizer, message: dict) -> dict:
    """`message` with its reasoning under a key that the template shows, or else in a <think> block."""
    key = next((key for key in REASONING_KEYS if key in message), None)
    if key is None or key in tokenizer.reasoning_keys or message["role"] != "assistant":
        return message
    rest = {name: value for name, value in message.items() if name != key}
    if known := next((known for known in REASONING_KEYS if known in tokenizer.reasoning_keys), None):
        remark(f'whose "{key}" goes to the chat template as "{known}"')
        return rest | {known: message[key]}
    remark(f'whose "{key}" is put in a <think> block, since the chat template does not show it')
    return rest | {"content": f"<think>\n{message[key]}\n</think>\n\n{message['content']}"}


def render_chat(tokenizer: Tokenizer, messages: list, tools: list | None, generate: bool, keep_reasoning: bool) -> str:
    """The chat as text. With `keep_reasoning`, the answer to the last question keeps its reasoning.

    Some templates, such as DeepSeek-R1's, cut it from every finished turn, so that it could never be trained.
    """
    messages = [with_reasoning(tokenizer, message) for message in messages]
    answers = "".join(message["content"] for message in messages if message["role"] == "assistant")
    if any(tag in tokenizer.special and tag in answers for tag in THINK):
        remark("with a <think> in an answer, which is the special token")
    # After a prompt that closes the reasoning, there is no place for any.
    if keep_reasoning and "content" not in tokenizer.reasoning_keys and "</think>" not in tokenizer.turn_markers[0]:
        question = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=0)
        for i, message in enumerate(messages[question:], question):
            if message["role"] == "assistant" and "</think>" in (content := message["content"]):
                opening = "" if "<think>" in content else "<think>\n"  # it was part of the prompt
                messages[i] = message | {"content": opening + content.replace("</think>", DISGUISED)}
                remark("whose last reasoning is kept, though the chat template would cut it")
    return render(tokenizer, messages, tools, generate).replace(DISGUISED, "</think>")


def remark_on_omissions(tokenizer: Tokenizer, messages: list[dict], tools: list | None, *options: bool) -> None:
    """Put a unique character, a tracer, into every text of the chat, render it, and see which come through."""
    names: list[str] = []

    def traced(value: Any, path: str, whose: str) -> Any:
        if isinstance(value, dict):
            return {k: v if k == "type" else traced(v, f"{path}.{k}", whose) for k, v in value.items()}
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
        for key in sorted(message.keys() - {"role", "tools", GIVEN}):
            count, copy[key] = len(names), traced(message[key], key, whose)
            if len(names) == count and key not in ("content", *REASONING_KEYS) and (key, copy[key]) != ("loss", False):
                remark(f'in which "{key}"{whose} is not used')  # a number or a bool
        return copy

    chat = [traced_message(message) for message in messages], tools and traced(tools, "tools", "")
    shown = set(render_chat(tokenizer, *chat, *options))
    for number, name in enumerate(names):
        if chr(FIRST_TRACER + number % TRACERS) not in shown:
            remark(f"{LEFT_OUT} {name}")
        elif not re.search(USUAL, name):
            remark(f"with {name}, which the chat template shows")
    for name in tokenizer.args:
        if not re.search(rf"\b{re.escape(name)}\b", tokenizer.template):
            remark(f'with the argument "{name}", which the chat template does not read')
