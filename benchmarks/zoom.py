"""Times zooming a long run in Chromium, from releasing the mouse until the detail is painted.

The run is watched in real JupyterLab while its loop keeps the kernel busy, then opened as an HTML report.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from tests.browser.lab import launch_chromium, start_jupyter_lab

SETUP = """%load_ext wincore_nb
import sys; sys.path.insert(0, {root!r})
import pathlib, torch, wincore_nb as wc
from benchmarks.opening import append_generated_steps
from wincore_nb.io.checkpoints.training_position import TrainingPosition, store_restored_position
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64))
optimizer, step_count = torch.optim.SGD(model.parameters(), 0.01), {step_count}
store_restored_position([optimizer], TrainingPosition(step_count, None), is_latest=True)
"""
# The generated rows stand for hours of training, after which a real loop continues the run.
TRAIN = """%%watch --as run
append_generated_steps(run._writer, step_count)
print("training")
loader = torch.utils.data.DataLoader(torch.randn(4096, 64), 64)
while not pathlib.Path("stop").exists():
    python_iterations = 300_000 * pathlib.Path("python").exists()
    for x in loader:
        for _ in range(python_iterations):  # holds the GIL, as a tokenizer or a simulator in Python does
            pass
        (model(x) - x).square().mean().backward()
        optimizer.step(); optimizer.zero_grad()
"""
# Detail has at most one point on each side of the range, while the overview covers the whole run.
TIME_NEXT_ZOOM = """(plot) => { window.zoomResult = new Promise((resolve) => {
    addEventListener("pointerup", async ({ timeStamp }) => {
        const waitForPoll = () => new Promise((done) => setTimeout(done, 2));
        const measurePaint = () => new Promise((done) => {
            requestAnimationFrame(() => setTimeout(() => done(performance.now() - timeStamp)));
        });
        const previousX = plot.data[0].x;
        const hasDetail = () => {
            const [low, high] = plot.layout.xaxis.range, { x } = plot.data[0];
            return !(x[1] === previousX[1] || x[2] < low || x.at(-3) > high);
        };
        const stepPlots = [...plot.closest(".wc-card").querySelectorAll(".wc-plot")]
            .filter((each) => !each.layout.xaxis.ticksuffix);
        // The card draws in an animation frame, so the next task follows that frame's paint.
        const draggedPaint = new Promise((done) => plot.on("plotly_react", function handleDraw() {
            if (!hasDetail()) return;
            plot.removeListener("plotly_react", handleDraw);
            setTimeout(() => done(performance.now() - timeStamp));
        }));
        let staleData;
        do {
            staleData = stepPlots.map((each) => each.data);
            await waitForPoll();
        } while (!hasDetail());
        while (stepPlots.some((each, i) => each.data === staleData[i])) await waitForPoll();
        const [low, high] = plot.layout.xaxis.range;
        resolve(Promise.all([high - low, draggedPaint, measurePaint()]));
    }, { once: true, capture: true });
}) }"""
DRAG_FRACTION = 0.05
MIN_VISIBLE_STEPS = 100


def measure_drag(page, chart):
    """Drag across a part of `chart`, and measure the zoom.

    Returns:
        The visible step count, and the milliseconds until `chart` and until all charts are painted.
    """
    box = chart.locator(".nsewdrag").first.bounding_box()
    x, y = box["x"] + 0.4 * box["width"], box["y"] + box["height"] / 2
    chart.evaluate(TIME_NEXT_ZOOM)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + DRAG_FRACTION * box["width"], y, steps=3)
    page.wait_for_timeout(200)
    page.mouse.up()
    return page.evaluate("window.zoomResult")


def format_times(times_ms):
    return f"{statistics.median(times_ms):4.0f} ms ({min(times_ms):.0f} to {max(times_ms):.0f})"


def print_zoom_times(label, page, card, repeat_count):
    """Zoom in from the whole run to under `MIN_VISIBLE_STEPS`, `repeat_count` times."""
    chart, sequences = card.locator("[data-panel=loss] .wc-plot"), []
    chart.scroll_into_view_if_needed()
    for _ in range(repeat_count):
        sequences.append(drags := [])
        while not drags or drags[-1][0] > MIN_VISIBLE_STEPS:
            page.wait_for_timeout(700)  # two quick drags would count as a double click
            drags.append(measure_drag(page, chart))
        card.get_by_role("button", name="Reset zoom").click()
    for drags in zip(*sequences, strict=False):
        step_counts, dragged_ms, all_ms = zip(*drags, strict=True)
        summary = f"dragged chart {format_times(dragged_ms)}, all charts {format_times(all_ms)}"
        print(f"{label}, to {step_counts[0]:>9,.0f} steps (target 200 ms): {summary}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10**7, help="the length of the run")
    parser.add_argument("--repeats", type=int, default=5, help="zooms to each range")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        start_jupyter_lab(Path(directory)) as lab,
        launch_chromium() as browser,
    ):
        setup = SETUP.format(root=str(Path(__file__).parents[1]), step_count=options.steps)
        lab.write_notebook("zoom.ipynb", setup, TRAIN, "wc.report(run, 'report.html')")
        notebook = lab.open_notebook(browser, "zoom.ipynb")
        page, output = notebook.page, notebook.get_output(1)
        notebook.run_cell(0)
        notebook.start_cell(1)
        output.locator("pre", has_text="training").wait_for(timeout=600_000)
        page.wait_for_timeout(3000)
        print_zoom_times("live", page, output, options.repeats)
        (lab.directory / "python").touch()
        print_zoom_times("live, Python-bound loop", page, output, options.repeats)
        (lab.directory / "stop").touch()
        notebook.wait_for_cell()
        notebook.run_cell(2)
        notebook.close()
        page = browser.new_page()
        page.goto((lab.directory / "report.html").as_uri())
        print_zoom_times("report", page, page, options.repeats)


if __name__ == "__main__":
    main()
