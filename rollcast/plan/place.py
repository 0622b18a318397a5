"""Where a run is recorded, and whether it continues one that lies there."""

import hashlib
import itertools
import os
import sys
from pathlib import Path

from rollcast.recording import run_folder as files
from rollcast.recording.downloads import local_folder
from rollcast.recording.uploads import Upload
from rollcast.runtime import slurm
from rollcast.runtime.store import Store, is_url

_runs_begun = itertools.count()


class Place:
    """`folder` is on this machine, and None until Rollcast has chosen a name. For a URL, `upload` keeps the store."""

    def __init__(self, out: str | os.PathLike[str] | None, resume: bool, may_carry_on: bool) -> None:
        """With `may_carry_on`, a SLURM job that was requeued resumes its own run unasked."""
        self.job = _this_run_of_the_job() if may_carry_on else ""
        if self.job and slurm.is_requeued() and not resume and (own := _begun_by(self.job, out)):
            out, resume = own, True
        self.upload = Upload(str(out)) if is_url(out) else None
        self.folder: Path | None = None
        if self.upload:
            self.upload.prepare(resume)
            self.folder = self.upload.folder
        elif out is not None:
            self.folder = (local_folder(out) if resume else files.out_path(out)).absolute()
        self.is_resuming = bool(self.folder and resume and files.holds_run(self.folder))


def _this_run_of_the_job() -> str:
    """A job may have several commands, and a program several runs."""
    if not (job := slurm.job_id()):
        return ""
    command = hashlib.sha256(repr(sys.argv).encode(errors="replace")).hexdigest()[:8]
    return f"{job}/{command}/{next(_runs_begun)}"


def _begun_by(job: str, out: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
    if is_url(out):
        found = Store(str(out)).read(files.DESCRIPTION)
        return out if found and f'"{job}"'.encode() in found[0] else None
    folders = sorted(Path(files.RUNS).glob("*")) if out is None else [files.out_path(out)]
    return next((each for each in folders if files.read_json(each / files.DESCRIPTION).get("job") == job), None)
