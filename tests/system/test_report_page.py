"""The HTML report in Chromium."""

import pytest

from gpumond.model.snapshot import Origin
from gpumond.report import html
from gpumond.report.document import document
from gpumond.report.nodes import InputFile
from gpumond.traces.kernels import read_kernels
from tests.support.browser import browser, page  # noqa: F401
from tests.support.runs import START, frames, play, source, summary_of
from tests.support.traces import event, write_trace

# ruff: noqa: F811
pytestmark = pytest.mark.system

HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7*7 }}<!--'
SHADED = """time => {
    const area = plot.querySelector(".nsewdrag");
    const [x, y] = ["x", "y"].map(name => Number(area.getAttribute(name)));
    const point = new DOMPoint(x + time / run.length * area.getAttribute("width"), y + 50);
    const shapes = [...plot.querySelectorAll(".shapelayer path")];
    return shapes.filter(shape => shape.isPointInFill(point)).map(shape => shape.style.fill);
}"""


@pytest.fixture(scope="module")
def mismatch():
    start = play("hang-asleep", 40) + play("gpt-healthy", 100)
    waiter, staller = (start + play(part, 260) for part in ("gpt-waiting-1", "gpt-stalled-1"))
    return summary_of(source(waiter, waiter, staller, phases=[("setup", 0), ("train", 40)]))


@pytest.fixture
def show(page, tmp_path):
    def show(summary, trace=None):
        path = tmp_path / "report.html"
        path.write_text(html.page(summary, document(summary, trace)), encoding="utf-8")
        page.goto(path.as_uri())
        if page.locator("#plot").count():
            page.wait_for_selector("#range:not(:empty)")
        return path

    return show


def time_range(page):
    return page.evaluate("plot.layout.xaxis.range")


def test_the_verdict_comes_first_and_nothing_is_fetched(page, show, mismatch):
    fetched, complaints = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", complaints.append)
    path = show(mismatch)
    assert page.inner_text("h1") == "GPU 2 holds the rest up"
    assert page.locator("h1").bounding_box()["y"] < page.locator("#plot").bounding_box()["y"]
    assert page.locator("#gpus tbody tr").count() == 4
    assert (fetched, complaints) == ([path.as_uri()], [])


def test_phases_and_findings_are_shaded(page, show, mismatch):
    show(mismatch)
    blue, amber = "rgb(80, 115, 180)", "rgb(233, 160, 32)"
    assert [page.evaluate(SHADED, time) for time in (20, 100, 310)] == [[blue], [], [amber]]


@pytest.mark.parametrize("chart", ["xy", "xy2"])
def test_a_drag_zooms_both_charts_and_a_button_undoes_it(page, show, mismatch, chart):
    show(mismatch)
    whole = time_range(page)
    area = page.locator(f".draglayer .{chart} .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 3 / 4, box["y"] + 50, steps=4)
    page.mouse.up()
    page.wait_for_selector("#reset:enabled")
    assert time_range(page) == pytest.approx([200, 300], abs=2)
    page.mouse.move(0, 0)
    assert "GPU 0\n99% · 36" in page.inner_text("#legend")
    page.click("#reset")
    assert time_range(page) == whole
    page.click("#zoom-in")
    assert time_range(page) == pytest.approx([100, 300], abs=1)
    area.dblclick(force=True)
    page.wait_for_selector("#reset:disabled")


def test_the_legend_hides_a_gpu(page, show, mismatch):
    show(mismatch)
    page.click("#legend button:has-text('GPU 1')")
    assert page.evaluate("plot.data.map(line => +line.visible)") == [1, 1, 0, 0, 1, 1]


def test_a_narrow_dark_window(page, show, mismatch):
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    show(mismatch)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 26)"


def test_other_peoples_text_stays_text(page, show, tmp_path):
    gpu = play("gpt-stalled-1", 10)
    run = InputFile("file", Origin(HOSTILE, HOSTILE), frames(gpu, phases=[(HOSTILE, 0)]))
    trace = read_kernels(write_trace(tmp_path, event("kernel", HOSTILE + "\ud800", 0, 50)))
    show(summary_of(run, source(gpu, node="n2")), trace)
    assert page.locator("img").count() == 0
    for part in "header", "#advice", "#legend", "#gpus", "#phases", "#kernels":
        assert HOSTILE in page.text_content(part)


def test_plotly_does_not_interpret_tags_in_a_phase(page, show):
    name = '<a href="#x">a</a><b>b</b><br>&amp; $x$ %{x}'
    show(summary_of(source(play("gpt-healthy", 10), phases=[(name, 0)])))
    assert page.locator("#plot .annotation-text").all_text_contents() == [name]
    assert page.locator("#plot a").count() == 0


def test_the_legend_gives_the_values_under_the_pointer(page, show):
    show(summary_of(source(play("idle-no-process", 20) + play("gemm", 20))))
    page.locator(".draglayer .xy2 .nsewdrag").hover(position={"x": 100, "y": 20}, force=True)
    page.wait_for_selector("#legend span:text-matches('^0%')")


def test_a_week_makes_a_small_page(page, show):
    def week():
        for n, frame in enumerate(frames(*[play("gpt-healthy", 1008)] * 8)):
            time = START + n * 120
            yield frame._replace(time=time, gpus=[gpu._replace(read_at=time) for gpu in frame.gpus])

    path = show(summary_of(InputFile("week", Origin(), week())))
    assert path.stat().st_size < 500_000 + len(html._plotly()) < 3_000_000
    assert "to 6d 23:58" in page.inner_text("#range")


def test_many_gpus_are_drawn_by_node(page, show):
    show(summary_of(*(source(*[play("gemm", 6)] * 8, node=node) for node in "abc")))
    assert page.locator("#legend b").all_inner_texts() == [f"{n} (mean of 8)" for n in "abc"]


@pytest.mark.parametrize("gpus", [[play("idle-no-process", 3)], []], ids=["idle", "none"])
def test_a_run_that_used_no_gpu_gives_reasons(page, show, gpus):
    show(summary_of(InputFile("file", Origin(), frames(*gpus) if gpus else iter([]))))
    assert "never used a GPU" in page.inner_text("h1")
    assert page.locator("#reasons li").count() >= 2


@pytest.mark.parametrize(("without", "fine"), [((), True), (("power_watts",), False)])
def test_the_header_is_green_only_if_all_was_judged(page, show, without, fine):
    show(summary_of(source(play("gpt-healthy", 30, without))))
    colour = page.evaluate("getComputedStyle(document.querySelector('header')).borderLeftColor")
    assert (colour == "rgb(21, 150, 107)") == fine
    assert page.locator("#unchecked p:has-text('no power')").count() == (not fine)
