"""The `math` verifier, on the kinds of answer that a comparison of formulas tends to get wrong."""

import random

import pytest

from sapwood import verifiers


def score(answer, expected):
    return verifiers.math(rf"So it is \boxed{{{answer}}}.", expected).success


SAME = [
    ("2^{-60}", "4^{-30}"),
    (r"\frac{1}{30!}", r"\frac{31}{31!}"),
    (r"1.6 \times 10^{-19}", r"16 \cdot 10^{-20}"),
    ("1.6e-19", r"1.6 \times 10^{-19}"),
    ("4.5e33", r"45 \times 10^{32}"),
    (r"\frac{\sqrt{2}}{10^{40}}", r"\frac{2}{10^{40} \sqrt{2}}"),
    (r"\sqrt{3 + 2\sqrt{2}}", r"1 + \sqrt{2}"),
    (r"\sin^2 x + \cos^2 x + x", "x + 1"),
    (r"\frac{1}{6}", "0.166667"),
    (r"\sqrt{2}", "1.414214"),
    ("1/3", "0.3333333"),
    (r"25\%", "25"),
    (r"n! + 1", "1+n!"),
    (r"22,\! 333,\! 444", "22333444"),
    (r"22{,}333{,}444", r"22\,333\,444"),
    (r"\$32,\! 348", "32 348"),
    (r"\frac{1}{10,\! 000}", "0.0001"),
    (r"12,\! 000\pi", r"12000 \pi"),
    (r"(1,\! 000, 2)", "(1000, 2)"),
    (r"1,\! 250 \text{ feet}", "1250"),
    ("2 < x < 7", "(2, 7)"),
    ("7 > x > 2", "2 < x < 7"),
    (r"x \le 5", r"(-\infty, 5]"),
    ("5 ≥ t", r"(-\infty, 5]"),
    ("x <= 5", r"x \in (-\infty, 5]"),
    (r"-\frac{1}{2} \leqslant x < \sqrt{2}", r"\left[-0.5, \sqrt{2}\right)"),
    (r"x < 1 \text{ or } x \ge 3", r"(-\infty, 1) \cup [3, \infty)"),
    (r"x > 1 \text{ and } x < 3", "(1, 3)"),
    (r"x = 0 \text{ or } 1 < x < 2", r"\{0\} \cup (1, 2)"),
    (r"x \neq 3", r"(-\infty, 3) \cup (3, \infty)"),
    (r"-\infty < x < 3", r"(-\infty, 3)"),
    (r"-a \le x \le a", "[-a, a]"),
    (r"\{x \mid -2 \le x < 1\}", "[-2, 1)"),
    ("x + y < 3", "3 > y + x"),
    ("5 m", "5"),
    (r"\frac \pi4 + 2", r"2 + \frac{\pi}{4}"),
    ("2 m", "2m"),
    ("52_8", "52"),
    (r"$\frac{1}{2}$", "0.5"),
    ("$1$, $2$", "2,1"),
    (r"m_{\max }=n^{2}-n", r"m_{\max} = n^{2} - n"),
    ("E_1 + 2E_2", "2 E_{2} + E_{1}"),
]
DIFFERENT = [
    (r"\frac{1}{30!}", r"\frac{1}{31!}"),
    ("2^{-60}", "2^{-61}"),
    ("10^{-3000}", "10^{-3001}"),
    ("2^{-60}", "0"),
    ("e^{-100}", "0.0"),
    ("e^{-100}", "-e^{-100}"),
    ("1 + 2^{-60}", "1 + 2^{-61}"),
    (r"1.6 \times 10^{-19}", r"3.2 \times 10^{-19}"),
    ("0.0000001", r"\frac{1}{5000000}"),
    ("1/1000001", "1/1000002"),
    ("123456.78", "123456.79"),
    ("2^{-60} x", "2^{-61} x"),
    ("2^{-60} i", "2^{-61} i"),
    ("p = 2^{-60}", "2^{-61}"),
    ("p = 2^{-60}", "p = 2^{-61}"),
    ("(2^{-60}, 2^{-61}, 1)", "(2^{-61}, 2^{-60}, 1)"),
    (r"\{1, 2^{-60}\}", r"\{2^{-61}, 1\}"),
    ("[2^{-60}, 1]", "[2^{-61}, 1]"),
    ("x < 2^{-60}", "x < 2^{-61}"),
    (r"\begin{pmatrix} 2^{-60} \\ 1 \end{pmatrix}", r"\begin{pmatrix} 2^{-61} \\ 1 \end{pmatrix}"),
    (r"22,\! 333,\! 444", r"22,\! 333,\! 445"),
    (r"22,\! 333,\! 444", "444"),
    (r"22,\! 333,\! 444", "22"),
    ("22, 333", "22333"),
    ("x < 5", r"(-\infty, 5]"),
    ("x < 3", "3"),
    ("x >= 3", "3"),
    ("3 ≤ x", "3"),
    (r"x \ne 3", "3"),
    ("2 < x < 7", "7"),
    ("2 < x < 7", "2, 7"),
    ("x < 3", "y < 3"),
    (r"x > 1 \text{ or } x < 3", "(1, 3)"),
    ("x + 3", "3"),
    ("4t", "4"),
    ("x + 2ab", "x + 2"),
    (r"10\pi", "10"),
    ("52_8", "52_9"),
    (r"15\mbox{ cm}^2", r"15\mbox{ cm}^3"),
    (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}"),
    ("E_1 + 2E_2", "E_1 + 2E_3"),
]


@pytest.mark.parametrize(("first", "second"), SAME)
def test_equal_answers_are_equal_both_ways(first, second):
    assert (score(first, second), score(second, first)) == (1, 1)


@pytest.mark.parametrize(("first", "second"), DIFFERENT)
def test_different_answers_differ_both_ways(first, second):
    assert (score(first, second), score(second, first)) == (0, 0)


@pytest.mark.parametrize("expected", [r"(-\infty, 3)", "x < 3", "3"])
@pytest.mark.parametrize("question", ["2x < 6", "x - 3 < 0", "x + 1 < 4", "-x > -3", "x < 6 - x"])
def test_an_inequality_that_is_not_solved_is_no_answer_to_itself(question, expected):
    assert score(question, expected) == 0


@pytest.mark.parametrize("verifier", [verifiers.numeric, verifiers.math])
@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("The answer is x < 3.", 0),
        ("So $x >= 3$", 0),
        ("#### 3 > n", 0),
        ("Since x < 5, she has 3.", 1),
        ("<b>3</b>", 1),
        ("She has <<1+2=3>>3", 1),
        ("</think> 3", 1),
    ],
)
def test_a_bound_in_prose_is_not_the_number(verifier, reply, right):
    assert verifier(reply, "3").success == right


def test_any_grouping_of_thousands_is_the_number_in_any_setting():
    rng = random.Random(0)
    separators = [",", r",\!", r",\! ", "{,}", "{,} ", r"\,", r"\, ", r"\ ", r"\;", "~", "\u202f"]
    settings = ["{}", r"\boxed{{{}}}", "The answer is ${}$. That is all.", "#### {}"]
    for _ in range(300):
        number = rng.choice([1, -1]) * rng.randrange(1000, 10 ** rng.randint(4, 13))
        ours, theirs = (f"{number:,}".replace(",", rng.choice(separators)) for _ in range(2))
        reply = rng.choice(settings).format(ours)
        assert verifiers.math(reply, theirs).success == 1, (reply, theirs)
        assert verifiers.math(reply, number + 1).success == 0, reply


def test_scaling_two_values_down_changes_no_verdict():
    rng = random.Random(0)
    for _ in range(25):
        first, second = rng.sample(range(2, 50), 2)
        power = rng.randrange(5, 400)
        unit = rng.choice(["", r"\pi", r"\sqrt{3}", "x"])
        expected = rf"\frac{{{first} {unit}}}{{10^{{{power}}}}}"
        assert score(rf"{10 * first} \cdot 10^{{-{power + 1}}} {unit}", expected) == 1
        assert score(rf"{second} \cdot 10^{{-{power}}} {unit}", expected) == 0


def test_a_solved_inequality_is_its_interval_and_no_other():
    rng = random.Random(0)
    for _ in range(10):
        low, high = sorted(rng.sample(range(-20, 20), 2))
        left = rng.choice("([")
        right = rng.choice(")]")
        signs = ["<" if bracket in "()" else r"\le" for bracket in (left, right)]
        answer = f"{low} {signs[0]} {rng.choice('xyk')} {signs[1]} {high}"
        for opening, closing in ("()", "(]", "[)", "[]"):
            assert score(answer, f"{opening}{low}, {high}{closing}") == ((opening, closing) == (left, right))
        assert score(answer, low) == score(answer, high) == 0


def test_a_blank_box_of_the_question_is_no_second_answer():
    assert verifiers.math(r"3x + \boxed{\phantom{2}} = 7 needs \boxed{4}.", "4").success == 1


def test_an_expected_number_may_have_a_plus():
    assert verifiers.numeric("It is 65.49.", "+65.49").success == 1
