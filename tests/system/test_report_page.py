"""The HTML report in Chromium."""

import re
import time

import pytest

from gpumond.cli.main import main
from gpumond.history.runs.nodes import InputFile
from gpumond.model.snapshot import Origin
from gpumond.traces.formats import read_traces
from gpumond.views.blocks import Overview, Table
from gpumond.views.page import html
from gpumond.views.report.document import document
from gpumond.views.report.text import full
from tests.support.browser import browser, page  # noqa: F401
from tests.support.dumps import Job
from tests.support.logs import smi_log
from tests.support.runs import START, frames, play, source, summary_of
from tests.support.traces import event, write_trace

# ruff: noqa: F811
pytestmark = pytest.mark.system

HOSTILE = '</script><img src=x onerror="document.title=1">{{ 7*7 }}<!--'
PHONE = {"width": 360, "height": 700}
SHADED = """time => {
    const area = plot.querySelector(".nsewdrag");
    const [x, y] = ["x", "y"].map(name => Number(area.getAttribute(name)));
    const share = time / plot.layout.xaxis.range[1];
    const point = new DOMPoint(x + share * area.getAttribute("width"), y + 50);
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
        path.write_text(html.page([(None, summary, document(summary, trace))]), encoding="utf-8")
        return visit(page, path)

    return show


@pytest.fixture
def report(page, tmp_path):
    """Shows the page that the command writes."""

    def report(*arguments):
        path = tmp_path / "report.html"
        assert main(["report", *map(str, arguments), "--html", str(path)]) == 0
        visit(page, path)

    return report


@pytest.fixture
def berlin(monkeypatch):
    """Where the report is made. The browser stays in this machine's zone."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def visit(page, path):
    page.goto(path.as_uri())
    if page.locator(".plot").count():
        page.locator(".moment:empty").last.wait_for(state="detached")
    return path


def place(page, second):
    """Where a time lies in the window."""
    area = page.locator(".draglayer .xy .nsewdrag")
    area.scroll_into_view_if_needed()
    box, (start, end) = area.bounding_box(), time_range(page)
    return box["x"] + box["width"] * (second - start) / (end - start), box["y"] + 80


def moment_at(page, second):
    page.mouse.move(*place(page, second))
    return page.inner_text("#moment")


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


def test_the_keys_that_the_page_names_zoom_pan_and_read_values(page, show, mismatch):
    show(mismatch)
    assert {"+", "\N{MINUS SIGN}", "←", "→", "0", "Shift"} == {
        *page.locator("kbd").all_inner_texts()
    }
    page.keyboard.press("Tab")  # the first button that can do anything
    views = {"+": (100, 300), "ArrowRight": (150, 350), "=": (200, 300), "ArrowLeft": (175, 275)}
    for key, view in (*views.items(), ("Control+-", (175, 275)), ("-", (125, 325))):
        page.keyboard.press(key)
        assert time_range(page) == pytest.approx(view, abs=1), key
    for _ in range(4):
        page.keyboard.press("Shift+ArrowRight")
    assert re.match("At 3:4[6-9], ", page.inner_text("#moment"))
    page.keyboard.press("0")
    assert time_range(page) == pytest.approx([0, 400], abs=1)


def test_fingers_zoom_pan_read_values_and_still_scroll_the_page(browser, tmp_path, mismatch):
    with browser.new_context(viewport=PHONE, has_touch=True, is_mobile=True) as phone:
        page, errors, path = phone.new_page(), [], tmp_path / "report.html"
        page.on("pageerror", errors.append)
        path.write_text(html.page([(None, mismatch, document(mismatch))]), encoding="utf-8")
        visit(page, path)
        screen = phone.new_cdp_session(page)

        def swipe(*fingers):
            """Each finger goes from one place to another."""
            for step in range(5):
                points = [
                    {"id": n, "x": x + (to_x - x) * step / 4, "y": y + (to_y - y) * step / 4}
                    for n, ((x, y), (to_x, to_y)) in enumerate(fingers)
                ]
                kind = "touchMove" if step else "touchStart"
                screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

        swipe((place(page, 150), place(page, 100)), (place(page, 250), place(page, 300)))
        assert time_range(page) == pytest.approx([100, 300], abs=3)
        swipe((place(page, 250), place(page, 170)))
        assert (view := time_range(page)) == pytest.approx([180, 380], abs=3)
        page.touchscreen.tap(*place(page, 305))
        assert re.match("At 5:0[4-6], ", page.inner_text("#moment"))
        (x, y), scrolled = place(page, 300), page.evaluate("scrollY")
        swipe(((x, y), (x + 4, y - 120)))
        assert page.evaluate("scrollY") > scrolled + 50
        assert (time_range(page), page.evaluate("visualViewport.scale"), errors) == (view, 1, [])


def test_the_pointer_and_the_findings_give_the_same_times(page, show, mismatch, berlin):
    show(mismatch)
    # START is 08:53:20 UTC.
    assert moment_at(page, 99.9).startswith("At 1:40, 2025-10-09 10:55:00 CEST")
    [elapsed] = re.findall(r"from (\S+) to the end", page.inner_text("#findings .tag"))
    start, end = page.locator("#findings time").all_inner_texts()
    assert end == "2025-10-09 11:00:00 CEST"
    assert re.fullmatch(r"2:\d\d", elapsed)
    assert "2:00" in page.locator(".xtick").all_text_contents()
    page.click("text=Show on the timeline")
    assert page.inner_text("#moment").startswith(f"At {elapsed}, {start}")


def test_the_clock_follows_the_end_of_summer_time(page, show, berlin):
    show(summary_of(source(play("gemm", 60), start=1761440400 - 30)))
    assert "At 0:20, 2025-10-26 02:59:50 CEST" in moment_at(page, 20.3)
    assert "At 0:40, 2025-10-26 02:00:10 CET" in moment_at(page, 40.3)


def test_the_clock_is_the_logs_own_after_its_time_goes_back(page, report, tmp_path):
    log = tmp_path / "twice.csv"
    log.write_text(smi_log(seconds=900, step=10) * 2)
    report(log)
    hour = re.compile(r"\d{4}-\d\d-\d\d \d\d:")
    end = time_range(page)[1]
    assert hour.findall(moment_at(page, end - 400)) == hour.findall(moment_at(page, 400)) != []


def test_a_log_with_no_dates_gets_no_clock(page, show):
    waiter, staller = (play(part, 200) for part in ("gpt-waiting-1", "gpt-stalled-1"))
    run = frames(waiter, waiter, staller, start=9 * 3600, every=5)
    show(summary_of(InputFile("log", Origin(dated=False), run)))
    assert moment_at(page, 65.2) == "At 1:05:"
    assert "from 0:0" in page.inner_text("#findings .tag")
    assert not re.search("1970|UTC", page.inner_text("main"))


def test_files_with_long_paths_get_short_names(page, report, tmp_path):
    logs = [tmp_path / "a-long-name-of-a-project" / node / "logs/gpu.csv" for node in ("n1", "n2")]
    for seconds, log in enumerate(logs, 10):
        log.parent.mkdir(parents=True)
        log.write_text(smi_log(seconds=seconds))
    report(*logs)
    gpus = [(f"{node}/gpu.csv", index) for node in ("n1", "n2") for index in (0, 1)]
    assert page.locator("#legend b").all_inner_texts() == [f"GPU {i} on {n}" for n, i in gpus]
    assert page.locator("#gpus .gpu").all_text_contents()[:4] == [f"{n}:{i}" for n, i in gpus]
    assert "a-long-name" not in page.inner_text("main")


def test_a_backtick_is_text_in_a_name_and_around_a_command(page, show):
    waiter, staller = (play(part, 200) for part in ("gpt-waiting-1", "gpt-stalled-1"))
    name = "a `b` c"
    show(summary_of(source(waiter, waiter, staller, phases=[(name, 0)], every=5)))
    assert name in page.inner_text("#advice")
    assert "`gpumond why 7`" in page.inner_text("#advice")
    assert not page.locator("article code").count()


def test_dumps_give_the_time_of_their_hang(page, report, tmp_path, berlin):
    job = Job(4)
    job.call(range(4), done=True)
    job.call([0, 1, 3])
    job.write(tmp_path / "dumps")
    report(tmp_path / "dumps")
    assert "ank 2" in page.inner_text("h1")
    assert "from Flight Recorder dumps" in page.inner_text("#findings .tag")
    assert page.inner_text("#findings time").startswith("2023-11-14 23:13:2")
    assert "`gpumond why`" in page.inner_text("#findings")


def test_a_trace_gives_its_ranks_launches_and_whole_names(page, report, tmp_path):
    kernels = [event("kernel", f"{'long::' * 40}{n}", 100 * n, 50) for n in range(1, 41)]
    report(write_trace(tmp_path, *kernels), "--launches")
    rows = [page.locator(f"#{key} tbody tr").count() for key in ("ranks", "launches", "kernels")]
    assert rows == [1, 40, 40]
    assert "down" in page.inner_text("#launches .hint")
    name, cut = page.locator("#kernels tbody th").first, "th => th.scrollWidth > th.clientWidth"
    assert name.evaluate(cut)
    page.check("#kernels input")
    assert not name.evaluate(cut)


def test_each_run_on_a_page_has_its_own_charts(page, tmp_path):
    summaries = [summary_of(source(play("gemm", seconds))) for seconds in (20, 40)]
    runs = [(f"{HOSTILE} {n}", each, document(each)) for n, each in enumerate(summaries)]
    table = Table("changed", "Changed", ["Figure", "Before"], [[HOSTILE, None]])
    overview = Overview("Two runs", [HOSTILE], [table])
    path = tmp_path / "report.html"
    path.write_text(html.page(runs, overview), encoding="utf-8")
    visit(page, path)
    page.press("#plot-2", "+")
    assert page.inner_text("#range-1") == "Showing 0:00 to 0:20."
    assert page.inner_text("#range-2") == "Showing 0:10 to 0:30."
    assert page.locator("img").count() == 0
    assert page.locator("#changed tbody tr > *").all_text_contents() == [HOSTILE, "\N{EN DASH}"]


def test_a_table_that_scrolls_sideways_says_so_and_takes_keys(page, show, mismatch):
    show(mismatch)
    hint, area = page.locator("#gpus .hint"), page.locator("#gpus .scroll")
    assert hint.is_hidden()
    page.set_viewport_size(PHONE)
    hint.wait_for()
    assert "sideways" in hint.inner_text()
    page.press("#findings button", "Tab")
    page.keyboard.press("ArrowRight")
    page.wait_for_function("area => area.scrollLeft >= 30", arg=area.element_handle())
    assert page.locator("#gpus tbody th").first.bounding_box()["x"] == area.bounding_box()["x"]


def test_a_narrow_dark_window(page, show, mismatch):
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size(PHONE)
    show(mismatch)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 19, 26)"


def test_other_peoples_text_stays_text(page, show, tmp_path):
    gpu = play("gpt-stalled-1", 10)
    run = InputFile("file", Origin(HOSTILE, HOSTILE), frames(gpu, phases=[(HOSTILE, 0)]))
    trace = read_traces([write_trace(tmp_path, event("kernel", HOSTILE + "\ud800", 0, 50))])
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


def test_64_gpus_are_drawn_by_node_and_each_keeps_its_number(page, show):
    page.set_viewport_size(PHONE)
    nodes = [f"{'long-' * 10}{n}" for n in range(8)]
    show(summary_of(*(source(*[play("gemm", 3)] * 8, node=node) for node in nodes)))
    drawn, others = (page.locator(f"#legend [aria-pressed={on}] b") for on in ("true", "false"))
    assert drawn.all_inner_texts() == [f"Mean of GPUs 0-7 on {node}" for node in nodes]
    assert others.all_inner_texts() == [f"GPU {i} on {node}" for node in nodes for i in range(8)]
    page.wait_for_selector("#timelines .hint:has-text('down')")
    others.last.click()
    assert page.evaluate("plot.data.filter(line => line.visible).length") == 2 * 9
    cut = "names => names.filter(name => name.scrollWidth > name.clientWidth).length"
    assert [page.locator(name).evaluate_all(cut) for name in (".gpu > span", ".gpu")] == [64, 0]
    assert page.evaluate("document.documentElement.scrollWidth") == 360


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
    assert ("No readings of power" in page.text_content("#plot")) == (not fine)


def test_paper_has_the_whole_timeline_and_every_column(page, show, mismatch):
    show(mismatch)
    page.emulate_media(media="print")
    # The page is laid out again for the paper, and no script draws it again.
    page.evaluate("document.querySelector('main').style.width = '700px'")
    frame, axis = (page.locator(each).first.bounding_box() for each in ("#plot", ".nsewdrag"))
    assert 0.9 * frame["width"] < axis["x"] + axis["width"] - frame["x"] <= frame["width"]
    assert page.locator("#gpus table").bounding_box()["width"] <= 700


def test_a_comparison_has_whole_names(page, report, tmp_path):
    name, paths = f"{'long::' * 400}end", []
    for length in 50, 90:
        (folder := tmp_path / str(length)).mkdir()
        paths.append(write_trace(folder, event("kernel", name, 100, length)))
    report("--compare", *paths)
    page.check("#kernel-changes input")
    cell = page.locator("#kernel-changes tbody th")
    assert cell.inner_text() == name and cell.evaluate("th => th.scrollWidth <= th.clientWidth")


@pytest.mark.parametrize("whole", [False, True])
def test_on_a_phone_a_kernels_name_stays_beside_its_figures(page, report, tmp_path, whole):
    page.set_viewport_size(PHONE)
    report(write_trace(tmp_path, event("kernel", "long::" * 40, 100, 50)))
    page.set_checked("#kernels input", whole)
    page.locator("#kernels .scroll").evaluate("area => area.scrollLeft = area.scrollWidth")
    name, last = (page.locator(f"#kernels tbody {c}").last.bounding_box() for c in ("th", "td"))
    assert 0 < name["x"] < name["x"] + name["width"] <= last["x"] < PHONE["width"]


def test_the_table_of_gpus_marks_the_suspect(page, show, mismatch):
    show(mismatch)
    labels = [" ".join(text.split()) for text in page.locator("#gpus tbody th").all_inner_texts()]
    assert labels == ["0", "1", "2 suspect", "all"]
    marked = [line for line in full(document(mismatch)).splitlines() if "<- suspect" in line]
    assert [line.split()[0] for line in marked] == ["2"]
