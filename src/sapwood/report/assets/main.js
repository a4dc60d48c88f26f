const runs = JSON.parse(document.getElementById("data").textContent);
runs.forEach((run, index) => (run.colour = COLOURS[index]));
const page = document.body.appendChild(html("main"));

// The curves are of all runs. The rest is of the chosen one.
function show(run) {
  const { framework, steps, episodes } = run.diagnosis ?? { framework: "sapwood", episodes: 0 };
  const worst = (other) => other.diagnosis?.findings.find((finding) => finding.severity !== "info")?.id ?? "no warning";
  document.title = `${run.name} · Sapwood`;
  page.replaceChildren(html("div", {},
    html("h1", {}, run.name),
    faint([framework, steps && counted(steps, "step"), counted(episodes, "episode")].filter(Boolean).join(" · ")),
    runs.length > 1 && html("nav", {}, runs.map((other) =>
      html("button", { "aria-pressed": other === run, onclick: () => show(other) }, swatch(other.colour), `${other.name} `, faint(worst(other))))),
    run.rounds && lineageOf(run),
    run.diagnosis && sectionsOf(run)));
}

function sectionsOf(run) {
  const { steps, episodes } = run.diagnosis;
  const browser = browserOf(run);
  const curves = curvesOf(runs.filter((other) => other.diagnosis));
  return [
    html("section", { id: "findings" }, html("h2", {}, "Findings"), findingsOf(run, browser.showEpisode)),
    !steps && [html("h2", {}, "Metrics"), metricsOf(run)],
    curves.length > 0 && html("section", { id: "curves" }, html("h2", {}, "Curves"), html("div", { class: "charts" }, curves)),
    rolesOf(run),
    html("h2", {}, "Groups and tasks"),
    html("div", { class: "pair" }, sharesOf(run), heatMapOf(run, browser.showTask)),
    episodes > 0 && browser.node,
  ];
}

show(runs[0]);
