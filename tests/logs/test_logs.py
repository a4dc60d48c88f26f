"""Other frameworks' logs, as they really come."""

import gzip
import json
import random
import subprocess
import sys

import pytest

from sapwood import InputError
from sapwood.doctor import diagnose
from sapwood.logs import lines
from sapwood.logs.loader import open_log
from sapwood.train import train
from tests.support.fuzz import flipped, mangled, survives
from tests.support.logs import SAMPLES, asked, call, chat, jsonl, trace, trajectory, trl_line, verl_line
from tests.support.runs import sapwood


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def curve(path, signal="reward", **options):
    return {r.step: r.signals[signal] for r in open_log(path, **options).metrics if signal in r.signals}


def rollouts(path, **options):
    return list(open_log(path, **options).rollouts())


def content_of(path):
    log = open_log(path)
    return log.framework, log.metrics, [(r.task, r.moves, r.reward, r.step) for r in log.rollouts()]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_reads_the_same_however_it_was_saved(name, write):
    text = SAMPLES[name]
    clean = content_of(write(name, SAMPLES[name]))
    assert clean[1] or clean[2]
    assert content_of(write(f"windows/{name}", "\ufeff" + text.replace("\n", "\r\n"))) == clean
    assert content_of(write(f"powershell/{name}", text.encode("utf-16"))) == clean
    assert content_of(write(f"packed/{name}.gz", gzip.compress(text.encode()))) == clean
    assert content_of(write(f"folder/deeper/{name}", text).parent.parent) == clean


def test_verls_console_with_a_restart_and_a_cut_last_line(write):
    text = "".join(
        [*map(verl_line, range(1, 6)), "Traceback: step:9\n", verl_line(3, 0.75), verl_line(4, 0.875)]
    )
    path = write("train.log", text[: text.rindex("0.125") + 3])
    assert curve(path) == {1: 0.5, 2: 0.5, 3: 0.75, 4: 0.875}
    assert (curve(path, "grad_norm")[1], curve(path, "tokens")[1]) == (0.25, 210)
    assert curve(path, "held_out") == dict.fromkeys([1, 2, 3], 0.125)


def test_a_nan_gradient_is_kept_as_a_fact(write):
    assert curve(write("a.log", verl_line(1).replace("np.float64(0.25)", "nan")), "not_finite") == {1: 1}
    assert curve(write("b.jsonl", {"step": 1, "data": {"actor/grad_norm": None}}), "not_finite") == {1: 1}


def test_trls_console_takes_its_steps_from_the_bar(write):
    restarted = [trl_line(5), trl_line(10), trl_line(15), trl_line(10, "0.75"), "{'eval_reward': 0.25}\n"]
    path = write("out.txt", "".join(restarted))
    assert (curve(path), curve(path, "held_out")) == ({5: 0.5, 10: 0.75}, {10: 0.25})
    bare = write("bare.txt", "".join(trl_line(step).rpartition("\r")[2] for step in (5, 10)))
    assert list(curve(bare)) == [1, 2] and "count the printed lines" in diagnose(bare).notes[0]


def test_a_notebooks_wrapping_comes_off(write):
    printed = [trl_line(1), trl_line(2)]
    kaggle = "[" + "\n,".join(json.dumps({"stream_name": "stdout", "data": text}) for text in printed) + "\n"
    cells = "".join(f"<tr><td>{n}</td><td>0.5</td><td>0.1</td><td>0</td></tr>" for n in (1, 2))
    table = f"<table><tr><th>Step</th><th>reward</th><th>reward_std</th><th>rewards / f</th></tr>{cells}"
    for name, content in {
        "kaggle.log": kaggle,
        "printed.ipynb": {"cells": [{"outputs": [{"text": printed}]}]},
        "table.ipynb": {"cells": [{"outputs": [{"data": {"text/html": [table]}}]}]},
    }.items():
        path = write(name, content)
        assert curve(path) == {1: 0.5, 2: 0.5}
    assert open_log(path).metrics[0].channels == {"f": 0}


def test_a_cut_file_is_read_as_far_as_it_goes_and_says_so(write):
    state = write("trainer_state.json", SAMPLES["trainer_state.json"][:1000])
    assert 5 < len(curve(state)) < 20 and "cut short" in diagnose(state).notes[0]
    diagnosis = diagnose(write("results.jsonl", SAMPLES["results.jsonl"][:-20]))
    assert diagnosis.episodes == 14 and "cut short" in diagnosis.notes[0]


def test_verls_metrics_are_joined_with_its_dumps(write, tmp_path):
    write("run/train.log", SAMPLES["verl.log"])
    for step in (10, 9):
        write(f"run/rollouts/{step}.jsonl", SAMPLES["3.jsonl"].replace('"step": 3', f'"step": {step}'))
    write("run/val_data/10.jsonl", SAMPLES["3.jsonl"])
    assert [r.step for r in rollouts(tmp_path / "run") if not r.held_out] == [9] * 12 + [10] * 12
    joined = diagnose(tmp_path / "run/train.log", also=[tmp_path / "run/rollouts"])
    assert (joined.steps, joined.episodes, joined.findings[0].id) == (20, 24, "grader_rejects_correct")
    assert "custom_reward_function" in joined.findings[0].fix
    assert diagnose(tmp_path / "run/val_data").episodes == 12


def test_a_verl_rollout_may_span_rows(write):
    uids = ["a_b_0_0", "a_b_0_1", "a_b_1_0"]
    rows = ({"input": "q", "output": uid, "score": 1, "step": 1, "uid": uid} for uid in uids)
    assert [(r.group, len(r.moves)) for r in rollouts(write("1.jsonl", jsonl(rows)))] == [
        ("a_b", 2),
        ("a_b", 1),
    ]


def test_a_grader_that_rejects_right_answers_is_found_in_verifiers(write):
    done = sapwood("doctor", write("results.jsonl", SAMPLES["results.jsonl"]).parent, "--json")
    first, second, *_ = json.loads(done.stdout)["findings"]
    assert (done.returncode, first["id"], first["part"]) == (1, "grader_rejects_correct", "verifier")
    assert (first["onset_step"], second["caused_by"]) == (None, "grader_rejects_correct")


def test_older_results_of_verifiers(write):
    completion = [{"role": "assistant", "content": "", "tool_calls": [json.dumps(call("python", "{oops"))]}]
    row = {"id": 0, "task": "default", "prompt": asked(0), "completion": completion, "reward": 1.37}
    row |= {"check_answer_reward_func": 0.0, "total_tool_calls": 1.0, "scoring_ms": 3.0}
    failed = row | {"reward": 0.0, "error": {"error": "ModelError", "message": "503"}}
    first, second, third = rollouts(write("results.jsonl", jsonl([row | {"answer": "a"}, row, failed])))
    assert (first.channels, first.success) == ({"check_answer_reward_func": 0}, 0)
    assert first.task != second.task and (first.moves[0].tool, first.moves[0].status) == (
        "python",
        "malformed",
    )
    assert (third.reward, third.failure.summary) == (None, "ModelError: 503")


def test_traces_of_verifiers(write):
    row = {"task": {"key": "t", "data": {"answer": "4"}}, "run": {"work": {"type": "train", "step": 7}}}
    rows = [
        row | {"ok": True, "traces": [trace(1.0, stop_condition="max_turns")]},
        row | {"ok": False, "errors": [{"type": "SandboxError", "message": "gone"}], "traces": []},
        row | {"ok": True, "traces": [trace(0.0)]},
    ]
    played, lost, _ = rollouts(write("traces.jsonl", jsonl(rows)))
    assert (played.step, played.reward, played.success, played.ending) == (7, 2.25, 1, "turn_cap")
    assert [move.result for move in played.moves] == ["4", ""] and played.prompt.endswith("Sum 1?")
    assert (lost.reward, lost.failure.summary) == (None, "SandboxError: gone")


def test_a_harbor_job_has_its_rewards_beside_the_trajectories(write, tmp_path):
    going_on = trajectory(continued_trajectory_ref="trajectory.json")  # and so in a circle
    going_on["steps"].insert(0, {"source": "agent", "message": "Copied.", "is_copied_context": True})
    write("job/a/agent/trajectory.json", trajectory(continued_trajectory_ref="trajectory.cont-1.json"))
    write("job/a/agent/trajectory.cont-1.json", going_on)
    write("job/a/result.json", {"task_name": "ls", "verifier_result": {"rewards": {"reward": 1.0}}})
    write("job/b/agent/trajectory.json", trajectory(continued_trajectory_ref="../../a/agent/trajectory.json"))
    write("job/b/result.json", {"task_name": "ls", "exception_info": {"exception_type": "EnvironmentError"}})
    first, second = rollouts(tmp_path / "job")
    assert (first.task, first.reward, [move.tool for move in first.moves]) == ("ls", 1, ["bash", "bash"])
    assert (second.reward, second.failure.summary, len(second.moves)) == (None, "EnvironmentError", 1)


def test_comments_and_trailing_commas_cost_no_row(write):
    text = "# exported\n" + SAMPLES["chats.jsonl"].replace("}\n", "},\n")
    assert content_of(write("a.jsonl", text)) == content_of(write("b.jsonl", SAMPLES["chats.jsonl"]))


def test_a_harbor_trial_that_never_started_is_counted(write, tmp_path):
    write("job/a/result.json", {"task_name": "ls", "exception_info": {"exception_type": "StartTimeout"}})
    assert [rollout.failure.summary for rollout in rollouts(tmp_path / "job")] == ["StartTimeout"]


@pytest.mark.parametrize(
    ("scores", "successes"),
    [
        ([-1, 1], [0, 1]),
        ([1, 3], [0, 1]),
        ([0, 0.1, 1], [0, 0, 1]),
        ([0.1, 0.3, 0.5, 0.9], [0.1, 0.3, 0.5, 0.9]),
        ([1, 2, 3, 4, 5], [None] * 5),
        ([-3, -2], [None] * 2),
    ],
)
def test_success_is_told_from_the_reward_only_on_a_plain_scale(write, scores, successes):
    path = write(
        "1.jsonl", jsonl({"input": "q", "output": "a", "score": score, "step": 1} for score in scores)
    )
    assert [rollout.success for rollout in rollouts(path)] == successes


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("correct_format accuracy_reward", "accuracy_reward"),
        ("format math", "math"),
        ("incorrect_rate", None),
        ("a b", None),
    ],
)
def test_the_channel_of_success_is_chosen_by_name_or_by_the_user(write, names, chosen):
    row = {"step": 1, "reward_std": 1} | {f"rewards/{name}/mean": 0.5 for name in names.split()}
    path = write("trainer_state.json", {"log_history": [row]})
    first = names.split()[0]
    assert diagnose(path).success_channel == chosen
    assert diagnose(path, fields={"success": first}).success_channel == first


@pytest.mark.parametrize(
    ("result", "status"),
    [
        ("Request failed: 401 Unauthorized", "tool_error"),
        ('{"status": "failed"}', "tool_error"),
        ("KeyError: 'a'", "tool_error"),
        ("Invalid action.", "invalid"),
        ('{"error": null, "rows": 3}', "ok"),
        ("Errors are rare in the archive", "ok"),
    ],
)
def test_a_result_tells_how_a_call_went_and_which_one(write, result, status):
    calls = [call("first", "{}"), call("second", "{}") | {"id": "d"}]
    results = [
        {"role": "tool", "tool_call_id": key, "content": text}
        for key, text in {"c": "1", "d": result}.items()
    ]
    (rollout,) = rollouts(
        write("a.jsonl", {"messages": [{"role": "assistant", "tool_calls": calls}, *results]})
    )
    assert (rollout.moves[0].status, rollout.moves[0].tool) == (
        status,
        "first" if status == "ok" else "second",
    )


def test_data_sets_and_copies_beside_a_log_are_passed_over(write, tmp_path):
    import pyarrow.parquet

    write("run/train.log", SAMPLES["verl.log"])
    write("run/wandb/output.log", SAMPLES["verl.log"][:900])
    write("run/sft.jsonl", {"messages": asked(1) + chat(4)})
    assert (diagnose(tmp_path / "run").steps, diagnose(tmp_path / "run").episodes) == (20, 0)
    write("run/dumps/3.jsonl", SAMPLES["3.jsonl"])
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["q"]}), tmp_path / "run/train.parquet")
    assert diagnose(tmp_path / "run").episodes == 12


def test_the_case_and_spacing_of_a_tables_header_do_not_matter(write):
    table = write("mine.csv", "PROMPT,Completion,My Points,Global Step\nWhy?,So.,0.5,7\n")
    (row,) = rollouts(table, fields={"reward": "my points"})
    assert (row.prompt, row.moves[0].text, row.reward, row.step) == ("Why?", "So.", 0.5, 7)


def test_fields_can_be_named(write):
    rows = [{"chat": asked(1) + chat(4, "Error: no"), "meta": {"points": n, "why": "length"}} for n in (0, 1)]
    path = write("mine.jsonl", jsonl(rows))
    named = {"messages": "chat", "reward": "meta.points"}
    first, second = rollouts(path, fields=named | {"finish_reason": "meta.why"})
    assert (first.task, second.reward, first.ending) == (second.task, 1, "token_cap")
    assert first.moves[0].status == "tool_error"
    table = write("mine.csv", 'Export\nQ;Model reply;Points\nWhy?;"So; that";0,5\n')
    (row,) = rollouts(table, fields={"prompt": "Q", "completion": "Model reply", "reward": "Points"})
    assert (row.prompt, row.moves[0].text, row.reward) == ("Why?", "So; that", 0.5)
    with pytest.raises(InputError, match="Did you mean reward"):
        diagnose(path, fields={"rewards": "x"})
    with pytest.raises(InputError, match=r"names met, which .* Did you mean meta"):
        diagnose(path, fields=named | {"reward": "met"})


@pytest.mark.parametrize("content", ["Dear diary\n", b"\x89PNG\0\0", "", '{"a": 1}', "[" * 100_000])
def test_an_unknown_file_gets_the_list_of_what_is_read(write, content):
    with pytest.raises(InputError, match=r"(?s)holds no log.*TRL.*verl.*verifiers.*Harbor.*TensorBoard"):
        diagnose(write("thing.json", content))


def test_several_runs_in_one_folder_are_not_mixed(write, tmp_path):
    for name in ("states/a/checkpoint-5/trainer_state.json", "states/b/trainer_state.json"):
        write(name, SAMPLES["trainer_state.json"])
    for name in ("consoles/a.log", "resumed/b.log"):
        write(name, SAMPLES["verl.log"])
    write("consoles/b.log", verl_line(0, 0.75) + verl_line(1, 0.75))
    write("resumed/a.log", verl_line(18, 0.75))
    for folder in ("states", "consoles"):
        with pytest.raises(InputError, match="2 runs"):
            diagnose(tmp_path / folder)
    assert list(curve(tmp_path / "resumed").items())[-2:] == [(17, 0.5), (18, 0.75)]


def test_an_endless_line_is_refused(write, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 1000)
    with pytest.raises(InputError, match="a line of over 1,000"):
        diagnose(write("a.log", "x" * 5000))


def test_the_doctor_and_the_page_never_load_torch(write, tmp_path):
    code = (
        "import sys; from sapwood.cli.app import app; log = sys.argv[1]\n"
        "for words in (['doctor', log], ['view', log]): app(words, standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    log = write("results.jsonl", SAMPLES["results.jsonl"])
    assert not subprocess.run([sys.executable, "-c", code, log], cwd=tmp_path, capture_output=True).returncode
    assert (tmp_path / "results.jsonl.html").exists()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_log_gives_a_result_or_a_clear_error(name, write, tmp_path):
    rng = random.Random(name)
    assert sum(survives(write(name, mangled(SAMPLES[name], rng)), tmp_path) for _ in range(60)) > 10


@pytest.mark.integration
def test_so_does_a_damaged_run(recipe, tmp_path):
    run = tmp_path / "run"
    train(recipe, out=run, overrides={"steps": 1, "export.tensorboard": True})
    rng = random.Random(0)
    (events,) = (run / "tensorboard").iterdir()
    for file in (run / "episodes/step-000001.jsonl", run / "metrics.jsonl", run / "recipe.yaml", events):
        whole = file.read_bytes()
        read = 0
        for _ in range(60):
            file.write_bytes(flipped(whole, rng) if file == events else mangled(whole.decode(), rng))
            read += survives(events if file == events else run, tmp_path)
        file.write_bytes(whole)
        assert read > 10
