// The live page's tabs of a character: who it is, an interview with it, and playing it.

/** Draws what `load` gives for the view's tick and agent, while the tab is open. */
function followingTab(view, node, load, content) {
  let [isBusy, isStale, drawn] = [false, true, null];
  async function update() {
    isStale = true;
    if (isBusy || node.hidden) return;
    isBusy = true;
    while (isStale && !node.hidden) {
      isStale = false;
      const { tick, agent } = view,
        loaded = await load(tick, agent).catch((error) => error.message);
      if (view.isBackAt(node, tick) || drawn === (drawn = JSON.stringify([tick, agent, loaded])))
        continue;
      const wasOpen = new Set([...node.querySelectorAll("[open]")].map((x) => x.dataset.name));
      fill(node, typeof loaded === "string" ? el("p.note", loaded) : content(loaded));
      for (const each of node.querySelectorAll("details"))
        each.open = wasOpen.has(each.dataset.name);
      Object.assign(node.dataset, { tick, agent });
    }
    isBusy = false;
  }
  view.ticked.add(update);
  view.onAgent(update);
  return update;
}

function fieldRow(view, entity, { name, text, items, length, kind }) {
  const why = el("div"),
    path = `${entity.name}.${name}`;
  async function trace() {
    if (why.firstChild) return fill(why);
    view.hold(why);
    const holder = why.appendChild(el("div.why"));
    try {
      const number = await view.get("last-write", { name: path, tick: view.wanted }),
        entry = await view.journal.entry(number);
      const slots = entry?.changes.map(([slot]) => slot);
      const own = slots?.filter((slot) => view.journal.name(slot).startsWith(path));
      if (entry) await explain(view, entry, own, holder, 0);
      else fill(holder, el("p.note", `It was last written in cell ${number}.`));
    } catch (error) {
      fill(holder, el("p.note", error.message));
    }
  }
  const list = () =>
    el(
      "details",
      { "data-name": name },
      el("summary", short(text, 90)),
      length > items.length && el("p.note", `The last ${items.length} of ${number(length)}:`),
      el(
        "ul",
        items.map((item) => el("li", item)),
      ),
    );
  const small = (text, onclick) =>
    el("button.link", { onclick, "aria-label": `${text} ${name}` }, text);
  return el(
    "div.field",
    el("span.name", name),
    items?.length && text.length > 40 ? list() : el("bdi", text || '""'),
    el(
      "span.tools",
      kind && view.isOpen && small("edit", () => view.editField(`#${entity.number}`, name)),
      small("why?", trace),
    ),
    why,
  );
}

function aboutTab(view, node) {
  async function load(tick, name) {
    if (name === "orchestrator") throw new Error("The orchestrator is you, and has no fields.");
    const asks = view.isOpen && name !== "world";
    return Promise.all([
      view.get("entity", { name, tick }),
      asks && view.get("persona", { name }).catch(() => ""),
    ]);
  }
  return followingTab(view, node, load, ([entity, persona]) => [
    persona && [el("h3", "Persona, as it is now"), el("pre.prose", persona)],
    el("h3", `${entity.class}: its fields after this tick`),
    entity.fields.filter(({ name }) => name !== "name").map((each) => fieldRow(view, entity, each)),
    entity.memories.length > 0 && [
      el("h3", "Memories, newest first"),
      some(entity.memories, 8, ([tick, text, isReflection]) =>
        el("p.memory", el("span.note", `tick ${tick} `), isReflection ? el("i", text) : text),
      ),
    ],
  ]);
}

function interviewTab(view, node) {
  const box = draftBox("textarea", "Question", "What are your plans, and why?");
  async function send() {
    await view.command("interview", { agent: view.agent, tick: view.tick, text: box.value });
    box.clear();
  }
  const note = el("p.note", "It answers as it was after this tick. The run keeps no trace of it.");
  const answers = whenTold(
    view,
    el("div.log"),
    ({ interviews }) => interviews.filter(({ agent }) => agent === view.agent).reverse(),
    (asked) =>
      asked.map(({ tick, question, text, error, standIn, tokens }) =>
        el(
          "div",
          el("p", el("b", question)),
          error ? el("pre.error", error) : el("pre.prose", text),
          el(
            "p.note",
            dotted(
              `after tick ${tick}`,
              count(tokens, "token"),
              standIn && "a model stood in for it",
            ),
          ),
        ),
      ),
  );
  fill(node, commandForm([note, box], "Ask", send, { waiting: () => "Asking…" }), answers);
}

function playTab(view, node) {
  const box = draftBox("textarea.code", "Your move", "Python, with the character's rights");
  const act = (code) => view.command("act", { code, step: view.status.player?.turn?.step ?? 0 });
  const pass = commandButton(view, "button.plain", "End turn", () => act(""));
  async function send() {
    if (!box.value.trim()) throw new Error("Type a move, or end the turn.");
    await act(box.value);
    box.select();
  }
  const form = commandForm(box, "Act", send, { beside: pass });
  const handOver = (text, agent) =>
    commandButton(view, agent ? "button.strong" : "button.plain", text, async () => {
      await view.command("take-over", { agent });
      if (agent) view.go({ tick: Infinity }, { step: false });
      if (agent && !view.isRunning) await view.command("step");
    });
  const head = whenTold(
    view,
    el("div.buttons"),
    ({ person }) => [person, view.agent],
    ([person, agent]) =>
      person === agent
        ? [handOver("Hand back", null), el("span.note", "The run waits for each of your turns.")]
        : view.run.agents.includes(agent)
          ? [
              handOver(`Take over ${short(agent, 24)}`, agent),
              el(
                "span.note",
                "From the next tick, you are told what it is told, and write its cells.",
              ),
            ]
          : el("span.note", "Choose a character to play."),
  );
  const own = ({ player, person }) => (player?.name === view.agent && person ? player : null);
  function openingOf(text) {
    const [call, about] = text.split("  # "),
      start = call.replace(/\(.*/s, call.includes("()") ? "()" : "(");
    function use() {
      box.value = start;
      box.focus();
    }
    return el("button.opening", { onclick: use }, call, " ", el("span.note", about));
  }
  const turn = whenTold(
    view,
    el("div", { id: "your-turn" }),
    (status) => own(status) && (own(status).turn ?? (view.isRunning ? "waits" : "rests")),
    (turn) => {
      form.hidden = !turn?.step;
      if (!turn) return null;
      if (turn === "waits") return el("p.note", "Its next turn is yet to come.");
      if (turn === "rests") return el("p.note", "Press Step or Play for its next turn.");
      return [
        el("h3", `Tick ${turn.tick}: your turn`),
        el("pre.prose", turn.observation),
        turn.recalled.map((memory) => el("p.memory", memory)),
        el("div.openings", turn.actions.map(openingOf)),
        el("details", el("summary", "All its names and fields"), el("pre", turn.reference)),
      ];
    },
  );
  const results = whenTold(
    view,
    el("div.log"),
    (status) => own(status)?.lines.toReversed() ?? [],
    (lines) => lines.map((line) => el("div", resultLines(line))),
  );
  fill(node, head, turn, form, results);
}

/** The tabs that come after the turn's. Each has a `node`, and may have `shown` to call as it opens. */
function characterTabs(view) {
  const whenOpen = (build) => (view, node) => {
    const [inner, closed] = [el("div"), el("p.note", "Resume or fork the run first.")];
    build(view, inner);
    view.told.add(() => ([inner.hidden, closed.hidden] = [!view.isOpen, view.isOpen]));
    fill(node, inner, closed);
  };
  return Object.entries({
    About: aboutTab,
    Interview: whenOpen(interviewTab),
    Play: whenOpen(playTab),
  }).map(([title, build]) => {
    const node = el("div.tab", { id: `tab-${title.toLowerCase()}`, hidden: "", tabindex: -1 });
    return { title, node, shown: build(view, node) };
  });
}

/** A call's whole prompt, which is loaded when it is opened. */
function promptDetails(view, call) {
  const details = el("details.prompt", el("summary", "The whole prompt"));
  async function load() {
    view.hold(details);
    const messages = await view
      .get("prompt", { entry: call.id })
      .catch((error) => [{ role: "", content: error.message }]);
    const shown = messages.map(({ role, content }) => [
      el("p.note", role),
      el("pre.prose", content),
    ]);
    details.append(fill(new DocumentFragment(), shown));
  }
  details.addEventListener("toggle", load, { once: true });
  return details;
}
