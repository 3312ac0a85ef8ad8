// The page of an AutoML run: the result first, and then how it was found.

/** Four figures, as on the command line. */
function score(value) {
  if (typeof value !== "number") return "–";
  if (Math.abs(value) > 999.9 || Math.abs(value) < 1e-4) return number(value);
  return value.toPrecision(4).replace("-", "−");
}

function resultCard(result) {
  const { metric, leaderboard, winner, leaks, dropped } = result;
  const [best, guess] = [winner, "baseline"].map((name) =>
    leaderboard.find((row) => row.name === name),
  );
  const fact = (kind, name, value, ...about) =>
    el(`div${kind}`, el("h3", name), el("p.value", value), el("p.note", about));
  const warnings = [
    ...Object.entries(leaks)
      .filter(([column]) => !Object.hasOwn(dropped, column))
      .map(([column, why]) => [el("b", column), ` is in the model, and may be a leak: ${why}`]),
    ...result.notes,
  ];
  return card(
    "result",
    "Result",
    null,
    el(
      "div.facts",
      fact(
        ".main",
        `Hold-out ${metric}`,
        score(result.score),
        `On ${count(result.hold_out_rows, "row")} that the search never saw. Higher is better.`,
        result.refitted && " The saved model was then fitted again on all rows.",
      ),
      fact(
        "",
        "Baseline",
        score(result.baseline),
        `On the same rows: ${guess?.recipe ?? "a constant guess"}.`,
      ),
      fact(".wide", "Winner", winner, best && el("code", short(best.recipe, 300))),
    ),
    warnings.length > 0 &&
      el(
        "ul.warnings",
        warnings.map((warning) => el("li", [warning])),
      ),
  );
}

function leaderboardCard({ leaderboard, winner, metric }) {
  const winnerFirst = leaderboard.toSorted((a, b) => (b.name === winner) - (a.name === winner));
  const rows = winnerFirst.map(({ name, score: value, weight, round, ideas_from, recipe }) => [
    name === winner ? [el("b", name), " ", el("span.tag.good", "winner")] : name,
    score(value),
    weight ? percent(weight) : "",
    round ? number(round) : "",
    [el("code", short(recipe, 400)), ideas_from && el("span.note", ` Idea: ${ideas_from}`)],
  ]);
  return card(
    "leaderboard",
    "Leaderboard",
    el(
      "span.note",
      `The winner, then ${count(rows.length - 1, "other")} by cross-validation on the training rows. A weight is a share of the winner.`,
    ),
    table(["Candidate", `#${metric}`, "#Weight", "#Round", "Recipe"], rows),
  );
}

function columnsCard({ dropped, leaks, features }) {
  const rows = Object.entries(dropped).map(([column, why]) => [
    el("b", column),
    [Object.hasOwn(leaks, column) && [el("span.tag.bad", "likely leak"), " "], why],
  ]);
  const made = Object.entries(features).map(([name, formula]) => [name, el("code", formula)]);
  return card(
    "dropped",
    "What was dropped",
    null,
    rows.length ? table(["Column", "Why"], rows) : el("p.note", "No column was dropped."),
    made.length > 0 && [el("h3", "Features that were added"), table(["Name", "Formula"], made)],
  );
}

function importancesCard({ importances, meanings, metric }) {
  const rows = Object.entries(importances)
    .sort(([, a], [, b]) => b - a)
    .map(([column, fall]) => ({
      label: el(
        "span",
        { title: dotted(column, Object.hasOwn(meanings, column) && meanings[column]) },
        column,
      ),
      parts: [[Math.max(0, fall), COLOURS[0]]],
      text: number(fall),
    }));
  return (
    rows.length > 0 &&
    card(
      "importances",
      "Importances",
      null,
      el("div.scroll", bars(rows)),
      el("p.note", `How far the hold-out's ${metric} falls when that column is shuffled.`),
    )
  );
}

function attemptsCard({ attempts, winner, metric }) {
  // An attempt can only build on an earlier one.
  const lists = new Map(),
    roots = el("ul.tree");
  for (const { name, parent, kind, score: value, error, plan, code } of attempts) {
    const children = el("ul.tree");
    const summary = el(
      "summary",
      el("b", name),
      kind && [" ", el("span.tag", kind)],
      " ",
      value === null ? statusTag("failed") : el("b.score", score(value)),
      name === winner && [" ", el("span.tag.good", "winner")],
      el("span.note", " ", short(value === null ? error.trim().split("\n").at(-1) : plan, 140)),
    );
    const details = el(
      "details",
      summary,
      error && el("pre.error", error),
      code && el("pre.code", code),
    );
    (lists.get(parent) ?? roots).append(el("li", details, children));
    lists.set(name, children);
  }
  return (
    attempts.length > 0 &&
    card(
      "attempts",
      "The tree of attempts",
      el(
        "span.note",
        `Each script stands under the one that it came from, with its cross-validated ${metric}.`,
      ),
      roots,
    )
  );
}

function searchCard(view, { steps }, source) {
  // A private function's name says nothing to a reader.
  const stages = view.run.stages.map((each) =>
    each.worker.startsWith("_") ? { ...each, worker: "coordinator" } : each,
  );
  const rows = steps.map(({ round, agent, played_by, did, fell_back }) => [
    number(round),
    agent,
    played_by,
    fell_back ? el("span.bad", did) : did,
  ]);
  return card(
    "stages",
    "The search",
    statusLegend(stages),
    attemptsChart(source, stages, { byWorker: true }),
    el(
      "details",
      el("summary", `All ${count(stages.length, "attempt")} at a stage`),
      attemptsTable(stages),
    ),
    el("h3", "What the agents did"),
    el("div.steps", table(["Round", "Agent", "Played by", "Did"], rows)),
    figureGallery(view),
  );
}

function automlCards(view, source) {
  const result = view.run.automl;
  return [
    resultCard(result),
    leaderboardCard(result),
    el("div.halves", { style: "gap:14px" }, columnsCard(result), importancesCard(result)),
    attemptsCard(result),
    searchCard(view, result, source),
  ];
}

/** In format 1 the rule-based agents are scripted models. Their replies are no model calls. */
function withoutScriptedCalls(run) {
  const { usage, stages, agents, automl } = run,
    speaks = (agent) => automl.speakers.includes(agent);
  return {
    ...run,
    agents: agents.filter((agent) => speaks(agent) || agent.startsWith("model's ")),
    stages: stages.map((each) => (speaks(each.worker) ? each : { ...each, calls: 0, tokens: 0 })),
    usage: {
      ...usage,
      models: usage.models.filter(({ name }) => name !== "scripted"),
      agents: usage.agents.filter(([agent]) => speaks(agent)),
      estimated: usage.estimated && automl.speakers.length > 0,
    },
  };
}

function automlPage(data) {
  const run = { ...withoutScriptedCalls(data), kind: "pipeline" },
    result = run.automl,
    { models } = run.usage,
    view = new View(run);
  view.journal = new Journal(run);
  const first = { tick: 0, agent: view.agent };
  view.restore(first);
  address.onChange(() => view.restore(first));
  const isScripted = result.steps.some(({ played_by }) => played_by === "scripted"),
    total = (name) => sum(models.map((model) => model[name]));
  const facts = dotted(result.task, count(result.rows, "row"), `seed ${result.seed}`);
  const about = el(
    "p",
    facts,
    playersOf(run),
    !models.length && [
      " ",
      el("span.tag.warm", `${isScripted ? "scripted" : "rule-based"}, with no language model`),
    ],
  );
  const tags = [...about.children].map((tag) => tag.textContent),
    source = { stem: `automl ${result.target}`, line: dotted(run.title, facts, ...tags) };
  const panel = run.agents.length > 0 && agentPanel(view, []);
  return [
    masthead(
      run.title,
      [result.goal && el("p.question", result.goal), about],
      [
        ["candidates", number(result.leaderboard.filter((row) => row.round > 0).length)],
        ["time", `${number(result.seconds)} s`],
        ["model calls", number(total("calls"))],
        models.length > 0 && ["tokens", number(total("prompt") + total("completion"))],
        models.length > 0 && ["cost", money(...models.map((model) => model.cost))],
      ],
    ),
    el("main.stack.automl", automlCards(view, source), models.length > 0 && usageCard(view), panel),
    el(
      "footer",
      dotted(`Recorded by townsim ${run.version ?? ""}`, run.settings.created?.slice(0, 10)),
    ),
  ];
}
