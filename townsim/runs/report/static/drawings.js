// The drawings of places, plants and people, as lists of shapes.
//
// A shape is `{d, fill, stroke, width, opacity, lit}`, where `d` is an SVG path, or
// `{text, x, y, size, bold, fill, anchor}`. A shape that is `lit` shines at night.
// A drawing stands on (0, 0), and that of a place is at most 90 wide and 80 tall.

const Drawings = (() => {
  const DEEP = 13, // how far the back of a building is to the right of its front,
    UP = 7; // and how far above it
  const WOOD = "#8a6242",
    DARK = "#56402f",
    STONE = "#d8d4ca",
    CREAM = "#fbf3df",
    GLASS = "#8fb6cf",
    WATER = "#7fc0de",
    RED = "#cf5b48";
  const WALLS = [CREAM, "#f6dfb5", "#f3d3c2", "#e3ecec"],
    ROOFS = [RED, "#647a94", "#b9713f", "#8d5a58"],
    LEAVES = ["#5fa35f", "#74b062", "#4d9462", "#8fb954"],
    HAIR = ["#3a2c27", "#7a4a2b", "#c98f3f", "#8d8f96"];

  const channels = (hex) => [1, 3, 5].map((i) => parseInt(hex.slice(i, i + 2), 16));
  function mix(from, to, share) {
    const [a, b] = [channels(from), channels(to)];
    const each = a.map((value, i) => Math.round(value + (b[i] - value) * share));
    return `#${each.map((value) => value.toString(16).padStart(2, "0")).join("")}`;
  }
  const darker = (paint, share = 0.2) => mix(paint, "#33304a", share);
  const times = (n, make) => Array.from({ length: n }, (_, i) => make(i));
  const pick = (options, n) => options[n % options.length];
  const tidy = (d) => d.replace(/\d+\.\d{3,}(e-\d+)?/g, (n) => +Number(n).toFixed(2));

  const solid = (d, fill, more) => ({ d, fill, ...more });
  const line = (d, stroke, width = 1, more = {}) => ({ d, stroke, width, ...more });
  const polygon = (fill, ...points) => solid(`M${points.join(" ")}Z`, fill);
  const box = (x, y, w, h, fill, more) => solid(`M${x} ${y}h${w}v${-h}h${-w}Z`, fill, more);
  const oval = (x, y, rx, ry, fill, more) =>
    solid(
      `M${x - rx} ${y}a${rx} ${ry} 0 1 0 ${2 * rx} 0a${rx} ${ry} 0 1 0 ${-2 * rx} 0Z`,
      fill,
      more,
    );
  const disc = (x, y, r, fill, more) => oval(x, y, r, r, fill, more);
  const arch = (x, y, w, h, fill, more) =>
    solid(`M${x} ${y}v${w / 2 - h}a${w / 2} ${w / 2} 0 0 1 ${w} 0v${h - w / 2}Z`, fill, more);
  const rounded = (x, y, w, h, r) =>
    `M${x + r} ${y}h${w - 2 * r}q${r} 0 ${r} ${r}v${h - 2 * r}q0 ${r} ${-r} ${r}` +
    `h${2 * r - w}q${-r} 0 ${-r} ${-r}v${2 * r - h}q0 ${-r} ${r} ${-r}Z`;
  const shadow = (x, y, rx, ry) => oval(x, y, rx, ry, "#23402a", { opacity: 0.16 });

  // Parts of buildings. Each is given its left edge, its width and its height.

  const footprint = (x, w) =>
    solid(`M${x - 2} 0l3 3h${w + 3}l${DEEP + 7} ${-UP - 2}h-12Z`, "#23402a", { opacity: 0.16 });
  const side = (x, h, wall, y = 0) =>
    polygon(darker(wall), x, y, x + DEEP, y - UP, x + DEEP, y - h - UP, x, y - h);
  const pane = (x, y, w = 6, h = 8) => [
    box(x - 1, y + 1, w + 2, h + 2, "#ffffff"),
    box(x, y, w, h, GLASS, { lit: true }),
  ];
  const panes = (n, x, gap, y, w, h) => times(n, (i) => pane(x + i * gap, y, w, h));
  const door = (x, w = 8, h = 14, paint = WOOD) => arch(x, 0, w, h, paint);
  const chimney = (x, y) => [box(x, y, 5, 11, "#a9705a"), box(x - 1, y - 10, 7, 2, "#7e5546")];

  function gabled(x, w, h, rise, wall, roof) {
    const [right, middle, top] = [x + w, x + w / 2, -h - rise];
    return [
      footprint(x, w),
      side(right, h, wall),
      polygon(wall, x, 0, right, 0, right, -h, middle, top, x, -h),
      polygon(
        roof,
        middle,
        top - 1,
        middle + DEEP,
        top - UP,
        right + DEEP + 2,
        2 - h - UP,
        right + 2,
        2 - h,
      ),
      line(`M${x - 2} ${2 - h}L${middle} ${top}L${right + 2} ${2 - h}`, darker(roof), 2.4),
    ];
  }
  function long(x, w, h, rise, wall, roof) {
    const [right, top, lean] = [x + w, -h - rise, DEEP / 2];
    const tiles = [1, 2].map((i) => `M${x - 2 + (lean * i) / 3} ${-h - (rise * i) / 3}h${w + 2}`);
    return [
      footprint(x, w),
      polygon(
        darker(wall),
        right,
        0,
        right + DEEP,
        -UP,
        right + DEEP,
        -h - UP,
        right + lean,
        top,
        right,
        -h,
      ),
      box(x, 0, w, h, wall),
      box(x, 3 - h, w, 3, darker(wall, 0.12)),
      polygon(roof, x - 3, 1 - h, right + 1, 1 - h, right + lean + 1, top, x + lean - 2, top),
      line(tiles.join(""), darker(roof, 0.14), 0.8),
      line(
        `M${x + lean - 2} ${top}H${right + lean}L${right + DEEP + 1} ${1 - h - UP}`,
        darker(roof),
        2,
      ),
    ];
  }
  const block = (x, w, h, wall) => [
    footprint(x, w),
    side(x + w, h, wall),
    box(x, 0, w, h, wall),
    polygon(darker(wall, 0.36), x, -h, x + w, -h, x + w + DEEP, -h - UP, x + DEEP, -h - UP),
    line(`M${x} ${-h}h${w}`, "#ffffff", 1.5),
  ];
  const tower = (x, y, w, h, wall, roof) => [
    box(x, y, w, h, wall),
    box(x + w, y, 3, h, darker(wall)),
    polygon(roof, x - 2, y - h, x + w + 5, y - h, x + w / 2 + 1, y - h - w),
  ];
  const clock = (x, y) => [
    disc(x, y, 4.4, DARK),
    disc(x, y, 3.5, "#ffffff", { lit: true }),
    line(`M${x} ${y - 2.4}v2.4h1.8`, DARK, 0.8),
  ];
  const awning = (x, y, n, paint) =>
    times(n, (i) =>
      solid(`M${x + 6 * i + 1} ${y - 8}h6l-1 7a3 3 0 0 1 -6 0Z`, i % 2 ? "#ffffff" : paint),
    );
  const flag = (x, y, h, paint) => [
    line(`M${x} ${y}v${-h}`, "#6b7280", 1.2),
    solid(`M${x} ${y - h}q4 -2 7 0t7 0v8q-4 2 -7 0t-7 0Z`, paint),
  ];

  // Things that stand about. Each is given the middle of its foot.

  const tree = (x, y, r, n = 0) => [
    shadow(x + 3, y, r * 0.95, r * 0.3),
    box(x - 1.5, y, 3, r, WOOD),
    disc(x, y - r * 1.55, r, darker(pick(LEAVES, n), 0.16)),
    disc(x - r * 0.16, y - r * 1.7, r * 0.8, pick(LEAVES, n)),
    disc(x - r * 0.38, y - r * 1.95, r * 0.3, mix(pick(LEAVES, n), "#f4f7b0", 0.3)),
  ];
  const pine = (x, y, r) => [
    shadow(x + 3, y, r * 0.85, r * 0.28),
    box(x - 1.3, y, 2.6, r, DARK),
    times(3, (i) => {
      const [w, foot] = [r * (0.9 - 0.2 * i), y - r * (0.45 + 0.62 * i)];
      return polygon(
        mix("#37745a", "#57996b", i / 2),
        x - w,
        foot,
        x + w,
        foot,
        x,
        foot - r * 1.25,
      );
    }),
  ];
  const bush = (x, y, n = 0) => [
    oval(x + 3, y - 3, 6, 4, darker(pick(LEAVES, n), 0.14)),
    oval(x - 2, y - 4, 6, 5, pick(LEAVES, n)),
  ];
  const flowers = (x, y, n = 0) =>
    times(5, (i) =>
      disc(
        x + 3.5 * i - 7,
        y - ((i * 5) % 4),
        1.3,
        pick(["#ffffff", "#f6d860", "#f2a6b8"], n + (i % 2)),
      ),
    );
  const fence = (x, y, n, paint = "#ffffff") =>
    line(
      `M${x} ${y - 4}h${5 * (n - 1)}${times(n, (i) => `M${x + 5 * i} ${y}v-7`).join("")}`,
      paint,
      1.3,
    );
  const bench = (x, y) => [
    line(`M${x - 6} ${y}v-9M${x + 6} ${y}v-9`, DARK, 1.2),
    line(`M${x - 8} ${y - 4}h16M${x - 8} ${y - 8}h16`, "#b5814f", 2.2),
  ];
  const crate = (x, y, w = 10) => [
    box(x - w / 2, y, w, w, "#cfa068", { stroke: WOOD, width: 0.9 }),
    line(`M${x - w / 2} ${y}l${w} ${-w}m${-w} 0l${w} ${w}`, WOOD, 0.8),
  ];
  const barrel = (x, y) => [
    solid(`M${x - 3.5} ${y}q-2 -5 0 -11h7q2 6 0 11Z`, "#ad7a4a"),
    line(`M${x - 4} ${y - 3}h8M${x - 4} ${y - 8}h8`, DARK, 0.8),
  ];
  const parasol = (x, y, paint) => [
    shadow(x + 2, y, 12, 3),
    line(`M${x} ${y}v-22M${x - 6} ${y - 7}h12`, DARK, 1.5),
    solid(`M${x - 13} ${y - 17}q13 -15 26 0Z`, paint),
    solid(`M${x - 4} ${y - 17}q4 -15 8 0Z`, "#ffffff"),
  ];
  const lamp = (x, y) => [
    line(`M${x} ${y}v-24M${x - 2} ${y}h4`, "#454c5a", 1.4),
    box(x - 2.2, y - 23, 4.4, 5, "#fdf2c8", { lit: true }),
    polygon("#454c5a", x - 3.6, y - 28, x + 3.6, y - 28, x, y - 31.5),
  ];
  const stall = (x, paint, goods) => [
    shadow(x + 2, 0, 19, 4),
    box(x - 14, -9, 28, 16, darker(paint, 0.6)),
    line(`M${x - 14} 0v-26M${x + 14} 0v-26`, WOOD, 1.6),
    times(5, (i) => disc(x - 10 + 5 * i, -11, 2.6, pick(goods, i))),
    box(x - 15, 0, 30, 10, "#cfa068"),
    line(`M${x - 15} -5h30`, WOOD, 0.6),
    awning(x - 18, -23, 6, paint),
  ];
  const sandbags = (x, y, n, rows) =>
    times(rows, (row) =>
      times(n - row, (i) =>
        solid(rounded(x + 10 * i + 5 * row, y - 5.5 - 4.6 * row, 10, 5.5, 2.5), "#dcc696", {
          stroke: "#a8905f",
          width: 0.7,
        }),
      ),
    );
  const boat = (x, y) => [
    line(`M${x - 22} ${y + 1}h12m6 1h22`, "#ffffff", 1.2, { opacity: 0.7 }),
    line(`M${x} ${y - 6}v-27`, DARK, 1.3),
    polygon("#ffffff", x + 1.5, y - 32, x + 16, y - 9, x + 1.5, y - 9),
    polygon(CREAM, x - 1.5, y - 27, x - 12, y - 9, x - 1.5, y - 9),
    solid(`M${x - 18} ${y - 7}h38q-4 7 -10 7h-20q-6 0 -8 -7Z`, RED),
  ];
  const cottage = (x, n) => [
    gabled(x, 26, 21, 14, pick(WALLS, n), pick(ROOFS, n)),
    door(x + 4, 7, 13),
    pane(x + 16, -7),
    disc(x + 13, -24, 2.4, GLASS, { lit: true }),
  ];
  const house = (x, n) => [
    long(x, 44, 23, 17, pick(WALLS, n), pick(ROOFS, n)),
    chimney(x + 32, -35),
    door(x + 18),
    panes(2, x + 6, 26, -8),
  ];
  const garden = (n) => [
    tree(-16, -6, 13, n),
    tree(12, -12, 10, n + 1),
    bush(22, -1, n),
    flowers(-2, 0, n),
  ];

  /** Each kind of place has a main drawing, and one to stand beside it. `n` varies them. */
  const KINDS = {
    houses: (n) => [
      [cottage(-44, n), cottage(0, n + 1), bush(-6, 3, n)],
      [tree(30, -8, 12, n), house(-38, n + 2), fence(14, 2, 6)],
    ],
    shop: (n) => [
      [
        long(-32, 54, 40, 16, "#f6dfb5", "#b9713f"),
        chimney(-18, -51),
        panes(3, -25, 17, -27, 6, 7),
        pane(-26, -4, 26, 11),
        door(7, 9, 15),
        awning(-35, -16, 10, RED),
      ],
      [tree(14, -8, 13, n), parasol(-20, 0, "#e9b44c"), crate(4, 1, 8), flowers(26, 1, n)],
    ],
    inn: (n) => [
      [
        long(-36, 60, 40, 19, CREAM, "#6f5246"),
        box(-36, 0, 60, 19, "#c9b8a0"),
        line(
          `M-36 -19h60${times(5, (i) => `M${15 * i - 36} -19v-19`).join("")}M-21 -19l15 -19l15 19`,
          DARK,
          1.5,
        ),
        chimney(8, -54),
        panes(2, -31, 45, -25, 5, 8),
        panes(2, -30, 38, -6, 10, 8),
        door(-11, 10, 16, DARK),
        line("M-36 -33h-10", DARK, 1.3),
        box(-46, -22, 8, 9, "#e9b44c"),
      ],
      [
        tree(28, -12, 11, n),
        parasol(-24, 0, "#3f8f7a"),
        parasol(3, -4, RED),
        barrel(22, 2),
        barrel(31, 1),
      ],
    ],
    market: () => [
      [stall(-22, RED, ["#e2574c", "#8fb954"]), stall(19, "#3f8f7a", ["#e9b44c", "#d98a3d"])],
      [
        stall(-18, "#4a7fc1", ["#b9d3e2", "#dfe8ee"]),
        crate(12, 0),
        crate(23, 0),
        crate(17, -10),
        barrel(35, 1),
      ],
    ],
    school: (n) => [
      [
        long(-42, 72, 27, 16, "#d98268", "#5b6b82"),
        tower(-12, 0, 16, 52, "#e5967b", "#5b6b82"),
        clock(-4, -42),
        door(-9, 10, 16, CREAM),
        pane(-7, -23),
        panes(2, -37, 12, -8, 7, 11),
        panes(2, 8, 11, -8, 7, 11),
      ],
      [
        tree(28, -8, 12, n),
        flag(-34, 0, 44, "#4a7fc1"),
        oval(-3, -1, 22, 5, "#ecd9a8"),
        line("M-22 0l4 -24l4 24M8 0l4 -24l4 24M-18 -24h30", RED, 1.6),
        line("M-7 -24v17M1 -24v17", DARK, 0.6),
        line("M-8 -7h10", DARK, 1.8),
      ],
    ],
    hall: (n) => [
      [
        long(-42, 72, 35, 13, "#ece6d6", "#58908a"),
        tower(-11, -44, 14, 20, "#f7f2e4", "#58908a"),
        clock(-4, -57),
        box(-24, 0, 38, 33, darker("#ece6d6", 0.25)),
        door(-9, 8, 19, DARK),
        times(4, (i) => box(-24 + 11.3 * i, 0, 4, 33, "#ffffff")),
        polygon("#ffffff", -28, -32, 18, -32, -5, -47),
        polygon(STONE, -18, -34.5, 8, -34.5, -5, -43),
        box(-28, 2, 46, 4, STONE),
        panes(2, -37, 56, -11, 7, 15),
      ],
      [pine(4, -8, 14), pine(26, -4, 11), flag(-30, 0, 48, RED), bush(-14, 1, n), flowers(8, 2, n)],
    ],
    office: (n) => [
      [
        block(-28, 46, 66, "#c5d2de"),
        times(4, (row) => panes(4, -24, 10.5, -19 - 11.5 * row, 6.5, 7)),
        box(-11, 0, 12, 13, "#46566a"),
      ],
      [
        block(-36, 36, 38, "#e6dccb"),
        times(3, (row) => panes(3, -32, 11, -5 - 11 * row, 6, 6)),
        tree(28, -2, 10, n),
      ],
    ],
    factory: () => [
      [
        box(12, -20, 8, 48, "#a9705a"),
        box(12, -58, 8, 4, "#ffffff"),
        footprint(-40, 66),
        side(26, 28, "#c98a6b"),
        solid("M-40 0v-42l22 14v-14l22 14v-14l22 14v28Z", "#c98a6b"),
        line("M-40 -42l22 14v-14l22 14v-14l22 14", "#5b6b82", 2.4),
        panes(3, -35, 14, -10, 9, 10),
        box(8, 0, 14, 19, "#5b6b82"),
      ],
      [block(-34, 30, 22, "#aab4bf"), box(-27, 0, 16, 15, "#5b6b82"), crate(18, 0), barrel(30, 1)],
    ],
    hospital: (n) => [
      [
        block(-40, 68, 48, "#f4f6f7"),
        times(3, (row) => [panes(2, -35, 10, -7 - 14 * row), panes(2, 7, 10, -7 - 14 * row)]),
        disc(-6, -33, 8, "#3f8f7a"),
        line("M-10 -33h8M-6 -37v8", "#ffffff", 2.6),
        box(-13, 0, 14, 15, GLASS, { lit: true }),
        box(-15, -15, 18, 3, "#3f8f7a"),
      ],
      [garden(n), bench(-28, 2)],
    ],
    square: (n) => [
      [
        shadow(5, -2, 31, 8),
        oval(2, -6, 28, 9, darker(STONE)),
        oval(2, -10, 28, 9, STONE),
        oval(2, -10.5, 23, 6.4, WATER),
        box(-0.5, -10, 5, 17, "#efece4"),
        solid("M-9 -29h22q-2 6 -11 6t-11 -6Z", STONE),
        line("M2 -29v-13M2 -38q-12 -12 -17 24M2 -38q12 -12 17 24", "#d9f1fb", 1.7),
      ],
      [tree(-4, -12, 14, n), tree(26, -6, 10, n + 2), bench(-24, 0), flowers(8, 1, n)],
    ],
    park: (n) => [
      [
        tree(-30, -10, 14, n),
        shadow(13, 0, 24, 5),
        box(-9, 0, 38, 4, STONE),
        line(times(4, (i) => `M${11 * i - 6.5} -4v-22`).join(""), "#ffffff", 2),
        fence(-5, -4, 7),
        solid("M-14 -25q17 -5 24 -19q7 14 24 19Z", "#58908a"),
        disc(10, -45, 1.8, "#e9b44c"),
        flowers(-26, 1, n),
      ],
      [
        tree(22, -18, 13, n + 1),
        tree(-22, -20, 10, n + 3),
        oval(2, -7, 27, 8.5, "#d9e6b4"),
        oval(2, -7, 24, 6.5, WATER),
        line("M-8 -8h7m6 3h6", "#ffffff"),
        bush(32, 1, n),
      ],
    ],
    forest: (n) => [
      [pine(-8, -18, 16), pine(24, -12, 15), pine(-28, -4, 15), tree(4, 0, 12, n)],
      [pine(8, -16, 17), tree(-20, -4, 13, n + 1), pine(28, 0, 13)],
    ],
    farm: () => [
      [
        box(-40, 0, 17, 42, "#cfd5da"),
        box(-28, 0, 5, 42, darker("#cfd5da", 0.12)),
        arch(-41, -41, 19, 9.5, "#7c8a99"),
        gabled(-18, 44, 26, 20, "#c4503f", "#6b6f7b"),
        box(-7, 0, 22, 19, "#a33f33", { stroke: "#ffffff", width: 1.4 }),
        line("M-7 0l22 -19m-22 0l22 19", "#ffffff", 1.2),
        pane(1, -27, 6, 6),
      ],
      [
        polygon("#b98f5a", -42, -2, 26, -2, 46, -40, -22, -40),
        times(5, (i) =>
          line(`M${4 * i - 36} ${-6 - 7.4 * i}h60`, i < 3 ? "#ecc95c" : "#6fa84f", 4.2),
        ),
        fence(-42, 2, 15, CREAM),
      ],
    ],
    docks: () => [
      [
        long(-36, 58, 28, 16, "#7fa3b8", "#4d5b6e"),
        box(-17, 0, 20, 20, "#3e4a5a"),
        panes(2, -30, 40, -11),
        barrel(32, 2),
      ],
      [
        line("M-26 0v-46l34 -8M-26 -26l22 -25M-33 0h14", WOOD, 2.8),
        line("M6 -53v22", DARK, 0.8),
        crate(6, -22),
        crate(0, 0),
        crate(11, 0),
        barrel(24, 1),
      ],
    ],
    wall: (n) => [
      [
        shadow(-8, 0, 20, 4),
        line("M-24 0l4 -30M4 0l-4 -30M-23 -6l23 -20M3 -6l-23 -20", WOOD, 1.8),
        box(-23, -28, 26, 17, "#cfa068"),
        pane(-17, -34, 14, 6),
        polygon("#5b6b82", -28, -44, 8, -44, -10, -57),
        sandbags(10, 1, 3, 2),
      ],
      [
        solid("M-4 -2q16 -32 38 0Z", "#e6d2a0"),
        line("M22 -12l7 -17m-2 -1l4 2", DARK, 1.4),
        sandbags(-38, 1, 4, 3),
        bush(38, 2, n),
      ],
    ],
    plot: () => [[], []],
  };
  const building = (n) => [
    n % 2
      ? [
          long(-32, 52, 37, 16, pick(WALLS, n >> 1), pick(ROOFS, n >> 3)),
          chimney(4, -48),
          panes(3, -26, 17, -23),
          panes(2, -26, 34, -7),
          door(-10),
        ]
      : [tree(-30, -4, 11, n), house(-18, n >> 1)],
    garden(n),
  ];

  /** A person 24 tall around (0, 0). `stride` is -1, 0 or 1. With no `look`, it is one colour. */
  function person(paint, look, stride = 0) {
    const edge = { stroke: "#ffffff", width: 1.1 };
    if (look === undefined)
      return [arch(-6, 11, 12, 14, paint, edge), disc(0, -6.5, 5, paint, edge)];
    const [left, right] = [-1.9 - 1.8 * stride, 1.9 + 1.8 * stride];
    return [
      oval(0, 11.2, 6, 1.8, "#1b2430", { opacity: 0.2 }),
      line(`M-1.9 5L${left} 10.6M1.9 5L${right} 10.6`, "#39404f", 2.3),
      solid("M-5.8 6.6q-.6 -10.6 5.8 -10.6t5.8 10.6Z", paint, edge),
      look % 3 === 0 && solid("M-5 -3q-1.4 -9.4 5 -9.4t5 9.4Z", pick(HAIR, look)),
      disc(0, -7.2, 4.2, "#e9bf98"),
      solid(
        "M-4.5 -6.6q-.6 -5.6 4.5 -5.6t4.5 5.6q-2.6 -1 -3.4 -2.8q-2 2.2 -5.6 2.8Z",
        pick(HAIR, look),
      ),
    ];
  }
  const dot = (paint) => [disc(0, 0, 11, paint, { stroke: "#ffffff", width: 2 })];
  const thought = () => {
    const edge = { stroke: SOFT, width: 0.8 };
    return [
      disc(-6, 8, 1.5, "#ffffff", edge),
      solid(rounded(-9, -5.5, 18, 11, 5.5), "#ffffff", edge),
      times(3, (i) => disc(4.5 * i - 4.5, 0, 1.4, INK)),
    ];
  };

  const listed = (shapes) => [shapes].flat(Infinity).filter(Boolean);

  /** The shapes as an SVG group, standing at a point. */
  function group(shapes, x = 0, y = 0, scale = 1) {
    const nodes = listed(shapes).map((shape) =>
      shape.d === undefined
        ? svg(
            "text",
            {
              x: shape.x.toFixed(1),
              y: shape.y.toFixed(1),
              fill: shape.fill,
              "font-size": shape.size,
              "font-weight": shape.bold ? 600 : null,
              "text-anchor": shape.anchor ?? null,
            },
            shape.text,
          )
        : svg("path", {
            d: tidy(shape.d),
            fill: shape.fill ?? "none",
            stroke: shape.stroke ?? "none",
            "stroke-width": shape.width ?? null,
            opacity: shape.opacity ?? null,
          }),
    );
    const isMoved = x || y || scale !== 1;
    return svg(
      "g",
      { transform: isMoved ? tidy(`translate(${x} ${y}) scale(${scale})`) : null },
      nodes,
    );
  }

  const font = (size, bold) => `${bold ? 600 : 400} ${size}px ${FONT}`;

  /** Paints the shapes on a canvas. */
  function paint(context, shapes) {
    context.lineCap = context.lineJoin = "round";
    for (const shape of listed(shapes)) {
      context.globalAlpha = shape.opacity ?? 1;
      if (shape.fill) context.fillStyle = shape.fill;
      if (shape.d === undefined) {
        context.font = font(shape.size, shape.bold);
        context.textAlign = shape.anchor === "middle" ? "center" : "left";
        context.fillText(shape.text, shape.x, shape.y);
        continue;
      }
      const path = new Path2D(shape.d);
      if (shape.fill) context.fill(path);
      if (!shape.stroke) continue;
      Object.assign(context, { strokeStyle: shape.stroke, lineWidth: shape.width });
      context.stroke(path);
    }
    context.globalAlpha = 1;
  }

  const ruler = document.createElement("canvas").getContext("2d");
  function widthOf(text, size, bold) {
    ruler.font = font(size, bold);
    return ruler.measureText(text).width;
  }

  /** A number that depends only on the text. */
  const hash = (text) =>
    [...text].reduce((n, letter) => Math.imul(n ^ letter.codePointAt(0), 16777619) >>> 1, 7);

  /** Gives a function whose values, from 0 to 1, look random and are the same each time. */
  function seeded(state) {
    return () => (state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32;
  }

  const place = (kind, name) => (Object.hasOwn(KINDS, kind) ? KINDS[kind] : building)(hash(name));
  return {
    ...{ solid, line, box, oval, disc, rounded, mix, times, listed, WATER },
    ...{ place, tree, pine, bush, flowers, lamp, boat, crate, sandbags, person, dot, thought },
    ...{ group, paint, widthOf, hash, seeded },
  };
})();
