from sapwood.cli.text import NO_SUCCESS, figure, say, with_interval, with_tokens
from sapwood.runs.evaluations import Comparison, EvalReport, Gain, ModelEvaluation, Verdict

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
    for evaluation in filter(None, (report, report.against)):
        _show_model(evaluation, report.split)
    if report.comparison:
        _show_comparison(report.comparison)
    if report.spread is not None:
        _show_harnesses(report, report.spread)
    if report.demonstrations is not None:
        say(f"\nDemonstrations saved: {report.demonstrations}")
    say(f"\nThe episodes are in {report.out}")


def _show_model(evaluation: ModelEvaluation, split: str) -> None:
    say(f"\n{evaluation.model} on {evaluation.tasks} tasks (eval.split={split})", "bold")
    tokens = "" if evaluation.tokens is None else f" and {evaluation.tokens:.1f} tokens"
    rows = {
        **_headline(evaluation),
        "out of domain": evaluation.ood and with_interval(evaluation.ood),
        "rewards": ", ".join(f"{role} {reward:.2f}" for role, reward in evaluation.roles.items()),
        "an episode": f"{evaluation.turns:.1f} turns{tokens}",
        "in all": evaluation.usage.calls and with_tokens(evaluation.usage),
        "ended": ", ".join(f"{end.replace('_', ' ')} {count}" for end, count in evaluation.endings.items()),
        "no answer found": evaluation.unanswered,
        "harness": evaluation.harness,
    }
    for name, value in rows.items():
        if value:
            say(f"  {name:<16}{value}")
    if evaluation.success is None:
        say(f"  {NO_SUCCESS}", "dim")
    if len(evaluation.pass_at_k) > 1:
        say(f"\n  {'k':>4}  pass^k  pass@k")
        for k, rate in evaluation.pass_at_k.items():
            say(f"  {k:>4}  {evaluation.pass_all_k[k]:6.2f}  {rate:6.2f}  {'#' * round(rate * BAR_WIDTH)}")


def _headline(evaluation: ModelEvaluation) -> dict[str, str]:
    rows = {"total reward" if evaluation.success is None else "success": with_interval(evaluation)}
    if evaluation.success_from:
        rows["success from"] = evaluation.success_from
    if evaluation.rewards and evaluation.reward is not None and evaluation.reward_interval:
        rows.setdefault("total reward", figure(evaluation.reward, evaluation.reward_interval))
    for title, means in (("each function", evaluation.rewards), ("also logged", evaluation.extras)):
        rows[title] = ", ".join(f"{name} {mean:.2f}" for name, mean in means.items())
    return rows


def _show_harnesses(report: EvalReport, spread: float) -> None:
    measure = "the total reward" if report.success is None else "success"
    say(f"\nIn other harnesses: {measure}, and its gain over the recipe's own (95% interval)", "bold")
    width = max(map(len, report.harnesses))
    for name, one in report.harnesses.items():
        say(f"  {name:<{width}}  {with_interval(one)}  {_signed(one.gain) if one.gain else ''}")
    size = f"{spread:.2f}" if report.success is None else f"{100 * spread:.0f} points"
    say(f"  The spread is {size}. `sapwood doctor` says if that is more than luck.")


def _show_comparison(comparison: Comparison) -> None:
    say(f"\nThe first less the second, task by task, on {comparison.tasks} tasks (95% interval)", "bold")
    if comparison.reward and comparison.reward.mean != (comparison.success and comparison.success.mean):
        say(f"  {'reward':<10}{_signed(comparison.reward)}")
    if comparison.success is None:
        say("  " + ("Better." if comparison.verdict == "better" else _VERDICTS[comparison.verdict]), "bold")
        return
    say(f"  {'success':<10}{_signed(comparison.success)}")
    if len(comparison.pass_at_k) > 1:
        for k, gain in comparison.pass_at_k.items():
            say(f"  {f'pass@{k}':<10}{_signed(gain)}")
    only = len(comparison.only_model), len(comparison.only_against)
    say("  Tasks that only the first solved: {}. Only the second: {}.".format(*only))
    say("  " + _VERDICTS[comparison.verdict].format(k=max(comparison.pass_at_k)), "bold")


def _signed(gain: Gain) -> str:
    return "{:+.2f}  ({:+.2f} to {:+.2f})".format(gain.mean, *gain.interval)
