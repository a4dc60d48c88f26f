"""A reward function behaves as in the framework that it was written for."""

import json
import random

import pytest

from sapwood import InputError
from sapwood.core.correctness import named_for_correctness
from sapwood.core.env import Action
from sapwood.envs.rewards import Reply
from sapwood.runtime.lifecycle import open_run
from sapwood.train import train
from tests.support.chat import recipe_for
from tests.support.files import sums, write_code, write_jsonl
from tests.support.runs import metrics_of

CORRECT = "def correct(completions, answer, **_): return [c == a for c, a in zip(completions, answer)]\n"


@pytest.fixture
def graded(tmp_path):
    """The verdicts on one batch: a reply to each of the first tasks."""

    def grade(code, replies, rows=None, **options):
        name = write_code(tmp_path / "reward.py", code) + ":reward"
        tasks = write_jsonl(tmp_path / "tasks.jsonl", rows or sums(12))
        with open_run(recipe_for("", env__name=name, env__tasks=tasks, **options)) as run:
            (loaded_env,) = run.envs
            batch = [
                Reply(task, Action(text, with_reasoning=text))
                for task, text in zip(loaded_env.tasks.tasks, replies, strict=False)
            ]
            return run.wait(loaded_env.pool.grader.grade(batch))

    return grade


def totals(scores):
    return [score.total for score in scores]


def successes(scores):
    return [score.success for score in scores]


def verl_rows(truth=lambda n: str(n + n * n), prompt="What is {n} plus its square?", **columns):
    return [
        {
            "prompt": [{"role": "user", "content": prompt.format(n=n)}],
            "reward_model": {"style": "rule", "ground_truth": truth(n)},
            **columns,
        }
        for n in range(2, 14)
    ]


@pytest.mark.parametrize(
    "code",
    [
        CORRECT + "reward = correct",
        CORRECT + "import functools\nreward = functools.partial(functools.partial(correct, a=1), b=2)",
        CORRECT + "def wrap(f): return lambda *args, **kwargs: f(*args, **kwargs)\nreward = wrap(correct)",
        CORRECT + "def reward(*args, **kwargs): return correct(*args, **kwargs)",
        CORRECT + "def __getattr__(name):\n if name == 'reward': return correct\n raise AttributeError",
        CORRECT + "class A:\n def __call__(self, completions, **k): return correct(completions, **k)\n"
        "reward = A()",
        CORRECT + "class reward:\n def __call__(self, completions, **k): return correct(completions, **k)",
        CORRECT + "async def reward(completions, **k): return correct(completions, **k)",
        CORRECT + "import numpy\ndef reward(completions, **k): return numpy.array(correct(completions, **k))",
        "def reward(completions, answer): return [completions[0] == answer[0]]",  # for lists of one
        "def reward(completions, answer): return [c[0]['content'] == a for c, a in zip(completions, answer)]",
        "def reward(data_source, solution_str, ground_truth, extra_info):"
        " return solution_str == ground_truth and extra_info == {}",
        "def reward(predict_str, ground_truth): return predict_str == ground_truth, 'details'",
        "def inner(solution_str, ground_truth, **_): return solution_str == ground_truth\n"
        "def wrap(f): return lambda *args, **kwargs: f(*args, **kwargs)\nreward = wrap(inner)",
        "def inner(solution_str, ground_truth, **_): return solution_str == ground_truth\n"
        "def reward(*args, **kwargs): return inner(*args, **kwargs)",
        "def reward(answer, **kwargs): return map(str.__eq__, kwargs['completions'], answer)",
        "def reward(question, ground_truth, response): return response == ground_truth",
        "def reward(data_sources, solution_strs, ground_truths, extra_infos):"
        " return [s == g for s, g in zip(solution_strs, ground_truths)]",
        "def reward(predicts, ground_truths):"
        " return [{'overall': p == g} for p, g in zip(predicts, ground_truths)]",
        "def reward(reward_input):"
        " return {'overall': reward_input['response'] == reward_input['ground_truth']}",
        "def reward(reward_inputs, weight=0.1):"
        " return [{'overall': x['response'] == x['ground_truth']} for x in reward_inputs]",
    ],
)
def test_each_way_to_write_a_function(graded, code):
    scores = graded(code, ["6", "11", "20"])
    assert totals(scores) == successes(scores) == [1, 0, 1]


def test_trl_gets_columns_as_stored_and_none_where_a_row_lacks_one(graded):
    rows = [{**row, "Gold Unit": "cm", "split": "train"} for row in sums(12)]
    rows[1] |= {"tests": [1]}
    code = "def reward(completions, tests, log_extra, **k):\n"
    code += " log_extra('seen', list(zip(tests, k['Gold Unit'], k['split'])))\n return [0] * len(completions)"
    scores = graded(code, ["a", "b"], rows)
    assert [score.extras["seen"] for score in scores] == [[None, "cm", "train"], [[1], "cm", "train"]]


def test_verl_gets_the_ground_truth_as_stored_and_no_column_in_the_place_of_a_default(graded):
    rows = verl_rows(lambda n: {"target": n, "numbers": [n, 1]}, score=7, extra_info={"index": 3})
    code = "def reward(solution_str, ground_truth, extra_info, score=1.0):\n"
    code += " return {'score': score, 'numbers': ground_truth.pop('numbers'), **extra_info}"
    (score,) = graded(code, ["a"], rows)
    assert score.extras == {"score": 1, "numbers": [2, 1], "index": 3}


AFTER_THE_MARKER = """
def reward(solution_str, ground_truth):
    if MARKER not in solution_str:
        return -3
    reply = solution_str.split(MARKER, 1)[1]
    is_tidy = reply.count("<think>") == 1 and "<answer>" in reply
    return 3 if is_tidy and reply.endswith(f"<answer>{ground_truth}</answer>") else -1
"""


@pytest.mark.parametrize(
    ("marker", "prompt", "start"),
    [
        ("Assistant:", "What of {n}?", "<think>"),
        ("Assistant:", "User: What of {n}?\nAssistant: <think>", ""),
        ("Assistant:", "User: What of {n}?\nAssistant: <think>", "<think>"),
        ("<|im_start|>assistant", "What of {n}?", "<think>"),
        ("<|im_start|>assistant", "<|im_start|>user\n{n}?<|im_end|>\n<|im_start|>assistant\n<think>", ""),
    ],
)
def test_a_grader_of_an_older_verl_fork_gets_the_prompt_first(graded, marker, prompt, start):
    replies = [f"{start}Hm.</think><answer>{answer}</answer>" for answer in (6, 7)]
    scores = graded(f"MARKER = {marker!r}" + AFTER_THE_MARKER, replies, verl_rows(prompt=prompt))
    assert totals(scores) == [3, -1]


def test_a_grader_that_skips_the_prompts_example_gets_the_prompt_first(graded):
    code = "import re\ndef reward(solution_str, ground_truth):\n"
    code += " return re.findall('<answer>(.*?)</answer>', solution_str)[1:] == [ground_truth]"
    rows = verl_rows(prompt="As in <answer>1</answer>, what of {n}?")
    assert totals(graded(code, ["<answer>6</answer>", "<answer>7</answer>"], rows)) == [1, 0]


@pytest.mark.parametrize(
    "body",
    [
        "ground_truth in solution_str",  # which the prompt would give away
        "'Assistant:' not in solution_str and ground_truth in solution_str",
        "(solution_str == ground_truth) / 2 + (len(solution_str) > 200)",
    ],
)
def test_any_other_grader_gets_the_reply_alone(graded, body):
    code = f"TEMPLATE = 'User: %s\\nAssistant:'\ndef reward(solution_str, ground_truth): return {body}"
    assert totals(graded(code, ["no"], verl_rows(str, prompt="Say {n}." + " " * 200))) == [0]


FORMAT = "def tidy_format(completions, **_): return [0.5] * len(completions)\n"
MARKS = "def {}(reply, answer): return 5 if reply == answer else 1\n"


@pytest.mark.parametrize(
    ("code", "options", "expected", "judge"),
    [
        (FORMAT + CORRECT + "reward = [tidy_format, correct]", {}, [1, 0], "correct"),
        (MARKS.format("reward"), {}, [None, None], None),
        (MARKS.format("reward"), {"env__full_reward": 5}, [1, 0.2], "reward"),
        (MARKS.format("accuracy") + "reward = accuracy", {}, [1, 0], "accuracy"),
        (FORMAT + MARKS.format("mark") + "reward = [tidy_format, mark]", {}, [None, None], None),
        (FORMAT + MARKS.format("m") + "reward = [tidy_format, m]", {"env__success": "m"}, [1, 0], "m"),
        ("def reward(reply, answer): return 1 if reply == answer else -1", {}, [None, None], None),
        ("def reward(reply, answer): return {'score': 0.1 + (reply == answer), 'acc': reply == answer}", {},
         [1, 0], "acc"),
        ("def reward(reply, answer): return {'score': 2, 'acc': 1} if reply == answer else -1", {},
         [1, 0], "acc"),
        ("def reward(reply, answer): return {'score': 3, 'ok': reply == answer}", {"env__success": "ok"},
         [1, 0], "ok"),
        (FORMAT + "def own(reply, answer): return Score(reply == answer, {'x': 2})\n"
         "reward = [tidy_format, own]", {}, [1, 0], "own"),
        (FORMAT + "def correct(completions): return [None] * len(completions)\n"
         "reward = [correct, tidy_format]", {}, [None, None], None),
    ],
)  # fmt: skip
def test_where_success_comes_from(graded, code, options, expected, judge):
    scores = graded(code, ["6", "wrong"], **options)
    assert (successes(scores), scores[0].judged_by) == (expected, judge)


def test_a_mark_for_a_wrong_answer_is_no_success_even_if_no_reply_is_right(graded):
    assert successes(graded(MARKS.format("reward"), ["no", "no"])) == [None, None]
    assert successes(graded(MARKS.format("correct") + "reward = correct", ["no", "no"])) == [0, 0]


TAGGED = "<answer>0</answer>"
IF_A_NUMBER = "[c == a if c.isdigit() else None for c, a in zip(completions, answer)]"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        # One mark for the tags and one for the answer.
        ("def reward(reply, answer): return ('<answer>' in reply) + (answer in reply)", [None, None]),
        ("def reward(reply, answer): return 5 if reply == answer + '?!' else len(reply) > 0", [None, None]),
        ("def reward(reply, answer): return {'score': 0, 'api_success': True, 'acc': reply == answer}",
         [1, 0]),
        ("def reward(reply, answer): return {'score': 2, 'acc': 1} if reply == answer else {'score': 1}",
         [1, 0]),
        ("def answer_reward(reply): return '<answer>' in reply\n"
         "def sums(reply, answer): return answer in reply\nreward = [answer_reward, sums]", [None, None]),
        (f"def fmt(reply): return 1\ndef accuracy(completions, answer): return {IF_A_NUMBER}\n"
         "reward = [fmt, accuracy]", [1, 0]),
        (FORMAT + "def correct(reply, answer): return 0.8 if reply == answer else 0.0\n"
         "reward = [tidy_format, correct]", [1, 0]),
    ],
)  # fmt: skip
def test_a_wrong_answer_in_a_good_form_is_never_a_success(graded, code, expected):
    assert successes(graded(code, ["6", TAGGED])) == expected


def test_a_scale_that_calibration_cannot_see_is_not_guessed(graded):
    code = "def correct(reply): return {'best': 5, 'good': 3}.get(reply, 0)\nreward = correct"
    assert successes(graded(code, ["best", "bad"])) == [1, 0]
    assert successes(graded(code, ["best", "good"])) == [None, None]
    assert successes(graded(code, ["best", "good"], env__full_reward=5)) == [1, 0.6]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("xmlcount_reward_func int_reward_func correctness_reward_func", "correctness_reward_func"),
        ("match_format_exactly check_numbers check_answer MathAnswerReward", "check_answer MathAnswerReward"),
        ("correct_format has_answer answer_length incorrect_penalty num_correct", ""),
        ("answer_reward MathAccuracy countdown_correct", "MathAccuracy countdown_correct answer_reward"),
    ],
)
def test_names_for_correctness(names, expected):
    assert named_for_correctness(names.split()) == expected.split()


def test_a_chosen_function_must_exist(graded):
    with pytest.raises(InputError, match="Did you mean correct"):
        graded(CORRECT + "reward = correct", ["6"], env__success="corect")


@pytest.mark.parametrize("seed", range(5))
def test_the_total_is_trls_weighted_sum_whatever_gives_success(graded, seed):
    rng = random.Random(seed)
    names = rng.sample(["correct", "style", "style", "length", "success"], 4)
    columns = [[rng.choice([None, -2, 0, 0.5, 1, 3]) for _ in range(6)] for _ in names]
    columns[0] = [value or 0 for value in columns[0]]
    code = "reward = []\n"
    for name, column in zip(names, columns, strict=True):
        code += f"def {name}(completions): return [{column}[int(c) % 6] for c in completions]\n"
        code += f"reward.append({name})\n"
    weights = {"correct": 2.0, "length": -0.5}
    scores = graded(code, list("012345"), env__channels=weights)
    weighted = [[weights.get(n, 1) * (v or 0) for v in c] for n, c in zip(names, columns, strict=True)]
    assert totals(scores) == pytest.approx([sum(row) for row in zip(*weighted, strict=True)])
    assert [len(score.rewards) for score in scores] == [
        4 - row.count(None) for row in zip(*columns, strict=True)
    ]


def test_none_leaves_a_task_to_the_other_functions(graded):
    rows = [{**row, "kind": number % 2} for number, row in enumerate(sums(12))]
    code = "def of(k): return lambda completions, answer, kind: "
    code += "[c == a if n == k else None for c, a, n in zip(completions, answer, kind)]\n"
    scores = graded(code + "reward = [of(0), of(1)]", ["6", "12", "0", "0"], rows)
    assert successes(scores) == totals(scores) == [1, 1, 0, 0]
    assert [score.judged_by for score in scores[:2]] == ["<lambda>", "<lambda>_2"]


def test_a_reply_that_a_function_raises_on_leaves_the_others_their_batch(graded):
    code = "def reward(completions): return [len(completions) + 0 * int(c) for c in completions]"
    first, raised, *rest = graded(code, ["1", "one", "2", "3"])
    assert totals([first, *rest]) == [3, 3, 3]
    assert raised.is_of_reply and "ValueError" in raised.summary


def test_training_calls_a_function_on_the_steps_batch_and_logs_all_that_it_gives(recipe, tmp_path):
    code = """
    def rare(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **_):
        log_metric("batch", len(completions))
        log_metric("prompts", len(set(prompts)))
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_extra("tokens", [len(ids) for ids in completion_ids])
        return [1 / completions.count(c) for c in completions]

    def compute_score(solution_str, ground_truth):
        return {"score": 0.25, "acc": False, "pred": solution_str}

    reward = [rare, compute_score]
    """
    env = {
        "name": write_code(tmp_path / "r.py", code) + ":reward",
        "tasks": write_jsonl(tmp_path / "t.jsonl", sums()),
    }
    summary = train(recipe, out=tmp_path / "run", overrides={"env": env, "steps": 2, "eval.tasks": 2})
    lines = metrics_of(tmp_path / "run")
    assert [line["extras/progress"] for line in lines] == [0, 0.5]
    line = lines[0]
    assert (line["extras/batch"], line["extras/prompts"], line["extras/acc"]) == (8, 2, 0)
    assert line["extras/tokens"] == line["tokens/sampled"] / 8
    assert line["reward/mean"] == pytest.approx(line["rewards/rare/mean"] + 0.25)
    episode = json.loads((tmp_path / "run/episodes/step-000001.jsonl").read_text().splitlines()[0])
    assert episode["score"]["extras"]["pred"] == episode["turns"][0]["reply"]
    for evaluation in (summary.before, summary.after):
        assert (evaluation.success, evaluation.success_from) == (0, "acc")
        assert evaluation.reward == pytest.approx(sum(evaluation.rewards.values()))
