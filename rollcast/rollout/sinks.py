"""The user's own outputs, such as an experiment tracker. They live in the caller's process, with its connections."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from rollcast.core.errors import explain
from rollcast.core.groups import Group
from rollcast.core.records import UNKNOWN, Rows
from rollcast.recording.formats import EPISODE_COLUMNS, REQUEST_COLUMNS
from rollcast.recording.ledger import returns_of, values_of
from rollcast.runtime.threads import SerialThread


class UserSinks:
    """Calls the sinks on one thread. The rows' actor gets no more work meanwhile, so a slow sink slows the run."""

    def __init__(self, sinks: Sequence[Any], warn: Callable[[str], None]) -> None:
        self._sinks, self._warn = list(sinks), warn
        self._serial = SerialThread("rollcast-sinks") if sinks else None

    async def add(self, rows: Rows, group: Group) -> None:
        def deliver(sink: Any) -> None:
            add = getattr(sink, "add", sink)
            for values in rows.table[list(EPISODE_COLUMNS.values())].tolist():
                add(_row(dict(zip(EPISODE_COLUMNS, values, strict=True)), rows, group))

        await self._each(deliver)

    async def finish(self, summary: dict[str, Any]) -> None:
        await self._each(lambda sink: sink.close(summary) if hasattr(sink, "close") else None)

    async def _each(self, call: Callable[[Any], None]) -> None:
        def run() -> None:
            for sink in list(self._sinks):
                try:
                    call(sink)
                except Exception as error:  # the records matter more
                    self._warn(f"A sink failed, and gets no more episodes. The run goes on.\n{explain(error)}")
                    self._sinks.remove(sink)

        if self._serial:
            await asyncio.wrap_future(self._serial.submit(run))

    def close(self) -> None:
        if self._serial:
            self._serial.stop()


def _row(row: dict[str, Any], rows: Rows, group: Group) -> dict[str, Any]:
    """As the ledger shows it."""
    requests = rows.requests.get(row["episode"])
    return (
        row
        | (dict(zip(REQUEST_COLUMNS, requests, strict=True)) if requests else {})
        | {
            "group": group.name,
            "worker": rows.worker,
            "seed": None if row["seed"] == UNKNOWN else row["seed"],
            "terminated": bool(row["terminated"]),
            "truncated": bool(row["truncated"]),
            "success": None if row["success"] == UNKNOWN else bool(row["success"]),
            "score": row["score"] if row["score"] == row["score"] else None,
            "error": None,
            "info": dict(rows.info.get(row["episode"], {})),
        }
        | values_of(group, row["index"])
        | returns_of(group, rows.info.get(row["episode"], {}))
    )
