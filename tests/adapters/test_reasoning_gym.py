"""The data sets of the real `reasoning-gym`."""

import pytest

from sapwood import Action, InputError
from sapwood.adapters.reasoning_gym import ReasoningGym
from sapwood.train import check
from tests.support.scoring import score_actions


def test_reasoning_gym_pays_full_marks_as_success_and_the_rest_as_shaping():
    settings = {"env.name": "reasoning_gym", "env.dataset": "chain_sum", "env.size": 40}
    report = check("quickstart", overrides=settings | {"check.tasks": 10})
    assert (report.reference_success, report.empty_success, report.ok) == (1, 0, True)
    env = ReasoningGym("spell_backward", {"min_word_len": 4, "max_word_len": 4}, 5)
    task = next(env.tasks())
    half = score_actions(
        env, task, [Action(f"<answer>no</answer><answer>{task.data['answer'][:2]}00</answer>")]
    )
    env.close()
    assert (half.success, half.shaping) == (0, {"partial": 0.5})


def test_reasoning_gyms_scorer_runs_a_models_text_only_in_the_sandbox(tmp_path):
    env = ReasoningGym("spiral_matrix", size=3)
    task = next(env.tasks())
    numbers = f"[{task.data['answer'].replace(' ', ', ')}]"  # which only `eval` reads
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    scores = [
        score_actions(env, task, [Action(f"<answer>{answer}</answer>")])
        for answer in (numbers, code, "exit()")
    ]
    assert not (tmp_path / "ran").exists() and [s.shaping["partial"] for s in scores] == [0.1, 0, 0]
    assert env.dataset.score_answer(numbers, task.data) == 0.1
    env.dataset.score_answer(code, task.data)
    env.close()
    assert (tmp_path / "ran").exists()  # as the package itself would have it


def test_a_scorer_whose_module_begins_in_a_cycle_of_imports_starts_in_the_sandbox():
    env = ReasoningGym("gsm_symbolic", size=1)
    task = next(env.tasks())
    score = score_actions(env, task, [Action(f"<answer>It is {task.data['answer']}</answer>")])
    env.close()
    assert score.success == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "chainsum"}, "Did you mean chain_sum"),
        ({"dataset": "chain_sum", "config": {"terms": 3}}, "It takes min_terms"),
        ({"dataset": "composite"}, "env.mix"),
    ],
)
def test_reasoning_gym_names_what_it_has(options, message):
    with pytest.raises(InputError, match=message):
        ReasoningGym(**options)
