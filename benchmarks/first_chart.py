"""Measures, in real JupyterLab, the time of `%load_ext` and from running a watched cell to its charts."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from tests.browser.lab import launch_chromium, start_jupyter_lab

LOAD = """import time
started = time.perf_counter()
%load_ext wincore_nb
print(time.perf_counter() - started)"""
SETUP = """
import pathlib, torch
torch.set_num_threads(1)
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
TRAIN = """%%watch
while not pathlib.Path("stop").exists():
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
    time.sleep(0.02)  # as if waiting for a GPU
"""
RUN_AND_TIME = """(index) => new Promise((resolve) => {
    const notebook = jupyterapp.shell.currentWidget.content;
    const cell = notebook.widgets[index].node, elapsed = {};
    const interactive = ".wc-plot .scatterlayer";
    const charts = { static: ".wc-panel img, " + interactive, interactive };
    const started = performance.now();
    notebook.activeCellIndex = index;
    window.running = jupyterapp.commands.execute("notebook:run-cell");
    const poll = () => {
        for (const [name, selector] of Object.entries(charts))
            if (cell.querySelector(selector)) elapsed[name] ??= (performance.now() - started) / 1000;
        elapsed.interactive ? resolve(elapsed) : setTimeout(poll, 15);
    };
    poll();
})"""
# The cells before the first watch, which runs as soon as they end, as in "Run All".
ORDERS = {"%load_ext before torch": (LOAD, SETUP), "%load_ext just before": (SETUP, LOAD)}


def measure_notebook(lab, browser, name, order):
    """Yield the label and the seconds of each measurement in one new kernel."""
    lab.write_notebook(name, *ORDERS[order], TRAIN, TRAIN)
    notebook, stop_file = lab.open_notebook(browser, name), lab.directory / "stop"
    for index, source in enumerate(ORDERS[order]):
        started_s = time.perf_counter()
        notebook.run_cell(index)
        if source == LOAD:
            yield f"the cell of {order}, which sends plotly", time.perf_counter() - started_s
    for index, label in ((2, f"first watch, {order}"), (3, "later watches")):
        for chart, seconds in notebook.page.evaluate(RUN_AND_TIME, index).items():
            yield f"{label}, {chart} (target 1 s)", seconds
        stop_file.touch()
        notebook.wait_for_cell()
        stop_file.unlink()
    printed = notebook.get_output(ORDERS[order].index(LOAD)).locator("pre").inner_text()
    yield "%load_ext (target 0.1 s)", float(printed)
    notebook.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1, help="kernels for each order of the cells")
    repeat_count, results = parser.parse_args().repeats, {}
    with (
        tempfile.TemporaryDirectory() as directory,
        start_jupyter_lab(Path(directory)) as lab,
        launch_chromium() as browser,
    ):
        for index, order in enumerate([*ORDERS] * repeat_count):
            for label, seconds in measure_notebook(lab, browser, f"{index}.ipynb", order):
                results.setdefault(label, []).append(seconds)
    for name, values in sorted(results.items()):
        print(f"{name:64}{statistics.median(values):6.3f} s  ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
