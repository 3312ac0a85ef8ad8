// The time of day and the weather.

const Sky = (() => {
  const { solid, line, box, disc, mix, times, seeded } = Drawings;
  /** How much of the light each weather takes, and how many clouds it has in 1,000 pixels. */
  const WEATHERS = new Map([
    ["clear", [0, 3]],
    ["cloud", [0.4, 9]],
    ["snow", [0.3, 10]],
    ["rain", [0.6, 12]],
    ["storm", [1, 16]],
  ]);
  /** How fast what falls does so, in pixels a second. */
  const SPEEDS = new Map(Object.entries({ rain: 420, storm: 640, snow: 45 }));
  const within = (value) => Math.max(0, Math.min(1, value));

  /** What a tick's scene says, or else its headline, if that has a part like "13:00" or "rain". */
  function of({ hour, weather, headline = "" } = {}) {
    const parts = headline.toLowerCase().split(/\s*[·,|]\s*/);
    const time = parts.map((part) => /^([01]\d|2[0-3]):([0-5]\d)$/.exec(part)).find(Boolean);
    hour ??= time ? Number(time[1]) + time[2] / 60 : null;
    weather ??= parts.find((part) => WEATHERS.has(part)) ?? "clear";
    const fromNoon = Math.abs((hour ?? 13) - 13),
      [gloom, clouds] = WEATHERS.get(weather) ?? WEATHERS.get("clear");
    const night = within((fromNoon - 5.5) / 3),
      twilight = within(1 - Math.abs(fromNoon - 6.5) / 2) * (1 - gloom);
    return { hour, weather, night, twilight, gloom, clouds, falls: SPEEDS.has(weather) };
  }

  const cloud = (x, y, r, paint) =>
    solid(
      `M${x} ${y}a${r * 0.6} ${r * 0.6} 0 0 1 ${r * 0.2} ${-r * 1.15}a${r} ${r} 0 0 1 ${r * 1.9} ${-r * 0.3}` +
        `a${r * 0.7} ${r * 0.7} 0 0 1 ${r} ${r * 0.45}a${r * 0.5} ${r * 0.5} 0 0 1 0 ${r}Z`,
      paint,
    );

  /** The sky above a horizon, with its sun or moon and its clouds. */
  function above({ hour, weather, night, twilight, gloom, clouds }, width, horizon) {
    const tone = (day, dusk, grey, dark) =>
      mix(mix(mix(day, grey, gloom), dark, night), dusk, 0.8 * twilight);
    const [top, bottom] = [
      tone("#9fd2f2", "#8f94cf", "#566176", "#101a45"),
      tone("#e4f4fb", "#ffc48c", "#98a3b3", "#3a4a86"),
    ];
    const random = seeded(5),
      r = Math.max(6, horizon / 8);
    const stars = times(Math.round(width / 18), () =>
      disc(random() * width, random() * horizon * 0.7, 0.5 + random() * 0.6, "#ffffff", {
        opacity: night * (1 - gloom),
      }),
    );
    const isDay = hour >= 6 && hour <= 20,
      across = isDay ? (hour - 6) / 14 : ((hour + 4) % 24) / 10;
    const [x, y] = [
      width * (0.05 + 0.9 * across),
      horizon * (0.62 - 0.4 * Math.sin(Math.PI * across)),
    ];
    const light = isDay
      ? [
          disc(x, y, r * 1.6, "#fff3c0", { opacity: 0.45 }),
          disc(x, y, r, mix("#ffd95e", "#ff9a55", twilight)),
        ]
      : solid(
          `M${x} ${y - r}a${r} ${r} 0 1 0 ${r * 0.9} ${r * 1.4}a${r * 0.9} ${r * 0.9} 0 0 1 ${-r * 0.9} ${-r * 1.4}Z`,
          "#f7f1d0",
        );
    const n = Math.ceil((clouds * width) / (horizon * 11));
    return [
      times(24, (i) =>
        box(0, horizon * 1.2, width, horizon * (1.2 - i / 28), mix(top, bottom, i / 23)),
      ),
      night > 0.5 && stars,
      hour !== null && gloom < 0.5 && light,
      times(n, (i) =>
        cloud(
          ((i + random() * 0.7) / n) * width - r * 2,
          horizon * (0.3 + 0.22 * random()),
          r * (0.9 + 0.5 * random() + 0.7 * gloom),
          tone("#ffffff", "#ffe1cf", i % 2 ? "#454e61" : "#6b7588", i % 2 ? "#27325f" : "#323e6e"),
        ),
      ),
      weather === "storm" &&
        [0.24, 0.73].map((at) =>
          solid(
            `M${width * at} ${horizon * 0.3}l${[-0.9, 2, 0.7, 0, -0.7, 2, 1.9, -2.6, -0.8, 0, 0.8, -1.4].map((k) => k * r).join(" ")}Z`,
            "#ffe680",
          ),
        ),
    ];
  }

  /** The colour that is laid over the land, and its opacity. */
  function shade({ night, twilight, gloom, weather }) {
    if (weather === "snow" && !night) return { fill: "#f2f7ff", opacity: 0.34 };
    const dark = Math.min(0.62, 0.56 * night + 0.36 * gloom);
    const fill = mix(mix("#0a1660", "#232f47", gloom), "#e07a45", twilight * (1 - night));
    return { fill, opacity: +Math.max(dark, 0.2 * twilight).toFixed(2) };
  }

  /** The rain or snow at a moment, in seconds. */
  function fall({ weather }, width, height, time) {
    const speed = SPEEDS.get(weather);
    if (!speed) return null;
    const random = seeded(9),
      slant = weather === "storm" ? 0.4 : 0.15,
      length = weather === "snow" ? 0.1 : speed / 50;
    const drops = times(Math.round((width * height) / (weather === "storm" ? 2400 : 4000)), () => {
      const y = (random() * height + time * speed * (0.7 + 0.3 * random())) % height,
        x = (random() * width + (height - y) * slant) % width;
      return `M${Math.round(x)} ${Math.round(y)}l${-slant * length} ${length}`;
    });
    return line(
      drops.join(""),
      weather === "snow" ? "#ffffff" : "#d5e5f7",
      weather === "snow" ? 3 : 1,
      {
        opacity: weather === "snow" ? 0.9 : 0.55,
      },
    );
  }

  return { of, above, shade, fall };
})();
