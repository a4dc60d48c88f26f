"""Code scores in a worker as it would on the main thread of the process that listed its tasks."""

import asyncio
import textwrap
from types import SimpleNamespace

import pytest

from sapwood import Action, Task
from sapwood.config.settings import EnvSettings, RolloutSettings
from sapwood.envs.catalog import find_env
from sapwood.envs.pool import EnvPool
from sapwood.envs.rewards import Reply
from sapwood.envs.workers.fingerprint import env_digests
from tests.support.isolated import Plain
from tests.support.workers import play

HEADER = """
import asyncio, decimal, functools, random, sqlite3, threading, time, uuid
from sapwood import Task
from tests.support.isolated import Plain

def quietly(function):
    try:
        return function()
    except Exception:
        return 0.0
"""

DRAWN = """
    NUMBERS = {draw}

    class Mine(Plain):
        def tasks(self):
            return [Task(str(i), {{"i": i, "answer": number}}) for i, number in enumerate(NUMBERS)]

        def verify(self, task):
            return float(NUMBERS[task.data["i"]] == task.data["answer"])
"""


def written(tmp_path, code):
    file = tmp_path / f"{tmp_path.name}.py"
    file.write_text(HEADER + textwrap.dedent(code))
    return file


@pytest.mark.parametrize(
    ("draw", "is_repeated"),
    [("random.sample(range(10**9), 12)", True), ("[uuid.uuid4().hex for _ in range(12)]", False)],
)
def test_a_file_that_draws_its_data_is_scored_by_the_same_draw(draw, is_repeated, tmp_path, caplog):
    episodes = play("Mine", ["done"], file=written(tmp_path, DRAWN.format(draw=draw)))
    assert [episode.reward for episode in episodes] == [1] * 4
    assert ("its tasks differ" not in caplog.text) == is_repeated


UNREPEATABLE = """
    NAME = uuid.uuid4().hex

    class Mine(Plain):
        instructions = NAME

        def verify(self, task):
            if task.id == "0":
                return quietly(lambda: asyncio.get_event_loop() and 1.0)
            return quietly(asyncio.get_event_loop) or asyncio.run(asyncio.sleep(0, 1.0))
"""


def test_without_a_worker_a_call_that_needs_the_main_thread_is_not_scored(tmp_path):
    needs, copes = play("Mine", ["done"], count=2, file=written(tmp_path, UNREPEATABLE))
    assert needs.reward is None and "needs the main thread" in needs.failure.summary
    assert copes.reward == 1


def test_two_copies_are_compared_by_what_they_hold():
    def digests(words, reference="a"):
        env = Plain()
        env.reference = lambda task: [reference]
        node = SimpleNamespace(words=set(words), counts=dict.fromkeys(words, 1))
        node.itself = node
        return env_digests(env, [Task(str(word), {"node": node}) for word in words])

    assert digests([0, 8]) == digests([8, 0])
    assert digests([0, 8])["tasks"] != digests([0, 9])["tasks"]
    assert digests([0])["references"] != digests([0], "b")["references"]


ENVS = {
    "a connection of the module": """
        DB = sqlite3.connect(":memory:")

        class Mine(Plain):
            def verify(self, task):
                return quietly(lambda: DB.execute("SELECT ? = 2", [self.steps]).fetchone()[0])
    """,
    "a connection made at its first use": """
        connect = functools.cache(lambda: sqlite3.connect(":memory:"))

        class Mine(Plain):
            def verify(self, task):
                return quietly(lambda: connect().execute("SELECT 1").fetchone()[0])
    """,
    "a connection in an async method": """
        class Mine(Plain):
            def reset(self, task, seed):
                self.db = sqlite3.connect(":memory:")
                return "hello"

            async def verify(self, task):
                await asyncio.sleep(0)
                return quietly(lambda: self.db.execute("SELECT 1").fetchone()[0])
    """,
    "settings of the importing thread": """
        LOCAL = threading.local()
        LOCAL.digits = decimal.getcontext().prec = 50

        class Mine(Plain):
            def verify(self, task):
                return quietly(lambda: float(decimal.getcontext().prec == LOCAL.digits))
    """,
    "an error that names no thread": """
        class Mine(Plain):
            def step(self, action):
                assert self.steps == 0 or threading.current_thread() is threading.main_thread()
                return super().step(action)

            def verify(self, task):
                return float(self.steps == 2)
    """,
}


@pytest.mark.integration
@pytest.mark.parametrize("need", ENVS)
def test_an_environment_that_needs_the_main_thread_gets_it(need, tmp_path):
    episodes = play("Mine", file=written(tmp_path, ENVS[need]))
    assert [(episode.reward, episode.retried) for episode in episodes] == [(1, ())] * 4


REWARDS = """
    LOOP = asyncio.new_event_loop()

    def raises(reply):
        return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0.1, 1.0))

    def hides(reply):
        return quietly(lambda: raises(reply))

    def shares_a_loop(reply):
        return quietly(lambda: LOOP.run_until_complete(asyncio.sleep(0.1, 1.0)))

    def asserts(reply):
        assert threading.current_thread() is threading.main_thread()
        time.sleep(0.1)
        return 1.0

    rewards = [raises, hides, shares_a_loop, asserts]
"""


@pytest.mark.integration
def test_a_reward_function_that_waits_and_needs_the_main_thread_scores_every_reply(tmp_path):
    source = find_env(EnvSettings(name=f"{written(tmp_path, REWARDS)}:rewards"))
    reply = Reply(Task("0", {"question": "1 + 1?", "answer": "2"}), Action("2"))

    async def grade():
        pool = EnvPool(source, RolloutSettings(retries=0))
        try:
            return await pool.grader.grade([reply] * 8)
        finally:
            await pool.close()

    scores = asyncio.run(grade())
    assert [(score.success or 0) + sum(score.shaping.values()) for score in scores] == [4] * 8
