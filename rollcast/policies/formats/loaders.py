"""Model files as policies. Their bytes are read once, here, so every actor plays the same snapshot."""

import contextlib
import functools
import hashlib
import importlib.util
import io
import logging
import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rollcast import plugins, usercode
from rollcast.data.training import SavedTraining
from rollcast.errors import InputError, UntrustedError, suggest
from rollcast.options.settings import Settings
from rollcast.policies.ppo import read_checkpoint
from rollcast.policies.source import PolicySource
from rollcast.usercode import Portable

TorchFile = Literal["export", "script", "pickle"]
OLD_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # how torch.save began its files before version 1.6
log = logging.getLogger("rollcast")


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
            f"the network, call network.load_state_dict(torch.load({path.name!r})), and give --policy file.py:network. "
            "For many such files, give --loader file.py:load, where load(path) does that."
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


def model_options(settings: Settings, *own: str) -> dict[str, Any]:
    """`deterministic` and `device`, once the policy's arguments are known to make sense."""
    for name in settings.policy.policy_args.keys() - {"device", *own}:
        raise InputError(f"This policy takes no argument {name!r}, only {', '.join(['device', *own])}.")
    device = settings.policy.policy_args.get("device", "cuda" if settings.actors.gpus_per_worker else "cpu")
    options = {"deterministic": settings.policy.deterministic is not False, "device": str(device)}
    if "rescale" in settings.policy.policy_args:
        if not isinstance(rescale := settings.policy.policy_args["rescale"], bool):
            raise InputError(f"--policy-arg rescale must be true or false, not {rescale!r}.")
        options["rescale"] = rescale
    return options


def _need(module: str, path: Path) -> None:
    if importlib.util.find_spec(module) is None:
        raise usercode.missing_package(module, path.name)


@dataclass(frozen=True)
class ModelFile:
    """What a built-in format's `load(path)` gives. It is read once the run's options, such as the device, are known."""

    reader: Callable[[Path, Settings], PolicySource]
    path: Path

    def source(self, settings: Settings) -> PolicySource:
        return self.reader(self.path, settings)


@dataclass(frozen=True)
class FolderFormat:
    """A built-in format whose models are folders, and whose library's objects can be given as they are."""

    holds: Callable[[Path], bool]
    reader: Callable[[Path, Settings], PolicySource]
    adapter: Callable[[object, Settings], tuple[str, dict[str, Any]] | None]  # gives a class, and its arguments

    def __call__(self, path: Path) -> ModelFile:
        return ModelFile(self.reader, path)


def folder_source(folder: Path, code: str, parts: Mapping[str, str], options: dict[str, Any]) -> PolicySource:
    """`parts` are the folders that the workers read, which may be too large to send with each group."""
    files = sorted(path for part in parts.values() for path in Path(part).rglob("*") if path.is_file())
    contents = [usercode.checksum(path).encode() for path in files]
    return _source(folder, contents, f"formats.{code}", parts, options, files=tuple(map(str, files)))


@functools.cache
def _folder_formats() -> dict[str, Callable[[Path], bool]]:
    found = {}
    for name in plugins.names("policies"):
        with contextlib.suppress(InputError):  # that is told to whoever uses it
            found[name] = getattr(plugins.load("policies", name, name), "holds", None)
    return {name: holds for name, holds in found.items() if holds}


def format_of_folder(folder: Path) -> str | None:
    """The plug-in for which this folder is one model."""
    return next((name for name, holds in _folder_formats().items() if holds(folder)), None)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        hint = suggest(path.name, (other.name for other in path.parent.glob(f"*{path.suffix}")))
        raise InputError(f"The policy {path} cannot be read: {error.strerror}.{hint}") from None


def searched_suffixes() -> list[str]:
    """Those that mark a policy in a folder. Other .pt files, such as an optimiser's state, often lie beside one."""
    return [f".{name}" for name in plugins.names("policies") if name not in ("pt", "pth", *_folder_formats())]


def _checkpoint(path: Path, settings: Settings) -> PolicySource:
    content = read_bytes(path)
    steps = read_checkpoint(content, path)[0]["steps"]
    options = model_options(settings)
    training = SavedTraining(steps=steps, settings={"algorithm": "rollcast train"})
    return _source(path, [content], "ppo:TrainedPolicy", {"content": content}, options, training=training)


def _onnx(path: Path, settings: Settings) -> PolicySource:
    content = read_bytes(path)
    options = model_options(settings, "rescale")
    _need("onnxruntime", path)
    data = [(each.name, each.read_bytes()) for each in [path.with_name(f"{path.name}.data")] if each.is_file()]
    files = [(path.name, content), *data]
    return _source(
        path,
        [part for _, part in files],
        "formats.networks:OnnxPolicy",
        {"files": files},
        options,
        library="onnxruntime",
    )


def _torch(path: Path, settings: Settings) -> PolicySource:
    content = read_bytes(path)
    options = model_options(settings, "rescale")
    _need("torch", path)
    kind = "export" if path.suffix == ".pt2" and zipfile.is_zipfile(path) else torch_file_kind(path)
    if kind is None:
        writer = "torch.export.save" if path.suffix == ".pt2" else "torch.jit.save"
        raise InputError(f"{path} is cut off, or is not from {writer}. Copy or export it again.")
    check_is_playable(path, content, kind, settings.policy.trust_code)
    return _source(
        path, [content], "formats.torch_policy:TorchPolicy", {"module": content, "kind": kind}, options, library="torch"
    )


def _source(
    path: Path, contents: list[bytes], code: str, args: Mapping[str, Any], options: dict[str, Any], **more: Any
) -> PolicySource:
    checksum = hashlib.sha256(b"".join(contents)).hexdigest()
    details = {"deterministic": options["deterministic"], **more.pop("details", {})}
    return PolicySource(
        str(path), checksum, f"rollcast.policies.{code}", Portable({**args, **options}), details, **more
    )


def _sb3(path: Path, settings: Settings) -> PolicySource:
    from rollcast.policies.formats.sb3_agent import Library, read_agent

    content = read_bytes(path)
    options = model_options(settings, "statistics")
    agent = read_agent(path, content, settings.policy.policy_args, settings.policy.trust_code)
    _need(agent.policy_class.module.partition(".")[0] if isinstance(agent.policy_class, Library) else "torch", path)
    _need("stable_baselines3", path)
    if settings.policy.deterministic is None and agent.plays_atari:
        options["deterministic"] = False  # as in the Zoo's published scores
    statistics = [array.tobytes() for pair in agent.statistics.values() for array in pair]
    details: dict[str, Any] = {"algorithm": agent.algorithm, "normalised": bool(statistics)}
    if agent.files:
        details["files"] = [os.path.relpath(file, path.parent) for file in agent.files]
        log.info(f"With {path.name}, these files are used: {', '.join(details['files'])}.")
    return _source(
        path,
        [content, *statistics],
        "formats.sb3_policy:Sb3Policy",
        {"agent": agent},
        options,
        details=details,
        wrappers=agent.wrappers,
        env_args=agent.env_args,
        training=agent.training,
    )


load_sb3 = functools.partial(ModelFile, _sb3)
load_onnx = functools.partial(ModelFile, _onnx)
load_torch = functools.partial(ModelFile, _torch)
load_checkpoint = functools.partial(ModelFile, _checkpoint)
