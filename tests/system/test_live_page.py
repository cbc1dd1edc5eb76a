import copy

import pytest
from playwright.sync_api import expect

from gpumond.model.split import TimeSplit
from tests.support.browser import browser, page  # noqa: F401
from tests.support.daemon import Daemon, wait_for
from tests.support.web import FakeBackend, serving

# ruff: noqa: F811
pytestmark = pytest.mark.system
expect.set_options(timeout=30_000)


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
        page.goto(server.url)
        cards = page.locator(".finding:not(.unknown)")
        expect(cards).to_have_count(2)
        expect(cards.first.locator("h3")).to_contain_text(["gpu_fault", "power_util_mismatch"])
        expect(cards.first.locator("p.quiet")).to_have_text(["Next: Reboot it."])


def test_names_stay_text_and_fit_a_phone(page, backend):
    name = "<img src=x onerror=alert(1)>" + "x" * 200
    backend.json["node"] = backend.json["findings"][0]["evidence"] = backend.json["jobs"][0][
        "user"
    ] = name
    page.set_viewport_size({"width": 360, "height": 800})
    with serving(backend) as server:
        page.goto(server.url)
        for selector in "h1", "#findings", "#gpus", "#jobs":
            expect(page.locator(selector)).to_contain_text(name)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_what_is_not_known_is_not_shown_as_fine(page, backend):
    with serving(backend) as server:
        page.goto(server.url)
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
        page.goto(server.url)
        expect(page.locator(".fine")).to_have_text("No findings.")
        expect(page.locator(".split").first).to_have_text("40% working · 10% waiting · 50% idle")
        expect(page.locator("#jobs tr").first).to_contain_text("40%10%50%0%")
        backend.json = backend.json | {"unchecked": ["GPU 3 only spun."]}
        expect(page.locator("#findings")).to_contain_text("GPU 3 only spun.")
        expect(page.locator(".fine")).to_have_count(0)
