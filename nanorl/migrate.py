"""Resuming a run of the first release, which read some rows wrongly. Its state.json has no "origins"."""

import re
import shlex
from pathlib import Path

from nanorl.cache import remarks_of
from nanorl.errors import require
from nanorl.run import Run

# Parts of the remarks that an encoder makes on a row whose tokens differ from that release's.
READ_DIFFERENTLY = [
    "that is only context",
    "its answer is not to be trained",
    "is read as messages in a JSON string",
    "so .* is the prompt",
    "only tokenizer_config.json lists",
    "which is the special token",
    "last thought is kept",
    "goes to the chat template as",
    '"(reasoning|thinking)" is put in',
    "which the chat template shows",
    'with its own "chat_template_kwargs"',
]


def check_reading(run: Run, checkpoint: Path) -> None:
    """The run cannot go on exactly if its data gives other tokens now."""
    remarks = [remark for shard in run.data.shards for remark in remarks_of(shard)]
    changes = [remark for remark in remarks if re.search("|".join(READ_DIFFERENTLY), remark)]
    require(
        not changes,
        f"{run.cfg.out} was started by an earlier release, which read its data wrongly: {'; '.join(changes)}. "
        f"To go on from its weights with the rows read rightly, give --model {shlex.quote(str(checkpoint))} and a "
        "new --out. To end the run as it began, use that release",
    )
