"""Dr. MAS, MAGRPO, SPIRAL, SpyRL, Absolute Zero and Faraday: their mathematics, games and plans."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.study.poker import exploitability, strategy_of
from sapwood import Action, InputError, RunError, Score, Task
from sapwood.adapters.textarena import TextArena
from sapwood.algorithms.method import Method
from sapwood.config.loader import load_recipe
from sapwood.config.stages import stages_of
from sapwood.core.episode import Branch, Group
from sapwood.core.players import groups_for_credit
from sapwood.methods.absolute_zero import within_batch
from sapwood.methods.dr_mas import dr_mas
from sapwood.methods.magrpo import magrpo
from sapwood.methods.spiral import RoleBaselines
from sapwood.methods.spyrl import SpyAdvantages
from sapwood.rollout.table import Table
from sapwood.runs.folder import RunFolder
from sapwood.runtime.lifecycle import open_run
from sapwood.runtime.models import open_agent
from sapwood.sandbox import Sandbox
from sapwood.tasks.kuhn import CARDS, CHOICES, OPPONENTS, Kuhn
from sapwood.tasks.programs import Programs
from sapwood.tasks.programs.puzzles import Puzzle, read_puzzle, results_of
from sapwood.tasks.spy import Spy, performing_rewards
from sapwood.train import check, train
from tests.support.chat import ENVS, episode_of, play_moves
from tests.support.runs import metrics_of
from tests.support.server import serving
from tests.support.vectors import near, vectors


def acting(reward, *roles, id="e", **changes):
    """A team's episode with one reward, in which `roles` take a turn each."""
    episode = episode_of(reward, id=id, replies=[(5,)] * len(roles))
    turns = tuple(replace(turn, role=role) for turn, role in zip(episode.turns, roles, strict=True))
    return replace(episode, turns=turns, **changes)


@vectors("dr_mas")
def test_dr_mas(inputs, expected):
    rows = list(zip(inputs["episode"], inputs["role"], inputs["rewards"], strict=True))
    episodes = []
    for number, own in itertools.groupby(rows, lambda row: row[0]):
        _, roles, rewards = zip(*own, strict=True)
        episodes.append(acting(rewards[0], *roles, id=str(number)))
    groups = groups_for_credit([Group("q", tuple(episodes))], per_role=True)
    credited = dr_mas(groups, divide_by_std=True, singleton=inputs["singleton"], invalid_penalty=0.1)
    given = {entry.episode.id: iter(entry.token_advantages) for entry in credited}
    assert [next(given[f"{number}/{role}"]) for number, role, _ in rows] == near(expected["advantages"])


def test_dr_mas_charges_an_invalid_action_to_its_own_turn():
    episode = acting(1.0, "a", "a")
    episode = replace(episode, turns=(episode.turns[0], replace(episode.turns[1], status="invalid")))
    (entry,) = dr_mas([Group("g", (episode,))], divide_by_std=False, singleton="zero", invalid_penalty=0.1)
    assert entry.token_advantages == near([0.05, -0.05])


@vectors("spiral_role_baseline")
def test_spiral_keeps_a_baseline_for_each_game_and_seat(inputs, expected):
    rule, advantages = RoleBaselines(), []
    for reward in inputs["rewards"]:
        games = (acting(reward, "first"), acting(7, "second"), acting(-3, "first", env="other"))
        entry, *_ = rule([Group("g", games)], baseline_decay=inputs["decay"], per_role=True)
        advantages.append(entry.advantage)
    assert advantages == near(expected["advantages"])
    assert rule.baselines["/first"] == near(expected["final_baseline"])


def test_magrpo_compares_the_returns_of_siblings_and_trains_each_node_once():
    def leaf(name, first, second, parent=None):
        episode = acting(0, "a", "a", id=name, branch=parent and Branch(parent, 1, parent))
        turns = (replace(t, shaping={"r": r}) for t, r in zip(episode.turns, (first, second), strict=True))
        return replace(episode, turns=tuple(turns))

    leaves = (leaf("a", 1, 4), leaf("b", 0, 1), leaf("c", 1, 0, "a"), leaf("d", 0, 1, "b"))
    # The first actions return 1 + 0.9 * 2 and 0 + 0.9 * 1.
    given = [entry.token_advantages for entry in magrpo([Group("g", leaves)], gamma=0.9)]
    assert given == [near(entry) for entry in ([0.95, 2], [-0.95, 0], [0, -2], [0, 0])]
    unforked = [entry.token_advantages for entry in magrpo([Group("g", leaves[:2])], gamma=0.5)]
    assert unforked == [near([1.25, 1.25]), near([-1.25, -1.25])]
    assert [entry.episode.id for entry in magrpo([Group("g", leaves[1:])], gamma=1)] == ["b", "d"]


def test_batch_whitens_each_role_over_all_tasks():
    groups = [Group(str(n), (acting(n, "a"), acting(10 * n + 5, "b"))) for n in range(3)]
    assert [entry.advantage for entry in within_batch(groups, divide_by_std=True, per_role=True)] == near(
        [-1, -1, 0, 0, 1, 1]
    )


def test_spyrl_normalises_votes_in_their_group_and_performances_by_their_roles_past():
    game = (acting(-0.4, "spy"), acting(0.1, "civilian"), acting(1, "detector"), acting(0, "detector"))
    for per_role, second in ((True, [-0.36, 0.09]), (False, [-0.4, 0.1])):
        rule = SpyAdvantages()
        rounds = [
            [e.advantage for e in rule([Group("g", game)], baseline_decay=0.9, per_role=per_role)]
            for _ in "12"
        ]
        assert rounds == [near([0.707106, -0.707106, -0.4, 0.1]), near([0.707106, -0.707106, *second])]


def test_performing_rewards_add_up_to_nothing_and_fall_with_votes():
    assert performing_rewards({1: 3, 2: 2, 3: 0, 4: 0, 5: 0}, 1) == near(
        {1: -0.25, 2: -0.0875} | dict.fromkeys((3, 4, 5), 0.1125)
    )
    rng = random.Random(0)
    for _ in range(50):
        votes, player = {n: rng.randrange(4) for n in range(1, rng.randint(4, 9))}, rng.randint(1, 3)
        rewards = performing_rewards(votes, 2)
        assert sum(rewards.values()) == near(0)
        assert performing_rewards(votes | {player: votes[player] + 1}, 2)[player] < rewards[player]


def finish(env, task, seed, reply):
    """Play to the end without a harness."""
    env.reset(task, seed)
    asks = []
    while env.unanswered:
        asks.append(env.unanswered[0])
        env.step(Action(reply(asks[-1])))
    return env.verify(task), asks


def test_kuhn_shows_a_player_only_its_own_card_and_pays_by_the_rules():
    task = Task("t", {"cards": ("Queen", "King")})
    lines = {"check check": -1, "check bet fold": -1, "check bet call": -2, "bet fold": 1, "bet call": -2}
    for line, payoff in lines.items():
        moves = iter(line.split())
        score, asks = finish(Kuhn(), task, 0, lambda _, moves=moves: next(moves))
        assert score.own == {"first": payoff, "second": -payoff} and score.success == (payoff + 2) / 4
        assert [("Queen" in ask.text, "King" in ask.text) for ask in asks] == [(1, 0), (0, 1), (1, 0)][
            : len(asks)
        ]
    assert play_moves("kuhn", ["check"]).score.own == {"first": 2, "second": -2}  # by forfeit
    score, asks = finish(
        Kuhn("bold"), replace(task, data=task.data | {"seat": "second"}), 0, lambda _: "call"
    )
    assert score.success == 1 and [ask.role for ask in asks] == ["second"]


def test_exploitability_has_its_known_values():
    assert [exploitability(OPPONENTS[name]) for name in ("equilibrium", "random", "bold")] == near(
        [0, 11 / 24, 1 / 3]
    )


def test_the_exact_strategy_is_the_one_that_was_sampled(tmp_path):
    settings = {
        "model.name": "tiny",
        "env.name": "kuhn",
        "steps": 1,
        "eval.tasks": 0,
        "algorithm.group_size": 4,
    }
    train("spiral", overrides=settings, out=tmp_path)
    folder = RunFolder(tmp_path)
    strategy, seen = strategy_of(folder), set()
    for episode in folder.episodes(1):
        for at, turn in enumerate(episode.turns):
            key = episode.task.data["cards"][at % 2], tuple(t.reply for t in episode.turns[:at])
            chance = strategy(*key) if turn.reply == CHOICES[key[1]][1][1] else 1 - strategy(*key)
            assert math.exp(turn.sampler_logprobs[0]) == pytest.approx(chance, abs=1e-4)
            seen.add(key)
    assert {card for card, _ in seen} == set(CARDS) and {history for _, history in seen} == set(CHOICES)


def test_textarena_plays_the_packages_game():
    moves = iter(["[0]", "[3]", "[1]", "[4]", "[2]"])
    score, asks = finish(TextArena(), Task("t", {"seed": 0}), 0, lambda _: next(moves))
    assert score.own == {"first": 1, "second": -1} and asks[-1].options == ("[2]", "[5]", "[6]", "[7]", "[8]")
    assert "You are Player 1" in asks[1].text and asks[-1].text.count("Current Board") == 1
    held_out = Task("t", {"seed": 0, "seat": "second"})
    outcomes = [finish(TextArena(), held_out, seed, lambda ask: ask.options[0]) for seed in range(20)]
    assert {ask.role for _, asks in outcomes for ask in asks} == {"second"}
    assert {score.success for score, _ in outcomes} >= {0, 1}
    _, asks = finish(TextArena(opponent="model"), held_out, 0, lambda ask: ask.options[0])
    assert [ask.role for ask in asks[:2]] == ["opponent", "second"]


def test_textarenas_luck_is_the_tasks_alone():
    def game(disturb):
        def reply(ask):
            disturb()
            return ask.options[0]

        return [ask.text for ask in finish(TextArena("KuhnPoker-v0"), Task("t", {"seed": 3}), 0, reply)[1]]

    state = random.getstate()
    quiet = game(lambda: None)
    assert random.getstate() == state and game(random.random) == quiet


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("TicTacToe", "Did you mean TicTacToe-v0"),
        ("Nim-v0", "lists no moves"),
        ("ThreePlayerTicTacToe-v0", "no game for two"),
    ],
)
def test_textarena_refuses_a_game_that_does_not_fit(name, message):
    with pytest.raises(InputError, match=message):
        list(TextArena(name).tasks())


@pytest.mark.parametrize("name", ["dr-mas", "magrpo", "spyrl", "absolute-zero", "faraday"])
def test_a_recipes_team_is_sound(name):
    report = check(name, overrides={"check.tasks": 2, "harness.examples": False})
    assert (report.reference_success, report.empty_success, report.ok) == (1, 0, True)


def test_the_spy_is_drawn_evenly_and_only_its_input_is_degraded():
    env, spies = Spy(degrade=f"{ENVS.with_name('teams.py')}:shouted", words=2), Counter()
    for seed in range(200):
        score, asks = finish(
            env, Task("t", {"input": "a b"}), seed, lambda ask: "2" if ask.options else "x\n2: y z"
        )
        (spy,) = (ask for ask in asks if ask.role == "spy")
        assert [ask.text for ask in asks[:5]] == ["A B" if ask is spy else "a b" for ask in asks[:5]]
        assert score.success == score.own.get("detector.4", 0) == (spy.seat == 2)
        spies[spy.seat] += 1
    assert min(spies[seat] for seat in range(1, 6)) > 25 and asks[-1].text.splitlines()[1] == "2: x 2:"
    assert env.roles["spy"] == env.roles["civilian"]


@pytest.mark.parametrize("text", ["one\ntwo\nthree\nfour\nfive", "一二三四五"])
def test_a_text_without_spaces_loses_only_its_share(text):
    _, asks = finish(Spy(mark=""), Task("t", {"input": text}), 0, lambda _: "1")
    assert 0.6 < next(len(ask.text) for ask in asks if ask.role == "spy") / len(text) < 0.9


def test_a_replica_from_a_csv_file_has_its_files_and_a_result_in_words(tmp_path):
    tasks = tmp_path / "t.csv"
    tasks.write_text('description,result,files,code\nWho?,Ada,"{""a.txt"": ""Ada""}",x\n')
    moves = ["instruct Show a.txt.", "print(open('a.txt').read())", "report Ada."]
    played = play_moves("replica", moves, env__tasks=str(tasks))
    assert played.exchanges[2].ask.text == "Ada" and played.solved


def planned(recipe, answer, steps, **overrides):
    """The groups and metrics of a plan's first steps. `answer` gets a request's first two texts."""
    with serving(lambda request: answer(*(m["content"] for m in request["messages"][:2]))) as seen:
        settings = {
            "model": {"name": "m", "url": seen.url},
            "harness.allowed_actions": False,
            "harness.examples": False,
        }
        loaded = load_recipe(recipe, settings | overrides)
        with (
            open_run(loaded) as run,
            open_agent(run, loaded.model) as agent,
        ):
            method = Method(stages_of(loaded)[0])
            results = []
            for step in range(1, steps + 1):
                table = Table(method.stage, run.datasets("train"), agent.runner, method.shaper, step)
                results.append((agent.run_until_complete(method.plan(table)), table.metrics))
            return results, method


def spying(hidden, finds):
    """Civilians write `a b`, and the spy `hidden`. `finds()` says whether a vote is right."""

    def answer(instructions, text):
        if "player" not in instructions:
            return hidden if "..." in text else "a b"
        return str(
            1
            + (text.splitlines().index(next(x for x in text.splitlines() if hidden in x)) + (not finds())) % 3
        )

    return answer


SPYING = {
    "env.players": 3,
    "algorithm": {"tasks_per_step": 1, "group_size": 1, "if_unfit": "stop", "probes": 8},
}


@pytest.mark.parametrize(
    ("hidden", "finds", "message"),
    [
        ("c d", False, "0% of votes found the spy"),
        ("c", True, "length of an output alone"),
        ("... d", True, "mark of an output alone"),
    ],
)
def test_spyrl_refuses_a_game_that_does_not_measure_the_task(hidden, finds, message):
    with pytest.raises(RunError, match=message) as raised:
        planned("spyrl", spying(hidden, lambda: finds), 1, **SPYING)
    assert str(raised.value).count("alone") == finds


def test_spyrl_trains_one_phase_at_a_time_and_changes_by_how_well_it_detects():
    votes = itertools.count(-8 * 3)  # the probes come first
    answer = spying("c d", lambda: not 4 * 3 <= next(votes) < 7 * 3)
    steps, _ = planned("spyrl", answer, 9, **SPYING, **{"algorithm.phase_steps": 2})
    trained = [{turn.role for turn in groups[0].episodes[0].turns if turn.weight} for groups, _ in steps]
    detect, perform = {"detector"}, {"spy", "civilian"}
    assert trained == [detect] * 2 + [perform] * 3 + [detect] * 3 + [perform]
    assert [steps[0][1][f"spy/by_{how}"] for how in ("votes", "length", "mark")] == near([1, 1 / 3, 1 / 3])


DOUBLE = "def f(x):\n    return x * 2"


@pytest.mark.parametrize(
    ("kind", "proposal", "answers", "own"),
    [
        (
            "deduction",
            f"```python\n{DOUBLE}\nprint(f(2))\n```",
            ["4", "4.0", "four", "5"],
            [0.75, 1, -0.5, -1, -0.5],
        ),
        (
            "abduction",
            "def f(x): return x * x\nf(2)",
            ["f(-2)", "f(2)", "f('a')", "2"],
            [0.5, 1, 1, -0.5, -1],
        ),
        (
            "induction",
            "f(1)\nf(2)\nf(3)",
            ["def f(y): return y + y", "def f(x): return 2", "def f(x):\n while 1: 0", "x"],
            [0.75, 1, -0.5, -0.5, -1],
        ),
        ("deduction", f"{DOUBLE}\nf(2)", ["4"] * 4, [-0.5, 1, 1, 1, 1]),
        ("deduction", f"{DOUBLE}\nf(2)", ["3"] * 4, [-0.5] * 5),
        ("deduction", "def f(x): return 1 / x\nf(0)", [], [-1]),
        ("deduction", "def f(x): return hash(x)\nf('a')", [], [-1]),
        ("deduction", "import time\ndef f(x): return 1\nf(0)", [], [-1]),
        ("induction", "f(1)", [], [-1]),
    ],
)
def test_absolute_zero_pays_for_puzzles_that_are_only_just_solved(kind, proposal, answers, own):
    env, replies = Programs(tries=4), iter([proposal, *answers])
    score, asks = finish(
        env, Task("t", {"kind": kind, "shown": [{"program": DOUBLE}]}), 0, lambda _: next(replies)
    )
    env.close()
    assert [score.own[ask.player] for ask in asks] == own
    assert kind != "induction" or not answers or asks[1].text == "f(1) == 2"


def test_a_program_cannot_spoil_the_results_of_others():
    harmful = "def f():\n    os = __import__('os')\n    os.kill(os.getppid(), 9)"
    with Sandbox() as box:
        calls = [(harmful, ""), (DOUBLE, "3"), ("def f(): print('[1]'); return 'x' * 999", "")]
        assert results_of(calls, box) == [None, "6", None]
    assert [read_puzzle(text) for text in ("f(" * 999, "f(y)", "\0", "f({[]})", f"f({'9' * 320}+1j)")] == [
        Puzzle()
    ] * 5


def test_proposers_are_shown_only_earlier_valid_proposals():
    numbers = itertools.count()

    def answer(instructions, text):
        return f"def f(x): return 6 // x\nf({next(numbers)})" if "new" in instructions else "1"

    steps, algorithm = planned("absolute-zero", answer, 2, **{"env.tries": 1, "algorithm.tasks_per_step": 3})
    first, second = (
        [entry for g in groups for entry in g.episodes[0].task.data["shown"]] for groups, _ in steps
    )
    assert {entry["inputs"] for entry in first} == {("[1, 2, 3]",)}
    assert {entry["inputs"] for entry in second} == {("[1, 2, 3]",), ("1",)}
    assert [metrics["proposals/kept"] for _, metrics in steps] == [2, 4]
    assert len(algorithm.state()["algorithm.plan"]["puzzles"]) == 4


def test_the_coder_mends_its_own_errors_and_sees_only_its_instructions():
    played = play_moves("replica", lambda moves: [moves[0], "print(", *moves[1:]], env__pays_success=False)
    asks = [exchange.ask for exchange in played.exchanges]
    assert [ask.role for ask in asks] == ["director", "coder", "coder", "director"]
    assert asks[1].text.startswith("Print") and "SyntaxError" in asks[2].text and asks[3].text.isdigit()
    assert played.score == Score(1.0, own={"director": 0, "coder": 0})


def test_faraday_learns_from_a_local_judge_that_is_held_to_the_format(toy_model, tmp_path):
    models = dict.fromkeys(("model.name", "roles.coder.model", "reward.judge"), str(toy_model))
    small = {
        "steps": 1,
        "eval.tasks": 0,
        "algorithm.tasks_per_step": 1,
        "algorithm.group_size": 2,
        "reward.draws": 2,
    }
    small |= {"harness": {"max_turns": 2, "examples": False}, "harness.max_turn_tokens": 2}
    train("faraday", overrides=models | small, out=tmp_path)
    (step,) = metrics_of(tmp_path)
    assert (
        0 < step["channel/rubric"] == step["role/director/reward"] < 1 and step["role/director/grad_norm"] > 0
    )
