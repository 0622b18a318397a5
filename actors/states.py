"""An episode's states, one for each frame of its video: saved as it plays, and loaded again to draw it."""

import io
import struct
import zlib
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

from rollcast.actors.camera import EpisodeProgress
from rollcast.envs.batch import EnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import RunError, brief
from rollcast.standalone.states import StateAccess

HEADER = struct.Struct("<qddq")  # before each state: its step, the last reward, the return so far, and its size
MOST_IN_MEMORY = 2**24  # bytes for each slot. A longer episode goes to a scratch file


def _access(batch: EnvBatch, slot: int) -> StateAccess:
    if not (access := batch.state_access(slot)):
        raise RunError("The simulator does not give its state.")
    return access


class StateRecording:
    """Saves the states of one episode. It never raises: a failure becomes its `problem`, and the episode goes on."""

    def __init__(self, batch: EnvBatch, slot: int) -> None:
        self._file, self.problem = SpooledTemporaryFile(MOST_IN_MEMORY), ""  # noqa: SIM115
        try:
            self._save = _access(batch, slot).save
        except Exception as error:
            self._fail(error)

    def add(self, progress: EpisodeProgress) -> None:
        if not self.problem:
            try:
                state = self._save()
                self._file.write(HEADER.pack(progress.step, progress.reward, progress.total, len(state)) + state)
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        self.problem = f"Its states could not be saved ({brief(error)}). Give --capture live."

    def packed(self) -> bytes:
        self._file.seek(0)
        return zlib.compress(self._file.read(), 1)

    def discard(self) -> None:
        self._file.close()


def load_states(batch: EnvBatch, slot: int, packed: bytes, progress: EpisodeProgress) -> Iterator[None]:
    """Puts the slot, which has been reset, into each state in turn, and brings `progress` up to it."""
    access, file = _access(batch, slot), io.BytesIO(zlib.decompress(packed))
    while header := file.read(HEADER.size):
        progress.step, progress.reward, progress.total, size = HEADER.unpack(header)
        try:
            access.load(file.read(size))
        except Exception as error:
            raise RunError(f"Its states could not be loaded ({brief(error)}). Give --capture live.") from None
        if not progress.step:
            batch.reset_camera(slot)
        yield


def spec_for_replay(spec: GroupSpec) -> GroupSpec:
    """With one slot, except for an engine. Its slots may not be built alike, so each draws its own episodes."""
    return spec if spec.group.traits.is_vector_env else spec.narrowed(1)
