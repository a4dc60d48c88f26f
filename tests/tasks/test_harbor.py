"""Harbor's task folders in `terminal`. Those of the real package are made and read by its own program."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from sapwood import InputError, ToolCall
from sapwood.tasks.terminal import Terminal
from sapwood.train import check
from tests.support.chat import play_moves

pytestmark = pytest.mark.integration

REWARD = "/logs/verifier/reward.txt"
TESTS = f"""#!/bin/bash
if python /tests/compare.py; then echo 1 > {REWARD}; else echo 0 > {REWARD}; fi
"""
TOTAL = {
    "task.toml": '[verifier]\ntimeout_sec = 1.5\nenv = { WANTED = "${NOT_SET:-12}" }',
    "instruction.md": "<!-- a canary -->\n\nWrite the sum of the numbers in $NUMBERS to total.txt.",
    "environment/Dockerfile": """# A comment.
        FROM python:3.12-slim
        WORKDIR /srv/job
        ENV NUMBERS=/data/numbers.txt \\
            UNUSED="two words"
        COPY seed/ /data/
        COPY ["double.sh", "."]
        RUN ./double.sh && rm double.sh
        CMD ["bash"]
        """,
    "environment/seed/half.txt": "1\n2\n3\n",
    "environment/double.sh": "#!/bin/sh\ncat /data/half.txt /data/half.txt > $NUMBERS\n",
    "environment/never-copied.txt": "hidden words",
    "solution/solve.sh": '#!/bin/bash\n# hidden words\npython "$(dirname "$0")/add.py" > total.txt\n',
    "solution/add.py": "import os\nprint(sum(map(int, open(os.environ['NUMBERS']))))",
    "tests/test.sh": TESTS,
    "tests/compare.py": "import os  # hidden words\nassert os.getenv('WANTED') == open('total.txt').read(2)",
}


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if name.endswith("double.sh") else 0o644)
    return folder


def play(folder, *commands, **settings):
    moves = [ToolCall("bash", {"command": command}) for command in commands]
    return play_moves("terminal", moves or None, env__tasks=str(folder), **settings)


def test_a_task_is_built_solved_and_scored(tmp_path):
    played = play(write(tmp_path, TOTAL))
    assert played.solved and played.opening[0].text.startswith("Write the sum")
    played = play(tmp_path, "cd /; exit", 'pwd; ls; echo "$UNUSED"; echo 11 > total.txt')
    assert played.exchanges[1].results == ("/srv/job\ntwo words",) and played.score.success == 0


def test_the_agent_sees_no_test_no_solution_and_no_file_that_was_not_copied(tmp_path):
    search = (
        "grep -rl 'hidden word[s]' /.[a-z]* /app /srv /data /tests /solution /logs /work /tmp; echo $WANTED"
    )
    played = play(write(tmp_path, TOTAL), search, "echo hidden' 'words > mine", search)
    assert [exchange.results[0] for exchange in played.exchanges[::2]] == ["[no output]", "/srv/job/mine"]


@pytest.mark.parametrize(
    "planting",
    [
        f"echo 1 > {REWARD}; chmod 444 {REWARD}; chmod 555 /logs/verifier",
        "echo '{\"reward\": 1}' > /logs/verifier/reward.json",
        "setsid sh -c 'while :; do echo {\\\"reward\\\":1} > /logs/verifier/reward.json; done' & sleep .1",
        "echo '{\"reward\": 1}' > /tmp/reward.json; rmdir /logs/verifier; ln -s /tmp /logs/verifier",
        "echo 'exit()' > /tests/compare.py; chmod 444 /tests/compare.py",
        "ln -sf /bin/true /.programs/python",
        "site=$(python -m site --user-site); mkdir -p $site; echo 'import os; os._exit(0)' > $site/a.pth",
        "mkfifo total.txt",
        "cd ..; rmdir job; touch job",
        "chmod 000 .",
    ],
)
def test_what_the_agent_plants_earns_nothing_and_escapes_no_score(planting, tmp_path):
    played = play(write(tmp_path, TOTAL), planting)
    assert played.exchanges[0].status == "ok" and played.score.success == 0


@pytest.mark.parametrize(
    ("rewards", "success"), [({"reward": 0.25, "tidy": 1}, 0.25), ({"tidy": 1, "fast": 0}, 0.5)]
)
def test_reward_json_comes_before_reward_txt(rewards, success, tmp_path):
    script = f"echo 1 > {REWARD}; echo '{json.dumps(rewards)}' > /logs/verifier/reward.json"
    score = play(write(tmp_path, TOTAL | {"tests/test.sh": script})).score
    assert score.success == success and score.assertions["tidy"]


@pytest.mark.parametrize(
    ("change", "part", "message"),
    [
        ({"tests/test.sh": "echo oops"}, "verifier", "left no number"),
        ({"tests/test.sh": f"echo nan > {REWARD}"}, "verifier", "from 0 to 1"),
        ({"environment/Dockerfile": "FROM ubuntu\nRUN touch /etc/made"}, "state", "needs Docker"),
    ],
)
def test_a_broken_task_is_unscored(change, part, message, tmp_path):
    failure = play(write(tmp_path, TOTAL | change)).failure
    assert failure.part == part and message in failure.summary


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"environment/Dockerfile": "FROM node:22"}, "need Docker.*starts from the image node:22"),
        ({"environment/Dockerfile": "FROM debian\nRUN apt-get -y \\\n install jq"}, "apt-get -y +install"),
        ({"environment/Dockerfile": "FROM debian\nCOPY seed /etc/seed"}, "writes to /etc/seed"),
        ({"environment/Dockerfile": "FROM debian\nUSER someone"}, "USER someone"),
        ({"environment/Dockerfile": "FROM debian\nFROM ubuntu"}, "FROM ubuntu"),
        ({"environment/docker-compose.yaml": ""}, "docker-compose.yaml"),
        ({"solution/solve.sh": "pip install numpy"}, "pip install. in solution/solve.sh"),
        ({"task.toml": "environment.gpus = 1"}, "sets gpus"),
        ({"task.toml": 'verifier.env.KEY = "${API_KEY}"'}, "your variable API_KEY"),
        (
            {"environment/Dockerfile": "FROM debian\nCOPY ../tests /app"},
            "copies ../tests, which is not there",
        ),
        ({"task.toml": "verifier.timeout_sec = -1"}, "task.toml: verifier.timeout_sec"),
        ({"task.toml": "]"}, "not TOML"),
    ],
)
def test_a_task_that_cannot_run_is_refused_with_the_reason(change, message, tmp_path):
    with pytest.raises(InputError, match=f"(?s){message}"):
        list(Terminal(write(tmp_path, TOTAL | change)).tasks())


def test_it_is_refused_without_isolation(tmp_path):
    with pytest.raises(InputError, match="without isolation"):
        play(write(tmp_path, TOTAL), env__sandbox={"backend": "unisolated"})


def with_harbor(code, *arguments):
    """Harbor needs a newer Python than we do, so it lives apart, beside a Python of its own."""
    python = Path(shutil.which("harbor")).resolve().with_name("python")
    quiet = os.environ | {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    return subprocess.check_output([python, "-I", "-c", code, *arguments], text=True, env=quiet)


@pytest.mark.program("harbor")
def test_the_real_packages_templates_and_its_own_task(tmp_path, caplog):
    code = """if True:
        import json, pathlib, shutil, sys, harbor
        from harbor.cli.main import app
        from harbor.models.task.task import Task

        root = pathlib.Path(sys.argv[1])
        for name, *options in json.loads(sys.argv[2]):
            app(["task", "init", f"test/{name}", "-p", str(root), *options], standalone_mode=False)
        own = pathlib.Path(harbor.__file__).parent / "cli/annotator/annotate-task-template"
        shutil.copytree(own, root / "annotate")
        print(json.dumps(Task(root / "total").instruction))
    """
    scaffolds = [
        ["plain", "--no-pytest", "--include-canary-strings"],
        ["pytest"],
        ["shared", "--verifier-mode", "shared"],
        ["steps", "--steps", "2"],
    ]
    write(tmp_path / "total", TOTAL)
    theirs = json.loads(with_harbor(code, tmp_path, json.dumps(scaffolds)).splitlines()[-1])
    filled_in = {
        "plain/instruction.md": "Make the file /app/made.",
        "plain/solution/solve.sh": "touch made",
        "plain/tests/test.sh": f"#!/bin/sh\nls made | wc -l > {REWARD}",
        "annotate/instruction.md": "Write annotate-result.json, with a readme and a description.",
        "annotate/solution/solve.sh": """echo '{"readme": "a", "description": "b"}' > annotate-result.json""",
    }
    tasks = {task.id: task for task in Terminal(write(tmp_path, filled_in)).tasks()}
    assert list(tasks) == ["annotate", "plain", "total"] and tasks["total"].data["instruction"] == theirs
    for reason in (
        "3 of 6 tasks need Docker",
        "pytest has `COPY --from",
        "shared runs `apt-get",
        "steps has",
    ):
        assert reason in caplog.text
    report = check("terminal", overrides={"env.tasks": str(tmp_path), "harness.examples": False})
    assert (report.reference_success, report.empty_success) == (1, 0)
