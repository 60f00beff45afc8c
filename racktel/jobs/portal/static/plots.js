// Draws each <figure data-plot> with plotly.js, from what plots.py wrote there. Plots on one axis
// share a cursor and a zoom. Only those on the screen are drawn, since a job may have twenty.

const LINE_HEIGHT = 150, NAMED_ROW = 15, HEAT_HEIGHT = 128, LANE = 22, GAP = 10; // pixels
const TOP = 8, BOTTOM = 24, RIGHT = 10, LETTER = 6.6, LONGEST_LABEL = 16;
const MOST_READINGS = 8, MOST_LANES = 12; // more lanes get thinner
const plots = new Map(); // by figure
let library, isPressed = false;

// Numbers, as formats.py writes them.

const BYTES = { B: 1, MiB: 2 ** 20, GiB: 2 ** 30 };
const digits = (value) =>
  value.toLocaleString("en-US", value >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });

export function amount(value, unit) {
  if (value === null) return "no reading";
  if (value < 0) return `−${amount(-value, unit)}`;
  if (unit === "%") return value && value < 1 ? "under 1%" : `${digits(Math.round(value))}%`;
  const size = unit.replace("/s", "");
  if (size in BYTES) {
    const bytes = Math.round(value * BYTES[size]);
    const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
    const name = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
    return `${digits(bytes / 1024 ** power)} ${name}${unit.slice(size.length)}`;
  }
  const words = { "1/s": "a second", 1: "" }[unit] ?? unit;
  return `${value && value < 0.001 ? "under 0.001" : digits(value)} ${words}`.trim();
}

// With no zone, so that plotly.js shows UTC as it is.
const moment = (seconds) => new Date(seconds * 1000).toISOString().replace("T", " ").slice(0, -1);
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;"); // it reads tags
const within = (value, low, high) => Math.min(Math.max(value, low), high);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const faint = (name, opacity) =>
  `rgba(${colour(name).match(/\w\w/g).map((part) => parseInt(part, 16))},${opacity})`;

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function loadLibrary(section) {
  library ??= new Promise((resolve, reject) => {
    // It would add style sheets for maps, which the Content-Security-Policy refuses.
    for (const id of section.dataset.unusedStyles.split(" ")) add(document.head, "template").id = id;
    const script = Object.assign(document.createElement("script"), { src: section.dataset.library });
    script.onload = resolve;
    script.onerror = () => {
      library = null;
      reject(new Error("The plot could not be loaded."));
    };
    document.head.append(script);
  });
  return library;
}

class Plot {
  zoom = null; // the range that was chosen
  cursor = null; // { x, name }
  isStale = true;
  isVisible = false;

  constructor(figure) {
    this.figure = figure;
    this.canvas = figure.querySelector(".canvas");
    this.graph = add(this.canvas, "div", "graph");
    this.graph.ariaHidden = "true";
    this.line = add(this.canvas, "div", "cursor");
    this.readout = add(this.canvas, "div", "readout");
    this.line.hidden = this.readout.hidden = true;
    const on = (name, handler) => this.canvas.addEventListener(name, handler);
    on("pointermove", (event) => this.point(event));
    on("pointerdown", (event) => this.clickOrDrag(event));
    on("pointerleave", (event) => event.pointerType === "mouse" && this.share(null));
    this.canvas.addEventListener("mousedown", (event) => event.detail === 2 && this.zoomTo(null), true);
    on("blur", () => this.share(null));
    on("keydown", (event) => this.press(event));
  }

  read() {
    if (this.text === this.figure.dataset.plot) return;
    this.text = this.figure.dataset.plot;
    const data = (this.data = JSON.parse(this.text));
    this.isStale = true;
    if (this.zoom && (this.zoom[0] >= data.axis[1] || this.zoom[1] <= data.axis[0])) this.zoom = null;
    this.lanes = Math.max(0, ...data.spans.map((span) => span.lane + 1));
    this.linesHeight = data.lines.length || data.crowd ? LINE_HEIGHT : within(this.lanes * LANE, 2 * LANE, MOST_LANES * LANE);
    // The heat map from the top down: a tall row for each named line, and then the others.
    const named = data.crowd ? data.lines : [], others = data.crowd?.rows ?? [];
    let y = 0;
    const placed = (height) => (row) => ({ ...row, from: y, to: (y += height) });
    this.rows = [...named.map(placed(NAMED_ROW)), ...others.map(placed(HEAT_HEIGHT / others.length))];
    this.heatHeight = y;
    this.labelled = this.rows.filter((_, n) => n < named.length || (n - named.length) % 6 === 4);
    const letters = Math.max(0, ...this.labelled.map((row) => row.name.length));
    this.left = Math.max(46, LETTER * Math.min(letters, LONGEST_LABEL) + 10);
    this.innerHeight = this.linesHeight + (y && GAP + y);
    this.canvas.style.height = `${TOP + this.innerHeight + BOTTOM}px`;
    this.canvas.style.setProperty("--inner", `${this.innerHeight}px`);
  }

  get range() { return this.zoom ?? this.data.axis; }
  get width() { return this.canvas.clientWidth - this.left - RIGHT; }
  get isTrend() { return this.data.periods.length > 0; }
  get peers() { return [...plots.values()].filter((one) => `${one.data.axis}` === `${this.data.axis}`); }
  get ceiling() {
    const { top, limit, unit } = this.data;
    return 1.06 * Math.max(top, limit?.value ?? 0, unit === "%" ? 100 : 0) || 1;
  }

  // Drawing

  async draw() {
    if (!this.isStale || !this.isVisible) return;
    try {
      await loadLibrary(this.figure.closest("[data-library]"));
    } catch (error) {
      this.graph.textContent = error.message;
      return;
    }
    await new Promise((resolve) => setTimeout(resolve)); // lets input in between two plots
    if (!this.isStale || isPressed) return; // or news of the job would end a drag
    this.isStale = false;
    const isFirst = !this.graph.on;
    if (isFirst) this.graph.textContent = "";
    const options = { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false };
    await Plotly.react(this.graph, this.traces(), this.layout(), options);
    if (isFirst) this.graph.on("plotly_relayout", (change) => "xaxis.range[0]" in change && this.dragged());
    this.showCursor();
  }

  traces() {
    const { edges, lines, crowd, spans } = this.data;
    if (this.isTrend) return lines.map(({ values, tone }) => ({ type: "bar", y: values, marker: { color: colour(tone) } }));
    const x = edges.slice(1).map(moment);
    const curve = (y, tone, dash) => {
      // A reading between two gaps has no line, and so needs a dot.
      const size = y.map((_, n) => ((y[n - 1] ?? y[n + 1] ?? null) === null ? 5 : 0));
      const mode = size.some((one, n) => one && y[n] !== null) ? "lines+markers" : "lines";
      const color = colour(tone);
      return { x, y, mode, line: { color, dash, width: 1.6 }, marker: { color, size, opacity: 1, line: { width: 0 } } };
    };
    const traces = lines.map(({ values, tone }, n) => curve(values, tone, n < 8 ? "solid" : "4px,3px"));
    if (crowd) {
      const [least, low, median, high, most] = crowd.quantiles;
      traces.unshift(band(x, least, most), band(x, low, high), curve(median, "c0"), {
        type: "heatmap", yaxis: "y2", showscale: false, zmin: 0, zmax: this.data.top || 1,
        ygap: 0.01, // with none, it sharpens the picture by an inline style, which the policy refuses
        x: edges.map(moment), y: [0, ...this.rows.map((row) => row.to)], z: this.rows.map((row) => row.values),
        colorscale: ["low", "middle", "high"].map((name, n) => [n / 2, colour(`heat-${name}`)]),
      });
    }
    if (spans.length) {
      const each = (property) => spans.map(property), shortest = (this.range[1] - this.range[0]) / 300;
      const since = (span) => Math.max(span.since, this.range[0]); // so that its label is in view
      const label = (span) => {
        const share = (Math.min(span.until, this.range[1]) - since(span)) / (this.range[1] - this.range[0]);
        const room = this.lanes > MOST_LANES ? 0 : Math.floor((share * this.width) / LETTER) - 2;
        return room < 4 ? "" : plain(span.label.length > room ? `${span.label.slice(0, room - 1)}…` : span.label);
      };
      traces.push({
        type: "bar", orientation: "h", width: 0.86, y: each((span) => span.lane),
        base: each((span) => moment(since(span))),
        x: each((span) => (span.until < this.range[0] ? 0 : 1000 * Math.max(span.until - since(span), shortest))),
        text: each(label), textposition: "inside", insidetextanchor: "start", textangle: 0, constraintext: "none",
        insidetextfont: { color: colour("ink") },
        marker: { color: each((span) => faint(span.tone, 0.3)), line: { color: each((span) => colour(span.tone)), width: 1 } },
      });
    }
    return traces;
  }

  layout() {
    const { limit, marks, periods, lines, crowd } = this.data;
    const axis = { gridcolor: colour("rule"), zeroline: false, fixedrange: true, ticklabelstandoff: 3 };
    const ticks = Math.max(Math.floor(this.width / 75), 2), share = this.linesHeight / this.innerHeight;
    const xaxis = { ...axis, fixedrange: false, showgrid: false, anchor: crowd ? "y2" : "y", tickangle: 0 };
    if (this.isTrend) {
      const every = Math.ceil((this.range[1] - this.range[0]) / ticks);
      const tickvals = [...periods.keys()].filter((n) => n % every === 0);
      Object.assign(xaxis, { type: "linear", range: [...this.range], tickvals, ticktext: tickvals.map((n) => plain(periods[n])) });
    } else {
      const span = this.range[1] - this.range[0];
      const tickformat = span < 60 * ticks * 1.5 ? "%H:%M:%S" : span < 86400 ? "%H:%M" : span < 8 * 86400 ? "%d %b %Hh" : "%d %b";
      Object.assign(xaxis, { type: "date", range: this.range.map(moment), nticks: ticks + 1, tickformat, ticks: "outside", ticklen: 3, tickcolor: colour("rule") });
    }
    const yaxis = { ...axis, domain: [1 - share, 1], nticks: 5, exponentformat: "SI", minexponent: 4, separatethousands: true };
    if (this.isTrend) yaxis.rangemode = "tozero";
    else if (lines.length || crowd) yaxis.range = [-0.02 * this.ceiling, this.ceiling];
    else Object.assign(yaxis, { visible: false, range: [Math.max(this.lanes, 2) - 0.5, -0.5] });
    const cut = (name) => (name.length > LONGEST_LABEL ? `…${name.slice(1 - LONGEST_LABEL)}` : name);
    const yaxis2 = {
      ...axis, showgrid: false, domain: [0, this.heatHeight / this.innerHeight || 1], range: [this.heatHeight, 0],
      tickvals: this.labelled.map((row) => (row.from + row.to) / 2), ticktext: this.labelled.map((row) => plain(cut(row.name))),
      ticks: "outside", ticklen: 3, tickcolor: colour("quiet"), ticklabeloverflow: "allow",
    };
    const isWide = ({ since, until }) => until - since > (this.range[1] - this.range[0]) / 200;
    // Shades add up: one outage on sixty nodes must not paint the plot solid.
    const shade = (since, until) =>
      Math.min(0.1, 0.2 / marks.filter((one) => isWide(one) && one.since < until && since < one.until).length);
    const shapes = marks.map(({ since, until, tone }) => ({
      name: "mark", xref: "x", x0: moment(since), x1: moment(until), yref: "paper", y0: 1 - share, y1: 1,
      ...(isWide({ since, until })
        ? { type: "rect", layer: "below", fillcolor: faint(tone, shade(since, until)), line: { width: 0 } }
        : { type: "line", line: { color: colour(tone), width: 1.5, dash: "2px,2px" } }),
    }));
    const across = (yref, y, line) => ({ type: "line", xref: "paper", x0: 0, x1: 1, yref, y0: y, y1: y, line });
    if (limit) shapes.push({ name: "limit", ...across("y", limit.value, { color: colour("note"), width: 1.2, dash: "5px,4px" }) });
    for (const row of crowd ? this.rows.slice(0, lines.length) : []) shapes.push(across("y2", row.to, { color: colour("card"), width: 2 }));
    return {
      width: this.canvas.clientWidth, height: TOP + this.innerHeight + BOTTOM,
      margin: { l: this.left, r: RIGHT, t: TOP, b: BOTTOM, autoexpand: false },
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("quiet") },
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false, hovermode: false,
      barmode: this.isTrend ? "stack" : "overlay",
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls
      xaxis, yaxis, ...(crowd && { yaxis2 }), shapes,
    };
  }

  // Zoom

  dragged() {
    const seconds = (text) => Date.parse(`${text.replace(" ", "T")}${/T?\d\d:/.test(text) ? "" : text.length > 10 ? ":00" : "T00:00"}Z`) / 1000;
    const { range } = this.graph.layout.xaxis;
    this.zoomTo(this.isTrend ? range : range.map(seconds));
  }

  zoomBy(factor) {
    const [low, high] = this.range, middle = this.cursor?.x ?? (low + high) / 2;
    this.zoomTo(factor ? [middle - factor * (middle - low), middle + factor * (high - middle)] : null);
  }

  zoomTo(range) {
    const [first, last] = this.data.axis, length = range && Math.max(range[1] - range[0], 2);
    const from = range && within(range[0], first, last - length);
    for (const plot of this.peers) {
      plot.zoom = range && length < last - first ? [from, from + length] : null;
      plot.isStale = true;
      plot.draw();
    }
  }

  // The cursor

  indexAt(x) {
    const { edges } = this.data;
    if (!(x >= edges[0] && x <= edges.at(-1))) return -1;
    return Math.max(edges.findIndex((edge) => edge >= x) - 1, 0);
  }

  point(event) {
    const box = this.canvas.getBoundingClientRect(), [low, high] = this.range;
    const across = (event.clientX - box.left - this.left) / this.width, down = event.clientY - box.top - TOP;
    if (across < 0 || across > 1) return this.share(null);
    const x = low + across * (high - low), index = this.indexAt(x), inHeat = down - this.linesHeight - GAP;
    const value = (1 - down / this.linesHeight) * this.ceiling;
    const distance = (line) => Math.abs((line.values[index] ?? Infinity) - value);
    const nearest = this.rows.find((row) => row.from <= inHeat && inHeat < row.to)
      ?? this.data.lines.toSorted((one, other) => distance(one) - distance(other))[0];
    const lane = Math.floor((down / this.linesHeight) * Math.max(this.lanes, 2));
    this.share({ x, name: nearest?.name, lane });
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const [low, high] = this.range, { edges, lines, spans, marks, axis } = this.data;
    const stops = this.isTrend ? [...this.data.periods.keys()]
      : edges.length ? edges.slice(1) : [...spans, ...marks].map((one) => Math.max(one.since, axis[0])).sort((a, b) => a - b);
    const names = (this.rows.length ? this.rows : lines).map((one) => one.name);
    let { x, name = names[0], lane = 0 } = this.cursor ?? {};
    const down = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (event.key === "ArrowRight") x = stops.find((stop) => (x === undefined ? stop >= low : stop > x)) ?? x;
    else if (event.key === "ArrowLeft") x = stops.findLast((stop) => (x === undefined ? stop <= high : stop < x)) ?? x;
    else if (event.key === "Home") x = stops[0];
    else if (event.key === "End") x = stops.at(-1);
    else if (down && x !== undefined) {
      name = names[within(names.indexOf(name) + down, 0, names.length - 1)];
      lane = within(lane + down, 0, this.lanes - 1);
    } else if (event.key === "Enter") this.open();
    else if (["+", "=", "-"].includes(event.key)) this.zoomBy(event.key === "-" ? 2 : 0.5);
    else if (event.key === "Escape") this.zoomTo(null);
    else return;
    event.preventDefault();
    if (event.key.startsWith("Arrow") || ["Home", "End"].includes(event.key)) {
      if (x < low || x > high) this.zoomTo([x - (high - low) / 2, x + (high - low) / 2]);
    }
    if (x !== undefined) this.share({ x, name, lane });
  }

  share(cursor) {
    for (const plot of this.peers) {
      plot.cursor = cursor;
      plot.leads = plot === this;
      plot.showCursor();
    }
  }

  under(marks) {
    const reach = (4 * (this.range[1] - this.range[0])) / this.width, { x } = this.cursor;
    return marks.filter((mark) => mark.since - reach <= x && x <= mark.until + reach);
  }

  // While a button is down plotly.js covers the page, so no click arrives here.
  clickOrDrag(down) {
    this.point(down);
    if (down.button) return;
    const pressing = new AbortController(), { signal } = pressing;
    const release = () => {
      pressing.abort();
      isPressed = false;
      for (const plot of plots.values()) plot.draw();
    };
    isPressed = true;
    addEventListener("pointercancel", release, { signal }); // a finger that scrolls
    addEventListener("pointerup", (up) => {
      release();
      if (Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) > 4) return;
      this.point(up);
      this.open();
    }, { signal });
  }

  open() {
    if (!this.cursor) return;
    const span = this.under(this.data.spans).find((one) => one.lane === this.cursor.lane);
    const link = span?.link || this.data.periodLinks[this.indexAt(this.cursor.x)];
    if (link) location.assign(document.documentElement.dataset.root + link);
  }

  showCursor() {
    const [low, high] = this.range, { cursor, readout } = this;
    this.line.hidden = readout.hidden = !(cursor && this.isVisible && low <= cursor.x && cursor.x <= high);
    if (readout.hidden) return;
    const { edges, periods, lines, crowd, unit, marks, spans } = this.data, index = this.indexAt(cursor.x);
    const median = crowd ? [{ name: "Median", tone: "c0", values: crowd.quantiles[2] }] : [];
    const chosen = [...lines, ...this.rows].find((one) => one.name === cursor.name);
    const readings = [...new Set([chosen, ...median, ...lines])].filter(Boolean);
    readout.ariaLive = this.leads && document.activeElement === this.canvas ? "polite" : "off";
    readout.replaceChildren();
    if (this.leads) add(readout, "div", "quiet", periods[index] ?? moment(index < 0 ? cursor.x : edges[index + 1]).slice(0, 19));
    for (const line of readings.slice(0, this.leads ? MOST_READINGS : 1)) {
      const row = add(readout, "div", line === chosen ? "reading chosen" : "reading");
      if (line.tone) add(row, "span", `swatch ${line.tone}`);
      add(row, "span", "name", line.name);
      add(row, "span", "value", amount(line.values[index] ?? null, unit));
      if (line.of && this.leads) add(readout, "div", "quiet", `the most unusual of ${line.of}`);
    }
    const notInLegend = marks.filter((mark) => !mark.link.startsWith("#"));
    for (const mark of this.leads ? this.under([...spans, ...notInLegend]).slice(0, MOST_READINGS) : []) {
      const row = add(readout, "div", "reading");
      add(row, "span", `dot ${mark.tone}`);
      add(row, "span", "name", mark.label);
    }
    readout.hidden = !readout.firstChild;
    const left = this.left + ((cursor.x - low) / (high - low)) * this.width;
    const room = this.canvas.clientWidth - readout.offsetWidth;
    this.line.style.transform = `translateX(${left}px)`;
    readout.style.transform = `translateX(${left + 10 <= room ? left + 10 : Math.max(left - 10 - readout.offsetWidth, 0)}px)`;
  }
}

// A shape for each stretch that has readings: a plain fill would close the gaps.
function band(times, low, high) {
  const x = [], y = [];
  for (let from = 0, to; from < times.length; from = to + 1) {
    for (to = from; to < times.length && low[to] !== null; ) to++;
    x.push(...times.slice(from, to), ...times.slice(from, to).reverse(), null);
    y.push(...high.slice(from, to), ...low.slice(from, to).reverse(), null);
  }
  return { x, y, mode: "none", fill: "toself", fillcolor: faint("c0", 0.16) };
}

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const plot = plots.get(target);
    if (plot) Object.assign(plot, { isVisible: isIntersecting }).draw();
  }
}, { rootMargin: "200px" });

function findPlots() {
  for (const [figure, plot] of plots) {
    if (figure.isConnected) continue;
    window.Plotly?.purge(plot.graph);
    watcher.unobserve(figure);
    plots.delete(figure);
  }
  for (const figure of document.querySelectorAll("[data-plot]")) {
    if (!plots.has(figure)) plots.set(figure, new Plot(figure));
    plots.get(figure).read();
    watcher.observe(figure);
  }
  for (const plot of plots.values()) {
    plot.zoom ??= plot.peers.find((peer) => peer.zoom)?.zoom ?? null;
    plot.draw();
  }
}

function drawAgain() {
  for (const plot of plots.values()) Object.assign(plot, { isStale: true }).draw();
}

findPlots();
document.addEventListener("updated", findPlots);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAgain);
addEventListener("resize", drawAgain);
document.addEventListener("click", ({ target }) => {
  const figure = target.dataset?.zoom && target.closest("[data-library]").querySelector("[data-plot]");
  plots.get(figure)?.zoomBy(Number(target.dataset.zoom));
});
