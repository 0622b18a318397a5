"""Says where the packages are. The rest is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

# Through these links, an editable install is a plain path, which editors and type checkers can follow.
LINKED = {"": "src"}
# For a clone that has no symlinks.
MAPPED = {"rollcast": "rollcast"} | {f"rollcast.{name}": name for name in ("actors", "learner", "recording")}

setup(package_dir=LINKED if Path("src/rollcast").is_symlink() else MAPPED)
