"""Checksums of files and folders, and the user's modules that some code imports."""

import ast
import contextlib
import glob
import hashlib
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

MOST_FILES, MOST_BYTES, BLOCKS = 10_000, 2**30, 64  # for each named path. Beyond the bytes, its files are sampled
WEIGHTS_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".onnx", ".zip", ".msgpack")
DATA_SUFFIXES = (".npy", ".npz", ".pkl", ".h5", ".csv", ".parquet", ".json", ".yaml", ".yml", ".toml", ".xml", ".urdf")


def digest(*texts: object) -> str:
    return hashlib.sha256(repr(texts).encode(errors="replace")).hexdigest()[:16]


def module_files(imports: Iterable[tuple[str, Path]]) -> Iterator[Path]:
    """The user's own. Each module comes with the folder of the code that imports it."""
    for module, folder in imports:
        if module and module.partition(".")[0] != "rollcast":
            for place in (each.joinpath(*module.split(".")) for each in (folder, Path.cwd())):
                yield from filter(os.path.isfile, (Path(f"{place}.py"), place / "__init__.py"))


def _parsed(path: Path) -> ast.AST:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # whoever loads it tells the user
        return ast.parse(path.read_bytes())
    return ast.Pass()


def with_imports(paths: Iterable[Path]) -> list[Path]:
    found = list(dict.fromkeys(paths))
    for path in found:
        nodes = list(ast.walk(_parsed(path)))
        modules = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
        modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        own = module_files((module, path.parent) for module in modules)
        found += [each for each in dict.fromkeys(own) if each not in found]
    return found


def _files_in(path: Path) -> list[Path]:
    """Hidden files, such as a download's locks, are no part of a folder. Nor is the calling script."""
    if not os.path.isdir(path):
        return [path] if os.path.isfile(path) else []
    names = itertools.islice(glob.iglob("**", root_dir=path, recursive=True), MOST_FILES)
    files, script = (path / name for name in sorted(names)), Path(sys.argv[0]).absolute()
    return [file for file in files if os.path.isfile(file) and file.suffix != ".pyc" and file != script]


def stamp(path: Path) -> list[tuple[Path, int, int]]:
    """Changes when a run writes there. Weights or code that are replaced meanwhile are someone else's work."""
    stamps = []
    for file in (file for file in _files_in(path) if file.suffix not in (*WEIGHTS_SUFFIXES, ".py")):
        with contextlib.suppress(OSError):
            stamps.append((file, file.stat().st_size, file.stat().st_mtime_ns))
    return stamps


def path_checksum(path: Path, most_bytes: int = MOST_BYTES) -> str:
    """Empty if it holds no byte, like a file that is only a signal."""
    if path.suffix == ".py":
        return digest(ast.dump(_parsed(path)))
    files, found = _files_in(path), []
    for file in files:
        with contextlib.suppress(OSError):
            if size := file.stat().st_size:
                found.append((file.relative_to(path).as_posix(), size, _sampled(file, size, most_bytes // len(files))))
    return digest(*found) if found else ""


def _sampled(path: Path, size: int, most_bytes: int) -> str:
    """All of a file that is no larger."""
    found = hashlib.sha256()
    with path.open("rb") as file:
        for block in range(BLOCKS):
            file.seek(block * size // BLOCKS)
            found.update(file.read(min(size, most_bytes) // BLOCKS + 1))
    return found.hexdigest()
