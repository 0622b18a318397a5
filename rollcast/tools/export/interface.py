"""What an export format is, and what it is given."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rollcast.data.entries import Row
from rollcast.data.records import Episode
from rollcast.data.transitions import EpisodeArrays
from rollcast.errors import InputError
from rollcast.recording.formats import Description
from rollcast.recording.ledger import Ledger

BATCH_BYTES, BATCH_STEPS = 2**25, 20_000  # of the episodes that are held at once
Episodes = Iterable[tuple[Row, EpisodeArrays]]  # each with its row of the ledger


@dataclass(frozen=True)
class Export:
    """The episodes that the user has chosen to export.

    Attributes:
        description: The content of the run's run.json.
    """

    description: Description
    ledger: Ledger
    numbers: list[int]
    arrays: Episodes
    name: str  # of a data set
    adds_images: bool

    def rows(self) -> Iterator[Row]:
        """Their rows of the ledger, in order."""
        return iter(self.ledger.chosen(self.numbers))

    def episodes(self) -> Iterator[Episode]:
        """Their arrays, in order and once, for a format that `holds_observations`."""
        return (arrays.as_episode(row) for row, arrays in self.arrays)


@dataclass(frozen=True)
class ExportFormat:
    """A format for `rollcast export --to`.

    Attributes:
        write: Makes a file or a folder at the path, which Rollcast moves into place once it is whole.
        suffix: That of its file, such as ".csv". A folder has none.
        holds_observations: It reads `episodes()`, and so takes `--picture` and `--skip-diverged`.
        holds_errors: Its `rows()` include the episodes that could not be played.
        holds_successes: It needs each step's success, for which a kept episode may have to be replayed.
        names_data_sets: `--out` is a folder of data sets, and `--name` that of the new one.
    """

    write: Callable[[Export, Path], object]
    suffix: str = ""
    holds_observations: bool = False
    holds_errors: bool = False
    names_data_sets: bool = False
    holds_successes: bool = False

    def __post_init__(self) -> None:
        if self.suffix and not self.suffix.startswith("."):
            raise InputError(f"An ExportFormat's suffix begins with a dot: write {'.' + self.suffix!r}.")
