"""How each kind of algorithm turns a row into groups of samples: `encode(row, tokenizer, max_len)`.

An encoder is any callable. It returns a list of groups, each a list of any number of samples, or raises Drop.
A group is one example of a batch. A group in which no token is trained is a prompt.
"""

import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import yaml

from nanorl.config import Config
from nanorl.errors import UserError, blame, require
from nanorl.io.terminal import users_code
from nanorl.losses import IGNORE
from nanorl.packing import Group, Sample, as_sample
from nanorl.text.chat import chat_ids, chat_sample, scored_sample, text_ids
from nanorl.text.messages import as_text, chat_of, has_prompt, is_empty, pair_of, prompt_of, tools_of
from nanorl.text.remarks import UNUSED_KEY, Drop, collecting_remarks
from nanorl.text.rows import Row, UnknownLayout, respelled, unused, with_columns
from nanorl.text.tokenizer import Tokenizer, for_row

Encoder = Callable[[dict, Tokenizer, int], list[Group]]
OVERLONG = "is over --max-len"


def encode_text(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    """A document in chunks. They overlap by one token, so each token but the first is trained exactly once."""
    if "text" not in row:
        raise UnknownLayout(row, 'pretraining expects "text"', "text")
    if not (text := as_text(row["text"], '"text"')):
        raise Drop("the text is empty")
    ids = text_ids(tokenizer, text)
    chunks = [ids[start : start + max_len] for start in range(0, len(ids) - 1, max_len - 1)]
    return [[Sample(chunk, np.append(IGNORE, chunk[1:]))] for chunk in chunks]


def encode_chat(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    messages = chat_of(row)
    answers = [message for message in messages if message["role"] == "assistant"]
    require(answers, f"the chat has no assistant message, only {sorted({message['role'] for message in messages})}")
    sample = chat_sample(tokenizer, messages, tools_of(row, messages))
    if all(is_empty(answer) for answer in answers if answer.get("loss") is not False):
        raise Drop("the answer is empty")
    if tokenizer.trailer is not None:
        end = np.flatnonzero(sample.labels != IGNORE)[-1] + 1
        sample = Sample(np.r_[sample.ids[:end], tokenizer.trailer], np.r_[sample.labels[:end], tokenizer.trailer])
    return [[sample]]


def encode_answer(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    """A chat in which only the last message trains, for a label that is about that answer alone."""
    messages = chat_of(row)
    require(messages[-1]["role"] == "assistant", "the chat does not end with an assistant message")
    return [[chat_sample(tokenizer, messages, tools_of(row, messages), first=len(messages) - 1)]]


def encode_pair(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    """Chosen and rejected, each trained from the first message in which they differ."""
    *chats, common = pair_of(row)
    return [[chat_sample(tokenizer, chat, tools_of(row, chat), first=common) for chat in chats]]


def encode_scored_pair(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    """Chosen and rejected, each with one score at its end."""
    *chats, _ = pair_of(row)
    return [[scored_sample(tokenizer, chat, tools_of(row, chat)) for chat in chats]]


def encode_prompt(row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    messages = prompt_of(row)
    ids = chat_ids(tokenizer, messages, tools_of(row, messages), generate=True)
    if len(ids) > max_len:
        raise Drop(f"the prompt {OVERLONG}")
    return [[as_sample(ids, [])]]


# These keep no state, and their code is nanorl's, so they can run on all cores and their results can be cached.
OWN_ENCODERS = (encode_text, encode_chat, encode_answer, encode_pair, encode_scored_pair, encode_prompt)


def encode_with(function: Callable, row: dict, tokenizer: Tokenizer, max_len: int) -> list[Group]:
    """The user's own `function(row, tokenizer)`, checked."""
    with users_code("--tokenize-fn"):
        result = function(row, tokenizer.backend)
    with blame("--tokenize-fn", Exception):
        named = hasattr(result, "keys") and {"input_ids", "labels"} <= set(result.keys())
        require(named, 'it must return a dict with "input_ids" and "labels"')
        sample = checked_sample(Sample(result["input_ids"], result["labels"]), tokenizer.size)
        length = len(sample.ids)
        require(result.get("num_tokens", length) == length, f"num_tokens is not input_ids' length, {length}")
    if is_prompt([sample]):
        raise Drop("no token is trained")
    return [[sample]]


def is_prompt(group: Group) -> bool:
    return all((sample.labels == IGNORE).all() for sample in group)


def checked_groups(groups: list[Group], vocab: int) -> list[Group]:
    """Check what an encoder returned, and convert it to arrays."""
    groups = list(groups) if isinstance(groups, Iterable) else [groups]
    nested = all(isinstance(g, list | tuple) and g and all(isinstance(s, Sample) for s in g) for g in groups)
    require(nested, "the encoder must return a list of groups, each a list of one or more Samples")
    return [[checked_sample(sample, vocab) for sample in group] for group in groups]


def checked_sample(sample: Sample, vocab: int) -> Sample:
    ids, labels = np.asarray(sample.ids), np.asarray(sample.labels)
    require(ids.ndim == 1 and ids.shape == labels.shape, "ids and labels must be lists of the same length")
    require(len(ids) and ids.dtype.kind in "iu" and labels.dtype.kind in "iu", "ids and labels must hold integers")
    labels = np.concatenate([[IGNORE], labels[1:]])  # nothing comes before the first token to predict it
    targets = labels[labels != IGNORE]
    used = np.concatenate([ids, targets])
    require(used.min() >= 0 and used.max() < vocab, f"an id is outside 0 to {vocab - 1}")
    extra = {name: np.asarray(value) for name, value in sample.extra.items()}
    for name, values in extra.items():
        numbers = values.dtype.kind in "biuf" and not np.isnan(values).any()
        require(numbers, f"extra[{name!r}] must hold numbers, but is {str(sample.extra[name])[:40]!r}")
        fits = values.shape[:1] in ((), targets.shape)
        require(fits, f"extra[{name!r}] must be one number, or one for each of the {len(targets)} trained tokens")
    return Sample(ids, labels, extra)


def truncate(group: Group, max_len: int) -> Group:
    """Cut samples to `max_len`, provided that something is left to learn."""
    cut = []
    for sample in group:
        trained = np.count_nonzero(sample.labels[:max_len] != IGNORE)
        if len(sample.ids) > max_len and not trained:
            raise Drop("no trained token is within --max-len")
        extra = {name: values[:trained] if np.ndim(values) else values for name, values in sample.extra.items()}
        cut.append(Sample(sample.ids[:max_len], sample.labels[:max_len], extra))
    if len(cut) == 2 and not cut[0].extra and np.array_equal(cut[0].ids, cut[1].ids):
        raise Drop("chosen and rejected are identical" + " within --max-len" * (len(group[0].ids) > max_len))
    return cut


# ── Running an encoder on a row ──


@dataclass(frozen=True)
class Reading:
    """How rows become examples."""

    encode: Encoder
    tokenizer: Tokenizer
    cfg: Config
    tools: list | None = None  # an environment's, for each row that has none
    resets: bool = False  # whether a row may leave its prompt to an environment's `reset`


def encode_row(raw: dict, reading: Reading) -> tuple[list[Group], set[str]]:
    """The row's examples, and remarks on whatever does not train as it is written."""
    cfg, tokenizer = reading.cfg, reading.tokenizer
    row = Row(with_columns(raw, cfg.columns, cfg.system))
    if reading.tools:
        row["tools"] = row.get("tools") or reading.tools
    if reading.resets and not has_prompt(row):  # one token holds the prompt's place
        return [[as_sample([0], [])]], set()
    try:
        with collecting_remarks() as remarks:
            groups = checked_groups(reading.encode(row, for_row(tokenizer, row), cfg.max_len), tokenizer.size)
        too_long = any(len(sample.ids) > cfg.max_len for group in groups for sample in group)
        if too_long and not cfg.truncates:
            raise Drop(f"the sample {OVERLONG}")
        cut = [truncate(group, cfg.max_len) for group in groups]
    except Drop as reason:
        return [], {f"dropped, since {reason}"}
    except UnknownLayout as error:
        raise UserError(f"{error}{hint(raw, error.guesses, reading)}") from error
    if too_long:
        remarks.add("cut to --max-len")
    spellings = respelled(raw, cfg.columns) | (cfg.columns or {})
    used = {str(spellings.get(key, key)) for key in row.read}
    fate = "which only rewards see" if any(map(is_prompt, groups)) else "which is not used"
    remarks |= {f'{UNUSED_KEY} "{path}", {fate}' for path in unused(raw, used)}
    return cut, remarks


def hint(raw: dict, guesses: list[dict], reading: Reading) -> str:
    """What to do about a row of an unknown layout. Only what has been tried on the row, and works, is said."""
    given = reading.cfg.columns or {}

    def works(encode: Encoder, columns: dict) -> bool:
        with suppress(UserError, Drop), collecting_remarks():
            return bool(encode(with_columns(raw, columns, reading.cfg.system), reading.tokenizer, 2**31))
        return False

    columns = next((given | guess for guess in guesses if works(reading.encode, given | guess)), {})
    named = yaml.safe_dump(columns, default_flow_style=True, sort_keys=False, allow_unicode=True, width=9999).strip()
    advice = ". To train its text, use --algo pretrain" * works(encode_text, given)
    return advice + f". Name its keys, as in --columns {shlex.quote(named)}" * bool(columns)
