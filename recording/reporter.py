"""Draws what is derived from the ledger. It works beside the recorder, so that drawing never delays a record."""

import contextlib
from pathlib import Path

from rollcast.recording import folder as files
from rollcast.recording.failures import Failures
from rollcast.recording.ledger import Ledger


class Reporter:
    def draw_plots(self, folder: Path) -> None:
        with contextlib.closing(Ledger(folder / files.LEDGER)) as ledger:
            failures = Failures(ledger)
        if failures.known:
            from rollcast.recording.plots import draw_failures  # Matplotlib is slow to import

            draw_failures(failures, folder)

    def close(self) -> None:
        pass
