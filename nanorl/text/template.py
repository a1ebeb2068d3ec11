"""A chat template, and what it shows of its format when it is asked to render made-up chats. No family is named."""

import copy
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, lru_cache, partial
from os.path import commonprefix
from typing import Any, ClassVar

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nanorl.errors import UserError, blame, require
from nanorl.text.messages import REASONING_KEYS

THINK = ("<think>", "</think>")
TAG = r"<[^<>\n]+>|\[/?[A-Z_]+]"
QUESTION, ANSWER = {"role": "user", "content": "[what]"}, {"role": "assistant", "content": "[so]"}
WHY = dict.fromkeys(REASONING_KEYS, "[why]")


class Sandbox(ImmutableSandboxedEnvironment):
    """A template is untrusted code. Checking its attributes takes most of its time, so each verdict is kept."""

    verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self.verdicts:
            self.verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self.verdicts[key]


@cache
def compiled(text: str) -> jinja2.Template:
    """With the helpers that transformers gives it."""
    env = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    env.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    env.globals["raise_exception"] = lambda message: require(False, message)
    # {% generation %} only marks text for transformers. {% with %} is as harmless, and Jinja knows it.
    template = env.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", text))
    template.globals = dict(template.globals)  # each rendering copies them, which is slow from Jinja's ChainMap
    return template


@cache
def any_of(*markers: str) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")


def calling(*names: str, value: str = "[value]") -> dict:
    """A made-up turn that calls these tools."""
    functions = [{"name": name, "arguments": {"key": value}} for name in names]
    calls = [{"id": f"call{n:05}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def with_parts(message: dict) -> dict:
    """The form that some templates for pictures need."""
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def with_strings(message: dict, blank: str | None = "") -> dict:
    """The form of OpenAI's API, which some templates need: a call's arguments are JSON, and its content may be None."""
    message = copy.deepcopy(message)
    for function in (call["function"] for call in message.get("tool_calls", [])):
        message["content"] = message["content"] or blank
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message


@dataclass(eq=False)
class Template:
    text: str
    variables: dict  # its arguments, bos_token and the like
    date: str  # what it gets as today's
    special: re.Pattern  # finds the tokenizer's special tokens

    def __post_init__(self) -> None:
        """Take the first form of messages in which the most is shown."""
        self.variables = {"strftime_now": datetime.fromisoformat(self.date).strftime} | self.variables
        seen = {}
        for self.form in (dict, with_parts, with_strings, partial(with_strings, blank=None)):
            seen[self.form] = "[so]" in self.shown(ANSWER), "[tool]" in self.shown(calling("[tool]"))
        self.form = max(seen, key=seen.__getitem__)

    def render(self, messages: list[dict], tools: list | None = None, generate: bool = False) -> str:
        """A chat as text. With `generate`, it ends with the header of the assistant's next turn."""
        given = {"tools": None, "documents": None} | self.variables | ({"tools": tools} if tools else {})
        given |= dict(messages=[*map(self.form, messages)], add_generation_prompt=generate)
        with blame("the chat template", Exception):
            return compiled(self.text).render(given)

    def shown(self, *messages: dict, generate: bool = False) -> str:
        """What follows a made-up question. It is empty if the template refuses these messages."""
        with suppress(UserError):
            return self.render([QUESTION, *messages], generate=generate).partition("[what]")[2]
        return ""

    @cached_property
    def header(self) -> str:
        """What a prompt has after its question."""
        return self.shown(generate=True)

    @cached_property
    def closes(self) -> bool:
        """Whether a last answer has an end token. Under GLM's template, only the next message's opening ends it."""
        return bool(self.special.search(self.shown(ANSWER).partition("[so]")[2]))

    @cached_property
    def stops(self) -> list[str]:
        """The special tokens that end the model's answer, and its call. One that ends its reasoning is neither."""
        inner = self.special.findall(self.shown(ANSWER | WHY).partition("[why]")[2].partition("[so]")[0])

        def after(word: str, *messages: dict) -> list[str]:
            tokens = self.special.findall(self.shown(*messages).partition(word)[2])
            return [token for token in tokens if token not in inner]

        ends, call = after("[so]", ANSWER), calling("[tool]")
        if not self.closes:
            following = after("[tool]", call, {"role": "tool", "content": "[result]"})[len(after("[tool]", call)) :]
            return (ends := after("[so]", ANSWER, QUESTION)[:1]) and ends + following[:1]
        of_calls = after("[tool]", calling("[tool]", "[other]")) or after("[tool]", call)
        return ends[:1] + (of_calls[-1:] if not set(ends[:1]) & set(of_calls) else [])

    @cached_property
    def reasoning_keys(self) -> list[set[str]]:
        """The keys under which it shows the reasoning of an answer, and of a call. "content" is a <think> block."""
        places = WHY | {"content": "<think>\n[why]\n</think>\n\n[so]"}
        turns = ANSWER, calling("[tool]")
        return [{key for key, text in places.items() if "[why]" in self.shown(turn | {key: text})} for turn in turns]

    def opening(self, text: str, word: str) -> str:
        """What comes before `word`, from the start of the marker in which `text` parts from a plain answer."""
        before = text[: text.index(word)]
        parting = len(commonprefix([before, self.shown(ANSWER)]))
        return before[max(before.rfind(start, 0, parting + 1) for start in "<[{ ") :].strip()

    @cached_property
    def thoughts(self) -> dict[str, str]:
        """Each text that opens reasoning, with the one that closes it. Some show reasoning only before a call."""
        found = dict([THINK])
        if "[why]" in (text := self.shown(ANSWER | WHY)):
            return {self.opening(text, "[why]"): text.partition("[why]")[2].partition("[so]")[0].strip()} | found
        if "[why]" in (text := self.shown(calling("[tool]") | WHY)):
            return {self.opening(text, "[why]"): [*re.findall(TAG, text.partition("[why]")[2]), "\n\n"][0]} | found
        return found

    def closes_thought(self, text: str) -> bool:
        return any(end in text for end in self.thoughts.values())

    def open_thought(self, prompt: str) -> str:
        """The text with which `prompt` leaves the model inside its reasoning, if it does."""
        return next((start for start in self.thoughts if prompt.rstrip().endswith(start)), "")


@lru_cache(maxsize=256)
def template_for(text: str, variables: str, date: str, special: re.Pattern) -> Template:
    """Many rows have the same `variables`, which are JSON, so what the template has shown is kept."""
    return Template(text, json.loads(variables), date, special)
