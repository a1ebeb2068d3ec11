"""What the tests of text share: chats, real chat templates, and encoding a file."""

import csv
import gzip
import json
import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import trl

from nanorl.config import Config
from nanorl.step import take
from nanorl.text.dataset import open_dataset
from nanorl.text.encoders import Reading, encode_chat
from nanorl.text.tokenizer import decode, train_tokenizer, with_template


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def trained(tokenizer, sample):
    spans = groupby(sample.labels.tolist(), key=lambda label: label != -100)
    return [decode(tokenizer, span) for is_trained, span in spans if is_trained]


FOLDER = Path(trl.__file__).parent / "chat_templates"
MARKER = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:s|assistant|user)>|\[/?[A-Z_]{4,}]"

# minimind's habits: every turn has a think block, and the prompt closes an empty one.
ALWAYS_THINKS = """{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}
{{ '<think>\n' + m.reasoning_content | default('') + '\n</think>\n\n' }}{% endif %}{{ m.content + '<|im_end|>\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n\n</think>\n\n' }}{% endif %}"""

# Under these, every chat without tools trains. Under the others, some are refused.
OURS = r"(qwen2|qwen3(?!_\d)|smollm2|llama3(?!_1_v2)|deepseek_r1|mistral(_v\d|_training)?$|minimind)"


def template(name):
    return ALWAYS_THINKS if name == "minimind" else (FOLDER / f"{name}.jinja").read_text()


def tokenizer_for(name, special=()):
    tokenizer = train_tokenizer()
    tokenizer.backend.add_special_tokens(["<s>", "</s>", *special, *sorted(set(re.findall(MARKER, template(name))))])
    tokenizer.config.update(bos_token="<s>", eos_token="</s>")
    return with_template(tokenizer, template(name))


BYTES = train_tokenizer()


def load(*paths, encode=encode_chat, tokenizer=BYTES, **flags):
    cfg = Config(cache_dir="cache", **flags)
    data = open_dataset([str(path) for path in paths], Reading(encode, tokenizer, cfg))
    return [(s.ids.tolist(), s.labels.tolist()) for e in take(data, np.arange(len(data.lengths))) for s in e.samples]


def save(name, rows):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
        return name
    with (gzip.open if name.endswith(".gz") else open)(name, "wt", newline="", encoding="utf-8") as file:
        if "sv" in name:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="\t" if "tsv" in name else ",")
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.write(json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows)))
    return name
