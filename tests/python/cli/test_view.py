"""The page in headless Chromium, DOT, and notebooks."""

import html
import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cli_models import ODD_NAMES, net

import chromium
import fxx
import zoo
from fxx._viewer.outline import Outline
from fxx._viewer.page import page
from fxx._viewer.text import printable

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")

# Pairs of siblings that overlap, and boxes that stick out of their group, as they are drawn.
MISPLACED = """[...document.querySelectorAll(".box")].flatMap(element => {
  const rect = e => e.firstChild.getBoundingClientRect(), a = rect(element), wrong = [];
  for (let other = element.nextSibling; other; other = other.nextSibling) {
    const b = rect(other);
    if (a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)
      wrong.push([element.dataset.id, other.dataset.id]);
  }
  const group = element.parentNode.closest(".box"), g = group ? rect(group) : a;
  if (a.left < g.left || a.right > g.right || a.top < g.top || a.bottom > g.bottom)
    wrong.push(element.dataset.id);
  return wrong;
})"""
TITLES = """[...document.querySelectorAll(".box:not(.entry, .exit) > text:first-of-type")]"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (chromium.PROGRAM and shutil.which("dot")):
        pytest.skip("needs Chromium and Graphviz")
    instance = chromium.Chromium(tmp_path_factory.mktemp("profile"))
    yield instance
    instance.close()


@pytest.fixture
def view(browser, fxx_json):
    def open_page(target, *options):
        fxx_json("view", target, "-o", "ma page é.html", "--runs", 1, *options)
        browser.open(Path("ma page é.html").resolve())

    yield open_page
    assert browser.errors() == []


def titles(browser):
    return browser.evaluate(f"{TITLES}.map(text => text.textContent)")


def title(start):
    return f"{TITLES}.find(text => text.textContent.startsWith({json.dumps(start)}))"


def facts(browser):
    pair = "term => [term.textContent, term.nextSibling.textContent]"
    return dict(browser.evaluate(f"[...document.querySelectorAll('dt')].map({pair})"))


def search(browser, text):
    browser.click("document.getElementById('search')")
    browser.type(text)
    return browser.evaluate("document.querySelector('#matches h2').textContent")


def test_modules_unfold_and_fold_in_place(browser, view):
    view("models.py:net")
    folded = ["x", "▸ blocks.0  Block", "▸ blocks.1  Block", "head  Linear", "mul", "output"]
    assert titles(browser) == folded
    top = f"{title('▸ blocks.1')}.getBoundingClientRect().top"
    before = browser.evaluate(top)
    browser.click(title("▸ blocks.1"))
    assert titles(browser)[2:7] == [
        "▾ blocks.1  Block",
        "up  Linear",
        "relu",
        "down  Linear",
        "add",
    ]
    assert browser.evaluate(top.replace("25b8", "25be")) == pytest.approx(before, abs=1)
    browser.click(title("▾ blocks.1"))
    assert titles(browser) == folded
    browser.enter()
    assert "relu" in titles(browser)


def test_a_node_has_its_shape_line_and_time(browser, view):
    view("models.py:dynamic")
    assert search(browser, "BLOCKS.1.up") == "1 match"
    browser.enter()
    shown = facts(browser)
    assert (shown["Operator"], shown["Shape"]) == ("aten.linear.default", "f32[batch, 16]")
    line = int(shown["Source"].removeprefix("models.py:"))
    assert Path("models.py").read_text().splitlines()[line - 1].strip() == shown["Code"]
    assert shown["Time"].endswith("%)")
    browser.click("[...document.querySelectorAll('#details .link')].at(-1)")
    assert facts(browser)["Node"] == "relu_1"


def test_dragging_moves_and_buttons_zoom(browser, view):
    view("models.py:net")
    rect = f"{title('▸ blocks.0')}.getBoundingClientRect().toJSON()"
    before = browser.evaluate(rect)
    x, y = round(before["x"]) + 5, round(before["y"]) + 5
    browser.mouse("Moved", x, y, buttons=0)
    browser.mouse("Pressed", x, y)
    browser.mouse("Moved", x + 30, y + 40)
    browser.mouse("Released", x + 30, y + 40, buttons=0)
    after = browser.evaluate(rect)  # It is still folded, since a drag is no click.
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((30, 40), abs=1)
    browser.click("document.getElementById('larger')")
    assert browser.evaluate(rect)["width"] > 1.2 * before["width"]


def test_the_page_is_one_file_without_local_paths(browser, view, tmp_path):
    view(f"{tmp_path}/models.py:net")
    assert len(browser.seen("Network.requestWillBeSent")) == 1
    assert str(tmp_path) not in Path("ma page é.html").read_text()


def test_bodies_of_control_flow_are_groups(browser, view):
    view("models.py:flow")
    assert "▸ true_graph_0" in titles(browser)
    browser.click("document.getElementById('unfold')")
    assert {"layer  Linear", "cos", "tanh", "sin"} <= set(titles(browser))
    assert browser.evaluate(MISPLACED) == []


def test_names_stay_text_in_the_page(browser, view):
    view("models.py:odd_names")
    assert browser.evaluate("document.querySelector('h1').textContent") == "</title><b>Odd"
    for name in ODD_NAMES:
        browser.click(title(f"▸ {printable(name)}"))
        assert (facts(browser)["Module"], facts(browser)["Type"]) == (f"0.{name}", name)
    assert search(browser, "<img src=x") == "5 matches"
    assert browser.evaluate("document.querySelectorAll('img, b').length") == 0


@pytest.mark.filterwarnings("default")
def test_a_program_that_cannot_run_has_no_times(browser, fxx_command, tmp_path):
    (tmp_path / "failing.py").write_text(
        "import torch\ntarget = torch.nn.Embedding(2, 2), torch.tensor([5])"
    )
    code, _, err = fxx_command("view", "failing.py:target", "-o", "page.html")
    assert code == 0
    assert "the page has no times: IndexError" in err
    browser.open(tmp_path / "page.html")
    assert facts(browser) == {"Parameters": "4", "Nodes": "1"}


def test_llama(browser, tmp_path):
    case = zoo.MODELS["llama"]()
    outline = Outline(fxx.export.export(case.module, *case.inputs(1, 8)))
    (tmp_path / "llama.html").write_text(page(outline))
    browser.open(tmp_path / "llama.html")
    assert sum("LlamaDecoderLayer" in text for text in titles(browser)) == 32
    assert len(titles(browser)) < 100

    assert search(browser, "layers.17. scaled_dot") == "1 match"
    browser.evaluate("document.getElementById('search').value = ''")
    assert search(browser, "layers.17.self_attn.q_proj") == "1 match"
    browser.enter()
    centre = "(r => document.elementFromPoint(r.x + r.width / 2, r.y + r.height / 2))"
    chosen = "document.querySelector('.chosen > rect')"
    assert browser.evaluate(f"{centre}({chosen}.getBoundingClientRect()) === {chosen}")
    assert browser.evaluate(MISPLACED) == []

    browser.click("document.getElementById('unfold')")
    drawn = browser.evaluate("document.querySelectorAll('.operator').length")
    assert drawn == len(outline.of_kind("operator"))
    assert browser.evaluate(MISPLACED) == []
    assert browser.errors() == []


@needs_graphviz
def test_names_stay_text_in_dot(fxx_json):
    fxx_json("view", "models.py:odd_names", "-o", "graph.dot")
    svg = subprocess.run(["dot", "-Tsvg", "graph.dot"], capture_output=True, check=True).stdout
    elements = list(ElementTree.fromstring(svg).iter())
    assert {f"{printable(name)}: {printable(name)}" for name in ODD_NAMES} <= {
        element.text for element in elements
    }
    kinds = [element.get("class") for element in elements]
    assert (kinds.count("node"), kinds.count("edge"), kinds.count("cluster")) == (22, 26, 6)


def test_without_graphviz(fxx_command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    code, _, err = fxx_command("view", "models.py:net", "-o", "page.html")
    assert code == 3
    assert "apt install graphviz" in err
    assert not Path("page.html").exists()
    assert fxx_command("view", "models.py:net", "-o", "graph.dot").code == 0
    fallback = fxx.export.export(*net())._repr_html_()
    assert "aten.linear" in fallback
    assert "apt install graphviz" in fallback


def test_an_unknown_format(fxx_command):
    code, _, err = fxx_command("view", "models.py:net", "-o", "graph.png")
    assert code == 2
    assert "must end in .html or .dot" in err


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: fxx.export.export(*net()), "up  Linear"),
        (lambda: fxx.export.export(*net()).module(), "up  Linear"),
        (lambda: fxx.symbolic_trace(net()[0]), "up  Linear"),
        (lambda: fxx.symbolic_trace(net()[0]).graph, "relu"),
        (lambda: fxx.explain(net()[0])(*net()[1]).graphs[0], "relu"),
    ],
)
def test_notebooks(browser, tmp_path, make, expected):
    frame = make()._repr_html_()
    (tmp_path / "notebook.html").write_text(f"<meta charset=utf-8>{frame}")
    browser.open(tmp_path / "notebook.html")
    document = browser.evaluate("document.querySelector('iframe').srcdoc")
    assert html.escape(document) in frame
    (tmp_path / "frame.html").write_text(document)
    browser.open(tmp_path / "frame.html")
    browser.click("document.getElementById('unfold')")
    assert titles(browser).count(expected) == 2
    assert browser.errors() == []


def test_an_empty_graph_in_a_notebook(browser, tmp_path):
    (tmp_path / "empty.html").write_text(page(Outline(fxx.Graph())))
    browser.open(tmp_path / "empty.html")
    assert (titles(browser), browser.errors()) == ([], [])
