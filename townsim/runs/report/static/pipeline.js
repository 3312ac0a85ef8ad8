// A pipeline's stages: what each took and gave, and every attempt on a time line.

const STATUSES = new Map([
  ["passed", ["#2a9d78", ".good"]],
  ["reused", [GREY, ""]],
  ["skipped", [FAINT, ""]],
  ["rejected", ["#e8871e", ".warm"]],
  ["fell back", [PARTING, ".warm"]],
  ["failed", [BAD, ".bad"]],
]);
const statusColour = (status) => STATUSES.get(status)?.[0] ?? GREY;
const statusTag = (status) => el(`span.tag${STATUSES.get(status)?.[1] ?? ""}`, status);
const seconds = (value) =>
  `${value < 0.01 ? "<0.01" : number(Number(value.toPrecision(2)))}\u00a0s`;

const labelOf = ({ name, item }) => (Number.isInteger(item) ? `${name}[${item}]` : name);

/** Lists of the attempts that share a key, in the order in which each list began. */
function grouped(attempts, keyOf) {
  const groups = new Map();
  for (const attempt of [...attempts].sort((a, b) => a.started - b.started || a.id - b.id)) {
    if (!groups.has(keyOf(attempt))) groups.set(keyOf(attempt), []);
    groups.get(keyOf(attempt)).push(attempt);
  }
  return [...groups.values()];
}

/** The stages in columns: each stands after those whose outputs it takes, and above its review. */
function columnsOf(stages) {
  const makers = new Map(),
    depths = new Map(),
    floors = new Map(),
    columns = [];
  for (const attempts of stages) {
    const first = attempts[0],
      last = attempts.at(-1);
    const makerOf = (name) => makers.get(last.each?.[name] ?? name);
    const needs = [...Object.keys(first.inputs), ...(first.when ?? [])].filter(makerOf);
    // What a later pass adds stands after all that came before it.
    if (!floors.has(first.pass)) floors.set(first.pass, columns.length);
    const after = needs.map((name) => makerOf(name).depth + 1);
    const depth = depths.get(last.reviews) ?? most([floors.get(first.pass), ...after]);
    const sources = new Map(needs.map((name) => [name, makerOf(name)]));
    (columns[depth] ??= []).push({ attempts, sources });
    depths.set(last.name, depth);
    for (const name of last.reviews ? [] : Object.keys(last.outputs))
      if (last.status !== "skipped" || !makers.has(name))
        makers.set(name, { stage: last.name, depth });
  }
  return columns;
}

/** What the last attempts gave as one output: a single preview, or one for each item. */
function previewsOf(name, endings) {
  const preview = (attempt) => {
    const text = attempt.status === "failed" ? undefined : attempt.previews?.[name];
    const shown = text !== undefined && el(text.includes("\n") ? "pre.preview" : "p.preview", text);
    return Number.isInteger(attempt.item)
      ? el("div.item", el("span.note", `[${attempt.item}]`), shown || statusTag(attempt.status))
      : shown;
  };
  return some(endings, 4, preview);
}

function stageBox(view, { attempts, sources }) {
  const last = attempts.at(-1),
    total = (name) => sum(attempts.map((attempt) => attempt[name]));
  const endings = grouped(
    attempts.filter((attempt) => attempt.pass === last.pass),
    labelOf,
  )
    .map((each) => each.at(-1))
    .sort((a, b) => a.item - b.item);
  const statuses = grouped(endings, (attempt) => attempt.status).map((each) => each[0].status);
  const worst = [...STATUSES.keys()].findLast((status) => statuses.includes(status));
  const names = (title, types, more) =>
    Object.keys(types).length > 0 && [
      el("h3", title),
      el(
        "ul",
        Object.entries(types).map(([name, type]) =>
          el("li", el("code", el("b", name), type && type !== "Any" && `: ${type}`), more(name)),
        ),
      ),
    ];
  const origin = (name) =>
    el(
      "span.note",
      last.each?.[name] && `, each of ${last.each[name]}`,
      sources.has(name) && ` from ${sources.get(name).stage}`,
    );
  const worker = view.run.agents.includes(last.worker)
    ? link(last.worker, () => view.go({ agent: last.worker }))
    : last.worker;
  const tries = attempts.filter(({ status }) => !["reused", "skipped"].includes(status)).length;
  const isSkipped = worst === "skipped" && statuses.length === 1;
  return el(
    "div.stage",
    { style: `border-top-color:${statusColour(worst)}` },
    el("div.head", el("h2", last.name), el("span", statuses.map(statusTag))),
    el(
      "p.note",
      (last.worker !== last.name || worker !== last.worker) && ["by ", worker, " · "],
      isSkipped
        ? last.problem
        : dotted(
            Number.isInteger(last.item) && count(endings.length, "item"),
            tries > endings.length && count(tries, "attempt"),
            seconds(total("seconds")),
            total("calls") > 0 && count(total("tokens"), "token").replace(" ", "\u00a0"),
          ),
    ),
    !last.reviews &&
      !isSkipped && [last.task && el("p.task", last.task), names("Takes", last.inputs, origin)],
    !isSkipped && names("Gives", last.outputs, (name) => previewsOf(name, endings)),
  );
}

/** Where each pass lies on the time line. A long pause between two, as after a kill, is cut out. */
function passesOf(attempts) {
  const passes = grouped(attempts, (attempt) => attempt.pass).map((each) => ({
    pass: each[0].pass,
    start: each[0].started,
    end: most(each.map((attempt) => attempt.started + attempt.seconds)),
  }));
  const busy = sum(passes.map(({ start, end }) => end - start));
  passes.forEach((each, i) => {
    const before = passes[i - 1],
      pause = before ? each.start - before.end : 0;
    each.isCut = pause > busy / 2;
    each.origin = before ? before.origin + (each.isCut ? pause : 0) : each.start;
  });
  return new Map(passes.map((each) => [each.pass, each]));
}

const statusesIn = (attempts) =>
  [...STATUSES.keys()].filter(
    (status) => status !== "skipped" && attempts.some((each) => each.status === status),
  );
const statusLegend = (attempts) =>
  el(
    "div.legend",
    statusesIn(attempts).map((status) => key(statusColour(status), status)),
  );

/** A row for each stage or, with `byWorker`, for each worker. */
function attemptsChart(source, all, { byWorker = false, pass = "" } = {}) {
  const attempts = all.filter((attempt) => attempt.status !== "skipped"),
    passes = passesOf(attempts);
  if (!attempts.length) return null;
  const rowOf = byWorker ? (attempt) => attempt.worker : labelOf,
    groupOf = byWorker ? rowOf : (attempt) => attempt.reviews ?? attempt.name;
  const labels = grouped(attempts, groupOf).flatMap((each) =>
    grouped(each, rowOf)
      .sort((a, b) => a[0].item - b[0].item)
      .map(([first]) => rowOf(first)),
  );
  const rows = new Map(labels.map((label, i) => [label, i])),
    height = Math.min(28, 900 / labels.length),
    named = [...labels.keys()].filter((i) => i % Math.ceil(14 / height) === 0);
  const node = plot(44 + height * labels.length),
    startOf = (attempt) => attempt.started - passes.get(attempt.pass).origin;
  const end = most(attempts.map((attempt) => startOf(attempt) + attempt.seconds));
  const cuts = [...passes.values()].filter((each) => each.isCut);
  const caption = {
    source,
    height: 70 + height * labels.length,
    name: `stages ${pass}`,
    title: `Each attempt at a stage, by time${pass && `, in ${pass}`}`,
    x: "time since the start",
    y: byWorker ? "worker" : "stage",
    legend: [
      ...statusesIn(attempts).map((status) => ["box", statusColour(status), status]),
      cuts.length > 0 && ["dotted", SOFT, "a pause that is left out"],
    ],
  };
  draw(
    node,
    caption,
    [
      {
        type: "bar",
        orientation: "h",
        width: 0.7,
        text: attempts.map((attempt) => (byWorker ? literal(labelOf(attempt)) : "")),
        textposition: "inside",
        insidetextanchor: "middle",
        textangle: 0,
        textfont: { color: "#fff" },
        hoverinfo: "text",
        y: attempts.map((attempt) => rows.get(rowOf(attempt))),
        base: attempts.map(startOf),
        x: attempts.map((attempt) => Math.max(attempt.seconds, end / 120)),
        hovertext: attempts.map((attempt) =>
          literal(`${labelOf(attempt)}: ${attempt.status}, ${seconds(attempt.seconds)}`),
        ),
        marker: {
          color: attempts.map((attempt) => statusColour(attempt.status)),
          line: { color: "#fff", width: height > 10 ? 0.5 : 0 },
        },
      },
    ],
    {
      barmode: "overlay",
      uniformtext: { mode: "hide", minsize: 10 },
      shapes: cuts.map(({ start, origin }) => ({
        type: "line",
        yref: "paper",
        x0: start - origin,
        x1: start - origin,
        y0: 0,
        y1: 1,
        line: { color: SOFT, width: 1, dash: "dot" },
      })),
      xaxis: axis({ ticksuffix: " s", rangemode: "tozero" }),
      yaxis: axis({
        tickvals: named,
        ticktext: named.map((i) => literal(short(labels[i], 30))),
        autorange: "reversed",
        automargin: true,
        showgrid: false,
        ticklabelstandoff: 8,
        tickfont: { color: INK, size: 12 },
      }),
    },
  );
  return [node, cuts.length > 0 && el("p.note", "A dotted line marks a pause that is left out.")];
}

/** `passes` lists the file's passes, if it has several. */
function attemptsTable(attempts, passes = null) {
  const hasCalls = attempts.some((each) => each.calls),
    hasProblems = attempts.some((each) => each.problem);
  const columns = [
    ["Stage", labelOf],
    passes && ["#Pass", (each) => number(passes.indexOf(each.pass) + 1)],
    ["#Attempt", (each) => number(each.attempt)],
    ["Result", (each) => statusTag(each.status)],
    hasProblems && ["Problem", (each) => el("div.problem", short(each.problem ?? "", 600))],
    ["#Time", (each) => seconds(each.seconds)],
    hasCalls && ["#Calls", (each) => number(each.calls)],
    hasCalls && ["#Tokens", (each) => number(each.tokens)],
  ].filter(Boolean);
  return table(
    columns.map(([heading]) => heading),
    attempts.map((each) => columns.map(([, cell]) => cell(each))),
  );
}

/** The figures that the agents' cells showed. It fills in once the calls are unpacked. */
function figureGallery(view) {
  const gallery = el("div");
  view.journal.tick(0).then(({ calls }) => {
    const shown = calls.flatMap(({ agent, figures = [] }) => figures.map((each) => [agent, each]));
    const picture = ([agent, [src, alt]]) =>
      el("figure", el("img.figure", { src, alt }), el("p.note", el("b", agent), " ", alt));
    if (shown.length)
      fill(gallery, el("h3", "Figures"), el("div.gallery", some(shown, 6, picture)));
  });
  return gallery;
}

function stagesCard(view) {
  if (view.run.automl) return el("div.stack.automl", automlCards(view, sourceOf(view.run)));
  const all = view.run.stages,
    passes = [...new Set(all.map((attempt) => attempt.pass))],
    [flow, timeLine] = [el("div.flow"), el("div")];
  if (!all.length)
    return (
      view.run.kind === "pipeline" &&
      card("stages", "Stages", null, el("p.note", "No stage has ended yet."))
    );
  const options = passes.map((_, i) => [i + 1, `Pass ${i + 1} of ${passes.length}`]);
  const chooser = menu("Passes to show", [["all", "All passes"], ...options], "all", (pass) => {
    address.set({ pass: pass === "all" ? null : pass });
    update();
  });
  let shown = null;
  function update() {
    const asked = Number(address.get("pass")),
      pass = passes[asked - 1];
    if (pass === shown) return;
    shown = pass;
    chooser.value = pass === undefined ? "all" : asked;
    const attempts = all.filter((attempt) => pass === undefined || attempt.pass === pass);
    fill(
      flow,
      columnsOf(grouped(attempts, (attempt) => attempt.name)).map((column) =>
        el(
          "div",
          column.map((stage) => stageBox(view, stage)),
        ),
      ),
    );
    fill(
      timeLine,
      el("h3", "Attempts"),
      statusLegend(attempts),
      attemptsChart(sourceOf(view.run), attempts, {
        pass: pass === undefined ? "" : `pass ${asked}`,
      }),
      attemptsTable(attempts, passes.length > 1 ? passes : null),
    );
  }
  address.onChange(update);
  update();
  return card(
    "stages",
    "Stages",
    passes.length > 1 && chooser,
    flow,
    figureGallery(view),
    timeLine,
  );
}
