"""Reading a sampled reply by its chat template's own markers: its words for the user, and the tools that it calls."""

import re
from functools import lru_cache

from nanorl.text.template import ANSWER, QUESTION, TAG, Template, calling


def without_reasoning(text: str) -> str:
    """`text` without its <think> blocks. One may be unfinished, or have been opened by the prompt."""
    return re.sub(r"(?s)<think>.*?(</think>|\Z)", "\n", text).rpartition("</think>")[2]


@lru_cache
def asides(template: Template) -> re.Pattern:
    """Finds reasoning and calls. A call lies between the tags that a plain answer lacks, or else goes to the end."""
    pairs = template.thoughts | {"<tool_call>": "</tool_call>"}  # a system message can ask any model for those
    plain = template.shown(ANSWER) + "".join(template.stops)
    if "[tool]" in (text := template.shown(calling("[tool]"))):
        tags = [tag for tag in re.findall(TAG, text) if tag not in plain and "[tool]" not in tag]
        pairs[tags[0] if tags else template.opening(text, "[tool]")] = "".join(tags[1:][-1:])
    return re.compile("|".join(rf"{re.escape(a)}.*?({re.escape(b) or '(?!)'}|\Z)" for a, b in pairs.items() if a), re.S)


def final_reply(template: Template, prompt: str, reply: str) -> str:
    """The reply without its reasoning and its calls. Only the end of the `prompt` matters."""
    text = without_reasoning(asides(template).sub("\n", template.open_thought(prompt) + reply)).strip()
    before, _, after = template.shown(ANSWER).removeprefix(template.header).partition("[so]")
    closing = after.partition("".join(template.stops[:1]) or "\n")[0]
    text = text.removeprefix(before.strip()).removesuffix(closing.strip())
    before, found, after = template.shown(ANSWER, QUESTION).partition("[so]")
    kept = template.shown(ANSWER | {"content": text}, QUESTION)  # it may cut reasoning that it never writes itself
    alike = found and kept.startswith(before) and kept.removeprefix(before).endswith(after)
    return (kept.removeprefix(before).removesuffix(after) if alike else text).strip()


def called_tools(template: Template, reply: str) -> list[str]:
    """The words that stand where the template puts a tool's name. The last of them are those of the reply's calls."""
    before = re.split(r"(?=[<[{ ])", template.shown(calling("[tool]")).partition("[tool]")[0])[-1]
    return re.findall(rf"{re.escape(before)}([\w.-]+)", template.header + reply)
