"""The page in Chromium, and DOT in Graphviz. `make test-browser` runs these."""

import shutil
import subprocess
from itertools import combinations
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire._format.inspection.text import printable
from support.oracles import DESCRIBED, HOSTILE_NAME, hostile_message

pytestmark = pytest.mark.browser

ENTER = "\ue007"


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    programs = [shutil.which(name) for name in ("chromium", "chromedriver", "dot")]
    assert all(programs), "on Debian: apt-get install chromium chromium-driver graphviz"
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    # Containers run as root, where Chromium has no sandbox. It needs no host but its driver's.
    for option in (
        "headless",
        "no-sandbox",
        "disable-background-networking",
        "window-size=1280,900",
    ):
        options.add_argument(f"--{option}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path):
    def load(text):
        (tmp_path / "page.html").write_text(text)
        browser.get((tmp_path / "page.html").as_uri())

    yield load
    assert browser.get_log("browser") == []


def described(model, x):
    with gw.record(model, values=True) as record:
        output = model(x)
    output.square().sum().backward()
    return gw.describe(record)


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def search(browser, text):
    (field,) = find(browser, "#search")
    field.clear()
    field.send_keys(text, ENTER)
    return find(browser, "#details")[0].text


@pytest.mark.parametrize("name", ["resnet18", "decoder"])
def test_expanding_shows_every_op_and_none_overlap(browser, show, name):
    description = described(*(make() for make in DESCRIBED[name]))
    show(description.to_html())
    find(browser, "#expand")[0].click()
    boxes = browser.execute_script(
        "return [...document.querySelectorAll('.box[id^=o] > rect')]"
        ".map(box => box.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) == len(description.ops)
    for a, b in combinations(boxes, 2):
        assert any(
            a[low] >= b[high] or b[low] >= a[high]
            for low, high in [("left", "right"), ("top", "bottom")]
        )
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_opening_selecting_and_finding(browser, show):
    description = described(*(make() for make in DESCRIBED["resnet18"]))
    show(description.to_html())
    block, conv = (f"#m{description[name].index}" for name in ("layer1.0", "layer1.0.conv1"))
    assert "after layer1" in find(browser, "#details")[0].text
    for count in (1, 0):
        find(browser, f"{block} > .toggle")[0].click()
        assert len(find(browser, conv)) == count
    find(browser, block)[0].send_keys(" ")
    find(browser, f"{conv} > .under")[0].click()
    text = find(browser, "#details")[0].text
    assert all(
        part in text
        for part in ("layer1.0.conv1.weight", "2\u00d74\u00d716\u00d716", "kernel_size")
    )
    assert (
        len(find(browser, ".histogram.activation rect"))
        == len(find(browser, ".histogram.gradient rect"))
        == 32
    )

    assert "layer4.1.relu#2\nReLU" in search(browser, "layer4.1.relu#2")
    assert find(browser, ".selected")[0].get_attribute("aria-label") == "layer4.1.relu#2"
    before = find(browser, conv)[0].get_attribute("style")
    find(browser, "#colour option:last-child")[0].click()
    assert find(browser, conv)[0].get_attribute("style") != before
    find(browser, "#collapse")[0].click()
    assert find(browser, block) == []

    find(browser, "button.back")[0].click()
    find(browser, ".profile.gradient rect:last-child")[0].click()
    assert find(browser, ".selected")[0].get_attribute("aria-label") == "fc"


def test_a_finding_leads_to_its_op(browser, show):
    model = nn.Sequential(nn.Tanh(), nn.Threshold(2, float("nan")), nn.Linear(2, 2))
    show(described(model, torch.ones(1, 2)).to_html())
    find(browser, "#details button.alarm")[0].click()
    assert find(browser, ".selected.flagged")[0].get_attribute("aria-label") == "threshold"


def test_the_charts_show_the_layers_that_are_not_finite(browser, show):
    model = nn.Sequential(
        nn.Linear(2, 2), nn.Tanh(), nn.Threshold(2, float("nan")), nn.Linear(2, 2)
    )
    show(described(model, torch.randn(3, 2)).to_html())
    bars = find(browser, ".profile.activation rect")
    assert [bar.get_attribute("class") == "spoiled" for bar in bars] == [False, False, True, True]
    assert len(find(browser, ".profile.gradient .spoiled")) == 2
    bars[2].click()
    assert find(browser, ".selected")[0].get_attribute("aria-label") == "2"


def test_the_graph_fits_the_window_and_names_its_input(browser, show):
    show(described(*(make() for make in DESCRIBED["resnet18"])).to_html())
    assert find(browser, "#v0")[0].get_attribute("aria-label") == "input"
    assert "Inputs\ninput" in find(browser, "#details")[0].text
    find(browser, "#expand")[0].click()
    overflows = (
        "const view = document.getElementById('view'); return view.scrollHeight > view.clientHeight"
    )
    for expected in (False, True, False):
        find(browser, "#fit")[0].click()
        assert browser.execute_script(overflows) == expected


def test_names_stay_text_in_a_page(browser, show):
    show(gw.describe(hostile_message()).to_html())
    search(browser, "onerror")
    assert find(browser, "#details h2")[0].get_property("textContent") == HOSTILE_NAME
    assert (len(find(browser, "img")), len(find(browser, "script"))) == (0, 2)


def test_a_notebook_frame_and_sources_without_modules(browser, show):
    x = torch.ones(2, requires_grad=True)
    for source, count in [(x.sin().cos(), 4), (x, 1), (gw.dumps([x, x + 1], graph=False), 2)]:
        show(gw.describe(source)._repr_html_())
        browser.switch_to.frame(0)
        assert len(find(browser, ".box")) == count


@pytest.mark.parametrize("options", [{}, {"ops": True}])
def test_names_stay_text_in_dot(options):
    source = gw.describe(hostile_message()).to_dot(**options)
    drawing = ElementTree.fromstring(
        subprocess.check_output(["dot", "-Tsvg"], input=source.encode())
    )
    texts = [element.text for element in drawing.iter("{http://www.w3.org/2000/svg}text")]
    assert f"{printable(HOSTILE_NAME)}: {printable(HOSTILE_NAME)}" in texts
