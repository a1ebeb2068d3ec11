"""The token cache, encoders that users write, and held-out rows."""

import json
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from unittest.mock import Mock

import numpy as np
import pytest
from chats import BYTES, load
from helpers import ROOT, fit, job, launch, metrics, start, wait_until, write_rows

from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.packing import as_sample
from nanorl.step import take
from nanorl.text.dataset import open_dataset, read_example
from nanorl.text.encoders import Reading, encode_chat, encode_pair, encode_prompt, encode_text
from nanorl.text.remarks import Drop
from nanorl.text.tasks import task_files
from nanorl.text.tokenizer import train_tokenizer

ROWS = [{"prompt": "cat\u2028é", "completion": "a"}, {"prompt": "b", "completion": "c\nd"}]
EXCHANGE = [{"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}]


def builds():
    return len(os.listdir("cache"))


def test_losses_for_length_are_counted_aloud_every_time(capsys):
    rows = [{"prompt": "a" * 30, "completion": "b"}, {"prompt": "a", "completion": "b" * 30}, ROWS[1]]
    for _ in range(2):
        assert [len(ids) for ids, _ in load(write_rows("a.jsonl", rows), max_len=30)] == [30, 25]
        said = capsys.readouterr().out
        assert "1 row dropped, since no trained token is within --max-len" in said and "1 row cut" in said
    with pytest.raises(UserError, match="no rows left.*3 rows dropped"):
        load("a.jsonl", max_len=8)


def test_identical_sides_are_dropped_aloud(capsys):
    rows = [{"chosen": EXCHANGE, "rejected": EXCHANGE}, {"prompt": "a", "chosen": "b", "rejected": "c"}]
    assert len(load(write_rows("a.jsonl", rows), encode=encode_pair)) == 2
    assert "1 row dropped, since chosen and rejected are identical" in capsys.readouterr().out


def test_many_chunks_and_several_files_keep_their_order(monkeypatch):
    monkeypatch.setattr("nanorl.text.dataset.CHUNK", 50)
    rows = [{"text": str(i) * (i % 7 + 1)} for i in range(200)]
    found = load(write_rows("a.jsonl", rows[:150]), write_rows("b.jsonl", rows[150:]), encode=encode_text)
    assert [BYTES.backend.decode(ids) for ids, _ in found] == [row["text"] for row in rows]


@pytest.mark.parametrize("tag", [None, "v1"])
def test_any_change_rebuilds_the_cache_unless_a_tag_pins_it(tag, capsys, monkeypatch):
    path = write_rows("a.jsonl", ROWS)
    first, before = load(path, cache_tag=tag), path.stat()
    assert load(path, cache_tag=tag) == first and builds() == 1
    path.write_text(path.read_text().replace("cat", "cow"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (load(path, cache_tag=tag) == first) == bool(tag)
    load(path, cache_tag=tag, max_len=99)
    load(path, cache_tag=tag, tokenizer=replace(BYTES, template="!" + BYTES.template))
    load(path, cache_tag=tag, tokenizer=train_tokenizer(["cow"], 300))
    shutil.copytree(ROOT / "nanorl", "edited")
    Path("edited/text/encoders.py").write_text("# edited")
    monkeypatch.setattr("nanorl.text.dataset.__file__", "edited/text/dataset.py")
    load(path, cache_tag=tag)
    assert builds() == (1 if tag else 6) and ("pinned by --cache-tag v1" in capsys.readouterr().out) == bool(tag)


def test_the_progress_bar_ends_full_for_text_of_several_bytes_a_character(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    Path("a.jsonl").write_text(json.dumps({"text": "字" * 99}, ensure_ascii=False), "utf-8")
    load("a.jsonl", encode=encode_text)
    assert "100%" in capsys.readouterr().err


def test_a_pinned_cache_outlives_its_file(capsys):
    flags = ("--model tiny --dry-run --cache-tag v1 --data", write_rows("a.jsonl", ROWS))
    fit(*flags)
    first = capsys.readouterr().out
    os.remove("a.jsonl")
    fit(*flags)
    assert capsys.readouterr().out.endswith(first)
    with pytest.raises(FileNotFoundError, match="a.jsonl"):
        fit(*flags, "--cache-tag v2")


@pytest.mark.parametrize("tag", [None, "v1"])
def test_a_file_that_changes_while_it_is_encoded_is_not_cached(tag):
    def encode(row, tokenizer, max_len):
        write_rows("a.jsonl", ROWS[::-1])
        return encode_chat(row, tokenizer, max_len)

    with pytest.raises(UserError, match="a.jsonl .*changed while"):
        load(write_rows("a.jsonl", ROWS), encode=encode, cache_tag=tag)
    assert not [path for path in Path("cache").iterdir() if path.is_dir()]


@pytest.fixture
def cores(monkeypatch):
    """A function that sets the number of cores. Even a small file then has many chunks."""
    monkeypatch.setattr("nanorl.text.dataset.CHUNK", 50)
    return lambda count: monkeypatch.setattr("os.sched_getaffinity", lambda _: range(count), raising=False)


@pytest.fixture
def as_nanorls(monkeypatch):
    """A function that makes an encoder count as one of nanorl's own, so that a test can watch the workers."""
    return lambda encode: monkeypatch.setattr("nanorl.text.dataset.OWN_ENCODERS", (encode,)) or encode


@pytest.mark.parametrize("size, most", [(100, 4), (400, 2), (900, 1)])
def test_the_longer_the_rows_the_fewer_are_encoded_at_once(size, most, cores, as_nanorls, monkeypatch):
    monkeypatch.setattr("nanorl.text.dataset.MAX_ROW", 1000)
    cores(4)

    def encode(row, tokenizer, max_len):
        Path(f"{os.getpid()}.busy").touch()
        time.sleep(0.2)
        Path(f"{len(list(Path().glob('*.busy')))}.count").touch()
        Path(f"{os.getpid()}.busy").unlink()
        return encode_text(row, tokenizer, max_len)

    assert len(load(write_rows("a.jsonl", [{"text": "a" * size}] * 6), encode=as_nanorls(encode))) == 6
    assert max(int(path.stem) for path in Path().glob("*.count")) == most


def test_any_number_of_cores_gives_the_same_cache(cores):
    rows, caches = [{"prompt": f"{i}" * (i % 9), "chosen": "a" * (i % 5), "rejected": "a"} for i in range(1, 90)], []
    write_rows("a.jsonl", [row | {"note": 1} if i > 40 else row for i, row in enumerate(rows)])
    for count in (1, 2, 5):
        cores(count)
        open_dataset(["a.jsonl"], Reading(encode_pair, BYTES, Config(cache_dir=f"cache{count}")))
        caches.append({path.name: path.read_bytes() for path in Path(f"cache{count}").glob("*/*")})
    assert caches[0] == caches[1] == caches[2] and b"(first: line 42)" in caches[0]["info.json"]


@pytest.mark.parametrize("how", ["closure", "random", "numpy"])
def test_a_users_encoder_may_remember_rows_and_draw_random_numbers_on_any_number_of_cores(how, cores):
    def encoded(count):
        seen, draw = set(), dict(closure=lambda: 0, random=random.random, numpy=np.random.rand)[how]

        def encode(row, tokenizer, max_len):
            if row["text"] in seen or how != "closure" and draw() < 0.5:
                raise Drop("it is not wanted")
            seen.update([row["text"]] * (how == "closure"))
            return encode_text(row, tokenizer, max_len)

        cores(count), random.seed(0), np.random.seed(0)
        return load("a.jsonl", encode=encode, cache_tag=f"{count}")

    write_rows("a.jsonl", [{"text": "a" * (40 + i % 7)} for i in range(60)])
    assert encoded(3) == (alone := encoded(1)) and len(alone) < (8 if how == "closure" else 45)


@pytest.mark.parametrize(
    "trouble, kind, cause",
    [
        ("row['absent']", UserError, "a.jsonl, line 21: KeyError: 'absent'"),
        ("sys.exit(3)", SystemExit, "3"),
        ("os.kill(os.getpid(), 9)", UserError, "crashed or was killed"),
        ("extra.update(n=1)", UserError, r"line 21: a sample's extra has \['n'\], but one has \[\]"),
    ],
)
def test_trouble_in_a_worker_is_reported_for_the_first_row_that_has_it(trouble, kind, cause, cores, as_nanorls):
    def encode(row, tokenizer, max_len):
        extra = {}
        if len(row["text"]) > 60:
            eval(trouble, globals() | dict(row=row, extra=extra))
        return [[replace(encode_text(row, tokenizer, max_len)[0][0], extra=extra)]]

    cores(2)
    with pytest.raises(kind, match=cause):
        load(write_rows("a.jsonl", [{"text": "a" * (41 + i)} for i in range(30)]), encode=as_nanorls(encode))
    assert not multiprocessing.active_children() and not [path for path in Path("cache").iterdir() if path.is_dir()]


def test_neither_a_users_encoder_nor_a_daemon_forks(cores, monkeypatch):
    def encode(row, tokenizer, max_len, parent=os.getpid()):  # noqa: B008
        assert os.getpid() == parent, "Cannot re-initialize CUDA in forked subprocess"
        return encode_chat(row, tokenizer, max_len)

    cores(2)
    found = load(write_rows("a.jsonl", ROWS * 9), encode=encode)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert len(found) == 18 and found == load("a.jsonl")


def custom(result):
    Path("mine.py").write_text(f"def fn(row, tokenizer):\n    return {result}\n")
    return dict(tokenize_fn="mine.py:fn")


def test_your_own_encoder_and_large_ids():
    large = train_tokenizer()
    large.backend.add_tokens([f"<{i}>" for i in range(70000)])
    path = write_rows("a.jsonl", [{"any": "thing"}])
    for id in (70000, 5):  # the second shows that an edit rebuilds the cache
        flags = custom(f"dict(input_ids=[1, {id}], labels=[1, {id}], num_tokens=2)")
        assert load(path, tokenizer=large, **flags) == [([1, id], [-100, id])]


@pytest.mark.parametrize(
    "result, cause",
    [
        ("[1, 2]", "must return a dict"),
        ("dict(input_ids=[1, 2], labels=[2])", "same length"),
        ("dict(input_ids=[1, 2.5], labels=[1, 2])", "integers"),
        ("dict(input_ids=[1, 2], labels=[1, -1])", "outside 0 to 260"),
        ("dict(input_ids=[1, 261], labels=[1, 2])", "outside 0 to 260"),
        ("dict(input_ids=[1, 2], labels=[1, 2], num_tokens=3)", "num_tokens"),
        ("row['absent']", "KeyError: 'absent'"),
    ],
)
def test_your_own_encoder_is_checked(result, cause):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: --tokenize-fn: .*{cause}"):
        load(write_rows("a.jsonl", ROWS), **custom(result))


@pytest.mark.slow
def test_a_killed_builder_is_taken_over_and_two_ranks_build_once():
    Path("slow.py").write_text(
        "import os, time\n"
        "def fn(row, tokenizer):\n"
        "    open('calls', 'a').write('x')\n"
        "    time.sleep(1 if os.path.exists('go') else 100)\n"
        "    return dict(input_ids=[1, 2, 3], labels=[1, 2, 3])\n"
    )
    write_rows("a.jsonl", ROWS)
    flags = "--model tiny --data a.jsonl --tokenize-fn slow.py:fn --cache-dir cache --out out"
    builder = start(flags)
    wait_until(Path("calls").exists)
    builder.kill()
    builder.wait()
    Path("go").touch()
    launch(flags, ranks=2)
    assert len(Path("calls").read_text()) <= 1 + len(ROWS) and builds() == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_quietly_with_their_parent_and_leave_the_lock_free(number):
    Path("slow.py").write_text(
        "import multiprocessing, os, time\nfrom nanorl import train\nfrom nanorl.text import encoders\n"
        "os.sched_getaffinity = lambda _: range(3)\n"
        "def text_ids(*args, real=encoders.text_ids):\n"
        "    if multiprocessing.parent_process():\n"
        "        open(f'{os.getpid()}.pid', 'w').close()\n"
        "        time.sleep(1000)\n"
        "    return real(*args)\n"
        "encoders.text_ids = text_ids\ntrain.cli()\n"
    )
    write_rows("a.jsonl", [{"text": "a" * 2**18}] * 4)
    flags = "--algo pretrain --model tiny --max-len 999999 --data a.jsonl --cache-dir cache --dry-run"
    builder = start(flags, script=Path("slow.py"), start_new_session=True)
    wait_until(lambda: len(list(Path().glob("*.pid"))) == 2)
    (os.killpg if number == signal.SIGINT else os.kill)(builder.pid, number)  # a terminal signals the whole group
    builder.wait(60)
    assert "Traceback" not in Path("log.txt").read_text()
    assert "4 examples" in launch(flags, timeout=60)


def test_a_dry_run_marks_what_trains_and_needs_no_weights(fresh, capsys):
    Path("model").mkdir()
    for path in set(fresh.iterdir()) - {fresh / "model.safetensors"}:
        Path("model", path.name).symlink_to(path)
    fit(
        "--model model --dry-run --batch-size 1 --data",
        write_rows("a.jsonl", [{"prompt": "\x1b[2J", "completion": "b"}] * 5),
    )
    said = capsys.readouterr().out
    assert "assistant\n⟦b<|im_end|>⟧" in said and "5 steps" in said and "median" in said
    assert "\x1b" not in said and not Path("out").exists()


def test_the_tasks_held_out_lists_are_not_trained_on():
    train, held = ([json.loads(line) for line in Path(p).read_text().splitlines()] for p in task_files("cache"))
    assert not {tuple(row["words"]) for row in train} & {tuple(row["words"]) for row in held}
    assert sum(row["answer"] == row["words"][-1] for row in held) == len(held) / 2


def prompts_dataset(*files):
    paths = [f"{number}.jsonl" for number in range(len(files))]
    for path, prompts in zip(paths, files):
        Path(path).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return open_dataset(paths, Reading(encode_prompt, BYTES, Config(cache_dir="cache")))


@pytest.mark.parametrize("rank, share", [(0, [(1, "dddd"), (2, "a")]), (1, [(0, "ccc"), (3, "bb")])])
def test_a_rank_reads_only_its_own_share_and_a_list_is_shared_alike(rank, share, monkeypatch):
    dataset, numbers = prompts_dataset(["a", "bb"], ["ccc", "dddd"]), np.array([2, 3, 0, 1])
    as_list = list(dataset)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setattr("nanorl.text.dataset.read_example", read := Mock(wraps=read_example))
    for source in (dataset, as_list):
        assert [(example.index, example.row["prompt"]) for example in take(source, numbers)] == share
    assert read.call_count == 2


def test_a_dataset_of_several_files_is_indexed_as_a_list_is():
    dataset = prompts_dataset(["a", "b"], ["c"])
    assert [dataset[number][1]["prompt"] for number in range(-3, 3)] == list("abcabc")
    for number in (-4, 3):
        with pytest.raises(IndexError):
            dataset[number]


QA = [{"question": f"{n} + 1, please?", "answer": f"{n + 1}; done"} for n in range(12)]


def test_many_files_stay_within_the_limit_of_open_files():
    paths = [write_rows(f"{n}.jsonl", [row]) for n, row in enumerate(QA * 5)]
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 20, before[1]))
    try:
        assert load(*paths) == load(write_rows("all.jsonl", QA * 5))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_rewards_score_the_rows_that_sft_holds_out(fresh):
    rows = [{"problem": f"{n}?", "answer": "" if n == 9 else n} for n in range(11)]
    flags = "--eval-share 0.3 --reward number --columns '{question: problem}' --max-new-tokens 2 --steps 1"
    last = fit(flags, "--model", fresh, "--data", write_rows("a.jsonl", rows))[-1]
    asked = [line["prompt"].split("?")[0].split()[-1] for line in metrics(name="eval_samples.jsonl") if line["step"]]
    assert asked == ["7", "8", "10"] and {"eval/accuracy", "eval/loss"} <= last.keys()


# ── Encoders that keep state ──

UNSEEN = """
import kept

def fn(row, tokenizer):
    new = row["text"] not in kept.SEEN
    kept.SEEN.add(row["text"])
    return dict(input_ids=[1, 2], labels=[1, 2 if new else -100])
"""


def documents(path, numbers):
    return write_rows(path, [{"text": f"Document {number}, " + "and so on " * 5} for number in numbers])


def without_repeats():
    seen = set()

    def encode(row, tokenizer, max_len):
        if row["text"] in seen:
            raise Drop("it is a repeat")
        seen.add(row["text"])
        return encode_text(row, tokenizer, max_len)

    return encode


@pytest.mark.parametrize("tag", [None, "v1"])
def test_a_users_encoder_sees_all_sources_in_order_whatever_ran_before(tag):
    a, b = documents("a.jsonl", range(20)), documents("b.jsonl", range(10, 30))
    counts = [len(load(*paths, encode=without_repeats(), cache_tag=tag)) for paths in [(a, b), (a, b), (b,), (a, b)]]
    assert counts == [30, 30, 20, 30]


def test_a_tokenize_fn_starts_afresh_in_each_run_and_is_cached_with_all_its_sources(fresh, capsys):
    Path("mine.py").write_text(UNSEEN.replace("import kept", "class kept: SEEN = set(); print('Imported')"))
    a, b = documents("a.jsonl", range(20)), documents("b.jsonl", range(10, 30))
    for paths in [(a, b), (b,), (a, b)]:
        fit("--dry-run --tokenize-fn mine.py:fn --model", fresh, "--data", *paths)
    assert (
        re.findall(r"Imported|\d+(?= examples, \d+ steps)", capsys.readouterr().out)
        == "Imported 30 Imported 20 30".split()
    )


def test_a_tokenize_fn_may_keep_its_state_in_another_module_however_long_the_file(monkeypatch):
    monkeypatch.setitem(sys.modules, "kept", kept := ModuleType("kept"))
    kept.SEEN = set()
    Path("mine.py").write_text(UNSEEN)
    assert (
        len(load(documents("a.jsonl", np.random.RandomState(0).permutation(12_000) % 3000), tokenize_fn="mine.py:fn"))
        == 3000
    )


@pytest.mark.parametrize("change", ["ids", "labels", "extra", "order"])
def test_a_resume_on_other_examples_is_refused(change, fresh, algorithms):
    def encode(row, tokenizer, max_len):
        sample = as_sample([1, 2 + (changed == "ids")], [3, 4], weight=1 + (changed == "extra"))
        sample.labels[-1] += changed == "labels"
        return [[sample], [as_sample([5], [6], weight=1)]][:: -1 if changed == "order" else 1]

    algorithms["sft"], changed = replace(algorithms["sft"], encode=encode), None
    fit(flags := job("sft", fresh), "--steps 1")
    assert len(fit(flags, "--steps 2")) == 2
    changed = change
    with pytest.raises(UserError, match="encoded to other examples"):
        fit(flags, "--steps 3")


@pytest.mark.slow
def test_two_ranks_share_the_examples_of_an_encoder_that_draws_random_numbers(fresh):
    Path("fork.py").write_text(
        "import random\nfrom dataclasses import replace\nfrom nanorl.packing import as_sample\n"
        "from nanorl.train import ALGORITHMS, cli\nrandom.seed()\n"
        "encode = lambda *_: [[as_sample([1], [random.randrange(200)])]]\n"
        "ALGORITHMS['sft'] = replace(ALGORITHMS['sft'], encode=encode)\ncli()\n"
    )
    assert "step 3/3" in launch(job("sft", fresh), ranks=2, script=Path("fork.py"))
