// The live page's ways to change a run: the orchestrator's cell, a field's form, and a fork.

/** A form whose button sends it, and that shows a refusal. Ctrl+Enter sends it too. */
function commandForm(content, text, send, { waiting = () => "", beside = null } = {}) {
  const button = el("button.strong", { type: "submit" }, text),
    answer = el("p.answer", { role: "status" });
  const form = el("form", content, el("div.buttons", button, beside, answer));
  let isBusy = false;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isBusy) return;
    button.setAttribute("aria-disabled", (isBusy = true));
    fill(answer, el("span.note", waiting()));
    try {
      await send();
      fill(answer);
    } catch (error) {
      fill(answer, el("span.bad", error.message));
    }
    button.setAttribute("aria-disabled", (isBusy = false));
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  return form;
}

/** A box whose text outlasts a reload. */
function draftBox(selector, label, placeholder) {
  const box = el(selector, { "aria-label": label, placeholder, rows: 2, spellcheck: "false" });
  box.autocapitalize = "off";
  box.value = sessionStorage.getItem(label) ?? "";
  box.addEventListener("input", () => sessionStorage.setItem(label, box.value));
  box.clear = () => {
    box.value = "";
    sessionStorage.removeItem(label);
  };
  return box;
}

function resultLines({ code, output, error, changes = [], warning }) {
  return [
    code && el("pre.code", code),
    output && el("pre", output),
    changes.map((change) => el("p.made", change)),
    error && el("pre.error", error),
    warning && el("p.bad", warning),
  ];
}

const afterTick = (view) => () =>
  view.status.inTick ? `It will run when tick ${number(view.status.tick + 1)} has ended.` : "";

function cellForm(view) {
  const box = draftBox("textarea.code", "Cell", "");
  const hint = () => {
    const root = view.status.roots?.find((name) => name !== "world") ?? "world";
    box.placeholder = `Python, with all rights. ${root}? lists the fields.`;
  };
  view.told.add(hint);
  async function send() {
    if (!box.value.trim()) throw new Error("Type some Python first.");
    await view.command("execute", { code: box.value });
    box.select();
  }
  return commandForm([el("h3", "Run a cell"), box], "Run", send, { waiting: afterTick(view) });
}

function fieldForm(view) {
  const owner = el("select", { "aria-label": "Entity" }),
    field = el("select", { "aria-label": "Field" }),
    value = el("textarea", { "aria-label": "Value", rows: 1, spellcheck: "false" }),
    isOn = el("input", { type: "checkbox", "aria-label": "True" }),
    toggle = el("label", { hidden: "" }, isOn, "True");
  let entity = { fields: [] },
    isTyping = false;
  const chosen = () => entity.fields.find(({ name }) => name === field.value);
  function showValue() {
    const { kind, typed = "" } = chosen() ?? {};
    [value.value, isOn.checked, isTyping] = [typed, typed === "True", false];
    [value.hidden, toggle.hidden] = [kind === "bool", kind !== "bool"];
  }
  function choose(select, options, wanted) {
    const listed = JSON.stringify(options);
    if (select.listed !== listed)
      fill(
        select,
        options.map(([value, text]) => el("option", { value }, text)),
      );
    select.listed = listed;
    select.value = options.some(([value]) => `${value}` === wanted) ? wanted : options[0]?.[0];
  }
  async function load(name = owner.value ? `#${owner.value}` : "world") {
    const ticket = (load.ticket = {}),
      found = await view.get("entity", { name }).catch(() => view.get("entity", { name: "world" }));
    if (ticket !== load.ticket) return;
    const keeps = isTyping && found.number === entity.number;
    entity = found;
    const others = entity.others.map(([number, label, kind]) => [number, `${label} (${kind})`]);
    if (!others.some(([number]) => number === entity.number)) others.push([entity.number, name]);
    choose(owner, others, `${entity.number}`);
    const plain = entity.fields.filter(({ kind, name }) => kind && name !== "tick");
    choose(
      field,
      plain.map(({ name }) => [name, name]),
      field.value,
    );
    if (!keeps) showValue();
  }
  async function send() {
    const { name, kind } = chosen() ?? {};
    if (!name) throw new Error("It has no field of plain data. Run a cell to change it.");
    const text = kind === "bool" ? (isOn.checked ? "True" : "False") : value.value;
    await view.command("assign", { entity: entity.number, name, text, is_text: kind === "str" });
    isTyping = false;
  }
  owner.addEventListener("change", () => load());
  field.addEventListener("change", showValue);
  for (const input of [value, isOn]) input.addEventListener("input", () => (isTyping = true));
  value.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  const content = [el("h3", "Set a field"), el("div.row", owner, field), value, toggle];
  const form = commandForm(content, "Set", send, { waiting: afterTick(view) });
  let loadedAt = null;
  const refresh = () => {
    const { state, revision } = view.status;
    if (!view.isOpen || revision === loadedAt || (loadedAt !== null && state === "playing")) return;
    loadedAt = revision;
    load().catch((error) => view.complain(error.message));
  };
  view.told.add(refresh);
  view.editField = async (name, wanted) => {
    await load(name);
    field.value = wanted;
    showValue();
    form.scrollIntoView({ block: "nearest" });
    (value.hidden ? isOn : value).focus();
  };
  return form;
}

function interveneCard(view) {
  const log = el("div.log", { id: "console" });
  let shown, newest;
  function update() {
    const lines = view.status.console.toReversed().map((line) => {
      const edit = !line.error && view.run.interventions.find(({ entry }) => entry === line.entry);
      return el(
        "div",
        el("p.note", `After tick ${number(line.tick)}, as cell ${line.entry}`),
        resultLines(line),
        edit && [reachOf(edit, view), offerFor(view, edit)],
      );
    });
    const texts = JSON.stringify(lines.map((line) => line.textContent));
    if (texts !== shown) fill(log, lines);
    shown = texts;
  }
  const forms = el("div.halves", cellForm(view), fieldForm(view)),
    closed = el("p.note", "Resume or fork the run to change it.");
  view.told.add(() => {
    forms.hidden = !view.isOpen;
    closed.hidden = view.isOpen;
    if (newest !== (newest = view.status.console.at(-1)?.entry)) update();
  });
  view.totalled.add(update);
  const when = el("span.note", "As the orchestrator, after the newest tick. Each is recorded.");
  return card("intervene", "Intervene", when, forms, closed, log);
}

/** Gives the dialog's `node`, and two ways to open it: `here()` and `without(entry)`. */
function forkDialog(view) {
  const title = el("h2", { id: "fork-title" }),
    choices = el("div.choices"),
    box = draftBox("textarea.code", "Change", "Python to run there, as the orchestrator");
  let tick = null;
  const choice = (name, value, text, checked = false) =>
    el("label", el("input", { type: "checkbox", name, value, checked: checked && "" }), text);
  const cell = (number, code, by, checked) =>
    choice("cell", number, el("span", el("code", short(code, 120)), el("span.note", by)), checked);
  async function send() {
    const ticked = (name) => new FormData(form).getAll(name);
    const number = await view.command("fork", {
      tick,
      code: box.value,
      without_cells: ticked("cell").map(Number),
      without_agents: ticked("agent"),
    });
    box.clear();
    node.close();
    showRun(number);
  }
  const form = commandForm(
    [
      title,
      el("h3", "Change"),
      box,
      choices,
      el(
        "p.note",
        "The fork is a new run file, and runs until it is level with this run. Replies are used " +
          "again where the prompts are the same. Other calls count against the same budget.",
      ),
    ],
    "Fork",
    send,
    {
      waiting: () => "Starting the fork…",
      beside: el("button.plain", { type: "button", onclick: () => node.close() }, "Cancel"),
    },
  );
  const node = el("dialog", { "aria-labelledby": "fork-title" }, form);
  function open(heading, options) {
    fill(title, heading);
    fill(choices, options.length > 0 && [el("h3", "Leave out"), options]);
    fill(form.querySelector(".answer"));
    node.showModal();
  }
  return {
    node,
    here() {
      tick = view.tick;
      const later = view.run.interventions.filter((each) => each.tick > tick || each.isLast);
      const canMiss = view.run.agents.includes(view.agent) && tick < view.run.lastTick;
      open(
        `Fork after tick ${number(tick)}`,
        [
          ...later
            .slice(0, 8)
            .map((each) => cell(each.entry, each.code, ` ${whenOf(each)}`, false)),
          canMiss && choice("agent", view.agent, `${view.agent}'s later turns`),
        ].filter(Boolean),
      );
    },
    without({ number: entry, text = "", author }) {
      tick = null;
      const only = cell(entry, text, ` by ${author}`, true);
      only.firstChild.required = true;
      open(`Fork from just before cell ${entry}`, [only]);
    },
  };
}
