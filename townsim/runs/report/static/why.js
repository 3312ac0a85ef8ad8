// Why a change happened: the cell that made it, and the earlier writes that its author had read.

const FIRST_CAUSES = 4,
  RECENT = 300;

/** The last name in a slot's path, such as `orders` in `shop.orders['#W1']`. */
const attributeOf = (journal, slot) =>
  journal
    .name(slot)
    .replace(/\[[^\]]*\]/g, "")
    .split(".")
    .at(-1);

/** How often each attribute changed just before an entry, and within how many entries. */
async function recentChanges(journal, entry) {
  const recent = [],
    changes = new Map();
  for (let tick = entry.tick; tick >= journal.start && recent.length < RECENT; tick--) {
    const { entries } = await journal.tick(tick);
    const changing = entries.filter((each) => each.number < entry.number && each.changes.length);
    recent.push(...changing.reverse().slice(0, RECENT - recent.length));
  }
  for (const [slot] of recent.flatMap((each) => each.changes)) {
    const name = attributeOf(journal, slot);
    changes.set(name, (changes.get(name) ?? 0) + 1);
  }
  return {
    often: (slot) => changes.get(attributeOf(journal, slot)) ?? 0,
    span: entry.number - (recent.at(-1) ?? entry).number,
  };
}

/** By the entry that wrote them, ranked as `Tracer._ranked` ranks them for `townsim why`. */
async function causesOf(journal, entry, wanted) {
  const isTurn = ["Cell", "Reveal", "Answer"].includes(entry.kind) && entry.tick > 0;
  const earlier = isTurn
    ? (await journal.tick(entry.tick, entry.author)).entries.filter(
        (each) => each.author === entry.author && each.number < entry.number,
      )
    : [];
  earlier.push(...(await journal.earlierSights([entry])));
  const causes = new Map();
  for (const { number, read, back } of [entry, ...earlier]) {
    read.forEach((slot, i) => {
      const written = number - back[i];
      if (!causes.has(written))
        causes.set(written, {
          written,
          author: journal.names[journal.authors[written]],
          slots: new Set(),
        });
      causes.get(written).slots.add(slot);
    });
  }
  if (!causes.size) return [];
  const { often, span } = await recentChanges(journal, entry);
  const ranked = [...causes.values()].map(({ written, author, slots }) => {
    const telling = author === "orchestrator" || wanted.some((slot) => slots.has(slot)),
      rarestFirst = [...slots].sort((a, b) => often(a) - often(b));
    return {
      written,
      author,
      slots: rarestFirst,
      group: 2 * !telling + (author === entry.author),
      dullness: (1 + often(rarestFirst[0])) * (span + entry.number - written),
    };
  });
  return ranked.sort(
    (a, b) => a.group - b.group || a.dullness - b.dullness || b.written - a.written,
  );
}

async function explain(view, entry, slots, holder, depth) {
  const { journal } = view;
  const causes = await causesOf(journal, entry, slots);
  const start = entry.cell ? ((await journal.entry(entry.cell)) ?? entry) : entry;
  const place = `${entry.author}, ${view.run.lastTick ? `tick ${entry.tick}, ` : ""}cell ${start.number}`;
  fill(
    holder,
    depth > 0 &&
      some(
        entry.changes
          .filter(([slot]) => slots.includes(slot))
          .sort(([a], [b]) => slots.indexOf(a) - slots.indexOf(b)),
        4,
        (change) => el("div.change", changeText(journal, change)),
      ),
    el(
      "p.note",
      "Written by ",
      link(place, () => view.go({ tick: entry.tick, agent: entry.author })),
    ),
    view.offers?.(start),
    codeOf(start) && el("pre.code", codeOf(start)),
    causes.length
      ? [
          el("h3", "It had read"),
          some(causes, FIRST_CAUSES, (cause, i) =>
            causeDetails(view, cause, depth + 1, !depth && !i),
          ),
        ]
      : el(
          "p.note",
          view.run.whyNoReads ?? "It had read nothing that was written after the setup.",
        ),
    !depth &&
      causes.length > 0 &&
      el("p.note", "A read shows exposure, not cause. To test a cause, fork the run."),
  );
}

function causeDetails(view, { written, author, slots }, depth, open) {
  const { journal } = view,
    names = slots
      .slice(0, 2)
      .map((slot) => journal.name(slot))
      .join(", ");
  const holder = el("div.why");
  async function load() {
    const entry = await journal.entry(written);
    if (entry) await explain(view, entry, slots, holder, depth);
    else fill(holder, el("p.note", `Cell ${written} is outside the ticks that this page holds.`));
  }
  const details = el(
    "details",
    { open: open && "" },
    el(
      "summary",
      el("code", names),
      slots.length > 2 && ` and ${number(slots.length - 2)} more`,
      " from ",
      el("b", author),
    ),
    holder,
  );
  details.addEventListener("toggle", load, { once: true });
  return details;
}
