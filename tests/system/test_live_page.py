import copy
import re
from datetime import datetime

import pytest
from playwright.sync_api import expect

from gpumond.model.split import TimeSplit
from tests.support.browser import browser, page  # noqa: F401
from tests.support.daemon import Daemon, wait_for
from tests.support.standin import GPU_LOST, StandIn
from tests.support.web import FakeBackend, serving

# ruff: noqa: F811
pytestmark = pytest.mark.system
expect.set_options(timeout=30_000)
RED = "rgb(197, 40, 53)"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("node"), "--demo", "--node-name", "n1") as daemon:
        wait_for(lambda: daemon.status()["findings"], 200)
        yield daemon


@pytest.fixture
def backend(daemon):
    backend = FakeBackend()
    backend.json = daemon.status()
    return backend


def open_page(page, url):
    """Has the page poll ten times as often."""
    page.add_init_script("{ const wait = setTimeout; setTimeout = (f, ms) => wait(f, ms / 10); }")
    page.goto(url)


def await_update(page):
    updated = page.locator("#updated")
    expect(updated).not_to_contain_text(updated.inner_text().partition("(")[0])


def test_the_page_shows_the_node_and_loads_nothing_from_outside(page, daemon):
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(daemon.url)
    expect(page.locator("h1")).to_have_text("n1")
    expect(page.locator("#notices")).to_contain_text("Simulated")
    expect(page.locator(".finding").first).to_contain_text("power_util_mismatch · suspect GPU 2")
    expect(page.locator(".suspect h3").first).to_have_text("GPU 2")
    cards = page.locator(".gpu")
    expect(cards).to_have_count(8)
    for text in "job 4242 · demo1", "waiting", "of 700 W":
        expect(cards.first).to_contain_text(text)
    expect(cards.last).to_contain_text("free")
    for name in "utilization", "power":  # a line needs a second reading
        expect(cards.first.locator(f"path.line.{name}[d*=L]").first).to_be_attached()
    assert all(url.startswith(daemon.url) for url in requests) and not complaints


def test_one_gpus_symptoms_share_a_card_and_a_next_step(page, backend):
    [held_up] = backend.json["findings"]
    lost = held_up | {"kind": "gpu_fault", "severity": "critical", "advice": "Reboot it."}
    backend.json["findings"] = [lost, lost | {"suspects": [5]}, held_up]
    with serving(backend) as server:
        open_page(page, server.url)
        cards = page.locator(".finding:not(.unknown)")
        expect(cards).to_have_count(2)
        expect(cards.first.locator("h3")).to_contain_text(["gpu_fault", "power_util_mismatch"])
        expect(cards.first.locator("p.quiet")).to_have_text(["Next: Reboot it."])


def test_a_workloads_finding_names_its_pod(page, backend):
    backend.json["scheduler"] = "kubernetes"
    backend.json["findings"][0]["pods"] = ["lab/train-2"]
    with serving(backend) as server:
        open_page(page, server.url)
        expect(page.locator(".finding").first).to_contain_text("pod lab/train-2")
        expect(page.locator("#account")).to_have_text("Namespace")


def test_names_stay_text_and_fit_a_phone(page, backend):
    name = "<img src=x onerror=alert(1)>" + "x" * 200
    backend.json["node"] = backend.json["findings"][0]["evidence"] = backend.json["jobs"][0][
        "user"
    ] = name
    page.set_viewport_size({"width": 360, "height": 800})
    with serving(backend) as server:
        open_page(page, server.url)
        for selector in "h1", "#findings", "#gpus", "#jobs":
            expect(page.locator(selector)).to_contain_text(name)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_what_is_not_known_is_not_shown_as_fine(page, backend):
    with serving(backend) as server:
        open_page(page, server.url)
        expect(page.locator(".gpu").first).to_contain_text(" W")
        blind = copy.deepcopy(backend.json) | {"findings": [], "unchecked": ["No <b>readings</b>."]}
        blind["nvml"] |= {"up": False, "problem": "the driver hangs"}
        for gpu in blind["gpus"]:
            gpu |= {"up": False, "readings": {}, "state": "unknown", "waiting_ratio": None}
            gpu["recent"] = TimeSplit(unknown=60).as_json()
        backend.json = blind
        expect(page.locator("#notices")).to_contain_text("the driver hangs")
        expect(page.locator("#findings")).to_have_text("Could not judgeNo <b>readings</b>.")
        expect(page.locator(".fine")).to_have_count(0)
        expect(page.locator(".split").first).to_have_text("100% unknown")
        expect(page.locator("#totals dd")).to_have_text([*"\N{EN DASH}" * 3, "100%", "\N{EN DASH}"])
        expect(page.locator(".gpu").first.locator("dd")).to_have_text(["\N{EN DASH}"] * 2)
    expect(page.locator("#notices")).to_contain_text("does not answer")


def test_the_split_is_shown_and_green_needs_all_to_be_judged(page, backend):
    split = TimeSplit(24, 6, 30).as_json()
    backend.json |= {"findings": [], "unchecked": []}
    backend.json["gpus"][0]["recent"] = split
    backend.json["jobs"][0] |= split
    with serving(backend) as server:
        open_page(page, server.url)
        expect(page.locator(".fine")).to_have_text("No findings.")
        expect(page.locator(".split").first).to_have_text("40% working · 10% waiting · 50% idle")
        expect(page.locator("#jobs tr").first).to_contain_text("40%10%50%0%")
        backend.json = backend.json | {"unchecked": ["GPU 3 only spun."]}
        expect(page.locator("#findings")).to_contain_text("GPU 3 only spun.")
        expect(page.locator(".fine")).to_have_count(0)


def test_unsplit_time_is_called_busy_and_a_step_is_shown_where_it_is_known(page, backend):
    light = TimeSplit(54, 0, 6).as_json() | {"unsplit_seconds": 54}
    for gpu in backend.json["gpus"]:
        gpu |= {"recent": light, "state": "working", "readings": {}}
    backend.json["gpus"][1]["readings"] = {"step_seconds": 0.2413, "flops_ratio": 0.41}
    backend.json["jobs"][0] |= light
    with serving(backend) as server:
        open_page(page, server.url)
        expect(card(page, 0).locator(".split")).to_have_text("90% busy · 10% idle")
        expect(card(page, 0).locator(".chip")).to_have_text("busy")
        expect(card(page, 0).locator(".pace")).to_have_count(0)
        expect(card(page, 1).locator(".pace")).to_have_text("step 0.24 s · 41% FLOP utilization")
        cells = ["\N{EN DASH}", "90%", "\N{EN DASH}", "10%", "0%"]
        expect(page.locator("#totals")).to_contain_text("{}working{}busy{}waiting".format(*cells))
        expect(page.locator("#jobs tr").first).to_contain_text("".join(cells))
        for shown in "#busy-column", "#busy-note", "#step-note":
            expect(page.locator(shown)).to_be_visible()


def test_gpus_that_all_wait_are_named_and_none_is_a_suspect(page, backend):
    shared = {"kind": "waiting", "gpus": [0, 1, 2, 3], "suspects": [], "suspect_uuids": []}
    backend.json["findings"] = [backend.json["findings"][0] | shared | {"processes": []}]
    with serving(backend) as server:
        open_page(page, server.url)
        expect(page.locator(".finding.warning h3")).to_have_text("waiting · GPUs 0, 1, 2, 3")
        expect(page.locator(".gpu.marked, .gpu.suspect")).to_have_count(0)


def card(page, index):
    return page.locator(".gpu", has=page.get_by_role("heading", name=f"GPU {index}"))


def colours(locator):
    """Every colour of text and borders in these elements."""
    script = """(roots) => roots.flatMap((root) => [root, ...root.querySelectorAll("*")])
        .map((node) => getComputedStyle(node)).flatMap((s) => [s.color, s.borderLeftColor])"""
    return set(locator.evaluate_all(script))


def test_a_sick_node_before_during_and_after_a_pause(page, tmp_path):
    nvml = StandIn(tmp_path, gpus=5, links=0)
    nvml.set(3, mig_instances=2)
    nvml.set(4, remap_pending=1)
    args = "--interval", "200ms", "--idle-interval", "200ms", "--detect.clear-after", "1s"
    with Daemon(tmp_path, *args, env=nvml.env) as daemon:
        wait_for(lambda: daemon.status()["findings"])
        nvml.set(0, xid=13, xids=2)
        nvml.set(1, xid=48, xids=1)
        nvml.set(2, error=GPU_LOST)
        wait_for(lambda: len(daemon.status()["findings"]) == 3)
        open_page(page, daemon.url)

        def faults_are_on_show():
            expect(page.locator("#totals .count")).to_have_text(["1lost GPU", "2faulty GPUs"])
            expect(card(page, 0)).to_contain_text(re.compile(r"XID 13: a kernel.*2 times.* s ago"))
            expect(card(page, 1)).to_contain_text("XID 48: a double-bit ECC error. Needs a reset.")
            expect(card(page, 2)).to_contain_text("The driver has lost GPU 2.")
            expect(card(page, 4)).to_contain_text("bad memory row")
            expect(page.locator("#findings h3", has_text="gpu_fault")).to_have_count(3)

        def power_line():
            return card(page, 0).locator("path.power.line").first.get_attribute("d")

        def heights():
            return {round(float(y)) for y in re.findall(r" ([\d.]+)", power_line())}

        faults_are_on_show()
        assert RED in colours(card(page, 1)) and RED not in colours(card(page, 0))
        instances = card(page, 3).locator(".mig")
        expect(instances).to_contain_text(["MIG 1 1g.10gb", "MIG 2 1g.10gb"])
        expect(instances.last).to_contain_text("0.2 of 10.0 GiB · 20% busy · 20% SM")
        assert heights() == {18}  # 572 of 700 W, from the top

        assert daemon.command("pause").returncode == 0
        expect(page.locator("#notices")).to_contain_text(re.compile(r"Paused .*\(in 15 min\)"))
        line = power_line()
        await_update(page)
        assert power_line() == line and heights() == {18}
        faults_are_on_show()
        page.reload()
        faults_are_on_show()
        assert "The driver has lost GPU 2." in daemon.command("status").stdout

        assert daemon.command("clear", "-i", 1).returncode == 0
        nvml.set(2, error=0)
        assert daemon.command("resume").returncode == 0
        expect(page.locator("#totals .count")).to_have_text(["1faulty GPU"])
        expect(page.locator(".xid")).to_contain_text(["XID 13"])
        expect(card(page, 1)).not_to_contain_text("XID")


def test_the_sites_action_says_whether_an_xid_is_a_fault(page, tmp_path):
    nvml = StandIn(tmp_path, gpus=2, links=0)
    with Daemon(tmp_path, "--xid.warn", "13", "--xid.ignore", "63", env=nvml.env) as daemon:
        wait_for(lambda: [gpu["xids_watched"] for gpu in daemon.status()["gpus"]] == [True, True])
        nvml.set(0, xid=13, xids=1)
        nvml.set(1, xid=63, xids=1)
        wait_for(lambda: all(gpu["recent_xids"] for gpu in daemon.status()["gpus"]))
        open_page(page, daemon.url)
        expect(card(page, 0).locator(".xid.warning")).to_contain_text("XID 13")
        expect(card(page, 0)).not_to_contain_text("Not counted as a fault")
        expect(card(page, 1).locator(".xid.info")).to_contain_text("Not counted as a fault")


def test_a_suspect_has_its_ranks_cause_and_info_is_not_red(page, backend):
    [finding] = backend.json["findings"]
    process = {"pid": 4711, "gpu": 2, "rank": 6, "cause": "storage"}
    finding |= {"severity": "critical", "processes": [process]}
    with serving(backend) as server:
        open_page(page, server.url)
        expect(card(page, 2)).to_contain_text("rank 6 (pid 4711) is blocked on storage")
        expect(card(page, 2)).to_contain_text("Its peers wait for it.")
        assert RED in colours(card(page, 2))
        backend.json = backend.json | {"findings": [finding | {"severity": "info"}]}
        expect(page.locator(".finding.info")).to_be_visible()
        assert RED not in colours(page.locator("body"))
        expect(page.locator(".suspect, #totals .count")).to_have_count(0)


def test_times_have_ages_and_old_data_says_so_wherever_one_looks(page, backend):
    noon = datetime(2031, 3, 14, 12).timestamp()
    [finding] = backend.json["findings"]
    old = finding | {"suspects": [5], "start": noon - 3 * 86400}
    backend.json |= {"time": noon, "findings": [finding | {"start": noon - 600}, old]}
    page.set_viewport_size({"width": 360, "height": 700})
    with serving(backend) as server:
        open_page(page, server.url)
        expect(page.locator(".symptom")).to_contain_text(
            ["since 11:50:00 AM (10 min ago)", "since Mar 11, 2031, 12:00 PM (3 days ago)"]
        )
        page.locator("footer").scroll_into_view_if_needed()
    notice = page.locator(".notice", has_text="does not answer")
    expect(notice).to_contain_text(re.compile(r"from 12:00:00\sPM \([1-9]\d* s ago\)"))
    expect(notice).to_be_in_viewport(ratio=1)
    expect(page.locator("h1")).not_to_be_in_viewport()


def test_selection_focus_and_scrolling_survive_updates(page, backend):
    [finding] = backend.json["findings"]

    def report(evidence, *graver):
        backend.json = backend.json | {"findings": [*graver, finding | {"evidence": evidence}]}

    def select(words):
        script = """(p, words) => { const text = p.firstChild, start = text.data.indexOf(words);
            getSelection().setBaseAndExtent(text, start, text, start + words.length); }"""
        sentence.evaluate(script, words)

    def selection():
        return page.evaluate("getSelection().toString()")

    report("It lost 9% while its peers waited for 58 s.")
    page.set_viewport_size({"width": 360, "height": 700})
    sentence, table = page.get_by_text("while its peers"), page.locator(".scrolls")
    with serving(backend) as server:
        open_page(page, server.url)
        page.get_by_role("link", name="JSON").focus()
        table.evaluate("(table) => table.scrollLeft = 80")
        select("peers waited")
        top = table.bounding_box()["y"]
        graver = finding | {"kind": "hang", "severity": "critical", "suspects": [5]}
        report("It lost 10.5% while its peers waited for 2 min.", graver)
        expect(sentence).to_have_text("It lost 10.5% while its peers waited for 2 min.")
        assert selection() == "peers waited"
        expect(page.get_by_role("link", name="JSON")).to_be_focused()
        assert table.evaluate("(table) => table.scrollLeft") == 80
        assert table.bounding_box()["y"] == pytest.approx(top, abs=1)

        select("lost 10.5% while")
        report("It lost 11% while its peers waited for 3 min.", graver | {"severity": "info"})
        expect(page.locator("#held")).to_be_visible()
        expect(page.locator(".finding").first).to_contain_text("while its peers")  # it has moved up
        assert selection() == "lost 10.5% while"
        page.evaluate("getSelection().removeAllRanges()")
        expect(sentence).to_contain_text("11%")
        expect(page.locator("#held")).to_be_hidden()


def test_the_table_of_jobs_marks_the_suspect(page, backend):
    with serving(backend) as server:
        open_page(page, server.url)
        expect(page.locator("#jobs td:has(.chip)")).to_have_text(["4242 suspect GPU 2"])
        backend.json = backend.json | {"findings": []}
        expect(page.locator("#jobs .chip")).to_have_count(0)
