"""Draws what is derived from the ledger. It works beside the recorder, so that drawing never delays a record."""

from pathlib import Path

from rollcast.analysis.counting import Counting
from rollcast.analysis.failures import Failures
from rollcast.recording.ledger import reading
from rollcast.recording.run_folder import FAILURE_RATES, json_bytes, read_description


class Reporter:
    """The actor that draws the failure plots."""

    def draw_plots(self, folder: Path) -> dict[str, bytes]:
        """Gives the files, by their paths in the run folder."""
        with reading(folder) as ledger:
            failures = Failures(ledger, Counting(ledger, read_description(folder)))
        if not len(failures.failed):
            return {}
        from rollcast.report.plots import draw_failures  # Matplotlib is slow to import

        return draw_failures(failures) | {FAILURE_RATES: json_bytes(failures.rates())}
