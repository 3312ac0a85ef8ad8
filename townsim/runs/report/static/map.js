// The map's card: the agents on their ground, coloured by a field, with the tick's news and speech.

const RAMP = ["#a9cdf5", "#12307e"],
  RAMP_STEPS = 32;
/** A walk takes as long as the last tick lasted, within these limits. Faster ticks have none. */
const WALK_MS = [110, 1500];
/** Up to so many agents have an element each, for screen readers. */
const MOST_LISTED = 200;
const SAVED_WIDTH = 960;

const shown = (value) =>
  typeof value === "number"
    ? number(value)
    : value === null
      ? "None"
      : value === true
        ? "True"
        : value === false
          ? "False"
          : value;

/** How to colour by a field: numbers on a ramp, and anything else by its commonest values. */
class Palette {
  static all = new Map();
  ranks = new Map();
  low = Infinity;
  high = -Infinity;
  isNumeric = true;

  /** A page has one palette for each field, so that two maps of it agree. */
  static of(run, field) {
    if (!Palette.all.has(field)) Palette.all.set(field, new Palette());
    const lasted = new Map();
    for (const track of Object.values(run.traits[field]))
      for (let i = 0; i < track.length; i += 2) {
        const ticks = (track[i + 2] ?? run.lastTick + 1) - track[i];
        lasted.set(track[i + 1], (lasted.get(track[i + 1]) ?? 0) + ticks);
      }
    return Palette.all
      .get(field)
      .learn([...lasted.keys()].sort((a, b) => lasted.get(b) - lasted.get(a)));
  }

  /** Takes in more values. Those that have a colour of their own keep it. */
  learn(values) {
    for (const value of values) {
      if (value === undefined) continue;
      if (typeof value === "number")
        [this.low, this.high] = [Math.min(this.low, value), Math.max(this.high, value)];
      else if (value !== null) this.isNumeric = false;
      if (!this.ranks.has(value) && this.ranks.size < COLOURS.length)
        this.ranks.set(value, this.ranks.size);
    }
    this.isRamp = this.isNumeric && this.ranks.size - this.ranks.has(null) > 2;
    return this;
  }

  paint(value) {
    if (!this.isRamp) return colour(this.ranks.get(value) ?? -1);
    if (typeof value !== "number") return GREY;
    const step = Math.round((RAMP_STEPS * (value - this.low)) / (this.high - this.low));
    return (this.shades ??= Drawings.times(RAMP_STEPS + 1, (i) =>
      Drawings.mix(...RAMP, i / RAMP_STEPS),
    ))[step];
  }

  rank(value) {
    return this.isRamp ? -(value ?? this.low) : (this.ranks.get(value) ?? COLOURS.length);
  }

  /** The colour, the text and the number of agents of each value that some agent has now. */
  keys(now) {
    const having = counted(now.filter((value) => value !== undefined));
    const keys = [...this.ranks.keys()].map((value) => [
      this.paint(value),
      short(shown(value) || '""', 28),
      having.get(value) ?? 0,
    ]);
    keys.push([GREY, "other", sum([...having.values()]) - sum(keys.map(([, , n]) => n))]);
    return keys
      .filter(([, , n]) => n)
      .map(([paint, text, n]) => [paint, /\d$/.test(text) ? `${text} × ` : `${text} `, number(n)]);
  }

  legend(now) {
    if (!this.isRamp)
      return this.keys(now).map(([paint, text, n]) => key(paint, [text, el("b", n)]));
    const ramp = el("i.swatch.ramp", { style: `background:linear-gradient(90deg,${RAMP})` });
    return el("span", number(this.low), ramp, number(this.high));
  }
}

/** Words before numbers, and what changes most before what stands still or is each agent's own. */
function telling(run) {
  const merit = (name) => {
    const tracks = Object.values(run.traits[name]),
      values = new Set(tracks.flatMap(valuesOf));
    const changes = sum(tracks.map((track) => track.length / 2 - 1));
    const worded = [...values].some((value) => typeof value === "string");
    const onMap = !run.map?.layouts
      ? run.map && ["x", "y", "row", "col", "pos", "position"].includes(name)
      : [...values].every((value) => Object.hasOwn(run.map.layouts[1].places, value));
    if (name === run.colour) return Number.MAX_VALUE;
    const latest = new Set(tracks.map((track) => track.at(-1)));
    if (worded && latest.size > Math.max(COLOURS.length, tracks.length / 2)) return -0.5;
    const ofWords = latest.size > COLOURS.length ? 1e9 : 2e9;
    return values.size < 2 || onMap
      ? -1
      : (worded ? (changes ? ofWords : 0.5) : 0) + changes + values.size / 1e6;
  };
  return Object.keys(run.traits)
    .map((name) => [name, merit(name)])
    .sort((a, b) => b[1] - a[1])
    .map(([name]) => name);
}

/** All that the map shows of the view's tick, on a ground. */
function momentOf(view, ground, width, field, colours) {
  const { run, tick, activity } = view,
    { agents } = run,
    order = [...agents.keys()].filter((i) => !(run.gone[i] <= tick));
  const now = agents.map((_, i) =>
    field && !(run.gone[i] <= tick) ? valueAt(run.traits[field][i], tick) : undefined,
  );
  if (field) {
    colours.learn(now);
    const ranks = now.map((value) => colours.rank(value));
    order.sort((a, b) => ranks[a] - ranks[b]);
  }
  const thinkers = new Set(activity?.thinking),
    { news = [], speech = [], speakers = 0 } = run.story[tick] ?? {};
  const moment = {
    ...{ tick, ground, width, agents, now },
    ...(activity?.speech.length
      ? { news, speech: activity.speech, speakers: 0 }
      : { news, speech, speakers }),
    backdrop: ground.backdrop(tick, now),
    positions: ground.positions(tick, order),
    paints: now.map((value) => (field ? colours.paint(value) : COLOURS[0])),
    chosen: agents.indexOf(view.agent),
    ties: ground.ties?.(tick, view.agent),
    thinking: order.filter((i) => thinkers.has(agents[i])),
    sky: Sky.of(run.story[tick]),
  };
  // An agent's bubble has its latest remark while a tick is under way, and afterwards its first.
  const remarks = new Map();
  for (const [name, words] of moment.speech)
    if (moment.speech !== speech || !remarks.has(name)) remarks.set(name, words);
  return { ...moment, notes: People.notesOf(moment, ground.labels(tick), [...remarks]) };
}

const STROKES = { "font-family": FONT, "stroke-linecap": "round", "stroke-linejoin": "round" };

/** Saves the map as a figure that needs nothing else: it has a title, the tick and a legend. */
function saveMap(view, field, colours) {
  const { run, tick } = view,
    width = SAVED_WIDTH,
    moment = momentOf(view, groundOf(run, width), width, field, colours),
    { headline = "" } = run.story[tick] ?? {},
    [top, title] = [headline ? 54 : 36, `${run.title}, tick ${number(tick)}`];
  const keys = [];
  let [x, y] = [12, top + moment.ground.height + 24];
  function write(text, bold, before = 0) {
    const w = before + Drawings.widthOf(text, 13, bold);
    if (x + w > width - 12) [x, y] = [12, y + 20];
    keys.push({ text, x: x + before, y, size: 13, bold, fill: INK });
    x += w + 14;
    return x - w - 14;
  }
  if (field) write(`Coloured by ${short(field, 60)}:`, true);
  if (field && colours.isRamp) {
    write(number(colours.low));
    for (let i = 0; i <= RAMP_STEPS; i++)
      keys.push(Drawings.box(x - 6 + 4 * i, y + 1, 4.4, 12, Drawings.mix(...RAMP, i / RAMP_STEPS)));
    write(number(colours.high), false, 4 * RAMP_STEPS + 6);
  } else if (field)
    for (const [paint, text, n] of colours.keys(moment.now)) {
      const left = write(`${text.replace(/ (× )?$/, "")} (${n})`, false, 15);
      keys.push(Drawings.disc(left + 5, y - 4.5, 5, paint));
    }
  const source = sourceOf(run),
    height = y + 34,
    area = { width, height: moment.ground.height };
  const figure = svg(
    "svg",
    { width, height, viewBox: `0 0 ${width} ${height}`, ...STROKES },
    svg("title", {}, title),
    svg("rect", { width, height, fill: "#ffffff" }),
    svg("svg", { y: top, ...area }, moment.backdrop, People.still(moment)),
    Drawings.group([
      { text: title, x: 12, y: 24, size: 18, bold: true, fill: INK },
      { text: short(headline, 130), x: 12, y: 43, size: 13, fill: SOFT },
      keys,
      { text: short(source.line, 150), x: 12, y: y + 22, size: 11, fill: SOFT },
    ]),
  );
  const name = `map tick ${tick}${field ? ` by ${field}` : ""}`;
  // XML has no way to write most control characters.
  const text = new XMLSerializer()
    .serializeToString(figure)
    .replace(/[\0-\x08\v\f\x0e-\x1f\ufffe\uffff]/g, "\ufffd");
  download(fileNameOf({ source, name }), "image/svg+xml", text);
}

/** The tick's news and speech. It keeps its height, and has a button when there is more. */
function chatterOf(view) {
  const list = el("ul"),
    clipped = el("div", list);
  const more = link("Show all", () => {
    const isOpen = node.classList.toggle("open");
    more.textContent = isOpen ? "Show less" : "Show all";
    more.setAttribute("aria-expanded", isOpen);
  });
  const node = el("div.chatter", { hidden: true }, clipped, more);
  const sizes = new ResizeObserver(() =>
    node.classList.toggle("cut", list.offsetHeight > clipped.clientHeight + 1),
  );
  for (const each of [list, clipped]) sizes.observe(each);
  let before;
  function show({ news, speech, speakers, agents }) {
    const text = JSON.stringify([news, speech, speakers]);
    if (text === before) return;
    before = text;
    if (news.length || speech.length) node.hidden = false;
    fill(
      list,
      news.map((line) => el("li.news", line)),
      speech.map(([agent, words]) =>
        el(
          "li",
          agents.includes(agent) ? link(agent, () => view.go({ agent })) : agent,
          " “",
          el("bdi", words),
          "”",
        ),
      ),
      speakers > speech.length &&
        el("li.note", `and ${count(speakers - speech.length, "more remark")}`),
      !news.length && !speech.length && el("li.note", "No news, and no one spoke."),
    );
  }
  node.hidden = !Object.values(view.run.story).some(
    (each) => each.news.length || each.speech.length,
  );
  return { node, show };
}

function mapCard(view) {
  const { run } = view;
  let fields = telling(run);
  if (!run.agents.length || (!run.map && !fields.length)) return null;
  let field, colours, ground, width, moment, pending;
  let lastMove = -Infinity;
  const [backdrop, targets] = [svg("g", { "aria-hidden": "true" }), svg("g", { fill: "none" })],
    picture = svg("svg", STROKES, backdrop, targets);
  const people = new People.Layer((isMoving) => picture.toggleAttribute("data-moving", isMoving));
  const [legend, choice, status] = [
      el("div.legend"),
      el("label"),
      el("span.unseen", { role: "status" }),
    ],
    unshown = el("p.note", { id: "unshown", hidden: "" }),
    chatter = chatterOf(view);

  function pointedAt({ target, clientX, clientY }) {
    const { left, top } = stage.getBoundingClientRect();
    return target.dataset.agent ?? run.agents[people.nearest([clientX - left, clientY - top])];
  }
  const stage = el(
    "div.map-stage",
    {
      tabindex: 0,
      role: "group",
      "aria-label":
        "The agents. The up and down arrows choose one, and left and right change the tick.",
      onclick(event) {
        const agent = pointedAt(event);
        if (agent !== undefined) view.go({ agent });
      },
      onpointermove(event) {
        stage.title = pointedAt(event) ?? "";
        stage.classList.toggle("pointing", Boolean(stage.title));
      },
      onkeydown(event) {
        const step = { ArrowUp: -1, ArrowDown: 1 }[event.key],
          here = [...run.agents.keys()].filter((i) => moment.positions[i]);
        if (!step || !here.length) return;
        event.preventDefault();
        const next = here.at((here.indexOf(moment.chosen) + step) % here.length);
        view.go({ agent: run.agents[next] }, { step: false });
        status.textContent = described(next);
      },
    },
    picture,
    people.canvas,
  );

  const described = (i) =>
    dotted(
      run.agents[i],
      valueAt(run.map?.where?.[i], moment.tick),
      moment.now[i] !== undefined && `${field}: ${shown(moment.now[i])}`,
      moment.thinking.includes(i) && "thinking",
    );

  function list() {
    const { agents, positions, thinking } = moment,
      listed = agents.length <= MOST_LISTED ? agents : [];
    if (targets.children.length !== listed.length)
      fill(
        targets,
        listed.map((agent) => svg("circle", { class: "person", role: "img", "data-agent": agent })),
      );
    [...targets.children].forEach((target, i) => {
      const [cx, cy] = (positions[i] ?? [0, 0]).map((value) => value.toFixed(1));
      const display = positions[i] ? "inline" : "none";
      dress(target, { cx, cy, r: ground.size / 4, display, "aria-label": described(i) }, []);
      target.toggleAttribute("data-thinking", thinking.includes(i));
    });
  }

  function update() {
    if (!ground) return;
    cancelAnimationFrame(pending);
    pending = null;
    const before = moment;
    moment = momentOf(view, ground, width, field, colours);
    if (backdrop.firstChild !== moment.backdrop) fill(backdrop, moment.backdrop);
    const isSameSize = before?.width === width && before.ground.height === ground.height;
    if (
      isSameSize &&
      String(before.positions) === String(moment.positions) &&
      before.tick === moment.tick
    )
      people.revise(moment);
    else {
      const ms = Math.min(WALK_MS[1], performance.now() - lastMove);
      if (before && before.tick !== moment.tick) lastMove = performance.now();
      // After a jump in time, a walk would show a way that nobody took.
      const walks = isSameSize && Math.abs(moment.tick - before.tick) <= 1 && ms >= WALK_MS[0];
      const routeOf = (agent) =>
        ground.route ? ground.route(agent, before.tick, moment.tick) : [];
      people.show(moment, walks && routeOf, ms);
    }
    list();
    unshown.hidden = !run.unshown;
    if (run.unshown)
      unshown.textContent =
        `The map shows ${number(moment.positions.filter(Boolean).length)} of ` +
        `${count(headcount(run), "agent")}. Its counts are not those of the whole crowd.`;
    fill(
      legend,
      field && colours.legend(moment.now),
      moment.thinking.length > 0 &&
        el("span.thinking", el("i", "•••"), "thinking ", el("b", number(moment.thinking.length))),
    );
    chatter.show(moment);
  }

  /** For what a live page is told many times in a frame, or just before a tick. */
  function updateSoon() {
    if (ground) pending ??= requestAnimationFrame(update);
  }

  function layOut() {
    width = stage.clientWidth || SAVED_WIDTH;
    ground = groundOf(run, width);
    picture.setAttribute("viewBox", `0 0 ${width} ${ground.height}`);
  }

  function chooseField() {
    const wanted = fields.includes(address.get("colour")) ? address.get("colour") : fields[0];
    if (wanted !== field) [field, colours] = [wanted, wanted && Palette.of(run, wanted)];
    const select = choice.querySelector("select");
    if (select && String([...select.options].map((each) => each.value)) === String(fields))
      select.value = field;
    else
      fill(
        choice,
        field && [
          "Colour by",
          menu(
            "Colour by",
            fields.map((name) => [name, name]),
            field,
            recolour,
          ),
        ],
      );
  }
  function recolour(colour) {
    address.set({ colour });
    chooseField();
    update();
  }
  function resize() {
    if (ground && (stage.clientWidth || width) === width) return;
    layOut();
    update();
  }

  chooseField();
  view.onTick(update);
  view.onAgent(update);
  view.onActivity(updateSoon);
  view.onGrow(() => {
    // What changes most is not known before the first few ticks.
    if (
      run.lastTick <= 3 ||
      Object.keys(run.traits).length !== fields.length ||
      !fields.every((name) => run.traits[name])
    )
      fields = telling(run);
    chooseField();
    if (ground && !ground.isCurrent?.()) layOut();
    updateSoon();
  });
  address.onChange(() => {
    chooseField();
    update();
  });
  queueMicrotask(resize); // by then the card is in the page, and has a width
  new ResizeObserver(() => requestAnimationFrame(resize)).observe(stage);
  const save = el("button.plain", { onclick: () => saveMap(view, field, colours) }, "Save SVG");
  return card(
    "map",
    run.map ? "Map" : "Agents",
    [choice, save],
    unshown,
    stage,
    status,
    legend,
    chatter.node,
  );
}
