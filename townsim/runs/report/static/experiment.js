// The page of an experiment: its conditions with their intervals, differences, and trials.

const signed = (value) => (value > 0 ? "+" : "") + number(value);
const interval = ({ low, high }, show = number) =>
  low === null ? "" : `[${show(low)}, ${show(high)}]`;
const errorBars = (rows, color) => ({
  type: "data",
  symmetric: false,
  color,
  thickness: 1.8,
  width: 4,
  array: rows.map((row) => (row.high ?? row.mean) - row.mean),
  arrayminus: rows.map((row) => row.mean - (row.low ?? row.mean)),
});
const shade = (share) =>
  `hsl(${Math.round(48 + 210 * share)}, 62%, ${Math.round(52 - 16 * share)}%)`;

/** Draws a metric's chart, and gives it under the metric's name and description. */
function metricFigure(experiment, metric, node, caption, traces, layout) {
  const about = describedIn(experiment, metric),
    name = `${metric} ${caption.name}`;
  draw(node, { ...caption, name, about, source: experiment.source }, traces, layout);
  return figure(metric, about, null, node);
}

const levelOf = ({ confidence }) => `${percent(confidence)} bootstrap interval`;

function seedsOf(rows) {
  const [fewest, all] = [least, most].map((pick) => pick(rows.map((row) => row.n)));
  return fewest < all ? `${fewest} to ${all} seeds` : count(all, "seed");
}

/** A row for each condition: its mean and interval, over the values of its seeds. */
function forest(experiment, metric, rows, { seeds = () => [], zero = false }) {
  const names = rows.map((row) => row.condition),
    node = plot(38 + 32 * rows.length),
    show = zero ? signed : number;
  const traces = rows.flatMap((row, y) => {
    const color = experiment.paint(row.condition),
      values = seeds(row.condition);
    return row.mean === null
      ? []
      : [
          {
            x: values,
            y: values.map((_, i) => y + 0.5 * (((i * 0.618) % 1) - 0.5)),
            mode: "markers",
            hoverinfo: "skip",
            marker: { color, size: 5, opacity: 0.3 },
          },
          {
            x: [row.mean],
            y: [y],
            mode: "markers",
            marker: { color, size: 10, line: { color: "#fff", width: 1 } },
            error_x: errorBars([row], color),
            hoverinfo: "text",
            hovertext: `${show(row.mean)} ${interval(row, show)}, n = ${row.n}`,
          },
        ];
  });
  if (zero)
    traces.push({ x: [0], y: [0], mode: "markers", marker: { opacity: 0 }, hoverinfo: "skip" });
  const caption = {
    name: zero ? "difference" : "by condition",
    title: zero
      ? `${metric}: the difference from ${experiment.baseline} at the end of a trial`
      : `${metric} at the end of a trial, by condition`,
    x: zero ? `difference in ${metric}` : metric,
    y: "condition",
    height: 90 + 36 * rows.length,
    legend: [
      ["dot", SOFT, `mean of ${seedsOf(rows)}`],
      ["line", SOFT, levelOf(experiment)],
      zero ? ["dotted", SOFT, "no difference"] : ["dot", "#ced2d7", "one seed"],
    ],
    note: zero && "Paired by seed. Not corrected for multiple comparisons.",
  };
  return metricFigure(experiment, metric, node, caption, traces, {
    hovermode: "closest",
    shapes: zero ? [rule(0, SOFT)] : [],
    xaxis: axis({ showline: true, ticks: "outside", nticks: 7 }),
    yaxis: axis({
      tickvals: [...names.keys()],
      ticktext: names.map((name) => literal(short(name, 28))),
      range: [rows.length - 0.5, -0.5],
      automargin: true,
      showgrid: false,
      ticklabelstandoff: 8,
      tickfont: { color: INK, size: 12 },
    }),
  });
}

/** A metric against the one number that the conditions vary. */
function sweepChart(experiment, metric, estimates) {
  const { sweep } = experiment,
    node = plot(230);
  const traces = sweep.lines.map(({ name, points }, i) => {
    const rows = points
      .map(([x, condition]) => ({ x, ...estimates.find((row) => row.condition === condition) }))
      .filter((row) => row.mean !== null);
    return {
      x: rows.map((row) => row.x),
      y: rows.map((row) => row.mean),
      mode: "lines+markers",
      name: literal(name),
      line: { color: colour(i), width: 2 },
      marker: { size: 7 },
      error_y: errorBars(rows, colour(i)),
      hoverinfo: "text",
      hovertext: rows.map(
        (row) => `${literal(row.condition)}: ${number(row.mean)} ${interval(row)}, n = ${row.n}`,
      ),
    };
  });
  const caption = {
    name: `by ${sweep.name}`,
    title: `${metric} at the end of a trial, by ${sweep.name}`,
    x: sweep.name,
    y: metric,
    legend: sweep.lines.map(({ name }, i) => ["line", colour(i), name || metric]),
    note: `Each dot is the mean of ${seedsOf(estimates)}, with its ${levelOf(experiment)}.`,
  };
  return metricFigure(experiment, metric, node, caption, traces, {
    hovermode: "closest",
    margin: { ...MARGIN, b: 40 },
    yaxis: axis({ automargin: true, nticks: 6 }),
    xaxis: axis({
      title: { text: literal(sweep.name), standoff: 6 },
      showline: true,
      showgrid: false,
      ticks: "outside",
    }),
  });
}

function courseChart(experiment, metric) {
  const node = plot(216),
    points = experiment.series.find(([name]) => name === metric)[1];
  const traces = experiment.conditions.flatMap(({ name }) => {
    const rows = points.filter((row) => row.condition === name && row.mean !== null),
      color = experiment.paint(name);
    const x = rows.map((row) => row.tick),
      edge = (side) => rows.map((row) => row[side] ?? row.mean);
    return [
      {
        x: [...x, ...x.toReversed()],
        y: [...edge("high"), ...edge("low").reverse()],
        mode: "lines",
        fill: "toself",
        fillcolor: color,
        opacity: 0.13,
        line: { width: 0 },
        hoverinfo: "skip",
      },
      {
        x,
        y: edge("mean"),
        mode: "lines",
        line: { color, width: 2 },
        hoverinfo: "text",
        hovertext: rows.map(
          (row) => `${literal(name)}, tick ${row.tick}: ${number(row.mean)} ${interval(row)}`,
        ),
      },
    ];
  });
  const caption = {
    name: "by tick",
    title: `${metric} by tick`,
    x: "tick",
    y: metric,
    legend: [
      ...experiment.conditions.map(({ name }) => ["line", experiment.paint(name), name]),
      experiment.branchTick !== null && ["dotted", PARTING, "the conditions branch"],
    ],
    note: `The mean of ${seedsOf(experiment.summary.filter((row) => row.metric === metric))}, and its ${levelOf(experiment)}. A trial that ended early keeps its last value.`,
  };
  return metricFigure(experiment, metric, node, caption, traces, {
    hovermode: "closest",
    shapes: experiment.branchTick === null ? [] : [rule(experiment.branchTick, PARTING)],
    margin: { ...MARGIN, b: 38 },
    xaxis: axis({
      title: { text: "tick", standoff: 4, font: { size: 11 } },
      showline: true,
      showgrid: false,
      ticks: "outside",
    }),
    yaxis: axis({ automargin: true, nticks: 5 }),
  });
}

function estimatesTable(experiment, rows, show) {
  const names = [...new Set(rows.map((row) => row.condition))];
  const cell = (row) => [el("b", show(row.mean)), " ", el("span.note", interval(row, show))];
  return table(
    ["Condition", "#Seeds", ...experiment.metrics.map((metric) => `#${metric}`)],
    names.map((name) => {
      const own = experiment.metrics.map((metric) =>
        rows.find((row) => row.condition === name && row.metric === metric),
      );
      const [fewest, all] = [least(own.map((row) => row.n)), most(own.map((row) => row.n))];
      return [
        [swatch(experiment.paint(name)), name],
        fewest < all ? `${fewest} to ${all}` : number(all),
        ...own.map(cell),
      ];
    }),
  );
}

function trialsCard({ conditions, trials, paint }) {
  const rows = conditions.map(({ name, players, varies }) => {
    const own = trials.filter((trial) => trial.condition === name),
      total = (field) => number(sum(own.map((trial) => trial[field])));
    const finished = own.filter((trial) => trial.status === "finished").length;
    return [
      [swatch(paint(name)), name],
      el("code", varies),
      players,
      `${finished} of ${own.length}`,
      total("failed_cells"),
      total("problems"),
      total("stepped_down"),
      total("calls"),
      total("tokens"),
      money(...own.filter((trial) => trial.tokens).map((trial) => trial.cost)),
    ];
  });
  const broken = trials.filter((trial) => trial.status === "failed" || trial.status === "stopped");
  return card(
    "trials",
    "Trials",
    null,
    table(
      [
        "Condition",
        "Sets",
        "Played by",
        "#Finished",
        "#Failed cells",
        "#Problems",
        "#Stepped down",
        "#Model calls",
        "#Tokens",
        "#Cost",
      ],
      rows,
    ),
    broken.length > 0 && [
      el("h3", "Left out of the figures"),
      table(
        ["Condition", "#Seed", "Status", "Why"],
        broken.map((trial) => [
          trial.condition,
          String(trial.seed),
          statusTag(trial.status),
          trial.error,
        ]),
      ),
    ],
  );
}

function experimentPage(experiment) {
  const { conditions, metrics, summary, differences, trials, sweep, baseline } = experiment;
  const order = conditions.map(({ name }) => name),
    ramp = sweep?.lines.length === 1 && sweep.lines[0].points.map(([, name]) => name);
  experiment.paint = (name) =>
    ramp ? shade(ramp.indexOf(name) / (ramp.length - 1)) : colour(order.indexOf(name));
  const finished = trials.filter((trial) => trial.status === "finished"),
    lost = sum(finished.map((trial) => trial.problems)),
    confounded = finished.filter((trial) => trial.stepped_down).length,
    few = summary.some(({ n }) => n > 1 && n < experiment.fewSeeds);
  // A metric that never moves is only in the tables.
  const moving = experiment.series.filter(
    ([, points]) =>
      new Set(points.flatMap((point) => [point.low ?? point.mean, point.mean])).size > 1,
  );
  const charted = moving.length ? moving.map(([name]) => name) : metrics,
    narrow = charted.length === 4 && order.every((name) => name.length < 13);
  const grid = (chart) =>
    el(
      "div.charts",
      {
        style: `--least:${narrow ? 300 : charted.length < 3 || charted.length === 4 ? 480 : 360}px`,
      },
      some(charted, 12, chart),
    );
  const of = (rows, metric) => rows.filter((row) => row.metric === metric);
  const ends = (metric) => (name) =>
    finished
      .filter((trial) => trial.condition === name)
      .map((trial) => trial.ends[metrics.indexOf(metric)]);
  const level = levelOf(experiment),
    players = [...new Set(conditions.map((each) => each.players))].map((text) =>
      text === "rule-based" ? "rule-based, with no language model" : text,
    );
  const tags = players.map((text) => [" ", el("span.tag.warm", text)]);
  experiment.source = {
    stem: experiment.file,
    line: dotted(experiment.title, `an experiment in ${experiment.world}`, ...players),
  };
  return [
    masthead(
      experiment.title,
      [
        experiment.question && el("p.question", experiment.question),
        el(
          "p",
          dotted(
            `An experiment in ${experiment.world}`,
            experiment.branchTick !== null &&
              `conditions branch after tick ${experiment.branchTick}`,
          ),
          tags,
          finished.length < trials.length && [
            " ",
            el("span.tag.bad", `${count(trials.length - finished.length, "trial")} not finished`),
          ],
          lost > 0 && [" ", el("span.tag.bad", `${count(lost, "step")} gave no cell`)],
          confounded > 0 && [
            " ",
            el(
              "span.tag.bad",
              `confounded: agents stepped down from code to choice in ${count(confounded, "trial")}`,
            ),
          ],
        ),
      ],
      [
        ["conditions", number(conditions.length)],
        ["seeds", number(experiment.seeds)],
        ["trials finished", number(finished.length)],
        experiment.calls > 0 && ["model calls", number(experiment.calls)],
        experiment.tokens > 0 && ["tokens", number(experiment.tokens)],
        experiment.tokens > 0 && ["cost", money(experiment.cost)],
      ],
    ),
    el(
      "main.stack",
      !metrics.length &&
        card(
          "conditions",
          "Conditions",
          null,
          el(
            "p.note",
            finished.length ? "The world records no metrics." : "No trial has finished yet.",
          ),
        ),
      metrics.length > 0 && [
        card(
          "conditions",
          "Conditions",
          el(
            "div.legend",
            sweep?.lines.length > 1 && sweep.lines.map(({ name }, i) => key(colour(i), name)),
            `Mean at the end of a trial, with its ${level}.${sweep ? "" : " Faint dots are seeds."}`,
          ),
          grid((metric) =>
            sweep
              ? sweepChart(experiment, metric, of(summary, metric))
              : forest(experiment, metric, of(summary, metric), { seeds: ends(metric) }),
          ),
          estimatesTable(experiment, summary, number),
          metrics
            .filter((metric) => !charted.includes(metric) && describedIn(experiment, metric))
            .map((metric) => el("p.note", el("b", metric), ": ", describedIn(experiment, metric))),
          few &&
            el(
              "p.note",
              `With fewer than ${experiment.fewSeeds} seeds, an interval is narrower than it should be.`,
            ),
        ),
        differences.length > 0 &&
          card(
            "differences",
            `Difference from ${baseline}`,
            el(
              "span.note",
              `Paired by seed, with the ${level}. Not corrected for multiple comparisons.`,
            ),
            grid((metric) => forest(experiment, metric, of(differences, metric), { zero: true })),
            estimatesTable(experiment, differences, signed),
          ),
        card(
          "courses",
          "By tick",
          el(
            "div.legend",
            order.map((name) => key(experiment.paint(name), name)),
            experiment.branchTick !== null && lineKey(PARTING, "they branch"),
          ),
          grid((metric) => courseChart(experiment, metric)),
          el(
            "p.note",
            `The mean over seeds, and its ${level}. A trial that ended early keeps its last value.`,
          ),
        ),
      ],
      trialsCard(experiment),
    ),
    el(
      "footer",
      "Made by townsim. For one trial's own page, run townsim report on its file under trials/.",
    ),
  ];
}
