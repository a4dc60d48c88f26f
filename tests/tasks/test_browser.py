"""MiniWoB++'s own pages, in a real Chromium."""

import asyncio
import contextlib
import re
import socket
import subprocess
import sys

import psutil
import pytest

from sapwood import Action, InputError, Task, ToolCall
from sapwood.config.settings import EnvSettings
from sapwood.core.errors import RunError
from sapwood.envs.catalog import find_env
from sapwood.envs.datasets.task_set import load_tasks
from sapwood.envs.scripted import as_action
from sapwood.runs.folder import RunFolder
from sapwood.tasks.browser import Browser, pool
from sapwood.tasks.browser.installed import PROGRAMS
from sapwood.tasks.browser.pool import POOL
from sapwood.tasks.browser.solutions import SOLVERS, solution
from sapwood.train import train
from tests.support.optional import need_one_of

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module", autouse=True)
def chromium():
    need_one_of(*PROGRAMS)
    yield
    asyncio.run(Browser().close())


class Player:
    def __init__(self, page, seed, observe):
        self.env = Browser(page, observe)
        self.task = Task("task", {"seed": seed})
        self.opening = asyncio.run(self.env.reset(self.task, 0))

    def __call__(self, *moves):
        return [asyncio.run(self.env.step(as_action(move, self.env))) for move in moves][-1]

    @property
    def score(self):
        return self.env.verify(self.task)

    def run(self, script):
        return POOL.submit(self.env.tab._page.evaluate(script)).result()

    def close(self):
        asyncio.run(self.env.close())


@pytest.fixture
def play():
    with contextlib.ExitStack() as stack:
        yield lambda page, seed=1, observe="text": stack.enter_context(
            contextlib.closing(Player(page, seed, observe))
        )


def processes(parent=None):
    """Those that this one started for its browsers: Playwright's drivers, and all below them."""
    drivers = [
        child for child in (parent or psutil.Process()).children() if "run-driver" in command_line(child)
    ]
    return [process for driver in drivers for process in (driver, *driver.children(recursive=True))]


def command_line(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def kill(kind):
    marks = {"driver": "run-driver", "browser": "^(?!.*--type=).*--remote-debugging", "renderer": "=renderer"}
    victims = [process for process in processes() if re.search(marks[kind], command_line(process))]
    for process in victims:
        with contextlib.suppress(psutil.NoSuchProcess):  # it went with its parent
            process.kill()
    return victims


def survivors(started):
    """A zombie has no command line."""
    for _ in range(200):
        started = [process for process in started if command_line(process)]
        if not started:
            break
        psutil.wait_procs(started, timeout=0.1)
    return started


@pytest.mark.parametrize("page", SOLVERS)
def test_a_reference_solves_its_page_and_stopping_short_does_not(play, page):
    player = play(page)
    *earlier, last = solution(page, player.env.tab.view, by_point=False)
    allowed = player.env.allowed_actions()
    assert page == "enter-text-2" or as_action(last, player.env).calls[0] in allowed
    assert not any(player(move).done for move in earlier) and player.score.success == 0
    assert player(last).done and player.score.success == 1


def test_a_page_reads_as_text_and_gives_its_own_verdict(play):
    player = play("click-checkboxes-transfer")
    boxes = "[checkbox SaIGD #1]\n[checkbox kQHh8j #2]\n[checkbox oB #3]\n[button Submit #4]"
    assert player.opening == f"Select nothing and click Submit.\n{boxes}"
    assert player("click #2").observation == [boxes.replace("#2", "#2 (checked)")]
    calls = (ToolCall("click", {"target": "4"}), ToolCall("click", {"target": "2"}))
    assert asyncio.run(player.env.step(Action("", calls))).done
    assert (player.score.success, player.score.shaping) == (0, {"partial": pytest.approx(1 / 3)})


@pytest.mark.parametrize(
    ("page", "moves"),
    [
        ("use-autocomplete", ["type 1 Central African", "press ArrowDown", "press Enter", "click 2"]),
        ("use-spinner", [*["click 3"] * 6, "press ArrowDown", "click 4"]),
        ("email-inbox-delete", ["click 2"]),
        ("button-delay", ["click 1", "click 2"]),
    ],
)
def test_keys_icons_and_timers_work(play, page, moves):
    player = play(page)
    assert player(*moves).done and player.score.success == 1


def test_only_actions_move_the_clock_and_it_ends_no_episode(play):
    player = play("enter-text")
    before = player.run("Date.now()")
    player(*["click 1"] * 11)  # the page allows ten seconds
    assert player.run("new Date().getTime()") - before == 11_000
    assert player("type 1 Jerald", "click 2").done and player.score.success == 1


def test_screenshots_show_what_points_do(play):
    player = play("click-option", observe="screenshot")
    image, goal = player.opening
    assert (image.width, image.height, goal) == (160, 210, "Select GDKkQ and click Submit.")
    assert play("click-option", observe="screenshot").opening[0] == image
    tick, submit = solution("click-option", player.env.tab.view, by_point=True)
    step = player(tick)
    assert step.observation == [""] and len(step.images) == 1 and step.images[0] != image
    assert player(submit).done and player.score.success == 1


def test_bad_actions_are_answered_and_change_nothing(play):
    form = play("enter-text")
    choice = play("choose-list")
    for player, move, answer in [
        (form, "click 9", "There is no #9."),
        (form, "click 1); core.endEpisode(1", "A target is"),
        (form, "click 160,0", "160 wide"),
        (form, "type 2 Jerald", "takes no text"),
        (form, "type 1 <img src=x onerror=core.endEpisode(1)>", "without <"),
        (form, f"type 1 {'x' * 501}", "up to 500"),
        (form, "select 1 Jerald", "is no list"),
        (form, "press Control+v", "Press one of"),
        (choice, "select 1 Bobin", "Did you mean Bobine?"),
        (choice, "click 1", "Use select"),
    ]:
        step = player(move)
        assert (step.status, step.done) == ("invalid", False) and answer in step.observation[0]
    assert "#1]" in form("type 1 x", "type 1").observation[0]
    assert "core.endEpisode(1)" in form("type 1 '); core.endEpisode(1); ('").observation[0]


def test_markup_runs_no_script_and_a_page_reaches_no_server(play):
    player = play("enter-text")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        markup = f'<img src={url} onerror="core.endEpisode(1)"><a href={url}>away</a>'
        player.run(f"document.getElementById('form').insertAdjacentHTML('beforeend', '{markup}')")
        assert "[link away #3]" in player("click 1").observation[0]
        assert "[link away #3]" in player("click 3").observation[0] and player.score.success == 0
        with pytest.raises(Exception, match="net::ERR_"):  # even without the page's own guards
            POOL.submit(player.env.tab._page.goto(url)).result()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_no_opening_is_in_two_splits_or_is_an_example():
    def openings(tasks):
        return {task.data["opening"] for task in tasks}

    tasks = load_tasks(find_env(EnvSettings(name="browser", page="enter-text", seeds=20)))
    splits = [openings(tasks.split(name)) for name in ("train", "dev", "validation", "test")]
    assert len(openings(tasks.tasks)) < len(tasks.tasks) == 18  # some seeds make the same problem
    assert sum(map(len, splits)) == len(openings(tasks.tasks)) and splits[0] and splits[-1]
    assert not openings(tasks.examples()) & openings(tasks.tasks)


def test_pages_are_shared_out_and_used_again(play, monkeypatch):
    monkeypatch.setattr(pool, "PAGES_PER_BROWSER", 2)
    first, second, third = (play("enter-text").env.tab for _ in range(3))
    assert first._browser is second._browser is not third._browser
    asyncio.run(first.aclose())
    assert play("click-link").env.tab._page is first._page


@pytest.mark.parametrize("victim", ["renderer", "browser", "driver"])
def test_a_death_is_an_outage_and_the_next_episode_plays(play, victim):
    player = play("enter-text")
    idle = play("enter-text")
    idle.close()
    started = processes()
    kill(victim)
    with pytest.raises(RunError, match="Chromium failed"):
        player("click 1")
    again = play("enter-text")
    assert again("type 1 Jerald", "click 2").done and again.score.success == 1
    player.close()
    asyncio.run(Browser().close())
    assert not survivors(started)


def test_a_page_that_hangs_holds_up_no_later_episode(play):
    player = play("enter-text")
    player.run("document.onmousedown = () => { for (;;); }; 0")
    started = processes()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(player.env.step(as_action("click 1", player.env)), 0.2))
    player.close()
    assert play("enter-text")("type 1 Jerald", "click 2").done
    assert not survivors(started)


def test_a_run_survives_a_killed_browser_and_leaves_none(toy_model, tmp_path, monkeypatch):
    step = Browser.step
    started = set()
    killed = []

    async def fatal(self, action):
        started.update(processes())
        if not killed:
            killed.extend(kill("browser"))
        return await step(self, action)

    def arm(report):
        monkeypatch.setattr(Browser, "step", fatal)

    asyncio.run(Browser().close())
    settings = {"model.name": str(toy_model), "env.page": "enter-text", "env.seeds": 20, "steps": 2}
    sizes = {
        "eval.tasks": 1,
        "harness.max_turns": 2,
        "algorithm.tasks_per_step": 1,
        "algorithm.group_size": 2,
    }
    train("browser", out=tmp_path / "run", overrides=settings | sizes, on_step=arm)
    episodes = RunFolder(tmp_path / "run").episodes(2)
    assert len(episodes) == 2 and all(episode.score for episode in episodes)
    assert {failure.part for episode in episodes for failure in episode.retried} == {"state"}
    assert not processes() and not survivors(started)


def test_no_browser_outlives_a_killed_trainer():
    script = (
        "import asyncio, sys; from sapwood import Task; from sapwood.tasks.browser import Browser\n"
        "asyncio.run(Browser().reset(Task('', {'seed': 0}), 0)); print(flush=True); sys.stdin.read()"
    )
    with psutil.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as trainer:
        trainer.stdout.readline()
        started = processes(trainer)
        trainer.kill()
    assert started and not survivors(started)


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(InputError, match=r"Did you mean click-button\?"):
        Browser("click-buton")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="apt-get install chromium"):
        Browser()
