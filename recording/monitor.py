"""monitor.csv, which Stable-Baselines3's tools read."""

import json
import os
from pathlib import Path

import numpy as np

from rollcast.data.records import Array
from rollcast.recording.ledger import Ledger
from rollcast.recording.ledger_writer import interleaved
from rollcast.recording.run_folder import replacing

LINE = np.dtype([("episode", "i8"), ("return", "f8"), ("length", "i8"), ("time", "f8")])


class MonitorFile:
    """Appends episodes to monitor.csv. On opening it rewrites the file from the ledger, so they agree after a crash."""

    def __init__(self, path: Path, ledger: Ledger, env: str, started: float) -> None:
        self._started = started
        with replacing(path) as file:
            file.write(f"#{json.dumps({'t_start': started, 'env_id': env})}\nr,l,t,episode\n".encode())
            for page in ledger.pages("return, length, time", "error IS NULL"):
                file.write(self._lines(np.array(page, LINE)))
        self._file = path.open("ab", buffering=0)

    def _lines(self, table: Array) -> bytes:
        """Writing a float takes long, so each distinct return is written once."""
        distinct, places = np.unique(table["return"], return_inverse=True)
        returns = np.array([repr(value).encode() for value in distinct.tolist()], object)[places]
        values = interleaved([returns, table["length"], table["time"] - self._started, table["episode"]])
        return b"%s,%d,%.6f,%d\n" * len(table) % tuple(values)

    def add(self, table: Array) -> None:
        lines, size = memoryview(self._lines(table)), self._file.tell()
        try:
            while lines:
                lines = lines[self._file.write(lines) :]
        except OSError:
            os.ftruncate(self._file.fileno(), size)  # leave no half line on a full disk
            raise

    def close(self) -> None:
        self._file.close()
