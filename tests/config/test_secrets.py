"""Every secret here is made up."""

import base64
import html
import json
import random
import shlex
import string
from urllib.parse import quote, quote_plus

import pytest

from sapwood import InputError
from sapwood.config.loader import load_recipe
from sapwood.config.secrets import without_secrets
from sapwood.core.redaction import HIDDEN, redact, redact_error, remember
from sapwood.core.termination import Terminated
from sapwood.evolve import heal
from sapwood.evolve.candidates.drafter import RoundDrafter
from sapwood.report import view
from sapwood.runs.folder import RunFolder, write_recipe
from sapwood.runs.secrets import refuse_hidden
from sapwood.train import evaluate, train
from sapwood.train.resume import first_difference
from tests.support.runs import files_of, sapwood
from tests.support.searches import TRUNCATED
from tests.support.server import serving
from tests.train.test_termination import terminate

KEY = "FAKE-k3y-0042"
JUMBLE = "aB3dE5fG7hJ9kL1mN3pQ5rS7"
H = HIDDEN


def loaded(**options):
    return load_recipe("quickstart", {f"env.{name}": value for name, value in options.items()})


def stored(name, value):
    return without_secrets(loaded(**{name: value})).env.options[name]


@pytest.mark.parametrize(
    "name",
    "api_key apiKey APIKEY openai_key serperKey key authToken hf_token token passwd db_pass pwd dbpassword "
    "client_secret secret_key_base api_key_2 key_openai github_pat auth bearer cookie credentials passphrase "
    "x-api-key AWS_SECRET_ACCESS_KEY wolfram_appid sig".split(),
)
def test_an_option_is_hidden_by_its_name_and_then_wherever_it_is_quoted(name):
    assert stored(name, KEY) == H
    assert redact(f"refused {KEY}.") == f"refused {H}."


SHAPES = {
    "url": ("db_url", f"postgresql://me:{KEY}@db/rooms", f"postgresql://me:{H}@db/rooms"),
    "no user": ("cache", f"redis://:{KEY}@db:6379/0", f"redis://:{H}@db:6379/0"),
    "unescaped": ("db", f"mysql://me:p@s/{KEY}@db/x", f"mysql://me:{H}@db/x"),
    "query": ("url", f"https://x.test/q?n=3&key={KEY}&z=1", f"https://x.test/q?n=3&key={H}&z=1"),
    "path": ("node", f"https://x.test/v2/{JUMBLE}", f"https://x.test/v2/{H}"),
    "libpq": ("conn", f"host=db password={KEY} user=me", f"host=db password={H} user=me"),
    "odbc": ("conn", f"Server=db;Uid=me;Pwd={KEY};", f"Server=db;Uid=me;Pwd={H};"),
    "azure": ("store", f"AccountName=a;AccountKey={KEY}==;", f"AccountName=a;AccountKey={H};"),
    "go": ("db", f"me:{KEY}@tcp(db:3306)/x", f"me:{H}@tcp(db:3306)/x"),
    "json": ("config", f'{{"n": 1, "token": "{KEY}"}}', f'{{"n": 1, "token": "{H}"}}'),
    "headers": (
        "headers",
        {"Authorization": f"Bearer {KEY}", "X-Odd": KEY, "Accept": "application/json", "X-Team": "blue"},
        {"Authorization": H, "X-Odd": H, "Accept": "application/json", "X-Team": "blue"},
    ),
    "header lines": ("extra", [f"Authorization: Bearer {KEY}"], [f"Authorization: Bearer {H}"]),
    "pairs": ("extra", [["X-Api-Key", KEY]], [["X-Api-Key", H]]),
    "named": ("vars", [{"name": "HF_TOKEN", "value": KEY}], [{"name": "HF_TOKEN", "value": H}]),
    "argv": ("command", ["srv", "--token", KEY, "--port", "80"], ["srv", "--token", H, "--port", "80"]),
    "shell": ("command", f"API_KEY={KEY} srv --password {KEY}", f"API_KEY={H} srv --password {H}"),
    "curl": ("command", ["curl", "-u", f"me:{KEY}"], ["curl", "-u", f"me:{H}"]),
    "table": ("api_keys", {"search": KEY}, {"search": H}),
    "login": ("credentials", {"user": "me", "password": "swordfish"}, {"user": "me", "password": H}),
    "number": ("password", 481516, H),
    "issued": ("thing", f"sk-{JUMBLE}", H),
    "short issued": ("thing", "sk-FAKE-a1-b2-c3", H),
    "scheme": ("thing", f"Basic {KEY}", H),
    "vendor": ("openai_key", "made_up_value", H),
    "header": ("auth_header", KEY, H),
    "word": ("password_admin", "swordfish", H),
    "jumble": ("thing", JUMBLE, H),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_secret_within_an_option_is_hidden_and_the_rest_stays(shape):
    name, value, expected = SHAPES[shape]
    assert stored(name, value) == expected
    assert stored(name, expected) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 4096),
        ("key", "question_id"),
        ("key", "answerKey"),
        ("keys", ["question", "answer"]),
        ("answer_key", "gold-answer-1"),
        ("sort_key", "created_at"),
        ("tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("model", "Qwen2_5-Coder-32B-Instruct-GPTQ-Int4"),
        ("eos_token", "<|im_end|>"),
        ("stop_token", "DONE"),
        ("eos_token", 50256),
        ("token_file", "/run/secrets/token"),
        ("api_key_env", "MY_API_KEY"),
        ("api_key", ""),
        ("use_auth", True),
        ("usage", "Write `KEY=VALUE`, or KEY=VALUE. Pass --set env.api_key=..."),
        ("auth_header", "X-Api-Key"),
        ("library", "sk-learn-and-friends"),
        ("author", "someone-1234"),
        ("keyword", "blue-whale-42"),
        ("first_pass", "greedy"),
        ("headers", ["name", "age"]),
        ("revision", "66c738c5d1f0a9b8e7d6c5b4a39281706f5e4d3c"),
        ("url", "http://localhost:8000/users/me@x.test?key=name&max_tokens=50"),
        ("remote", "ssh://git@x.test/repo.git"),
        ("prompt", "Find the key: it opens the door. Password: ask the guard. Send Bearer {token}."),
    ],
)
def test_an_ordinary_option_stays_as_it_is(name, value):
    assert stored(name, value) == value
    assert redact_error(str(value)) == str(value)


SPELLINGS = [
    str,
    repr,
    json.dumps,
    quote,
    quote_plus,
    html.escape,
    shlex.quote,
    lambda text: repr(text.encode()),
    lambda text: quote(quote(text, safe="")),
    lambda text: json.dumps(repr(text)),
    lambda text: json.dumps(text).replace("/", "\\/"),
    lambda text: base64.b64encode(text.encode()).decode(),
]


def test_a_secret_is_found_however_it_is_escaped():
    rng = random.Random(0)
    for number in range(30):
        middle = "".join(rng.choices(string.ascii_letters + string.punctuation + " \né😀", k=12))
        secret = f"FAKE{number}{middle}END"
        remember([secret])
        for spell in SPELLINGS:
            rest = redact(f"at {spell(secret)} now")
            assert rest.replace(H, "").strip("atnowb \"'=\\") == "", (secret, rest)


def test_a_plain_word_is_hidden_in_errors_and_not_in_a_tasks_text():
    loaded(db="postgresql://me:swordfish@db/rooms")
    assert redact("How long is a swordfish?") == "How long is a swordfish?"
    assert redact("at postgresql://me:swordfish@db") == f"at postgresql://me:{H}@db"
    assert redact(f"Basic {base64.b64encode(b'me:swordfish').decode()}") == f"Basic {H}"
    assert redact_error("bad login (me, 'swordfish')") == f"bad login (me, '{H}')"


def test_a_secret_that_an_error_cuts_short_is_hidden():
    remember([f"FAKE-{JUMBLE}"])
    assert redact_error(f"input_value='FAKE-{JUMBLE[:8]}...{JUMBLE[-12:]}'") == f"input_value='{H}...{H}'"


@pytest.mark.parametrize(
    "error",
    [
        "401 for url: https://x.test/rooms?q=1&api_key={}",
        "could not connect to postgresql://me:{}@db/rooms",
        "headers={{'Authorization': 'Bearer {}'}}",
        "X-Api-Key: {}",
        "Incorrect API key provided: {}.",
        "Command '['srv', '--token', '{}']' returned non-zero exit status 1.",
        '    client = Client(api_key="{}")',
    ],
)
def test_an_error_loses_a_secret_that_no_recipe_names(error):
    assert redact_error(error.format(KEY)) == error.format(H)


def test_secrets_of_the_environment_are_hidden(monkeypatch, tmp_path):
    values = {"SEARCH_API_KEY": "FAKE-1111", "DATABASE_URL": "pg://me:FAKE-2222@db", "ODD": "FAKE-3333"}
    for name, value in (values | {"PWD": str(tmp_path), "OPENAI_API_KEY": "EMPTY"}).items():
        monkeypatch.setenv(name, value)
    assert redact("FAKE-1111 FAKE-2222 FAKE-3333") == f"{H} {H} FAKE-3333"
    load_recipe("quickstart", {"model.url": "http://localhost/v1", "model.key_env": "ODD"})
    assert redact_error(f"FAKE-3333 {tmp_path} EMPTY") == f"{H} {tmp_path} EMPTY"


def test_a_stored_recipe_says_what_to_give_again_and_is_then_the_same(tmp_path):
    secrets = {
        "env.mix.a.headers.Authorization": f"Bearer {KEY}",
        "env.mix.a.db": f"pg://me:{KEY}@db/x",
        "harness.instructions": f"Think in <hidden> tags. Use pg://me:{KEY}@db/x.",
        "eval.ood.passwd": KEY,
    }
    recipe = load_recipe("quickstart", {"env.mix.a.name": "qa", "eval.ood.name": "qa", **secrets})
    path = tmp_path / "recipe.yaml"
    write_recipe(path, recipe)
    assert KEY not in path.read_text()
    with pytest.raises(InputError) as refusal:
        refuse_hidden(load_recipe(path))
    assert str(refusal.value).endswith("Pass " + " ".join(f"--set {key}=..." for key in secrets))
    again = load_recipe(path, secrets)
    refuse_hidden(again)
    assert again == recipe

    rotated = load_recipe(path, secrets | {"env.mix.a.db": "pg://me:FAKE-new-1@db/x"})
    assert first_difference(load_recipe(path), rotated, set()) is None
    moved = load_recipe(path, secrets | {"env.mix.a.db": f"pg://me:{KEY}@other/x"})
    assert f"pg://me:{H}@other/x" in first_difference(load_recipe(path), moved, set())


def test_a_broken_recipe_is_not_quoted(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"env:\n  thing: [{KEY}\n")
    with pytest.raises(InputError, match="at line 2") as refusal:
        load_recipe(path)
    assert KEY not in str(refusal.value)


LEAKY = """
import os
from urllib.parse import quote
from sapwood import Step
from tests.support.envs import Parity

class Leaky(Parity):
    def __init__(self, passwd: str, db_url: str):
        super().__init__()
        self.quoted = f"{quote(passwd)} {db_url!r} {os.environ['SEARCH_TOKEN']}"

    def reset(self, task, seed):
        print(f"printed {self.quoted}")  # in one piece, as episodes print at the same time
        opening = super().reset(task, seed)
        return f"Use {self.quoted}" if task.id in "05" else opening

    def step(self, action):
        super().step(action)
        return Step(f"Error: {self.quoted}")

    def verify(self, task):
        if task.id in "16":
            raise RuntimeError(f"refused {self.quoted} at /rooms?key=FAKE-unknown-4")
        return super().verify(task)
"""
GIVEN = {"env.passwd": "FAKE pa$$/1", "env.db_url": "pg://me:FAKE-2@db/x"}


@pytest.fixture
def leaky(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_TOKEN", "FAKE-3")
    (tmp_path / "leaky.py").write_text(LEAKY)
    return {"env.name": f"{tmp_path}/leaky.py:Leaky", **GIVEN}


def assert_no_secret_in(folder):
    assert [name for name, content in files_of(folder).items() if b"FAKE" in content] == []


def test_no_secret_is_in_a_run_its_tokens_or_its_page_and_it_resumes(recipe, leaky, toy_model, tmp_path):
    from transformers import AutoTokenizer

    out = tmp_path / "run"
    overrides = {"steps": 2, "algorithm.tasks_per_step": 5, "rollout.isolation": "thread"}
    train(recipe, out=out, overrides=leaky | overrides | {"steps": 1})
    with pytest.raises(InputError, match=r"Pass --set env.passwd=\.\.\. --set env.db_url=\.\.\.$"):
        train(out / "recipe.yaml", out=out, overrides=overrides, resume=True)
    assert train(out / "recipe.yaml", out=out, overrides=GIVEN | overrides, resume=True).steps == 2
    view(out, html=out / "page.html")
    assert_no_secret_in(out)

    episodes = RunFolder(out).episodes("step-000001")
    tokenizer = AutoTokenizer.from_pretrained(toy_model)
    seen = "".join(tokenizer.decode(row.ids) for episode in episodes for row in episode.rows())
    assert f"Error: {H}" in seen and "FAKE" not in seen
    assert any(f"refused {H}" in episode.failure.summary for episode in episodes if episode.failure)


def test_no_secret_is_in_an_evaluation_or_its_demonstrations(recipe, leaky, tmp_path):
    with serving(lambda request: request["messages"][1]["content"]) as server:
        overrides = {"model.url": server.url, "eval.demonstrations": True, "rollout.isolation": "thread"}
        evaluate(recipe, out=tmp_path / "eval", overrides=leaky | overrides)
    assert f"Use {H}" in (tmp_path / "eval/episodes/model.jsonl").read_text()
    assert_no_secret_in(tmp_path / "eval")


@pytest.mark.integration
def test_no_secret_is_on_the_terminal(recipe, leaky, tmp_path):
    with serving(lambda request: "yes") as server:
        settings = [f"--set={key}={value}" for key, value in (leaky | {"model.url": server.url}).items()]
        done = sapwood("eval", recipe, "--out", tmp_path / "eval", "--json", *settings)
    assert json.loads(done.stdout)["tasks"] == 4
    assert f"printed {H}" in done.stderr and f"refused {H}" in done.stderr
    assert "FAKE" not in done.stdout + done.stderr


def test_the_page_of_another_frameworks_log_has_no_secret(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Sort by key=name."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": f"401 for https://x.test/?api_key={KEY}"},
        {"role": "assistant", "content": "Sorry."},
    ]
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps({"messages": messages, "reward": 0}) + "\n")
    page = view(log, html=tmp_path / "page.html").read_text()
    assert "Sort by key=name." in page and "401 for https://x.test/?api_key=" in page and KEY not in page


KEYED_LOCK = """
from tests.support.envs import Lock

class Keyed(Lock):
    def __init__(self, length: int, passwd: str, db_url: str):
        assert "<hidden>" not in passwd + db_url
        super().__init__(length)
"""


def test_a_run_with_secrets_is_healed_also_across_a_sigterm(lock, tmp_path, monkeypatch):
    (tmp_path / "keyed.py").write_text(KEYED_LOCK)
    overrides = TRUNCATED | GIVEN | {"env.name": f"{tmp_path}/keyed.py:Keyed", "rollout.isolation": "thread"}
    with monkeypatch.context() as patch, pytest.raises(Terminated):
        patch.setattr(RoundDrafter, "propose", lambda *_: terminate())
        heal(lock, out=tmp_path / "run", overrides=overrides)
    result = heal(lock, out=tmp_path / "run", overrides=overrides, resume=True)
    assert result.changes == {"harness.max_turn_tokens": 4}
    assert_no_secret_in(tmp_path / "run")
