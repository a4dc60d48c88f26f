"""The page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from sapwood import InputError
from sapwood.report import sample, view
from sapwood.runs.archive import Archive, Candidate, Round
from sapwood.stats.gate import Decision
from sapwood.train import train
from tests.support import vision
from tests.support.chat import ENVS
from tests.support.logs import SAMPLES, fake_rollouts, jsonl
from tests.support.optional import lacking
from tests.support.runs import at_step
from tests.support.vision import save_toy

NASTY = '</script><img src=x onerror="window.hacked=1"><!-- \x1b[31m $data \u202e'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        lacking("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of some logs. It may raise no error, and fetch nothing."""
    troubles = []
    page = browser.new_page(offline=True)
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or troubles.append(request.url))

    def show(*paths):
        page.goto(view(*paths, html=tmp_path / "page.html").as_uri())
        return page

    yield show
    page.close()
    assert troubles == []


def chats(path, rollouts):
    def row(rollout):
        messages = [{"role": "user", "content": rollout.prompt}]
        for move in rollout.moves:
            messages += [
                {"role": "assistant", "content": move.text},
                {"role": "tool", "content": move.result},
            ]
        facts = {"step": rollout.step, "task_id": rollout.task, "reward": rollout.reward}
        return {
            "messages": messages,
            "finish_reason": "length" if rollout.ending == "token_cap" else "stop",
            **facts,
        }

    path.write_text(jsonl(map(row, rollouts)))
    return path


def cut_late(rollout, _):
    return rollout.step > 15 and {"ending": "token_cap", "reward": 0.0}


def test_a_team_has_a_curve_for_each_role_and_its_turns_are_named(show, recipe, tmp_path):
    team = {"env.name": f"{ENVS.with_name('teams.py')}:Coins", "env.scale": 10, "steps": 2, "eval.tasks": 0}
    train(
        recipe,
        overrides=team | {"harness": {"allowed_actions": True, "max_turn_tokens": 8}},
        out=tmp_path / "run",
    )
    page = show(tmp_path / "run")
    assert page.locator("#roles .legend span:has(*)").all_inner_texts() == ["odd", "even"]
    assert page.locator("#roles [aria-label='Gradient norm'] .curve").count() == 2
    assert {note.split(" ")[0] for note in page.locator(".tree .reply small").all_inner_texts()} == {
        "odd",
        "even",
    }


def test_a_search_shows_its_lineage_even_before_it_has_a_run(show, tmp_path):
    decision = Decision("better", 0.4, (0.2, 0.6), 3)
    changes = {"pool.tasks": None, "layers": [{"kind": "note", "text": NASTY}]}
    won = Candidate(
        2, 0, NASTY, changes, "better", decision=decision, score=0.4, parent_score=0, adopted=True
    )
    rounds = [Round(0, 8, 0, ["plateau"], 0, 9, [Candidate(1, 0, "?", {}, "invalid", "No JSON."), won])]
    Archive(1, 0, rounds=[*rounds, Round(8, 8, 2, [], 1, 9, [])]).save(tmp_path)
    (tmp_path / "recipe.yaml").touch()
    page = show(tmp_path)
    text = page.inner_text("#lineage")
    for part in (
        "the recipe → candidate 2",
        "pool.tasks = null",
        "+40 points (+20 to +60)",
        "No JSON.",
        "onerror",
    ):
        assert part in text
    assert page.evaluate("window.hacked") is None


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_is_shown(name, show, tmp_path):
    log = tmp_path / name
    log.write_text(SAMPLES[name])
    page = show(log)
    assert page.locator("h1").inner_text() == name and page.locator("h2").first.inner_text() == "Findings"


def test_findings_lead_to_episodes_and_filters_narrow_them(show, tmp_path):
    page = show(chats(tmp_path / "a.jsonl", fake_rollouts(cut_late)))
    assert page.locator(".finding h3").first.inner_text() == "critical truncation harness · from step 16"
    assert page.locator(".chart").count() == page.locator(".chart .onset").count() > 2
    assert (page.locator(".shares polygon").count(), page.locator(".heat rect").count()) == (3, 96)
    listed = page.locator(".groups button")
    page.get_by_label("ending").select_option("token_cap")
    assert listed.count() == 9 * 4
    page.get_by_label("to step").fill("17")
    assert listed.count() == 2 * 4
    page.get_by_label("text").fill("SEARCH p65")
    assert listed.count() == 1
    page.locator(".finding .link").last.click()
    assert "a.jsonl:761" in page.locator(".leaf.cited").inner_text()
    page.locator(".heat rect").first.dispatch_event("click")
    assert listed.count() == 1


def test_a_group_is_a_tree_that_shows_shared_turns_once(show, tmp_path):
    rollouts = list(fake_rollouts(steps=1))[:8]
    page = show(chats(tmp_path / "a.jsonl", rollouts))
    replies = page.locator(".tree .reply span").all_inner_texts()
    assert sorted(replies) == sorted({move.text for rollout in rollouts for move in rollout.moves})
    assert page.locator(".tree .masked").all_inner_texts() == [
        rollouts[0].prompt,
        rollouts[0].moves[0].result,
    ]
    assert page.locator(".tree .leaf").count() == 8


def test_runs_are_overlaid(show, tmp_path):
    page = show(
        chats(tmp_path / "a.jsonl", fake_rollouts()), chats(tmp_path / "b.jsonl", fake_rollouts(cut_late))
    )
    assert (
        page.locator(".chart").first.locator(".curve").count() == 2 and not page.locator(".finding").count()
    )
    page.get_by_role("button", name="b.jsonl truncation").click()
    assert page.locator("h1").inner_text() == "b.jsonl" and page.locator(".finding").count()


def test_a_run_in_progress_is_shown_with_its_advantages(show, recipe, tmp_path):
    out = tmp_path / "run"
    train(recipe, out=out, on_step=at_step(2, lambda: shutil.copytree(out, tmp_path / "midway")))
    page = show(tmp_path / "midway")
    assert "2 steps" in page.inner_text("main") and page.locator(".reply.up").count()


def test_what_a_model_wrote_stays_text(show, tmp_path):
    row = {"prompt": NASTY, "completion": NASTY, "reward": 0, "task": NASTY, "answer": NASTY, NASTY: 0.0}
    log = tmp_path / "results.jsonl"
    log.write_text(jsonl([row] * 40))
    page = show(log)
    shown = NASTY.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
    assert page.locator(".reply span").inner_text() == shown and shown in page.inner_text("#findings")
    assert (page.locator("img").count(), page.evaluate("window.hacked")) == (0, None)


def test_a_large_log_keeps_whole_groups_from_all_its_steps(monkeypatch):
    monkeypatch.setattr(sample, "MAX_CHARACTERS", 200_000)
    kept = sample.EpisodeSample()
    for rollout in fake_rollouts(steps=200):
        kept.add(rollout)
    steps = [step for step, _ in kept.groups]
    assert {len(group) for group in kept.groups.values()} == {8} and 10 < len(steps) < 35
    assert min(steps) < 50 and max(steps) > 150


def test_only_an_earlier_page_is_replaced(tmp_path):
    log = tmp_path / "verl.log"
    log.write_text(SAMPLES["verl.log"])
    assert view(log, html=tmp_path / "a.html") == view(log, html=tmp_path / "a.html")
    with pytest.raises(InputError, match="no page of Sapwood's"):
        view(log, html=log)
    with pytest.raises(InputError, match="Cannot write"):
        view(log, html=log / "a.html")
    assert log.read_text() == SAMPLES["verl.log"]


def test_images_are_shown_where_the_model_saw_them(show, recipe, tmp_path):
    settings = {"model.name": str(save_toy("llava", tmp_path / "model")), "steps": 1}
    train(recipe, out=tmp_path / "run", overrides=settings | {"env.name": f"{vision.__file__}:Album"})
    widths = "images => images.map((image) => image.naturalWidth)"
    first, *others = show(tmp_path / "run").locator(".tree img").evaluate_all(widths)
    assert (first, set(others)) == (16, {32})
    shutil.rmtree(tmp_path / "run" / "images")
    assert "[an image] hello" in show(tmp_path / "run").locator(".tree").inner_text()
