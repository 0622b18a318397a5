"""Draws what is derived from the ledger. It works beside the recorder, so that drawing never delays a record."""

from pathlib import Path

from rollcast.recording.counting import Counting
from rollcast.recording.failures import Failures
from rollcast.recording.ledger import reading
from rollcast.recording.run_folder import FAILURE_RATES, read_description, write_json


class Reporter:
    """The actor that draws the failure plots."""

    def draw_plots(self, folder: Path) -> None:
        with reading(folder) as ledger:
            failures = Failures(ledger, Counting(ledger, read_description(folder)))
        if failures.known:
            from rollcast.recording.plots import draw_failures  # Matplotlib is slow to import

            draw_failures(failures, folder)
            write_json(folder / FAILURE_RATES, failures.rates(), durable=False)
