// The page of one run file: a simulation, a pipeline or a plain runtime.

const hasCells = (run) => run.kind !== "pipeline" || run.cells > 0;

/** In a crowd, `run.agents` lacks most of those who have had no turn. */
const headcount = (run) => Math.max(run.agents.length, run.ending?.agents ?? 0);

function playersOf(run) {
  const { models, played } = run.usage,
    { person } = run.settings;
  const ruled =
    run.kind === "simulation" && (!run.hasModels || (run.lastTick > 0 && !run.isPublic))
      ? headcount(run) -
        run.agents.filter((agent) => agent === person || played.includes(agent)).length
      : 0;
  return [
    models.map(({ name }) =>
      run.scripted.includes(name)
        ? el(
            "span.tag.warm",
            name !== "scripted" && `${name}: `,
            "scripted, with no language model",
          )
        : el("span.tag", name),
    ),
    person && el("span.tag", `${run.settings.person_client ?? "a person"} plays ${person}`),
    run.steppedDown.length > 0 &&
      el(
        "span.tag.bad",
        { title: run.steppedDown.slice(0, 50).join(", ") },
        `${count(run.steppedDown.length, "agent")} stepped down from code to choice`,
      ),
    ruled > 0 &&
      el(
        "span.tag.warm",
        models.length || person || run.hasModels
          ? `${number(ruled)} made no model call`
          : "rule-based, with no language model",
      ),
  ]
    .flat()
    .filter(Boolean)
    .map((tag) => [" ", tag]);
}

function runMasthead(run, isLive = false) {
  const { settings, usage, failures, ending } = run,
    simulated = run.kind === "simulation";
  const total = (name) => sum(usage.models.map((model) => model[name]));
  const named = (isScripted) =>
    usage.models.filter(({ name }) => run.scripted.includes(name) === isScripted);
  const [served, scripted] = [named(false), named(true)];
  const unfinished =
    !isLive && simulated && !ending?.done && (ending?.tick ?? 0) < settings.planned_ticks;
  const facts = dotted(
    !simulated && `A ${run.kind}`,
    !run.isPublic && run.file,
    simulated && !run.isPublic && `seed ${settings.seed}`,
    settings.schedule !== "lockstep" && settings.schedule,
    ...Object.entries(run.fields)
      .slice(0, 6)
      .map(([name, value]) => `${name} = ${value}`),
  );
  return masthead(
    run.title,
    el(
      "p",
      facts,
      playersOf(run),
      unfinished && [
        " ",
        el("span.tag.bad", `unfinished: ${settings.planned_ticks} ticks were planned`),
      ],
    ),
    [
      run.stages.length > 0 && [
        "stages",
        number(new Set(run.stages.map((stage) => stage.name)).size),
      ],
      (simulated || run.agents.length > 0) && [
        run.kind === "runtime" ? "sessions" : "agents",
        number(headcount(run)),
      ],
      simulated && ["ticks", number(run.lastTick)],
      hasCells(run) && ["cells", number(run.cells)],
      hasCells(run) && ["failed", number(sum(Object.values(failures.cells)))],
      served.length > 0 && ["model calls", number(sum(served.map(({ calls }) => calls)))],
      scripted.length > 0 && ["scripted replies", number(sum(scripted.map(({ calls }) => calls)))],
      usage.models.length > 0 && ["tokens", number(total("prompt") + total("completion"))],
      served.length > 0 && ["cost", money(...served.map((model) => model.cost))],
    ],
  );
}

const whenOf = ({ tick, ranIn, isLast }) =>
  `${tick > ranIn || isLast ? "after" : "in"} tick ${ranIn}`;
const offerFor = (view, { entry, code, failed }) =>
  !failed && view.offers?.({ number: entry, kind: "Cell", text: code, author: "orchestrator" });

/** How far an intervention went and, behind that, to whom and by way of whom. */
function reachOf({ entry, tick, ranIn, failed, isLast }, view) {
  const { run } = view,
    spread = run.spreads?.[entry];
  if (failed) return el("span.bad", "It failed.");
  if (run.settings.record === "light")
    return el("p.note", "A light record does not say who read it.");
  if (isLast) return el("p.note", "No tick has run since, so it has reached no one yet.");
  if (!run.spreads && view.hasControl) return view.reachToCome();
  if (!spread || spread.asOf < tick) return null;
  if (!spread.reached) return el("p.note", "No agent read it and then acted.");
  const when = !run.lastTick
    ? ""
    : spread.by === tick
      ? ` in the ${tick > ranIn ? "next" : "same"} tick`
      : ` by tick ${spread.by}`;
  const how =
    spread.direct === spread.reached
      ? "all at first hand"
      : `${number(spread.direct)} at first hand`;
  const name = ({ agent, tick, hops, via }, i) => [
    i > 0 && ", ",
    link(agent, () => view.go({ tick, agent })),
    hops > 1 && el("span.note", ` through ${via}`),
  ];
  const more = spread.reached - spread.first.length;
  return el(
    "details.reached",
    el(
      "summary",
      `It reached ${number(spread.reached)} of ${count(headcount(run), "agent")}${when}, ${how}.`,
    ),
    el("p", spread.first.map(name), more > 0 && ` and ${number(more)} more`),
  );
}

function storyCard(view) {
  const { run } = view,
    author = run.isPublic ? undefined : "orchestrator";
  const edit = (each) => [
    each.code ? el("code.event", each.code) : "The orchestrator changed the world.",
    " ",
    offerFor(view, each),
    reachOf(each, view),
  ];
  const events = [
    ...run.interventions.map((each) => [each.tick, edit(each), author]),
    ...run.news,
  ].sort((a, b) => a[0] - b[0]);
  const item = ([tick, what, agent]) =>
    el(
      "li",
      run.lastTick > 0 && link(`tick ${tick}`, () => view.go({ tick, agent })),
      el("div", [what]),
    );
  return (
    events.length > 0 &&
    card(
      "story",
      run.lastTick ? "What happened" : "The orchestrator's edits",
      null,
      el("ul.scroll", some(events, 100, item)),
    )
  );
}

function costCards(view) {
  const { run } = view,
    cards = [hasCells(run) && failuresCard(view), usageCard(view)],
    quiet = !run.failures.kinds.length && !run.usage.models.length;
  return el(quiet ? "div.halves" : "div.stack", { style: "gap:14px" }, cards);
}

function runFooter({ run }) {
  return el(
    "footer",
    dotted(
      `Recorded by townsim ${run.version ?? ""}`,
      run.settings.created?.slice(0, 10),
      run.ending?.hash && `state hash ${run.ending.hash}`,
      run.isPublic
        ? "This page leaves out private fields."
        : hasCells(run) && "This page shows private fields too.",
    ),
  );
}

/** `parts.mount` puts a card in the page. The other `parts` are nodes, and may be left out. */
function runPage(view, parts) {
  const { run } = view,
    { mount, state } = parts,
    forOwner = (build) => !run.isPublic && mount(build);
  return [
    mount(() => runMasthead(run, Boolean(state))),
    parts.head,
    (run.lastTick > 0 || (state && run.kind === "simulation")) && clockBar(view, parts.buttons),
    el(
      "main.parts",
      el(
        "div.stack",
        state,
        forOwner(stagesCard),
        parts.map ? [parts.map, forOwner(forkCard)] : [forOwner(forkCard), mount(mapCard)],
      ),
      view.journal && agentPanel(view, parts.tabs || []),
      el(
        "div.stack",
        parts.change,
        parts.metrics || mount(metricsCard),
        forOwner(actionsCard),
        parts.influence,
        mount(storyCard),
        forOwner(costCards),
      ),
    ),
    mount(runFooter),
  ];
}

function reportPage(run, network) {
  const view = new View(run);
  view.journal = new Journal(run);
  const tick =
    run.fork?.firstTick ??
    run.interventions.find((each) => each.tick > 0)?.tick ??
    Math.max(1, run.span[0]);
  const first = { tick, agent: view.agent };
  view.restore(first);
  address.onChange(() => view.restore(first));
  return runPage(view, {
    mount: (build) => build(view),
    influence: (network.fields.length > 0 || !run.stages.length) && influenceCard(view, network),
  });
}
