"""Capture the screenshots of docs/tutorial.md, with Chromium.

Usage: python scripts/capture_tutorial_screenshots.py DIRECTORY, the tutorial's working directory.
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

directory, docs_directory = Path(sys.argv[1]).absolute(), Path(__file__).parents[1] / "docs"
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1100, "height": 520})
    page.goto((directory / "worklist.html").as_uri())
    page.locator("tbody tr").first.click()
    page.wait_for_function("[...document.images].every(image => image.complete)")
    page.screenshot(path=docs_directory / "tutorial-worklist.png")
    page.set_viewport_size({"width": 1100, "height": 720})
    page.goto((directory / "runs/first/report.html").as_uri())
    page.screenshot(path=docs_directory / "tutorial-report.png")
