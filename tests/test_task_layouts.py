"""A task file means what its publisher meant. The rows are made up, in the layouts of public data sets."""

from sapwood.envs.files import read_tasks
from sapwood.envs.questions import ANSWER, QUESTION, as_opening
from tests.support.files import write_jsonl


def test_prompt_wins_over_question_as_in_trl(tmp_path):
    chat = [{"role": "system", "content": "Give only the number."}, {"role": "user", "content": "1 + 1?"}]
    row = {"question": "1 + 1?", "answer": "2", "prompt": chat}
    write_jsonl(tmp_path / "t.jsonl", [row])
    (task,) = read_tasks(str(tmp_path / "t.jsonl"), [QUESTION, ANSWER], {})
    assert as_opening(task) == chat
    assert task.data.stored == row
