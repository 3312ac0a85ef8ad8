// The influence graph, for a range of ticks and a choice of fields, with who leads and by what way.

const TALK = "#d1477a",
  ENVIRONMENT = "#6b7a90",
  OUTSIDE = "#7b6f5e";
const HALO = ["1px 1px", "-1px 1px", "1px -1px", "-1px -1px", "2px 0", "-2px 0"]
  .map((at) => `${at} 1px #fff`)
  .join(", ");
const ALL_DRAWN = 40,
  MOST_DRAWN = 400,
  EDGES_EACH = 2,
  MOST_LABELS = 40;

/**
 * Adds up the reads that pass the filter, as `Run.influence` and its `leaders` do. Of the edges it
 * gives all of a small graph, and of a larger each reader's heaviest, so that no one is left out.
 * `hidden` has the readers whose reads are left out because `outside` is off.
 */
function tallyReads(network, agents, { from, to, through, outside }) {
  const [ticks, writers, readers, ways] = network.reads,
    size = agents + OUTSIDERS.length;
  const wanted = (way) =>
    through === "all" ||
    (through === "talk"
      ? way & 1
      : through === "environment"
        ? !(way & 1)
        : network.fields[way >> 1] === through);
  const passes = Array.from({ length: 2 * network.fields.length }, (_, way) => wanted(way));
  const byWay = passes.map(() => 0),
    byReader = Array.from({ length: size }, () => []),
    hidden = new Set();
  for (
    let i = lastUpTo(ticks.length, (i) => ticks[i], from - 1) + 1;
    i < ticks.length && ticks[i] <= to;
    i++
  ) {
    if (!passes[ways[i]]) continue;
    if (!outside && Math.max(writers[i], readers[i]) >= agents) {
      hidden.add(readers[i]);
      continue;
    }
    byWay[ways[i]]++;
    byReader[readers[i]].push(2 * writers[i] + (ways[i] & 1));
  }
  const scores = new Float64Array(size),
    weights = new Int32Array(size),
    talk = new Int32Array(size);
  const first = [],
    heaviest = [],
    linked = new Set();
  let edges = 0;
  byReader.forEach((reads, reader) => {
    const sources = [];
    for (const read of reads) {
      if (weights[read >> 1]++ === 0) sources.push(read >> 1);
      talk[read >> 1] += read & 1;
    }
    const edge = (writer) => ({
      writer,
      reader,
      weight: weights[writer],
      spoken: 2 * talk[writer] > weights[writer],
    });
    sources.sort((a, b) => weights[b] - weights[a]);
    edges += sources.length;
    if (edges <= ALL_DRAWN) first.push(...sources.map(edge));
    heaviest.push(...sources.slice(0, reader < agents ? EDGES_EACH : 5 * EDGES_EACH).map(edge));
    if (sources.length) linked.add(reader);
    for (const writer of sources) {
      if (reader < agents)
        scores[writer] += weights[writer] / reads.length / Math.max(1, agents - (writer < agents));
      if (writer >= agents) linked.add(writer);
      weights[writer] = talk[writer] = 0;
    }
  });
  const drawn =
    edges <= ALL_DRAWN ? first : heaviest.sort((a, b) => b.weight - a.weight).slice(0, MOST_DRAWN);
  return { edges, drawn, linked, scores, byWay, hidden: [...hidden] };
}

/** The most followed of each community. More names would overlap. */
function foremost(ranked, community) {
  const first = new Map();
  for (const i of ranked)
    if (!first.has(community[i] ?? `${i}`)) first.set(community[i] ?? `${i}`, i);
  return [...first.values()].slice(0, 12);
}

function hiddenAxis(values) {
  const [low, high] = [least(values), most(values)],
    pad = Math.max(0.06 * (high - low), (2 - (high - low)) / 2);
  return axis({ visible: false, range: [low - pad, high + pad] });
}

function edgeTraces(edges, positions, sizes) {
  const top = most([2, ...edges.map((edge) => edge.weight)]),
    traces = new Map(),
    dense = edges.length > 150;
  for (const { writer, reader, weight, spoken } of edges) {
    const grade = Math.ceil((3 * weight) / top),
      color = spoken ? TALK : ENVIRONMENT,
      name = color + grade;
    if (!traces.has(name))
      traces.set(name, {
        x: [],
        y: [],
        mode: "lines+markers",
        hoverinfo: "skip",
        opacity: (dense ? 0.2 : 0.33) + 0.14 * grade,
        line: { color, width: (dense ? 0.5 : 0.8) * grade, shape: "spline" },
        marker: {
          color,
          symbol: "arrow",
          angleref: "previous",
          size: [],
          standoff: [],
          line: { width: 0 },
          opacity: 1,
        },
      });
    // A bow to one side keeps the two directions of a pair apart.
    const trace = traces.get(name),
      [[x0, y0], [x1, y1]] = [positions[writer], positions[reader]];
    trace.x.push(x0, (x0 + x1) / 2 - 0.07 * (y1 - y0), x1, null);
    trace.y.push(y0, (y0 + y1) / 2 + 0.07 * (x1 - x0), y1, null);
    trace.marker.size.push(0, 0, (dense ? 3 : 7) + 1.5 * grade, 0);
    trace.marker.standoff.push(0, 0, sizes[reader] / 2, 0);
  }
  return [...traces.values()];
}

/** The graph's traces, without a layout. */
function graphTraces({ names, agents, positions, paint, community }, { drawn, linked, scores }) {
  const nodes = [...names.keys()].filter((i) => i < agents || linked.has(i));
  const base = Math.max(3, Math.min(11, 70 / Math.sqrt(agents))),
    top = most(scores) || 1;
  const sizes = names.map((_, i) => base * (1 + 2 * (scores[i] / top) ** 0.8));
  const labelled = agents <= MOST_LABELS ? nodes : foremost(leadersOf(scores), community);
  const at = (list) => ({
    x: list.map((i) => positions[i][0]),
    y: list.map((i) => positions[i][1]),
  });
  const dots = {
    ...at(nodes),
    mode: "markers",
    customdata: nodes,
    hoverinfo: "text",
    cliponaxis: false,
    hovertext: nodes.map(
      (i) => `<b>${literal(names[i])}</b><br>${percent(scores[i])} of what others read`,
    ),
    marker: {
      size: nodes.map((i) => sizes[i]),
      color: nodes.map(paint),
      opacity: 1,
      symbol: nodes.map((i) => (i < agents ? "circle" : "square")),
      line: { color: "#fff", width: base > 5 ? 1.5 : 0.5 },
    },
  };
  const labels = {
    ...at(labelled),
    mode: "markers+text",
    hoverinfo: "skip",
    cliponaxis: false,
    textposition: "bottom center",
    text: labelled.map((i) => literal(short(names[i], 20))),
    textfont: { color: INK, size: 11.5, shadow: HALO },
    marker: { size: labelled.map((i) => 0.95 * sizes[i]), opacity: 0 },
  };
  return [...edgeTraces(drawn, positions, sizes), dots, labels];
}

const leadersOf = (scores) =>
  [...scores.keys()].filter((i) => scores[i] > 0).sort((a, b) => scores[b] - scores[a]);

/** Who leads, and the shares of the ways and of the fields. */
function influenceFacts(view, { names, paint }, fieldNames, { scores, byWay }) {
  const total = sum(byWay),
    spoken = sum(byWay.filter((_, way) => way & 1)) / total;
  const fields = fieldNames
    .map((name, i) => [name, byWay[2 * i], byWay[2 * i + 1]])
    .filter(([, a, b]) => a + b)
    .sort((a, b) => b[1] + b[2] - a[1] - a[2]);
  const leaders = leadersOf(scores)
    .slice(0, 6)
    .map((i) => ({
      label: link(names[i], () => view.go({ agent: names[i] })),
      parts: [[scores[i], paint(i)]],
      text: percent(scores[i]),
    }));
  return [
    leaders.length > 0 && [
      el("h3", "Who leads"),
      el(
        "div",
        { id: "leaders", title: "Its share of what another agent read, on average" },
        bars(leaders),
      ),
    ],
    el("h3", "By what way"),
    el("div.bar.wide", piece(1 - spoken, ENVIRONMENT), piece(spoken, TALK)),
    el(
      "div.legend",
      { id: "channels" },
      key(ENVIRONMENT, ["environment ", el("b", percent(1 - spoken))]),
      key(TALK, ["talk ", el("b", percent(spoken))]),
    ),
    el("h3", "By field"),
    bars(
      fields.slice(0, 6).map(([name, a, b]) => ({
        label: el("span", { title: name }, name),
        parts: [
          [a, ENVIRONMENT],
          [b, TALK],
        ],
        text: percent((a + b) / total),
      })),
    ),
  ];
}

const ARROWS =
  "An arrow from A to B means that B read what A had written, and then acted. It shows exposure: not a cause, and not something that A did to B.";
const WAYS = [
  ["all", "All fields"],
  ["environment", "Environment"],
  ["talk", "Talk"],
];

/** The filter that the address names. `outside` is null unless the user has chosen. */
function influenceFilter(view, network) {
  const [first, last] = view.run.span,
    through = address.get("field"),
    follows = address.get("to") === "slider";
  const within = (tick) => Math.max(first, Math.min(last, tick));
  const asked = (name, usual) => {
    const tick = Number.parseInt(address.get(name));
    return Number.isNaN(tick) ? usual : within(tick);
  };
  return {
    from: asked("from", first),
    to: follows ? within(view.tick) : asked("to", last),
    follows,
    through: [...WAYS.map(([way]) => way), ...network.fields].includes(through) ? through : "all",
    outside: address.get("outside") === null ? null : address.get("outside") === "yes",
  };
}

/** With the world and the orchestrator, if the graph would otherwise lack what matters. */
function tallyFitting(network, agents, filter) {
  const tally = (outside) => ({ ...tallyReads(network, agents, { ...filter, outside }), outside });
  if (filter.outside !== null) return tally(filter.outside);
  const direct = tally(false);
  // In some worlds the agents only talk, and their moves reach each other through step().
  const shown = sum(direct.byWay.filter((_, way) => filter.through !== "all" || !(way & 1)));
  return shown || !direct.hidden.length ? direct : tally(true);
}

function influenceCaption(run, graph, { from, to, through }, { drawn, linked, outside }, note) {
  const what = { all: "writes", talk: "talk", environment: "writes to the environment" },
    ticks = from === to ? `tick ${from}` : `ticks ${from} to ${to}`,
    groups = most(graph.community) + 1;
  const title = `Who read whose ${Object.hasOwn(what, through) ? what[through] : `writes to ${through}`}`;
  return {
    source: sourceOf(run),
    name: `influence ${through} ${ticks}${outside ? " with outside" : ""}`,
    title: run.lastTick ? `${title}, ${ticks}` : title,
    about: ARROWS,
    height: graph.agents > 8 ? 520 : 320,
    legend: [
      drawn.some((edge) => edge.spoken) && ["arrow", TALK, "mostly talk"],
      drawn.some((edge) => !edge.spoken) && ["arrow", ENVIRONMENT, "mostly the environment"],
      ...COLOURS.slice(0, Math.max(0, groups)).map((paint, i) => [
        "dot",
        paint,
        `community ${i + 1}`,
      ]),
      graph.community.includes(-1) && ["dot", GREY, groups ? "in no community" : "agent"],
      [...linked].some((i) => i >= graph.agents) && ["box", OUTSIDE, "not an agent"],
    ],
    note: `A thicker arrow stands for more writes, and a larger dot for a greater share of what others read. ${note}`,
  };
}

function influenceCard(view, network) {
  const { agents } = network,
    { span, lastTick } = view.run;
  if (!network.fields.length)
    return (
      agents.length > 1 &&
      card(
        "influence",
        "Influence",
        null,
        el(
          "p.note",
          view.run.whyNoReads ??
            "No agent read a field that anyone else had written since the setup.",
        ),
      )
    );
  const [xs, ys] = [0, 1].map((axis) => network.positions.map((position) => position[axis]));
  const edge = least(xs) - 0.25 * (most(xs) - least(xs)) - 0.3;
  const graph = {
    agents: agents.length,
    names: [...agents, ...OUTSIDERS],
    community: network.community,
    positions: [...network.positions, [edge, (most(ys) + least(ys)) / 2], [edge, least(ys) - 0.3]],
    paint: (i) => (i < agents.length ? colour(network.community[i]) : OUTSIDE),
  };
  const node = plot(
      agents.length > 100 ? 520 : agents.length > 8 ? 400 : agents.length > 2 ? 340 : 170,
    ),
    facts = el("div", { "aria-live": "polite" }),
    note = el("p.note");
  let shown = null,
    listening = false,
    waiting = null;

  function set(changes) {
    address.set(changes);
    update();
  }
  const bound = (end, label) =>
    el("input", {
      type: "number",
      min: span[0],
      max: span[1],
      "aria-label": label,
      onchange: ({ target }) => set({ [end]: target.value || null }),
    });
  const checkbox = (act) =>
    el("input", { type: "checkbox", onchange: ({ target }) => act(target.checked) });
  const fields = network.fields.toSorted().map((name) => [name, name]);
  const inputs = {
    from: bound("from", "From tick"),
    to: bound("to", "To tick"),
    follows: checkbox((on) => set({ to: on ? "slider" : null })),
    outside: checkbox((on) => set({ outside: on ? "yes" : "no" })),
    through: menu("Fields", [...WAYS, ...fields], "all", (name) =>
      set({ field: name === "all" ? null : name }),
    ),
  };

  /** Why the graph is empty or lacks something, with a way to mend that. */
  function lack({ from, to, follows, through }, { byWay, hidden }) {
    const mend = (text, changes, input) =>
      link(text, () => {
        set(changes);
        input.focus();
      });
    if (from > to)
      return el(
        "p.bad",
        `The range starts at tick ${from}, after its end at tick ${to}. `,
        !follows && mend("Swap them", { from: to, to: from }, inputs.from),
      );
    const readers = hidden.filter((i) => i < agents.length).length;
    if (hidden.length && (!sum(byWay) || (readers && through !== "all")))
      return el(
        "p",
        readers
          ? `${count(readers, "agent")} acted on such writes by the world or the orchestrator, which are hidden. `
          : "Only the world's step(), which is hidden, read such a write. ",
        mend("Show them", { outside: "yes" }, inputs.outside),
      );
    return !sum(byWay) && el("p.note", "No agent acted on such a write in these ticks.");
  }

  function update() {
    const filter = influenceFilter(view, network);
    [inputs.from.value, inputs.to.value] = [filter.from, filter.to];
    if (JSON.stringify(filter) === shown) return;
    shown = JSON.stringify(filter);
    const tally = tallyFitting(network, agents.length, filter),
      { edges, drawn, byWay, hidden, outside } = tally;
    inputs.through.value = filter.through;
    [inputs.follows.checked, inputs.outside.checked] = [filter.follows, outside];
    fill(
      facts,
      lack(filter, tally),
      sum(byWay) > 0 && influenceFacts(view, graph, network.fields, tally),
    );
    const groups = most(network.community) + 1;
    note.textContent = [
      drawn.length < edges &&
        `Only the heaviest into each agent are drawn, ${number(drawn.length)} of ${number(edges)}.`,
      hidden.length > 0 &&
        "What the world's step() and the orchestrator wrote or read is left out.",
      groups > 1 &&
        `Colours mark ${groups} communities, found over ticks ${span[0]} to ${span[1]}.`,
    ]
      .filter(Boolean)
      .join(" ");
    const traces = graphTraces(graph, tally),
      dots = traces.at(-2);
    draw(node, influenceCaption(view.run, graph, filter, tally, note.textContent), traces, {
      xaxis: hiddenAxis(dots.x),
      yaxis: hiddenAxis(dots.y),
      hovermode: "closest",
      margin: { l: 28, r: 16, t: 6, b: 18 },
    }).then(() => {
      if (!listening)
        node.on("plotly_click", ({ points }) =>
          view.go({ agent: graph.names[points[0].customdata] }),
        );
      listening = true;
    });
  }

  view.onTick(() => {
    if (inputs.follows.checked)
      waiting ??= setTimeout(() => {
        waiting = null;
        update();
      }, 150);
  });
  address.onChange(update);
  update();
  const controls = [
    lastTick > 0 && [
      el("label", "Ticks", inputs.from, "to", inputs.to),
      el("label", inputs.follows, "Follow the slider"),
    ],
    el("label", inputs.outside, "World and orchestrator"),
    inputs.through,
  ];
  return card(
    "influence",
    "Influence",
    controls,
    el("p.note", ARROWS),
    el("div.beside", node, facts),
    note,
  );
}
