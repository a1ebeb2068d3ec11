"""From text and chats to ids and labels. turns.py finds what the model wrote.

A special token that a message merely quotes is text: it ends no turn, and is spelled out.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np

from nanorl.errors import UserError, blame, require
from nanorl.losses import IGNORE
from nanorl.packing import Sample, as_sample
from nanorl.text.messages import has_prompt, prompt_of, tools_of
from nanorl.text.remarks import LEFT_OUT, Drop, collecting_remarks, remark
from nanorl.text.rendering import remark_on_omissions, render_chat
from nanorl.text.replies import called_tools
from nanorl.text.template import ANSWER, QUESTION, Template, calling
from nanorl.text.tokenizer import Tokenizer, changed, for_row, for_tools
from nanorl.text.turns import NO_STOP, Turn, after_given, earlier_turns, last_answer

MASK = "\ufdd0"  # a non-character, which stands in for the first character of a quoted marker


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
    ids, _ = tokenize(tokenizer, text, hide(text, tokenizer.markers), add_bos=True)
    return ids if tokenizer.eos in ids[-1:] else np.append(ids, tokenizer.eos)


def tokenize_answer(tokenizer: Tokenizer, text: str, hidden: str, start: int) -> tuple[np.ndarray, np.ndarray]:
    """`tokenize`, where the ids before `start` are those that the sampler gets: no token has a part of the answer.

    The answer is read after the prompt's end, or if a token then spans both, after a character that joins nothing.
    """
    prompt, prompt_ends = tokenize(tokenizer, text[:start], hidden[:start])
    for lead in (hidden[max(start - 24, 0) : start], MASK):
        ids, ends = tokenize(tokenizer, lead + text[start:], lead + hidden[start:])
        if len(lead) in ends:
            break
    first = ends.searchsorted(len(lead), side="right")
    return np.concatenate([prompt, ids[first:]]), np.concatenate([prompt_ends, ends[first:] - len(lead) + start])


def hide_quoted(tokenizer: Tokenizer, messages: list[dict], tools: list | None) -> tuple[list[dict], list | None]:
    """Hide the special tokens that are quoted. In an assistant's turn, <think> is a real marker."""
    quoted, in_answers = tokenizer.markers, tokenizer.markers_but_think
    return [hide(m, in_answers if m["role"] == "assistant" else quoted) for m in messages], hide(tools, quoted)


def render_hidden(tokenizer: Tokenizer, messages: list, tools: list | None, **how: bool) -> tuple[str, str]:
    """The chat as text, and the same with quoted markers hidden. `how` is for `render_chat`."""
    calls = any("tool_calls" in message for message in messages)
    require(not calls or "tool_calls" in tokenizer.template, "the model's chat template cannot show tool calls")
    shows_tools = "tools" in tokenizer.template
    require(not tools or shows_tools, "the model's chat template cannot show tools; see --chat-template")
    text, masked = render_chat(tokenizer, messages, tools, **how), hide_quoted(tokenizer, messages, tools)
    require(tokenizer.chat.stops, "the chat template shows no special token after an answer, so none could stop")
    hidden = text if masked == (messages, tools) else render_chat(tokenizer, masked[0], masked[1], **how)
    require(len(hidden) == len(text), "a message quotes a marker that the chat template acts on")
    return text, hidden


def chat_ids(tokenizer: Tokenizer, messages: list, tools: list | None = None, generate: bool = False) -> np.ndarray:
    """The chat's ids [T]. With `generate`, they are a prompt for the assistant's next turn."""
    texts = render_hidden(tokenizer := for_tools(tokenizer, tools), messages, tools, generate=generate)
    remark_on_omissions(tokenizer, messages, tools, generate=generate)
    return tokenize(tokenizer, *texts)[0]


@contextmanager
def all_shown(messages: list[dict]) -> Iterator[None]:
    """Around rendering an environment's `messages`. The chat template must not leave out any of them."""
    with blame(f"the environment's messages {messages!r:.300}", UnicodeError), collecting_remarks() as remarks:
        yield
        lost = [text for text in remarks if text.startswith(f'{LEFT_OUT} "content"')]
        require(not lost, f"a turn {', '.join(sorted(lost))}. Use another role, or --chat-template")


def for_program(tokenizer: Tokenizer, row: dict, tools: list | None) -> Tokenizer:
    """For messages that a program wrote in an episode. Their text is never a special token."""
    return changed(for_tools(for_row(tokenizer, row), tools), parse_special=False)


def prompt_ids(tokenizer: Tokenizer, row: dict, messages: list[dict]) -> list[int]:
    """A prompt that a program wrote, with the row's tools and template arguments."""
    with all_shown(messages):
        return chat_ids(for_program(tokenizer, row, None), messages, tools_of(row, messages), True).tolist()


def made_up_turn(template: Template, reply: str, messages: list[dict]) -> list[dict]:
    """A turn that says "[so]", and `messages`. If those are results, it calls the tools that `reply` has called."""
    results = [*takewhile(lambda message: message["role"] == "tool", messages)]
    if not results or "[so]" not in template.shown(calling("tool", value="[so]")):
        return [ANSWER, *messages]
    names = (["tool"] * len(results) + called_tools(template, reply))[-len(results) :]
    turn = calling(*(result.get("name", name) for result, name in zip(results, names)), value="[so]")
    answers = [result | {"tool_call_id": call["id"]} for result, call in zip(results, turn["tool_calls"])]
    return [turn, *answers, *messages[len(results) :]]


def observation_ids(tokenizer: Tokenizer, row: dict, messages: list[dict], reply: str = "") -> list[int]:
    """The ids between the end token of a sampled `reply` and the next turn: `messages`, and the assistant's header.

    They are rendered after a made-up turn, since a template may change a real one: Qwen3's cuts its reasoning.
    """
    tools = tools_of(row, prompt_of(row) if has_prompt(row) else [])
    tokenizer = for_program(tokenizer, row, tools)
    chat = [QUESTION, *made_up_turn(tokenizer.chat, reply, messages)]
    tools = tools if "tool_calls" in chat[1] else None  # some templates would list them again before a user's message
    with all_shown(messages):
        text, hidden = render_hidden(tokenizer, chat, tools, generate=True)
        remark_on_omissions(tokenizer, chat, tools, generate=True, first=2)
        # The turn goes as far as it does when it is the last. Then comes its stop, or a token in that one's place.
        alone = tokenizer.stop_markers.split(render_chat(tokenizer, chat[:2], tools, False).partition("[so]")[2])[0]
        before, found, _ = hidden.partition(f"[so]{alone}")
        if not (end := tokenizer.markers.search(hidden, len(before + found))):
            raise UserError(NO_STOP)
        ids, ends = tokenize(tokenizer, text, hidden)
    return ids[ends.searchsorted(end.end()) + 1 :].tolist()


def chat_sample(tokenizer: Tokenizer, messages: list[dict], tools: list | None = None, first: int = 0) -> Sample:
    """Train each assistant turn from message `first` on. The last follows the very ids that the sampler would get."""
    answers = [i for i, message in enumerate(messages) if i >= first and message["role"] == "assistant"]
    if not (trained := [i for i in answers if messages[i].get("loss") is not False]):
        raise Drop("the row says that its answer is not to be trained")
    if trained != answers:
        remark("with an assistant turn that is only context, as the row says")
    if messages[trained[-1] + 1 :]:
        remark("with messages after the last answer that trains, which are left out")
    tokenizer = for_tools(tokenizer, tools)
    text, hidden, turns = with_turns(tokenizer, messages[: trained[-1] + 1], tools, trained[:-1])
    ids, ends = tokenize_answer(tokenizer, text, hidden, turns[-1].start)
    labels = np.full(len(ids), IGNORE)
    for turn in turns:
        begin, last = ends.searchsorted([turn.start, turn.end], side="right")  # the tokens that reach past them
        labels[begin : last + 1] = ids[begin : last + 1]
        labels[last] = tokenizer.special.get(turn.stop, ids[last])
    return Sample(ids, labels)


def with_turns(tokenizer: Tokenizer, messages: list, tools: list | None, earlier: list[int]) -> tuple[str, str, list]:
    """The sampler's prompt and the last answer, as text and hidden, and the Turns of it and of the `earlier` ones."""
    stops, (masked, offer) = tokenizer.stop_markers, hide_quoted(tokenizer, messages, tools)

    def show(some: list[dict], generate: bool) -> str:
        return render_chat(tokenizer, some, offer, generate, trains=not generate)

    prompts = render_hidden(tokenizer, messages[:-1], tools, generate=True)
    wholes = render_hidden(tokenizer, messages, tools, generate=False, trains=True)
    start, rest = last_answer(tokenizer.chat, show, masked, prompts[1], wholes[1])
    if apart := not wholes[0].startswith(prompts[0]):  # so all but the last message are as the prompt shows them
        remark_on_omissions(tokenizer, messages[:-1], tools, generate=True)
    remark_on_omissions(tokenizer, messages, tools, generate=False, trains=True, first=apart * (len(messages) - 1))
    text, hidden = (prompt[:start] + whole[rest:] for prompt, whole in zip(prompts, wholes))
    if not (stop := stops.search(hidden, start := after_given(messages[-1], text, start))):
        raise UserError(NO_STOP)
    turns = earlier_turns(show, stops, masked[:-1], earlier, prompts[1]) if earlier else []
    return text, hidden, [*turns, Turn(start, stop.start(), stop[0])]


def scored_sample(tokenizer: Tokenizer, messages: list[dict], tools: list | None = None) -> Sample:
    """A chat for a reward model. A dummy target follows it, so that its last token is the one to reach the head.

    transformers scores the last token that is not padding, so padding tokens at the end are left off.
    """
    ids = chat_ids(tokenizer, messages, tools)
    return as_sample(ids[: np.flatnonzero(ids != tokenizer.pad)[-1] + 1], [0])
