"""Task files that are Excel workbooks."""

import datetime

import openpyxl
import pytest

from sapwood import InputError
from sapwood.config.loader import load_recipe
from sapwood.envs.files import read_tasks
from sapwood.envs.questions import ANSWER, QUESTION

TABLE = [("Question", "Answer"), ("Who?", "Bond")]


def workbook(path, formats=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        for cell, form in dict(formats).items():
            sheet[cell].number_format = form
    book.save(path)
    return path


def read(source):
    return read_tasks(str(source), [QUESTION, ANSWER], {})


def test_a_cell_is_the_text_that_the_sheet_shows(tmp_path):
    values = [7, 7, 0.1 + 0.2, 1.5, 0.25, 1e-7, True, datetime.date(2020, 2, 1), "007"]
    above = [("Spring quiz",), (), (None, "Question", "Answer")]
    rows = [(None, f"Q{n}", value, "a note" if n == 2 else None) for n, value in enumerate(values)]
    tasks = read(workbook(tmp_path / "t.xlsx", {"C5": "000", "C7": "0.00", "C8": "0%"}, Quiz=above + rows))
    shown = ["7", "007", "0.3", "1.50", "25%", "0.0000001", "TRUE", "2020-02-01", "007"]
    assert [task.data["answer"] for task in tasks] == shown
    assert tasks[0].data.stored == {"Question": "Q0", "Answer": "7"}


def test_the_sheet_of_tasks_is_found_or_has_to_be_named(tmp_path):
    assert len(read(workbook(tmp_path / "t.xlsx", Notes=[("By Ann",)], Empty=[], Quiz=TABLE))) == 1
    splits = read(workbook(tmp_path / "t.xlsx", Train=TABLE, Test=TABLE))
    assert [task.split for task in splits] == ["train", "test"]
    path = workbook(tmp_path / "t.xlsx", May=TABLE, June=[*TABLE, ("Where?", "Here")])
    with pytest.raises(InputError, match=r"t\.xlsx:May or t\.xlsx:June"):
        read(path)
    with pytest.raises(InputError, match=r"no sheet Juni\. Did you mean June"):
        read(f"{path}:Juni")
    (tmp_path / "r.toml").write_text("model.name = 'tiny'\nenv.name = 'qa'\nenv.tasks = 't.xlsx:June'")
    assert len(read(load_recipe(tmp_path / "r.toml").env.tasks)) == 2


@pytest.mark.parametrize("value", [None, "=1+1", "#DIV/0!"])
def test_an_answer_without_a_value_is_refused_with_its_row(tmp_path, value):
    with pytest.raises(InputError, match="row 3 has no answer"):
        read(workbook(tmp_path / "t.xlsx", Quiz=[*TABLE, ("Why?", value)]))
