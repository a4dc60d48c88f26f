"""Task files as people save them, and how they are split."""

import csv
import gzip
import io
import json
import random
import re

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from sapwood import InputError, Task
from sapwood.envs.datasets.splits import split_tasks
from sapwood.envs.files import read_tasks, rows
from sapwood.envs.questions import ANSWER, QUESTION
from tests.support.files import write_jsonl

PAIRS = [("Who, or what; is Bond?", "007"), ('Say "é"\nand stop', "1.50"), ("Is it so?", "NA")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(path, **mapping):
    return [
        (t.data["question"], t.data["answer"]) for t in read_tasks(str(path), [QUESTION, ANSWER], mapping)
    ]


def table(cells=PAIRS, header=("question", "answer"), above=(), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([*above, header, *cells])
    return text.getvalue()


SPELLINGS = {
    "plain.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "case.CSV": table(header=(" Question", "ANSWER")),
    "aliases.csv": table(header=("Prompt", "Ground Truth")),
    "title.csv": table(above=[("Questions, spring", ""), ()]),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "empty-rows.csv": table([(), PAIRS[0], ("", ""), *PAIRS[1:], (), ("", "")]),
    "index.csv": table([(n, *pair) for n, pair in enumerate(PAIRS)], ("", "question", "answer")),
    "spare-columns.csv": table([(*pair, "", "") for pair in PAIRS], ("question", "answer", "", "")),
    "joined.csv": table(PAIRS[:1]) + table(PAIRS[1:]),
    "plain.jsonl": LINES,
    "gaps.jsonl": "\n" + LINES.replace("}\n", "}\n\n"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "tabs.txt": table(delimiter="\t"),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "case.jsonl": LINES.replace('"question"', '"Question"'),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_spelling_gives_the_same_tasks(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(SPELLINGS[name], encoding=encoding, newline=newline)
    assert read(tmp_path / name) == PAIRS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_any_cells_survive_a_table(tmp_path, delimiter):
    rng = random.Random(0)
    bits = [",", ";", "\t", '"', "\n", "|", " ", "0", "é", "question"]
    for _ in range(50):
        cells = [tuple(f"x{''.join(rng.choices(bits, k=4))}" for _ in "qa") for _ in range(rng.randint(1, 5))]
        (tmp_path / "t.csv").write_text(table(cells, delimiter=delimiter), encoding="utf-8")
        assert read(tmp_path / "t.csv") == cells


def test_gzip_parquet_and_verls_layout(tmp_path):
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    assert read(tmp_path / "t.jsonl.gz") == read(tmp_path / "t.parquet") == PAIRS
    prompt = [{"role": "user", "content": "Who?"}]
    verl = {"data_source": "x", "prompt": prompt, "reward_model": {"style": "rule", "ground_truth": "007"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([verl]), tmp_path / "verl.parquet")
    assert read(tmp_path / "verl.parquet") == [(prompt, "007")]


def test_hugging_face_data_sets_keep_their_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    parts = {"train": ROWS[:2], "test": ROWS[2:]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_list(part) for name, part in parts.items()})
    saved.save_to_disk(tmp_path / "saved")
    (tmp_path / "repo").mkdir()
    for name, part in parts.items():
        write_jsonl(tmp_path / "repo" / f"{name}.jsonl", part)
    for source in (tmp_path / "saved", f"hf:{tmp_path / 'repo'}"):
        assert read(source) == PAIRS
        assert [task.split for task in read_tasks(str(source), [], {})] == ["train", "train", "test"]


def test_columns_can_be_mapped_even_from_inside_another(tmp_path):
    write_jsonl(tmp_path / "t.jsonl", [{"Frage": q, "answer": "no", "gold": {"text": a}} for q, a in PAIRS])
    assert read(tmp_path / "t.jsonl", question="frage", answer="gold.text") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"question,anser\na,b", "no column answer. Did you mean anser?"),
        ("t.csv", b"question,answer\na,b\nc,1,5", "line 3 has more cells"),
        ("t.csv", b"question,answer\na,b\nc,", "line 3 has no answer"),
        ("t.csv", b'question,answer\n"a,b\nc,d', "stray quote"),
        ("t.csv", b"question,answer,Answer\na,b,c", "two columns are named answer"),
        ("t.csv", b"question,answer\ncaf\xe9,b", "line 2 is not UTF-8"),
        ("t.csv", b"question,answer\n", "holds no tasks"),
        ("t.csv", b"question,answer,split\nc,d,train\na,b,holdout", "has the split 'holdout'"),
        ("t.jsonl", LINES.encode() + b'{"question": "cut', "line 4 is not valid JSON"),
        ("t.jsonl", b'"text"\n"more"', "Make each task a JSON object"),
        ("t.json", b"[" * 100_000, "nested too deeply"),
        ("t.parquet", b"PAR1", "cannot be read as Parquet"),
        ("t.xlsx", b"", "cannot be read as a workbook"),
        ("t.ods", b"", "suffix is not known"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path / name)


def test_the_size_limit_holds_for_what_a_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_BYTES", 10_000)
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(LINES.encode() * 1000))
    with pytest.raises(InputError, match="may hold 10,000 bytes"):
        read(tmp_path / "t.jsonl.gz")


@pytest.mark.parametrize("seed", range(3))
def test_a_split_keeps_near_duplicates_together_whatever_their_order(seed):
    rng = random.Random(seed)
    tasks = []
    for n in range(200):
        words = [f"w{rng.randrange(5000)}" for _ in range(30)]
        spellings = [" ".join(words), " ".join(words).upper() + "?", " ".join([*words[:-1], "other"])]
        text = "Read this with great care, and then give your answer: {}"
        for index, spelling in enumerate(spellings):
            tasks.append(Task(f"{n}.{index}", {"question": text.format(spelling)}))
    splits = {task.id: task.split for task in split_tasks(tasks, [QUESTION])}
    assert all(splits[f"{n}.0"] == splits[f"{n}.1"] == splits[f"{n}.2"] for n in range(200))
    assert list(splits.values()).count("test") == 120
    rng.shuffle(tasks)
    assert {task.id: task.split for task in split_tasks(tasks, [QUESTION])} == splits


def test_a_table_of_options_needs_no_header(tmp_path):
    (tmp_path / "t.csv").write_text(
        '"Which one, then?",input,output,label,target,B\nWhich is it?,1,2,3,None,D\n'
    )
    (first, first_answer), (second, second_answer) = read(tmp_path / "t.csv")
    assert first.startswith("Which one, then?\n\nA. input\nB. output\n") and "D. None" in second
    assert (first_answer, second_answer) == ("B", "D")


def test_two_columns_of_questions_and_answers_need_no_header(tmp_path):
    pairs = [("Ann has 3 eggs, and then she finds 4 more. How many has she?", "7"), ("And Bo?", "0")]
    (tmp_path / "t.tsv").write_text("".join(f"{question}\t{answer}\n" for question, answer in pairs))
    assert read(tmp_path / "t.tsv") == pairs


def test_tasks_may_stand_under_their_ids(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({f"q{n}": row for n, row in enumerate(ROWS)}))
    assert read(tmp_path / "t.json") == PAIRS
    assert [task.id for task in read_tasks(str(tmp_path / "t.json"), [], {})] == ["q0", "q1", "q2"]
