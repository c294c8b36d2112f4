// Loads the detail of a zoomed range as tiles (see zoom_tiles.py), and applies it to a panel's traces.

const MAX_LINE_POINTS = 600;
const MAX_BAR_COUNT = 100;
const MAX_MARKED_POINTS = 80;
const MAX_DECODED_ROWS = 100_000;
const MAX_UNTIMED_SLOWDOWN = 2;  // see training_panels.py

const getTableName = ([kind, key]) => `${kind}:${key}`;

function decodeBase64(text) {
  return Uint8Array.fromBase64?.(text) ?? Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}

// Return { steps, columns }, where each column has the arrays `min`, `max` and `mean`.
async function decodeTile(tile) {
  const stream = new Blob([tile.readBytes()]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const [bytes, count] = [new Uint8Array(planes.length), planes.length / 4];
  for (let plane = 0; plane < 4; plane++) for (let i = 0; i < count; i++) bytes[4 * i + plane] = planes[plane * count + i];
  let rowIndex = 0;
  const readRow = () => new Float32Array(bytes.buffer, 4 * tile.length * rowIndex++, tile.length);
  const steps = new Float64Array(readRow()).map((offset) => tile.first + offset);
  const columns = tile.columns.map((name) => {
    const min = readRow();
    return [name, tile.isSummary ? { min, max: readRow(), mean: readRow() } : { min, max: min, mean: min }];
  });
  return { steps, columns: Object.fromEntries(columns) };
}

// Select a report's tiles for `range`: those with every row if they are few enough, or else the summary.
function selectEmbeddedTiles(embeddedTiles, tables, [low, high]) {
  return tables.flatMap((table) => {
    const tiles = embeddedTiles.filter((tile) => getTableName(tile.table) === getTableName(table));
    const rowTiles = tiles.filter((tile) => !tile.isSummary);
    const visible = rowTiles.filter((_, i) => (rowTiles[i + 1]?.first ?? Infinity) >= low && (rowTiles[i - 1]?.last ?? -Infinity) <= high);
    const rowCount = visible.reduce((total, tile) => total + tile.length, 0);
    return rowCount && rowCount <= MAX_DECODED_ROWS ? visible : tiles.filter((tile) => tile.isSummary);
  });
}

function readEmbeddedTiles(parent) {
  return Array.from(parent.querySelectorAll("script[data-wincore-tile]"), (script) => (
    { ...JSON.parse(script.dataset.wincoreTile), readBytes: () => decodeBase64(script.textContent) }
  ));
}

// Supplies the tiles of one card, from the page if it embeds them, or else from the kernel (see page.js).
class DetailLoader {
  constructor(token, onLoaded) {
    Object.assign(this, { token, onLoaded, embeddedTiles: readEmbeddedTiles(document) });
    this.handleReply = ({ detail }) => this.acceptTiles(detail.id, detail.tiles);
    addEventListener("wincore-zoom-reply", this.handleReply);
  }

  // Only the reply to the latest request is used.
  requestRange(tables, range) {
    const id = (this.requestId = Math.random());
    if (this.embeddedTiles.length) this.acceptTiles(id, selectEmbeddedTiles(this.embeddedTiles, tables, range));
    else dispatchEvent(new CustomEvent("wincore-zoom-request", { detail: { id, token: this.token, tables, range } }));
  }

  cancelRequest() {
    this.requestId = null;
  }

  async acceptTiles(id, tiles) {
    if (id !== this.requestId) return;
    const [decodedTiles, tilesByTable] = [await Promise.all(tiles.map(decodeTile)), new Map()];
    tiles.forEach((tile, i) => {
      const name = getTableName(tile.table);
      tilesByTable.set(name, [...(tilesByTable.get(name) ?? []), decodedTiles[i]]);
    });
    if (id === this.requestId) this.onLoaded(tilesByTable);
  }

  dispose() {
    removeEventListener("wincore-zoom-reply", this.handleReply);
  }
}

// Merge the rows of `tiles` in `range`, and the nearest one on each side, into at most `maxCount` buckets.
function mergeTiles(tiles, column, [low, high], maxCount) {
  const slices = tiles.map(({ steps, columns }) => {
    const start = Math.max(0, steps.findLastIndex((step) => step < low));
    const stop = steps.findIndex((step) => step > high) + 1 || steps.length;
    return { steps, values: columns[column], start, stop };
  });
  const groupSize = Math.ceil(slices.reduce((total, { start, stop }) => total + stop - start, 0) / maxCount);
  const buckets = [];
  for (const { steps, values, start, stop } of slices) {
    for (let i = start; i < stop; i++) {
      if (!buckets.length || buckets.at(-1).rowCount === groupSize) buckets.push({ rowCount: 0, stepSum: 0, count: 0, sum: 0, min: Infinity, max: -Infinity });
      const bucket = buckets.at(-1);
      bucket.rowCount++;
      bucket.stepSum += steps[i];
      if (!values || Number.isNaN(values.mean[i])) continue;
      bucket.count++;
      bucket.sum += values.mean[i];
      bucket.min = Math.min(bucket.min, values.min[i]);
      bucket.max = Math.max(bucket.max, values.max[i]);
    }
  }
  return buckets.map(({ rowCount, stepSum, count, sum, min, max }) => ({ x: stepSum / rowCount, mean: sum / count, min, max }));
}

function applyLineDetail(trace, tiles, range) {
  const allBuckets = mergeTiles(tiles, trace.source.column, range, MAX_LINE_POINTS);
  const buckets = allBuckets.filter((bucket) => (trace.kind === "marks" ? bucket.max > 0 : !Number.isNaN(bucket.mean)));
  const [x, mean, min, max] = ["x", "mean", "min", "max"].map((name) => buckets.map((bucket) => bucket[name]));
  const hasGaps = buckets.length < allBuckets.length;
  if (trace.kind === "marks") return { ...trace, x };
  if (trace.kind === "band") return min.some((value, i) => value !== max[i]) ? { ...trace, x, y: min, top: max, has_gaps: hasGaps } : null;
  // Where the range starts or ends between samples, the dotted line leads to the overview's nearest point.
  const before = Number.isNaN(allBuckets[0]?.mean) ? trace.x.findLastIndex((step) => step < allBuckets[0].x) : -1;
  const after = Number.isNaN(allBuckets.at(-1)?.mean) ? trace.x.findIndex((step) => step > allBuckets.at(-1).x) : -1;
  for (const [values, overview] of [[x, trace.x], [mean, trace.y]]) {
    if (before >= 0) values.unshift(overview[before]);
    if (after >= 0) values.push(overview[after]);
  }
  const kind = trace.kind === "dotted" ? "dotted" : x.length <= MAX_MARKED_POINTS ? "points" : "line";
  return { ...trace, kind, x, y: mean, is_smoothed: false, has_gaps: hasGaps && kind !== "dotted" };
}

// Each bar is as tall as its mean step time, and is divided as the timed steps in it were, unless they were far shorter.
function applyBarDetail(traces, tiles, range) {
  const [totals, ...phases] = ["step_s", ...traces.slice(0, -1).map((trace) => trace.source.column)]
    .map((column) => mergeTiles(tiles, column, range, MAX_BAR_COUNT));
  const forward = phases[traces.findIndex((trace) => trace.source.column === "forward_s")];
  const heights = totals.map(({ mean: total }, i) => {
    const seconds = phases.map((buckets) => buckets[i].mean || 0);
    const timed = seconds.reduce((sum, value) => sum + value, 0);
    const isSplit = forward && !Number.isNaN(forward[i].mean) && timed > 0 && total <= MAX_UNTIMED_SLOWDOWN * timed;
    return isSplit ? [...seconds.map((value) => (value * total) / timed), 0] : [...seconds, Math.max(0, total - timed) || 0];
  });
  const x = totals.map((bucket) => bucket.x);
  return traces.map((trace, index) => ({ ...trace, x, y: heights.map((bar) => bar[index] * trace.source.scale) }));
}

// Return `traces` with the values of each trace that has a source replaced by its detail in `range`.
function applyDetail(traces, tilesByTable, range) {
  const getTiles = ({ source }) => source && tilesByTable.get(getTableName([source.kind, source.key]));
  if (traces[0].kind === "bar") return getTiles(traces[0]) ? applyBarDetail(traces, getTiles(traces[0]), range) : traces;
  return traces.map((trace) => (getTiles(trace) ? applyLineDetail(trace, getTiles(trace), range) : trace)).filter(Boolean);
}
