"""Tests of the live dashboard in real JupyterLab."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=window.hacked=1>$a_b$"
SETUP = f"""
%load_ext wincore_nb
import itertools, time, torch
from torch.utils.data import DataLoader
torch.set_num_threads(1)
model = torch.nn.ModuleDict({{{MARKUP.replace(".", "_")!r}: torch.nn.Linear(4, 4)}})
(layer,) = model.values()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(torch.randn(10**5, 4), 2, collate_fn=lambda rows: time.sleep(0.02) or torch.stack(rows))
step_count = 0
"""
LONG_TRAINING = f"""%%watch --as run --name "{MARKUP}"
print("before the loop")
for x in loader:
    loss = layer(x).square().mean()
    loss.backward(); optimizer.step(); optimizer.zero_grad()
    run.log({{{MARKUP!r}: loss}})
    step_count += 1
"""
PRINT_STATE = """import sys
print(run.state, step_count == len(run.to_frame()), layer.weight.grad, sys.getswitchinterval())"""
LAST_STEP_JS = "(plot) => plot?.data?.[0].x.at(-1) ?? 0"
STEP_COUNT_SELECTOR = ".wc-figures span:has-text('steps') b"
X_RANGE_JS = "(plot) => plot.layout.xaxis.range"


def get_plot(scope, name):
    return scope.locator(f"[data-panel={name}] .wc-plot")


def wait_for_new_points(page, chart):
    expect(chart.locator(".scatterlayer .trace").first).to_be_attached()
    step = chart.evaluate(LAST_STEP_JS)
    # A frame that adds a panel replaces every plot element, so each poll queries the card again.
    card = chart.locator("xpath=ancestor::*[contains(@class, 'wc-card')][1]").element_handle()
    page.wait_for_function(
        f"([card, step]) => ({LAST_STEP_JS})(card.querySelector('[data-panel=loss] .wc-plot')) > step + 5",
        arg=[card, step],
    )


def drag_to_zoom(page, chart):
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + 0.3 * box["width"], y)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], y, steps=5)
    page.mouse.up()


def zoom_to_range(chart, low, high):
    """Zoom as a drag between two exact steps would."""
    change = {"xaxis.range[0]": low, "xaxis.range[1]": high}
    chart.evaluate("(plot, change) => { plot.emit('plotly_relayout', change) }", change)


def assert_zoom_shows_every_step(chart, low, high):
    """Zoom, wait until the first trace has every step in and beside the range, and return its values."""
    zoom_to_range(chart, low, high)
    chart.page.wait_for_function(
        "([plot, steps]) => plot.data[0].x.join() === steps.join()",
        arg=[chart.element_handle(), list(range(low - 1, high + 2))],
    )
    return chart.evaluate("(plot) => plot.data[0].y")


@pytest.mark.slow
def test_live_dashboard_pauses_stops_saves_and_reopens(lab, browser):
    lab.write_notebook("live.ipynb", SETUP, LONG_TRAINING, PRINT_STATE)
    notebook = lab.open_notebook(browser, "live.ipynb")
    page, output, external_requests = notebook.page, notebook.get_output(1), []
    page.on(
        "request",
        lambda request: (
            re.match(r"blob:|data:|http://127\.", request.url) or external_requests.append(request)
        ),
    )
    notebook.run_cell(0)
    notebook.start_cell(1)

    wait_for_new_points(page, get_plot(output, "loss"))
    expect(output.locator(".wc-live .wc-verdict").last).to_contain_text("Input-bound")
    expect(output.locator(".wc-card:visible")).to_have_count(1)
    tab_texts = {
        "Checks": "passed",
        "Config": "optimizer.name",
        "Layers": "<img src=x",
        "Metrics": "<img src=x",
    }
    for tab, text in tab_texts.items():
        output.get_by_role("tab", name=tab).click()
        expect(output.locator(".wc-live .wc-toolbar ~ div", has_text=text).first).to_be_visible()

    output.get_by_role("button", name="Pause").click()
    expect(output.locator(".wc-live .wc-state")).to_have_text("paused")
    page.wait_for_timeout(1500)
    steps = output.locator(STEP_COUNT_SELECTOR).first
    paused_step = steps.inner_text()
    page.wait_for_timeout(2200)
    assert steps.inner_text() == paused_step
    output.get_by_role("button", name="Resume").click()
    wait_for_new_points(page, get_plot(output, "loss"))

    output.get_by_role("button", name="Stop").click()
    notebook.wait_for_cell()
    expect(output.locator(".wc-state")).to_have_text("stopped")
    notebook.run_cell(2)
    expect(notebook.get_output(2)).to_contain_text("stopped True None")
    expect(output).to_contain_text("before the loop")

    full_range = get_plot(output, "time").evaluate(X_RANGE_JS)
    drag_to_zoom(page, get_plot(output, "loss"))
    zoomed = get_plot(output, "loss").evaluate(X_RANGE_JS)
    assert zoomed != full_range
    page.wait_for_function(
        f"([plot, range]) => ({X_RANGE_JS})(plot).join() === range.join()",
        arg=[get_plot(output, "time").element_handle(), zoomed],
    )
    assert_zoom_shows_every_step(get_plot(output, "loss"), 10, 20)
    get_plot(output, "loss").locator(".nsewdrag").hover()
    expect(get_plot(output, "loss").locator(".hoverlayer")).to_contain_text(re.compile(r"step 15.*loss"))
    assert (page.evaluate("window.hacked"), notebook.errors, external_requests) == (None, [], [])
    notebook.save()
    notebook.close()

    saved = notebook.path.read_text("utf-8")
    assert len(saved) < 200_000 and "widget-view" not in saved and "No such comm" not in saved
    reopened = lab.open_notebook(browser, "live.ipynb", color_scheme="dark")
    expect(reopened.get_output(1).locator(".wc-verdict").last).to_contain_text("Input-bound")
    images = reopened.get_output(1).locator(".wc-panel img")
    expect(images).to_have_count(5)  # one is the metric's
    expect(reopened.get_output(1)).to_contain_text("Snapshot taken")
    assert images.first.evaluate("(img) => img.decode().then(() => img.clientHeight)") > 100
    reopened.close()

    changed = nbformat.reads(saved, 4)
    changed.cells[2].source += " "  # invalidates the notebook's trust signature
    nbformat.write(changed, lab.directory / "untrusted.ipynb")
    untrusted = lab.open_notebook(browser, "untrusted.ipynb")
    expect(untrusted.get_output(1)).to_contain_text(
        re.compile("Input-bound.*warning.*dataloader_bottleneck", re.S)
    )
    assert (
        untrusted.get_output(1).locator("img").first.evaluate("(img) => img.decode().then(() => img.width)")
    )
    expect(untrusted.get_output(1).locator("style")).to_have_count(0)
    assert untrusted.page.evaluate("window.hacked") is None
    untrusted.close()


@pytest.mark.slow
def test_short_cells_interrupts_and_reruns_leave_no_widget(lab, browser):
    count = "import ipywidgets; print('open:', len(ipywidgets.widgets.widget._instances))"
    lab.write_notebook(
        "short.ipynb", SETUP, "%%watch\n6 * 7", LONG_TRAINING, count, f"%unload_ext wincore_nb\n{count}"
    )
    notebook = lab.open_notebook(browser, "short.ipynb")
    notebook.run_cell(0)
    notebook.run_cell(1)
    expect(notebook.get_output(1)).to_contain_text(re.compile("No training ran.*42", re.S))
    expect(get_plot(notebook.get_output(1), "host").locator(".main-svg").first).to_be_visible()
    notebook.start_cell(2)
    wait_for_new_points(notebook.page, get_plot(notebook.get_output(2), "loss"))
    notebook.execute_command("notebook:interrupt-kernel")
    expect(notebook.get_output(2)).to_contain_text(re.compile("interrupted.*KeyboardInterrupt", re.S))
    for _ in range(3):
        notebook.run_cell(1)
    notebook.run_cell(3)
    expect(notebook.get_output(3)).to_contain_text("open: 2")  # the page's invisible widget and its layout
    notebook.run_cell(4)
    expect(notebook.get_output(4)).to_contain_text("open: 0")
    notebook.close()


@pytest.mark.slow
def test_buttons_are_hidden_when_kernel_cannot_receive_clicks(lab, browser):
    older_kernel = """
from ipykernel.kernelbase import Kernel
del Kernel.shell_channel_thread_main
manager = get_ipython().kernel.shell_channel_thread.manager
manager.get_shell_channel_to_subshell_socket = (
    lambda _, to=manager.get_shell_channel_to_subshell_socket: to(None))
"""
    lab.write_notebook("no_clicks.ipynb", SETUP + older_kernel, LONG_TRAINING)
    notebook = lab.open_notebook(browser, "no_clicks.ipynb")
    notebook.run_cell(0)
    notebook.start_cell(1)
    for _ in range(2):
        wait_for_new_points(notebook.page, get_plot(notebook.get_output(1), "loss"))
    expect(notebook.get_output(1).locator(".wc-controls button")).to_have_count(0)
    notebook.close()


@pytest.mark.slow
def test_static_html_updates_without_anywidget(lab, browser):
    lab.write_notebook("plain.ipynb", SETUP + "import sys; sys.modules['anywidget'] = None", LONG_TRAINING)
    notebook = lab.open_notebook(browser, "plain.ipynb")
    notebook.run_cell(0)
    notebook.start_cell(1)
    expect(notebook.get_output(1).locator(".wc-panel img")).to_have_count(5)
    steps = notebook.get_output(1).locator(STEP_COUNT_SELECTOR)
    expect(steps).not_to_have_text(steps.inner_text())
    notebook.close()


@pytest.mark.slow
def test_dashboard_and_buttons_return_after_reload(lab, browser):
    lab.write_notebook("reload.ipynb", SETUP, LONG_TRAINING, PRINT_STATE)
    notebook = lab.open_notebook(browser, "reload.ipynb")
    page, cell = notebook.page, notebook.get_cell(1)
    notebook.run_cell(0)
    notebook.start_cell(1)
    expect(cell.get_by_role("button", name="Pause")).to_be_visible()
    notebook.save()
    cell.get_by_role("button", name="Pause").click()
    expect(cell.locator(".wc-live .wc-state")).to_have_text("paused")

    notebook.reload()
    cell.get_by_role("button", name="Resume").click()
    wait_for_new_points(page, get_plot(cell, "loss"))
    expect(cell.locator(".wc-card:visible")).to_have_count(1)
    assert_zoom_shows_every_step(get_plot(cell, "loss"), 2, 4)

    lab.write_notebook("reload.ipynb", SETUP, LONG_TRAINING, PRINT_STATE)  # as if it had never been saved
    notebook.reload()
    cell.get_by_role("button", name="Stop").click()
    expect(cell.locator(".wc-title .wc-state")).to_have_text("stopped")
    notebook.run_cell(2)
    expect(notebook.get_output(2)).to_contain_text("stopped True None 0.005")  # a zoom restores it
    assert notebook.errors == []
    notebook.close()


@pytest.mark.slow
def test_dashboard_survives_clear_output_and_stop_is_no_error(lab, browser):
    training = (
        LONG_TRAINING.replace("%%watch", "%watch on")
        + "    display(f'at {step_count}'); clear_output(wait=True)"
    )
    lab.write_notebook("clear.ipynb", SETUP + "from IPython.display import clear_output", training)
    notebook = lab.open_notebook(browser, "clear.ipynb")
    cell = notebook.get_cell(1)
    notebook.run_cell(0)
    notebook.start_cell(1)
    wait_for_new_points(notebook.page, get_plot(cell.locator(".wc-docked"), "loss"))
    cell.get_by_role("button", name="Stop").click()
    notebook.wait_for_cell()
    expect(cell.locator(".wc-docked")).to_have_count(0)
    expect(notebook.get_output(1).locator(".wc-title .wc-state")).to_have_text("stopped")
    expect(notebook.get_output(1)).to_contain_text(re.compile(r"'at \d+'"))
    notebook.save()
    outputs = nbformat.read(notebook.path, 4).cells[1].outputs
    assert [output.output_type for output in outputs] == ["display_data"] * 2 and notebook.errors == []
    notebook.close()
