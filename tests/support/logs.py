"""Small logs in each framework's format, and made-up runs for the detectors."""

import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

from sapwood.doctor.diagnosis import examine, run_stats_of
from sapwood.logs.records import Log, MetricsRow, Move, Rollout

TOWNS = [f"town{letter}" for letter in "abcdefghijklmnop"]


def fake_rollouts(change=None, *, steps=24, tasks=None, size=8, rate=lambda step: 0.3 + step / 60, seed=0):
    """A healthy run of look-ups. `change(rollout, rng)` gives the fields to replace in each episode."""
    rng = random.Random(seed)
    for step in range(1, steps + 1):
        for slot in range(4):
            task = (4 * step + slot) % (tasks or 10**9)
            answer = random.Random(task).choice(TOWNS)
            for index in range(size):
                solved = float(rng.random() < rate(step))
                said = answer if solved else rng.choice([town for town in TOWNS if town != answer])
                moves = [
                    Move(f"search p{task}", f"p{task} is in {answer}", "ok", "search"),
                    Move(f"answer {said}", "", "ok", "answer"),
                ]
                rollout = Rollout(f"{step}:{slot}.{index}", str(task), f"Where is p{task}?", moves, step)
                rollout = replace(rollout, ending="done", tokens=6, answer=answer, **scored(solved))
                changes = change(rollout, rng) if change else None
                yield replace(rollout, **changes) if changes else rollout


def scored(success, **shaping):
    channels = {"success": success, **shaping}
    return {"success": success, "reward": sum(channels.values()), "channels": channels}


def fake_metrics(steps=24, **signals):
    """Each signal is a function of the step."""
    return [
        MetricsRow(step, {name: at(step) for name, at in signals.items()}) for step in range(1, steps + 1)
    ]


def diagnose_fake(rollouts=(), metrics=(), framework="sapwood", recipe=None):
    log = Log(Path("run"), framework, metrics, lambda: iter(rollouts), Counter(), recipe=recipe or {})
    return examine(log, run_stats_of(log))


def warning_ids(diagnosis):
    return [finding.id for finding in diagnosis.findings if finding.severity != "info"]


def call(name, arguments):
    return {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}


def chat(answer, result="4"):
    return [
        {"role": "assistant", "content": None, "tool_calls": [call("python", '{"code": "2+2"}')]},
        {"role": "tool", "tool_call_id": "c", "content": result},
        {"role": "assistant", "content": [{"type": "text", "text": f"So \\boxed{{{answer}}}."}]},
    ]


def asked(number):
    return [{"role": "system", "content": "Be exact."}, {"role": "user", "content": f"Sum {number}?"}]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def verl_line(step, score=0.5):
    values = f"critic/score/mean:{score} - actor/grad_norm:np.float64(0.25) - response_length/mean:2.1e2"
    return f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{step} - {values} - val-core/a-b/acc/mean@1:0.125\n"


def trl_line(step, reward=0.5):
    bar = f"\r {step}%|#  | {step}/100 [00:01<00:09,  1.0it/s]"
    values = {"loss": 0.0, "grad_norm": 0.25, "reward": reward, "reward_std": 0.1, "epoch": step / 100}
    return f"{bar}\rProcessed prompts: 100%|###| 8/8 [00:01<00:00]\r     \r{values}\n"


def trace(reward, **more):
    first, *rest = [*asked(1), *chat(4)]
    nodes = [{"message": first}] + [
        {"parent": index, "message": message, "sampled": message["role"] == "assistant"}
        for index, message in enumerate(rest)
    ]
    rewards = {"correct": {"score": reward, "weight": 2.0}, "style": {"score": 0.25}, "skipped": None}
    calls = [{"finish_reason": "stop", "usage": {"completion_tokens": 5}}]
    return {"nodes": nodes, "rewards": rewards, "calls": calls, "agent": {"name": "agent"}, **more}


def trajectory(agent="terminus", **more):
    command = {"tool_call_id": "c", "function_name": "bash", "arguments": {"keys": "ls"}}
    results = {"results": [{"source_call_id": "c", "content": "a.txt"}]}
    steps = [
        {"step_id": 1, "source": "user", "message": "List the files."},
        {
            "step_id": 2,
            "source": "agent",
            "message": "Looking.",
            "tool_calls": [command],
            "observation": results,
        },
    ]
    return {"schema_version": "ATIF-v1.6", "agent": {"name": agent}, "steps": steps, **more}


SAMPLES = {
    "verl.log": "".join(map(verl_line, range(1, 21))),
    "trl.out": "".join(map(trl_line, range(1, 21))),
    "trainer_state.json": json.dumps(
        {
            "log_history": [
                {"step": n, "reward": n / 30, "reward_std": 0.1, "rewards/f/mean": 0} for n in range(20)
            ]
        },
        indent=2,
    ),
    "logger.jsonl": jsonl({"step": n, "data": {"critic/score/mean": n / 30}} for n in range(20)),
    "3.jsonl": jsonl(
        {"input": f"q{n % 3}", "output": "#### 4", "gts": "4", "score": n % 2, "step": 3} for n in range(12)
    ),
    "results.jsonl": jsonl(
        {"example_id": n % 5, "prompt": asked(n % 5), "completion": chat(4), "answer": "4", "reward": 0.0}
        for n in range(15)
    ),
    "traces.jsonl": jsonl(
        {"task": {"key": "t"}, "group": {"id": "g"}, "ok": True, "traces": [trace(n % 2)]} for n in range(4)
    ),
    "trajectory.json": json.dumps(trajectory(), indent=1),
    "chats.jsonl": jsonl({"messages": asked(n % 2) + chat(n), "reward": n % 2, "step": n} for n in range(6)),
    "table.csv": "prompt,completion,reward,step\n" + "".join(f"q{n % 2},a{n},0.5,{n}\n" for n in range(6)),
}
