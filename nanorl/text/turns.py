"""Where the assistant's turns lie in a rendered chat. The template itself is asked, by rendering parts of the chat.

A turn starts where the prompt for it ends, and goes through the first token that would stop the sampler. But a template
may rewrite a chat's start when it grows, so two renderings are lined up by *anchors*: numbers that are put at the end
of each message's text, and that show where the template has placed it.
"""

import re
from collections.abc import Callable
from os.path import commonprefix
from typing import NamedTuple

from nanorl.errors import UserError, require
from nanorl.text.messages import GIVEN
from nanorl.text.remarks import remark
from nanorl.text.template import Template

ANCHOR = "\ufdd2"  # a non-character, on both sides of a message's number
Show = Callable[[list[dict], bool], str]  # (messages, whether they are a prompt) -> text
NO_STOP = "the chat template gives an assistant turn no end-of-turn token"


class Turn(NamedTuple):
    start: int
    end: int  # the place of its last character
    stop: str = ""  # what the model would have written there, if it ends the turn


def words_end(content: str) -> int:
    """The place after the last character that is neither a space nor in a tag. Templates act on those."""
    match = re.match(r"(?s).*[^\s<>](?![^<>]{0,30}>)", content)
    return match.end() if match else 0


def anchored(messages: list[dict]) -> list[dict]:
    """A blank text gets an anchor only if a turn may follow it, since templates leave out others that are blank."""

    def with_anchor(number: int, message: dict) -> dict:
        end, content = words_end(message["content"]), message["content"]
        wanted = end or message["role"] in ("user", "tool")
        return message | {"content": f"{content[:end]}{ANCHOR}{number}{ANCHOR}{content[end:]}"} if wanted else message

    return [with_anchor(number, message) for number, message in enumerate(messages)]


def without_anchors(marked: str) -> tuple[str, dict[int, int]]:
    """The text, and each anchor's place in it, in the order of those places."""
    pieces, places, at = re.split(rf"{ANCHOR}(\d+){ANCHOR}", marked), dict[int, int](), 0
    for piece, number in zip(pieces[::2], pieces[1::2]):
        places.pop(int(number), None)
        places[int(number)] = (at := at + len(piece))
    return "".join(pieces[::2]), places


def after_prompt(marked_prompt: str, text: str, places: dict[int, int]) -> tuple[int, str]:
    """Where a prompt ends in `text`, counting from its last anchor, and the rest of it that `text` does not have."""
    prompt, own = without_anchors(marked_prompt)
    last = next((number for number in reversed(own) if number in places), -1)
    tail, at = prompt[own.get(last, 0) :], places.get(last, 0)
    shared = commonprefix([tail, text[at : at + len(tail)]])
    shared = shared if shared == tail else re.sub(r"[<[][^<>[\]]*\Z", "", shared)  # not half of a tag
    return at + len(shared), tail[len(shared) :]


def last_answer(template: Template, show: Show, messages: list[dict], prompt: str, whole: str) -> tuple[int, int]:
    """How much of the sampler's `prompt` the last answer can follow, and where it starts in the `whole` chat's text.

    It can follow all of it, unless just one of the two has reasoning.
    """
    if whole.startswith(prompt):
        return len(prompt), len(prompt)
    marked = anchored(messages)
    start, rest = after_prompt(show(marked[:-1], True), whole, without_anchors(show(marked, False))[1])
    thinks, closed = template.closes_thought(whole[start:]), template.closes_thought(rest)
    if not rest.strip() or (thinks if template.open_thought(prompt) else not (thinks and closed)):
        return len(prompt), start
    cause = "has reasoning, which the template closes" if thinks else "lacks the reasoning that the template opens"
    remark(f"whose answer {cause} in a prompt, so it trains after other text than it will be sampled after")
    return len(prompt) - len(rest), start


def earlier_turns(show: Show, stops: re.Pattern, messages: list[dict], numbers: list[int], prompt: str) -> list[Turn]:
    """The parts of `prompt`, which is that of all these `messages`, that the model wrote in those with `numbers`."""
    marked, turns, rewritten = anchored(messages), list[Turn](), False
    text, places = without_anchors(show(marked, True))
    require(text == prompt, "the chat template shows a message in a way that hides where its turns are")
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    opening = next((i for i in answers if any(m["role"] == "user" for m in messages[:i])), len(messages))
    for i in numbers:
        # The chat's opening and the turn before are enough to show this turn's header, and keep the time linear.
        before = marked[: min(opening, i)] + marked[max([opening, *(n for n in answers if n < i)]) : i]
        try:
            asked = show(before, True)
        except UserError:
            remark("with an assistant turn that is only context, since the chat template has no prompt for it")
            continue
        start, rest = after_prompt(asked, text, places)
        limit = min((place for number, place in places.items() if number > i and place > start), default=len(text))
        own, found = places.get(i, start), stops.search(text, start, limit)  # `own` is where its words end
        if not (found and rewritten):  # else there is no need to render it
            written, ending, stop = as_last(show, stops, asked, [*before, marked[i]], i)
        if found:
            turn = Turn(start, found.start(), found[0])
        elif stop and text.startswith(ending, own):  # a finished turn has another token in its stop's place
            turn = Turn(start, own + len(ending), stop)
        else:
            turn = Turn(start, own - 1)
        require(turn.end >= start, NO_STOP)
        turns.append(turn._replace(start=after_given(messages[i], text, start)))
        turns += [words_before(own, text, stops, messages[i])] if own > turn.end + 1 else []
        moved = i == answers[0] and not text.startswith(without_anchors(asked)[0])  # as Mistral's system message is
        rewritten = rewritten or bool(rest) or moved or written != text[start : turn.end]
    if rewritten:
        remark("with an earlier turn that the chat template rewrites, so it trains in other text than it had")
    return turns


def as_last(show: Show, stops: re.Pattern, prompt: str, marked: list[dict], number: int) -> tuple[str, str, str]:
    """A turn as the model would write it: all before its stop, the part of that after its anchor, and the stop."""
    text, places = without_anchors(show(marked, False))
    start = after_prompt(prompt, text, places)[0]
    end, stop = (found.start(), found[0]) if (found := stops.search(text, start)) else (len(text), "")
    return text[start:end], text[places.get(number, start) : end], stop


def words_before(place: int, text: str, stops: re.Pattern, message: dict) -> Turn:
    """A message's words where they stand apart from its turn. Gemma 4 puts those of a call after its result."""
    words = message["content"][: words_end(message["content"])]
    start, stop = place - len(commonprefix([words[::-1], text[:place][::-1]])), stops.match(text, place)
    return Turn(start, place, stop[0]) if stop else Turn(start, place - 1)


def after_given(message: dict, text: str, start: int) -> int:
    """Skip the start of an answer that is part of the prompt. A template may respace its reasoning, or trim it."""
    given = message.get(GIVEN, "").rpartition("<think>")[2].rpartition("</think>")[2].lstrip()
    require((found := text.find(given, start)) >= 0, "the chat template changes the start of the answer in the prompt")
    return found + len(given)
