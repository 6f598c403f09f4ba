"""The page in a real browser, with no network."""

import contextlib
import os
import pathlib
import re
import shutil

import numpy as np
import pandas as pd
import pytest

webdriver = pytest.importorskip("selenium.webdriver")

from selenium.webdriver.support.wait import WebDriverWait  # noqa: E402

NAME = "<b>x<script>"  # It must stay text in the charts too.
pytestmark = pytest.mark.skipif(not shutil.which("chromedriver"), reason="It needs chromedriver")


@contextlib.contextmanager
def open_page(path, width):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    flags = ["headless", "disable-gpu", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "host-resolver-rules=MAP * ~NOTFOUND"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as browser:
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get(pathlib.Path(path).resolve().as_uri())
        yield browser


@pytest.mark.parametrize("width", [1280, pytest.param(390, marks=pytest.mark.exhaustive)])
def test_a_chart_shows_values_zooms_and_hides_a_learner(command, width):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": pd.date_range("2024", periods=600), "x": rng.normal(size=600)})
    frame.assign(y=frame.x + rng.normal(size=600)).to_csv("d.csv", index=False)
    pathlib.Path("own.py").write_text(f"import optax\nlearners = lambda: {{{NAME!r}: optax.sgd}}")
    keys = {"data__path": "d.csv", "data__time": "t", "data__lags": 0, "window": 100}
    command("--config=own.py", learners=f"ogd,{NAME}", step_sizes=0.1, draw=True, **keys)

    with open_page("out/report.html", width) as browser:
        wait = WebDriverWait(browser, 30).until
        chart = browser.find_element("css selector", ".chart")
        entries = wait(lambda _: chart.find_elements("css selector", ".legend .traces"))
        (own,) = (entry for entry in entries if entry.text.startswith(NAME))

        def read(expression):
            return browser.execute_script(f"const chart = arguments[0]; return {expression}", chart)

        assert read("document.documentElement.scrollWidth") <= width
        marker = chart.find_element("css selector", ".scatterlayer .point")
        area = chart.find_element("css selector", ".nsewdrag")
        read("chart.scrollIntoView({block: 'center'})")
        webdriver.ActionChains(browser).move_to_element(marker).perform()
        label = wait(lambda _: chart.find_elements("css selector", ".hovertext"))[0]
        assert re.search(r"202\d.*, \d", label.text)

        before = read("chart.layout.xaxis.range")
        webdriver.ActionChains(browser).drag_and_drop_by_offset(area, 60, 0).perform()
        wait(lambda _: read("chart.layout.xaxis.range") != before)

        webdriver.ActionChains(browser).move_to_element(own).click().perform()
        wait(lambda _: "legendonly" in read("chart.data.map((trace) => trace.visible)"))
        hidden = read(
            "chart.data.filter((x) => x.visible == 'legendonly').map((x) => x.legendgroup)"
        )
        assert set(hidden) == {f"{NAME} (yours)"}
        assert read("performance.getEntriesByType('resource').length") == 0
        assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
