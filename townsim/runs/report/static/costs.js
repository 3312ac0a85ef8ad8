// Failures, and what the model calls used.

const MOST_BARS = 150;

/** Stacked bars from counts by tick. In a long run, a bar holds several ticks. */
function tickBars(view, name, series) {
  const width = Math.ceil(view.run.lastTick / MOST_BARS);
  const traces = series.map(([label, counts, color]) => {
    const bins = new Map();
    for (const [tick, n] of Object.entries(counts))
      bins.set(tick - (tick % width), (bins.get(tick - (tick % width)) ?? 0) + n);
    return {
      type: "bar",
      name: label,
      x: [...bins.keys()],
      y: [...bins.values()],
      width: 0.8 * width,
      marker: { color },
      hovertemplate: `${label}: %{y:,}<extra></extra>`,
    };
  });
  return [
    timeChart(view, `${name} ${width > 1 ? `per ${width} ticks` : "by tick"}`, traces, {
      height: 130,
      pad: width / 2,
      layout: { barmode: "stack" },
    }),
    el(
      "div.legend",
      series.map(([label, , color]) => key(color, label)),
    ),
  ];
}

function failuresCard(view) {
  const { cells, problems, kinds, moreKinds } = view.run.failures;
  if (!kinds.length)
    return card(
      "failures",
      "Failures",
      null,
      el("p.note", "No cell failed, and no step was lost to a bad reply."),
    );
  const rows = kinds.map(({ what, message, tick, agent, count }) => [
    number(count),
    [swatch(what === "cell" ? BAD : COLOURS[1]), message],
    link(view.run.lastTick ? `${short(agent, 24)}, tick ${tick}` : agent, () =>
      view.go({ tick, agent }),
    ),
  ]);
  return card(
    "failures",
    "Failures",
    null,
    view.run.lastTick > 0 &&
      tickBars(view, "Failures", [
        ["failed cells", cells, BAD],
        ["steps that gave no cell", problems, COLOURS[1]],
      ]),
    table(["#Times", "Message", "#First"], rows),
    moreKinds > 0 && el("p.note", `And ${count(moreKinds, "rarer message")}.`),
  );
}

function usageCard(view) {
  const { prompt, completion, models, agents, estimated } = view.run.usage;
  if (!models.length) return card("usage", "Token use", null, el("p.note", "No model was called."));
  const rows = models.map((model) => [
    model.name,
    ...[model.calls, model.reused, model.prompt, model.completion].map(number),
    money(model.cost),
  ]);
  const spenders = agents
    .filter(([, tokens]) => tokens)
    .map(([agent, tokens]) => ({
      label: link(agent, () => view.go({ agent })),
      parts: [[tokens, COLOURS[0]]],
      text: number(tokens),
    }));
  return card(
    "usage",
    "Token use",
    null,
    view.run.lastTick > 0 &&
      spenders.length > 0 &&
      tickBars(view, "Tokens", [
        ["prompt", prompt, "#9db9e8"],
        ["reply", completion, COLOURS[0]],
      ]),
    el(
      "div.halves",
      el(
        "div",
        el("h3", "By model"),
        table(["Model", "#Calls", "#Reused", "#Prompt", "#Reply", "#Cost"], rows),
      ),
      spenders.length > 0 && el("div", el("h3", "Who used most"), bars(spenders)),
    ),
    estimated && el("p.note", "Some counts are estimates, as the model reported none."),
  );
}
