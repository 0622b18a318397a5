"""The user's own outputs, such as an experiment tracker. They live in the caller's process, with its connections."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rollcast import plugins
from rollcast.core.errors import explain
from rollcast.options.settings import OutputConfig
from rollcast.recording import run_folder as files
from rollcast.recording.ledger import PAGE, Ledger
from rollcast.runtime.threads import SerialThread

NOTE_EVERY = 100  # rows, which a sink may get again after a kill


class _Delivered:
    """The episodes that one sink has had, as ranges. They come nearly in order, so those are few."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._stops = dict(ranges)  # by start
        self._starts = {stop: start for start, stop in self._stops.items()}

    def add(self, episode: int) -> None:
        start, stop = self._starts.pop(episode, episode), self._stops.pop(episode + 1, episode + 1)
        self._stops[start], self._starts[stop] = stop, start

    def ranges(self) -> list[tuple[int, int]]:
        return sorted(self._stops.items())

    def gaps(self, stop: int) -> Iterator[range]:
        start = 0
        for begin, end in (*self.ranges(), (stop, stop)):
            yield range(start, begin)
            start = end


class UserSinks:
    """Gives the sinks rows from the ledger, on one thread, and notes in the folder which ones each has had.

    The rows' actor gets no more work meanwhile, so a slow sink slows the run.
    """

    def __init__(self, config: OutputConfig, folder: Path, warn: Callable[[str], None]) -> None:
        """A sink that the user gave is known by its place in their list, and a plug-in by its name."""
        self._folder, self._warn, stored = folder, warn, files.read_json(folder / files.SINKS)
        self._sinks: dict[int | str, Any] = {**dict(enumerate(config.sinks)), **dict.fromkeys(config.track)}
        ranges = {**dict(enumerate(stored.get("delivered", []))), **stored.get("tracked", {})}
        self._delivered = {key: _Delivered(ranges.get(key, ())) for key in ranges | self._sinks}
        self._serial = SerialThread("rollcast-sinks") if self._sinks else None
        self._is_stopping = False

    async def add(self, episodes: Iterable[int]) -> None:
        """The ledger has these now."""
        await self._each(lambda place, ledger: self._deliver(place, ledger.chosen(list(map(int, episodes)))))

    async def catch_up(self) -> None:
        """Delivers what a kill, or a loop that was left, has kept from a sink."""

        def deliver_gaps(place: int | str, ledger: Ledger) -> None:
            for gap in list(self._delivered[place].gaps(ledger.next_number())):
                for start in gap[::PAGE]:
                    self._deliver(place, ledger.chosen(list(range(start, min(start + PAGE, gap.stop)))))

        await self._each(deliver_gaps)

    def _deliver(self, place: int | str, rows: Iterable[dict[str, Any]]) -> None:
        add, count = getattr(self._sinks[place], "add", self._sinks[place]), 0
        try:
            for count, row in enumerate(itertools.takewhile(lambda _: not self._is_stopping, rows), 1):
                episode = row["episode"]  # the sink may change the row
                add(row)
                self._delivered[place].add(episode)
                if count % NOTE_EVERY == 0:
                    self._note()
        finally:
            if count:
                self._note()

    def _note(self) -> None:
        with contextlib.suppress(OSError):  # the recorder tells of a full disk
            ranges = {key: each.ranges() for key, each in self._delivered.items()}
            tracked = {key: ranges.pop(key) for key in list(ranges) if isinstance(key, str)}
            note = {"delivered": [ranges[place] for place in range(len(ranges))], "tracked": tracked}
            files.write_json(self._folder / files.SINKS, note, durable=False)

    async def finish(self, summary: dict[str, Any]) -> None:
        self._is_stopping = True  # a resume delivers the rest
        await self._each(lambda place, _: getattr(self._sinks[place], "close", lambda summary: None)(summary))

    async def _each(self, call: Callable[[int | str, Ledger], None]) -> None:
        def run() -> None:
            with contextlib.closing(Ledger(self._folder / files.LEDGER)) as ledger:
                for place in list(self._sinks):
                    try:
                        if isinstance(place, str) and self._sinks[place] is None:
                            self._sinks[place] = plugins.load("sinks", place, "--track")(self._folder)
                        call(place, ledger)
                    except Exception as error:  # the records matter more
                        self._warn(
                            f"A sink failed, and gets no more until --resume. The run goes on.\n{explain(error)}"
                        )
                        del self._sinks[place]

        if self._serial:
            await asyncio.wrap_future(self._serial.submit(run))

    def close(self) -> None:
        if self._serial:
            self._serial.stop()
