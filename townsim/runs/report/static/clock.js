// The tick and the agent that the page shows, and the bar that moves through time.

const MOST_MARKS = 60,
  FASTEST = 200;

class View {
  ticked = new Signal();
  switched = new Signal();
  grown = new Signal();
  acted = new Signal();
  /** After a link has named an agent. */
  named = new Signal();
  /** In a live page, the tick under way: `{tick, thinking: [name], speech: [[name, words]]}`. */
  activity = null;
  /** Whether this is the parent's half of two maps that stand side by side. */
  isBeside = false;

  constructor(run) {
    this.run = run;
    this.tick = 0;
    this.agent = run.agents[0] ?? (run.kind === "simulation" ? "world" : "orchestrator");
  }

  get markedTicks() {
    return [...new Set(this.run.interventions.map((each) => each.tick))].slice(0, MOST_MARKS);
  }

  onTick(listener) {
    this.ticked.add(listener);
    listener(this.tick);
  }

  onAgent(listener) {
    this.switched.add(listener);
  }

  /** `listener` is called when a live page has added to `run`. A card without one is built anew. */
  onGrow(listener) {
    this.grown.add(listener);
  }

  onActivity(listener) {
    this.acted.add(listener);
  }

  /** Goes to what the address names, or else to `first`. */
  restore(first) {
    const [tick, agent] = [address.get("tick"), address.get("agent")];
    this.show(
      tick === null ? first.tick : Number(tick) || 0,
      [...this.run.agents, ...OUTSIDERS].includes(agent) ? agent : first.agent,
    );
  }

  /** Back undoes the move, unless `step` is false. */
  go({ tick = this.tick, agent }, { step = true } = {}) {
    this.show(tick, agent ?? this.agent);
    address.set({ tick: this.tick, agent: this.agent }, { step });
    if (step && agent !== undefined) this.named.emit();
  }

  /** In a live page, stays at the tick for which a node was drawn, while the run goes on. */
  hold(node) {}

  /** Whether the view has come back to what a node shows, while something else was loaded for it. */
  isBackAt({ dataset }, loadedTick) {
    return loadedTick !== this.tick && dataset.tick === `${this.tick}`;
  }

  show(tick, agent) {
    tick = Math.max(0, Math.min(this.run.lastTick, Math.round(tick)));
    const [moved, switched] = [tick !== this.tick, agent !== this.agent];
    Object.assign(this, { tick, agent });
    if (moved) this.ticked.emit(tick);
    if (switched) this.switched.emit(agent);
  }
}

const keyPressed = new Signal();
document.addEventListener("keydown", (event) => {
  const isTaken = event.defaultPrevented || event.target.closest("input, select, textarea, dialog");
  if (!(isTaken || event.altKey || event.ctrlKey || event.metaKey)) keyPressed.emit(event.key);
});

function tickMarks(view) {
  const { lastTick, interventions, fork } = view.run;
  const mark = (tick, title, kind = "") =>
    el(`button${kind}`, {
      title,
      "aria-label": title,
      style: `left:${(100 * Math.min(tick, lastTick)) / (lastTick || 1)}%`,
      onclick: () => view.go({ tick }),
    });
  const codeAt = (tick) => interventions.find((each) => each.tick === tick).code;
  return [
    view.markedTicks.map((tick) => mark(tick, `Tick ${tick}: ${codeAt(tick) || "an edit"}`)),
    fork?.firstTick != null &&
      mark(fork.firstTick, `Tick ${fork.firstTick}: the fork and its parent part`, ".parting"),
  ];
}

/** Play goes through the recorded ticks. At the newest tick of a live run, it moves the run on. */
function clockBar(view, buttons) {
  const { run } = view,
    isLive = view instanceof LiveView;
  const send = (...command) => view.attempt(() => view.command(...command));
  const speedOf = (pace) => (pace ? Number((1 / pace).toPrecision(3)) : FASTEST);
  let timer = null,
    speed = view.isOpen
      ? speedOf(view.status.pace)
      : run.lastTick > 2000
        ? FASTEST
        : run.lastTick > 200
          ? 20
          : 2;
  const slider = el("input", { id: "slider", type: "range", min: 0, "aria-label": "Tick" }),
    play = el("button", { id: "play", "aria-label": "Play", onclick: toggle }),
    now = el("span", { id: "now" }),
    headline = el("span", { id: "headline" }),
    marks = el("div.marks");
  const sendPace = () => send("pace", { seconds: speed === FASTEST ? 0 : 1 / speed });
  const isAtEnd = () => view.tick === run.lastTick;

  function toggle() {
    const canRun = view.isOpen && !["ended", "done"].includes(view.status.state);
    if (timer) replay(false);
    else if (view.isRunning) send("pause");
    else if (canRun && isAtEnd()) runOn("play");
    else replay(true);
  }

  function runOn(command) {
    view.go({ tick: run.lastTick }, { step: false });
    if (speedOf(view.status.pace) !== speed) sendPace();
    send(command);
  }

  function replay(playing) {
    clearInterval(timer);
    if (playing && isAtEnd()) view.go({ tick: 0 });
    const stride = Math.ceil(speed / 10);
    function advance() {
      view.go({ tick: (view.wanted ?? view.tick) + stride }, { step: false });
      if (view.isFollowing ?? isAtEnd()) replay(false);
    }
    timer = playing && !view.isFollowing ? setInterval(advance, (1000 * stride) / speed) : null;
    showState();
  }
  Signal.removals?.push(() => clearInterval(timer));

  const speeds = [...new Set([1, 2, 5, 20, FASTEST, speed])].sort((a, b) => a - b);
  const speedName = (each) => (isLive && each === FASTEST ? "Fastest" : `${count(each, "tick")}/s`);
  const pace = menu(
    "Speed",
    speeds.map((each) => [each, speedName(each)]),
    speed,
    (value) => {
      speed = Number(value);
      if (timer) replay(true);
      if (view.isOpen) sendPace();
    },
  );
  const canStep = () => !isAtEnd() || (view.isOpen && view.status.state !== "done");
  const onward = () => (isAtEnd() ? runOn("step") : view.go({ tick: view.tick + 1 }));
  const step = el("button.plain", { id: "step", onclick: () => canStep() && onward() }, "Step");
  const follow = el(
    "button.plain",
    { id: "follow", title: "Follow the newest tick", onclick: () => view.go({ tick: Infinity }) },
    "Live",
  );

  function showState() {
    play.setAttribute("aria-pressed", Boolean(timer || view.isRunning));
    step.setAttribute("aria-disabled", !canStep());
    follow.setAttribute("aria-pressed", view.isFollowing);
  }

  function showTick() {
    const { tick } = view,
      width = number(Math.max(run.lastTick, view.status?.planned ?? 0)).length;
    slider.max = run.lastTick;
    slider.value = view.isFollowing === false ? view.wanted : tick;
    now.style.width = `${2 * width + 7}ch`;
    fill(now, `Tick ${number(tick)}`, el("span.note", ` / ${number(run.lastTick)}`));
    headline.title = headline.textContent = run.story[tick]?.headline ?? "";
    showState();
  }

  function showRange() {
    headline.hidden = !Object.values(run.story).some((each) => each.headline);
    if (!marks.contains(document.activeElement) || view.isRunning) fill(marks, tickMarks(view));
    showTick();
  }

  const scrub = (tick) => view.go({ tick }, { step: false });
  slider.addEventListener("input", () => scrub(Number(slider.value)));
  keyPressed.add((key) => {
    if (key === "ArrowLeft") scrub(view.tick - 1);
    if (key === "ArrowRight") scrub(view.tick + 1);
  });
  view.onTick(showTick);
  view.onGrow(showRange);
  view.totalled?.add(showRange);
  view.told?.add(showState);
  showRange();
  return el(
    "nav.card",
    { id: "clock", "aria-label": "Time" },
    play,
    now,
    el("div.track", slider, marks),
    headline,
    isLive && [step, follow],
    pace,
    buttons,
  );
}
