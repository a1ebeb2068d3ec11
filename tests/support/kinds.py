"""Every kind of run, as small jobs. The tests of resuming and of several ranks go through this one table.

A job's 9 rows come in batches of 4, so at the third step one of two ranks has none.
"""

from pathlib import Path

from families import family_model
from helpers import ROOT, brief_model, example, job, sums, write_rows
from playing import episodic

from nanorl.train import ALGORITHMS

BUILT_IN = dict(ALGORITHMS)
EXAMPLES = [path.stem for path in sorted(ROOT.glob("docs/examples/*.py")) if "ALGORITHMS" in path.read_text()]
PASS_AT_K = "--eval-samples 2 --keep-best pass@1 --reward reward.py:even"
# Each has an algorithm, more flags and, if not the fresh model, an environment or a family of transformers.
KINDS = {algo: (algo, "") for algo in BUILT_IN} | {name: (name, "") for name in EXAMPLES}
KINDS |= {
    "lora": ("ppo", "--lora-rank 2"),
    "lora-state": ("moving_reference", "--lora-rank 2"),
    "idle-groups": ("grpo", "--beta 0 --micro-tokens 30"),
    "mix": ("dpo", "--data one.jsonl --data-weights 1 1 --eval-data one.jsonl --reward reward.py:vowels"),
    "episodes-grpo": ("grpo", PASS_AT_K, "Uneven"),
    "episodes-ppo": ("ppo", "", "Uneven"),
    "episodes-distill": ("distill-on-policy", "", "Uneven"),
    "own-problems": ("distill-on-policy", "--data blank.jsonl --eval-data blank.jsonl --group-size 2", "Seeded"),
    **{family: ("grpo", "--shard --lr 1e-5 --group-size 2", family) for family in ("gemma4-vision", "gpt2", "lfm2")},
}


def flags_of(kind, fresh):
    """The job's flags, after writing its files. If it is an example's, `table_for` must be called before it runs."""
    name, more, *other = KINDS[kind]
    algo = name.replace("_", "-").replace("muon", "sft")
    write_rows("one.jsonl", sums(1))
    write_rows("blank.jsonl", [{}] * 2)
    if other and other[0].istitle():
        flags = episodic(algo, "brief" if Path("brief").exists() else brief_model("brief")[1], other[0], 9)
    else:
        flags = job(algo, family_model(kind, kind)[1] if other else fresh, 9)
    return f"{flags} --steps 3 --warmup 2 --lr 1e-4 --eval-every 2 --eval-data sums.jsonl {more}"


def table_for(kind, table):
    """Leave in `table` the built-in algorithms and what this kind's example makes of them."""
    table.clear()
    table.update(BUILT_IN)
    if KINDS[kind][0] in EXAMPLES:
        example(KINDS[kind][0])
