"""An episode's states, one for each frame of its video: saved as it plays, and loaded again to draw it."""

import io
import itertools
import struct
import zlib
from collections import deque
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

from rollcast.actors.camera import Camera, EpisodeProgress
from rollcast.data.records import StatesJob
from rollcast.envs.batch import EnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import RunError, brief
from rollcast.media.frames import alike
from rollcast.standalone import wire
from rollcast.standalone.states import StateAccess

HEADER = struct.Struct("<qddq")  # before each state: its step, the last reward, the return so far, and its size
MOST_IN_MEMORY = 2**24  # bytes for each slot. A longer episode goes to a scratch file
LAST_IMAGE = -1  # as a step: what follows is the last state's image, and no state
STATES_LACK = (
    "Its last frame showed something that the simulator's state does not hold, so a video drawn from its states would "
    "be wrong. Add that to get_state() and set_state(), or run with --capture live."
)


def _access(batch: EnvBatch, slot: int) -> StateAccess:
    if not (access := batch.state_access(slot)):
        raise RunError("The simulator does not give its state.")
    return access


class StateRecording:
    """Saves the states of one episode. It never raises: a failure becomes its `problem`, and the episode goes on."""

    def __init__(self, batch: EnvBatch, slot: int) -> None:
        self._batch, self._slot, self._last = batch, slot, b""
        self._file, self.problem = SpooledTemporaryFile(MOST_IN_MEMORY), ""  # noqa: SIM115
        try:
            self._save = _access(batch, slot).save
        except Exception as error:
            self._fail(error)

    def add(self, progress: EpisodeProgress, final: bool = False) -> None:
        """Where an engine has reset the slot within the last step, the state before stands in."""
        if not self.problem:
            try:
                if not final or self._batch.has_final_state(self._slot):
                    self._last = self._save()
                self._write(progress.step, progress.reward, progress.total, self._last)
            except Exception as error:
                self._fail(error)

    def add_last_image(self, camera: Camera) -> None:
        """Of the state that was added last."""
        try:
            self._write(LAST_IMAGE, 0, 0, wire.to_bytes(camera.lone_image(self._batch, self._slot)))
        except Exception as error:
            self._fail(error)

    def _write(self, step: int, reward: float, total: float, data: bytes) -> None:
        self._file.write(HEADER.pack(step, reward, total, len(data)) + data)

    def _fail(self, error: Exception) -> None:
        self.problem = self.problem or f"Its states could not be saved ({brief(error)}). Give --capture live."

    def packed(self) -> bytes:
        self._file.seek(0)
        return zlib.compress(self._file.read(), 1)

    def discard(self) -> None:
        self._file.close()


def _records(packed: bytes) -> Iterator[tuple[int, float, float, bytes]]:
    file = io.BytesIO(zlib.decompress(packed))
    while header := file.read(HEADER.size):
        step, reward, total, size = HEADER.unpack(header)
        yield step, reward, total, file.read(size)


def load_states(batch: EnvBatch, slot: int, packed: bytes, progress: EpisodeProgress) -> Iterator[None]:
    """Puts the slot, which has been reset, into each state in turn, and brings `progress` up to it."""
    access = _access(batch, slot)
    for record in itertools.takewhile(lambda record: record[0] != LAST_IMAGE, _records(packed)):
        progress.step, progress.reward, progress.total, state = record
        try:
            access.load(state)
        except Exception as error:
            raise RunError(f"Its states could not be loaded ({brief(error)}). Give --capture live.") from None
        if not progress.step:
            batch.reset_camera(slot)
        yield


def check_last_image(batch: EnvBatch, slot: int, job: StatesJob, camera: Camera) -> None:
    """Raises RunError unless the last state looks as it did when it was played, where that image was kept."""
    ((step, _, _, image),) = deque(_records(job.states), maxlen=1)
    if step == LAST_IMAGE:
        batch.reset(slot, job.seed or 0, job.index)
        deque(load_states(batch, slot, job.states, EpisodeProgress()), maxlen=0)
        if not alike(camera.lone_image(batch, slot), wire.from_bytes(image)):
            raise RunError(STATES_LACK)


def spec_for_replay(spec: GroupSpec) -> GroupSpec:
    """With one slot, except for an engine. Its slots may not be built alike, so each draws its own episodes."""
    return spec if spec.group.traits.is_vector_env else spec.narrowed(1)
