"use strict";
// Draws DATA, which page.py writes. Names and paths are set with textContent alone, and never reach Plotly.

const GIB = 2 ** 30;
const POINTS = 1500;
const TENSORS_LISTED = 200;
const [BEGIN, END, SIZE, CATEGORY, SITE, SHAPE, NAME, WIDTH] = [0, 1, 2, 3, 4, 5, 6, 7];
// From the bottom of the stack to its top.
const COLOURS = {
  parameters: "#4477aa",
  optimizer_state: "#66ccee",
  other: "#bbbbbb",
  workspace: "#aa3377",
  gradients: "#228833",
  activations: "#ccbb44",
  temporaries: "#ee6677",
};

function formatSize(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 2 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

class Run {
  constructor(data) {
    Object.assign(this, data);
    const text = atob(data.blocks);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    const blocks = (this.blocks = new Float64Array(bytes.buffer));
    // The row of the block that each event makes or frees, plus one; negative for a free.
    this.changes = new Int32Array(this.events + 1);
    for (let row = 0; row < blocks.length; row += WIDTH) {
      this.changes[blocks[row + BEGIN]] = row + 1;
      this.changes[blocks[row + END]] = -(row + 1);
    }
  }

  // Each point is the fullest event of its stretch, so that no peak is lost.
  sample(first, end, count) {
    const stride = Math.max(1, Math.ceil((end - first) / count));
    const held = this.categories.map(() => 0);
    const points = [];
    let [total, reserved, nextChange] = [0, 0, 0];
    for (let event = 0; event < end; event++) {
      const change = this.changes[event];
      if (change) {
        const row = Math.abs(change) - 1;
        const size = Math.sign(change) * this.blocks[row + SIZE];
        held[this.blocks[row + CATEGORY]] += size;
        total += size;
      }
      while (this.reserved[nextChange]?.[0] <= event) reserved = this.reserved[nextChange++][1];
      const slot = Math.floor((event - first) / stride);
      if (slot >= 0 && !(points[slot]?.total >= total)) points[slot] = { event, total, reserved, held: held.slice() };
    }
    return points;
  }

  aliveAt(event) {
    const rows = [];
    for (let row = 0; row < this.blocks.length && this.blocks[row + BEGIN] <= event; row += WIDTH) {
      if (event < this.blocks[row + END]) rows.push(row);
    }
    return rows.sort((a, b) => this.blocks[b + SIZE] - this.blocks[a + SIZE]);
  }

  describe(site) {
    const [phase, ...texts] = this.sites[site];
    return [phase, ...texts.map((id) => this.texts[id])].filter(Boolean).join(", ");
  }

  // A parameter's name has no model before it, and its state is named "exp_avg of ...".
  pathOf(row) {
    const name = this.texts[this.blocks[row + NAME]];
    if (name.includes(".")) return name.split(" of ").pop().split(".").slice(0, -1);
    const module = this.texts[this.sites[this.blocks[row + SITE]][2]];
    return module ? module.split(".").slice(1) : ["(no module)"];
  }
}

function drawChart(run, chart, moment, first, end) {
  const points = run.sample(first, end, POINTS);
  const x = points.map((point) => point.event);
  const series = (name, y, style) => ({ name, x, y, mode: "lines", hovertemplate: "%{y:.3f} GiB", ...style });
  const traces = Object.entries(COLOURS).map(([name, colour]) => {
    const y = points.map((point) => point.held[run.categories.indexOf(name)] / GIB);
    return series(name.replace("_", " "), y, { stackgroup: "all", fillcolor: colour, line: { width: 0, color: colour } });
  });
  const reserved = points.map((point) => point.reserved / GIB);
  traces.push(series("reserved", reserved, { line: { color: "#1f2430", width: 1.5, shape: "hv" } }));
  // A limit far above the run would flatten it, so that one waits in the legend.
  const visible = run.limit / GIB < 3 * Math.max(...reserved) || "legendonly";
  const limit = x.map(() => run.limit / GIB);
  traces.push(series("limit", limit, { visible, line: { color: "#cc3311", dash: "dash" } }));
  const rule = (at, color, dash) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { color, dash, width: 1 } });
  const steps = run.steps.length > 50 ? [] : run.steps.map((event) => rule(event, "#8a919c", "dot"));
  const layout = {
    margin: { l: 55, r: 10, t: 10, b: 45 },
    xaxis: { title: { text: "allocator events (dotted lines end steps)" }, range: [first, end], showgrid: false },
    yaxis: { title: { text: "GiB" }, fixedrange: true, rangemode: "tozero" },
    hovermode: "x unified",
    shapes: [rule(moment, "#1f2430", "solid"), ...steps],
  };
  return Plotly.react(chart, traces, layout, { displayModeBar: false, responsive: true, doubleClick: "autosize" });
}

function drawBranch(parent, node, depth) {
  for (const [name, child] of [...node.children].sort((a, b) => b[1].size - a[1].size)) {
    const label = `${name}: ${formatSize(child.size)}`;
    if (!child.children.size) {
      add(parent, "div", label, "leaf");
      continue;
    }
    const details = add(parent, "details");
    add(details, "summary", label);
    details.addEventListener("toggle", () => drawBranch(details, child, depth + 1), { once: true });
    details.open = depth < 1;
  }
}

function drawMoment(run, part, event) {
  const rows = run.aliveAt(event);
  const root = { size: 0, children: new Map() };
  for (const row of rows) {
    let node = root;
    node.size += run.blocks[row + SIZE];
    const path = run.pathOf(row);
    for (const name of path.length ? path : ["(the model itself)"]) {
      if (!node.children.has(name)) node.children.set(name, { size: 0, children: new Map() });
      (node = node.children.get(name)).size += run.blocks[row + SIZE];
    }
  }
  const latest = rows.reduce((a, b) => Math.max(a, b), -1);
  const step = run.steps.filter((end) => end < event).length + 1;
  const place = latest < 0 ? "" : ` The latest is from ${run.describe(run.blocks[latest + SITE])}.`;
  part("where").textContent = `Step ${step}, event ${event}: ${formatSize(root.size)} in ${rows.length} blocks.${place}`;
  part("moment").value = event;
  part("tensors").replaceChildren();
  for (const row of rows.slice(0, TENSORS_LISTED)) {
    const [size, category, site, shape, name] = run.blocks.subarray(row + SIZE, row + WIDTH);
    const line = add(part("tensors"), "tr");
    const cells = [formatSize(size), run.categories[category].replace("_", " "), run.texts[shape]];
    for (const text of [...cells, run.texts[name] || run.describe(site)]) add(line, "td", text);
  }
  part("tree").replaceChildren();
  drawBranch(part("tree"), root, 0);
}

function drawSegments(run, part) {
  const count = `${run.segments.length} largest of ${run.segmentCount}`;
  part("segment-title").textContent = `Segments at the peak: the ${count}. Grey is reserved and unused.`;
  for (const [bytes, stream, blocks] of run.segments) {
    const line = add(part("segments"), "div", "", "segment");
    add(line, "span", `${formatSize(bytes)}, stream ${stream}`);
    const extent = add(add(line, "div", "", "room"), "div", "", "extent");
    extent.style.width = `${(100 * bytes) / run.segments[0][0]}%`;
    for (const [offset, size, site] of blocks.slice(0, 5000)) {
      const block = add(extent, "div");
      Object.assign(block.style, { left: `${(100 * offset) / bytes}%`, width: `${(100 * size) / bytes}%` });
      block.title = `${formatSize(size)}: ${run.describe(site)}`;
    }
  }
}

async function show(run) {
  const section = document.getElementById("run").content.firstElementChild.cloneNode(true);
  document.getElementById("runs").append(section);
  const part = (name) => section.querySelector(`.${name}`);
  const chart = part("chart");
  let [first, end, moment] = [0, run.events, run.sample(0, run.events, 1)[0]?.event ?? 0];
  const redraw = () => drawChart(run, chart, moment, first, end);
  const select = (event) => {
    drawMoment(run, part, (moment = event));
    return redraw();
  };
  part("title").textContent = run.title;
  part("moment").max = run.events - 1;
  part("moment").addEventListener("change", (change) => select(Number(change.target.value)));
  drawSegments(run, part);
  await select(moment);
  chart.on("plotly_click", (click) => select(click.points[0].x));
  chart.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((key) => key.startsWith("xaxis"))) return;
    first = Math.max(0, Math.floor(change["xaxis.range[0]"] ?? 0));
    end = Math.min(run.events, Math.ceil(change["xaxis.range[1]"] ?? run.events) + 1);
    redraw();
  });
}

document.getElementById("headline").textContent = DATA.text.split("\n")[0];
document.getElementById("text").textContent = DATA.text;
Promise.all(DATA.runs.map((data) => show(new Run(data)))).then(() => (document.body.dataset.ready = "yes"));
