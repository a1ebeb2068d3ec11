"""The same rows give the same tokens in any container, and no file can fill the memory."""

import csv
import datetime
import gzip
import json
import os
import random
import resource
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import chat, load, tokenizer_for, trained
from helpers import PATHS, configure, metrics, setup, write_rows
from helpers import fit as command

from nanorl.errors import UserError
from nanorl.text.encoders import encode_chat, encode_pair
from nanorl.text.formats import contents_digest, read_rows
from nanorl.text.rows import MAX_DEPTH, MAX_ROW
from nanorl.text.tokenizer import decode
from nanorl.train import fit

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


def test_keys_in_another_case_train_unless_the_row_has_its_prompt_already():
    row = {"instruction": "Q", "input": "I", "output": "A", "system": "S"}
    assert load(write_rows("a.jsonl", [{k.title(): v for k, v in row.items()}])) == load(write_rows("b.jsonl", [row]))
    assert load(write_rows("a.jsonl", [QA[0] | {"System": "renal"}])) == load(write_rows("b.jsonl", QA[:1]))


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


def test_many_files_stay_within_the_limit_of_open_files():
    paths = [write_rows(f"{n}.jsonl", [row]) for n, row in enumerate(QA * 5)]
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 20, before[1]))
    try:
        assert load(*paths) == load(write_rows("all.jsonl", QA * 5))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


# ── Layouts ──


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3"])
def test_an_answer_continues_the_turn_that_the_prompt_began(name):
    tokenizer, prompt = tokenizer_for(name), chat("What colour?", "It is")
    row = {"prompt": prompt, "chosen": " blue.", "rejected": [{"role": "assistant", "content": " green."}]}
    pair = encode_pair(row, tokenizer, 999)[0]
    pair += encode_chat({"prompt": prompt, "completion": " red."}, tokenizer, 999)[0]
    for sample, colour in zip(pair, (" blue.", " green.", " red.")):
        ((whole,),) = encode_chat({"messages": chat("What colour?", "It is" + colour)}, tokenizer, 999)
        assert sample.ids.tolist() == whole.ids.tolist()
        assert trained(tokenizer, sample) == [colour + decode(tokenizer, tokenizer.stops[:1])]


def test_sharegpts_tool_calls_and_parts_with_a_value():
    call = {"name": "f", "arguments": {"x": 1}}
    turns = dict(human=[{"type": "text", "value": "Q"}], function_call=json.dumps(call), observation="2", gpt="A")
    plain = [{"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "2"}]
    asked, answered = chat("Q", "A")
    rows = (
        {"conversations": [{"from": k, "value": v} for k, v in turns.items()]},
        {"messages": [asked, *plain, answered]},
    )
    ours, theirs = (load(write_rows("a.jsonl", [row]), tokenizer=tokenizer_for("qwen3")) for row in rows)
    assert ours == theirs


@pytest.mark.parametrize("flags", ["", "--algo grpo --reward number"])
def test_held_out_examples_that_also_train_are_counted(fresh, flags, capsys):
    rows = [{"question": f"{n} + 1, please?", "answer": n} for n in range(9)]
    for repeated, said in [(rows[:5] * 10, "5 of the 5"), (rows[:5] * 9 + rows[4:], "1 of the 5"), (rows, "")]:
        setup(flags, "--eval-share 0.1 --model", fresh, "--data", write_rows("a.jsonl", repeated))
        out = capsys.readouterr().out
        assert f"{said} held-out examples are also trained on" in out if said else "also trained" not in out


def test_rewards_score_the_rows_that_sft_holds_out(fresh):
    rows = [{"problem": f"{n}?", "answer": "" if n == 9 else n} for n in range(11)]
    flags = "--eval-share 0.3 --reward number --columns '{question: problem}' --max-new-tokens 2 --steps 1"
    last = command(flags, "--model", fresh, "--data", write_rows("a.jsonl", rows))[-1]
    asked = [line["prompt"].split("?")[0].split()[-1] for line in metrics(name="eval_samples.jsonl") if line["step"]]
    assert asked == ["7", "8", "10"] and {"eval/accuracy", "eval/loss"} <= last.keys()


# ── Python's values ──


def test_tables_and_numpy_values_given_to_fit(fresh):
    rows = [{"question": "Q", "answer": 4, "system": "S"}, {"question": "R", "answer": 0.1, "system": None}]
    typed = [row | {"answer": kind(row["answer"])} for row, kind in zip(rows, (np.int64, np.float32))]
    texts = [row | {"answer": str(row["answer"]), "on": datetime.date(2020, 1, 2)} for row in rows]
    tables = [pd.DataFrame(texts), pd.DataFrame(texts).convert_dtypes(), pa.Table.from_pylist(texts)]
    flags = dict(model=fresh, steps=1, reward=None, eval_data=None)
    losses = [
        fit(data=data, **flags).metrics[-1]["loss"]
        for data in (rows, typed, *tables, datasets.Dataset.from_list(texts))
    ]
    assert len(set(losses)) == 1


def test_the_text_none_is_text(fresh):
    ours = fit(model=fresh, data=QA, steps=1, system="None", out="out").metrics[-1]
    theirs = fit(model=fresh, data=[row | {"system": "None"} for row in QA], steps=1).metrics[-1]
    assert ours["loss"] == theirs["loss"] and configure("--config out/config.yaml").system == "None"
    Path("a.yaml").write_text("system: None\nsteps: None\n")
    assert configure("--config a.yaml").system is configure("--config out/config.yaml --system None").system is None


# ── Limits ──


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
