// Draws dashboard frames (see Dashboard.encode_frame), and preserves the selected tab and zoom between them.

const MAX_DRAW_TIME_FRACTION = 0.05;
const MAX_DRAW_DELAY_MS = 2000;
const DETAIL_TIMEOUT_MS = 150;

function appendElement(parent, tag, className) {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

// Skip unchanged HTML, to preserve the user's text selection.
function setHtml(node, html) {
  if (node.wincoreHtml !== html) node.innerHTML = node.wincoreHtml = html;
}

// Return the header of a frame, with each [offset, length] pair replaced by that slice of the values.
function decodeFrame(bytes) {
  const { buffer } = bytes.slice();
  const length = new DataView(buffer).getUint32(0, true);
  const frame = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, length)));
  const values = new Float32Array(buffer, 4 + length);
  for (const owner of [...frame.panels.flatMap((panel) => panel.traces), frame.epochScale ?? {}]) {
    for (const name of ["x", "y", "top", "steps", "epochs"]) {
      if (owner[name]) owner[name] = values.subarray(owner[name][0], owner[name][0] + owner[name][1]);
    }
  }
  return frame;
}

// Return the x range of a plotly relayout event, or null if it sets none.
function getChangedRange(change) {
  const range = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
  return range.includes(undefined) ? null : range;
}

class DashboardView {
  constructor(Plotly, root, token) {
    Object.assign(this, { Plotly, root, zoom: {}, nextDrawMs: 0, panels: new Map(), buttons: new Map() });
    root.replaceChildren();
    this.header = appendElement(root, "div", "");
    this.mainGrid = appendElement(root, "div", "wc-grid");
    const toolbar = appendElement(root, "div", "wc-toolbar");
    this.tabs = Object.assign(appendElement(toolbar, "div", "wc-tabs"), { role: "tablist" });
    this.addChartControls(appendElement(toolbar, "div", "wc-chart-controls"));
    this.body = appendElement(root, "div", "wc-body");
    this.tabGrid = appendElement(root, "div", "wc-grid");
    this.detailLoader = new DetailLoader(token, (detail) => {
      this.detail = detail;
      this.scheduleDraw();
    });
    this.observer = new ResizeObserver(() => root.clientWidth !== this.width && this.scheduleDraw());
    this.observer.observe(root);
  }

  addChartControls(parent) {
    const addButton = (textContent, onclick) => Object.assign(appendElement(parent, "button", ""), { textContent, onclick, hidden: true });
    this.resetButton = addButton("Reset zoom", () => Object.keys(this.zoom).forEach((unit) => this.setZoom(unit, null)));
    this.unitButtons = ["Steps", "Epochs"].map((label, index) => addButton(label, () => {
      this.showsEpochs = index === 1;
      this.scheduleDraw();
    }));
  }

  update(bytes) {
    const lastStep = this.frame && computeSharedRange(this.frame.panels, "step")[1];
    this.frame = decodeFrame(bytes);
    if (this.zoom.step?.[1] > 0.98 * lastStep) this.requestDetail();  // the range may have gained steps
    // The browser often shares its cores with the training, so drawing is throttled to a fraction of the time.
    setHtml(this.header, this.frame.head);
    clearTimeout(this.timer);
    const isNew = this.frame.panels.some((panel) => !panel.tab && !this.panels.has(panel.id));
    // A pending `zoomTimer` draws this frame too, and an earlier draw would delay the zoom.
    this.timer = setTimeout(() => this.zoomTimer || this.scheduleDraw(), isNew ? 0 : this.nextDrawMs - performance.now());
  }

  setZoom(unit, range) {
    if (range?.every((limit, i) => limit === this.zoom[unit]?.[i])) return;
    this.zoom[unit] = range;
    if (unit === "step") {
      this.detail = null;
      this.detailLoader.cancelRequest();
    }
    // Detail usually arrives within the timeout, which saves drawing the overview first.
    const isDetailExpected = unit === "step" && this.requestDetail();
    this.delayDraw(isDetailExpected ? DETAIL_TIMEOUT_MS : 0);
  }

  // Draw after `delayMs`, unless something else has caused a draw by then.
  delayDraw(delayMs) {
    clearTimeout(this.zoomTimer);
    this.zoomTimer = setTimeout(() => this.scheduleDraw(), delayMs);
  }

  // Request the zoomed range of every table that a visible panel draws, and return whether there is any.
  requestDetail() {
    const sources = this.listVisiblePanels().flatMap((panel) => panel.traces.map((trace) => trace.source).filter(Boolean));
    const tables = new Map(sources.map(({ kind, key }) => [getTableName([kind, key]), [kind, key]]));
    if (!this.zoom.step || !tables.size) return false;
    this.detailLoader.requestRange([...tables.values()], this.zoom.step);
    return true;
  }

  listVisiblePanels() {
    return this.frame.panels.filter((panel) => !panel.tab || panel.tab === this.tab);
  }

  // A hidden page gets no animation frames, so it uses no CPU time for drawing.
  scheduleDraw() {
    this.animationRequest ??= requestAnimationFrame(() => {
      this.animationRequest = null;
      if (this.frame && !this.isDragging) this.draw();
    });
  }

  draw() {
    const { frame } = this;
    this.width = this.root.clientWidth;
    setHtml(this.header, frame.head);
    clearTimeout(this.zoomTimer);
    this.zoomTimer = null;
    this.drawTabs();
    this.drawChartControls();
    const visiblePanels = this.listVisiblePanels();
    const panelKey = visiblePanels.map((panel) => panel.id + panel.tab).join();
    if (panelKey !== this.panelKey) {
      this.panelKey = panelKey;
      this.clearPanels();
      for (const panel of visiblePanels) this.addPanel(panel);
    }
    if (!this.width) return;
    const [red, green, blue] = getComputedStyle(this.root).color.match(/[\d.]+/g).map(Number);
    const startMs = performance.now();
    const draggedPanel = visiblePanels.find((panel) => panel.id === this.draggedPanelId);
    this.draggedPanelId = null;
    for (const panel of draggedPanel ? [draggedPanel] : visiblePanels) this.drawPanel(panel, red + green + blue > 384);
    if (draggedPanel) this.delayDraw(0);  // the others follow once the browser has painted it
    this.nextDrawMs = startMs + Math.min((performance.now() - startMs) / MAX_DRAW_TIME_FRACTION, MAX_DRAW_DELAY_MS);
    if (visiblePanels.length) this.onDrawn?.();
  }

  drawChartControls() {
    this.resetButton.hidden = !Object.values(this.zoom).some(Boolean);
    this.unitButtons.forEach((button, index) => {
      button.hidden = !this.frame.epochScale;
      button.ariaPressed = (index === 1) === Boolean(this.showsEpochs);
    });
  }

  selectTab(name) {
    this.selectedTab = name;
    this.draw();
    this.nextDrawMs = 0;  // the tab's content may arrive with the next frame
    this.requestDetail();
    this.onTabSelected?.();
  }

  drawTabs() {
    const { tabs, counts = { Issues: this.frame.issues } } = this.frame;  // a saved frame may have no counts
    this.tab = this.selectedTab in tabs ? this.selectedTab : Object.keys(tabs)[0];
    for (const [name, button] of this.buttons) button.hidden = !(name in tabs);
    Object.keys(tabs).forEach((name, index) => {
      if (!this.buttons.has(name)) {
        const onclick = () => this.selectTab(name);
        this.buttons.set(name, Object.assign(appendElement(this.tabs, "button", ""), { role: "tab", onclick }));
      }
      const button = this.buttons.get(name);
      const label = counts[name] ? `${name} (${counts[name]})` : name;
      if (button.textContent !== label) button.textContent = label;
      button.ariaSelected = name === this.tab;
      button.style.order = index;
    });
    this.body.dataset.tab = this.tab;
    setHtml(this.body, tabs[this.tab] ?? "");
  }

  addPanel(panel) {
    const container = appendElement(panel.tab ? this.tabGrid : this.mainGrid, "div", "wc-panel");
    container.dataset.panel = panel.id;
    const view = { container, caption: appendElement(container, "div", "wc-caption"), plot: appendElement(container, "div", "wc-plot") };
    view.plot.addEventListener("pointerdown", () => {  // a redraw would cancel the drag
      this.isDragging = true;
      this.draggedPanelId = panel.id;
      view.draggedRange = null;
      const drag = new AbortController();
      const endDrag = ({ type }) => {
        drag.abort();
        this.isDragging = false;
        this.delayDraw(DETAIL_TIMEOUT_MS);  // a zoom may follow
        // The detail then loads while plotly, which reports the range only afterwards, redraws the old points.
        if (type === "pointerup" && view.draggedRange) this.setZoom(panel.x, view.draggedRange);
      };
      for (const type of ["pointerup", "pointercancel"]) addEventListener(type, endDrag, { signal: drag.signal });
    }, true);
    this.panels.set(panel.id, view);
  }

  drawPanel(panel, isDark) {
    const view = this.panels.get(panel.id);
    const { caption, plot } = view;
    const zoom = this.zoom[panel.x];
    const detail = zoom && panel.x === "step" && this.detail;
    const inputs = [panel, zoom, detail, this.showsEpochs, plot.clientWidth, isDark];
    if (view.drawnInputs?.every((input, i) => input === inputs[i])) return;
    view.drawnInputs = inputs;
    caption.replaceChildren();
    appendElement(caption, "b", "").textContent = panel.title;
    const allTraces = detail ? applyDetail(panel.traces, detail, zoom) : panel.traces;
    let shownPanel = { ...panel, traces: allTraces.filter((trace) => trace.kind !== "bar" || trace.y.some(Boolean)) };
    if (zoom) shownPanel = separateLossAxes(shownPanel, zoom);
    for (const [name, color, kind] of listLegendEntries(shownPanel, zoom)) {
      Object.assign(appendElement(caption, "span", `wc-key wc-${kind}`), { textContent: name }).style.setProperty("--key", color);
    }
    const figure = buildFigure(shownPanel, {
      range: [...(zoom ?? computeSharedRange(this.frame.panels, panel.x))], isZoomed: Boolean(zoom),
      epochScale: this.showsEpochs && this.frame.epochScale, width: plot.clientWidth, isDark,
    });
    const isNew = !plot.on;
    plot.style.height = `${figure.layout.height}px`;
    this.Plotly.react(plot, figure);
    if (isNew) {
      plot.on("plotly_relayout", (change) => {
        view.drawnInputs = null;  // plotly has changed the range itself
        this.setZoom(panel.x, getChangedRange(change));
      });
      plot.on("plotly_relayouting", (change) => { view.draggedRange = getChangedRange(change); });
    }
  }

  clearPanels() {
    for (const { container, plot } of this.panels.values()) {
      this.Plotly.purge(plot);
      container.remove();
    }
    this.panels.clear();
  }

  dispose() {
    this.frame = null;
    this.observer.disconnect();
    this.detailLoader.dispose();
    this.clearPanels();
  }
}

// Import plotly from gzipped bytes, and leave window.Plotly as it was: this copy lacks most trace types.
async function loadPlotly(gzipped) {
  const source = await new Response(new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"))).blob();
  const url = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  const previousPlotly = window.Plotly;
  await import(url);
  const loadedPlotly = window.Plotly;
  if (previousPlotly) window.Plotly = previousPlotly;
  else delete window.Plotly;
  URL.revokeObjectURL(url);
  return loadedPlotly;
}

// Load plotly, then draw every output that is pushed to window.wincoreCards, before or after this call.
// A live widget pushes a callback, and a finished dashboard pushes [parent element, class name, frame].
// Saved notebooks contain such pushes, so the queue's name and the frame format must stay compatible.
async function startDashboards(gzippedPlotly) {
  if (window.wincoreStarted) return;
  window.wincoreStarted = true;
  const Plotly = await loadPlotly(gzippedPlotly);
  const handleRequest = (request) => {
    if (typeof request === "function") return request((root, token) => new DashboardView(Plotly, root, token));
    const [parent, className, frame] = request;
    const root = (parent ?? document.querySelector(`.${className}`))?.querySelector(".wc-card");
    if (!root) return;
    const view = new DashboardView(Plotly, root, className.replace("wc-", ""));
    view.update(decodeBase64(frame));
    view.draw();
  };
  const pendingRequests = window.wincoreCards ?? [];
  window.wincoreCards = { push: handleRequest };
  pendingRequests.forEach(handleRequest);
}
