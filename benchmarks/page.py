"""How soon the page of a million episodes shows its table in Chromium, from disk and served, and its size."""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import spread
from playwright.sync_api import sync_playwright

import rollcast


def seconds_to_open(browser, address):
    page, began = browser.new_page(), time.perf_counter()
    page.goto(address)
    page.wait_for_selector("#table tbody tr")
    seconds = time.perf_counter() - began
    page.close()
    return seconds


def report(what, browser, address):
    print(f"{what}: {spread([seconds_to_open(browser, address) for _ in range(3)])} s", flush=True)


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch, "run")
    rollcast.run("gymnasium.vector:CartPole-v1", episodes=1_000_000, best=0, success=30, out=folder, progress=False)
    print(f"index.html: {(folder / 'index.html').stat().st_size / 1e6:.2f} MB")
    command = [sys.executable, "-m", "rollcast", "view", folder, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            served, browser = (
                server.stdout.readline().strip(),
                playwright.chromium.launch(executable_path=shutil.which("chromium")),
            )
            report("From disk", browser, (folder / "index.html").as_uri())
            report("Served", browser, served)
            (folder / "summary.json").unlink()
            report("Served, before the run has a summary", browser, served)
        finally:
            server.terminate()
