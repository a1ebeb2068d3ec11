"""From a sampled reply to the words that it has for the user: no reasoning, and no tool calls.

The markers are the chat template's own. They are found by rendering made-up answers, and seeing what surrounds them.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from os.path import commonprefix

from nanorl.errors import UserError
from nanorl.text.rows import REASONING_KEYS
from nanorl.text.tokenizer import Tokenizer, render

TAG = r"<[^<>\n]+>|\[/?[A-Z_]+]"
QUESTION, ANSWER = {"role": "user", "content": "[what]"}, {"role": "assistant", "content": "[so]"}
CALL = {"id": "call12345", "type": "function", "function": {"name": "[tool]", "arguments": {"key": "value"}}}


def without_reasoning(text: str) -> str:
    """`text` without its <think> blocks. One may be unfinished, or have been opened by the prompt."""
    return re.sub(r"(?s)<think>.*?(</think>|\Z)", "\n", text).rpartition("</think>")[2]


def shown(tokenizer: Tokenizer, *messages: dict, generate: bool = False) -> str:
    """What follows a made-up question. It is empty if the template refuses these messages."""
    with suppress(UserError):
        return render(tokenizer, [QUESTION, *messages], generate=generate).partition("[what]")[2]
    return ""


def opening(text: str, plain: str, word: str) -> str:
    """What comes before `word`, from the start of the marker in which `text` parts from the `plain` answer."""
    before = text[: text.index(word)]
    return before[max(before.rfind(start, 0, len(commonprefix([before, plain])) + 1) for start in "<[{ ") :].strip()


def reply_reader(tokenizer: Tokenizer) -> Callable[[str, str], str]:
    """Gives the function from a reply, and the end of the text `before` it, to its words."""
    plain, why = shown(tokenizer, ANSWER), dict.fromkeys(REASONING_KEYS, "[why]")
    calling = ANSWER | {"content": "", "tool_calls": [CALL]}
    asides = [("<think>", "</think>")]  # what opens each, and what closes it, if anything but the reply's end does
    if "[why]" in (text := shown(tokenizer, ANSWER | why)):
        asides.append((opening(text, plain, "[why]"), text.partition("[why]")[2].partition("[so]")[0].strip()))
    elif "[why]" in (text := shown(tokenizer, calling | why)):  # as Gemma 4's first templates have it
        asides.append((opening(text, plain, "[why]"), re.findall(TAG, text.partition("[why]")[2])[0]))
    if "[tool]" in (text := shown(tokenizer, calling)):
        tags = [tag for tag in re.findall(TAG, text) if tag not in plain and "[tool]" not in tag]
        tags = [tag for tag in tags if tokenizer.special.get(tag) not in tokenizer.stops]
        asides.append((tags[0], tags[-1] * (len(tags) > 1)) if tags else (opening(text, plain, "[tool]"), ""))
    aside = "|".join(f"{re.escape(start)}.*?({re.escape(end) or '$^'}|\\Z)" for start, end in asides)
    header = plain.removeprefix(shown(tokenizer, generate=True)).partition("[so]")[0]
    history = shown(tokenizer, ANSWER, QUESTION).partition("[so]")

    def words(before: str, reply: str) -> str:
        opened = next((start for start, _ in asides if before.rstrip().endswith(start)), "")
        text = without_reasoning(re.sub(f"(?s){aside}", "\n", opened + reply)).strip().removeprefix(header.strip())
        kept = shown(tokenizer, ANSWER | {"content": text}, QUESTION)  # it may cut reasoning that it never writes
        return (kept.removeprefix(history[0]).removesuffix(history[2]) if kept and history[1] else text).strip()

    return words
