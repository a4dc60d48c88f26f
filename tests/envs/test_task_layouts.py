"""A task file means what its publisher meant. The rows are made up, in the layouts of public data sets."""

import json
import random
import re
import sqlite3

import pytest

from sapwood import Action, InputError
from sapwood.core.errors import RunError
from sapwood.envs.files import read_file
from sapwood.envs.files.conversations import read_examples
from sapwood.envs.questions import as_opening, compare, question_columns
from sapwood.tasks.code import Code
from sapwood.tasks.math import Math
from sapwood.tasks.search import Search
from sapwood.tasks.sql import Sql
from sapwood.train import check
from sapwood.verifiers.choices import choice
from sapwood.verifiers.execution import execution
from tests.support.files import write_jsonl
from tests.support.runs import sapwood_here

ASKED = "Which is a fruit?"
FOODS = ["leek", "plum", "rice", "salt"]
LETTERED = f"{ASKED}\n\nA. leek\nB. plum\nC. rice\nD. salt\n\nAnswer with the letter of the right option."
WORKING = (
    "We first add the two numbers that are given, which takes 2 steps, and then we are done with part 1."
)


@pytest.fixture
def read(tmp_path):
    def tasks(*rows, verifier="exact", columns=None, **mapping):
        write_jsonl(tmp_path / "t.jsonl", rows)
        columns = columns or question_columns(needs_answer=True, verifier=verifier)
        return read_file(str(tmp_path / "t.jsonl"), columns, mapping)[0]

    return tasks


def spread(stem, suffixes):
    return {f"{stem}{suffix}": food for suffix, food in zip(suffixes, FOODS, strict=True)}


def test_prompt_wins_over_question_as_in_trl(read):
    chat = [{"role": "system", "content": "Give only the number."}, {"role": "user", "content": "1 + 1?"}]
    row = {"question": "1 + 1?", "answer": "2", "prompt": chat}
    for verifier in ("exact", "own"):
        (task,) = read(row, verifier=verifier)
        assert as_opening(task) == chat
        assert task.data.stored == row


def test_a_prompt_that_all_share_is_an_instruction(read):
    tasks = read(*({"prompt": "Solve: {question}", "question": f"{n} + 1?", "answer": "x"} for n in range(3)))
    assert list(map(as_opening, tasks)) == ["Solve: 0 + 1?", "Solve: 1 + 1?", "Solve: 2 + 1?"]


def test_a_rendered_chat_becomes_its_messages_again(read):
    text = (
        "<|im_start|>system\nThink first.<|im_end|>\n<|im_start|>user\nMake 9.<|im_end|>\n"
        "<|im_start|>assistant\nLet me see.\n<think>"
    )
    plain = "A conversation between User and Assistant.\nUser: Make 9.\nAssistant: <think>"
    rows = [{"prompt": [{"role": "user", "content": content}], "answer": "9"} for content in (text, plain)]
    rendered, base = read(*rows, verifier="own")
    assert as_opening(rendered) == [
        {"role": "system", "content": "Think first."},
        {"role": "user", "content": "Make 9."},
    ]
    assert rendered.data["question"] == rows[0]["prompt"]
    assert as_opening(base) == rows[1]["prompt"]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "solution": [WORKING], "final_answer": ["7"]},
        {"question": "Q", "answer": WORKING, "final_answer": "7"},
        {"question": "Q", "answer": "3 + 4 = <<3+4=7>>7\n#### 7"},
        {"problem": "Q", "level": "Level 1", "solution": "It is $\\boxed{7}$, in 2 steps."},
        {"problem": "Q", "solution": WORKING, "answer": "007"},
        {"Problem": "Q", "Solution": WORKING, "Answer": 7},
        {"problem": "Q", "solution": WORKING, "target": 7.0},
        {"problem": "Q", "generated_solution": "\\boxed{2}", "expected_answer": "7"},
        {"prompt": "Q", "solution": WORKING, "reward_model": {"ground_truth": "7"}},
        {"prompt": "Q", "reward_model": {"ground_truth": '["7"]'}},
        {"question": "Q", "answer": ["8", "7"]},
        {"sQuestion": "Q", "lSolutions": [7.0]},
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "\\boxed{7}"}]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]},
    ],
    ids=lambda row: "-".join(row),
)
def test_the_final_answer_is_taken_and_not_the_working(read, row):
    (task,) = read(row, columns=Math.columns)
    assert as_opening(task) in ("Q", [{"role": "user", "content": "Q"}])
    assert [compare("numeric", reply, task).success for reply in ("7", "2", "1")] == [1, 0, 0]
    assert task.data.stored == row


@pytest.mark.parametrize(
    ("row", "right"),
    [
        ({"answer": {"value": "Rome", "aliases": ["Roma"]}}, ["Rome", "Roma"]),
        ({"answers": [{"text": "Rome", "answer_start": 3}]}, "Rome"),
        ({"answers": {"text": ["Rome", "Rome"], "answer_start": [3, 3]}}, "Rome"),
        ({"answer": "Rome", "answer_aliases": ["Roma"]}, ["Rome", "Roma"]),
        ({"answer": "Rome", "answers": ["Rome", "Roma"]}, "Rome"),
        ({"golden_answers": ["Rome", "Roma"]}, ["Rome", "Roma"]),
        ({"hard_answer": "Rome", "answer_type": "city", "model_answer": "Paris"}, "Rome"),
        ({"answer": "15 (balls)"}, "15"),
        ({"answer": ["Rome", "Oslo"], "answer_type": "multi-span"}, "Rome, Oslo"),
        ({"answer": False}, ["no", "false"]),
        ({"answer": 27.0}, 27),
        ({"answer": "[1, 2]"}, "[1, 2]"),
        ({"a": 1, "b": 2, "answer": 1}, 1),
    ],
)
def test_every_right_answer_is_found(read, row, right):
    (task,) = read({"question": "Q"} | row)
    assert (as_opening(task), task.data["answer"]) == ("Q", right)


@pytest.mark.parametrize(
    "row",
    [
        {"choices": FOODS, "answer": 1},
        {"choices": str(FOODS), "answer": "1"},
        {"choices": "['leek' 'plum' 'rice'\n 'salt']", "answer": "1"},
        {"choices": FOODS, "answer": "plum"},
        {"options": FOODS, "answer": "B", "answer_index": 1},
        {"choices": {"text": FOODS, "label": list("ABCD")}, "answerKey": "B"},
        {"choices": {"text": FOODS, "label": list("1234")}, "answerKey": "2"},
        {"options": ["A)leek", "B)plum", "C)rice", "D)salt"], "rationale": WORKING, "correct": "B"},
        {"options": "a ) leek , b ) plum , c ) rice , d ) salt", "correct": "b"},
        {"options": spread("", "ABCD"), "answer": "plum", "answer_idx": "B"},
        {"options": ["(A)leek", "(B)plum", "(C)rice", "(D)salt"], "label": "B", "answer": None},
        {"options": list(map(list, spread("", "ABCD").items())), "answer": "B"},
        {"endings": FOODS, "label": "1"},
        {"answers": FOODS, "correct": 1},
        {"answers": [{"text": food, "correct": food == "plum"} for food in FOODS]},
        {"target_scores": {food: int(food == "plum") for food in FOODS}},
        spread("", "ABCD") | {"answer": "(B)"},
        spread("", "ABCD") | {"answer": 1},
        spread("op", "abcd") | {"cop": 1},
        spread("Op", "1234") | {"CorrectOp": "plum"},
        {"answerChoices": FOODS, "correctAnswer": "B"},
        spread("option_", "abcd") | {"option_e": "", "answer": "option_b"},
        {
            "question": {
                "stem": ASKED,
                "choices": [{"text": t, "label": n} for n, t in spread("", "ABCD").items()],
            },
            "answerKey": "B",
        },
    ],
    ids=lambda row: "-".join(row),
)
def test_options_reach_the_model_lettered(read, row):
    row = {"question": ASKED} | row
    (task,) = read(row)
    assert (as_opening(task), task.data["answer"]) == (LETTERED, "B")
    assert [compare("math", reply, task).success for reply in ("B", "A", "1")] == [1, 0, 0]
    assert task.data.stored == row


def test_numbers_count_from_one_only_if_they_cannot_be_indices(read):
    def letters(*labels, stem="answer", suffixes="ABCD", **mapping):
        rows = [{"question": ASKED, "label": label} | spread(stem, suffixes) for label in labels]
        return "".join(task.data["answer"] for task in read(*rows, **mapping))

    assert (letters(1, 2, 3), letters(1, 2, 4)) == ("BCD", "ABD")
    assert letters(0, 2, stem="choice", suffixes="1234") == "AC"
    with pytest.raises(InputError, match=r"answer_index=label or env\.columns\.answer_number=label"):
        letters(1, 2, stem="option", suffixes="1234")
    assert letters(1, 2, stem="option", suffixes="1234", answer_number="label") == "AB"


def test_digits_that_are_also_options_are_refused_unless_they_are_integers(read):
    row = {"question": "2 - 1?", "choices": ["1", "2", "3"], "answer": "1"}
    with pytest.raises(InputError, match=r"answer_index=answer or env\.columns\.answer_text=answer"):
        read(row)
    assert read(row, answer_text="answer")[0].data["answer"] == "A"
    assert read(row, answer_index="answer")[0].data["answer"] == "B"
    assert read(row | {"answer": 1})[0].data["answer"] == "B"


def test_a_right_answer_beside_wrong_ones_is_not_always_the_first_option(read):
    rows = [
        {
            "Question": f"Q{n}",
            "Correct Answer": "plum",
            **{f"Incorrect Answer {i}": f"no {i}" for i in (1, 2, 3)},
        }
        for n in range(40)
    ]
    tasks = read(*rows)
    assert all(f"\n{task.data['answer']}. plum\n" in as_opening(task) for task in tasks)
    assert {task.data["answer"] for task in tasks} == set("ABCD")
    assert list(map(as_opening, read(*rows[::-1]))) == list(map(as_opening, tasks))[::-1]


def test_options_are_not_shown_twice_and_not_every_task_needs_them(read):
    shown = f"{ASKED} (A) leek (B) plum (C) rice (D) salt"
    rows = [
        {"question": shown, "options": FOODS, "answer": "B"},
        {"question": "Q", "options": [], "answer": "7"},
    ]
    assert [(as_opening(task), task.data["answer"]) for task in read(*rows)] == [(shown, "B"), ("Q", "7")]


@pytest.mark.parametrize(
    ("reply", "success"),
    [
        *(
            (right, 1)
            for right in ("B", "b", "(B)", "**B.**", "B) plum", "Plum.", "Option B", "\\boxed{\\text{B}}")
        ),
        ("A leek is no fruit.\nThe answer is (B).", 1),
        ("B. plum\nA plum grows on a tree.", 1),
        ("The correct option is B because it has a stone.", 1),
        *(
            (wrong, 0)
            for wrong in ("", "A", "1", "A plum", "B or C", "B, C", "B. rice", "B. plum or C. rice")
        ),
        ("A. leek\nC. rice\nB. plum", 0),
        ("Answer: A\nAnswer: B", 0),
    ],
)
def test_a_reply_picks_one_option_by_its_letter_or_its_text(reply, success):
    assert choice(reply, FOODS, "B").success == success


def test_several_right_options_are_all_needed(read):
    (task,) = read({"question": ASKED, "options": FOODS, "label": ["B", "D"]})
    assert as_opening(task).endswith("the letters of all the right options.")
    assert [compare("exact", reply, task).success for reply in ("D and B", "BD", "B", "BCD")] == [1, 1, 0, 0]


@pytest.mark.parametrize("seed", range(5))
def test_the_letter_of_the_answer_stands_before_the_right_text(read, seed):
    rng = random.Random(seed)
    rows = []
    rights = []
    for n in range(30):
        texts = [f"w{number}" for number in rng.sample(range(100), rng.randint(2, 10))]
        right = rng.randrange(len(texts))
        key = [right, str(right), right + 1, chr(65 + right), texts[right]][seed]
        rows.append({"question": f"Q{n}", "options": texts, "answer": key})
        rights.append(texts[right])
    for task, right in zip(read(*rows), rights, strict=True):
        assert f"\n{task.data['answer']}. {right}\n" in as_opening(task)


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"passage": "P.", "question": "Q?"}, "P.\n\nQ?"),
        ({"Body": "P.", "Question": "Q?"}, "P.\n\nQ?"),
        ({"table": "x | y", "table_title": "T", "question": "Q?"}, "T\nx | y\n\nQ?"),
        ({"paragraphs": ["P."], "table": [["x", "y"], [1, 2]], "question": "Q?"}, "P.\n\nx | y\n1 | 2\n\nQ?"),
        ({"evidence": [{"evidence_text": "P."}], "question": "Q?"}, "P.\n\nQ?"),
        ({"evidence": "It is x.", "question": "Q?"}, "Q?"),
        ({"content": "Q?"}, "Q?"),
        ({"text": "P.", "question": "Q?"}, "P.\n\nQ?"),
        ({"text": "It is x.", "question": "Q?"}, "It is x.\n\nQ?"),
        ({"question": "Q?", "text": "We add, and so the answer is x."}, "Q?"),
        ({"question": "Q?", "knowledge": "The answer is x."}, "Q?"),
        ({"prompt": "Solve. Q?", "text": "<s>[INST] Q? [/INST] It is x</s>"}, "Solve. Q?"),
        ({"question": "Q?", "hint": "P.", "lecture": "L."}, "P.\n\nQ?"),
        ({"question": "Q?", "hint": "P."}, "Q?"),
        (
            {"pre_text": ["P.", "R."], "post_text": ["S."], "table": [[1, 2]], "question": "Q?"},
            "P.\nR.\n\n1 | 2\n\nS.\n\nQ?",
        ),
        ({"background": "P.", "situation": "R.", "question": "Q?"}, "P.\n\nR.\n\nQ?"),
        ({"dialogue": ["M: Hi.", "W: Ho."], "question": "Q?"}, "M: Hi.\n\nW: Ho.\n\nQ?"),
        ({"para": "P.", "question": "Q?"}, "P.\n\nQ?"),
        ({"theory": "Bob is big.", "question": "Q?"}, "Bob is big.\n\nQ?"),
        ({"theory": "Number theory", "question": "Q?"}, "Q?"),
        ({"text": "### Question: Q? ### Answer: x", "question": "Q?"}, "Q?"),
        ({"context": "P.", "input": "Q?"}, "P.\n\nQ?"),
        ({"context": "P.", "question": "P. Q?"}, "P. Q?"),
        ({"context": [{"title": "T", "text": "P."}, "R."], "question": "Q?"}, "T: P.\n\nR.\n\nQ?"),
        ({"context": {"title": ["T"], "sentences": [["P.", " R."]]}, "question": "Q?"}, "T: P. R.\n\nQ?"),
        ({"instruction": "Q?", "input": "P."}, "Q?\n\nP."),
        ({"instruction": "Be brief.", "question": "Q?"}, "Be brief.\n\nQ?"),
        (
            {"system_prompt": "S", "question": "Q?"},
            [{"role": "system", "content": "S"}, {"role": "user", "content": "Q?"}],
        ),
    ],
)
def test_what_a_question_needs_is_shown_with_it(read, row, shown):
    assert as_opening(read(row | {"answer": "x"})[0]) == shown


def test_options_in_the_questions_own_text_are_scored_as_options(read):
    (task,) = read({"input": f"{ASKED}\nOptions:\n(A) leek\n(B) plum\nBe brief.", "target": "(B)"})
    assert as_opening(task) == task.data.stored["input"]
    assert [compare("exact", reply, task).success for reply in ("B", "(B) plum", "plum", "A")] == [1, 1, 1, 0]


def test_a_question_that_cannot_be_the_whole_task_is_refused(read):
    rows = [{"question": "Who won?", "report": f"Team {n} won the game.", "answer": f"{n}"} for n in range(4)]
    with pytest.raises(InputError, match=r"env\.columns\.context=none or env\.columns\.context=report"):
        read(*rows)
    assert as_opening(read(*rows, context="report")[0]) == "Team 0 won the game.\n\nWho won?"


def test_a_bare_number_comes_with_its_unit(read):
    (task,) = read({"problem_text": "How far?", "answer_latex": "$5$", "answer_number": "5", "unit": "km "})
    assert (as_opening(task), task.data["answer"]) == ("How far?\nThe unit of the answer: km", "5")


@pytest.mark.parametrize(
    ("unit", "is_shown"),
    [("Fractions", False), ("Unit 3", False), ("Joules", True), ("stickers", True), ("m/s", True)],
)
def test_the_unit_of_a_course_is_no_unit_of_the_answer(read, unit, is_shown):
    row = {"question": "How many stickers?", "answer": 5, "unit": unit}
    assert ("The unit of the answer" in as_opening(read(row)[0])) == is_shown
    assert as_opening(read(row, unit="unit")[0]).endswith(f"The unit of the answer: {unit}")


def test_a_question_about_a_passage_that_is_not_shown_is_refused(read):
    with pytest.raises(InputError, match=r"env\.columns\.context=none or env\.columns\.context=reading"):
        read(
            {"reading": "Ann ran to town.", "question": "Who ran, according to the passage?", "answer": "Ann"}
        )


def test_options_may_be_numbers_or_lists(read):
    rows = [{"question": "Which is prime?", "A": 10, "B": 11, "C": 12, "D": 13, "answer": n} for n in (1, 3)]
    assert [task.data["answer"] for task in read(*rows)] == ["B", "D"]
    (task,) = read({"question": "Q", "options": [[1, 2], [3, 4]], "answer": 1})
    assert "\nB. [3, 4]\n" in as_opening(task) and task.data["answer"] == "B"


def test_columns_that_may_be_terms_or_options_are_refused(read):
    rows = [{"question": f"({n} + 4 + 5) mod 3?", "a": n, "b": 4, "c": 5, "answer": n % 3} for n in range(6)]
    with pytest.raises(InputError, match=r"choices=none or env\.columns\.answer_index=answer"):
        read(*rows)
    assert read(*rows, choices="none")[1].data["answer"] == 1
    assert read(*rows, answer_index="answer")[1].data["answer"] == "B"


def test_a_text_to_classify_is_shown_with_the_names_of_the_classes(read):
    rows = [{"premises": ["P.", "R."], "conclusion": "C.", "label": label} for label in ["True", "False"] * 2]
    assert (
        as_opening(read(*rows)[0]) == "Premises: P.\nR.\nConclusion: C.\n\nAnswer with one of: False, True."
    )
    with pytest.raises(InputError, match="no column question"):
        read(*(row | {"label": n % 2} for n, row in enumerate(rows)))


def test_a_passage_can_be_named_or_left_out(read):
    row = {"question": "Q?", "context": "P.", "notes": "N.", "answer": "x"}
    assert as_opening(read(row, context="none")[0]) == "Q?"
    assert as_opening(read(row, context="notes")[0]) == "N.\n\nQ?"


def test_several_questions_about_one_passage_are_a_task_each(read):
    qas = [
        {
            "id": "a",
            "question": "Who?",
            "answers": [{"text": "Ann", "answer_start": 0}],
            "is_impossible": False,
        },
        {"id": "b", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    squad = read(
        {"version": "2", "data": [{"title": "T", "paragraphs": [{"context": "Ann ran.", "qas": qas}]}]}
    )
    assert [(task.id, task.data["answer"]) for task in squad] == [("a", "Ann"), ("b", "unanswerable")]
    assert as_opening(squad[0]) == 'Ann ran.\n\nWho?\n\nIf the passage does not say, reply "unanswerable".'
    race = read(
        {"article": "P.", "questions": [ASKED, "Q"], "options": [FOODS, FOODS], "answers": ["B", "D"]}
    )
    assert (as_opening(race[0]), [task.data["answer"] for task in race]) == (f"P.\n\n{LETTERED}", ["B", "D"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"answer": "7", "ground_truth": "8"},
            "env.columns.answer=answer or env.columns.answer=ground_truth",
        ),
        ({"target": "7", "label": "easy"}, "env.columns.answer=target or env.columns.answer=label"),
        ({"problem": "Add 3 and 4.", "answer": "7"}, "question=question or env.columns.question=problem"),
        ({"answer": "7", "text": "We add and get 7."}, "context=text or env.columns.context=none"),
        ({"answer": "7", "unit": "fractions"}, "unit=unit or env.columns.unit=none"),
        ({"sol1": "Stir.", "sol2": "Shake.", "label": -1}, "has the label -1, which is none of its options"),
        ({"label": -1}, "its answers are withheld"),
        ({"options": [1, {"b": 2}], "answer": 1}, "cannot be read as a question's options"),
        ({"solution": WORKING}, "worked solutions with no marked final answer"),
        ({"choices": FOODS, "answer": "F"}, "line 1 has the answer 'F', which is none of its options"),
        ({"choices": "leek plum", "answer": "A"}, "cannot be read as a question's options"),
    ],
)
def test_what_has_two_readings_or_none_is_refused_unless_the_users_function_reads_it(read, row, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read({"question": "Q"} | row)
    (task,) = read({"question": "Q"} | row, verifier="own")
    assert task.data["answer"] in row.values()


@pytest.mark.parametrize("answer", ['["b", "c", "d"]', "['b' 'c' 'd']", [3, 4, 5]])
def test_a_list_that_may_be_one_answer_or_several_is_refused(read, answer):
    row = {"question": "Sort them.", "answer": answer}
    with pytest.raises(InputError, match=r"answer_whole=answer or env\.columns\.answer_any_of=answer"):
        read(row)
    replies = (str(answer), "3" if isinstance(answer, list) else "b")
    for key, scores in ("answer_whole", [1, 0]), ("answer_any_of", [0, 1]):
        (task,) = read(row, **{key: "answer"})
        assert [compare("exact", reply, task).success for reply in replies] == scores


def test_a_list_among_a_programs_other_outputs_is_one_answer(read):
    outputs = ["['b', 'c']", "7", "{'b': 1}", "True"]
    tasks = read(*({"question": f"Q{n}", "output": output} for n, output in enumerate(outputs)))
    assert [task.data["answer"] for task in tasks] == outputs


@pytest.mark.parametrize(
    "cell",
    [
        """['Rome' "l'Urbe, array(1)"]""",
        """['Rome'\n "l'Urbe, array(1)"]""",
        """{'text': array(['Rome', "l'Urbe, array(1)"],\n dtype=object), 'answer_start': array([5, 9])}""",
        """[{'text': 'Rome', 'answer_start': 5}\n {'text': "l'Urbe, array(1)", 'answer_start': -1}]""",
    ],
)
def test_lists_are_read_as_numpy_prints_them(read, cell):
    assert read({"question": "Q", "answers": cell})[0].data["answer"] == ["Rome", "l'Urbe, array(1)"]


@pytest.mark.parametrize(
    ("row", "whole"),
    [
        ({"Answer": [1, 2], "Answer_type": "list of integer"}, "[1, 2]"),
        ({"Answer": "[1, 2]", "Answer_type": "list of integer"}, "[1, 2]"),
        ({"final_answer": ["1", "2"], "is_multiple_answer": True}, "1, 2"),
    ],
)
def test_an_answer_in_parts_is_kept_whole(read, row, whole):
    assert read({"question": "Q"} | row, verifier="math")[0].data["answer"] == whole


@pytest.mark.parametrize("labels", [(True, False), ("True", "False"), (1, 0), ("1", "0")])
def test_a_yes_or_no_question_takes_both_words_however_the_file_writes_them(read, labels):
    yes, no = read(*({"question": f"is it {n}", "label": label} for n, label in enumerate(labels)))
    replies = ("Yes", "True", "No", "False")
    assert [compare("exact", reply, yes).success for reply in replies] == [1, 1, 0, 0]
    assert [compare("exact", reply, no).success for reply in replies] == [0, 0, 1, 1]


def test_a_count_of_one_is_no_yes(read):
    assert read({"question": "How many are there?", "label": 1})[0].data["answer"] == 1


def test_a_users_function_gets_the_answer_as_it_is(read):
    (task,) = read({"question": ASKED, "choices": FOODS, "answer": 1}, verifier="own")
    assert (as_opening(task), task.data["answer"]) == (LETTERED.rpartition("\n\n")[0], 1)
    (task,) = read(
        {"prompt": ASKED, "context": "For the grader.", "choices": FOODS, "answer": 1}, verifier="own"
    )
    assert as_opening(task) == ASKED


def test_a_few_rows_without_an_answer_are_left_out_and_named(read, caplog):
    rows = [{"problem": f"Q{n}", "answer": str(n), "solution": WORKING} for n in range(200)]
    rows[4] |= {"answer": ""}
    rows[6] |= {"answer": "", "solution": "So \\boxed{6}."}
    tasks = read(*rows)
    assert [task.id for task in tasks[3:6]] == ["4", "6", "7"] and len(tasks) == 199
    assert compare("exact", "6", tasks[5]).success == 1
    assert "1 of 200 rows are left out" in caplog.text and "line 5 has no answer" in caplog.text
    with pytest.raises(InputError, match="line 5 has no answer"):
        read(*rows[:50])


def test_birds_evidence_reaches_the_model(read, tmp_path):
    with sqlite3.connect(tmp_path / "shop.sqlite") as connection:
        connection.execute("CREATE TABLE item (k TEXT)")
    connection.close()
    row = {"question": "How many are fragile?", "evidence": "fragile means k = 'B'", "SQL": "SELECT 1"}
    with_evidence, without = read(row, row | {"evidence": ""}, columns=Sql.columns)
    env = Sql(tmp_path / "shop.sqlite")
    assert env.reset(with_evidence, 0) == "item(k)\nHow many are fragile?\nEvidence: fragile means k = 'B'"
    assert env.reset(without, 0) == "item(k)\nHow many are fragile?"
    env.close()
    (task,) = read({"query": "How many?", "sql": "SELECT 1"}, columns=Sql.columns)
    assert (task.data["question"], task.data["query"]) == ("How many?", "SELECT 1")


@pytest.mark.parametrize(
    "passages",
    [
        {"context": [{"title": "Ann", "text": "She is in Oslo."}, {"title": "Rain", "text": "Wet."}]},
        {"paragraphs": [{"idx": 0, "title": "Ann", "paragraph_text": "She is in Oslo."}]},
        {"ctxs": json.dumps([{"id": "7", "title": "Ann", "text": "She is in Oslo."}])},
        {"context": [["Ann", ["She is", "in Oslo."]]]},
    ],
)
def test_passages_are_searched_and_not_shown(read, passages):
    env = Search()
    (task,) = read({"question": "Where is Ann?", "answer": "Oslo"} | passages, columns=env.columns)
    assert env.reset(task, 0) == "Where is Ann?"
    assert env.search("Ann") == "Ann: She is in Oslo."


MBPP = [
    {
        "text": "Add 1 to a number.",
        "code": "def one():\r\n\treturn 1\r\ndef plus(x, by=one()):\r\n\treturn x + by",
        "test_list": ["assert plus(1) == 2", "assert plus(5) == 6"],
    },
    {
        "text": "Halve numbers.",
        "code": "def halves(xs):\n    return [x / 2 for x in xs]",
        "test_imports": ["import math"],
        "test_list": ["assert set(halves([2])) == {1}", "assert math.isclose(halves([1])[0], 0.5)"],
    },
    {
        "text": "Give a node's value.",
        "code": "class Node:\n    def __init__(self, v):\n        self.v = v\ndef value(n):\n    return n.v",
        "test_setup_code": "root = Node(3)",
        "test_list": ["assert value(root) == 3", "assert value(Node(4)) == 4"],
    },
    {
        "text": "Tell whether a text starts with a digit, as \\d does.",
        "code": "import re\ndef starts(text):\n    return re.match('[0-9]', text)",
        "test_list": ["assert starts('1a')", "assert not starts('a1')"],
    },
]


def test_mbpp_shows_the_function_and_one_test_and_hides_the_rest(read):
    task = read(*MBPP, columns=Code.columns)[0]
    docstring = '"""Add 1 to a number.\n\n    assert plus(1) == 2\n    """'
    assert task.data["prompt"] == f"def plus(x, by=None):\n    {docstring}\n"
    assert (task.data["visible_tests"], task.data["test"]) == (MBPP[0]["test_list"][:1], MBPP[0]["test_list"])


def test_mbpps_references_pass_and_a_copy_of_the_shown_test_does_not(read):
    def success(task, reply):
        env = Code()
        env.reset(task, 0)
        env.step(Action(reply))
        return env.verify(task).success

    tasks = read(*MBPP, columns=Code.columns)
    assert [success(task, Code().reference(task)[0]) for task in tasks] == [1, 1, 1, 1]
    assert [success(tasks[0], reply) for reply in ("    return x + 1", "    return 2")] == [1, 0]


def test_the_further_tests_of_mbpp_plus_count_and_may_use_numpy(read):
    further = "import numpy as np\nfor x in range(9):\n    assert np.allclose(plus(x), x + 1)"
    (task,) = read(MBPP[0] | {"test": further}, columns=Code.columns)
    assert task.data["visible_tests"] == MBPP[0]["test_list"][:1]
    replies = ("return x + 1", "return {1: 2, 5: 6}.get(x, 0)")
    scores = [execution(f"def plus(x): {reply}", "plus", task.data["test"]).success for reply in replies]
    assert scores == [1, 0]


def test_a_test_that_lacks_a_package_is_no_failure_of_the_code():
    with pytest.raises(RunError, match="No module named 'not_installed'"):
        execution("def f(): return 1", "f", ["import not_installed\nassert f() == 1"])


@pytest.mark.parametrize(
    "row",
    [
        {
            "system": "S",
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {"system": "S", "question": "Q", "chosen": "yes", "rejected": "no"},
        {"system": "S", "prompt": "Q", "chosen": "yes", "rejected": "no"},
        {
            "system": "S",
            "chosen": "\n\nHuman: Q\n\nAssistant: yes",
            "rejected": "\n\nHuman: Q\n\nAssistant: no",
        },
        {"system": "S", "instruction": "Q", "input": "", "output": "yes"},
        {
            "conversations": [
                {"from": speaker, "value": text}
                for speaker, text in [("system", "S"), ("gpt", "cut"), ("human", "Q"), ("gpt", "yes")]
            ]
        },
    ],
    ids=lambda row: "-".join(row),
)
def test_demonstrations_are_read_in_their_publishers_layouts(tmp_path, row):
    write_jsonl(tmp_path / "d.jsonl", [row])
    (example,) = read_examples(str(tmp_path / "d.jsonl"))
    chosen = [(message.speaker, message.content, message.trained) for message in example.chosen]
    assert chosen == [("system", "S", False), ("user", "Q", False), ("assistant", "yes", True)]
    rejected = [message.content for message in example.rejected]
    assert rejected == (["S", "Q", "no"] if "rejected" in row else [])


def test_sharegpts_calls_and_their_results_are_read(tmp_path):
    turns = [("human", "Q"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "2")]
    write_jsonl(tmp_path / "d.jsonl", [{"conversations": [{"from": a, "value": b} for a, b in turns]}])
    _, call, result = read_examples(str(tmp_path / "d.jsonl"))[0].chosen
    assert (call.calls[0].name, call.calls[0].arguments, call.trained) == ("f", {"x": 1}, True)
    assert (result.speaker, result.content) == ("tool", "2")


def test_check_shows_a_task_its_answer_column_and_what_nothing_reads(tmp_path):
    row = {"id": "q", "question": ASKED, "choices": FOODS, "answerKey": "B", "rationale": "A stone."}
    write_jsonl(tmp_path / "t.jsonl", [row])
    (tmp_path / "r.toml").write_text(
        "env.name = 'qa'\nenv.tasks = 't.jsonl'\nharness.instructions = 'Be brief.'"
    )
    (preview,) = check(tmp_path / "r.toml").previews
    assert [(m.role, m.content) for m in preview.messages] == [("system", "Be brief."), ("user", LETTERED)]
    assert (preview.answer, preview.answer_column, preview.unread_columns) == (
        "B",
        "answerKey",
        ("rationale",),
    )
    shown = sapwood_here("check", tmp_path / "r.toml").stdout
    assert "    B. plum\n" in shown and re.search(
        r"answer column +answerKey\n.*\n +nothing reads +rationale", shown
    )
    printed = json.loads(sapwood_here("check", tmp_path / "r.toml", "--json").stdout)
    assert printed["previews"][0]["messages"][1] == {"role": "user", "content": LETTERED}
