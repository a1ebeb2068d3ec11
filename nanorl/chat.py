"""From text and chats to ids and labels.

A chat is rendered and tokenized whole, as at inference, and the assistant's turns are then found by their markers.
A marker that a message merely quotes is text: it opens no turn and does not become a special token.
"""

import re
from functools import cache
from typing import Any

import numpy as np

from nanorl.errors import require
from nanorl.losses import IGNORE
from nanorl.packing import Sample, as_sample
from nanorl.tokenizer import Tokenizer, render

HIDDEN = "\ufdd0"  # a non-character, which stands in for the first character of a quoted marker


@cache
def any_of(*markers: str) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or HIDDEN)


def hide(value: Any, markers: re.Pattern) -> Any:
    """`value` with the markers in all its strings defaced. Lengths stay, so offsets hold for the true text too."""
    if isinstance(value, str):
        return markers.sub(lambda match: HIDDEN + hide(match[0][1:], markers), value)
    if isinstance(value, dict):
        return {hide(key, markers): hide(item, markers) for key, item in value.items()}
    return [hide(item, markers) for item in value] if isinstance(value, list) else value


def tokenize(tokenizer: Tokenizer, text: str, hidden: str, add_bos: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Ids [T], and where each ends in `text` [T]. Special tokens that are defaced in `hidden` are spelled out."""
    text.encode()  # refuses half of a surrogate pair, by name
    (encoding,) = tokenizer.backend.encode_batch([text], add_special_tokens=add_bos)  # unlike encode, frees the GIL
    ids, offsets = encoding.ids, encoding.offsets
    if hidden != text:
        special, pieces = set(tokenizer.special.values()), []
        for id, (start, end) in zip(ids, offsets):
            quoted = id in special and hidden[start:end] != text[start:end]
            pieces.append(tokenizer.literal.encode(text[start:end], add_special_tokens=False).ids if quoted else [id])
        ids, offsets = [id for piece in pieces for id in piece], [o for o, piece in zip(offsets, pieces) for _ in piece]
    return np.array(ids, np.int64), np.array([end for _, end in offsets], np.int64)


def text_ids(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """A document: BOS if the tokenizer adds one, the text, and EOS."""
    ids, _ = tokenize(tokenizer, text, hide(text, any_of(*tokenizer.special)), add_bos=True)
    return ids if tokenizer.eos in ids[-1:] else np.append(ids, tokenizer.eos)


def render_hidden(tokenizer: Tokenizer, messages: list[dict], tools: list | None, generate: bool) -> tuple[str, str]:
    """The chat as text, and the same with quoted markers defaced. Nothing in the chat is dropped unseen."""
    calls, thoughts = any("tool_calls" in m for m in messages), "reasoning_content" in tokenizer.template
    require(not calls or "tool_calls" in tokenizer.template, "the model's chat template cannot show tool calls")
    require(not tools or "tools" in tokenizer.template, "the model's chat template cannot show tools")
    messages = [
        m | {"content": f"<think>\n{m['reasoning_content']}\n</think>\n\n{m['content']}"}
        if "reasoning_content" in m and not thoughts
        else m
        for m in messages
    ]
    text = render(tokenizer, messages, tools, generate)
    defaced = hide([messages, tools], any_of(*tokenizer.special, *tokenizer.turn_markers))
    hidden = text if defaced == [messages, tools] else render(tokenizer, defaced[0], defaced[1], generate)
    require(len(hidden) == len(text), "a message quotes a marker that the chat template acts on")
    return text, hidden


def chat_ids(
    tokenizer: Tokenizer, messages: list[dict], tools: list | None = None, generate: bool = False
) -> np.ndarray:
    """The chat's ids [T]. With `generate`, they are a prompt for the assistant's next turn."""
    return tokenize(tokenizer, *render_hidden(tokenizer, messages, tools, generate))[0]


def chat_sample(tokenizer: Tokenizer, messages: list[dict], tools: list | None = None, first: int = 0) -> Sample:
    """Train each assistant turn from message `first` on: all after its header, through its end-of-turn token."""
    text, hidden = render_hidden(tokenizer, messages, tools, generate=False)
    ids, ends = tokenize(tokenizer, text, hidden)
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    starts = [match.end() for match in any_of(tokenizer.turn_markers[0]).finditer(hidden)]
    require(len(starts) == len(turns), f"the chat template shows {len(starts)} of {len(turns)} assistant turns")
    markers = [id for id in tokenizer.stops if id in tokenizer.special.values()]  # a config may name an ordinary token
    labels, stops = np.full_like(ids, IGNORE), np.flatnonzero(np.isin(ids, markers))
    for turn, start in zip(turns, starts):
        begin = np.searchsorted(ends, start, side="right")  # the first token that reaches past the header
        end = stops[stops >= begin]
        require(len(end), "the chat template gives an assistant turn no end-of-turn token")
        if turn >= first:
            labels[begin : end[0] + 1] = ids[begin : end[0] + 1]
    return Sample(ids, labels)


def scored_sample(tokenizer: Tokenizer, messages: list[dict], tools: list | None = None) -> Sample:
    """A chat for a reward model. A dummy target follows it, so that its last token is the one to reach the head.

    transformers scores the last token that is not padding, so padding tokens at the end are left off.
    """
    ids = chat_ids(tokenizer, messages, tools)
    return as_sample(ids[: np.flatnonzero(ids != tokenizer.pad)[-1] + 1], [0])
