// Saves a chart as an SVG that stands alone: with a title, named axes, a legend and its source.

const SAVED = { width: 640, margin: 20, gap: 18 };
/** Each file name in use, with the figure that has it. */
const savedNames = new Map();

/** What a figure was made from: the `stem` of its file's name, and a `line` for its foot. */
function sourceOf(run) {
  const players = [...el("p", playersOf(run)).children].map((tag) => tag.textContent);
  return {
    stem: run.file.replace(/\.db$/i, ""),
    line: dotted(
      run.title,
      run.file,
      run.kind === "simulation" && `seed ${run.settings.seed}`,
      ...players,
    ),
  };
}

/** Two figures whose names differ only in signs or in case are told apart by a number. */
function fileNameOf({ source, name }) {
  const words = (text) => (text.match(/[\p{L}\p{N}_]+/gu) ?? []).join("-").slice(0, 80),
    stem = `${words(source.stem)}-${words(name)}`;
  for (let n = 1; ; n++) {
    const file = `${stem}${n > 1 ? `-${n}` : ""}.svg`,
      owner = savedNames.get(file.toLowerCase()) ?? name;
    savedNames.set(file.toLowerCase(), owner);
    if (owner === name) return file;
  }
}

function textWidth(text, size, weight = 400) {
  textWidth.pen ??= el("canvas").getContext("2d");
  textWidth.pen.font = `${weight} ${size}px ${FONT}`;
  // A reader of the file may have a wider font.
  return 1.06 * textWidth.pen.measureText(text).width;
}

function linesWithin(width, text, size, weight) {
  const lines = [""];
  for (const word of text.match(/\S{1,40}\s*/gu) ?? []) {
    if (lines.at(-1) && textWidth(lines.at(-1) + word.trim(), size, weight) > width) lines.push("");
    lines[lines.length - 1] += word;
  }
  return lines.map((line) => line.trim());
}

/** A legend's mark, 22 units wide, with its middle at the height 0. */
function legendMark(shape, color) {
  const line = { d: "M0 0H22", stroke: color, "stroke-width": 2 };
  if (shape === "dot") return svg("circle", { cx: 11, r: 5, fill: color });
  if (shape === "box") return svg("rect", { x: 6, y: -5, width: 10, height: 10, fill: color });
  if (shape === "dotted") return svg("path", { ...line, "stroke-dasharray": "2 3" });
  if (shape === "arrow") return svg("path", { ...line, d: "M0 0H20l-5-2v4l5-2", fill: color });
  return svg("path", line);
}

/** The drawing under its title, and over its legend, its note and its source. */
function framed(drawn, { width, height }, { title, about, legend = [], note, source }) {
  const { margin, gap } = SAVED,
    parts = [];
  let top = margin / 2;
  function paragraph(text, size, fill, weight = 400) {
    for (const line of text ? linesWithin(width - 2 * margin, text, size, weight) : []) {
      top += Math.round(1.4 * size);
      const style = { "font-size": size, "font-weight": weight, fill };
      parts.push(svg("text", { x: margin, y: top, ...style }, line));
    }
  }
  paragraph(title, 16, INK, 600);
  paragraph(about, 12, SOFT);
  parts.push(svg("g", { transform: `translate(${margin / 2} ${top + 8})` }, [...drawn.children]));
  top += height + 8;
  let left = width;
  for (const [shape, color, label] of legend.filter(Boolean)) {
    const text = short(label.replace(/\s+/g, " "), 84),
      needed = 28 + textWidth(text, 12);
    if (left + needed > width - margin) [left, top] = [margin, top + gap];
    parts.push(
      svg(
        "g",
        { class: "key", transform: `translate(${left} ${top - 4})` },
        legendMark(shape, color),
        svg("text", { x: 28, y: 4, "font-size": 12, fill: INK }, text),
      ),
    );
    left += needed + gap;
  }
  top += 6;
  paragraph(note, 11, SOFT);
  paragraph(source.line, 11, SOFT);
  const size = { width, height: top + margin - 6 };
  return svg(
    "svg",
    { ...size, viewBox: `0 0 ${width} ${size.height}`, "font-family": FONT },
    svg("title", {}, title),
    svg("rect", { ...size, fill: "#fff" }),
    parts,
  );
}

/** The file has one width, whatever the screen's. */
async function saveChart({ data, layout, clientHeight }, caption) {
  const named = (axis, text) =>
    text
      ? {
          ...axis,
          automargin: true,
          title: { text: literal(short(text, 44)), standoff: 8, font: { size: 12, color: INK } },
        }
      : axis;
  const size = { width: SAVED.width, height: caption.height ?? Math.max(260, clientHeight + 30) };
  const saved = {
    ...layout,
    margin: { l: 40, r: 24, t: 12, b: 24 },
    xaxis: named(layout.xaxis, caption.x),
    yaxis: named({ ...layout.yaxis, nticks: 6 }, caption.y),
  };
  const text = await Plotly.toImage(
    { data, layout: saved },
    { format: "svg", imageDataOnly: true, ...size, width: size.width - SAVED.margin / 2 },
  );
  // XML has no way to hold these characters, and a reader would refuse the whole file.
  const legal = (xml) => xml.replace(/[\0-\b\v\f\x0e-\x1f\ufffe\uffff]/g, "\ufffd");
  const drawn = new DOMParser().parseFromString(legal(text), "image/svg+xml").documentElement;
  const whole = new XMLSerializer().serializeToString(framed(drawn, size, caption));
  download(fileNameOf(caption), "image/svg+xml", legal(whole));
}
