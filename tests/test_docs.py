"""The examples in the docs run, and the references are complete."""

import importlib
import inspect
import json
import re
import shlex
from dataclasses import fields
from functools import reduce
from pathlib import Path

import pytest
import typer
from pydantic import TypeAdapter

from benchmarks.doctor import scoring
from benchmarks.heal.__main__ import load as healing_outcomes
from benchmarks.heal.scoring import table as healing_table
from benchmarks.real_job import report as real_job
from benchmarks.study.report import finished, table
from benchmarks.study.running import load
from benchmarks.study.studies import STUDIES
from benchmarks.worlds import __main__ as attribution
from sapwood.cli.app import app
from sapwood.config.algorithms import PRESETS, AlgorithmSettings
from sapwood.config.files import parse_assignment
from sapwood.config.listings import Listing, Timing
from sapwood.config.loader import recipe_keys
from sapwood.config.settings import Recipe
from sapwood.doctor import Diagnosis, Finding, NotChecked
from sapwood.envs.catalog import BUILTIN
from sapwood.evolve import Confirmation, Evolution, Healing
from sapwood.forge import Dropped, ForgeReport
from sapwood.tasks.browser.installed import PROGRAMS
from sapwood.train import CheckReport, EvalReport, Memory, Summary, check, train
from tests.support.optional import need_one_of
from tests.support.parts import PARTS
from tests.support.runs import metrics_of
from tests.test_public_api import PUBLIC

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
TEXT = {page.stem: page.read_text() for page in PAGES}
COMMANDS = typer.main.get_command(app).commands
RESULTS = {
    "list": [Listing, Timing],
    "check": [CheckReport],
    "train": [Summary, Healing, Memory],
    "eval": [EvalReport],
    "doctor": [Diagnosis, Finding, NotChecked, Confirmation],
    "evolve": [Evolution],
    "forge": [ForgeReport, Dropped],
}
NEEDS = {"browser": PROGRAMS, "lean": ["lean"]}
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)


def section(page, heading):
    return TEXT[page].split(f"\n## {heading}\n")[1].partition("\n## ")[0]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def documented_keys():
    """Each with the text of its default. A key without a section is the algorithm's, but in recipes.md."""
    for page, text in TEXT.items():
        for rows in re.findall(r"^\| Key \| Default.*\n(?:\|.*\n)+", text, re.M):
            for names, default in re.findall(r"^\| (`.*?) \|(.*?)\|", rows, re.M):
                for key in re.findall(r"`([\w.]+)`", names):
                    yield key if "." in key or page == "recipes" else f"algorithm.{key}", default.strip()


def run_command(line, model):
    """As written, but on a model that needs no download, and for one short step."""
    arguments = shlex.split(line, comments=True)[1:]
    quick = [f"model.name={model}", "steps=1", "eval.tasks=2", "algorithm.tasks_per_step=1"]
    own = {"list": [], "doctor": [], "view": [], "check": ["check.tasks=30"]}
    own["evolve"] = [
        *quick,
        "harness.max_turn_tokens=4",
        "evolve.tasks=1",
        "evolve.pairs=2",
        "evolve.rounds=1",
        "evolve.ranking_tasks=4",
    ]
    if "hsi" in arguments:  # an untrained model solves too little of BabyAI
        own["evolve"] += ["evolve.candidates=1", "harness.max_turns=2", f"env.name={PARTS}:Picky"]
    quick = own.get(arguments[0], [*quick, "harness.max_turn_tokens=4"])
    arguments += [part for setting in quick for part in ("--set", setting)]
    arguments = [part.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)) for part in arguments]
    assert app(arguments, standalone_mode=False) in (
        None,
        0,
        arguments[0] == "doctor" or "--heal" in arguments,
    ), line


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name)
def test_a_pages_examples_run_in_order(page, toy_model, tmp_path, monkeypatch):
    if page.stem in NEEDS:
        need_one_of(*NEEDS[page.stem])
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    ran = 0
    for language, code in BLOCK.findall(page.read_text()):
        if file := re.match(r"# (\S+\.(?:py|toml|yaml))\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code.replace('"tiny"', repr(str(toy_model))), {})  # which needs no warm start
            ran += 1
        elif language == "bash":
            for line in re.findall(r"^sapwood .*", code.replace("\\\n", ""), re.M):
                run_command(line, toy_model)
                ran += 1
    assert ran


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)", BLOCK.sub("", page.read_text()))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in section("README", "Manual")] == []


def test_the_doctor_says_of_the_example_what_the_page_shows(capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    app(["doctor", "examples/trl_log"], standalone_mode=False)
    said, shown = capsys.readouterr().out, dict(BLOCK.findall(TEXT["diagnosing"]))["text"]
    assert [part for part in shown.split("...\n") if part not in said] == []


def test_the_table_of_commands_has_each_ones_flags():
    rows = re.findall(r"^\| \[`(\w+).*\|(.*)\|$", TEXT["commands"].partition("\n## ")[0], re.M)
    flags = {
        name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
        for name, command in COMMANDS.items()
    }
    assert {name: set(re.findall(r"`(.*?)`", listed)) for name, listed in rows} == flags
    explained = re.findall(r"^\| `(--[\w-]+)", section("commands", "Flags"), re.M)
    assert set(explained) == set().union(*flags.values())


@pytest.mark.parametrize("command", RESULTS)
def test_every_key_of_a_result_is_explained(command):
    keys = {field.name for result in RESULTS[command] for field in fields(result)}
    keys -= {"summary", "diagnosis"}  # --json has their keys in their place
    assert keys - set(re.findall(r"`(\w+)`", section("commands", command))) == set()


@pytest.mark.parametrize("package", PUBLIC)
def test_the_reference_has_every_public_name_with_its_parameters(package):
    module = importlib.import_module(package)
    rows = re.findall(r"^\| `(\w+)(?:\((.*?)\))?` \|", section("api", package), re.M)
    assert sorted(name for name, _ in rows) == sorted(module.__all__)
    for name, written in rows:
        if written or inspect.isfunction(getattr(module, name)):
            parameters = inspect.signature(getattr(module, name)).parameters.values()
            named = [one.name for one in parameters if one.kind != one.POSITIONAL_ONLY]
            assert re.findall(r"\w+", written) == [one for one in named if not one.startswith("_")], name


def test_every_environment_is_listed():
    assert [name for name in BUILTIN if f"`{name}`" not in TEXT["environments"].partition("\n## ")[0]] == []


@pytest.mark.parametrize("example", ["env_class", "reward_function", "team", "tools"])
def test_an_example_is_sound(example):
    report = check(ROOT / "examples" / example / "recipe.toml")
    assert (report.reference_success, report.findings) == (1, ())


def test_the_tables_of_keys_are_the_recipes():
    assert sorted([*(key for key, _ in documented_keys()), "stages"]) == sorted(recipe_keys())


def test_a_default_that_is_a_plain_value_is_the_recipes():
    recipe = Recipe(model={"name": "any"}, env={"name": "any"})
    plain = {key: text for key, text in documented_keys() if re.fullmatch(r"\d+(\.\d+)?|true|false", text)}
    actual = {key: reduce(getattr, key.split("."), recipe) for key in plain}
    assert {key: json.loads(text) for key, text in plain.items()} == actual


@pytest.mark.parametrize("name", PRESETS)
def test_the_table_of_names_is_the_presets(name):
    _, plan, credit, loss, others = re.search(
        rf"^\| (`{name}`) \| (\w+) \| (\w+) \| (\w+) \|(.*)\|", TEXT["methods"], re.M
    ).groups()
    options = dict(map(parse_assignment, re.findall(r"`(.*?)`", others)))
    written = AlgorithmSettings(plan=plan, credit=credit, loss=loss, **options)
    assert written.model_copy(update={"name": name}) == AlgorithmSettings(name=name)


@pytest.mark.parametrize("name", STUDIES)
def test_a_studys_table_is_made_from_its_results(name):
    study, results = STUDIES[name], load(ROOT / "benchmarks" / "results" / f"{name}.json")
    assert (table(study, results) if finished(study, results) else f"`{name}` has not been run") in TEXT[
        "studies"
    ]


def test_the_doctors_table_is_made_from_its_results():
    runs = json.loads((ROOT / "benchmarks" / "results" / "doctor.json").read_text())["runs"]
    verdicts = TypeAdapter(list[scoring.Verdict]).validate_python(runs)
    assert scoring.table(verdicts) in TEXT["measurements"]


def test_the_tables_of_gsm8k_are_made_from_its_results():
    results = json.loads((ROOT / "benchmarks" / "results" / "real-job.json").read_text())
    for text in (real_job.rewards_table(results), real_job.times_table(results), real_job.timing(results)):
        assert text in TEXT["measurements"]


def test_the_table_of_healing_is_made_from_its_results():
    assert healing_table(healing_outcomes()) in TEXT["measurements"]


def test_the_table_of_attribution_is_made_from_its_results():
    assert attribution.table(attribution.load()) in TEXT["measurements"]


def test_every_metric_is_explained(recipe, tmp_path):
    every_kind = {"name": "spa", "auxiliary": "transitions", "auxiliary_every": 1, "staleness": 1}
    train(recipe, out=tmp_path / "run", overrides={"steps": 1, "algorithm": every_kind})
    text = TEXT["run-folder"]
    keys = metrics_of(tmp_path / "run")[0]
    assert [key for key in keys if not re.search(rf"`({key}|{key.partition('/')[0]}/[A-Z]+)`", text)] == []
