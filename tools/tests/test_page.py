"""The page of `opweld explain --html`."""

import itertools
import os
import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweld import Report
from opweld.testing import parse
from opweld_tools.cli.flags import InputFlags, SessionFlags
from opweld_tools.cli.html_page import write_html
from opweld_tools.page import sections, write_page
from opweld_tools.page.diagram import Row, merge_small_steps
from opweld_tools.page.folding import Repeat, find_repeats
from opweld_tools.profiling import Profile, StepTime

LAYERS = 12
MARKUP = '"><img src=x onerror="document.title=1"><script>document.title=1</script>'


@pytest.fixture
def page(tmp_path):
    """Twelve identical layers, and a last matmul whose result is a graph output and has a consumer."""
    layers = "".join(f"p{n} = MatMul(h{n}, w)  b{n} = Add(p{n}, b)  h{n + 1} = Tanh(b{n})\n" for n in range(LAYERS))
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        g (float[n, 2] h0) => (float[n, 1] y, float[n, 1] z)
        <float[2, 2] w = {{1, 2, 3, 4}}, float[2] b = {{1, 2}}, float[2, 1] last = {{1, 2}}>
        {{ {layers} y = MatMul(h{LAYERS}, last)  z = Relu(y) }}""")
    model.graph.name = model.graph.node[-1].output[0] = model.graph.output[1].name = MARKUP
    write_page(model, tmp_path / "page.html", input_feed={"h0": np.ones((3, 2), np.float32)})
    return tmp_path / "page.html"


@pytest.fixture(autouse=True)
def short_profile(monkeypatch):
    monkeypatch.setattr("opweld_tools.page.PROFILE_SECONDS", 0)


def test_layers_are_folded_and_names_are_escaped(page):
    text = page.read_text()
    drawings = text.count('<div class="graph">')  # a third shows the small steps, if there are any
    assert text.count(f"Repeated {LAYERS} times") == drawings
    assert (text.count("<b>FC + tanh</b>"), text.count("<b>Tanh</b>")) == (drawings - 1, 1)
    assert "&lt;script&gt;" in text
    assert "<script" not in text
    assert "<img" not in text


def test_a_model_that_cannot_run_gets_a_page_without_times(tmp_path, capsys):
    text = '<ir_version: 10, opset_import: ["": 18, "shop": 1]> g (float[2] x) => (float[2] y) { y = shop.Own(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    write_html(str(tmp_path / "model.onnx"), tmp_path / "page.html", SessionFlags(), InputFlags())
    assert "without times" in capsys.readouterr().err
    assert "no kernel" in (tmp_path / "page.html").read_text()


def test_dimensions_have_names(tmp_path):
    text = "(float[batch,3] x) => (y) { found = NonZero(x) y = Neg(found) }"
    write_page(parse(text).model, tmp_path / "page.html", input_feed={"x": np.ones((4, 3), np.float32)})
    text = (tmp_path / "page.html").read_text()
    assert "x [batch, 3]" in text and "[2, #1]" in text and "#2]" not in text and "?" not in text


def test_small_steps_are_folded_and_keep_their_edges():
    seconds = {"A": 50, "b": 0.1, "c": 0.2, "missed": 0.1, "E": 50, "f": 0.1}
    rows = [Row("input")] + [
        Row(name, name, seconds=time, sources=(index,)) for index, (name, time) in enumerate(seconds.items())
    ]
    visible = merge_small_steps(rows, ["missed"])
    assert [row.label for row in visible] == ["input", "A", "2 small steps", "missed", "E", "f"]
    assert [row.sources for row in visible] == [(), (0,), (1,), (2,), (3,), (4,)]
    assert (visible[2].detail, visible[2].seconds) == ("b, c", pytest.approx(0.3))


def test_small_kernels_are_folded_away():
    times = {"Large": 99.0, "Small": 0.6, "Tiny": 0.4}
    profile = Profile([StepTime(op, op, "k", "p", seconds, "", None) for op, seconds in times.items()], 1)
    visible, hidden = sections.format_page("", Report(), [], [], profile, "").split("2 more under 1%, together 1.0%")[
        :2
    ]
    assert "Large" in visible and "Small" not in visible and "Small" in hidden and "Tiny" in hidden


def test_largest_repeat_is_chosen_first():
    assert find_repeats("x" + "aaaaab" * 3 + "y" + "cd" * 4) == [Repeat(1, 6, 3), Repeat(20, 2, 4)]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.text("abc", max_size=4), st.integers(1, 6)), max_size=6))
def test_folding_hides_only_copies(parts):
    text = "".join(part * times for part, times in parts)
    repeats = find_repeats(text)
    assert all(text[r.start : r.end] == text[r.start : r.start + r.period] * r.repeat_count for r in repeats)
    assert all(first.end <= second.start for first, second in itertools.pairwise(repeats))


@pytest.mark.ecosystem
@pytest.mark.parametrize("width", [1400, 400])
def test_page_renders_in_a_browser(page, width):
    from playwright.sync_api import sync_playwright  # noqa: PLC0415 (only the ecosystem tests have it)

    program = os.environ.get("OPWELD_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=program).new_page(viewport={"width": width, "height": 600})
        requests, messages = [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: messages.append(message.text))
        tab.goto(page.as_uri())
        assert (requests, messages) == ([page.as_uri()], [])
        assert tab.inner_text("h1") == MARKUP
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        assert tab.locator("#after li.layer:visible").all_inner_texts()[0].strip() == f"Repeated {LAYERS} times"
        row, dot = (tab.locator(f"#after > div {part}").last.bounding_box() for part in ("li", "circle"))
        assert row["y"] < dot["y"] < row["y"] + row["height"]
        tab.click("#after a.miss:visible")
        assert "output" in tab.inner_text(":target")
        tab.click("text=By shape")
        assert tab.locator("#time details td", has_text="[3,2] [2,2] > [3,2]").is_visible()
