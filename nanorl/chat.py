"""From text and chats to ids and labels.

A chat is rendered and tokenized whole, as at inference, and the assistant's turns are then found by their markers.
A marker that a message merely quotes is text: it opens no turn and does not become a special token.
"""

import re
from functools import cache
from os.path import commonprefix
from typing import Any

import numpy as np

from nanorl.columns import Row
from nanorl.errors import UserError, blame, require
from nanorl.losses import IGNORE
from nanorl.packing import Sample, as_sample
from nanorl.templates import THINK, remark_on_omissions, show
from nanorl.tokenizer import Tokenizer, for_row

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
    if any(token in text for token in tokenizer.late):
        tokenizer.remarks.add("with a token that only tokenizer_config.json lists, which gets its id from there")
    if hidden != text and not tokenizer.parse_special:
        special, pieces = set(tokenizer.special.values()), []
        for id, (start, end) in zip(ids, offsets):
            if quoted := id in special and hidden[start:end] != text[start:end]:
                tokenizer.remarks.add(f"in which {text[start:end]} is spelled out; --special-tokens makes it the token")
            pieces.append(tokenizer.literal.encode(text[start:end], add_special_tokens=False).ids if quoted else [id])
        ids, offsets = [id for piece in pieces for id in piece], [o for o, piece in zip(offsets, pieces) for _ in piece]
    return np.array(ids, np.int64), np.array([end for _, end in offsets], np.int64)


def text_ids(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """A document: BOS if the tokenizer adds one, the text, and EOS."""
    ids, _ = tokenize(tokenizer, text, hide(text, any_of(*tokenizer.special)), add_bos=True)
    return ids if tokenizer.eos in ids[-1:] else np.append(ids, tokenizer.eos)


def deface(tokenizer: Tokenizer, messages: list[dict], tools: list | None) -> tuple[list[dict], list | None]:
    """Hide the markers that are quoted. In an assistant's turn, <think> is meant."""
    markers = [*tokenizer.special, *tokenizer.turn_markers]
    quoted, in_answers = any_of(*markers), any_of(*(marker for marker in markers if marker not in THINK))
    return [hide(m, in_answers if m["role"] == "assistant" else quoted) for m in messages], hide(tools, quoted)


def render_hidden(
    tokenizer: Tokenizer, messages: list[dict], tools: list | None, generate: bool, keep_thought: bool = False
) -> tuple[str, str]:
    """The chat as text, and the same with quoted markers defaced. Nothing in the chat is dropped unseen."""
    calls = any("tool_calls" in message for message in messages)
    require(not calls or "tool_calls" in tokenizer.template, "the model's chat template cannot show tool calls")
    require(
        not tools or "tools" in tokenizer.template, "the model's chat template cannot show tools; see --chat-template"
    )
    text = show(tokenizer, messages, tools, generate, keep_thought)
    remark_on_omissions(tokenizer, messages, tools, generate, keep_thought)
    defaced = deface(tokenizer, messages, tools)
    hidden = text if defaced == (messages, tools) else show(tokenizer, *defaced, generate, keep_thought)
    require(len(hidden) == len(text), "a message quotes a marker that the chat template acts on")
    return text, hidden


def chat_ids(
    tokenizer: Tokenizer, messages: list[dict], tools: list | None = None, generate: bool = False
) -> np.ndarray:
    """The chat's ids [T]. With `generate`, they are a prompt for the assistant's next turn."""
    return tokenize(tokenizer, *render_hidden(tokenizer, messages, tools, generate))[0]


def observation_ids(tokenizer: Tokenizer, row: dict, messages: list[dict]) -> list[int]:
    """All between the end token of a sampled turn and the next turn's first: `messages`, and the assistant's header.

    They are rendered after a made-up turn, since a template may change a real one: Qwen3's cuts its thought.
    """
    tokenizer = for_row(tokenizer, Row(row), parse_special=False)
    made_up = [{"role": "user", "content": "[question]"}, {"role": "assistant", "content": "[answer]"}]
    with blame(f"the environment's messages {messages!r:.300}", UnicodeError):
        text, hidden = render_hidden(tokenizer, made_up + messages, None, generate=True)
        lost = [remark for remark in tokenizer.remarks if 'leaves out "content"' in remark]
        require(not lost, f"a turn {', '.join(sorted(lost))}. Use another role, or --chat-template")
        end = re.search(rf"(?s)\[answer].*?{re.escape(tokenizer.turn_markers[1])}", hidden)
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
        (messages, tools), starts = deface(tokenizer, messages, tools), []
        for turn in turns:
            before, prompt = (show(tokenizer, messages[:turn], tools, generate, True) for generate in (False, True))
            starts.append(len(commonprefix([prompt, hidden])))
            require(starts[-1] >= len(before), unclear)
    return dict(zip(turns, starts))


def last_words(message: dict) -> list[str]:
    """The end of its content, and the names of the tools that it calls."""
    calls = [call["function"]["name"] for call in message.get("tool_calls", [])]
    return [message["content"].split("</think>")[-1].strip()[-20:], *calls]


def chat_sample(tokenizer: Tokenizer, messages: list[dict], tools: list | None = None, first: int = 0) -> Sample:
    """Train each assistant turn from message `first` on: all after its header, through its end-of-turn token."""
    text, hidden = render_hidden(tokenizer, messages, tools, generate=False, keep_thought=True)
    (ids, ends), starts = tokenize(tokenizer, text, hidden), turn_starts(tokenizer, messages, tools, hidden)
    markers = [id for id in tokenizer.stops if id in tokenizer.special.values()]  # a config may name an ordinary token
    stops = [i for i in np.flatnonzero(np.isin(ids, markers)) if HIDDEN not in hidden[ends[i - 1] : ends[i]]]
    labels = np.full_like(ids, IGNORE)
    for (turn, start), following in zip(starts.items(), [*starts.values(), len(text)][1:]):
        begin = np.searchsorted(ends, start, side="right")  # the first token that reaches past the header
        end = next((i for i in stops if i >= begin and ends[i] <= following), 0)
        require(end, "the chat template gives an assistant turn no end-of-turn token")
        within, after = text[start : ends[end]], text[ends[end] : following]
        if any(words in after and words not in within for words in last_words(messages[turn])):
            tokenizer.remarks.add("in which the chat template ends a turn before its answer, which is then context")
        if turn >= first and messages[turn].get("loss") is False:
            tokenizer.remarks.add("with an assistant turn that is only context, as the row says")
        elif turn >= first:
            labels[begin : end + 1] = ids[begin : end + 1]
    return Sample(ids, labels)


def scored_sample(tokenizer: Tokenizer, messages: list[dict], tools: list | None = None) -> Sample:
    """A chat for a reward model. A dummy target follows it, so that its last token is the one to reach the head.

    transformers scores the last token that is not padding, so padding tokens at the end are left off.
    """
    ids = chat_ids(tokenizer, messages, tools)
    return as_sample(ids[: np.flatnonzero(ids != tokenizer.pad)[-1] + 1], [0])
