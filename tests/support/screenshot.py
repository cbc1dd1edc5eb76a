"""Draws docs/report.png: python -m tests.support.screenshot"""

import random
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from gpumond.history.runs.nodes import InputFile
from gpumond.model.snapshot import Origin
from gpumond.views.page import html
from gpumond.views.report.document import document
from tests.support.browser import QUIET
from tests.support.runs import frames, play, summary_of

WIDTH = 1080


def rank(index):
    silicon = random.Random(index).uniform(0.94, 1.06)
    start = play("idle-no-process", 35) + play("hang-asleep", 25) + play("gpt-healthy", 200)
    trouble = play("gpt-stalled-1" if index == 5 else "gpt-waiting-1", 440)
    run = start + trouble + play("gpt-healthy", 200)
    return [values | {"power_watts": values["power_watts"] * silicon} for values in run]


def main():
    origin = Origin("node17", "torchrun --nproc-per-node 8 train.py", simulated=True)
    run = frames(*map(rank, range(8)), phases=[("setup", 0), ("train", 60), ("eval", 780)])
    summary = summary_of(InputFile("run", origin, run))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": WIDTH, "height": 1200}, device_scale_factor=1.5)
        page.set_content(html.page([(None, summary, document(summary))]))
        page.wait_for_selector("#range:not(:empty)")
        box = page.locator("#timelines").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + 22}
        page.screenshot(path=Path(__file__).parents[2] / "docs/report.png", clip=clip)


if __name__ == "__main__":
    main()
