// Where a fork and its parent part, how far they move apart, and how each ends.

/** What to call the two runs. If neither came from the other, they go by their files' names. */
function sidesOf({ fork, file }) {
  if (fork.tick !== null) return { parent: "parent", fork: "fork" };
  return { parent: fork.parent === file ? `the other ${file}` : fork.parent, fork: file };
}

const namesOf = (run) =>
  run.fork.tick === null ? sidesOf(run) : { parent: "the parent", fork: "the fork" };

/** What one run had and the other did not. */
function forkCauses(run) {
  const { leftOut = [], edits = [], parentEdits = [] } = run.fork,
    names = namesOf(run);
  const code = (text) => el("code.event", short(text, 200));
  const edit = (who) => (each) => [
    `${each.isAfter ? "After" : "In"} tick ${each.tick}, only ${who} ran `,
    code(each.code),
    each.failed && el("span.bad", " It failed."),
  ];
  return [
    ...leftOut.map(({ agent, tick, cell, code: text }) => [
      `The fork leaves out ${cell ? `cell ${cell}, by ${agent} in` : `${agent}'s turns from`} tick ${tick}`,
      text ? [": ", code(text)] : ".",
    ]),
    ...edits.map(edit(names.fork)),
    ...parentEdits.map(edit(names.parent)),
  ];
}

/** The same as plain text, for a saved figure. */
function forkNote(run) {
  const causes = run.fork ? forkCauses(run).map((line) => el("p", line).textContent) : [];
  return dotted(...causes.slice(0, 3), causes.length > 3 && `and ${causes.length - 3} more`);
}

/** The metrics that ever differ, and those that move after the shorter run has ended. */
function forkMetrics(view, sides) {
  const { fork, metrics } = view.run,
    { lastTick, parentTicks, forkTicks } = fork;
  const valueOf = (series, name, tick) => {
    const metric = series.find((each) => each.name === name);
    return metric?.values[metric.ticks.indexOf(tick)];
  };
  const longer =
    forkTicks > lastTick
      ? [sides.fork, metrics, forkTicks]
      : parentTicks > lastTick && [sides.parent, fork.metrics, parentTicks];
  const outcome = (name) => valueOf(longer[1], name, longer[2]);
  const later = (longer ? longer[1] : []).filter(
    ({ name }) =>
      !fork.changed.some((each) => each.name === name) &&
      outcome(name) !== valueOf(longer[1], name, lastTick),
  );
  const at = (tick) => link(String(tick), () => view.go({ tick }));
  const rows = [...fork.changed, ...later].map(({ name, first_tick, widest_gap, widest_tick }) => [
    el("span", { title: describedIn(view.run, name) }, name),
    first_tick === undefined ? "–" : at(first_tick),
    widest_gap ? [el("b", signed(widest_gap)), " in tick ", at(widest_tick)] : "–",
    number(valueOf(fork.metrics, name, lastTick)),
    number(valueOf(metrics, name, lastTick)),
    ...(longer ? [number(outcome(name))] : []),
  ]);
  if (!rows.length)
    return fork.firstTick !== null && el("p.note", "No metric differs in any tick.");
  const headings = [
    "Metric",
    "#Differs from tick",
    "#Widest gap",
    `#${sides.parent} at tick ${lastTick}`,
    `#${sides.fork} at tick ${lastTick}`,
    ...(longer ? [`#${longer[0]} at its end, tick ${longer[2]}`] : []),
  ];
  return el("div.outcomes", el("h3", "Metrics"), table(headings, rows));
}

function forkCard(view) {
  const { fork, file } = view.run;
  if (!fork) return null;
  const isFork = fork.tick !== null,
    sides = isFork ? { parent: "Parent", fork: "Fork" } : sidesOf(view.run),
    names = namesOf(view.run);
  const origin = el(
    "span.note",
    isFork
      ? `${file} was forked from ${fork.parent} after tick ${fork.tick}.`
      : `Neither ${names.fork} nor ${names.parent} is known to be a fork of the other.`,
  );
  const causes = some(forkCauses(view.run), 4, (line) => el("p", [line]));
  if (fork.missing)
    return card(
      "fork",
      "A fork",
      origin,
      causes,
      el("p.note", `${fork.missing} To compare them, run: townsim report ${file} PARENT.db`),
    );
  if (isFork && fork.forkTicks === fork.tick)
    return card(
      "fork",
      "The fork has run no tick of its own yet",
      origin,
      causes,
      el("p.note", `To see what follows, run: townsim resume ${file} --ticks N`),
    );
  const both = isFork ? "The fork and its parent" : "The two runs";
  const lengths =
    fork.parentTicks !== fork.forkTicks &&
    el(
      "p.note",
      `Ticks after ${fork.lastTick} are not compared, as ${names.parent} ends at tick ${fork.parentTicks} and ${names.fork} at tick ${fork.forkTicks}.`,
    );
  if (fork.firstTick === null)
    return card(
      "fork",
      `${both} are the same up to tick ${fork.lastTick}`,
      origin,
      causes,
      forkMetrics(view, sides),
      lengths,
    );
  const differences = ({ rows, total }, tick, open) =>
    el(
      "details.fields",
      { open: open && "" },
      el("summary", `${count(total, "field")} different after tick ${tick}`),
      total > 0 &&
        table(
          ["Field", sides.parent, sides.fork],
          rows.map((row) => row.map((text) => el("code", { title: text }, text))),
        ),
      total > rows.length && el("p.note", `And ${count(total - rows.length, "more field")}.`),
    );
  return card(
    "fork",
    [`${both} part in `, link(`tick ${fork.firstTick}`, () => view.go({ tick: fork.firstTick }))],
    origin,
    causes,
    forkMetrics(view, sides),
    lengths,
    el("h3", "Fields"),
    differences(fork.first, fork.firstTick, true),
    fork.lastTick > fork.firstTick && differences(fork.last, fork.lastTick, false),
  );
}
