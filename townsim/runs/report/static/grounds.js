// What the agents stand on: a town, coordinates, plain rows, or a grid or a network.
//
// A ground is made for one width, in pixels. It has a `height`, the `size` of its people, whether
// they are figures or dots (`hasFigures`), a tick's `backdrop`, the areas of the `labels` on that,
// and the agents' `positions`. It may have the `route` of an agent between two ticks, an agent's
// `ties`, the areas of `sights` that are better not covered, `isCurrent` to say that a run has not
// outgrown it, and `names`: "written" if the backdrop has them, and "carried" if they move.

const GOLDEN_ANGLE = Math.PI * (3 - Math.sqrt(5));
const MOST_NAMED = 60,
  MOST_TIES = 20000,
  MOST_RULED = 100;
const MEADOW = "#c9e0a9";

function counted(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

function scale(values, from, to) {
  const [low, high] = [least(values), most(values)];
  return (value) =>
    high === low ? (from + to) / 2 : from + ((to - from) * (value - low)) / (high - low);
}

/** Whether two areas, each `[left, top, width, height]`, have a point in common. */
const overlap = (a, b) =>
  a[0] < b[0] + b[2] && b[0] < a[0] + a[2] && a[1] < b[1] + b[3] && b[1] < a[1] + a[3];

/** The area that a name takes under a thing of this size. */
function areaOfName(text, [x, y], size) {
  const width = Drawings.widthOf(text, 11);
  return [x - width / 2, y + size / 2 + 1, width, 12];
}

const caption = (x, y, text, more = {}) =>
  svg(
    "text",
    { class: "caption", x, y, "text-anchor": "middle", "font-size": 11, fill: SOFT, ...more },
    text,
  );

function groundOf(run, width) {
  const { map } = run;
  if (!map) return rowsGround(run, width);
  if (map.layouts) return Town.ground(run, width);
  if (!map.points) return spaceGround(run, map, width);
  const tracks = Object.entries(map.points).map(([i, track]) => [run.agents[i], track]);
  return spaceGround(run, { grids: [], positions: Object.fromEntries(tracks), ties: {} }, width);
}

function rowsGround(run, width) {
  const { agents } = run,
    named = agents.length <= MOST_NAMED;
  const exists = (i, tick) =>
    !(run.gone[i] <= tick) &&
    Object.values(run.traits).some((tracks) => valueAt(tracks[i], tick) !== undefined);
  const across = Math.min(
    agents.length,
    named ? Math.floor(width / 78) || 1 : Math.ceil(Math.sqrt((agents.length * width) / 280)),
  );
  const wide = Math.min(150, width / across),
    tall = named ? 80 : wide * 1.15,
    talks = Object.values(run.story).some((each) => each.speech.length),
    [left, top] = [(width - wide * across) / 2, named ? (talks ? 84 : 14) : 4];
  const position = (i) => [
    left + wide * ((i % across) + 0.5),
    top + tall * Math.floor(i / across) + (named ? 22 : tall / 2),
  ];
  const label = (i, value, [x, y]) => [
    caption(x, y + 35, short(agents[i], wide / 7.5), { class: "name", fill: INK, "font-size": 12 }),
    value !== undefined && caption(x, y + 49, short(shown(value), wide / 6.8)),
  ];
  return {
    height: Math.ceil(top + tall * Math.ceil(agents.length / across) + 4),
    size: named ? 40 : wide * 0.95,
    hasFigures: true,
    names: named && "written",
    backdrop: (tick, now) =>
      svg("g", {}, named && now.map((value, i) => exists(i, tick) && label(i, value, position(i)))),
    labels: () =>
      named ? agents.map((_, i) => [position(i)[0] - wide / 2, position(i)[1] + 24, wide, 28]) : [],
    positions: (tick) => agents.map((_, i) => (exists(i, tick) ? position(i) : undefined)),
  };
}

/** A grid, a network or both. `spots` are the network's layout, used where nothing has a position. */
function spaceGround(run, { grids, positions, ties, spots }, width) {
  const sizes = valuesOf(grids).filter(Boolean),
    isGrid = sizes.length > 0,
    all = isGrid ? [] : Object.values(positions).flatMap(valuesOf).filter(Boolean),
    isPlaced = isGrid || all.length > 0;
  const [xs, ys] = [0, 1].map((k) =>
    isGrid
      ? [-0.5, most(sizes.map((size) => size[k])) - 0.5]
      : isPlaced
        ? [least(all.map((at) => at[k])), most(all.map((at) => at[k]))]
        : [0, 1],
  );
  const [across, down] = [xs[1] - xs[0], ys[1] - ys[0]],
    margin = isGrid ? 26 : isPlaced ? 54 : 28,
    pad = isGrid ? 0 : 22;
  const unit = Math.min((width - 2 * margin) / across, 480 / down, isGrid ? 72 : 1e300),
    wide = isPlaced ? across * unit : Math.min(760, width - 2 * margin),
    height = Math.ceil((isPlaced ? down * unit : Math.max(300, wide * 0.6)) + 2 * pad + 32);
  const x = scale(xs, (width - wide) / 2, (width + wide) / 2),
    y = scale(ys, 8 + pad, height - 24 - pad);
  const names = [...new Set([...Object.keys(positions), ...Object.keys(ties)])],
    agents = new Map(run.agents.map((name, i) => [name, i]));
  const spread = Math.sqrt((width * 40) / names.length),
    size = Math.max(4, isGrid ? Math.min(34, unit * 0.8) : Math.min(isPlaced ? 26 : 20, spread)),
    isNamed = names.length <= MOST_NAMED / 2;

  let placed = {};
  function points(tick) {
    if (placed.tick === tick) return placed.points;
    const at = (name) =>
      isPlaced
        ? Object.hasOwn(positions, name) && valueAt(positions[name], tick)
        : valueAt(ties[name], tick) && spots[name];
    const here = names.map((name) => [name, at(name)]).filter(([, point]) => point),
      crowds = counted(here.map(([, point]) => String(point))),
      taken = new Map(),
      points = new Map();
    for (const [name, point] of here) {
      const n = taken.get(String(point)) ?? 0,
        crowd = crowds.get(String(point));
      const r = crowd > 1 ? 0.55 * size * Math.sqrt((n + 0.5) / crowd) : 0;
      taken.set(String(point), n + 1);
      points.set(name, [
        x(point[0]) + r * Math.cos(n * GOLDEN_ANGLE),
        y(point[1]) + r * Math.sin(n * GOLDEN_ANGLE),
      ]);
    }
    placed = { tick, points };
    return points;
  }

  /** The land under a grid's squares or under the coordinates, with the ends of its axes. */
  function land(grid) {
    const ends = grid ? grid.map((n) => [0, n - 1]) : [xs, ys],
      reach = grid ? unit / 2 : pad;
    const [left, top] = [x(ends[0][0]) - reach, y(ends[1][0]) - reach],
      [right, bottom] = [x(ends[0][1]) + reach, y(ends[1][1]) + reach];
    const box = { x: left, y: top, width: right - left, height: bottom - top, rx: 4 };
    // With the even-odd rule, every other column and every other row make a chequerboard.
    const bands = (n, band) => Drawings.times(n >> 1, (i) => band((2 * i + 1) * unit)).join("");
    const d =
      grid &&
      most(grid) <= MOST_RULED &&
      bands(grid[0], (at) => `M${left + at} ${top}h${unit}V${bottom}h${-unit}Z`) +
        bands(grid[1], (at) => `M${left} ${top + at}v${unit}H${right}v${-unit}Z`);
    return {
      box,
      nodes: [
        svg("rect", { class: "grid", ...box, fill: MEADOW }),
        d && svg("path", { d, fill: "#bfd99d", "fill-rule": "evenodd" }),
        [...new Set(ends[0])].map((end) => caption(x(end), bottom + 15, number(end))),
        [...new Set(ends[1])].map((end) =>
          caption(left - 5, y(end) + 4, number(end), { "text-anchor": "end" }),
        ),
      ],
    };
  }

  function tieLines(tick, only) {
    const [at, lines] = [points(tick), new Set()];
    const texts = new Map(
      [...at].map(([name, [px, py]]) => [name, `${px.toFixed(1)},${py.toFixed(1)}`]),
    );
    for (const [name, track] of Object.entries(ties))
      for (const other of valueAt(track, tick) ?? []) {
        if (other === name || !at.has(name) || !at.has(other)) continue;
        if (only !== undefined && name !== only && other !== only) continue;
        const [a, b] = name < other ? [name, other] : [other, name];
        lines.add(`M${texts.get(a)}L${texts.get(b)}`);
      }
    return [...lines];
  }

  let areas = [],
    drawn = null;
  function backdrop(tick) {
    const at = points(tick),
      grid = valueAt(grids, tick),
      lines = tieLines(tick),
      every = Math.ceil(lines.length / MOST_TIES);
    const { box, nodes } = grid || (isPlaced && !isGrid) ? land(grid) : {},
      tint = Sky.shade(Sky.of(run.story[tick]));
    const things = [...at].filter(([name]) => !agents.has(name));
    areas = [];
    const label = ([name, point]) => {
      const [text, area] = [short(name, 14), areaOfName(short(name, 14), point, size)];
      if (areas.some((other) => overlap(other, area))) return null;
      areas.push(area);
      return caption(point[0], area[1] + 10, text, {
        class: isPlaced ? "on-land" : "name",
        fill: INK,
      });
    };
    const next = svg(
      "g",
      {},
      nodes,
      lines.length > 0 && [
        svg("path", {
          class: "ties",
          d: lines.filter((_, i) => i % every === 0).join(""),
          stroke: isPlaced ? "#7d9468" : GREY,
          "stroke-width": Math.max(0.2, Math.min(1.5, 16 / Math.sqrt(lines.length))),
        }),
        caption(
          width / 2,
          height - 6,
          count(lines.length, "tie") + (every > 1 ? `, 1 in ${every} drawn` : ""),
        ),
      ],
      things.map(([name, [px, py]]) => {
        const shapes =
          isPlaced && size >= 14
            ? Drawings.crate(0, 8, 16)
            : Drawings.box(-9, 9, 18, 18, "#8d96a3");
        const thing = Drawings.group(shapes, px, py, size / 24);
        thing.append(svg("title", {}, name));
        return thing;
      }),
      box && tint.opacity > 0 && svg("rect", { class: "shade", ...box, ...tint }),
      isNamed && (isPlaced ? things : [...at]).map(label),
    );
    return (drawn = drawn?.isEqualNode(next) ? drawn : next);
  }

  return {
    height,
    size,
    hasFigures: isPlaced && size >= 14,
    isOutdoors: isPlaced,
    names: isNamed && (isPlaced ? "carried" : "written"),
    backdrop,
    labels: () => areas,
    ties: (tick, name) => tieLines(tick, name).join(""),
    positions(tick, order) {
      const found = [];
      for (const agent of order) found[agent] = points(tick).get(run.agents[agent]);
      return found;
    },
    /** A step over the edge of a grid is no walk across it. */
    route(agent, before, tick) {
      const [from, to] = [before, tick].map((each) => valueAt(positions[run.agents[agent]], each));
      const wraps = (k, n) => n > 2 && Math.abs(from[k] - to[k]) >= n - 1;
      return isGrid && from && to && (wraps(0, across) || wraps(1, down)) ? null : [];
    },
  };
}
