// Charts, drawn by Plotly in one style.

const MARGIN = { l: 40, r: 8, t: 8, b: 22 };
const APART = "#dccdf5";
const drawing = new Set(),
  drawnPlots = new Set();
let plotlyLoading;

function loadPlotly() {
  plotlyLoading ??= unpack("plotly")
    .text()
    .then((code) => document.head.append(el("script", code)));
  return plotlyLoading;
}

/** Plotly reads some tags in its labels, so whatever comes from a run goes through this. */
const literal = (text) =>
  text
    .replaceAll("&", "&amp;")
    .replaceAll("<", "&lt;")
    .replaceAll(">", "&gt;")
    .replaceAll("%", "&#37;");

const axis = (more) => ({
  fixedrange: true,
  zeroline: false,
  gridcolor: FAINT,
  linecolor: GREY,
  tickcolor: GREY,
  ticklen: 3,
  ...more,
});

/**
 * Draws once the node is in the page and has a width. The `caption` is for the saved figure: its
 * `source`, a `name` for its file, a `title`, what it is `about`, the names of the axes `x` and `y`,
 * a `legend` of `[shape, colour, text]`, a `note`, and a `height` if not that on the screen.
 */
function draw(node, caption, traces, layout) {
  node.caption = caption;
  const drawn = loadPlotly()
    .then(() => new Promise((resolve) => setTimeout(resolve)))
    .then(releaseRemovedPlots)
    .then(() =>
      Plotly.react(
        node,
        traces,
        {
          font: { family: FONT, size: 11, color: SOFT },
          margin: MARGIN,
          showlegend: false,
          dragmode: false,
          paper_bgcolor: "#fff",
          plot_bgcolor: "#fff",
          hoverlabel: {
            bgcolor: "#fff",
            bordercolor: GREY,
            font: { family: FONT, color: INK, size: 12 },
          },
          ...layout,
        },
        {
          responsive: true,
          displaylogo: false,
          showTips: false,
          modeBarButtons: [
            [
              {
                name: "Save SVG",
                icon: Plotly.Icons.camera,
                click: () => saveChart(node, node.caption),
              },
            ],
          ],
        },
      ),
    );
  drawing.add(drawn);
  return drawn.then(() => {
    drawing.delete(drawn);
    drawnPlots.add(node);
  });
}

/** Plotly listens to the window for each chart, which would keep the replaced ones for good. */
function releaseRemovedPlots() {
  for (const node of drawnPlots)
    if (!node.isConnected && drawnPlots.delete(node)) Plotly.purge(node);
}

/** A chart under its name and, if the world gave one, the description of its metric. */
function figure(name, about, value, chart) {
  return el(
    "figure",
    el("figcaption", el("span", { title: name }, name), value),
    el("p.about", about),
    chart,
  );
}

const describedIn = ({ metricDescriptions: texts = {} }, name) =>
  Object.hasOwn(texts, name) ? texts[name] : "";

const plot = (height) => el("div.plot", { style: `height:${height}px` });

function rule(x, color, dash = "dot") {
  return {
    type: "line",
    x0: x,
    x1: x,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color, width: 1.5, dash },
  };
}

/** A chart over the run's ticks, with its interventions, and a cursor that follows the clock. */
function timeChart(view, name, traces, options = {}) {
  const { height = 112, layout = {}, valueAtTick, pad = 0, about = "" } = options;
  const [from, to] = [-pad, Math.max(1, view.run.lastTick) + pad];
  const node = plot(height),
    cursor = el("div.cursor"),
    value = el("output");
  const shapes = view.markedTicks.map((tick) => rule(tick, EVENT));
  if (view.run.fork?.firstTick != null)
    shapes.push({
      ...rule(view.run.fork.firstTick),
      type: "rect",
      x1: view.run.fork.lastTick + pad,
      layer: "below",
      fillcolor: APART,
      opacity: 0.35,
      line: { width: 0 },
    });
  const xaxis = axis({
    range: [from, to],
    showgrid: false,
    showline: true,
    ticks: "outside",
    nticks: 6,
    tickformat: ",d",
    dtick: to < 6 ? 1 : undefined,
  });
  const yaxis = axis({
    nticks: 4,
    automargin: false,
    exponentformat: "SI",
    minexponent: 3,
    ...layout.yaxis,
  });
  const { fork, lastTick } = view.run;
  const caption = {
    source: sourceOf(view.run),
    name,
    title: `${name}, ticks 0 to ${lastTick}`,
    about,
    note: forkNote(view.run),
    x: "tick",
    y: name,
    legend: [
      ...traces.map(
        ({ name, line, marker }) =>
          name && (line ? ["line", line.color, name] : ["box", marker.color, name]),
      ),
      fork?.firstTick != null && ["box", APART, `the runs differ from tick ${fork.firstTick}`],
      ...interventionKeys(view.run).map((text) => ["dotted", EVENT, text]),
    ],
  };
  draw(node, caption, traces, { hovermode: "x", shapes, ...layout, xaxis, yaxis }).then(() => {
    node.on("plotly_click", ({ points }) => view.go({ tick: points[0].x }));
  });
  view.onTick((tick) => {
    cursor.style.left = `calc(${MARGIN.l}px + (100% - ${MARGIN.l + MARGIN.r}px) * ${(tick - from) / (to - from)})`;
    if (valueAtTick) value.textContent = number(valueAtTick(tick));
  });
  return figure(name, about, value, el("div.plot", node, cursor));
}

function interventionKeys({ interventions }) {
  if (interventions.length > 4) return [count(interventions.length, "intervention")];
  return interventions.map(({ tick, code }) => `tick ${tick}: ${code || "an intervention"}`);
}

function metricsCard(view) {
  const { metrics, fork } = view.run;
  if (!metrics.length) return null;
  const sides = fork?.metrics.length ? sidesOf(view.run) : null;
  const line = ({ ticks, values }, color, name) => ({
    x: ticks,
    y: values,
    name,
    mode: ticks.length > 1 ? "lines" : "markers",
    line: { color, width: 2 },
    hovertemplate: `${sides ? `${literal(name)}: ` : ""}%{y:,.4~g}<extra></extra>`,
  });
  const charts = some(metrics, 24, (metric) => {
    const parent = fork?.metrics.find((each) => each.name === metric.name);
    const traces = [
      parent && line(parent, GREY, sides.parent),
      line(metric, COLOURS[0], sides?.fork ?? metric.name),
    ];
    return timeChart(view, metric.name, traces.filter(Boolean), {
      about: describedIn(view.run, metric.name),
      height: metrics.length > 3 ? 104 : 170,
      layout: { yaxis: { rangemode: "tozero" } },
      valueAtTick: (tick) => metric.values[metric.ticks.indexOf(tick)],
    });
  });
  const [first, ...later] = view.run.interventions;
  const legend = el(
    "div.legend",
    sides && [key(COLOURS[0], sides.fork), key(GREY, sides.parent)],
    fork?.firstTick != null && key(APART, "they differ"),
    first &&
      lineKey(
        EVENT,
        later.length || !first.code
          ? "interventions"
          : ["tick ", first.tick, ": ", el("code", short(first.code, 60))],
      ),
  );
  const style = metrics.length < 4 ? `--least:${Math.floor(100 / metrics.length) - 5}%` : null;
  return card("metrics", "Metrics by tick", legend, el("div.charts", { style }, charts));
}
