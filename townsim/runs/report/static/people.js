// What moves on the map: the people, their speech and their names, and the rain.
//
// A moment is what the map shows of one tick: its `ground` and `width`, each agent's `positions`
// and `paints`, the `chosen` agent, those who are `thinking`, the `notes` beside them and the `sky`.

const People = (() => {
  const { solid, line, oval, disc, rounded, widthOf } = Drawings;
  const TEXT = 11.5,
    LEADING = 14,
    MOST_LINES = 3;
  /** Rain goes on this long after a tick. A town that is paused costs nothing. */
  const RAIN_MS = 2500;
  const LOOKS = 12,
    SMALLEST_DETAILED = 15;

  /** The words in lines of at most this width. An ellipsis ends the last if some are left. */
  function wrapped(words, width) {
    const lines = [""];
    for (const letter of words.replace(/\s+/g, " ").trim()) {
      const longer = lines.at(-1) + letter;
      if (letter === " " || widthOf(longer, TEXT) <= width) {
        lines[lines.length - 1] = longer;
        continue;
      }
      const cut = longer.lastIndexOf(" ") + 1 || longer.length - letter.length;
      lines[lines.length - 1] = longer.slice(0, cut).trimEnd();
      if (lines.length === MOST_LINES) return [...lines.slice(0, -1), `${lines.at(-1)}…`];
      lines.push(longer.slice(cut));
    }
    return lines;
  }

  /** The area near a point that covers the least: no other note, and then the cheapest obstacles. */
  function clearing([x, y], [w, h], { width, ground }, obstacles, notes) {
    let best = null;
    for (const far of [7, 20, 36, 56, 80])
      for (const [across, down] of [
        [0, -1],
        [0.8, -1],
        [-0.8, -1],
        [1, 0],
        [-1, 0],
        [0.8, 1],
        [-0.8, 1],
        [0, 1],
      ]) {
        const gap = far + ground.size / 2,
          shift = down ? across * (w / 2 + far / 2) : across * (w / 2 + gap);
        const area = [
          Math.max(2, Math.min(width - w - 2, x + shift - w / 2)),
          Math.max(2, Math.min(ground.height - h - 2, y + down * (h / 2 + gap) - h / 2)),
          w,
          h,
        ];
        const covers = (others) => others.reduce((n, other) => n + overlap(area, other), 0);
        let cost = far + 8 * (down + 1) + 3 * Math.abs(across);
        if (best?.cost <= cost || covers(notes)) continue;
        for (const [price, areas] of obstacles) cost += price * covers(areas);
        const middle = [area[0] + w / 2, area[1] + h / 2],
          tail = [
            Math.min(x, middle[0]),
            Math.min(y, middle[1]),
            Math.abs(x - middle[0]),
            Math.abs(y - middle[1]),
          ];
        if (notes.some((note) => overlap(tail, note))) cost += 60;
        if (!best || cost < best.cost) best = { area, cost };
      }
    return best?.area;
  }

  /** The chosen agent's name and as many speech bubbles as there is room for, and carried names. */
  function notesOf(moment, labels, speech) {
    const { ground, positions, chosen, width, agents } = moment,
      { size } = ground;
    const people = positions
      .filter(Boolean)
      .map(([x, y]) => [x - size * 0.3, y - size / 2, size * 0.6, size]);
    const notes = [],
      names = [];
    labels = [...labels];
    if (ground.names === "carried")
      positions.forEach((at, agent) => {
        if (!at || agent === chosen) return;
        const [text, area] = [
          short(agents[agent], 14),
          areaOfName(short(agents[agent], 14), at, size),
        ];
        if (
          labels.some((other) => overlap(area, other)) ||
          people.some((other) => overlap(area, other))
        )
          return;
        labels.push(area);
        names.push({ agent, area, text });
      });
    const obstacles = [
      [200, people],
      [150, labels],
      [26, ground.sights?.(moment.tick) ?? []],
    ];
    function add(agent, lines) {
      const name = short(agents[agent], 24);
      const w =
        14 + Math.max(widthOf(name, TEXT, true), ...lines.map((each) => widthOf(each, TEXT)));
      const taken = notes.map(({ area: [x, y, w, h] }) => [x - 3, y - 3, w + 6, h + 6]);
      const area = clearing(
        positions[agent],
        [w, LEADING * (lines.length + 1) + (lines.length ? 8 : 4)],
        moment,
        obstacles,
        taken,
      );
      if (area) notes.push({ agent, area, name, lines });
    }
    const said = new Map(speech.map(([name, words]) => [agents.indexOf(name), words]));
    const lines = (agent) => wrapped(said.get(agent), Math.min(150, width * 0.36));
    if (positions[chosen] && (said.has(chosen) || ground.names !== "written"))
      add(chosen, said.has(chosen) ? lines(chosen) : []);
    // A few from each crowd say more of the town than all from one.
    const speakers = [...said.keys()].filter((agent) => agent !== chosen && positions[agent]),
      room = Math.max(2, Math.round(width / 190));
    const company = (agent) =>
      notes.filter(
        (note) =>
          note.lines.length &&
          Math.hypot(...[0, 1].map((k) => positions[note.agent][k] - positions[agent][k])) < 90,
      ).length;
    for (const allowed of [0, 1])
      for (const agent of speakers)
        if (
          notes.length < room &&
          company(agent) <= allowed &&
          !notes.some((note) => note.agent === agent)
        )
          add(agent, lines(agent));
    return [...names, ...notes.reverse()];
  }

  /** A note's shapes, when its agent is at a point on its way. Tails go under all bubbles. */
  function noteShapes(
    { agent, area, name, lines, text },
    at,
    { positions, ground, chosen, width },
  ) {
    const [w, h] = area.slice(2),
      [left, top] = [0, 1].map((k) => area[k] + at[k] - positions[agent][k]);
    if (text)
      return [null, { text, x: left + w / 2, y: top + 10, size: 11, anchor: "middle", fill: INK }];
    const [x, y] = [
      Math.max(2, Math.min(width - w - 2, left)),
      Math.max(2, Math.min(ground.height - h - 2, top)),
    ];
    const root = [
        Math.max(x + 10, Math.min(x + w - 10, at[0])),
        Math.max(y + 8, Math.min(y + h - 8, at[1])),
      ],
      length = Math.hypot(at[0] - root[0], at[1] - root[1]) || 1,
      [dx, dy] = [0, 1].map((k) => (at[k] - root[k]) / length);
    const tip = [at[0] - dx * ground.size * 0.5, at[1] - dy * ground.size * 0.55],
      half = lines.length ? 5 : 3;
    const isChosen = agent === chosen,
      [paper, ink] = isChosen ? [INK, "#ffffff"] : ["#ffffff", INK],
      edge = { stroke: isChosen ? "#ffffff" : "#8d96a3", width: 1 };
    const tail = `M${root[0] - dy * half} ${root[1] + dx * half}L${tip}L${root[0] + dy * half} ${root[1] - dx * half}Z`;
    const baseline = y + (lines.length ? 15 : 13);
    return [
      solid(tail, paper, edge),
      [
        solid(rounded(x, y, w, h, 7), paper, edge),
        {
          text: name,
          x: x + 7,
          y: baseline,
          size: TEXT,
          bold: true,
          fill: isChosen ? ink : COLOURS[0],
        },
        lines.map((text, i) => ({
          text,
          x: x + 7,
          y: baseline + LEADING * (i + 1),
          size: TEXT,
          fill: ink,
        })),
      ],
    ];
  }

  const lookOf = ({ ground, agents }, agent) =>
    ground.size >= SMALLEST_DETAILED ? Drawings.hash(agents[agent]) % LOOKS : undefined;
  const figureOf = (moment, agent, stride) =>
    moment.ground.hasFigures
      ? Drawings.person(moment.paints[agent], lookOf(moment, agent), stride)
      : Drawings.dot(moment.paints[agent]);
  /** The order of painting: from the back, and the chosen agent last. */
  const fromBack = (at, chosen) =>
    [...at.keys()]
      .filter((agent) => at[agent])
      .sort((a, b) => (a === chosen) - (b === chosen) || at[a][1] - at[b][1]);
  const overhead = ([x, y], size) => [x + size * 0.38, y - size * 0.78];

  /** The shapes under the people and those over them, when they are `at` these points. */
  function around(moment, at, time) {
    const { ground, chosen, width, sky, ties } = moment,
      { size } = ground;
    const ring = (stroke, width) =>
      ground.hasFigures && size >= SMALLEST_DETAILED
        ? oval(at[chosen][0], at[chosen][1] + size * 0.44, size * 0.42, size * 0.18, null, {
            stroke,
            width,
          })
        : disc(...at[chosen], size / 2 + 2.5, null, { stroke, width });
    const rings = at[chosen] && [ring("#ffffff", 4), ring(INK, 1.8)],
      isLow = ground.hasFigures && size >= SMALLEST_DETAILED;
    const notes = moment.notes.map((note) => noteShapes(note, at[note.agent], moment));
    return [
      [ties && line(ties, EVENT, 1.4), isLow && rings],
      [
        ground.isOutdoors && Sky.fall(sky, width, ground.height, time),
        !isLow && rings,
        notes.map(([tail]) => tail),
        notes.map(([, body]) => body),
      ],
    ];
  }

  /** A moment as SVG, with everyone at rest. */
  function still(moment) {
    const { positions, ground } = moment,
      [under, over] = around(moment, positions, 0);
    return [
      Drawings.group(under),
      fromBack(positions, moment.chosen).map((agent) =>
        Drawings.group(figureOf(moment, agent, 0), ...positions[agent], ground.size / 24),
      ),
      Drawings.group(over),
    ];
  }

  /** A walk along some points at an even pace. `at` gives the point at a share of the way. */
  function walk(points) {
    const lengths = [0];
    for (let i = 1; i < points.length; i++)
      lengths.push(
        lengths[i - 1] +
          Math.hypot(points[i][0] - points[i - 1][0], points[i][1] - points[i - 1][1]),
      );
    const length = lengths.at(-1),
      leg = (share) =>
        Math.min(
          points.length - 2,
          lastUpTo(points.length, (i) => lengths[i], share * length),
        );
    function at(share) {
      const i = leg(share),
        [a, b] = [points[i], points[i + 1]],
        part = (share * length - lengths[i]) / (lengths[i + 1] - lengths[i] || 1);
      return [a[0] + (b[0] - a[0]) * part, a[1] + (b[1] - a[1]) * part];
    }
    return { length, at, share: 0, ahead: (share) => points.slice(leg(share) + 1) };
  }

  /** The people on a canvas, since SVG crawls when 1,000 things move. */
  class Layer {
    canvas = el("canvas", { "aria-hidden": "true" });
    at = [];
    walks = new Map();
    sprites = new Map();
    calm = matchMedia("(prefers-reduced-motion: reduce)");

    /** `onMoving` is told whether anyone is on the way. */
    constructor(onMoving) {
      this.onMoving = onMoving;
    }

    /** Shows a moment. With `routeOf`, people walk to it in `ms`; without, they are put there. */
    show(moment, routeOf, ms) {
      const { width, ground, positions } = moment,
        [before, unfinished] = [this.moment, this.walks];
      this.ratio = Math.min(3, devicePixelRatio);
      const [w, h] = [width, ground.height].map((n) => Math.round(n * this.ratio));
      if (this.canvas.width !== w || this.canvas.height !== h)
        Object.assign(this.canvas, { width: w, height: h });
      if (before?.ground.size !== ground.size || this.sprites.size > 4000) this.sprites.clear();
      this.walks = new Map();
      this.began = performance.now();
      this.at = positions.map((to, agent) => {
        const from = this.at[agent],
          route = from && to && routeOf && !this.calm.matches && routeOf(agent);
        if (!route) return to;
        const earlier = unfinished.get(agent),
          way = walk([from, ...(earlier?.ahead(earlier.share) ?? []), ...route, to]);
        if (way.length < 0.5) return to;
        // Short walks end sooner, and not all set out at once.
        way.lasts = ms * Math.min(0.85, 0.35 + way.length / 600);
        way.waits = (ms - way.lasts) * 0.8 * ((agent * 0.382) % 1);
        this.walks.set(agent, way);
        return from;
      });
      this.rainsUntil = this.calm.matches || !routeOf ? 0 : this.began + RAIN_MS;
      this.revise(moment);
    }

    /** Shows a moment that has the same positions as the last. Walks go on. */
    revise(moment) {
      this.moment = moment;
      this.keys = moment.paints.map((paint, agent) => `${paint} ${lookOf(moment, agent)}`);
      this.step();
    }

    step() {
      cancelAnimationFrame(this.frame);
      const now = performance.now(),
        { positions, sky, ground } = this.moment;
      for (const [agent, way] of this.walks) {
        way.share = Math.max(0, Math.min(1, (now - this.began - way.waits) / way.lasts));
        this.at[agent] = way.share < 1 ? way.at(way.share) : positions[agent];
        if (way.share === 1) this.walks.delete(agent);
      }
      const rains = now < this.rainsUntil && ground.isOutdoors && sky.falls;
      if (rains) this.time = now / 1000;
      this.paint(now);
      this.onMoving(this.walks.size > 0);
      if (this.walks.size || rains) this.frame = requestAnimationFrame(() => this.step());
    }

    /** Stamps a drawing of 32 by 32, which is painted only the first time. */
    stamp(context, name, shapes, size, [x, y]) {
      const pixels = Math.ceil((size * this.ratio * 32) / 24);
      let sprite = this.sprites.get(name);
      if (sprite?.width !== pixels) {
        sprite = el("canvas", { width: pixels, height: pixels });
        const own = sprite.getContext("2d");
        own.setTransform(pixels / 32, 0, 0, pixels / 32, pixels / 2, pixels / 2);
        Drawings.paint(own, shapes());
        this.sprites.set(name, sprite);
      }
      context.drawImage(
        sprite,
        Math.round(x * this.ratio - pixels / 2),
        Math.round(y * this.ratio - pixels / 2),
      );
    }

    paint(now) {
      const { moment, at, ratio } = this,
        { size, hasFigures } = moment.ground,
        context = this.canvas.getContext("2d"),
        [under, over] = around(moment, at, this.time ?? 0);
      const scaled = (shapes) => {
        context.setTransform(ratio, 0, 0, ratio, 0, 0);
        Drawings.paint(context, shapes);
        context.resetTransform();
      };
      context.clearRect(0, 0, this.canvas.width, this.canvas.height);
      scaled(under);
      for (const agent of fromBack(at, moment.chosen)) {
        const steps = hasFigures && size >= SMALLEST_DETAILED && this.walks.get(agent)?.share > 0,
          stride = steps ? (Math.floor(now / 110 + agent) % 2) * 2 - 1 : 0;
        this.stamp(
          context,
          stride ? `${this.keys[agent]} ${stride}` : this.keys[agent],
          () => figureOf(moment, agent, stride),
          size,
          at[agent],
        );
      }
      for (const agent of moment.thinking)
        if (at[agent])
          this.stamp(
            context,
            "thought",
            Drawings.thought,
            Math.max(9, Math.min(30, size)),
            overhead(at[agent], size),
          );
      scaled(over);
    }

    /** The agent nearest to a point, if one is within a finger's reach. */
    nearest([x, y]) {
      const distances = Array.from(this.at, (at) =>
          at ? Math.hypot(at[0] - x, at[1] - y) : Infinity,
        ),
        shortest = least(distances);
      return shortest < Math.max(18, this.moment.ground.size * 0.7)
        ? distances.indexOf(shortest)
        : -1;
    }
  }

  return { Layer, notesOf, still };
})();
