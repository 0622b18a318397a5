"""Helpers for the tests that use a browser."""

import pytest
from processes import wait_until

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)


def plays(video):
    def playing():
        video.evaluate("video => video.scrollIntoView({block: 'center'})")  # a video plays only while it is visible
        return video.evaluate("video => video.currentTime > 0 && video.videoWidth > 0 && !video.paused")

    wait_until(playing)


def listed(page):
    """The numbers in the table of episodes."""
    return page.locator("#table tbody td:first-child")


def texts(numbers):
    return list(map(str, numbers))
