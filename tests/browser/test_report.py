"""Tests of the HTML report in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

import wincore_nb as wc
from tests.browser.test_dashboard import assert_zoom_shows_every_step, drag_to_zoom, get_plot, zoom_to_range
from tests.training import create_finished_run, create_step_rows
from tests.views.test_dashboard import create_metric_rows, create_validated_run
from wincore_nb.record import Rows, TableSchema

MARKUP = "</script></title><script>hacked=1</script><a href=x> val loss</a>"


@pytest.mark.slow
def test_report_is_interactive_offline_and_escapes_names(browser, tmp_path):
    loss = np.linspace(2, 1, 5000)
    loss[4000] = np.nan
    metric = create_metric_rows(MARKUP, [2500], [1.5])
    layers = Rows(TableSchema("layers", "SGD", ("step", "<a href=x>layer</a>")), np.array([[0.0, 1], [1, 2]]))
    file = wc.report(
        create_finished_run([create_step_rows(0, 5000, loss=loss), metric, layers], MARKUP),
        tmp_path / "é run.html",
    )

    page, errors = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.goto(file.as_uri())
    expect(page.locator(".wc-verdict").first).to_contain_text("NaN at step 4,000")
    page.locator("[data-panel=loss] .nsewdrag").hover()
    expect(page.locator("[data-panel=loss] .hoverlayer")).to_contain_text("</script>")
    page.get_by_role("tab", name="Layers").click()
    expect(page.locator("[data-panel=layers] .ytick")).to_have_text("<a href=x>layer</a>")
    expect(page.locator("[data-panel=layers] .heatmaplayer image")).to_have_count(1)
    expect(page.locator(".barlayer .point").first).to_be_attached()
    assert (page.title(), page.evaluate("window.hacked"), errors) == (MARKUP, None, [])
    expect(page.locator("a")).to_have_count(0)
    page.context.close()


@pytest.mark.slow
def test_report_zooms_to_single_steps_and_has_epoch_axis(browser, tmp_path):
    loss = np.linspace(2, 0.1, 150_000) + 0.01 * np.random.default_rng(0).random(150_000)
    run = create_validated_run(loss, [1.5, 0.8, 1.1, 1.3, 1.9], epoch_steps=30_000)
    page, errors = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.goto(wc.report(run, tmp_path / "run.html").as_uri())
    chart = get_plot(page, "loss")
    expect(page.locator("[data-panel=loss] .wc-best")).to_have_text("best 0.8, epoch 1")

    for low in (25, 16_650, 149_900):  # the second range spans two tiles
        values = assert_zoom_shows_every_step(chart, low, low + 50)
        np.testing.assert_allclose(values, loss[low - 1 : low + 52], rtol=2e-5)
        if low == 25:  # the range has no validation point, so the y axis fits the training loss
            assert 1.95 < chart.evaluate("(plot) => plot.layout.yaxis.range[0]") < min(values)
    values = assert_zoom_shows_every_step(chart, 100_000, 100_050)  # the validation line crosses the range
    low, high = chart.evaluate("(plot) => plot.layout.yaxis.range")
    assert max(values) - min(values) > 0.8 * (high - low)
    assert chart.evaluate("(plot) => plot.layout.yaxis2.range") == pytest.approx([1.1667, 1.1670], abs=1e-3)
    expect(page.locator("[data-panel=loss] .wc-caption")).to_contain_text("val_loss (right axis)")
    page.wait_for_function(
        "(plot) => plot.data[0].x[0] === 99_999 && plot.data[0].x.length === 53",
        arg=get_plot(page, "time").element_handle(),
    )
    zoom_to_range(chart, 10_000, 140_000)
    page.wait_for_function("(plot) => plot.data[0].x[0] < 11_000", arg=chart.element_handle())
    assert 300 <= chart.evaluate("(plot) => plot.data[0].x.length") <= 2048

    page.get_by_role("button", name="Reset zoom").click()
    page.get_by_role("button", name="Epochs").click()
    expect(chart.locator(".xtick")).to_have_text(["epoch 0", "1", "2", "3", "4"])
    assert errors == []
    page.context.close()


@pytest.mark.slow
def test_zoom_redraws_dragged_chart_first_and_then_the_others(browser, tmp_path):
    run = create_finished_run([create_step_rows(0, 5000, loss=np.linspace(2, 1, 5000), lr=0.001)])
    page = browser.new_page()
    page.goto(wc.report(run, tmp_path / "run.html").as_uri())
    expect(get_plot(page, "time").locator(".barlayer .point").first).to_be_attached()
    page.evaluate("""() => {
        window.redrawnIds = new Set();
        for (const plot of document.querySelectorAll(".wc-plot")) {
            plot.on("plotly_react", () => redrawnIds.add(plot.parentNode.dataset.panel));
        }
    }""")
    drag_to_zoom(page, get_plot(page, "time"))
    page.wait_for_function("['loss', 'gradients', 'time'].every((id) => redrawnIds.has(id))")
    assert page.evaluate("[...redrawnIds][0]") == "time"
    page.close()


@pytest.mark.slow
def test_axis_of_constant_series_shows_its_value(browser, tmp_path):
    run = create_finished_run([create_step_rows(0, 50, loss=1.0, lr=0.001)])
    page = browser.new_page()
    page.goto(wc.report(run, tmp_path / "run.html").as_uri())
    chart = get_plot(page, "gradients")
    expect(chart.locator(".scatterlayer .trace")).to_have_count(1)
    low, high = chart.evaluate("(plot) => plot.layout.yaxis.range")
    assert 0 <= low < 0.001 < high < 0.002
    page.close()


@pytest.mark.slow
def test_zoom_between_gradient_samples_keeps_their_scale_and_omits_hidden_legend_entries(browser, tmp_path):
    norms = np.where(np.arange(20_000) % 2000 == 0, 0.002, np.nan)
    metric = create_metric_rows("val_loss", [100, 10_000, 19_000], [1.0, 1.2, 1.4])
    run = create_finished_run([create_step_rows(0, 20_000, loss=1.0, grad_norm=norms, lr=0.1), metric])
    page = browser.new_page()
    page.goto(wc.report(run, tmp_path / "run.html").as_uri())
    expect(page.locator("[data-panel=loss] .wc-best")).to_have_count(1)
    assert_zoom_shows_every_step(get_plot(page, "loss"), 5000, 5050)
    expect(page.locator("[data-panel=loss] .wc-key")).to_have_text(["loss", "val_loss"])
    steps, (low, high) = get_plot(page, "gradients").evaluate("(p) => [p.data[0].x, p.layout.yaxis.range]")
    assert steps[0] < 5000 < 5050 < steps[-1] and 0.001 < low < 0.002 < high < 0.003
    page.close()
