// The episode browser: filters, a list of groups, and the chosen group as a tree.

const MAX_LISTED = 300;

function outcomeOf(group) {
  const successes = group.map((episode) => episode.success).filter((success) => success !== undefined);
  if (!successes.length) {
    const rewards = new Set(group.map((episode) => episode.reward).filter((reward) => reward !== undefined));
    return ["unscored", "tied"][rewards.size] ?? "mixed";
  }
  if (successes.every((success) => success <= 0)) return "all fail";
  return successes.every((success) => success >= 1) ? "all pass" : "mixed";
}

// Episodes that have said and seen the same so far stand on one node.
function treeOf(episodes, depth, cited, seenOf) {
  const nodes = [];
  for (; ; depth++) {
    nodes.push(episodes.filter((episode) => episode.moves.length === depth).map((episode) => leafOf(episode, cited)));
    episodes = episodes.filter((episode) => episode.moves.length > depth);
    const keyOf = ({ moves }) => JSON.stringify([moves[depth].text, moves[depth].result, moves[depth].images]);
    const branches = [...Map.groupBy(episodes, keyOf).values()];
    if (branches.length !== 1)
      return [nodes, branches.map((branch) =>
        html("div", { class: "branch" }, moveOf(branch, depth, seenOf), treeOf(branch, depth + 1, cited, seenOf)))];
    nodes.push(moveOf(episodes, depth, seenOf));
  }
}

function moveOf(episodes, depth, seenOf) {
  const { text, result, images, status, role, reward } = episodes[0].moves[depth];
  // Other frameworks log one advantage for the whole episode.
  const advantageOf = (episode) => episode.moves[depth].advantage ?? (role === "agent" ? episode.advantage : undefined);
  const advantages = episodes.map(advantageOf).filter((advantage) => advantage !== undefined);
  const mean = advantages.reduce((sum, advantage) => sum + advantage, 0) / advantages.length;
  const advantage = Math.abs(mean) < 1e-4 ? 0 : mean;  // those of a whole group cancel, but for rounding
  const notes = [
    role !== "agent" && role,
    episodes.length === 1 && reward !== undefined && `reward ${short(reward)}`,
    status !== "ok" && status?.replace("_", " "),
    episodes.length > 1 && `${episodes.length} episodes`,
    advantages.length > 0 && `advantage ${signed(advantage)}`,
  ];
  const style = { "--strength": `${10 + 25 * Math.min(1, Math.abs(advantage || 0))}%` };
  const direction = { 1: "up", "-1": "down" }[Math.sign(advantage)] ?? "";
  return [
    html("div", { class: `text reply ${direction}`, style },
      html("span", {}, text), html("small", {}, notes.filter(Boolean).join(" · "))),
    (result || images.length > 0) && seenOf(result, images),
  ];
}

function leafOf(episode, cited) {
  const channels = Object.entries(episode.channels).filter(([name]) => name !== "success");
  return html("div", { class: `leaf ${episode.place === cited ? "cited" : ""}` },
    swatch(successColour(episode.success)),
    episode.reward === undefined ? "unscored " : `reward ${short(episode.reward)} `,
    faint([
      ...channels.map(([name, value]) => `${name} ${short(value)}`),
      episode.advantage !== undefined && `advantage ${signed(episode.advantage)}`,
      episode.ending !== "done" && episode.ending?.replace("_", " "),
      episode.failure?.summary,
      episode.place,
    ].filter(Boolean).join(" · ")));
}

function groupOf(group, cited, pictures) {
  const { task, step, answer } = group[0];
  const pictureOf = (digest) =>
    Object.hasOwn(pictures, digest) ? html("img", { src: pictures[digest], alt: "An image that the model saw" }) : "[an image] ";
  const seenOf = (text, images) => html("div", { class: "text masked" }, images.map(pictureOf), text);
  return [
    html("h3", {}, task, faint((step === undefined ? "" : ` · step ${step}`) + (answer ? ` · expected ${answer}` : ""))),
    html("p", { class: "faint" }, "Shaded text is the model's, and is trained. Grey text is masked."),
    [...Map.groupBy(group, ({ prompt, images }) => JSON.stringify([prompt, images])).values()].map((episodes) =>
      [seenOf(episodes[0].prompt, episodes[0].images), treeOf(episodes, 0, cited, seenOf)]),
  ];
}

function browserOf(run) {
  const choice = (label, options) =>
    html("select", { "aria-label": label }, html("option", { value: "" }, `any ${label}`), options.map((o) => html("option", {}, o)));
  const field = (label, type) => html("input", { type, placeholder: label, "aria-label": label });
  const distinct = (values) => [...new Set(values)].filter(Boolean).sort();
  const episodes = run.groups.flat();
  const filters = {
    outcome: choice("outcome", distinct(run.groups.map(outcomeOf))),
    ending: choice("ending", distinct(episodes.map((episode) => episode.ending))),
    action: choice("action", distinct(episodes.flatMap((episode) => episode.moves.map((move) => move.status)))),
    from: field("from step", "number"),
    to: field("to step", "number"),
    task: field("task", "search"),
    words: field("text", "search"),
  };
  const count = faint("");
  const list = html("div", { class: "card groups" });
  const tree = html("div", { class: "card tree" });

  function matches(group) {
    const { outcome, ending, action, from, to, task, words } = Object.fromEntries(
      Object.entries(filters).map(([name, input]) => [name, input.value]));
    const says = (text) => text.toLowerCase().includes(words.toLowerCase());
    return (!outcome || outcomeOf(group) === outcome) && (!task || group[0].task === task)
      && !(from && group[0].step < +from) && !(to && group[0].step > +to)
      && group.some(({ moves, prompt, ending: ended }) => (!ending || ended === ending)
        && (!action || moves.some((move) => move.status === action))
        && (says(prompt) || moves.some((move) => says(move.text) || says(move.result))));
  }

  function open(group, cited) {
    for (const button of list.children) button.setAttribute("aria-pressed", button.group === group);
    tree.replaceChildren(html("div", {}, group ? groupOf(group, cited, run.pictures) : faint("No group matches.")));
  }

  function refresh() {
    const found = run.groups.filter(matches);
    count.textContent = counted(found.length, "group") + (found.length > MAX_LISTED ? `, of which the first ${MAX_LISTED} are listed` : "");
    list.replaceChildren(...found.slice(0, MAX_LISTED).map((group) => Object.assign(
      html("button", { onclick: () => open(group) },
        group[0].step !== undefined && faint(`${group[0].step}  `), group[0].task, html("br"),
        group.map((episode) => swatch(successColour(episode.success)))),
      { group })));
    open(found.find((group) => outcomeOf(group) === "mixed") ?? found[0]);
  }

  function jump(task, cited) {
    for (const input of Object.values(filters)) input.value = "";
    filters.task.value = task;
    refresh();
    if (cited) open(run.groups.find((group) => group.some((episode) => episode.place === cited)), cited);
    node.scrollIntoView();
  }

  const sample = episodes.length < run.diagnosis.episodes ? `${episodes.length.toLocaleString("en")} of them, from all steps` : "";
  const node = html("section", { id: "episodes" },
    html("h2", {}, "Episodes ", faint(sample)),
    html("div", { class: "filters", oninput: refresh }, Object.values(filters), count),
    html("div", { class: "browser" }, list, tree));
  refresh();
  return { node, showTask: jump, showEpisode: (place) => jump(episodes.find((e) => e.place === place).task, place) };
}
