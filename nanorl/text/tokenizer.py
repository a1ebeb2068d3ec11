"""A tokenizer with its chat template: read from a Hugging Face folder, written to one, or trained on text."""

import datetime
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from nanorl.errors import blame, require
from nanorl.io.files import read_json, write_json
from nanorl.text.messages import as_json
from nanorl.text.remarks import remark
from nanorl.text.template import ANSWER, THINK, Template, any_of, template_for

TEMPLATES = "additional_chat_templates"
# These are exported as they came. llama.cpp and Ollama read SentencePiece's, and a vision tower needs its processor's.
COPIED = "tokenizer*.model* spiece.model *.tiktoken tekken.json vocab.* merges.txt added_tokens.json".split()
COPIED += ["special_tokens_map.json", "*processor_config.json"]
FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.*", f"{TEMPLATES}/*.jinja", *COPIED]
TURN_MARKERS = ["<|im_start|>", "<|im_end|>"]  # ChatML's

# For a model with no template. OPEN and CLOSE stand for what surrounds a turn.
TEMPLATE = r"""{% if tools %}{{ OPEN + 'tools\n' + tools | tojson + CLOSE + '\n' }}{% endif %}
{% for message in messages %}{{ OPEN + message.role + '\n' + message.content }}{% for call in message.tool_calls %}
{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}{{ CLOSE + '\n' }}{% endfor %}
{% if add_generation_prompt %}{{ OPEN + 'assistant\n' }}{% endif %}"""
CHATML = TEMPLATE.replace("OPEN", "'<|im_start|>'").replace("CLOSE", "'<|im_end|>'")
PLAIN = TEMPLATE.replace("OPEN", "'### '").replace("CLOSE", "eos_token")


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    config: dict  # tokenizer_config.json
    template: str
    extra_stops: tuple[int, ...] = ()  # the model's own end tokens
    pad: int | None = None  # the model's padding id
    trailer: int | None = None  # an id that trains after a chat's last answer
    note: str = ""  # what the user should be told about it
    late: tuple[str, ...] = ()  # tokens that tokenizer.json lacks and tokenizer_config.json adds
    args: dict = field(default_factory=dict)  # for the template
    date: str = field(default_factory=lambda: str(datetime.date.today()))  # for a template that writes today's
    parse_special: bool = False  # whether text such as <|im_end|> in the data is encoded as the special token
    other_templates: dict[str, str] = field(default_factory=dict)  # by name. "tool_use" is for chats with tools
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # the contents of COPIED

    @cached_property
    def size(self) -> int:
        """The number of real tokens. A model's head may be wider."""
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def special(self) -> dict[str, int]:
        return {token.content: id for id, token in self.backend.get_added_tokens_decoder().items() if token.special}

    @cached_property
    def literal(self) -> tokenizers.Tokenizer:
        """A copy that spells special tokens out, as it would any other text."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def named(self) -> dict[str, str]:
        """bos_token, eos_token and the like."""
        texts = {k: v["content"] if isinstance(v, dict) else v for k, v in self.config.items() if k.endswith("_token")}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @cached_property
    def eos(self) -> int:
        """The id that ends a document."""
        token = self.named.get("eos_token", "")
        require(token in self.special, "tokenizer_config.json names no special token as eos_token")
        return self.special[token]

    @cached_property
    def markers(self) -> re.Pattern:
        """Finds the special tokens in a text."""
        return any_of(*self.special)

    @cached_property
    def markers_but_think(self) -> re.Pattern:
        return any_of(*(self.special.keys() - THINK))

    @cached_property
    def chat(self) -> Template:
        return template_for(self.template, json.dumps(self.named | self.args), self.date, self.markers)

    @cached_property
    def stops(self) -> tuple[int, ...]:
        """The ids that end a reply. The first ends an answer."""
        ours = [self.special[token] for token in self.chat.stops]
        return tuple(dict.fromkeys(id for id in [*ours[:1], self.eos, *self.extra_stops, *ours] if id < self.size))

    @cached_property
    def stop_markers(self) -> re.Pattern:
        """Finds those in a text. A config may also name an ordinary token, which ends no turn of a chat."""
        return any_of(*(token for token, id in self.special.items() if id in self.stops))

    @cached_property
    def padding_token(self) -> str | None:
        """A special token to pad with, if possible the tokenizer's own. One that ends a chat would change its score."""
        tokens, ending = [self.named.get("pad_token", ""), *self.special], self.chat.shown(ANSWER)
        return next((token for token in tokens if token in self.special and not ending.endswith(token)), None)


def changed(tokenizer: Tokenizer, **changes: Any) -> Tokenizer:
    """As `replace`, but it keeps the properties that are slow to compute and that no template changes."""
    twin = replace(tokenizer, **changes)
    for name in ("size", "special", "literal", "markers", "markers_but_think", "named"):
        vars(twin)[name] = getattr(tokenizer, name)
    return twin


def for_row(tokenizer: Tokenizer, row: dict) -> Tokenizer:
    """With the row's own template arguments."""
    args = as_json(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    require(isinstance(args, dict), '"chat_template_kwargs" must be an object')
    if (args := tokenizer.args | {name: value for name, value in args.items() if value is not None}) == tokenizer.args:
        return tokenizer
    remark('with its own "chat_template_kwargs"')
    return changed(tokenizer, args=args)


def for_tools(tokenizer: Tokenizer, tools: list | None) -> Tokenizer:
    """As in transformers, a chat with tools gets the template "tool_use", if there is one."""
    if not tools or "tool_use" not in tokenizer.other_templates:
        return tokenizer
    return changed(tokenizer, template=tokenizer.other_templates["tool_use"], args={"tools": tools} | tokenizer.args)


def qwen2_would_differ(tokenizer: Tokenizer) -> bool:
    """Whatever the files say, transformers 5 gives a qwen2 model Qwen's own normaliser and rule for splitting."""
    parts = repr(tokenizer.backend.normalizer), repr(tokenizer.backend.pre_tokenizer)
    return not (parts[0] == "NFC()" and "(?i:'s|'t|'re|" in parts[1] and r"\p{L}+|\p{N}|" in parts[1])


def decode(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    return tokenizer.backend.decode(list(ids), skip_special_tokens=False)


def read_tokenizer(folder: Path, limit: float = math.inf) -> Tokenizer:
    """No token is added with an id of `limit` or more."""
    with blame(folder / "tokenizer.json", Exception):
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.no_truncation()  # some files ask for these, which would cut or pad rows unseen
    backend.no_padding()
    config: dict[str, Any] = {}
    for path in filter(Path.exists, [folder / "special_tokens_map.json", folder / "tokenizer_config.json"]):
        config |= read_json(path)
    late = add_listed_tokens_(backend, config, limit)
    templates, note = read_templates(folder, config.pop("chat_template", None)), ""
    files = {path.name: path.read_bytes() for pattern in COPIED for path in folder.glob(pattern) if path.is_file()}
    if not (template := templates.pop("default", None)):
        chatml = None not in map(backend.token_to_id, TURN_MARKERS)
        adds_bos = backend.encode("x").special_tokens_mask[:1] == [1]
        template = "{{ bos_token }}" * adds_bos + (CHATML if chatml else PLAIN)
        note = f"The model has no chat template, so it gets {'ChatML' if chatml else 'a plain-text one'}."
    tokenizer = Tokenizer(backend, config, template, late=late, other_templates=templates, files=files)
    return with_template(tokenizer, template, note)


def read_templates(folder: Path, listed: Any) -> dict[str, Any]:
    """The chat templates by name: from files of their own, or else those `listed` in a config."""
    paths = [*folder.glob("chat_template.jinja"), *sorted(folder.glob(f"{TEMPLATES}/*.jinja"))]
    if paths:
        return {"default" if path.parent == folder else path.stem: path.read_text("utf-8-sig") for path in paths}
    if not listed and (folder / "chat_template.json").exists():
        listed = read_json(folder / "chat_template.json").get("chat_template")
    return {entry["name"]: entry["template"] for entry in listed} if isinstance(listed, list) else {"default": listed}


def with_template(tokenizer: Tokenizer, template: str, note: str = "") -> Tokenizer:
    """Not every tokenizer.json flags a template's markers as special, so that is done here."""
    backend, used = tokenizer.backend, [marker for marker in TURN_MARKERS if marker in template]
    unflagged = [token for token in [*tokenizer.named.values(), *used] if token not in tokenizer.special]
    backend.add_special_tokens([token for token in unflagged if backend.token_to_id(token) is not None])
    others = tokenizer.other_templates if template == tokenizer.template else {}  # a new one replaces them all
    return replace(tokenizer, template=template, note=note, other_templates=others)


def with_own_defaults(tokenizer: Tokenizer, system: str | None) -> Tokenizer:
    """For an export: its templates start by setting the run's arguments and system message, where a caller has not."""
    values = {name: value for name, value in tokenizer.args.items() if name.isidentifier()}
    settings = [(f"{name} is not defined", f"{name} = {value!r}") for name, value in values.items()]
    if system:
        opening = [{"role": "system", "content": system}]
        settings.append(("messages[0]['role'] != 'system'", f"messages = {opening!r} + messages"))
    start = "".join(f"{{% if {missing} %}}{{% set {setting} %}}{{% endif %}}\n" for missing, setting in settings)
    others = {name: start + template for name, template in tokenizer.other_templates.items()}
    return replace(tokenizer, template=start + tokenizer.template, other_templates=others)


def add_listed_tokens_(backend: tokenizers.Tokenizer, config: dict, limit: float) -> tuple[str, ...]:
    """Add the tokens that the config lists, as transformers does. Returns those that are new."""
    listed = sorted((int(id), t) for id, t in config.get("added_tokens_decoder", {}).items() if int(id) < limit)
    before, flags = backend.get_added_tokens_decoder(), ("single_word", "lstrip", "rstrip", "normalized", "special")
    late = tuple(token["content"] for _, token in listed if backend.token_to_id(token["content"]) is None)
    for id, token in listed:
        added = tokenizers.AddedToken(token["content"], **{flag: token[flag] for flag in flags if flag in token})
        if repr(added) != repr(before.get(id)):
            backend.add_tokens([added])
    return late


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """For transformers' generic class, which takes tokenizer.json as it is. A family's own class would rebuild it."""
    (folder / "tokenizer.json").write_text(tokenizer.backend.to_str(), "utf-8")
    (folder / "chat_template.jinja").write_text(tokenizer.template, "utf-8")
    for name, contents in tokenizer.files.items():
        (folder / name).write_bytes(contents)
    for name, template in tokenizer.other_templates.items():
        (folder / TEMPLATES).mkdir(exist_ok=True)
        (folder / TEMPLATES / f"{Path(name).name}.jinja").write_text(template, "utf-8")
    config = {key: value for key, value in tokenizer.config.items() if key != "auto_map"}
    # Ollama reads the template only from here, and llama.cpp the added tokens of a SentencePiece model.
    templates = {"default": tokenizer.template} | tokenizer.other_templates
    added = tokenizer.backend.get_added_tokens_decoder()
    listed = [{"name": name, "template": template} for name, template in templates.items()]
    config["chat_template"] = listed if tokenizer.other_templates else tokenizer.template
    config["added_tokens_decoder"] = {id: added[id].__getstate__() for id in sorted(added)}
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 knows only the older name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    generic = dict(tokenizer_class="PreTrainedTokenizerFast", model_input_names=["input_ids", "attention_mask"])
    write_json(folder / "tokenizer_config.json", config | generic)


def train_tokenizer(texts: Iterable[str] = (), size: int = 0) -> Tokenizer:
    """Byte-level BPE with ChatML's and the think markers; with no text, plain bytes.

    Sennrich et al. 2015, arXiv:1508.07909.
    """
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, markers = ["<|endoftext|>", *TURN_MARKERS], list(THINK)
    options: dict = dict(special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(vocab_size=max(size - len(markers), 0), show_progress=False, **options)
    backend.train_from_iterator(texts, trainer)
    backend.add_tokens(markers)  # not special: they belong to the reply's text
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[0], "pad_token": special[0]}
    return Tokenizer(backend, config, CHATML)
