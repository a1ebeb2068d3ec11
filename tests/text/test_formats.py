"""The same rows give the same tokens in any format, as people save it, and no file can fill the memory."""

import csv
import datetime
import decimal
import gzip
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import chat, load, save
from fake_hub import serving
from helpers import PATHS, ROOT, configure, write_rows

from nanorl import train
from nanorl.errors import UserError
from nanorl.text.encoders import encode_text
from nanorl.text.formats import contents_digest, read_rows
from nanorl.text.rows import MAX_DEPTH, MAX_ROW

PIECES = [*"ab é猫,;|\t\n\"'\\", "  ", '""', ", ", "NA", "007", "2.50", "2020-01-02", r"\frac{1}{2}", "null", "{", "["]
QA = [{"question": f"{n} + 1, please?", "answer": f"{n + 1}; done"} for n in range(12)]


def rows_of(path):
    return [row for _, row, _ in read_rows(str(path))]


def random_text(rng):
    return "".join([*rng.choices(PIECES, k=rng.randint(0, 3)), "x", *rng.choices(PIECES, k=rng.randint(0, 3))])


def random_value(rng, depth=2):
    simple = [random_text(rng), rng.randint(-9, 2**40), rng.randint(1, 99) / 8 + 0.0625, "2020-01-02", True]
    if not depth:
        return rng.choice(simple)
    items = [random_value(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return rng.choice([*simple, items, dict(zip(rng.sample("abcd", 3), items))])


def with_csv(rows, name, **dialect):
    with open(name, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize("seed", range(8))
def test_random_text_in_any_table(seed):
    rng = random.Random(seed)
    names = ["question", "answer", "notes, misc"] if seed % 2 else ["problem", "the solution"]
    rows = [{name: random_text(rng) for name in names} for _ in range(30)]
    frame, data = pd.DataFrame(rows), datasets.Dataset.from_list(rows)
    for number, separator in enumerate(",;\t|"):
        with_csv(rows, f"{number}.csv", delimiter=separator)
        with_csv(rows, f"{number}-quoted.tsv", delimiter=separator, quoting=csv.QUOTE_ALL)
        frame.to_csv(f"{number}-pandas.csv.gz", sep=separator, index=False, encoding="utf-8-sig")
        for n, top in enumerate([f"sep={separator}\r\n", "My data\n\n", f"My data{separator * (len(names) - 1)}\n"]):
            Path(f"{number}-{n}.csv").write_bytes(top.encode() + Path(f"{number}.csv").read_bytes())
    frame.to_parquet("pandas.parquet")
    frame.to_json("pandas.json", orient="records", indent=2)
    frame.to_json("pandas.jsonl", orient="records", lines=True)
    pq.write_table(pa.Table.from_pylist(rows), "arrow.parquet", row_group_size=7)
    data.to_csv("datasets.csv"), data.to_json("datasets.json"), data.to_parquet("datasets.parquet")
    data.save_to_disk("saved"), datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk("splits")
    assert [name for name in os.listdir() if rows_of(name) != rows] == []


@pytest.mark.parametrize("seed", range(4))
def test_random_nested_and_mixed_values_in_any_container_that_can_hold_them(seed):
    rng = random.Random(seed)
    rows = [
        {"question": random_text(rng), "answer": answer, "more": [{"n": n, "any": random_value(rng)}]}
        for n, answer in enumerate([4, r"\frac{1}{2}", 2.5, *(random_text(rng) for _ in range(20))])
    ]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet("datasets.parquet")
    Path("array.json").write_text(json.dumps(rows, indent=1))
    Path("indented.json").write_text("\n".join(json.dumps(row, indent=2) for row in rows))
    Path("set").mkdir()
    write_rows("set/train.jsonl", rows), write_rows("set/test.jsonl", rows[:1])
    for source in ("datasets.parquet", "array.json", "indented.json", "set", "set:train[:5]+train[5:]"):
        assert json.dumps(rows_of(source)) == json.dumps(rows), source
    assert load("datasets.parquet") == load("set/train.jsonl") == load("set")


def test_arrows_nested_types():
    floats = pa.array([[{"x": 0.1}]], pa.list_(pa.struct({"x": pa.float32()})))
    table = dict(
        a=floats, b=pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), c=pa.array(["u"]).dictionary_encode()
    )
    pq.write_table(pa.table(table), "a.parquet")
    assert rows_of("a.parquet") == [dict(a=[{"x": 0.1}], b={"k": 1}, c="u")]


@pytest.mark.parametrize(
    "text",
    [
        "Question,Answer\nQ,    return x\n",
        'question,answer,"notes, misc"\nQ,    return x,\n',
        "QUESTION;answer\nQ;    return x\n",
        "Export, March 2026\nquestion;answer\nQ;    return x\n",
        '"sep=,"\nTitle\nquestion,answer\nQ,    return x\n',
        ",question,answer\n0,Q,    return x\n",
        'question, answer\nQ, "    return x"\n',
    ],
)
def test_a_csv_with_another_header_gives_the_clean_files_tokens(text):
    Path("a.csv").write_text(text)
    assert load("a.csv") == load(write_rows("b.jsonl", [{"messages": chat("Q", "    return x")}]))


@pytest.mark.parametrize("name", ["text", "content"])
def test_one_column_whose_values_hold_other_separators(name):
    Path("a.csv").write_text(f"{name}\na; b\nc; d\n")
    assert rows_of("a.csv") == [{name: "a; b"}, {name: "c; d"}]


def test_a_table_inside_a_value_is_not_taken_for_the_header():
    rows = [{"problem": "Sort.\n| Input | Output |\n| ba | ab |", "solution": f"x = {n}; y = 2"} for n in range(3)]
    with_csv(rows, "a.csv")
    assert rows_of("a.csv") == rows


def test_a_tsvs_quotes_are_text_if_they_cannot_be_quoting_and_two_readings_are_named():
    def answers(*cells):
        Path("a.tsv").write_text("question\tanswer\n" + "".join(f"Q\t{cell}\n" for cell in cells))
        return [row["answer"] for row in rows_of("a.tsv")]

    assert answers('"To be', "4") == ['"To be', "4"] and answers('"Hi," I said', '12"') == ['"Hi," I said', '12"']
    assert answers('"one\ntwo"', '"12"""') == ["one\ntwo", '12"']
    with pytest.raises(UserError, match="a.tsv, line 2: .*one row or several"):
        answers('"To be', "4", '12"')


def test_pandas_default_json_is_named():
    pd.DataFrame(QA).to_json("a.json")
    with pytest.raises(UserError, match='a.json, line 1: .*orient="records"'):
        rows_of("a.json")


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_a_folder_is_its_files_in_order(kind):
    Path("data/parts/more").mkdir(parents=True)
    for number, row in enumerate(QA):
        frame, name = pd.DataFrame([row]), f"data/parts/{'more/' * (number < 2)}part-{number}.{kind}"
        options = dict(orient="records", lines=True) if kind == "jsonl" else dict(index=False)
        getattr(frame, f"to_{kind.rstrip('l')}")(name, **options)
    for other in ("_SUCCESS", ".DS_Store", "README.md", "LICENSE.txt"):
        Path("data/parts", other).write_text("no data")
    assert rows_of("data/parts") == rows_of("data/parts/") == rows_of(Path("data").absolute()) == QA
    assert configure("--data data/parts/") and load("data") == load(write_rows("all.jsonl", QA))
    before = contents_digest("data")
    Path(name).unlink()
    assert contents_digest("data") != before
    Path("data/other.tsv").write_text("a\tb")
    with pytest.raises(UserError, match="data must hold data files of one format"):
        rows_of("data")


def test_a_folders_held_out_files_never_train():
    Path("d").mkdir()
    pd.DataFrame(QA[:10]).to_parquet("d/train-0.parquet"), pd.DataFrame(QA[10:]).to_parquet("d/test-0.parquet")
    assert (rows_of("d/"), rows_of("d:test"), rows_of("d:train[:50%]")) == (QA[:10], QA[10:], QA[:5])


def test_tables_and_numpy_values_given_to_fit(fresh):
    rows = [{"question": "Q", "answer": 4, "system": "S"}, {"question": "R", "answer": 0.1, "system": None}]
    typed = [row | {"answer": kind(row["answer"])} for row, kind in zip(rows, (np.int64, np.float32))]
    texts = [row | {"answer": str(row["answer"]), "on": datetime.date(2020, 1, 2)} for row in rows]
    tables = [pd.DataFrame(texts), pd.DataFrame(texts).convert_dtypes(), pa.Table.from_pylist(texts)]
    flags = dict(model=fresh, steps=1, reward=None, eval_data=None)
    losses = [
        train.fit(data=data, **flags).metrics[-1]["loss"]
        for data in (rows, typed, *tables, datasets.Dataset.from_list(texts))
    ]
    assert len(set(losses)) == 1


def test_the_text_none_is_text(fresh):
    ours = train.fit(model=fresh, data=QA, steps=1, system="None", out="out").metrics[-1]
    theirs = train.fit(model=fresh, data=[row | {"system": "None"} for row in QA], steps=1).metrics[-1]
    assert ours["loss"] == theirs["loss"] and configure("--config out/config.yaml").system == "None"
    Path("a.yaml").write_text("system: None\nsteps: None\n")
    assert configure("--config a.yaml").system is configure("--config out/config.yaml --system None").system is None


def nested(depth):
    return '{"text": "T", "more": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 700, 100_000])
def test_a_row_that_is_nested_too_deep_is_named(depth):
    Path("a.jsonl").write_text(f"{nested(MAX_DEPTH)}\n{nested(depth)}")
    Path("a.json").write_text(f"[{nested(MAX_DEPTH)}, {nested(depth)}]")
    pq.write_table(pa.table({"x": pa.array(["1", nested(depth)], pa.json_())}), "a.parquet")
    for name in ("a.jsonl", "a.json", "a.parquet"):
        with pytest.raises(UserError, match=rf"{name}, \w+ 2: .*nested deeper"):
            rows_of(name)


def test_a_time_that_python_cannot_hold_is_named():
    pq.write_table(pa.table({"text": ["a", "b"], "at": pa.array([0, 2**62], pa.timestamp("us"))}), "a.parquet")
    with pytest.raises(UserError, match="a.parquet, row 2: .*out of range"):
        rows_of("a.parquet")


def test_an_array_may_be_longer_than_the_limit_on_a_row():
    rows = [{"text": str(n) * (MAX_ROW // 3)} for n in range(6)] + [{"text": "x" * 200}] * 30_000
    Path("a.json").write_text(json.dumps(rows))
    assert rows_of("a.json") == rows


@pytest.mark.slow
def test_a_huge_row_is_refused_by_file_and_row_within_a_cap_on_memory():
    gigabyte = gzip.compress(b"x" * 2**20) * 2**10
    starts = {
        "csv": b"question,answer\nQ,",
        "tsv": b"question\tanswer\nQ\t",
        "jsonl": b'{}\n{"a": "',
        "json": b'[{}, {"a": "',
    }
    for kind, start in starts.items():
        Path(f"a.{kind}.gz").write_bytes(gzip.compress(start) + gigabyte)
    Path("b.csv.gz").write_bytes(gzip.compress(b"a,b\n") + gzip.compress((b'"' + b"x" * 999 + b'\n",') * 2**10) * 2**10)
    repeated = pa.DictionaryArray.from_arrays([0] * 128, ["x" * 12_000_000])
    pq.write_table(pa.table({"text": repeated}), "a.parquet", compression="zstd", store_schema=False)
    script = """import os, resource
from nanorl.text.formats import read_rows
resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000,) * 2)
for name in sorted(os.listdir()):
    try:
        list(read_rows(name))
    except Exception as error:
        print(error)"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | PATHS, capture_output=True, text=True)
    places = "a.csv.gz, line 2|a.json.gz, item 2|a.jsonl.gz, line 2|a.parquet, row 1|a.tsv.gz, line 2|b.csv.gz, line 2"
    assert [line.split(": the row is over the limit")[0] for line in done.stdout.splitlines()] == places.split("|"), (
        done
    )


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.csv.gz", "a.parquet", "a.jsonl.gz", "a.json.gz", "a.txt"])
def test_values_stay_as_written(name):
    texts = ["007", "1e3", "NA", "null", "true", "2.50", ' a, "b"\t\n\nc ', "猫\u2028", "2024-01-02", "x" * 200_000]
    rows = [{"question": text, "answer": text} for text in texts]
    os.rename(save(name.lower(), rows), name)
    assert [row for _, row, _ in read_rows(name)] == rows


def test_arrows_other_types():
    table = dict(a=pa.array([0.1], pa.float32()), b=[decimal.Decimal("2.50")], c=[datetime.date(2024, 1, 2)], d=[b"x"])
    pq.write_table(pa.table(table), "a.parquet")
    assert next(read_rows("a.parquet"))[1] == dict(a=0.1, b="2.50", c="2024-01-02", d={"bytes": 1})


def test_a_csv_as_excel_saves_it_or_as_people_type_it():
    Path("a.csv").write_bytes('\ufeffquestion, answer,,\r\n\r\n"Q\r\né", "A",,\r\n,,,\r\n'.encode())
    assert load("a.csv") == load(write_rows("b.jsonl", [{"messages": chat("Q\né", "A")}]))


def test_a_text_file_is_one_document_and_a_long_one_loses_nothing(monkeypatch):
    text = "[Enter]\n\nOne line.\nAnother é.\n" * 5
    Path("a.txt").write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    assert load("a.txt", encode=encode_text) == load(write_rows("b.jsonl", [{"text": text}]), encode=encode_text)
    monkeypatch.setattr("nanorl.text.formats.DOCUMENT", 20)
    pieces = [row["text"] for _, row, _ in read_rows("a.txt")]
    assert "".join(pieces) == text and len(pieces) > 4 and all(piece.endswith("\n") for piece in pieces)


@pytest.mark.parametrize(
    "name, damage, cause",
    [
        ("a.parquet", lambda data: data[:-9], "a.parquet: .*magic bytes"),
        ("a.parquet", lambda data: data[:4] + bytes(40) + data[44:], "a.parquet, row 1: .*[Tt]hrift"),
        ("a.parquet", lambda data: b"version https://git-lfs.github.com/spec/v1", "a.parquet: .*magic bytes"),
        ("a.jsonl.gz", lambda data: data[:-9], "a.jsonl.gz is damaged: .*ended before"),
        ("a.jsonl.gz", lambda data: data[:-8] + bytes(8), "a.jsonl.gz is damaged: CRC"),
        ("a.jsonl.gz", gzip.decompress, "a.jsonl.gz is damaged: Not a gzipped"),
        ("a.csv", lambda data: data + b'a,"b', "a.csv, line 5: .*unexpected end"),
        ("a.csv", lambda data: data + b"a,b,c", "a.csv, line 5: the row has 3 values"),
        ("a.csv", lambda data: data + b"caf\xe9,b", "a.csv, line 5: not UTF-8"),
        ("a.csv", lambda data: data.replace(b"question", b"answer"), "'answer' is given twice"),
        ("a.csv", lambda data: data.decode().encode("utf-16"), "a.csv, line 1: not UTF-8"),
        ("a.txt", lambda data: "text".encode("utf-16-le"), "a.txt, from line 1: not UTF-8"),
    ],
)
def test_a_damaged_file_gives_its_name_and_the_cause(name, damage, cause):
    Path(name).write_bytes(damage(Path(save(name, [{"question": "Q", "answer": "A"}] * 3)).read_bytes()))
    with pytest.raises(UserError, match=cause):
        load(name)


@pytest.mark.parametrize(
    "path, module, extra", [("a.parquet", "pyarrow.parquet", "parquet"), ("a/b", "datasets", "datasets")]
)
def test_a_missing_extra_gives_its_install_command(path, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"pip install -e '.\[{extra}]'"):
        next(read_rows(path))


@pytest.mark.slow
def test_a_data_set_of_the_hub_by_name_config_split_and_revision(fresh):
    Path("sums/main").mkdir(parents=True)
    Path("table").mkdir()
    for name in ("main/train.parquet", "main/test.parquet", "other.parquet"):
        save(f"sums/{name}", [{"question": name, "answer": "1"}])
    splits = [{"split": split, "path": f"main/{split}*"} for split in ("train", "test")]
    configs = [dict(config_name="main", data_files=splits, default=True), dict(config_name="hard", data_files="other*")]
    Path("sums/README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    save("table/train.csv", [{"question": "NA", "answer": "007"}])
    Path("typed").mkdir()
    save("typed/train.jsonl", [{"question": "2020-01-02", "answer": answer} for answer in (2.5, 4)])
    script = """import sys
from nanorl.errors import UserError
from nanorl.text.formats import read_rows
from nanorl.train import fit
for spec in sys.argv[2:]:
    try:
        print("got", *next(read_rows(spec))[1].values())
    except UserError as error:
        print("got", error)
print("got", len(fit(model=sys.argv[1], data="us/sums", eval_data="us/sums:test").metrics))"""
    with serving() as hub:
        hub.push("us/table", "table")
        hub.push("us/typed", "typed")
        first = hub.push("us/sums", "sums")
        save("sums/other.parquet", [{"question": "newer", "answer": "1"}])
        hub.push("us/sums", "sums")
        specs = f"us/sums us/sums:test us/sums:main:test us/sums:hard us/sums@{first}:hard"
        specs += " us/table us/typed:train[1:] us/sums:main:test[:1] us/sums:main:dev us/none"
        env = os.environ | dict(HF_ENDPOINT=hub.url, HF_HOME=os.path.abspath("hf"), PYTHONPATH=str(ROOT))
        env |= dict(HF_UPDATE_DOWNLOAD_COUNTS="0", NO_PROXY="127.0.0.1")
        done = subprocess.run(
            [sys.executable, "-c", script, fresh, *specs.split()], env=env, capture_output=True, text=True
        )
    *rows, split, name, lines = [line[4:] for line in done.stdout.splitlines() if line.startswith("got")] or done.stderr
    assert rows[:5] == ["main/train.parquet 1", *["main/test.parquet 1"] * 2, "newer 1", "other.parquet 1"], done
    assert rows[5:] == ["NA 007", "2020-01-02 4", "main/test.parquet 1"], done
    assert "'train', 'test'" in split and name.startswith("us/none is not a file") and lines == "2"


ROWS = [{"prompt": "cat\u2028é", "completion": "a"}, {"prompt": "b", "completion": "c\nd"}]


LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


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
