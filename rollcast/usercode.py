"""The user's own code and files: loading them by name, naming them, and sending them to actors."""

import functools
import hashlib
import importlib
import inspect
import io
import linecache
import marshal
import os
import pickle
import re
import site
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rollcast.errors import InputError, explain, suggest
from rollcast.standalone.global_generators import IMPORT_SEED, States, seeded
from rollcast.standalone.instances import EnvSettings, is_built_anew, restore, settings_of
from rollcast.standalone.loading import add_to_path as add_to_path
from rollcast.standalone.loading import defined_in, import_module, parsing, states_after_import
from rollcast.standalone.objects import walk
from rollcast.standalone.views import View, linked_views

EXTRAS = {  # the extra that brings each optional module
    "Box2D": "box2d",
    "mujoco": "mujoco",
    "ale_py": "atari",
    "minigrid": "minigrid",
    "envpool": "envpool",
    "stable_baselines3": "sb3",
    "sb3_contrib": "sb3",
    "onnxruntime": "onnx",
    "torch": "torch",
    "jax": "gymnax",
    "gymnax": "gymnax",
    "brax": "brax",
    "mujoco_playground": "playground",
    "pettingzoo": "pettingzoo",
    "minari": "minari",
    "h5py": "minari",
    "obstore": "s3",
    "boto3": "s3",
    "mlflow": "mlflow",
    "wandb": "wandb",
    "huggingface_hub": "hub",
    **dict.fromkeys(("tree", "lz4", "ormsgpack"), "rllib"),
    "pandas": "tables",
    "pyarrow": "tables",
    "shimmy": "dm-control",
    "dm_control": "dm-control",
}
_mirror: list[Path] = []  # where this node holds the copy of the caller's files, if it is another node


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle's own gives all code the file name "<dynamic-code>", and loses what was set in some environments."""

    def dump(self, value: object) -> None:
        self._views = linked_views(part for _, part in walk(value, through_code=True))
        super().dump(value)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            # The lines go along, since a notebook's cell has no file, and another node lacks a script's.
            return _load_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if id(value) in self._views:
            return View.array, (self._views[id(value)],)
        if is_built_anew(value):
            return _load_env, (type(value), value.__getstate__(), settings_of(value))
        return super().reducer_override(value)


def _load_env(kind: type[Any], arguments: object, settings: EnvSettings) -> Any:
    env = object.__new__(kind)
    env.__setstate__(arguments)
    restore(env, settings)
    return env


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)  # with no time, it is never dropped
    return code


def dumps_with_sources(value: object) -> bytes:
    _Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return data.getvalue()


def use_mirror(root: Path) -> None:
    _mirror[:] = [root]


def locate(path: str | Path) -> Path:
    """Where a file that the caller named lies on this node."""
    path = Path(path)
    for root in _mirror:
        if path.is_absolute() and os.path.exists(copy := root / path.relative_to(path.anchor)):
            return copy
    return path


def _named_path(value: Any) -> Path | None:
    is_path = isinstance(value, Path) or (isinstance(value, str) and value.strip("./") and len(value) < 1024)
    return Path(value) if is_path else None


def named_files(values: Iterable[object]) -> list[Path]:
    """The files and folders among some arguments and references."""
    values = [value.rpartition(":")[0] if isinstance(value, str) and is_reference(value) else value for value in values]
    return [Path(os.path.abspath(path)) for path in map(_named_path, values) if path and os.path.exists(path)]


def located(args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with the caller's absolute paths turned to this node's copies."""
    moved = {name: locate(path) for name, value in args.items() if (path := _named_path(value))}
    return {
        name: type(value)(moved[name]) if name in moved and moved[name] != Path(value) else value
        for name, value in args.items()
    }


def located_reference(reference: str) -> str:
    """`file.py:name` with this node's copy of the file."""
    where, _, name = reference.rpartition(":")
    return f"{locate(where)}:{name}" if where.endswith(".py") else reference


def missing_package(module: str, purpose: str) -> InputError:
    package = module.partition(".")[0]
    if package == "gym":
        return InputError(
            f"{purpose} imports the old package gym, which is not installed. Write `import gymnasium as gym` in its "
            "place. The environment's old reset() and step() can stay as they are."
        )
    command = f'pip install ".[{EXTRAS[package]}]" in Rollcast\'s checkout' if package in EXTRAS else "pip"
    return InputError(f"{purpose} needs the module {package}, which is not installed. Install it with {command}.")


def require(module: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_package(error.name or module, purpose) from None


def is_reference(text: str) -> bool:
    """Whether this reads as `file.py:name` or `module:name`."""
    return re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d][\w.]*", text) is not None


def names_function(choice: object) -> bool:
    """For an option that also takes a path into `info`, which may begin with a word and a colon too."""
    return isinstance(choice, str) and not choice.startswith(("start:", "sum:", "obs:")) and is_reference(choice)


def absolute(reference: str) -> str:
    """The reference in a form that holds in any working folder."""
    where, _, name = reference.rpartition(":")
    return f"{Path(os.path.expanduser(where)).resolve()}:{name}" if where.endswith(".py") else reference


def load(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    return defined_in(load_module(where), where, name)


def load_module(where: str, prefixes: Callable[[], Sequence[str]] = tuple) -> ModuleType:
    """`prefixes` gives the names that may stand in a module's place, for the message about a missing one."""
    try:
        if where.endswith(".py"):
            return import_module(str(locate(Path(os.path.expanduser(where)).resolve())))
        add_to_path(Path.cwd())
        return import_module(where)
    except InputError:
        raise
    except ModuleNotFoundError as error:
        if f"{where}.".startswith(f"{error.name}.") and error.name not in EXTRAS:
            advice = f"Install it, or name a file as file.py:name.{suggest(where, prefixes())}"
            raise InputError(f"There is no module {where}. {advice}") from None
        raise missing_package(error.name or where, where) from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{where} could not be imported:\n{explain(error)}") from None


def generator_states(code: "str | Portable") -> States:
    return states_after_import(load_module(code.rpartition(":")[0])) if isinstance(code, str) else {}


def own_module_files() -> Iterator[Path]:
    """The files of imported modules that are no part of Python, an installed package or Rollcast."""
    installed = [Path(folder) for folder in (sys.prefix, sys.base_prefix, site.getusersitepackages())]
    for module in list(sys.modules.values()):
        file, package = (getattr(module, "__dict__", {}).get(name) for name in ("__file__", "__package__"))
        if isinstance(file, str) and str(package).partition(".")[0] != "rollcast" and os.path.isfile(file):
            path = Path(file).absolute()
            if "site-packages" not in path.parts and not any(map(path.is_relative_to, installed)):
                yield path


def _definition(value: object) -> Any:
    return value if inspect.isclass(value) or inspect.isroutine(value) else type(value)


def _is_importable(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    top = module.__name__.partition(".")[0]
    try:
        return any(finder.find_spec(top, None) for finder in sys.meta_path if "pytest" not in type(finder).__module__)
    except (ImportError, AttributeError):
        return False


def name_of(value: object) -> str:
    """`module:name` if another process can load the object by that; otherwise a label in angle brackets."""
    definition = _definition(value)
    module = sys.modules.get(definition.__module__)
    if _is_importable(module) and getattr(module, definition.__qualname__, None) is value:
        return f"{definition.__module__}:{definition.__qualname__}"
    if hasattr(value, "unwrapped") and not inspect.isclass(value):  # an environment, under its wrappers
        return f"<{getattr(getattr(value, 'spec', None), 'id', type(value.unwrapped).__qualname__)}>"
    anonymous = isinstance(value, functools.partial) or definition.__name__ == "<lambda>"
    return f"<{definition.__name__.strip('<>')} {checksum(value)[:8]}>" if anonymous else f"<{definition.__qualname__}>"


def checksum(value: object) -> str:
    """A digest of a file, or of the source text that defines an object, where that can be had."""
    if isinstance(value, Path):
        with value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(b"".join(_identity(value))).hexdigest()


def value_key(*values: object) -> str:
    """A key that differs wherever the values do, even in one element of a large array. Equal ones mostly share it."""
    digest = hashlib.sha256()
    for value in values:
        try:
            digest.update(cloudpickle.dumps(value))
        except Exception:  # with workers=0 it need not be picklable, and then nothing shows that it is unchanged
            digest.update(os.urandom(16))
    return digest.hexdigest()


def _identity(value: object) -> Iterator[bytes]:
    if isinstance(value, functools.partial):
        yield from _identity(value.func)
        yield re.sub(r" at 0x\w+", "", repr((value.args, sorted(value.keywords.items())))).encode()
    elif inspect.isfunction(value) and value.__name__ == "<lambda>":  # its source is the whole line around it
        code = value.__code__
        yield code.co_code + re.sub(r" at 0x\w+|, line \d+", "", repr((code.co_consts, code.co_names))).encode()
    else:
        try:
            with parsing():
                text = inspect.getsource(_definition(value))
        except (OSError, TypeError):
            text = _definition(value).__qualname__
        yield text.encode()
        if callable(state_dict := getattr(value, "state_dict", None)) and not inspect.isclass(value):
            for tensor in state_dict().values():
                yield tensor.detach().cpu().float().numpy().tobytes() if hasattr(tensor, "detach") else b""


@dataclass(frozen=True)
class Portable:
    """Wraps a user's object for sending to an actor. Code that cannot be imported there is pickled by value."""

    value: Any

    def __repr__(self) -> str:
        return f"Portable({name_of(self.value)})"  # the same in every process

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[bytes]]:
        holders = (getattr(self.value, name, None) for name in ("entry_point", "func", "function", "__wrapped__"))
        is_holder = not inspect.isclass(self.value) and _is_importable(sys.modules.get(type(self.value).__module__))
        inner = next(filter(callable, holders), self.value) if is_holder else self.value  # as in a partial
        module = sys.modules.get(_definition(inner).__module__)
        by_value = module is not None and module.__name__ != "__main__" and not _is_importable(module)
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            return _unpack, (dumps_with_sources(self.value),)
        except Exception as error:
            raise InputError(
                f"{name_of(self.value)} cannot be sent to the actors ({error}). Build whatever cannot be pickled "
                "inside its constructor, or run in this process with workers=0."
            ) from None
        finally:
            if by_value:
                cloudpickle.unregister_pickle_by_value(module)


def _unpack(data: bytes) -> Portable:
    with seeded(IMPORT_SEED):  # unpickling imports the user's modules
        return Portable(cloudpickle.loads(data))


def resolve(code: str | Portable) -> Any:
    """The object behind a reference or inside a Portable."""
    return code.value if isinstance(code, Portable) else load(code)


def function(choice: object, flag: str, argument: str) -> str | Portable:
    """An option's function, given itself or by name, in a form that can be sent to actors."""
    if callable(choice):
        return Portable(choice)
    if not (isinstance(choice, str) and is_reference(choice) and callable(load(choice))):
        raise InputError(f"{choice!r} is not a function. For {flag}, write file.py:name of one that takes {argument}.")
    return absolute(choice)
