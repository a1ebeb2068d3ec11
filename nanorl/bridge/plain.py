"""The plain way: one sample to a row, with the model's own attention and its own cache.

Recurrent and convolutional layers need it, since they would carry one packed sample into the next.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nanorl.bridge.module import call
from nanorl.compute import Compute
from nanorl.errors import require
from nanorl.model import Model
from nanorl.packing import Batch
from nanorl.rollout import Decoding, Sampler, extend_, pick, trim


def hidden_states(model: Model, compute: Compute, rows: list[Tensor]) -> list[Tensor]:
    """[T] -> [T,D] for each row. Rows of about one length share a call, padded on the right, where no token looks."""
    waiting, states = sorted(range(len(rows)), key=lambda i: -len(rows[i])), dict[int, Tensor]()
    while waiting:
        longest = len(rows[waiting[0]])
        alike = [i for i in waiting if len(rows[i]) >= 0.8 * longest][: max(compute.layout.tokens // longest, 1)]
        ids, waiting = pad_sequence([rows[i] for i in alike], batch_first=True), waiting[len(alike) :]
        states |= dict(zip(alike, call(model, compute, input_ids=ids)[1]))
    return [states[i][: len(row)] for i, row in enumerate(rows)]


def forward(model: Model, compute: Compute, batch: Batch) -> Tensor:
    """[N,D]. Each branch of the packed batch becomes a row, with a copy of its parent in front."""
    segments, parents = torch.stack([batch.segments, batch.parents]).cpu().numpy()
    branches = dict(zip(segments[segments > parents], parents[segments > parents]))
    rows = [np.flatnonzero((segments == parent) | (segments == own)) for own, parent in branches.items()]
    places = np.concatenate(rows)  # where each token of the rows lies in the batch
    among_rows = np.zeros_like(segments)
    among_rows[places] = np.arange(len(places))
    if len(places) > 1.5 * compute.layout.width:  # the copies would take far more memory than a micro-batch may
        compute = replace(compute, recompute=True)
    ids = batch.ids[places].split([len(row) for row in rows])
    return torch.cat(hidden_states(model, compute, list(ids)))[batch.index.new_tensor(among_rows)[batch.index]]


def decode_(read: Callable, model: Model, compute: Compute, sampler: Sampler, sequences: list[Decoding]) -> Iterator:
    """Sample --decode-rows sequences at a time, and yield after each token. Those that end are dropped."""
    for start in range(0, len(sequences), compute.decode_rows):
        running, kept = sequences[start : start + compute.decode_rows], dict[str, Any]()
        while running:
            hidden = read(model, compute, running, kept)
            uniform = torch.tensor([[s.uniform[0]] for s in running], device=hidden.device)
            ids, logprobs = pick(model, sampler, hidden, uniform)
            for s, id, logprob in zip(running, ids.tolist(), logprobs.tolist()):
                extend_(s, trim([id], [logprob], sampler.stops))
            running = [s for s in running if len(s.uniform)]
            yield


def read_with_cache(model: Model, compute: Compute, running: list[Decoding], kept: dict) -> Tensor:
    """The hidden state at each sequence's last token. [B,D]. Equal prompts are read once, padded on the left."""
    if not kept:
        rows: dict[bytes, int] = {}
        order = [rows.setdefault(s.ids.tobytes(), len(rows)) for s in running]
        prompts = [torch.as_tensor(running[order.index(row)].ids) for row in rows.values()]
        ids = pad_sequence(prompts, True, -1, "left").to(compute.layout.device)
        ids, mask, cache = ids.clamp(min=0), (ids >= 0).long(), {}
    else:
        before, mask, cache = [kept["rows"][id(s)] for s in running], kept["mask"], kept["cache"]
        if before != list(range(len(mask))):  # a prompt's replies part ways, or some have ended
            next(iter(cache.values())).reorder_cache(mask.new_tensor(before))
        ids, mask = mask.new_tensor([[s.ids[-1]] for s in running]), F.pad(mask[before], (0, 1), value=1)
        order = list(range(len(running)))
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    inputs: dict = dict(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True)
    output, hidden = call(model, compute, **inputs, **cache)
    cache = {name: value for name, value in output.items() if hasattr(value, "reorder_cache")}
    require(cache, "its cache cannot be reordered")
    kept.update(rows=dict(zip(map(id, running), order)), mask=mask, cache=cache)
    return hidden[order, -1]


def read_without_cache(model: Model, compute: Compute, running: list[Decoding], kept: dict) -> Tensor:
    """The same, by reading every sequence again from its start."""
    rows = [torch.as_tensor(s.ids, device=compute.layout.device) for s in running]
    return torch.stack([states[-1] for states in hidden_states(model, compute, rows)])
