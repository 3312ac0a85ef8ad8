// The live page: the report's cards, kept up to date, with the run's state and its forks.

const REBUILD_MS = 1200;
const STATES = {
  playing: "Running",
  pausing: "Pausing after this tick",
  paused: "Paused",
  ended: "At its planned end",
  done: "The world is done",
  stopped: "Stopped",
  recorded: "Recorded",
};
const MORE_TICKS = 24;

/**
 * A place for a card, which is built anew as the run grows unless it listens to `onGrow`. Nothing is
 * done for a card that is out of sight. `load` gives a second argument for `build`.
 */
function liveCard(view, build, load = null) {
  const awaited = load && el("section.card.awaited", el("p.note", "Loading…")),
    holder = el("div.holder", awaited);
  const missed = new Set();
  let [isSeen, isStale, isBusy, isGrowing, remove] = [!load, Boolean(load), false, false, () => {}];
  const own = {
    __proto__: view,
    go: (...values) => view.go(...values),
    hold: (node) => view.hold(node),
    onGrow(listener) {
      isGrowing = true;
      view.onGrow(listener);
    },
    onTick(listener) {
      view.ticked.add((tick) => (isSeen ? listener(tick) : missed.add(listener)));
      listener(view.tick);
    },
  };
  function built(loaded) {
    remove();
    missed.clear();
    const [node, removeNew] = Signal.collect(() => build(own, loaded));
    remove = removeNew;
    return el("div", node);
  }
  const isInUse = () =>
    holder.querySelector(":is(input, select):focus") ||
    (view.status.state === "playing" && holder.matches(":hover") && holder.querySelector(".plot"));

  async function rebuild() {
    if (isBusy) return;
    isBusy = true;
    try {
      while (isStale && !isGrowing && !view.isClosed && (isSeen || !holder.offsetHeight)) {
        const began = performance.now();
        if (!isInUse()) {
          isStale = false;
          const loaded = await load?.();
          if (!view.isClosed) await replaceOnceDrawn(holder, built(loaded));
        }
        await view.rest(REBUILD_MS, began);
      }
    } catch (error) {
      view.complain(error.message);
      if (error instanceof TypeError) throw error;
    } finally {
      isBusy = false;
    }
  }

  const sight = new IntersectionObserver((changes) => {
    isSeen = changes.at(-1).isIntersecting;
    if (!isSeen) return;
    for (const listener of missed) listener(view.tick);
    missed.clear();
    rebuild();
  });
  sight.observe(holder);
  Signal.removals?.push(() => (remove(), sight.disconnect()));
  for (const signal of [view.totalled, view.grown])
    signal.add(() => {
      // The totals and the ticks come apart, and a card needs both.
      isStale ||= signal === view.totalled || view.totalsRevisions === view.revisions;
      rebuild();
    });
  if (!load) holder.append(built());
  return holder;
}

/** The new content is drawn out of sight, so that nothing flickers. The focus keeps its place. */
async function replaceOnceDrawn(holder, fresh) {
  const old = holder.firstChild,
    stops = (node) => [...node.querySelectorAll("button, summary, a, input, select")];
  if (fresh.querySelector(".plot")) {
    fresh.className = "drawing";
    holder.append(fresh);
    await Promise.all(drawing);
  }
  const focus = stops(old).indexOf(document.activeElement),
    [before, after] = [old, fresh].map((node) => [...node.querySelectorAll(".scroll, details")]);
  const states = before.map(({ scrollTop, open }) => ({ scrollTop, open }));
  fresh.className = "";
  if (fresh.parentNode) old.remove();
  else old.replaceWith(fresh);
  if (before.length === after.length) after.forEach((node, i) => Object.assign(node, states[i]));
  stops(fresh)[focus]?.focus({ preventScroll: true });
}

/** Fills a node anew whenever the server's status gives `pick` another value. */
function whenTold(view, node, pick, content) {
  let shown;
  function update() {
    const picked = pick(view.status),
      text = JSON.stringify(picked ?? null);
    if (text !== shown) fill(node, content(picked));
    shown = text;
  }
  view.told.add(update);
  update();
  return node;
}

/** A button that sends a command, and shows its refusal at the head of the page. */
function commandButton(view, selector, text, send) {
  const button = el(selector, { type: "button" }, text);
  button.addEventListener("click", async () => {
    if (button.getAttribute("aria-disabled") === "true") return;
    button.setAttribute("aria-disabled", true);
    await view.attempt(send);
    button.setAttribute("aria-disabled", false);
  });
  return button;
}

function meter(name, [used, limit], shown) {
  const amount = [el("b", shown(used)), limit !== null && ` of ${shown(limit)}`],
    text = name === "cost" ? ["cost ", amount] : [amount, ` ${name}`];
  const bar = { value: used ?? 0, max: limit, low: 0.8 * limit, optimum: 0, "aria-label": name };
  return el("span.spent", el("span", text), limit > 0 && el("meter", bar));
}

function thinkers(view, { thinking, thinkers, player, tick }) {
  if (player)
    return [
      link(`${player} waits for your move`, () => {
        address.set({ tab: "play" });
        address.moved.emit();
        view.go({ tick: view.run.lastTick, agent: player });
      }),
    ];
  const named = thinking.slice(0, 5),
    more = thinkers - named.length;
  return (
    thinkers > 0 && [
      `Thinking in tick ${number(tick + 1)}: `,
      named.map((agent, i) => [i > 0 && ", ", link(agent, () => view.go({ agent }))]),
      more > 0 && (named.length ? ` and ${number(more)} more` : count(more, "agent")),
    ]
  );
}

function stateCard(view) {
  const { connection } = view;
  const state = whenTold(
    view,
    el("span.state", { id: "state", role: "status" }),
    ({ state }) => (connection.isOpen ? state : "lost"),
    (state) => [el(`i.lamp.${state}`), STATES[state] ?? "townsim cannot be reached"],
  );
  const doing = whenTold(
    view,
    el("span.doing", { id: "thinking" }),
    ({ state, thinking, thinkers, player, tick }) =>
      !view.hasControl || !["recorded", "ended"].includes(state)
        ? { thinking, thinkers, player: player?.turn && player.name, tick: thinkers && tick }
        : state,
    (now) =>
      now === "recorded"
        ? view.run.kind === "simulation" && [
            commandButton(view, "button.plain", "Resume", () => view.command("resume")),
            el("span.note", " Resuming or forking runs the code in the file."),
          ]
        : now === "ended"
          ? commandButton(view, "button.plain", `Run ${MORE_TICKS} more ticks`, () => {
              view.go({ tick: view.run.lastTick });
              return view.command("step", { ticks: MORE_TICKS });
            })
          : thinkers(view, now),
  );
  const spending = whenTold(
    view,
    el("span.spending", { id: "spending" }),
    ({ spending }) => spending,
    (spent) =>
      spent &&
      (view.run.hasModels || spent.calls[0] > 0) && [
        meter("calls", spent.calls, number),
        meter("tokens", spent.tokens, number),
        meter("cost", spent.cost, money),
      ],
  );
  const notices = whenTold(
    view,
    el("div.notices", { role: "alert" }),
    ({ failure, notices = [] }) => [[failure, view.refusal, view.trouble], notices],
    ([faults, notices]) => [
      faults.filter(Boolean).map((text) => el("p.bad", text)),
      notices.map((text) => el("p.note", text)),
    ],
  );
  return el("section.card", { id: "live" }, el("div.line", state, doing, spending), notices);
}

function showRun(number) {
  address.set({ run: number || null, tick: null, from: null, to: null });
  address.moved.emit();
}

function runTabs(view) {
  const { connection } = view;
  const name = ({ parent }, i) =>
    parent === null ? "The run" : `Fork ${i}${parent ? ` of fork ${parent}` : ""}`;
  const tabs = whenTold(
    view,
    el("span.tabs"),
    () => connection.runs.map((run, i) => [name(run, i), run.file]),
    (runs) =>
      runs.length > 1 &&
      runs.map(([name, file], i) =>
        el(
          "button",
          {
            "aria-current": i === view.number && "page",
            title: file ?? null,
            onclick: () => showRun(i),
          },
          name,
        ),
      ),
  );
  const watch = { href: connection.watchPath, target: "_blank", rel: "noreferrer" };
  return el(
    "nav",
    { id: "runs", "aria-label": "Runs" },
    tabs,
    view.hasControl
      ? el(
          "a",
          { ...watch, title: "It shows no private field, and controls nothing" },
          "Watch-only link",
        )
      : el("span.tag", "watching only"),
  );
}

/** A fork's map, with its parent's at the same tick beside it. */
function twoMaps(view, parent) {
  const half = (side, title) => {
    const caption = el("span.note");
    const update = () =>
      fill(caption, dotted(`tick ${number(side.tick)}`, side.run.story[side.tick]?.headline));
    side.onTick(update);
    const map = liveCard(side, (own) => {
      const card = mapCard(own);
      if (side.isBeside) card?.removeAttribute("id");
      return card;
    });
    return el(
      "div",
      { "data-side": title.toLowerCase() },
      el("p.side", el("b", title), caption),
      map,
    );
  };
  const follow = () => parent.show(view.tick, view.agent);
  parent.go = (...values) => view.go(...values);
  view.onTick(follow);
  view.onAgent(follow);
  parent.listen();
  return el(
    "div.pair",
    { onchange: () => address.moved.emit() },
    half(parent, "Parent"),
    half(view, "Fork"),
  );
}

function showCell(card) {
  card.scrollIntoView({ block: "nearest" });
  card.querySelector("textarea").focus({ preventScroll: true });
}

/** What `runPage` puts in a live page, in place of a report's own parts or besides them. */
function liveParts(view, parent) {
  const { run, hasControl } = view,
    canChange = hasControl && run.kind === "simulation",
    dialog = canChange && forkDialog(view),
    change = canChange && interveneCard(view);
  if (canChange)
    view.offers = (entry) =>
      ["Cell", "RefCell", "Reveal"].includes(entry.kind) &&
      el("button.offer", { onclick: () => dialog.without(entry) }, "Fork without this cell");
  return {
    mount: (build) => liveCard(view, build),
    head: [runTabs(view), dialog && dialog.node],
    buttons: canChange && [
      el("button.plain", { id: "to-cell", onclick: () => showCell(change) }, "Intervene"),
      el("button.plain", { id: "fork-here", onclick: () => dialog.here() }, "Fork from here"),
    ],
    state: stateCard(view),
    map: parent && twoMaps(view, parent),
    change,
    // The chart library takes as long to start as all the rest, so it waits until it is needed.
    metrics: run.metrics.length > 0 && liveCard(view, metricsCard, () => null),
    influence: hasControl && liveCard(view, influenceCard, () => view.get("network")),
    tabs: canChange && characterTabs(view),
  };
}

/** Shows the run that the address names, and another whenever it names another. */
async function livePage(page) {
  const connection = await new Connection().open();
  let shown = null,
    close = () => {};
  async function open() {
    const asked = Number(address.get("run")),
      number = Object.hasOwn(connection.runs, asked) ? asked : 0;
    if (number === shown) return;
    shown = number;
    const tick = address.get("tick") === null ? null : Number(address.get("tick")) || 0,
      { parent } = connection.runs[number];
    const views = await Promise.all(
      [number, parent].map((each) => each !== null && new LiveView(connection, each).open(tick)),
    );
    if (number !== shown) return;
    close();
    const [view, beside] = views;
    if (beside) beside.isBeside = true;
    const [content, remove] = Signal.collect(() => {
      const first = { agent: view.agent };
      view.restore(first);
      address.onChange(() => shown === number && view.restore(first));
      const content = runPage(view, liveParts(view, beside));
      view.listen();
      return content;
    });
    close = () => {
      remove();
      for (const each of views.filter(Boolean)) each.isClosed = true;
    };
    fill(page, content);
    document.title = `${view.run.title} · townsim`;
    page.dataset.run = number;
  }
  address.onChange(open);
  document.addEventListener("visibilitychange", () => connection.changed.emit());
  // A fork is asked for before the status names it.
  connection.changed.add(open);
  await open();
}
