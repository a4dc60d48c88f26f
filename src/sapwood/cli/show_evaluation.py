"""The output of `sapwood eval`."""

from sapwood.cli.output import NO_SUCCESS, echo, format_gain, format_mean, format_outcome, format_usage
from sapwood.runs.evaluations import Comparison, EvalReport, ModelEvaluation, Verdict

BAR_WIDTH = 20
_VERDICTS: dict[Verdict, str] = {
    "widened": "Widened: given {k} tries, it solves more tasks than the other does.",
    "sharpened": "Sharpened: its first try is better, but with {k} tries each, no gain is shown.",
    "narrowed": "Narrowed: given {k} tries, it solves fewer tasks than the other does.",
    "better": "Better. To see if it solves more tasks, or the same ones more surely, set eval.samples=16.",
    "worse": "Worse.",
    "no_difference_shown": "No difference is shown.",
}


def show_evaluation(report: EvalReport) -> None:
    _show_model(report, report.split)
    if report.against:
        _show_model(report.against, report.split)
    if report.comparison:
        _show_comparison(report.comparison)
    if report.spread is not None:
        _show_harnesses(report, report.spread)
    if report.demonstrations is not None:
        echo(f"\nDemonstrations saved: {report.demonstrations}")
    echo(f"\nThe episodes are in {report.out}")


def _show_model(evaluation: ModelEvaluation, split: str) -> None:
    echo(f"\n{evaluation.model} on {evaluation.tasks} tasks (eval.split={split})", "bold")
    tokens = "" if evaluation.tokens is None else f" and {evaluation.tokens:.1f} tokens"
    rows = {  # of which the empty ones are left out
        **_headline(evaluation),
        "out of domain": format_outcome(evaluation.ood) if evaluation.ood else "",
        "rewards": ", ".join(f"{role} {reward:.2f}" for role, reward in evaluation.roles.items()),
        "an episode": f"{evaluation.turns:.1f} turns{tokens}",
        "in all": format_usage(evaluation.usage) if evaluation.usage.calls else "",
        "ended": ", ".join(f"{end.replace('_', ' ')} {count}" for end, count in evaluation.endings.items()),
        "no answer found": evaluation.unanswered,
        "harness": evaluation.harness,
    }
    for name, value in rows.items():
        if value:
            echo(f"  {name:<16}{value}")
    if evaluation.success is None:
        echo(f"  {NO_SUCCESS}", "dim")
    if len(evaluation.pass_at_k) > 1:
        echo(f"\n  {'k':>4}  pass^k  pass@k")
        for k, rate in evaluation.pass_at_k.items():
            bar = "#" * round(rate * BAR_WIDTH)
            echo(f"  {k:>4}  {evaluation.pass_all_k[k]:6.2f}  {rate:6.2f}  {bar}")


def _headline(evaluation: ModelEvaluation) -> dict[str, str]:
    measure = "total reward" if evaluation.success is None else "success"
    rows = {measure: format_outcome(evaluation)}
    if evaluation.success_from:
        rows["success from"] = evaluation.success_from
    if evaluation.rewards and evaluation.reward is not None and evaluation.reward_interval:
        rows.setdefault("total reward", format_mean(evaluation.reward, evaluation.reward_interval))
    for title, means in (("each function", evaluation.rewards), ("also logged", evaluation.extras)):
        rows[title] = ", ".join(f"{name} {mean:.2f}" for name, mean in means.items())
    return rows


def _show_harnesses(report: EvalReport, spread: float) -> None:
    measure = "the total reward" if report.success is None else "success"
    echo(f"\nIn other harnesses: {measure}, and its gain over the recipe's own (95% interval)", "bold")
    width = max(map(len, report.harnesses))
    for name, evaluation in report.harnesses.items():
        gain = format_gain(evaluation.gain) if evaluation.gain else ""
        echo(f"  {name:<{width}}  {format_outcome(evaluation)}  {gain}")
    size = f"{spread:.2f}" if report.success is None else f"{100 * spread:.0f} points"
    echo(f"  The spread is {size}. `sapwood doctor` says if that is more than luck.")


def _show_comparison(comparison: Comparison) -> None:
    echo(f"\nThe first less the second, task by task, on {comparison.tasks} tasks (95% interval)", "bold")
    success = comparison.success
    reward = comparison.reward
    if reward and (success is None or reward.mean != success.mean):
        echo(f"  {'reward':<10}{format_gain(reward)}")
    if success is None:
        # Without success there is no pass@k, which the longer verdict would advise.
        verdict = "Better." if comparison.verdict == "better" else _VERDICTS[comparison.verdict]
        echo(f"  {verdict}", "bold")
        return
    echo(f"  {'success':<10}{format_gain(success)}")
    if len(comparison.pass_at_k) > 1:
        for k, gain in comparison.pass_at_k.items():
            echo(f"  pass@{k:<5}{format_gain(gain)}")
    echo(
        f"  Tasks that only the first solved: {len(comparison.only_model)}. "
        f"Only the second: {len(comparison.only_against)}."
    )
    verdict = _VERDICTS[comparison.verdict].format(k=max(comparison.pass_at_k))
    echo(f"  {verdict}", "bold")
