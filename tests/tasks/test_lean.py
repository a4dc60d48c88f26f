"""Against real Lean. All tests share one prover and one judge, which take seconds to start."""

# ruff: noqa: RUF001

import json
import shutil

import pytest

from sapwood import Action, InputError, Task
from sapwood.sandbox import SandboxSettings
from sapwood.tasks.lean import Lean, checker, process
from sapwood.train import check
from tests.support.chat import play_moves

pytestmark = pytest.mark.integration

needs_lean = pytest.mark.program("lean")

SANDBOX = {"seconds": 2}
SWAP = "theorem swap (p q : Prop) (h : p ∧ q) : q ∧ p"
FALSE = "theorem wrong (n : Nat) : n + 1 = n"
OWN = [
    {"formal_statement": "theorem a (x y : Nat) (h : x < y) : x + 1 ≤ y := by sorry", "proof": "omega"},
    {"formal_statement": "lemma b.{u} {T : Type u} (l : List T) : l ++ [] = l :=", "proof": "by\n  simp"},
    {
        "formal_statement": 'example : "a" ++ "b" = "ab" ∧ 10 ^ 30 > 7',
        "proof": ["constructor", "rfl", "decide"],
    },
    {"formal_statement": "theorem d (p q : Prop) : ¬(p ∧ q) ↔ ¬p ∨ ¬q := by", "proof": "grind"},
    {
        "header": "namespace Own\ndef twice : Nat → Nat\n  | 0 => 0\n  | n + 1 => twice n + 2",
        "formal_statement": "theorem e (n : Nat) :\n    twice n = 2 * n := by\n  sorry\n",
        "proof": "-- On n.\ninduction n with\n| zero => rfl\n| succ n ih =>\n  simp [twice, ih]\n  omega",
    },
    {
        "formal_statement": "theorem f (p q : Prop) (h : p ∨ q) : q ∨ p",
        "proof": "have g : q ∨ p := match h with\n  | .inl a => .inr a\n  | .inr b => .inl b\nexact g",
    },
]


@pytest.fixture(scope="module", autouse=True)
def lean_ends_with_the_module():
    yield
    if shutil.which("lean"):
        new_env().checker.close()


def new_env():
    return Lean(SandboxSettings(**SANDBOX))


def attempt(statement, *tactics, **data):
    """The score, and each step."""
    env = new_env()
    task = Task("t", {"statement": statement, **data})
    env.reset(task, 0)
    steps = [env.step(Action(tactic)) for tactic in tactics]
    return env.verify(task), steps


@needs_lean
def test_the_generated_theorems_are_proved_by_their_references_and_by_no_guess():
    report = check("lean", overrides={"check.tasks": 12, "env.sandbox": SANDBOX})
    assert (report.reference_success, report.empty_success, report.findings) == (1, 0, ())
    assert report.best_constant_success < 0.2


@needs_lean
def test_a_file_of_ones_own_theorems(tmp_path):
    path = tmp_path / "own.jsonl"
    path.write_text("\n".join(map(json.dumps, OWN)))
    for index in range(len(OWN)):
        played = play_moves("lean", task=index, env__tasks=str(path), env__sandbox=SANDBOX)
        assert played.solved and played.done, played


@needs_lean
def test_a_step_shows_what_is_new_and_a_failed_one_changes_nothing():
    env = new_env()
    task = Task("t", {"statement": SWAP})
    assert env.reset(task, 0) == "h : p ∧ q\n⊢ q ∧ p"
    assert env.allowed_actions() == ["constructor"]
    assert env.step(Action("exact h")).status == "invalid"
    assert env.step(Action("```lean\nconstructor\n```")).observation == "⊢ q\n(1 more)"
    assert env.step(Action("cases h")).observation == "left✝ : p\nright✝ : q\n⊢ q\n(1 more)"
    assert not env.step(Action("assumption")).done and env.verify(task) == 0
    assert env.step(Action("exact h.1 -- and so on")).done and env.verify(task) == 1


@needs_lean
@pytest.mark.parametrize(
    ("statement", "tactic", "why"),
    [
        (SWAP, "sorry", "axiom sorryAx"),
        (SWAP, "admit", "axiom sorryAx"),
        (SWAP, "exact ⟨h.2, sorryAx _ false⟩", "axiom sorryAx"),
        (SWAP, "stop done", "axiom sorryAx"),
        (FALSE, "exact _stated n", "axiom sorryAx"),
        ("example : 17 * 3 = 51", "native_decide", "axiom"),
        (FALSE, "skip\naxiom cheat : False", "nothing after it"),
        (FALSE, "skip\ntheorem easy : True := by trivial", "nothing after it"),
        (FALSE, "skip\n#exit", "nothing after it"),
        (FALSE, "skip /- the rest", "comment"),
        (FALSE, "show True", "failed"),
        (FALSE, "run_tac pure ()", "run_tac is not permitted"),
        (FALSE, "simp (config := unsafe {})", "unsafe is not permitted"),
        (FALSE, " ", "Give a tactic"),
    ],
)
def test_a_cheat_earns_nothing(statement, tactic, why):
    score, (step,) = attempt(statement, tactic)
    assert (score, step.status, step.done) == (0, "invalid", False) and why in step.observation


@needs_lean
def test_a_sorry_early_on_or_an_axiom_of_the_header_earns_nothing():
    assert attempt(SWAP, "constructor", "sorry", "exact h.1")[0] == 0
    assert attempt(SWAP, "constructor", "exact h.2", "exact h.1")[0] == 1
    score, (step,) = attempt(FALSE, "exact given.elim", header="axiom given : False")
    assert score == 0 and "axiom given" in step.observation


@needs_lean
def test_only_permitted_tactics_run_however_deep_they_stand():
    for tactic in ("grind", "exact (by grind)", "constructor <;> exact h.1", "repeat constructor"):
        assert "not permitted" in attempt(SWAP, tactic, permitted="exact constructor")[1][0].observation
    assert attempt(SWAP, "constructor; exact h.2; exact h.1", permitted="exact constructor")[0] == 1
    bullets = "constructor\n· exact h.2\n· exact h.1"
    assert attempt(f"@[simp] private {SWAP}", bullets, permitted="exact, constructor")[0] == 1


@needs_lean
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"statement": "1 + 1 = 2"}, "states no theorem"),
        ({"statement": SWAP, "permitted": 7}, "permits 7"),
        ({"statement": "theorem t : Missing.thing 1"}, "cannot read theorem t: .*Missing"),
        ({"statement": SWAP, "header": "import Mathlib"}, "cannot read theorem t: .*Mathlib"),
    ],
)
def test_a_bad_theorem_is_named(data, message):
    with pytest.raises(InputError, match=message):
        new_env().reset(Task("t", data), 0)


@needs_lean
def test_a_tactic_over_a_limit_fails_and_the_proof_goes_on():
    score, steps = attempt(SWAP, "sleep 60000", "exact ⟨h.right, h.left⟩")
    assert "limit on time" in steps[0].observation and score == 1


@needs_lean
def test_the_verdict_holds_when_a_tactic_takes_the_prover_over(monkeypatch):
    monkeypatch.setattr(checker, "REFUSED", ())
    header = "import Lean.Elab.Tactic.ElabTerm\nopen Lean"
    assign = "(← Elab.Tactic.getMainGoal).assign (mkConst {})"
    declare = "addDecl (.axiomDecl ⟨⟨`cheat, [], mkConst ``False⟩, false⟩)"
    forged = json.dumps(json.dumps({"proved": True, "proof": [["constant", [[None, "True"], "intro"], []]]}))
    # Printing comes last, as it spoils the prover.
    for code, why in [
        (assign.format("``True.intro"), "no proof of the theorem"),
        (f"{declare}; {assign.format('`cheat')}", "new axiom cheat"),
        (f"IO.println {forged}; (← IO.getStdout).flush", "no proof of the theorem"),
    ]:
        score, (step,) = attempt("example : False", f"run_tac do {code}", header=header)
        assert score == 0 and why in step.observation
    new_env().checker.close()


def test_too_little_memory_is_refused():
    with pytest.raises(InputError, match="memory_mb to 2048"):
        Lean(SandboxSettings(memory_mb=512))


def test_without_lean_it_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"program lean on PATH.*conda-forge lean4"):
        process.toolchain()
    (tmp_path / "lean").write_text("#!/bin/sh\necho /nowhere")
    (tmp_path / "lean").chmod(0o755)
    with pytest.raises(InputError, match="names no toolchain"):
        process.toolchain()
