// The panel of one agent in one tick: what it saw, wrote and changed.

const OUTSIDERS = ["world", "orchestrator"];
const HOOKS = new Map([
  ["Setup", "setup()"],
  ["Step", "step()"],
  ["Inject", "inject()"],
  ["BeginTick", "the clock"],
]);
const KEPT_PARTS = 8;

/** The run's entries. A part is unpacked when it is needed, and the latest few are kept. */
class Journal {
  constructor({ turns, span }) {
    Object.assign(this, turns, { start: span[0], open: new Map() });
  }

  part(column, wanted) {
    const i = lastUpTo(this.index.length, (i) => this.index[i][column], wanted);
    if (i < 0) return { entries: [], calls: [], problems: [] };
    if (!this.open.has(i)) this.open.set(i, unpack(`turns${i}`).json());
    const part = this.open.get(i);
    if (this.open.size > KEPT_PARTS) this.open.delete(this.open.keys().next().value);
    return part;
  }

  async tick(tick) {
    const { entries, calls, problems } = await this.part(0, tick);
    const now = (each) => each.tick === tick;
    return {
      entries: entries.filter(now),
      calls: calls.filter(now),
      problems: problems.filter(([at]) => at === tick),
    };
  }

  async entry(wanted) {
    const { entries } = await this.part(1, wanted);
    const found = entries[lastUpTo(entries.length, (i) => entries[i].number, wanted)];
    return found?.number === wanted ? found : null;
  }

  /** What the authors of these cells had been told in an earlier tick, if nothing since. */
  async earlierSights(entries) {
    const numbers = new Set(entries.map((entry) => entry.saw).filter(Boolean));
    return (await Promise.all([...numbers].map((number) => this.entry(number)))).filter(Boolean);
  }

  name(slot) {
    return this.slots[slot].join("");
  }
}

function changeText(journal, [slot, before, after]) {
  const old = before !== null && [el("bdi.old", short(before, 160)), " → "];
  return [el("b", journal.name(slot)), " ", old, el("bdi.new", after)];
}

function changeButton(view, entry, change, byline) {
  const button = el(
    "button.change",
    { "aria-expanded": "false" },
    changeText(view.journal, change),
    byline && el("span.old", ` by ${entry.author}`),
  );
  const holder = el("div", button);
  button.addEventListener("click", async () => {
    const opening = button.getAttribute("aria-expanded") === "false";
    button.setAttribute("aria-expanded", opening);
    button.nextSibling?.remove();
    view.hold(button);
    if (opening) await explain(view, entry, [change[0]], holder.appendChild(el("div.why")), 0);
  });
  return holder;
}

const figuresOf = ({ figures = [] }) => figures.map(([src, alt]) => el("img.figure", { src, alt }));

function callDetails(call, open, view) {
  const who =
    call.purpose === "person"
      ? `Sent by ${view?.run.settings.person_client ?? "a person"}`
      : dotted(
          call.model,
          call.purpose,
          call.reused ? "from the record" : count(call.tokens, "token"),
        );
  return el(
    "details",
    { open: open && "" },
    el("summary", who),
    call.told && [el("p.note", "The last message of the prompt"), el("pre.prose", call.told)],
    view instanceof LiveView && promptDetails(view, call),
    call.reasoning && [el("p.note", "Reasoning"), el("pre.prose", call.reasoning)],
    call.text && [el("p.note", "Reply"), el("pre.prose", call.text)],
    call.error && el("pre.error", call.error),
    figuresOf(call),
  );
}

function turnSections(view, agent, { entries, calls, problems, sights, active, before }) {
  const { journal } = view,
    own = [...before, ...entries.filter((entry) => entry.author === agent)];
  const section = (name, title, content) =>
    content.length > 0 && el("div", { "data-part": name }, el("h3", title), content);
  const changesIn = (list) =>
    list.flatMap((entry) => entry.changes.map((change) => [entry, change]));
  const seen = [...sights, ...own].filter((entry) => entry.kind === "Observe" && entry.text);
  const acts = own.filter(
    (entry) =>
      entry.kind !== "Observe" &&
      (entry.text || entry.output || entry.error || entry.changes.length),
  );
  const done = changesIn(entries.filter((entry) => entry.author !== agent)).filter(
    ([, [slot]]) => journal.slots[slot][0] === agent,
  );
  const omitted = sum(entries.map((entry) => entry.omitted ?? 0));
  const hasRounds = entries.some((entry) => entry.round);
  const roundNote = (entry) =>
    hasRounds && !OUTSIDERS.includes(agent) && el("p.note", `Round ${entry.round ?? 0}:`);
  const sections = [
    section(
      "saw",
      "Saw",
      seen.map((entry) => [
        sights.length > 0 && el("p.note", `In tick ${entry.tick}:`),
        roundNote(entry),
        el("pre.prose", entry.text),
      ]),
    ),
    section(
      "wrote",
      agent === "world" ? "Ran" : "Wrote",
      some(acts, 10, (entry) => [
        before.includes(entry) && el("p.note", `After tick ${entry.tick} had ended:`),
        roundNote(entry),
        entry.kind === "Reveal" && el("p.note", "Its sealed moves were made:"),
        codeOf(entry) && el("pre.code", codeOf(entry)),
        entry.output && el("pre", entry.output),
        figuresOf(entry),
        entry.error && el("pre.error", entry.error),
      ]),
    ),
    section(
      "problems",
      "Problems",
      problems.filter(([, who]) => who === agent).map(([, , message]) => el("pre.error", message)),
    ),
    section(
      "changed",
      "Changed",
      changesIn(own).length || !own.length
        ? some(changesIn(own), 12, ([entry, change]) => changeButton(view, entry, change))
        : [el("p.note", acts.length ? "Nothing." : "Nothing: it ran no code.")],
    ),
    section(
      "others",
      "Changed by others",
      some(done, 6, ([entry, change]) => changeButton(view, entry, change, true)),
    ),
    section(
      "calls",
      "Replies",
      some(
        calls.filter((call) => call.agent === agent),
        10,
        (call) => callDetails(call, !own.length, view),
      ),
    ),
  ];
  return [
    own.length || calls.some((call) => call.agent === agent)
      ? null
      : idleNote(view, active ?? entries.map((entry) => entry.author)),
    sections,
    omitted > 0 && el("p.note", `Left out: ${count(omitted, "more change")} of the setup.`),
  ];
}

function idleNote(view, authors) {
  const active = [...new Set(authors)].filter((name) => name !== "world" && name !== view.agent);
  return el(
    "p.note",
    view.run.kind !== "simulation"
      ? "It ran nothing."
      : view.tick
        ? "It had no turn in this tick."
        : "Tick 0 is the world as it was set up. Turns begin in tick 1.",
    active.length > 0 && " See ",
    active.slice(0, 12).map((agent, i) => [i > 0 && ", ", link(agent, () => view.go({ agent }))]),
    active.length > 12 && " and others",
  );
}

function codeOf({ kind, text }) {
  if (kind === "Inject" || kind === "Bridge")
    return text ? `${kind.toLowerCase()}(${text.split(" = #")[0]})` : "";
  return HOOKS.get(kind) ?? text;
}

/** The orchestrator's edits from between this tick and the one before, which are marked at this. */
async function editsBefore({ run, journal }, tick) {
  const edits = run.interventions.filter((each) => each.tick === tick && each.ranIn < tick);
  const numbers = new Set(edits.map(({ entry }) => entry));
  if (!numbers.size) return [];
  const { entries } = await journal.tick(tick - 1, "orchestrator");
  return entries.filter(({ number }) => numbers.has(number));
}

/** Buttons that show one of the tabs. The first is shown unless the address names another. */
function tabBar(tabs) {
  const buttons = tabs.map(({ title }, i) =>
    el("button", { onclick: () => choose(i ? title.toLowerCase() : null) }, title),
  );
  function choose(tab) {
    address.set({ tab });
    show();
  }
  function show() {
    const named = tabs.findIndex(({ title }) => title.toLowerCase() === address.get("tab"));
    tabs.forEach(({ node, shown }, i) => {
      const wasHidden = node.hidden;
      node.hidden = i !== Math.max(0, named);
      if (node.hidden) buttons[i].removeAttribute("aria-current");
      else buttons[i].setAttribute("aria-current", "true");
      if (wasHidden && !node.hidden) shown?.();
    });
  }
  address.onChange(show);
  show();
  return el("div.tabs", buttons);
}

/** `tabs` come after the turn's, each with a `title` and a `node`. */
function agentPanel(view, tabs = []) {
  const { run, journal } = view;
  const names = () => [...run.agents, ...OUTSIDERS.filter((name) => journal.names.includes(name))];
  if (!names().length) return null;
  const select = menu("Agent", [], "", (agent) => view.go({ agent }));
  const when = el("span.note"),
    body = el("div", { id: "turn", tabindex: -1 });
  let [busy, drawn] = [false, null];

  function listAgents() {
    if (select.length === names().length) return;
    fill(
      select,
      names().map((value) => el("option", { value }, value)),
    );
    select.value = view.agent;
  }

  function showWho() {
    const { tick, agent } = view,
      gone = run.gone[run.agents.indexOf(agent)];
    if (select.value !== agent) select.value = agent;
    when.textContent = dotted(
      run.kind === "simulation" && `tick ${number(tick)}`,
      playedBy(run, agent),
      gone <= tick && `left in tick ${number(gone)}`,
    );
  }

  // While a turn is loaded the clock may move on. It is drawn all the same, and then the latest.
  async function update() {
    showWho();
    if (busy || body.hidden) return;
    busy = true;
    try {
      let tick, agent;
      do {
        ({ tick, agent } = view);
        const turn = await journal.tick(tick, agent),
          own = turn.entries.filter((entry) => entry.author === agent);
        const sights = await journal.earlierSights(own),
          before = agent === "orchestrator" ? await editsBefore(view, tick) : [];
        if (agent === view.agent && !view.isBackAt(body, tick))
          drawTurn(tick, agent, { ...turn, sights, before });
      } while (tick !== view.tick || agent !== view.agent);
    } catch (error) {
      fill(body, el("p.bad", error.message));
      drawn = null;
      if (error instanceof TypeError) throw error;
    } finally {
      busy = false;
    }
  }

  function drawTurn(tick, agent, turn) {
    const index = run.agents.indexOf(agent);
    const traits = Object.entries(run.traits)
      .map(([name, tracks]) => [name, valueAt(tracks[index], tick)])
      .filter(([, value]) => value !== undefined && value !== "");
    const kept = journal.start <= tick && tick <= journal.end;
    const content = fill(
      new DocumentFragment(),
      kept
        ? turnSections(view, agent, turn)
        : el(
            "p.note",
            `This page holds the turns of ticks ${journal.start} to ${journal.end}. For others, make it with --start and --end.`,
          ),
      traits.length > 0 && [
        el("h3", run.kind === "simulation" ? "After this tick" : "Its fields"),
        el(
          "p.traits",
          traits.map(([name, value]) => el("span", el("span", name), " ", el("bdi", shown(value)))),
        ),
      ],
    );
    // To draw the same again would close each why that is open.
    if (drawn === (drawn = `${tick} ${agent} ${content.textContent}`)) return;
    if (body.contains(document.activeElement)) moveFocus(body);
    fill(body, content);
    Object.assign(body.dataset, { tick, agent });
  }

  /** A link that names an agent leads to the panel. The map and the menu keep the focus. */
  function reveal() {
    const from = document.activeElement;
    if (from === select) return;
    if (from?.matches(".link, body")) moveFocus(all.find(({ node }) => !node.hidden).node);
    const { top, bottom } = panel.getBoundingClientRect(),
      bar = document.getElementById("clock")?.getBoundingClientRect().bottom ?? 0;
    if (top > innerHeight - 120 || bottom < bar + 120) panel.scrollIntoView();
  }

  const all = [{ title: "Turn", node: body, shown: update }, ...tabs];
  const panel = el(
    "aside.card",
    { id: "side" },
    el("div.head", select, when),
    tabs.length > 0 && tabBar(all),
    all.map(({ node }) => node),
  );
  listAgents();
  view.onGrow(listAgents);
  view.onTick(update);
  view.onAgent(update);
  view.named.add(reveal);
  view.totalled?.add(showWho);
  return panel;
}

function playedBy(run, agent) {
  if (run.kind !== "simulation" || OUTSIDERS.includes(agent)) return "";
  return agent === run.settings.person
    ? `played by ${run.settings.person_client ?? "a person"}`
    : run.usage.played.includes(agent)
      ? ""
      : run.hasModels
        ? run.lastTick > 0 && "no model call"
        : "rule-based";
}
