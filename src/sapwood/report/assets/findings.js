// The doctor's findings as cards, with links to the episodes that they quote.
function findingsOf(run, showEpisode) {
  const { findings, passed, not_checked, notes } = run.diagnosis;
  const places = new Set(run.groups.flat().map((episode) => episode.place));

  const example = ({ place, excerpt }) =>
    html("div", { class: "example" },
      places.has(place) ? html("button", { class: "link", onclick: () => showEpisode(place) }, place) : place,
      faint(`  ${excerpt}`));

  const card = (finding) =>
    html("article", { class: `card finding ${finding.severity} ${finding.caused_by ? "effect" : ""}` },
      html("h3", {}, html("b", {}, finding.severity), ` ${finding.id} `,
        faint([
          finding.part,
          finding.onset_step !== undefined && `from step ${finding.onset_step}`,
          finding.caused_by && `caused by ${finding.caused_by}`,
        ].filter(Boolean).join(" · "))),
      html("p", {}, finding.evidence),
      finding.caused_by
        ? html("p", { class: "faint" }, `If it outlasts its cause: ${finding.fix}`)
        : [html("p", {}, html("b", {}, "Fix: "), finding.fix), finding.examples.map(example)]);

  return [
    notes.map((note) => html("p", { class: "card finding warning" }, note)),
    findings.length ? findings.map(card) : html("p", { class: "card" }, "No finding, in what this log can show."),
    html("details", {},
      html("summary", {}, `${passed.length} checks passed, and ${not_checked.length} could not be made`),
      html("dl", {},
        passed.length > 0 && [html("dt", {}, "Passed"), html("dd", {}, passed.join(", "))],
        not_checked.map((gap) => [html("dt", {}, gap.id), html("dd", {}, `${gap.reason} ${gap.to_log}`)]))),
  ];
}
