"""What is held out is not trained on."""

from pathlib import Path

import pytest
from helpers import fit, setup, setup_with_folder, write_rows
from playing import ENV

from nanorl.errors import UserError

FILES = "--model tiny --data train.jsonl --eval-data held.jsonl"


def rows(numbers, answer="Yes"):
    return [dict(prompt=f"Is it {n}?", completion=answer, chosen=answer, rejected="No", answer=n) for n in numbers]


@pytest.mark.parametrize("answer", ["Yes", "It surely is"])
@pytest.mark.parametrize("algo", ["sft", "dpo", "reward", "grpo --reward number"])
def test_a_held_out_prompt_is_left_out_of_training_whatever_its_answer(algo, answer, capsys):
    write_rows("train.jsonl", rows([0, 1, 2, 3, 2]))
    write_rows("held.jsonl", rows([2, 3, 4], answer))
    write_rows("clean.jsonl", rows([0, 1]))
    ours, clean = (setup(flags, "--algo", algo)[0].data for flags in (FILES, "--model tiny --data clean.jsonl"))
    assert [[s.ids.tolist() for s in group] for group, _ in ours] == [[s.ids.tolist() for s in g] for g, _ in clean]
    assert "3 of the 5 examples are left out of training" in capsys.readouterr().out


def test_chats_that_only_begin_alike_and_texts_that_differ_stay():
    def row(n):
        turns = [("user", "Hi"), ("assistant", "Hello"), ("user", f"{n}?"), ("assistant", "Yes")]
        return {"text": f"Text {n}", "messages": [{"role": role, "content": text} for role, text in turns]}

    write_rows("train.jsonl", map(row, range(4)))
    write_rows("held.jsonl", map(row, (3, 4)))
    assert [len(setup(FILES, "--algo", algo)[0].data) for algo in ("sft", "pretrain")] == [3, 3]


def test_with_an_environment_whole_rows_are_compared():
    Path("env.py").write_text(ENV)
    write_rows("train.jsonl", [{"prompt": "Guess", "secret": n} for n in range(4)])
    write_rows("held.jsonl", [{"prompt": "Guess", "secret": n} for n in (3, 4)])
    assert [row["secret"] for _, row in setup(FILES, "--algo grpo --env env.py:Three")[0].data] == [0, 1, 2]


def test_a_share_that_is_held_out_is_compared_too():
    write_rows("train.jsonl", rows([0, 1, 2, 0]))
    _, _, folder = setup_with_folder("--model tiny --data train.jsonl --eval-share 0.25")
    assert (len(folder.data), len(folder.held_out)) == (2, 1)


def test_a_resumed_run_leaves_out_the_rows_that_it_began_without(capsys):
    write_rows("train.jsonl", rows(range(4)))
    write_rows("held.jsonl", rows([3]))
    fit(FILES, "--steps 1")
    write_rows("held.jsonl", rows([0, 1]))
    capsys.readouterr()
    fit(FILES, "--steps 2")
    said = capsys.readouterr().out
    assert "1 of the 4 examples are left out" in said and "warning: 2 of the training examples are also held" in said


def test_a_share_that_empties_a_weighted_source_is_refused():
    write_rows("one.jsonl", rows([9]))
    write_rows("train.jsonl", rows(range(8)))
    with pytest.raises(UserError, match="leaves a source no rows"):
        fit("--model tiny --data one.jsonl train.jsonl --data-weights 1 1 --eval-share 0.6")
