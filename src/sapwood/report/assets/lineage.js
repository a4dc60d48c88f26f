function lineageOf(run) {
  const adopted = run.rounds.flatMap((round) => round.candidates).filter((candidate) => candidate.adopted);
  const nameOf = (id) => (id ? `candidate ${id}` : "the recipe");
  const points = (gain) => signed(Math.round(100 * gain));
  const percent = (share) => `${Math.round(100 * share)}%`;

  // On a scale from -100 to +100 points.
  const interval = ({ gain, interval: [low, high] }) =>
    svg("svg", { viewBox: "-105 -7 210 14" },
      svg("path", { class: "grid", d: "M-100 0H100M0 -7V7" }),
      svg("path", { class: "gain", d: `M${100 * low} 0H${100 * high}` }),
      svg("circle", { class: "gain", cx: 100 * gain, r: 2.5 }));

  const change = ([key, value]) =>
    key === "layers" && value.length
      ? value.map((layer) => html("code", {}, `layer ${JSON.stringify(layer)}`))
      : html("code", {}, `${key} = ${JSON.stringify(value)}`);

  const cost = (...usages) => {
    const sum = (key) => usages.reduce((total, usage) => total + usage[key], 0);
    return sum("calls") > 0 &&
      html("p", { class: "faint" }, `${counted(sum("calls"), "call")}, ${counted(sum("prompt_tokens") + sum("reply_tokens"), "token")}`);
  };

  const about = ({ success, findings, strategy }) => [
    ...(success === undefined ? [] : [`it solves ${percent(success)} of development tasks`]),
    ...findings,
    ...(strategy ? [`parents by ${strategy.parents}`] : []),
  ];

  const row = ({ id, verdict, adopted, reason, changes, problem, screening, decision, score, parent_score, drafting, testing }) =>
    html("div", { class: `candidate ${adopted ? "adopted" : verdict}` },
      html("div", {}, html("b", {}, `${id} `), adopted ? "adopted" : verdict.replace("_", " ")),
      html("div", {},
        changes.map(change),
        html("p", { class: "faint" }, reason),
        screening && html("p", { class: "faint" },
          `Under its layers, ${percent(screening.success)} of ${counted(screening.episodes, "episode")} succeeded.`),
        problem && html("p", {}, problem),
        cost(drafting, testing)),
      !decision && score !== undefined && parent_score !== undefined &&
        html("div", {}, `${percent(score)} against ${percent(parent_score)} on the ranking tasks`),
      decision && html("div", {},
        interval(decision),
        `${points(decision.gain)} points (${decision.interval.map(points).join(" to ")})`,
        html("p", { class: "faint" }, `${percent(score ?? 0)} against ${percent(parent_score ?? 0)}, in ${counted(decision.pairs, "pair")}`)));

  const card = (round) =>
    html("article", { class: "card round" },
      html("h3", {}, `From ${nameOf(round.parent)}, after step ${round.step} `,
        faint(about(round).join(" · "))),
      round.meta && html("p", {}, `Meta level: ${round.meta}`),
      round.candidates.length ? round.candidates.map(row) : html("p", { class: "faint" }, "Nothing new was proposed."));

  return html("section", { id: "lineage" },
    html("h2", {}, "Lineage"),
    html("p", {}, [0, ...adopted.map((candidate) => candidate.id)].map(nameOf).join(" → "),
      faint(` · ${counted(run.rollouts, "rollout")} of search`)),
    run.rounds.map(card));
}
