// A search's rounds, each with its candidates and what the gate made of them.
function lineageOf(run) {
  const adopted = run.rounds.flatMap((round) => round.candidates).filter((candidate) => candidate.adopted);
  const nameOf = (id) => (id ? `candidate ${id}` : "the recipe");
  const percent = (share) => `${Math.round(100 * share)}%`;
  const rounded = (reward) => Number(reward.toPrecision(3));
  const scored = (score, measure) => (measure === "reward" ? `a total reward of ${rounded(score)}` : percent(score));

  const gained = ({ gain, interval, measure }) => {
    const shown = (value) => signed(measure === "reward" ? rounded(value) : Math.round(100 * value));
    return `${shown(gain)} ${measure === "reward" ? "in total reward" : "points"} (${interval.map(shown).join(" to ")})`;
  };

  // Success is on a scale from -100 to +100 points. A reward has no scale but its interval's.
  const interval = ({ gain, interval: [low, high], measure }) => {
    const scale = 100 / (measure === "reward" ? Math.max(-low, high) : 1);
    return svg("svg", { viewBox: "-105 -7 210 14" },
      svg("path", { class: "grid", d: "M-100 0H100M0 -7V7" }),
      svg("path", { class: "gain", d: `M${scale * low} 0H${scale * high}` }),
      svg("circle", { class: "gain", cx: scale * gain, r: 2.5 }));
  };

  const change = ([key, value]) =>
    key === "layers" && value.length
      ? value.map((layer) => html("code", {}, `layer ${JSON.stringify(layer)}`))
      : html("code", {}, `${key} = ${JSON.stringify(value)}`);

  const cost = (...usages) => {
    const sum = (key) => usages.reduce((total, usage) => total + usage[key], 0);
    return sum("calls") > 0 &&
      html("p", { class: "faint" }, `${counted(sum("calls"), "call")}, ${counted(sum("prompt_tokens") + sum("reply_tokens"), "token")}`);
  };

  const about = ({ success, measure, findings, strategy }) => [
    ...(success === undefined ? [] : [`it scores ${scored(success, measure)} on development tasks`]),
    ...findings,
    ...(strategy ? [`parents by ${strategy.parents}`] : []),
  ];

  const row = ({ id, verdict, adopted, reason, changes, problem, screening, decision, score, parent_score, drafting, testing, measure }, round) =>
    html("div", { class: `candidate ${adopted ? "adopted" : verdict}` },
      html("div", {}, html("b", {}, `${id} `), adopted ? "adopted" : verdict.replace("_", " ")),
      html("div", {},
        changes.map(change),
        html("p", { class: "faint" }, reason),
        screening && html("p", { class: "faint" },
          `Under its layers, it scored ${scored(screening.success, round.measure)} in ${counted(screening.episodes, "episode")}.`),
        problem && html("p", {}, problem),
        cost(drafting, testing)),
      !decision && score !== undefined && parent_score !== undefined &&
        html("div", {}, `${scored(score, measure)} against ${scored(parent_score, measure)} on the ranking tasks`),
      decision && html("div", {},
        interval(decision),
        gained(decision),
        decision.verdict === "provisional" &&
          html("p", {}, `Provisional: so few pairs cannot rule out that ${percent(decision.collapse_rate)} of them collapse.`),
        html("p", { class: "faint" }, `${scored(score ?? 0, measure)} against ${scored(parent_score ?? 0, measure)}, in ${counted(decision.pairs, "pair")}`)));

  const card = (round) =>
    html("article", { class: "card round" },
      html("h3", {}, `From ${nameOf(round.parent)}, after step ${round.step} `,
        faint(about(round).join(" · "))),
      round.meta && html("p", {}, `Meta level: ${round.meta}`),
      round.candidates.length ? round.candidates.map((candidate) => row(candidate, round)) : html("p", { class: "faint" }, "Nothing new was proposed."));

  return html("section", { id: "lineage" },
    html("h2", {}, "Lineage"),
    html("p", {}, [0, ...adopted.map((candidate) => candidate.id)].map(nameOf).join(" → "),
      faint(` · ${counted(run.rollouts, "rollout")} of search`)),
    run.rounds.map(card));
}
