"""What a mix keeps of an old source: python tests/bench/forgetting.py train.jsonl test.jsonl, which are GSM8K's.

SFT on GSM8K, the old source, and then on the built-in task, alone or with a tenth of GSM8K.
docs/results.md has the result.
"""

import sys
import tempfile
from pathlib import Path

from nanorl.text.tasks import task_files
from nanorl.train import fit

with tempfile.TemporaryDirectory() as scratch:
    old, old_test, new_test = (Path(scratch, f"{name}.jsonl") for name in ("train", "old", "new"))
    new, held_out = task_files(scratch)
    for source, path, count in [(sys.argv[1], old, 200), (sys.argv[2], old_test, 40), (held_out, new_test, 40)]:
        path.write_text("".join(Path(source).read_text().splitlines(keepends=True)[:count]))
    common = dict(algo="sft", lr=1e-4, warmup=0, dtype="fp32", batch_size=10, save_every=0, cache_dir=scratch)
    _, model = fit(data=old, out=f"{scratch}/first", **common)
    results = {}
    for weights in ([1, 0], [9, 1]):
        flags = dict(data=[new, old], data_weights=weights, eval_data=[new_test, old_test], steps=30)
        results[f"{weights}"], _ = fit(model=model, out=f"{scratch}/{weights[0]}", **flags, **common)
for weights, (first, *_, last) in results.items():
    print(weights, *(f"{key} {first[key]:.3f} -> {last[key]:.3f}" for key in ("eval/loss/old", "eval/loss/new")))
