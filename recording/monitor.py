"""monitor.csv, in the format that Stable-Baselines3's `load_results` reads."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from rollcast.core.records import Rows
from rollcast.recording.ledger import Ledger
from rollcast.recording.run_folder import replacing


class MonitorFile:
    """Written anew from the ledger on opening, so that after any crash the two agree."""

    def __init__(self, path: Path, ledger: Ledger, env: str, started: float) -> None:
        self._started = started
        with replacing(path) as file:
            file.write(f"#{json.dumps({'t_start': started, 'env_id': env})}\nr,l,t,episode\n".encode())
            for page in ledger.pages("return, length, time", "error IS NULL"):
                file.write(self._lines(page))
        self._file = path.open("ab", buffering=0)

    def _lines(self, rows: Iterable[tuple[int, float, int, float]]) -> bytes:
        started = self._started
        return "".join([f"{r},{length},{t - started:.6f},{episode}\n" for episode, r, length, t in rows]).encode()

    def add(self, rows: Rows) -> None:
        columns = (rows.table[name].tolist() for name in ("episode", "return", "length", "time"))
        lines, size = memoryview(self._lines(zip(*columns, strict=True))), self._file.tell()
        try:
            while lines:
                lines = lines[self._file.write(lines) :]
        except OSError:
            os.ftruncate(self._file.fileno(), size)  # leave no half line on a full disk
            raise

    def close(self) -> None:
        self._file.close()
