// What Python asks of a MiniWoB++ page. It passes numbers alone: a model's text goes by the keyboard.
const MILLISECONDS_PER_ACTION = 1000;
const POLICY =
  "default-src 'none'; img-src file: data:; font-src file: data:; style-src file: 'unsafe-inline'; form-action 'none'";

// The page's own scripts have run by now. No other may, and the page stays where it is.
function seal() {
  const policy = { httpEquiv: "Content-Security-Policy", content: POLICY };
  document.head.append(Object.assign(document.createElement("meta"), policy));
  navigation.addEventListener("navigate", (event) => event.preventDefault());
}

// Until they have loaded, icons have no size.
function pictures() {
  const sources = [...document.body.querySelectorAll("*")].flatMap((element) => {
    const { content, backgroundImage } = getComputedStyle(element);
    return (element.matches("img") && element.src) || /url\("(.*?)"\)/.exec(content + backgroundImage)?.[1] || [];
  });
  const loading = [...new Set(sources)].map(
    (src) => new Promise((done) => Object.assign(new Image(), { onload: done, onerror: done, src })),
  );
  return Promise.all(loading);
}

window.sapwood = {
  start(seed) {
    seal();
    for (const id of ["reward-display", "click-canvas"]) document.getElementById(id).style.display = "none";
    Math.seedrandom(seed);
    core.setDataMode("train");
    core.startEpisodeReal();
    clearTimeout(core.EP_TIMER); // the limit is on turns, and not on time
    return this.settle();
  },

  async settle(afterFrame) {
    if (afterFrame) await clock.painted();
    clock.advance(MILLISECONDS_PER_ACTION);
    await pictures();
    const goal = core.getUtterance();
    const reward = WOB_DONE_GLOBAL ? Number(WOB_RAW_REWARD_GLOBAL) || 0 : null;
    return { goal: goal.utterance ?? goal, reward, ...outline.read() };
  },

  numberAt: outline.numberAt,

  reach(number) {
    const element = outline.element(number);
    if (!outline.pointOn(element)) element.scrollIntoView({ block: "center", inline: "center" });
    return outline.pointOn(element);
  },

  // So that typing replaces what it holds. A date's first part gets the focus.
  enter(number) {
    const field = outline.element(number);
    if (["date", "time"].includes(field.type)) field.blur();
    field.focus();
    field.select();
  },

  choose(number, index) {
    const list = outline.element(number);
    list.focus();
    list.options[index].selected = !(list.multiple && list.options[index].selected);
    for (const type of ["input", "change"]) list.dispatchEvent(new Event(type, { bubbles: true }));
  },
};
