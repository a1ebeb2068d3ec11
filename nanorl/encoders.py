"""How each kind of algorithm turns a row into groups of samples: `encode(row, tokenizer, max_len)`."""

from collections.abc import Callable

import numpy as np

from nanorl.chat import chat_ids, chat_sample, scored_sample, text_ids
from nanorl.errors import blame, require
from nanorl.losses import IGNORE
from nanorl.packing import Group, Sample, as_sample, shared_length
from nanorl.rows import as_text, chat_of, keys_of, pair_of, prompt_of, tools_of
from nanorl.tokenizer import Tokenizer

Encoder = Callable[[dict, Tokenizer, int], list[Group]]


class Drop(Exception):
    """A row that is well formed but cannot be trained. The message says why, and such rows are counted."""


def encode_text(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    """A document in windows. They overlap by one token, so each token but the first is trained exactly once."""
    require("text" in row, f'pretraining expects "text", but the row has {keys_of(row)}')
    if not (text := as_text(row["text"], '"text"')):
        raise Drop("the text is empty")
    ids = text_ids(tokenizer, text)
    windows = [ids[start : start + max_len] for start in range(0, len(ids) - 1, max_len - 1)]
    return [[Sample(window, np.append(IGNORE, window[1:]))] for window in windows]


def encode_chat(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    messages = chat_of(row)
    answers = [message for message in messages if message["role"] == "assistant"]
    require(answers, "the chat has no assistant message")
    if not any(answer["content"].strip() or answer.keys() & {"tool_calls", "reasoning_content"} for answer in answers):
        raise Drop("the answer is empty")
    return [[chat_sample(tokenizer, messages, tools_of(row, messages))]]


def encode_pair(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    """Chosen and rejected. Where a token straddles the prompt's end on one side, both sides train from there."""
    *chats, common = pair_of(row)
    pair = [chat_sample(tokenizer, chat, tools_of(row, chat), first=common) for chat in chats]
    prompt = shared_length(pair) + 1
    starts = [int(np.argmax(sample.labels != IGNORE)) for sample in pair]
    if max(starts) <= prompt + 2:  # further apart, the template itself shows the two prompts differently
        for sample, start in zip(pair, starts):
            sample.labels[prompt:start] = sample.ids[prompt:start]
    return [pair]


def encode_scored_pair(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    """Chosen and rejected, each with one score at its end."""
    *chats, _ = pair_of(row)
    return [[scored_sample(tokenizer, chat, tools_of(row, chat)) for chat in chats]]


def encode_prompt(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    messages = prompt_of(row)
    ids = chat_ids(tokenizer, messages, tools_of(row, messages), generate=True)
    if len(ids) > max_len:
        raise Drop("the prompt is over --max-len")
    return [[as_sample(ids, [])]]


def encode_with(function: Callable, row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    """The user's own `function(row, tokenizer)`, checked."""
    with blame("--tokenize-fn", Exception):
        result = function(row, tokenizer.backend)
        named = hasattr(result, "keys") and {"input_ids", "labels"} <= set(result.keys())
        require(named, 'it must return a dict with "input_ids" and "labels"')
        ids, labels = np.array(result["input_ids"]), np.array(result["labels"])
        require(ids.ndim == 1 and ids.shape == labels.shape, "input_ids and labels must be lists of the same length")
        require(len(ids) and ids.dtype.kind == labels.dtype.kind == "i", "input_ids and labels must hold integers")
        used = np.append(ids, labels[labels != IGNORE])
        require(used.min() >= 0 and used.max() < tokenizer.size, f"an id is outside 0 to {tokenizer.size - 1}")
        require(result.get("num_tokens", len(ids)) == len(ids), f"num_tokens is not input_ids' length, {len(ids)}")
    labels[0] = IGNORE  # nothing comes before the first token to predict it
    if (labels == IGNORE).all():
        raise Drop("no token is trained")
    return [[Sample(ids, labels)]]


def fit(group: Group, max_len: int) -> Group:
    """Cut samples to `max_len`, provided that something is left to learn."""
    cut = [Sample(sample.ids[:max_len], sample.labels[:max_len]) for sample in group]
    if any(len(sample.ids) > max_len and (sample.labels[:max_len] == IGNORE).all() for sample in group):
        raise Drop("no trained token is within --max-len")
    if len(cut) == 2 and np.array_equal(cut[0].ids, cut[1].ids):
        raise Drop("chosen and rejected are identical" + " within --max-len" * (len(group[0].ids) > max_len))
    return cut
