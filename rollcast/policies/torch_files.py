"""Tells PyTorch's kinds of file apart, and says what one lacks if it cannot be played."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from rollcast import usercode
from rollcast.core.errors import InputError, UntrustedError

TorchFile = Literal["export", "script", "pickle"]
OLD_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # how torch.save began its files before version 1.6


def torch_file_kind(path: Path) -> TorchFile | None:
    """From torch.jit.save, from torch.save, or neither. No code of the file's is run."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        with path.open("rb") as file:
            return "pickle" if file.read(len(OLD_MAGIC)) == OLD_MAGIC else None
    except OSError:
        return None
    return "script" if "constants.pkl" in names else "pickle" if "data.pkl" in names else None


def check_is_playable(path: Path, content: bytes, kind: TorchFile, trusted: bool) -> None:
    if kind == "pickle" and isinstance(weights := _plain_content(path, content), Mapping):
        names = ", ".join(map(str, list(weights)[:3])) + (", ..." if len(weights) > 3 else "")
        raise InputError(
            f"{path} is a state dict ({names}): it has weights, but lacks the network's class. In a Python file, build "
            f"the network, call network.load_state_dict(torch.load({path.name!r})), and give --policy file.py:network."
        )
    if not trusted:
        what = {"export": "an export that holds pickles", "script": "TorchScript"}.get(kind, "a pickled Python object")
        raise UntrustedError(
            f"{path} is {what}, and loading it runs code. If you trust whoever made it, pass --trust-code."
        )


def _plain_content(path: Path, content: bytes) -> Any:
    torch = usercode.require("torch", path.name)
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # it holds more than tensors and containers
        return None
