"""The sinks that get every episode's row. They live in the caller's process, with its connections."""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from rollcast import plugins
from rollcast.analysis.results import Summary
from rollcast.errors import InputError, brief, explain
from rollcast.options.settings import OutputConfig
from rollcast.recording import run_folder as files
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.rollout.tracking import follows_folder
from rollcast.runtime.tasks import SerialThread

log = logging.getLogger("rollcast")
T = TypeVar("T")
NOTE_EVERY = 100  # rows, which a sink may get again after a kill


class _Delivered:
    """The episodes that one sink has had, as ranges. They come nearly in order, so those are few."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._stops = dict(ranges)  # by start
        self._starts = {stop: start for start, stop in self._stops.items()}

    def add(self, episode: int) -> None:
        start = self._starts.pop(episode, episode)
        stop = self._stops.pop(episode + 1, episode + 1)
        self._stops[start], self._starts[stop] = stop, start

    def ranges(self) -> list[tuple[int, int]]:
        return sorted(self._stops.items())

    def gaps(self, stop: int) -> Iterator[range]:
        start = 0
        for begin, end in (*self.ranges(), (stop, stop)):
            yield range(start, begin)
            start = max(start, end)


class UserSinks:
    """Gives the sinks rows from the ledger, on one thread, and notes in the folder which ones each has had.

    The rows' actor gets no more work meanwhile, so a slow sink slows the run.
    """

    def __init__(
        self, config: OutputConfig, recorder: RecorderClient, folder: Path, warn: Callable[[str], None]
    ) -> None:
        """A sink that the user gave is known by its place in their list, and a plug-in by its name."""
        self._recorder, self._folder, self._warn = recorder, folder, warn
        stored = files.read_json(folder / files.SINKS)
        plug_ins = [name for name in config.track if not follows_folder(name)]
        self._sinks: dict[int | str, Any] = {**dict(enumerate(config.sinks)), **dict.fromkeys(plug_ins)}
        ranges = {**dict(enumerate(stored.get("delivered", []))), **stored.get("tracked", {})}
        self._delivered = {key: _Delivered(ranges.get(key, ())) for key in ranges | self._sinks}
        self._serial = SerialThread("rollcast-sinks") if self._sinks else None
        self._is_stopping = False

    async def add(self, episodes: Collection[int]) -> None:
        """The ledger has these now."""
        for place in list(self._sinks):
            await self._deliver(place, map(int, episodes))

    async def catch_up(self) -> None:
        """Delivers what a kill, or a loop that was left, has kept from a sink."""
        for place in list(self._sinks):
            stop = await self._recorder.read(Ledger.next_number)
            gaps = await self._call(place, functools.partial(self._gaps, place, stop))
            await self._deliver(place, itertools.chain(*gaps or ()))

    def _gaps(self, place: int | str, stop: int, sink: object) -> list[range]:
        return list(self._delivered[place].gaps(stop))

    async def _deliver(self, place: int | str, episodes: Iterator[int]) -> None:
        while place in self._sinks and (some := list(itertools.islice(episodes, NOTE_EVERY))):
            await self._call(place, functools.partial(self._give_rows, place, some))
            await self._store_note()

    def _give_rows(self, place: int | str, episodes: list[int], sink: Any) -> None:
        with contextlib.closing(Ledger(self._folder / files.LEDGER)) as ledger:
            for row in itertools.takewhile(lambda _: not self._is_stopping, ledger.chosen(episodes)):
                episode = row["episode"]  # the sink may change the row
                getattr(sink, "add", sink)(row)
                self._delivered[place].add(episode)

    async def _store_note(self) -> None:
        def note() -> bytes:
            ranges = {key: each.ranges() for key, each in self._delivered.items()}
            tracked = {key: ranges.pop(key) for key in list(ranges) if isinstance(key, str)}
            return files.json_bytes({"delivered": [ranges[place] for place in range(len(ranges))], "tracked": tracked})

        if self._serial:
            data = await asyncio.wrap_future(self._serial.submit(note))
            await self._recorder.call(Recorder.store_derived, {files.SINKS: data})

    async def finish(self, summary: Summary) -> None:
        self._is_stopping = True  # a resume delivers the rest
        await self._store_note()
        for place in list(self._sinks):
            await self._call(place, lambda sink: getattr(sink, "close", lambda summary: None)(summary))

    async def _call(self, place: int | str, use: Callable[[Any], T]) -> T | None:
        """Has the sinks' thread use one of them. A plug-in is opened there too."""

        def run() -> T | None:
            try:
                if isinstance(place, str) and self._sinks.get(place, "") is None:
                    self._sinks[place] = sink = plugins.load("sinks", place, "--track")(self._folder)
                    if not callable(getattr(sink, "add", sink)):
                        raise InputError(f"it gave a {type(sink).__name__}, which is no function and has no add(row)")
                return use(self._sinks[place]) if place in self._sinks else None
            except Exception as error:  # the records matter more
                name = place if isinstance(place, str) else f"sinks[{place}]"
                self._warn(f"A sink failed, and gets no more until --resume: {name} ({brief(error)}).")
                if explain(error) != brief(error):
                    log.warning(explain(error))
                del self._sinks[place]
                return None

        assert self._serial
        result: T | None = await asyncio.wrap_future(self._serial.submit(run))
        return result

    def close(self) -> None:
        if self._serial:
            self._serial.stop()
