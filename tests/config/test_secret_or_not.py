"""What the model must read, and what it must not. Every secret here is made up."""

import json

import pytest

from sapwood.config.secrets import without_secrets
from sapwood.core.redaction import HIDDEN, redact, redact_error, redact_result
from sapwood.envs import live
from sapwood.train import evaluate
from tests.config.test_secrets import JUMBLE, loaded, stored
from tests.support.runs import files_of
from tests.support.server import serving

H = HIDDEN
HEX = "FAKE-0123456789abcdef"
WORDY = "FAKE-hunter2"
JWT = "eyJGQUtFIjoxfQ.eyJGQUtFIjoyfQ.FAKEsignature"
STATUSES = ("ok", "invalid", "tool_error")
ODD_NAMES = (
    "openaikey hftoken dbpass pgpass dbpwd weatherkey mysecret pass_phrase query_key data_key id_token "
    "secret_id sk page_token"
)


@pytest.mark.parametrize("value", [HEX, WORDY])
@pytest.mark.parametrize("name", ODD_NAMES.split())
def test_a_secret_under_an_odd_name_is_in_no_recipe_and_no_error(name, value):
    assert stored(name, value) == H
    assert redact_error(f"refused {value}") == f"refused {H}"
    assert redact_result(f"refused {value}", "tool_error") == f"refused {H}"
    assert redact_result(f"Error: 401 for {value}", "ok") == f"Error: 401 for {H}"


@pytest.mark.parametrize("name", ["openai", "hf", "access", "weather", "thing"])
def test_a_generated_value_is_hidden_in_the_recipe_under_any_name(name):
    assert stored(name, HEX) == H


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("login", "me:{}"),
        ("user", "me@x.test:{}"),
        ("proxy", "me:{}@proxy"),
        ("thing", "me:{}@proxy"),
        ("db", "me/{}@host:1521/x"),
        ("db", "me/{}@orcl"),
        ("thing", "jdbc:oracle:thin:me/{}@//host:1521/x"),
    ],
)
def test_the_password_of_a_login_is_hidden(name, form):
    assert stored(name, form.format(WORDY)) == form.format(H)
    assert stored(name, form.format(H)) == form.format(H)
    assert redact(f"for {WORDY}") == f"for {H}"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("finish_token", "TASK_COMPLETE"),
        ("submit_token", "###DONE###"),
        ("pass_marker", "ALL_TESTS_PASSED"),
        ("keys", ["item-001", "item-002"]),
        ("keys", {"red": "SKU-12345"}),
        ("license", "apache-2.0"),
        ("license", "CC-BY-4.0"),
        ("door_key", "brass-key-1"),
        ("sortkey", "created_at_2"),
        ("cookies", 1200),
        ("monkey", "Curious-GEORGE-1"),
        ("bypass", "cache-v2"),
        ("judge", "org/model@main"),
        ("image", "python:3.12@sha256:0123456789abcdef"),
        ("contact", "mailto:me@x.test"),
        ("dataset_id", "550e8400-e29b-41d4-a716-446655440000"),
        ("commit", "66c738c5d1f0a9b8e7d6"),
    ],
)
def test_an_ordinary_option_is_stored_and_shown_as_it_is(name, value):
    assert stored(name, value) == value
    for status in STATUSES:
        assert redact_result(f"Use {value}.", status) == f"Use {value}."


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("giveup_token", "GIVE_UP"),
        ("token", "TASK_COMPLETE"),
        ("chest_key", "gold-key-2"),
        ("secret", "apple"),
        ("pin", "4821"),
        ("sheet_id", JUMBLE),
    ],
)
def test_a_doubtful_option_reaches_the_model_but_not_the_recipe_or_a_log(name, value):
    assert stored(name, value) == H
    assert redact_error(f"Use {value}.") == f"Use {H}."
    for status in ("ok", "invalid"):
        assert redact_result(f"Use {value}.", status) == f"Use {value}."


def test_a_doubtful_value_is_also_hidden_in_other_options():
    options = without_secrets(loaded(weather_key="fake-key-12", url="https://x.test/fake-key-12")).env.options
    assert (options["weather_key"], options["url"]) == (H, f"https://x.test/{H}")


def test_a_password_that_a_prompt_gives_to_the_model_reaches_it():
    prompt = "Log in as the guest with password='Abc123!x'."
    assert "Abc123!x" not in stored("story", prompt)
    assert redact_result(prompt, "ok") == prompt


@pytest.mark.parametrize(
    "text",
    [
        "Missing key: 'user_id_123'",
        "unexpected token: 'foo'",
        "key=order_2024_001 not found",
        "KeyError: key='550e8400-e29b-41d4-a716-446655440000'",
        "Invalid pin: '1234'",
        "Wrong password: hunter22x. Try again",
        "Traceback (most recent call last):\n    token = 'abc'\n    max(d, key=d.get)",
        "AssertionError: assert check(password='Abc123!x') == True",
        "no such column: SELECT * FROM users WHERE password = 'abc'",
        f"No such sheet. See https://docs.test/d/{JUMBLE}/edit",
        "Next: https://x.test/items?page_token=a1b2c3d4e5f6a7b8&key=item-001",
        "Call https://x.test/v1?api_key=YOUR_API_KEY",
        "Set it to postgresql://user:password@localhost or postgres://postgres:postgres@db",
    ],
)
def test_an_ordinary_result_reaches_the_model(text, monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # it quotes the text, and variables are searched for secrets
    statuses = ["ok"] if "page_token" in text else STATUSES
    assert {redact_result(text, status) for status in statuses} == {text}


def test_a_token_that_a_task_hands_out_reaches_the_model():
    text = json.dumps({"access_token": JWT, "password": "Abc123!x"})
    assert redact_result(text, "ok") == text
    assert redact_result(f"Expired: {JWT}", "invalid", seen=[f"use {JWT}"]) == f"Expired: {JWT}"
    assert redact_result(f"Expired: {JWT}", "invalid") == f"Expired: {H}"


@pytest.mark.parametrize("status", STATUSES)
@pytest.mark.parametrize(
    "form",
    [
        "Connected to postgresql://me:{}@db/rooms",
        "Fetched https://x.test/v1?q=1&api_key={}",
        "Error: Max retries exceeded with url: /rooms?key={}",
        "Error: could not connect with host=db password={} user=me",
        "Request failed\nheaders={{'Authorization': 'Bearer {}'}}",
        '{{"error": "Incorrect API key provided: {}."}}',
        "row\n" * 100 + "ERROR me/{}@host:1521/x is down",
        "Command '['srv', '--token', '{}']' returned non-zero exit status 1.",
    ],
    ids=lambda form: form[-30:],
)
def test_a_result_loses_a_secret_that_no_recipe_names(form, status):
    assert redact_result(form.format(WORDY), status) == form.format(H)


SHOP = """
from sapwood import Task, ToolEnv, tool

class Shop(ToolEnv):
    accepts_text = True

    def __init__(self, finish_token: str, keys: list[str], chest_key: str, dbpass: str):
        self.results = [
            f"Known: {keys}, {chest_key}. Reply {finish_token} to end.",
            "Error: no route to postgresql://me:FAKE-db-Pw91@db; 401 for /v1?api_key=FAKE-0123456789abcdef",
            f"Logged in with {dbpass}",
        ]

    def tasks(self):
        return [Task(str(number), {}) for number in range(2)]

    def reset(self, task, seed):
        self.left = list(self.results)
        return "Look."

    @tool
    def look(self, name: str) -> str:
        '''Look.'''
        if not self.left:
            raise ValueError(f"Missing key: {name!r}, or unexpected token: 'foo-1'")
        return self.left.pop(0)

    def verify(self, task):
        return 1.0
"""


def test_the_model_reads_the_task_and_no_secret(tmp_path, caplog):
    live._warn_of_hidden_secret.cache_clear()
    (tmp_path / "shop.py").write_text(SHOP)
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('eval.split = "all"\nharness.tool_format = "line"\n')
    heard = []

    def reply(request):
        heard.append(json.dumps(request["messages"]))
        turns = sum(message["role"] == "assistant" for message in request["messages"])
        return "look user_id_123" if turns < 4 else "done"

    with serving(reply) as server:
        overrides = {
            "model.name": "any",
            "model.url": server.url,
            "rollout.isolation": "thread",
            "env.name": f"{tmp_path}/shop.py:Shop",
            "env.finish_token": "TASK_COMPLETE",
            "env.keys": ["item-001"],
            "env.chest_key": "gold-key-2",
            "env.dbpass": WORDY,
        }
        evaluate(recipe, out=tmp_path / "eval", overrides=overrides)
    for text in (max(heard, key=len), (tmp_path / "eval/episodes/model.jsonl").read_text()):
        assert "Known: ['item-001'], gold-key-2. Reply TASK_COMPLETE to end." in text
        assert "Missing key: 'user_id_123', or unexpected token: 'foo-1'" in text
        assert f"postgresql://me:{H}@db; 401 for /v1?api_key={H}" in text
    assert "FAKE" not in "".join(heard)
    assert caplog.text.count("An observation held a secret") == 1
    assert [name for name, content in files_of(tmp_path / "eval").items() if b"FAKE" in content] == []
