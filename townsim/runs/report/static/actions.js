// What the cells of one tick did: by whom, and to whom.

/** A cell's changes, split by what they changed: other agents, other things, and the author. */
function targetsOf({ journal }, agents, entry) {
  const targets = new Map();
  for (const change of entry.changes) {
    const [name] = journal.slots[change[0]];
    if (!targets.has(name)) targets.set(name, []);
    targets.get(name).push(change);
  }
  const names = [...targets.keys()].filter((name) => name !== entry.author);
  const [people, things] = [true, false].map((is) => names.filter((x) => agents.has(x) === is));
  const changes = [...people, ...things, entry.author].flatMap((name) => targets.get(name) ?? []);
  return { entry, people, things, changes };
}

function actionRow(view, { entry, people, things, changes }, code) {
  const person = (agent) => link(agent, () => view.go({ agent })),
    targets = people.length ? people.slice(0, 6).map(person) : things.slice(0, 3),
    more = (people.length || things.length) - targets.length;
  return el(
    "div.act",
    el(
      "p",
      el("b", person(entry.author)),
      targets.map((target, i) => [i ? ", " : " → ", target]),
      more > 0 && ` and ${number(more)} more`,
    ),
    el("code", short(code ?? "", 240)),
    el(
      "div",
      some(changes, 2, (change) => changeButton(view, entry, change)),
    ),
  );
}

function actionsCard(view) {
  const { run, journal } = view;
  if (run.kind !== "simulation" || !run.agents.length) return null;
  const heading = el("span", "Actions"),
    counts = el("span.note"),
    list = el(run.agents.length > 4 ? "div.list" : "div.list.few");
  let isBusy = false,
    drawn = null;

  async function rowsOf(tick) {
    const agents = new Set(run.agents),
      { entries } = await journal.tick(tick);
    const acts = entries.filter((entry) => entry.author !== "world" && entry.changes.length);
    // A cell that called out goes on in later entries, which hold no code.
    const starts = await Promise.all(acts.map((act) => (act.cell ? journal.entry(act.cell) : act)));
    const reach = ({ people, things }) => (people.length ? 2 : things.length ? 1 : 0);
    return acts
      .map((entry, i) => [targetsOf(view, agents, entry), codeOf(starts[i] ?? entry)])
      .sort(([a], [b]) => reach(b) - reach(a));
  }

  // While a part is unpacked the clock may move on, so only the latest tick is drawn.
  async function update() {
    if (isBusy) return;
    isBusy = true;
    let tick, rows;
    try {
      do rows = await rowsOf((tick = view.tick));
      while (tick !== view.tick);
    } finally {
      isBusy = false;
    }
    if (drawn === `${tick} ${rows.length}`) return;
    drawn = `${tick} ${rows.length}`;
    const between = rows.filter(([{ people }]) => people.length).length,
      floor = run.unshown && between < rows.length ? "at least " : "",
      isKept = journal.start <= tick && tick <= journal.end;
    heading.textContent = `Actions in tick ${number(tick)}`;
    counts.textContent = rows.length
      ? `${count(rows.length, "cell")} changed something, and ${floor}${number(between)} of them another agent`
      : "";
    fill(
      list,
      some(rows, 40, ([targets, code]) => actionRow(view, targets, code)),
      !rows.length &&
        el("p.note", isKept ? "No cell changed anything." : "This page lacks this tick's turns."),
    );
    list.dataset.tick = tick;
  }

  view.onTick(update);
  view.onGrow(() => view.tick === run.lastTick && update());
  const titles = el(
    "div.act.titles",
    ["By whom → to whom", "Code", "Changes"].map((text) => el("span", text)),
  );
  return card("actions", heading, counts, titles, list);
}
