"""Files as people save them, and the token cache."""

import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from chats import BYTES, load
from helpers import fit, launch, start, wait_until, write_rows

from nanorl.config import Config
from nanorl.errors import UserError
from nanorl.text import data, encoders
from nanorl.text.data import assign_ranks, batch_numbers, open_dataset, steps_per_epoch, take
from nanorl.text.encoders import encode_chat, encode_pair, encode_prompt, encode_text
from nanorl.text.rows import MAX_ROW, Drop
from nanorl.text.tasks import task_files
from nanorl.text.tokenizer import train_tokenizer

ROWS = [{"prompt": "cat\u2028é", "completion": "a"}, {"prompt": "b", "completion": "c\nd"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
EXCHANGE = [{"role": "user", "content": "Add\n\n1 2"}, {"role": "assistant", "content": "3"}]


def builds():
    return len(os.listdir("cache"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\n".join(LINES) + "\n",
        "\r\n".join(LINES) + "\r\n",
        "\n  \n" + "\n\n".join(LINES),
        json.dumps(ROWS),
        "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False),
    ],
)
def test_ways_to_save_a_file(text):
    Path("saved.jsonl").write_bytes(text.encode())
    assert load("saved.jsonl") == load(write_rows("clean.jsonl", ROWS))


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": EXCHANGE},
        {"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"conversations": [m | dict(reasoning_content="", tools="", tool_calls="") for m in EXCHANGE]},
        {"messages": [m | {"content": [{"type": "text", "text": c} for c in m["content"]]} for m in EXCHANGE]},
        {"instruction": "Add", "input": "1 2", "output": "3"},
        {"instruction": "Add\n\n1 2", "output": "3"},
        {"instruction": "Add\n\n1 2", "input": None, "output": "3"},
        {"instruction": "Add\n\n1 2", "input": "", "output": "3"},
        {"prompt": "Add\n\n1 2", "completion": "3", "messages": None},
        {"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]},
        {"question": "Add\n\n1 2", "answer": 3},
    ],
)
def test_layouts(row):
    ours, clean = write_rows("a.jsonl", [row]), write_rows("b.jsonl", [{"messages": EXCHANGE}])
    assert load(ours) == load(clean) and load(ours, encode=encode_prompt) == load(clean, encode=encode_prompt)


@pytest.mark.parametrize("digits", ["-7", "4.0", "0.1", "0.00005", "25000000000000000", "1" + "0" * 30 + "1"])
def test_a_number_as_the_answer_trains_its_digits(digits):
    clean = load(write_rows("clean.jsonl", [{"question": "a", "answer": digits}]))
    Path("a.jsonl").write_text(f'{{"question": "a", "answer": {digits}}}')
    assert load("a.jsonl") == clean


@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"prompt": "a", "completion": "stops mid', "not valid JSON: Unterminated string"),
        (b'{"prompt": "a", "completion": null}', '"completion" must be text, but is null'),
        (b'{"prompt": "a", "completion": NaN}', '"completion" must be text, but is NaN'),
        (b'{"prompt": "a", "completion": true}', '"completion" must be text, but is true'),
        (b'{"prompt": "a", "prompt": "b", "completion": "c"}', "'prompt' is given twice"),
        (b'{"prompt": "caf\xe9", "completion": "b"}', "not UTF-8"),
        (b'{"prompt": "\\ud83d", "completion": "b"}', "surrogates not allowed"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "unknown role 'narrator'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "part of type 'image'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no assistant message"),
        (b'{"text": "a"}', "but the row has text"),
        (b'"a"', "must be a JSON object"),
        pytest.param(b"x" * (MAX_ROW + 1), "over the limit", id="huge"),
    ],
)
def test_a_bad_row_is_refused_by_file_line_and_cause(line, cause):
    Path("bad.jsonl").write_bytes(LINES[0].encode() + b"\n\n" + line + b"\n")
    with pytest.raises(UserError, match=f"bad.jsonl, line 3: .*{cause}"):
        load("bad.jsonl")
    assert not [path for path in Path("cache").iterdir() if path.is_dir()]


def test_pairs_given_to_pretraining():
    write_rows("pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    output = launch("--algo pretrain --model tiny --data pairs.jsonl", code=1)
    cause = 'pretraining expects "text", but the row has prompt, chosen, rejected'
    assert output == f"error: pairs.jsonl, line 1: {cause}. Name its keys, as in --columns '{{text: prompt}}'\n"
    assert not os.listdir("runs")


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
    monkeypatch.setattr("nanorl.text.cache.CHUNK", 50)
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
    Path("edited.py").write_text(Path(encoders.__file__).read_text() + "# edited")
    monkeypatch.setattr(sys.modules["nanorl.text.encoders"], "__file__", "edited.py")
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
    monkeypatch.setattr("nanorl.text.cache.CHUNK", 50)
    return lambda count: monkeypatch.setattr("os.sched_getaffinity", lambda _: range(count), raising=False)


@pytest.mark.parametrize("size, most", [(100, 4), (400, 2), (900, 1)])
def test_the_longer_the_rows_the_fewer_are_encoded_at_once(size, most, cores, monkeypatch):
    monkeypatch.setattr("nanorl.text.cache.MAX_ROW", 1000)
    cores(4)

    def encode(row, tokenizer, max_len):
        Path(f"{os.getpid()}.busy").touch()
        time.sleep(0.2)
        Path(f"{len(list(Path().glob('*.busy')))}.count").touch()
        Path(f"{os.getpid()}.busy").unlink()
        return encode_text(row, tokenizer, max_len)

    assert len(load(write_rows("a.jsonl", [{"text": "a" * size}] * 6), encode=encode)) == 6
    assert max(int(path.stem) for path in Path().glob("*.count")) == most


def test_any_number_of_cores_gives_the_same_cache_from_an_encoder_that_cannot_be_pickled(cores):
    rows = [{"prompt": f"{i}" * (i % 9), "chosen": "a" * (i % 5), "rejected": "a"} for i in range(1, 90)]
    lock, caches = threading.Lock(), []
    write_rows("a.jsonl", [row | {"note": 1} if i > 40 else row for i, row in enumerate(rows)])

    def encode(row, tokenizer, max_len):
        with lock:
            Path(f"{os.getpid()}.pid").touch()
        (pair,) = encode_pair(row, tokenizer, max_len)
        return [[replace(sample, extra={"n": len(row["prompt"])}) for sample in group] for group in (pair, pair * 2)]

    for count in (1, 2, 5):
        cores(count)
        open_dataset(["a.jsonl"], encode, BYTES, Config(cache_dir=f"cache{count}"))
        caches.append({path.name: path.read_bytes() for path in Path(f"cache{count}").glob("*/*")})
        assert (len(list(Path().glob("*.pid"))) > 1) == (count > 1)
    assert caches[0] == caches[1] == caches[2] and b"(first: line 42)" in caches[0]["info.json"]


@pytest.mark.parametrize("how", ["closure", "random", "numpy"])
def test_so_does_an_encoder_that_remembers_rows_or_draws_random_numbers(how, cores):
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


class Odd(Exception):
    def __init__(self, one, two):  # pickle cannot rebuild it
        super().__init__(one + two)


@pytest.mark.parametrize(
    "trouble, kind, cause",
    [
        ("row['absent']", UserError, "a.jsonl, line 21: KeyError: 'absent'"),
        ("throw(Odd('mi', 'ne'))", Odd, "mine"),
        ("sys.exit(3)", SystemExit, "3"),
        ("os.kill(os.getpid(), 9)", UserError, "crashed or was killed"),
        ("extra.update(n=1)", UserError, r"line 21: a sample's extra has \['n'\], but one has \[\]"),
    ],
)
def test_trouble_in_a_worker_is_reported_for_the_first_row_that_has_it(trouble, kind, cause, cores):
    def throw(error):
        raise error

    def encode(row, tokenizer, max_len):
        extra = {}
        if len(row["text"]) > 60:
            eval(trouble, globals() | dict(row=row, extra=extra, throw=throw))
        return [[replace(encode_text(row, tokenizer, max_len)[0][0], extra=extra)]]

    cores(2)
    with pytest.raises(kind, match=cause):
        load(write_rows("a.jsonl", [{"text": "a" * (41 + i)} for i in range(30)]), encode=encode)
    assert not multiprocessing.active_children() and not [path for path in Path("cache").iterdir() if path.is_dir()]


def test_an_encoder_that_cannot_run_after_a_fork_and_a_daemon_that_cannot_fork(cores, monkeypatch):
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
        "import multiprocessing, os, time\n"
        "os.sched_getaffinity = lambda _: range(3)\n"
        "def fn(row, tokenizer):\n"
        "    if multiprocessing.parent_process() and not os.path.exists('go'):\n"
        "        open(f'{os.getpid()}.pid', 'w').close()\n"
        "        time.sleep(1000)\n"
        "    return dict(input_ids=[1, 2, 3], labels=[1, 2, 3])\n"
    )
    write_rows("a.jsonl", [{"text": "a" * 2**18}] * 4)
    flags = "--model tiny --data a.jsonl --tokenize-fn slow.py:fn --cache-dir cache --dry-run"
    builder = start(flags, start_new_session=True)
    wait_until(lambda: len(list(Path().glob("*.pid"))) == 2)
    (os.killpg if number == signal.SIGINT else os.kill)(builder.pid, number)  # a terminal signals the whole group
    builder.wait(60)
    assert "Traceback" not in Path("log.txt").read_text()
    Path("go").touch()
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


def test_an_epochs_last_batch_is_short():
    assert [len(batch_numbers(11, 4, 0, step)) for step in range(6)] == [4, 4, 3, 4, 4, 3]


@pytest.mark.parametrize("seed", range(20))
def test_each_row_comes_once_an_epoch_and_ranks_get_equal_work(seed):
    rng = np.random.RandomState(seed)
    count, size, ranks = rng.randint(20, 60), rng.randint(1, 25), rng.randint(1, 6)
    lengths, steps, epochs = rng.randint(1, 100, count), steps_per_epoch(count, size), [[], []]
    for step in range(2 * steps):
        numbers = batch_numbers(count, size, seed, step)
        shares = [numbers[assign_ranks(lengths[numbers], ranks) == rank] for rank in range(ranks)]
        assert np.ptp([lengths[share].sum() for share in shares]) <= lengths[numbers].max()
        epochs[step // steps] += np.concatenate(shares).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(count)) and epochs[0] != epochs[1]


def prompts_dataset(*files):
    paths = [f"{number}.jsonl" for number in range(len(files))]
    for path, prompts in zip(paths, files):
        Path(path).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return open_dataset(paths, encode_prompt, BYTES, Config(cache_dir="cache"))


@pytest.mark.parametrize("rank, share", [(0, [(1, "dddd"), (2, "a")]), (1, [(0, "ccc"), (3, "bb")])])
def test_a_rank_reads_only_its_own_share_and_a_list_is_shared_alike(rank, share, monkeypatch):
    dataset, numbers = prompts_dataset(["a", "bb"], ["ccc", "dddd"]), np.array([2, 3, 0, 1])
    as_list = list(dataset)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setattr(data, "read_example", read := Mock(wraps=data.read_example))
    for source in (dataset, as_list):
        assert [(example.index, example.row["prompt"]) for example in take(source, numbers)] == share
    assert read.call_count == 2


def test_a_dataset_of_several_files_is_indexed_as_a_list_is():
    dataset = prompts_dataset(["a", "b"], ["c"])
    assert [dataset[number][1]["prompt"] for number in range(-3, 3)] == list("abcabc")
    for number in (-4, 3):
        with pytest.raises(IndexError):
            dataset[number]
