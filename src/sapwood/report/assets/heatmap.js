// Success by task and step. A click on a cell shows that task's episodes.
function heatMapOf(run, showTask) {
  const { columns, tasks, cells } = run.heat_map;
  if (!tasks.length) return html("p", { class: "card faint" }, "This log has no scored episodes.");
  const width = 580 / columns.length;
  const rowHeight = Math.max(2, Math.min(14, 184 / tasks.length));
  const bottom = rowHeight * tasks.length;
  const plot = svg("svg", { viewBox: `0 0 580 ${bottom + 16}`, role: "img", "aria-label": "Success by task and step" });
  cells.forEach((row, task) => row.forEach((success, column) => {
    if (success === null) return;
    const [first, last] = columns[column];
    const when = run.diagnosis.steps ? `, step ${first}${last > first ? ` to ${last}` : ""}` : "";
    plot.append(svg("rect",
      { x: column * width, y: task * rowHeight, width, height: rowHeight, style: { fill: successColour(success) },
        onclick: () => showTask(tasks[task]) },
      svg("title", {}, `${tasks[task]}${when}: ${short(success)}`)));
  }));
  if (run.diagnosis.steps)
    plot.append(
      svg("text", { x: 0, y: bottom + 13 }, `step ${columns[0][0]}`),
      svg("text", { x: 580, y: bottom + 13, "text-anchor": "end" }, String(columns.at(-1)[1])));
  return html("div", { class: "card heat" },
    html("h3", {}, "Tasks by step ", faint(`a row for each of ${tasks.length}, the hardest first`)),
    plot, legend([["failed", successColour(0)], ["solved", successColour(1)]]));
}
