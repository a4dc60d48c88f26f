// The page as text, with a number on each thing that can be acted on.
const outline = (() => {
  const PRESSES = ["click", "mousedown", "mouseup"];
  const GRID = [0.5, 0.3, 0.7, 0.1, 0.9];
  const KINDS = { a: "link", text: "textbox", textarea: "textbox", submit: "button" };
  const UNTYPED = ["button", "checkbox", "color", "file", "image", "radio", "range", "reset", "submit"];
  const listening = new WeakSet();
  const numbered = []; // a number lasts for the episode
  let targets = [];

  const listen = EventTarget.prototype.addEventListener;
  EventTarget.prototype.addEventListener = function (type, ...rest) {
    if (PRESSES.includes(type)) listening.add(this ?? window);
    return listen.call(this ?? window, type, ...rest);
  };

  const squeezed = (text) => text.replace(/\s+/g, " ").trim();
  const isControl = (element) => element.matches("input, textarea, select, button, a");
  const takesText = (element) => element.matches("input, textarea") && !UNTYPED.includes(element.type);
  const points = (element) => getComputedStyle(element).cursor === "pointer";

  function responds(element) {
    const isPointedAt = points(element) && !points(element.parentElement);
    const hasHandler = listening.has(element) || element.onclick;
    return isControl(element) || isPointedAt || hasHandler || element.matches("[role=menuitem]");
  }

  // Where a click would land on it, if anywhere.
  function pointOn(element) {
    for (const box of element.getClientRects())
      for (const down of GRID)
        for (const across of GRID) {
          const point = [Math.round(box.left + across * box.width), Math.round(box.top + down * box.height)];
          if (element.contains(document.elementFromPoint(...point))) return point;
        }
    return null;
  }

  // For what has no words: an icon, a shape or a patch of colour.
  function looks(element) {
    if (element instanceof SVGGraphicsElement && element.hasAttribute("fill")) {
      const size = Math.round(element.getBoundingClientRect().height);
      return squeezed(`${element.localName} ${element.textContent} ${element.getAttribute("fill")} ${size}px`);
    }
    const label = ["alt", "title", "aria-label"].map((key) => element.getAttribute(key)).find(Boolean);
    const own = element.classList[0] || element.id || element.localName;
    return label ?? squeezed(`${own} ${element.style.backgroundColor}`);
  }

  function states(element) {
    if (element.matches("select")) {
      const chosen = [...element.selectedOptions].map((option) => option.text);
      const all = [...element.options].map((option) => option.text);
      return [`of ${all.join(" | ")}`, `= ${JSON.stringify(chosen.join(" | "))}`];
    }
    return [
      takesText(element) && element.value && `= ${JSON.stringify(element.value)}`,
      element.checked && "(checked)",
      element.disabled && "(disabled)",
    ];
  }

  function asTarget(element, inside) {
    if (!numbered.includes(element)) numbered.push(element);
    const number = numbered.indexOf(element) + 1;
    const type = element.matches("input") ? element.type : element.localName;
    const kind = isControl(element) ? (KINDS[type] ?? type) : "";
    const words = element.matches("text[fill]") ? "" : inside;
    const name = squeezed(words || element.placeholder || (kind === "button" && element.value) || "");
    const shown = name || (element.matches("input, textarea, select") ? "" : looks(element));
    const options = [...(element.options ?? [])].map((option) => option.text);
    const typed = takesText(element) && !element.readOnly && !element.disabled;
    targets.push({ number, kind, name: shown, options, takes_text: typed, point: pointOn(element) });
    return `[${[kind, shown, `#${number}`, ...states(element)].filter(Boolean).join(" ")}]`;
  }

  function written(node) {
    if (node instanceof Text)
      return getComputedStyle(node.parentElement).fontSize === "0px" ? "" : node.data.replace(/\s+/g, " ");
    if (!(node instanceof Element) || node.matches("#query, script, style, defs, desc")) return "";
    const { display, visibility } = getComputedStyle(node);
    if (display === "none" || visibility !== "visible") return "";
    if (node.matches("br")) return "\n";
    const tick = node.matches("label") && node.querySelector("[type=checkbox], [type=radio]");
    const text = tick ? asTarget(tick, node.textContent) : content(node);
    if (display === "table-cell") return `${squeezed(text)} | `;
    const isBlock = !display.startsWith("inline") && !(node instanceof SVGElement);
    return isBlock ? `\n${text}\n` : node instanceof SVGElement ? ` ${text} ` : text;
  }

  function content(element) {
    const before = targets.length;
    const inside = element.matches("textarea, select") ? "" : [...element.childNodes].map(written).join("");
    const within = targets.slice(before);
    // A handler on a mere wrapper serves what it wraps.
    const wraps = within.length && !/[^\s|]/.test(inside.replace(/\[[^[\]]*#\d+[^[\]]*\]/g, ""));
    const isFrame = element.matches("body, #wrap") || (within.length && !points(element));
    if (!wraps && !isFrame && responds(element)) return asTarget(element, inside);
    const isDrawn = element.matches("circle, rect, polygon, ellipse, img, canvas");
    return isDrawn ? `(${looks(element)})` : inside;
  }

  return {
    pointOn,
    element: (number) => numbered[number - 1],
    numberAt(x, y) {
      let element = document.elementFromPoint(x, y);
      while (element && !numbered.includes(element)) element = element.parentElement;
      return numbered.indexOf(element) + 1;
    },
    read() {
      targets = [];
      const lines = written(document.body).split("\n").map((line) => squeezed(line).replace(/ ?\|$/, ""));
      return { text: lines.filter(Boolean).join("\n"), targets };
    },
  };
})();
