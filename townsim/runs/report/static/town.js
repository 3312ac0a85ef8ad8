// The town: named places, with their streets and greenery, and the routes between them.

const Town = (() => {
  const { solid, line, oval, disc, rounded, times, listed, group, WATER } = Drawings;
  /** The room that a place needs at full size, and the radii of the yard where its people stand. */
  const LOT = [212, 146],
    YARD = [72, 27];
  const GRASS = "#b9d795",
    PAVING = "#f0e7d2",
    KERB = "#d6c9a8",
    LIGHT = "#ffd978";
  /** The words in a place's name that suggest its kind, where the scene gives none. */
  const WORDS = Object.entries({
    hospital: "hospital|clinic|surgery",
    school: "school|college|university|academy",
    hall: "hall|court|library|museum|bank",
    inn: "inn|pub|bar|tavern|hotel|restaurant",
    shop: "shop|store|cafe|café|bakery|pharmacy",
    market: "market|bazaar",
    office: "office|lab",
    factory: "factory|mill|workshop",
    square: "square|plaza",
    park: "park|garden",
    forest: "forest|wood",
    farm: "farm|field|barn",
    docks: "dock|harbour|harbor|port|pier",
    wall: "wall|dam|dike|levee",
    houses: "house|home|village",
  }).map(([kind, words]) => [kind, new RegExp(`(?<!\\p{L})(${words})s?(?!\\p{L})`, "iu")]);

  const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
  const between = (a, b, share) => [a[0] + (b[0] - a[0]) * share, a[1] + (b[1] - a[1]) * share];
  function fromSegment(point, [a, b]) {
    const along = (point[0] - a[0]) * (b[0] - a[0]) + (point[1] - a[1]) * (b[1] - a[1]);
    return distance(
      point,
      between(a, b, Math.max(0, Math.min(1, along / (distance(a, b) ** 2 || 1)))),
    );
  }
  const pairs = (points) => points.slice(1).map((point, i) => [points[i], point]);
  const median = (values) => [...values].sort((a, b) => a - b)[values.length >> 1];

  /** A smooth course near the points, which runs on beyond both ends, as short stretches. */
  function course(points, beyond) {
    const onward = (a, b) => between(a, b, 1 + beyond / (distance(a, b) || 1));
    points = [onward(points[1], points[0]), ...points, onward(points.at(-2), points.at(-1))];
    for (let i = 0; i < 3; i++)
      points = pairs(points).flatMap(([a, b]) => [between(a, b, 0.25), between(a, b, 0.75)]);
    return pairs(points).flatMap(([a, b]) => {
      const n = Math.min(200, Math.ceil(distance(a, b) / 12));
      return times(n, (i) => [between(a, b, i / n), between(a, b, (i + 1) / n)]);
    });
  }

  /** Where the scene's points come on a map of this width, and the size `unit` of its drawings. */
  function fit(layouts, river, width, isOutdoors) {
    const all = layouts.flatMap((layout) => Object.values(layout.places));
    const spots = [...new Map(all.map((at) => [String(at), at])).values()];
    const axes = [0, 1].map((k) => {
      const own = spots.map((at) => at[k]),
        shown = river ? [...own, median(river.map((at) => at[k]))] : own;
      const lines = Math.min(new Set(own).size, Math.ceil(Math.sqrt(spots.length * (k ? 1 : 2))));
      // How many lots lie between the first point shown and the last.
      const [whole, built] = [shown, own].map((values) => most(values) - least(values)),
        span = built ? Math.max(1, lines - 1) * Math.min(2, whole / built) : whole ? 0.65 : 0;
      return { shown, lines, span, endsInRiver: most(shown) > most(own) };
    });
    const largest = Math.min(1.1, width / (LOT[0] * (axes[0].span + 1))),
      margin = Math.max(LOT[0] * largest * 0.56, (width - axes[0].span * LOT[0] * 1.5) / 2);
    const top = isOutdoors ? Math.max(64, 128 * largest) : 56 * largest + 8,
      pitch = Math.max(
        LOT[1] * largest * (isOutdoors ? 1 : 0.8),
        Math.min(92, 520 / axes[1].lines),
      );
    const x = scale(axes[0].shown, margin, width - margin),
      y = scale(axes[1].shown, top, top + axes[1].span * pitch);
    const at = (point) => [x(point[0]), y(point[1])],
      placed = spots.map(at);
    const apart = (a, b) =>
      Math.max(
        Math.abs(a[0] - b[0]) / LOT[0],
        Math.abs(a[1] - b[1]) / (LOT[1] * (isOutdoors ? 1 : 0.8)),
      );
    const room = least(placed.map((a, i) => least(placed.slice(0, i).map((b) => apart(a, b)))));
    const unit = Math.min(largest, Math.max(room, largest * 0.5)),
      below = axes[1].endsInRiver ? 34 * largest : 50 * largest + 22;
    return {
      at,
      unit,
      horizon: top - 46 * largest,
      height: Math.round(top + axes[1].span * pitch + below),
    };
  }

  /** One layout's places, streets and river, in pixels. */
  function survey(layout, { at, unit, horizon, height }, width) {
    const places = new Map(
      Object.entries(layout.places).map(([name, point]) => {
        const kind = Object.hasOwn(layout.kinds ?? {}, name)
          ? layout.kinds[name]
          : WORDS.find(([, words]) => words.test(name))?.[0];
        return [name, { name, kind, at: at(point), next: [] }];
      }),
    );
    const streets = [];
    for (const [a, b] of layout.streets.map((ends) => ends.map((end) => places.get(end)))) {
      if (!a || !b || a === b) continue;
      a.next.push(b);
      b.next.push(a);
      streets.push([a.at, b.at]);
    }
    const isSeen = ([[x, y]]) => x > -40 && x < width + 40 && y > horizon && y < height + 40;
    const river =
      layout.river?.length > 1 ? course(layout.river.map(at), 2 * width).filter(isSeen) : [];
    return { places, streets, river, unit };
  }

  /** The places on a shortest way along the streets, or just its two ends if there is none. */
  function way(from, to) {
    if (!from.before) {
      const [lengths, open] = [new Map([[from, 0]]), new Set([from])];
      from.before = new Map();
      for (const place of open) {
        open.delete(place);
        for (const next of place.next) {
          const length = lengths.get(place) + distance(place.at, next.at);
          if (length >= (lengths.get(next) ?? Infinity) - 1e-6) continue;
          lengths.set(next, length);
          from.before.set(next, place);
          open.add(next);
        }
      }
    }
    const stops = [to];
    while (stops[0] !== from) stops.unshift(from.before.get(stops[0]) ?? from);
    return stops;
  }

  /** A place's drawings, on the sides of its yard that the streets leave free. */
  function buildings(place, { streets, unit }) {
    const [main, beside] = Drawings.place(place.kind, place.name),
      [x, y] = place.at;
    const isFree = (dx) =>
      streets.every((street) => fromSegment([x + dx * unit, y - 46 * unit], street) > 36 * unit);
    const sides = [-56, 56].filter(isFree),
      stand = (shapes, dx, dy = -21) => ({ shapes, at: [x + dx * unit, y + dy * unit] }),
      apart = isFree(0) ? 45 : 56;
    if (sides.length === 2) return [stand(main, -apart), stand(beside, apart)];
    return [sides.length ? stand(main, sides[0]) : stand(main, 0, -26)];
  }

  /** What a kind of place has at the river's edge, if that is near. */
  function waterfront({ kind, at }, { river, unit }) {
    const start = [at[0] + 58 * unit, at[1] + 12 * unit];
    const bank = river
      .map(([point]) => point)
      .filter((point) => distance(point, at) < 135 * unit)
      .sort((a, b) => distance(a, start) - distance(b, start));
    if (!bank.length) return null;
    if (kind === "docks") {
      const pier = `M${start}L${bank[0]}`;
      return [
        svg("path", {
          d: pier,
          stroke: "#8a6242",
          "stroke-width": 17 * unit,
          "stroke-linecap": "butt",
        }),
        svg("path", {
          d: pier,
          stroke: "#cfa068",
          "stroke-width": 15 * unit,
          "stroke-linecap": "butt",
          "stroke-dasharray": `${5 * unit} ${unit}`,
        }),
        group(Drawings.boat(-42, 10), ...bank[0], unit),
      ];
    }
    if (kind !== "wall") return null;
    const edge = bank
      .map((point) => between(point, at, (24 * unit) / distance(point, at)))
      .sort((a, b) => a[0] - b[0]);
    const bags = [];
    for (const point of edge)
      if (!bags.length || distance(point, bags.at(-1)) > 16 * unit) bags.push(point);
    return [
      group(line(`M${edge.join("L")}`, "#a9a08a", 11 * unit)),
      bags.map((point) => group(Drawings.sandbags(-10, 2, 2, 2), ...point, unit)),
    ];
  }

  /** Trees, bushes and flowers, wherever nothing else is. */
  function greenery({ places, streets, river, unit }, width, top, height) {
    const random = Drawings.seeded(3),
      lots = [...places.values()].map((place) => place.at),
      plants = [];
    for (let i = 0; i < Math.min(900, (width * height) / (800 * unit * unit)); i++) {
      const at = [random() * width, top + random() * (height - top)],
        [kind, r] = [random(), 8 + 4 * random()],
        crown = [at[0], at[1] - 12 * unit];
      const isTaken =
        lots.some(
          ([x, y]) =>
            Math.abs(at[0] - x) < 106 * unit && at[1] > y - 62 * unit && at[1] < y + 22 * unit,
        ) ||
        lots.some(
          ([x, y]) => Math.abs(at[0] - x) < 80 * unit && at[1] > y && at[1] < y + 56 * unit + 16,
        ) ||
        streets.some((street) => fromSegment(crown, street) < 27 * unit) ||
        river.some(([point]) => distance(crown, point) < 42 * unit) ||
        plants.some((plant) => distance(plant.at, at) < 17 * unit);
      if (isTaken) continue;
      const shapes =
        kind < 0.36
          ? Drawings.tree(0, 0, r, i)
          : kind < 0.56
            ? Drawings.pine(0, 0, r)
            : (kind < 0.72 ? Drawings.bush : Drawings.flowers)(0, 0, i);
      plants.push({ at, shapes });
    }
    return plants;
  }

  const roads = ({ streets, places, unit }, paint, more) => [
    streets.length > 0 &&
      line(streets.map(([a, b]) => `M${a}L${b}`).join(""), paint, (17 + 2 * more) * unit),
    [...places.values()].map(({ at }) =>
      oval(...at, (YARD[0] + more) * unit, (YARD[1] + more) * unit, paint),
    ),
  ];

  /** The layers of a town. `update` changes those that depend on the time, weather and flood. */
  function outdoors(plan, width, { horizon, height }) {
    const { places, river, unit } = plan,
      random = Drawings.seeded(11);
    const ridge = (level, rise, n) =>
      `M0 ${height}V${level}` +
      times(
        n,
        (i) => `q${width / n / 2} ${-rise * (i % 2 ? -0.3 : 1 + random())} ${width / n} 0`,
      ).join("") +
      `V${height}Z`;
    const land = ridge(horizon - 14 * unit, 16 * unit, 9);
    // A river narrows towards the horizon.
    const nearness = ([[, y]]) => Math.min(1, Math.ceil((y - horizon) / (10 * unit)) / 10);
    const stream = (paint, wide) =>
      [...new Set(river.map(nearness))].map((near) => {
        const stretches = river.filter((stretch) => nearness(stretch) === near);
        return line(stretches.map(([a, b]) => `M${a}L${b}`).join(""), paint, wide * near * unit);
      });
    const ripple = ([[x, y]]) =>
      random() < 0.6 || nearness([[x, y]]) < 1
        ? ""
        : `M${x - 5 * unit} ${y + (random() - 0.5) * 28 * unit}h${10 * unit}`;
    const lamps = [...places.values()].map(({ at }) => [at[0] - 76 * unit, at[1] + 17 * unit]);
    const standing = [
      ...[...places.values()].flatMap((place) => buildings(place, plan)),
      ...lamps.map((at) => ({ at, shapes: Drawings.lamp(0, 0) })),
      ...greenery(plan, width, horizon + 4, height),
    ].sort((a, b) => a.at[1] - b.at[1]);
    const lit = (shapes) =>
      listed(shapes).flatMap((shape) => (shape.lit ? { d: shape.d, fill: LIGHT } : []));
    const [sky, water] = [svg("g", { class: "sky" }), svg("g", { class: "flood" })],
      outline = (shape) => ({
        ...shape,
        fill: shape.fill && "inherit",
        stroke: shape.stroke && "inherit",
      });
    // The shade covers the land and what rises above the horizon, and leaves the sky its colours.
    const shade = svg(
      "g",
      { class: "shade" },
      svg("path", { d: land, stroke: "none" }),
      standing
        .filter(({ at }) => at[1] - 80 * unit < horizon)
        .map(({ shapes, at }) => group(listed(shapes).map(outline), ...at, unit)),
    );
    const lights = svg(
      "g",
      { class: "lights" },
      lamps.map((at) =>
        group(
          [
            [44, 30, 16].map((r) => oval(r / 3, -2, r, r * 0.38, LIGHT, { opacity: 0.09 })),
            [11, 6].map((r) => disc(0, -25.5, r, LIGHT, { opacity: 0.2 })),
          ],
          ...at,
          unit,
        ),
      ),
      standing.map(({ shapes, at }) => lit(shapes).length > 0 && group(lit(shapes), ...at, unit)),
    );
    const nodes = [
      sky,
      group([
        solid(land, "#93bd9b"),
        solid(ridge(horizon, 9 * unit, 5), GRASS),
        times(26, () =>
          oval(
            random() * width,
            horizon + 26 * unit + random() * height,
            (40 + 60 * random()) * unit,
            (10 + 12 * random()) * unit,
            random() < 0.5 ? "#c3de9f" : "#b0d08c",
          ),
        ),
      ]),
      river.length > 0 &&
        group([
          stream("#e3dcb4", 52),
          stream(WATER, 43),
          stream("#74b8da", 22),
          line(river.map(ripple).join(""), "#d9f1fb", 1.2 * unit),
        ]),
      group([roads(plan, KERB, 2), roads(plan, PAVING, 0)]),
      group(
        [...places.values()].map(({ at }) =>
          line(
            times(14, () => {
              const [angle, r] = [random() * 2 * Math.PI, 0.85 * Math.sqrt(random()) * unit];
              return `M${at[0] + r * YARD[0] * Math.cos(angle)} ${at[1] + r * YARD[1] * Math.sin(angle)}h${4 * unit}`;
            }).join(""),
            "#e3d8bc",
            2.4 * unit,
          ),
        ),
      ),
      water,
      [...places.values()].map((place) => waterfront(place, plan)),
      standing.map(({ shapes, at }) => group(shapes, ...at, unit)),
      shade,
      lights,
    ];
    const pools = (names) => {
      const spots = names.map((name) => places.get(name)?.at).filter(Boolean);
      const pool = ([x, y]) =>
        [
          [0, 6, 122, 46],
          [-34, 36, 84, 40],
          [48, 28, 76, 42],
        ].map(([dx, dy, rx, ry]) => oval(x + dx * unit, y + dy * unit, rx * unit, ry * unit).d);
      const ripples = ([x, y]) =>
        times(
          9,
          (i) =>
            `M${x + (i * 23 - 104) * unit} ${y + (((i * 37) % 64) - 12) * unit}q${[4, -3, 8, 0].map((k) => k * unit)}t${8 * unit} 0`,
        );
      return (
        spots.length > 0 &&
        group([
          solid(spots.flatMap(pool).join(""), "#6fb4d8", { opacity: 0.78 }),
          line(spots.flatMap(ripples).join(""), "#e6f6fd", 1.2 * unit),
        ])
      );
    };
    const shown = new Map(),
      differs = (part, value) => shown.get(part) !== value && shown.set(part, value);
    function update(scene) {
      const now = Sky.of(scene),
        flooded = scene.flooded ?? [];
      if (differs(sky, `${now.hour} ${now.weather}`))
        fill(sky, group(Sky.above(now, width, horizon)));
      if (differs(water, String(flooded))) fill(water, pools(flooded));
      const tint = Sky.shade(now);
      if (differs(shade, JSON.stringify(tint))) {
        const display = tint.opacity ? "inline" : "none";
        for (const [name, value] of Object.entries({ ...tint, stroke: tint.fill, display }))
          shade.setAttribute(name, value);
        lights.setAttribute(
          "display",
          tint.opacity > 0.3 && (now.night || now.gloom > 0.5) ? "inline" : "none",
        );
      }
    }
    return { nodes, update };
  }

  /** Places that are only the values of a field, of which nothing more is known. */
  const plots = ({ places, unit }) => ({
    nodes: [...places.values()].map(({ at: [x, y] }) =>
      svg("path", {
        class: "floor",
        d: rounded(x - 92 * unit, y - 48 * unit, 184 * unit, 88 * unit, 10 * unit),
        fill: "#f6f3ea",
        stroke: "#ddd8cc",
      }),
    ),
    update() {},
  });

  /** Each place's name on a sign, unless it would cover another. Signs can show a number too. */
  function signs({ places, unit }, width, isCounted) {
    const size = unit < 0.7 ? 11 : 12,
      made = [];
    for (const { name, at } of places.values()) {
      const text = short(name, unit < 0.7 ? 14 : 26),
        w = Drawings.widthOf(isCounted ? `${text} 000` : text, size, true) + 13;
      const [x, y] = [
        Math.max(2, Math.min(width - w - 2, at[0] - w / 2)),
        at[1] + YARD[1] * unit + 3,
      ];
      const area = [x, y, w, size + 6];
      if (made.some((sign) => overlap(sign.area, area))) continue;
      const tally = svg("tspan", { "font-weight": 400 });
      const node = svg(
        "g",
        { class: "sign", "data-place": name, "data-at": at.map(Math.round) },
        svg("path", { d: rounded(...area, 5), fill: "#ffffff", opacity: 0.9 }),
        svg(
          "text",
          {
            x: x + w / 2,
            y: y + size + 1.2,
            "text-anchor": "middle",
            "font-size": size,
            "font-weight": 600,
            fill: INK,
          },
          text,
          tally,
        ),
      );
      made.push({ name, text, area, node, tally });
    }
    return made;
  }

  /** Each place's whole name under the pointer, where no sign or only a shortened one has it. */
  const tooltips = ({ places, signs, unit }) =>
    [...places.values()]
      .filter(({ name }) => !signs.some((sign) => sign.text === name))
      .map(({ name, at: [cx, cy] }) =>
        svg(
          "ellipse",
          {
            cx,
            cy,
            rx: YARD[0] * unit,
            ry: 2 * YARD[1] * unit,
            fill: "none",
            "pointer-events": "all",
          },
          svg("title", {}, name),
        ),
      );

  function ground(run, width) {
    const { layouts, field } = run.map,
      river = valuesOf(layouts).findLast((layout) => layout.river?.length > 1)?.river,
      frame = fit(valuesOf(layouts), river, width, !field),
      { unit } = frame,
      isCrowded = run.agents.length > MOST_NAMED;
    const size = Math.max(
      9,
      Math.max(15, 25 * unit) * Math.min(1, (MOST_NAMED / run.agents.length) ** 0.22),
    );
    const basisNow = () => [run.map.layouts?.length, run.agents.length].join(),
      basis = basisNow();
    let latest = {};
    function planAt(tick) {
      const layout = valueAt(run.map.layouts, tick) ?? run.map.layouts[1];
      if (layout === latest.layout) return latest.plan;
      const text = JSON.stringify(layout); // a live page may be sent the same layout again
      const plan = text === latest.text ? latest.plan : survey(layout, frame, width);
      latest = { layout, text, plan };
      return plan;
    }
    const placeOf = (agent, tick) => valueAt(run.map.where[agent], tick);

    function backdrop(tick) {
      const plan = planAt(tick);
      plan.layers ??= field ? plots(plan) : outdoors(plan, width, frame);
      plan.signs ??= signs(plan, width, isCrowded);
      plan.node ??= svg(
        "g",
        {},
        plan.layers.nodes,
        plan.signs.map((sign) => sign.node),
        tooltips(plan),
      );
      plan.layers.update(run.story[tick] ?? {});
      if (isCrowded) {
        const crowds = counted(
          run.agents.map((_, i) => (run.gone[i] <= tick ? null : placeOf(i, tick))),
        );
        for (const { name, tally } of plan.signs)
          tally.textContent = ` ${number(crowds.get(name) ?? 0)}`;
      }
      return plan.node;
    }

    function positions(tick, order) {
      const { places } = planAt(tick),
        names = order.map((agent) => placeOf(agent, tick));
      const [crowds, taken, found] = [counted(names), new Map(), []];
      for (const [i, agent] of order.entries()) {
        const place = places.get(names[i]);
        if (!place) continue;
        const [n, crowd] = [taken.get(place) ?? 0, crowds.get(place.name)];
        taken.set(place, n + 1);
        // People stand in staggered rows, which close up when the yard is full.
        const rows = Math.max(1, Math.round(Math.sqrt(crowd / 3.2))),
          across = Math.ceil(crowd / rows),
          [column, row] = [Math.floor(n / rows), n % rows];
        const dx = Math.min(size * 0.8, (YARD[0] * (crowd > 60 ? 2.5 : 1.8) * unit) / across),
          dy = Math.min(size * 0.62, (YARD[1] * (crowd > 60 ? 2 : 1.6) * unit) / rows);
        const down = row - (rows - 1) / 2,
          taper = Math.sqrt(1 - 0.6 * ((2 * down) / rows) ** 2),
          sway = ((agent * 0.618) % 1) - 0.5;
        found[agent] = [
          place.at[0] +
            (column - (across - 1) / 2 + (rows > 1 ? (row % 2) / 2 - 0.25 : 0)) * dx * taper,
          place.at[1] + down * dy + sway * size * 0.14 - size * 0.32,
        ];
      }
      return found;
    }

    /** The points that an agent passes between two ticks. Each keeps to a lane of its own. */
    function route(agent, before, tick) {
      const { places } = planAt(tick),
        [from, to] = [before, tick].map((each) => places.get(placeOf(agent, each)));
      if (!from || !to || from === to) return [];
      const stops = way(from, to).map((place) => place.at),
        lane = (((agent * 0.618) % 1) - 0.5) * 11 * unit;
      const gate = (a, b) => {
        const reach = Math.hypot((b[0] - a[0]) / YARD[0], (b[1] - a[1]) / YARD[1]) / unit;
        return between(a, b, Math.min(0.5, 0.9 / reach));
      };
      return [
        gate(stops[0], stops[1]),
        ...stops.slice(1, -1),
        gate(stops.at(-1), stops.at(-2)),
      ].map(([x, y]) => [x + lane, y + lane - size * 0.42]);
    }

    return {
      height: frame.height,
      size,
      hasFigures: true,
      isOutdoors: !field,
      isCurrent: () => basis === basisNow(),
      backdrop,
      positions,
      route,
      labels: (tick) => planAt(tick).signs.map((sign) => sign.area),
      sights: (tick) =>
        [...planAt(tick).places.values()].map(({ at: [x, y] }) => [
          x - 92 * unit,
          y - 76 * unit,
          76 * unit,
          50 * unit,
        ]),
    };
  }

  return { ground };
})();
