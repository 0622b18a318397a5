"""Videos on the disk. One of PNG frames is a folder there, and a zip in memory."""

import io
import shutil
import zipfile
from pathlib import Path

from rollcast.options.settings import VIDEO_SUFFIXES
from rollcast.recording.run_folder import partial_for, replacing

FORMATS = {suffix: name for name, suffix in VIDEO_SUFFIXES.items()}

PNG_ENDING, GIF_ENDING = b"IEND\xaeB`\x82", b"\0;"


def write_video(path: Path, data: bytes) -> None:
    """It appears whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != VIDEO_SUFFIXES["png"]:
        with replacing(path) as file:
            file.write(data)
        return
    partial = partial_for(path)
    try:
        zipfile.ZipFile(io.BytesIO(data)).extractall(partial)
        for frame in path.glob("[0-9]" * 6 + "*.png"):
            frame.unlink()
        partial.replace(path)  # fails if the folder holds anything else
    finally:
        remove(partial)


def read_video(path: Path) -> bytes:
    if not path.is_dir():
        return path.read_bytes()
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for frame in sorted(path.glob("*.png"), key=lambda frame: (len(frame.name), frame.name)):
            archive.writestr(frame.name, frame.read_bytes())
    return data.getvalue()


def is_whole(path: Path) -> bool:
    """False for a video that was cut off, as by an interrupted copy. It reads the packets, and decodes none."""
    if path.is_dir():
        frames = list(path.glob("*.png"))
        has_last = (path / f"{len(frames) - 1:06}.png").exists()
        return has_last and all(frame.read_bytes().endswith(PNG_ENDING) for frame in frames)
    if path.suffix == VIDEO_SUFFIXES["gif"] and not path.read_bytes().endswith(GIF_ENDING):
        return False
    if path.suffix == VIDEO_SUFFIXES["avi"]:  # its header gives its size, and a player needs the index at its end
        with path.open("rb") as file:
            if 8 + int.from_bytes(file.read(8)[4:], "little") > path.stat().st_size:
                return False
    import av

    try:
        with av.open(str(path)) as container:
            packets = [packet.is_corrupt for packet in container.demux(video=0) if packet.size]
            return len(packets) >= max(1, container.streams.video[0].frames) and not any(packets)
    except (av.FFmpegError, IndexError):
        return False


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
