// Time passes only when it is told to, so a page does not depend on how long the model thinks.
const clock = (() => {
  const FRAME = 16;
  const START = Date.UTC(2017, 0, 1, 12);
  const timers = new Map();
  const real = { frame: requestAnimationFrame.bind(window), timeout: setTimeout.bind(window) };
  let [now, lastId] = [0, 0];

  function schedule(run, delay, repeats) {
    const wait = Math.max(1, Number(delay) || 0);
    timers.set(++lastId, { id: lastId, run, at: now + wait, every: repeats && wait });
    return lastId;
  }

  window.setTimeout = (run, delay, ...values) => schedule(() => run(...values), delay, false);
  window.setInterval = (run, delay, ...values) => schedule(() => run(...values), delay, true);
  window.requestAnimationFrame = (run) => schedule(() => run(now), FRAME, false);
  window.clearTimeout = window.clearInterval = window.cancelAnimationFrame = (id) => void timers.delete(id);
  performance.now = () => now;
  Date.now = () => START + now;
  window.Date = new Proxy(Date, {
    construct: (Real, values) => (values.length ? new Real(...values) : new Real(START + now)),
  });

  return {
    advance(milliseconds) {
      const end = now + milliseconds;
      for (;;) {
        const [next] = [...timers.values()].sort((a, b) => a.at - b.at);
        if (!next || next.at > end) break;
        now = next.at;
        if (next.every) next.at += next.every;
        else timers.delete(next.id);
        try {
          next.run();
        } catch (error) {
          reportError(error); // as for a real timer, it is the page's own affair
        }
      }
      now = end;
    },
    // A real frame, in which scroll events fire.
    painted: () => new Promise((done) => (real.frame(() => real.frame(done)), real.timeout(done, 2000))),
  };
})();
