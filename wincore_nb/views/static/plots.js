// Converts a panel (see panel.py) to a plotly figure.

const GRID_COLOR = "rgba(128,134,148,.18)";
const HEATMAP_COLOR_SCALE = [[0, "#312e81"], [0.35, "#3b82f6"], [0.7, "#34d399"], [1, "#fde047"]];
const MARGINS = { l: 58, r: 54, t: 8, b: 24 };
const MAX_TICK_COUNT = 7;
const MIN_SHARED_AXIS_FRACTION = 0.1;  // of a zoomed chart's height, for the training loss
// The margins fit the tick labels at the ends of each axis, so plotly need not measure every label.
const TICK_LABEL_OPTIONS = { ticklabeloverflow: "allow" };

// plotly interprets a subset of HTML in its labels.
const escapeHtml = (text) => text.replace(/[&<>]/g, (c) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[c]);

function buildTraces(trace, panel) {
  const { x, y, top } = trace;
  const { kind, color } = trace;
  const unit = panel.axes[trace.axis]?.unit ?? "";
  const base = { x, y, name: escapeHtml(trace.name + (trace.is_smoothed ? ", smoothed" : "")), yaxis: trace.axis ? "y2" : "y", hovertemplate: `%{y:.${kind === "bar" ? 3 : 4}~g} ${unit}` };
  if (kind === "bar") return [{ ...base, type: "bar", marker: { color } }];
  if (kind === "area") return [{ ...base, mode: "lines", stackgroup: "all", line: { color, width: 0 }, fillcolor: `${color}8c` }];
  if (kind === "spans") {
    const corners = Array.from(x).flatMap((position, i) => (i % 2 ? [[position, 1], [position, 0]] : [[position, 0], [position, 1]]));
    const fillStyle = { mode: "none", fill: "tozeroy", fillcolor: `${color}2e`, hoverinfo: "skip", yaxis: "y3" };
    return [{ ...fillStyle, x: corners.map(([position]) => position), y: corners.map(([, height]) => height) }];
  }
  if (kind === "band") {
    const edge = { ...base, mode: "lines", line: { color: `${color}4d`, width: trace.has_gaps ? 0 : 1 } };
    if (y.every((low, i) => low === top[i])) return trace.is_smoothed ? [{ ...edge, name: "raw" }] : [];
    const edges = [{ ...edge, name: "min" }, { ...edge, y: top, name: "max" }];
    if (!trace.has_gaps) return [edges[0], { ...edges[1], fill: "tonexty", fillcolor: `${color}29` }];
    // A fill would cover steps that were not measured, so each point gets a vertical line.
    const lines = { x: Array.from(x).flatMap((position) => [position, position, null]), y: Array.from(y).flatMap((low, i) => [low, top[i], null]) };
    return [...edges, { ...edge, ...lines, line: { color: `${color}38`, width: 1.2 }, hovertemplate: undefined, hoverinfo: "skip" }];
  }
  if (kind === "marks") {
    const marker = { color, symbol: "x-thin", size: 7, line: { color, width: 1.6 } };
    return [{ ...base, y: x.map(() => 0.95), yaxis: "y3", mode: "markers", marker, hovertemplate: " " }];
  }
  if (kind === "best") {
    return [{ ...base, mode: "markers", cliponaxis: false, marker: { color, symbol: "star", size: 13, line: { color: "#fff", width: 1 } } }];
  }
  if (kind === "heat") {
    const rows = trace.labels.map((_, i) => Array.from(y.subarray(i * x.length, (i + 1) * x.length)));
    return [{
      type: "heatmap", x, z: rows.map((row) => row.map((norm) => (norm > 0 ? Math.log10(norm) : null))),
      customdata: rows, text: rows.map((row, i) => row.map(() => escapeHtml(trace.labels[i]))), colorscale: HEATMAP_COLOR_SCALE, ygap: 1,
      colorbar: { thickness: 8, outlinewidth: 0, tickprefix: "1e", dtick: 1, xpad: 4 },
      hovertemplate: "%{text}<br>step %{x:,.0f}: %{customdata:.3~g}<extra></extra>",
    }];
  }
  if (trace.has_gaps) {  // the values between the markers were not measured
    return [{ ...base, mode: "lines+markers", line: { color: `${color}80`, width: 1, dash: "dot" }, marker: { color, size: 4 } }];
  }
  const line = { color, width: kind === "dotted" ? 1.5 : 2, dash: kind === "dotted" ? "dot" : "solid" };
  return [{ ...base, mode: kind === "points" ? "lines+markers" : "lines", line, marker: { color, size: 5 } }];
}

function buildValueAxis(axis) {
  const isBounded = axis.low !== undefined && axis.high !== undefined;
  return {
    type: axis.log ? "log" : "linear", ticksuffix: axis.unit && ` ${axis.unit}`, nticks: 5, exponentformat: "e",
    gridcolor: GRID_COLOR, zeroline: false, fixedrange: true, ticklabelstandoff: 5, minorloglabels: "none", ...TICK_LABEL_OPTIONS,
    visible: !axis.isEmpty,
    // plotly gives all ticks one exponent, so a learning rate of 5e-5 would read "0.5e-4".
    ...(axis.low === 0 && !axis.unit && { tickformat: "~g" }),
    ...(isBounded ? { range: [axis.low, axis.high].map((limit) => (axis.log ? Math.log10(limit) : limit)) } : { rangemode: axis.low === 0 ? "tozero" : "normal" }),
  };
}

// Return the finite values of `trace` between the x limits `low` and `high`, with those where its line crosses them.
function listVisibleValues({ kind, x, y, top }, [low, high]) {
  const crossings = kind === "bar" ? [] : [low, high].filter((limit) => x[0] < limit && limit < x.at(-1));
  return [y, top].filter(Boolean).flatMap((values) => [
    ...values.filter((_, i) => x[i] >= low && x[i] <= high), ...crossings.map((limit) => interpolate(limit, x, values)),
  ]).filter(Number.isFinite);
}

// Return the legend entries of `panel` that stand for something in the x `range`, or anywhere if it is null.
function listLegendEntries({ legend, traces }, range) {
  const isVisible = (trace) => !range || trace.kind === "spans"
    || (trace.y ? listVisibleValues(trace, range).length : trace.x.some((x) => x >= range[0] && x <= range[1]));
  return legend.filter(([, color, kind]) => traces.some((trace) => (
    trace.color === color && (trace.kind === "best") === (kind === "best") && isVisible(trace)
  )));
}

// Return `panel` with its validation losses on the right axis, if they would flatten its training loss in `range`.
function separateLossAxes(panel, range) {
  if (panel.id !== "loss" || panel.axes.length > 1) return panel;
  const isValidation = (trace) => trace.y && (trace.kind === "best" || trace.source?.kind === "metrics");
  const computeSpread = (traces) => {
    const values = traces.flatMap((trace) => listVisibleValues(trace, range));
    return Math.max(...values) - Math.min(...values);
  };
  const trainingSpread = computeSpread(panel.traces.filter((trace) => !isValidation(trace)));
  if (!(trainingSpread > 0 && trainingSpread < MIN_SHARED_AXIS_FRACTION * computeSpread(panel.traces))) return panel;
  const movedNames = panel.traces.filter((trace) => isValidation(trace) && trace.kind !== "best").map((trace) => trace.name);
  return {
    ...panel, axes: [panel.axes[0], panel.axes[0]],
    traces: panel.traces.map((trace) => (isValidation(trace) ? { ...trace, axis: 1 } : trace)),
    legend: panel.legend.map(([name, ...style]) => [movedNames.includes(name) ? `${name} (right axis)` : name, ...style]),
  };
}

// Return the axis `index` of `panel`, with limits that fit the values in the x `range`.
function fitValueAxis(panel, index, range) {
  const axis = panel.axes[index];
  const traces = panel.traces.filter((trace) => trace.axis === index && trace.y && trace.kind !== "heat");
  const isStacked = traces.some((trace) => trace.kind === "bar");
  if (axis.high !== undefined && !isStacked) return axis;
  const stackTop = isStacked && { ...traces[0], y: traces[0].y.map((_, i) => traces.reduce((total, { y }) => total + y[i], 0)) };
  const values = (isStacked ? [stackTop] : traces).flatMap((trace) => listVisibleValues(trace, range));
  if (!values.length) return { ...axis, isEmpty: true };
  const [min, max] = [Math.min(...values), Math.max(...values)];
  if (axis.log && min > 0 && max > 100 * min) return { ...axis, low: min / 1.3, high: max * 1.3 };
  const padding = (max - (axis.low ?? min)) * 0.07 || Math.abs(max) * 0.07 || 1;
  return { ...axis, log: false, low: axis.low ?? min - padding, high: max + padding };
}

// plotly would give such an axis a range of ±1, on which a small value cannot be read.
function isAxisConstant(panel, index) {
  const arrays = panel.traces.filter((trace) => trace.axis === index).flatMap(({ y, top }) => [y, top]).filter(Boolean);
  return arrays.every((values) => values.every((value) => value === arrays[0][0]));
}

// Interpolate linearly between the ascending points `xs` and `ys`, and extrapolate beyond them.
function interpolate(x, xs, ys) {
  const i = Math.min(Math.max(xs.findLastIndex((knot) => knot <= x), 0), xs.length - 2);
  return ys[i] + ((x - xs[i]) * (ys[i + 1] - ys[i])) / (xs[i + 1] - xs[i]);
}

// Return ticks that label a step axis in epochs (see EpochScale in panel.py).
function buildEpochTicks({ steps, epochs }, range, tickCount) {
  const [low, high] = range.map((step) => interpolate(step, steps, epochs));
  const power = 10 ** Math.floor(Math.log10((high - low) / tickCount));
  const spacing = Math.max(power * [1, 2, 5, 10].find((factor) => factor * power >= (high - low) / tickCount), high - low >= 2 ? 1 : 0);
  const values = [];
  for (let i = Math.max(0, Math.ceil(low / spacing)); i * spacing <= high; i++) values.push(Number((i * spacing).toPrecision(12)));
  return { tickvals: values.map((epoch) => interpolate(epoch, epochs, steps)), ticktext: values.map((epoch, i) => (i ? `${epoch}` : `epoch ${epoch}`)) };
}

// Return how many ticks fit on the x axis of a chart that is `width` pixels wide, with labels up to `maxLabel`.
function computeTickCount(width, maxLabel) {
  const labelWidth = 20 + 6.5 * Math.max(4, Math.round(maxLabel).toLocaleString("en-US").length);
  return Math.min(Math.max(Math.floor((width - MARGINS.l - MARGINS.r) / labelWidth), 2), MAX_TICK_COUNT);
}

function buildFigure(panel, { range, isZoomed, epochScale, width, isDark }) {
  const labels = panel.traces.find((trace) => trace.kind === "heat")?.labels;
  const axes = panel.axes.map((axis, index) => (isZoomed || isAxisConstant(panel, index) ? fitValueAxis(panel, index, range) : axis));
  const tickCount = computeTickCount(width, isZoomed ? range[1] : 0);
  const layout = {
    width, height: labels ? 44 + 15 * Math.max(labels.length, 5) : 160, margin: { ...MARGINS },
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", showlegend: false, barmode: "stack", bargap: 0.18,
    font: { family: "Inter, system-ui, 'Segoe UI', sans-serif", size: 10.5 },
    hovermode: labels ? "closest" : "x unified",
    hoverlabel: { bgcolor: isDark ? "#262a33" : "#fff", bordercolor: GRID_COLOR, font: { size: 11, color: isDark ? "#eee" : "#222" } },
    xaxis: {
      range, showgrid: false, zeroline: false, nticks: tickCount, ticklabelstandoff: 4, spikethickness: 1, spikecolor: "#858b95", ...TICK_LABEL_OPTIONS,
      ...(panel.x === "step" && range[1] - range[0] < tickCount - 1 && { nticks: Math.floor(range[1] - range[0]) + 1 }), // integer ticks
      ...(panel.x === "step" ? { hoverformat: ",.0f" } : { ticksuffix: " s", hoverformat: ",.1f" }),
      ...(panel.x === "step" && { unifiedhovertitle: { text: "step %{x:,.0f}" } }),
      ...(panel.x === "step" && isZoomed && { tickformat: ",.0f" }),
      ...(panel.x === "step" && epochScale && buildEpochTicks(epochScale, range, tickCount)),
    },
    yaxis: buildValueAxis(axes[0]),
    yaxis3: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  };
  if (axes[1]) layout.yaxis2 = { ...buildValueAxis(axes[1]), overlaying: "y", side: "right", showgrid: false, tickmode: "auto" };
  if (labels) {
    const ticks = { tickvals: labels.map((_, i) => i), ticktext: labels.map(escapeHtml) };
    layout.yaxis = { ...ticks, autorange: "reversed", automargin: true, showgrid: false, zeroline: false, fixedrange: true, ticks: "" };
  }
  const config = { displayModeBar: false, doubleClick: "autosize", showTips: false, typesetMath: false };
  return { data: panel.traces.flatMap((trace) => buildTraces(trace, panel)), layout, config };
}

// Return the x range that covers all panels whose x axis is `kind`, so that they align.
function computeSharedRange(panels, kind) {
  let [low, high] = [Infinity, -Infinity];
  for (const trace of panels.filter((panel) => panel.x === kind).flatMap((panel) => panel.traces)) {
    const { x } = trace;
    const halfBarWidth = trace.kind === "bar" && x.length > 1 ? (x[1] - x[0]) / 2 : 0;
    for (const position of x) [low, high] = [Math.min(low, position - halfBarWidth), Math.max(high, position + halfBarWidth)];
  }
  const padding = (high - low) * 0.01 || 1;
  return [low - padding, high + padding];
}
