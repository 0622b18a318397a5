"""Whether the code that a run folder names may be run. docs/trust.md has the rules."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollcast import plugins
from rollcast.data.groups import Group
from rollcast.envs.wrappers import BUILT_IN
from rollcast.errors import UntrustedError
from rollcast.recording.formats import Description, group_to_json

# The keys that can name code, in run.json and in a group's description.
RUN_KEYS = ("env", "policy", "settings", "typed_arguments", "working_folder")
GROUP_KEYS = ("env", "env_args", "wrappers", "options", "varied", "fields", "observe", "policy", "policy_label")
WRAPPERS_WITH_EFFECTS = ("RecordVideo", "HumanRendering")


def _digest(stored: Mapping[str, object], keys: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps([stored.get(key) for key in keys], sort_keys=True).encode()).hexdigest()


class Trust:
    """This user's record of one run: digests of all in it that names code. So a folder may move, but not be edited."""

    def __init__(self, description: Description) -> None:
        data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
        self._path = Path(data, "rollcast", "trusted", _digest(description, ["started"]))
        self._own, self._digests = _digest(description, RUN_KEYS), set[str]()
        self._read()

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            self._digests.update(self._path.read_text("ascii", "replace").split())

    def holds(self, group: Group | None = None) -> bool:
        wanted = {self._own, *([_digest(group_to_json(group), GROUP_KEYS)] if group else [])}
        if not wanted <= self._digests:
            self._read()  # a run that goes on adds groups
        return wanted <= self._digests

    def add(self) -> None:
        self._add({self._own})

    def add_groups(self, groups: Iterable[Group]) -> None:
        self._add({_digest(group_to_json(group), GROUP_KEYS) for group in groups})

    def _add(self, digests: set[str]) -> None:
        if new := digests - self._digests:
            self._digests |= new
            with contextlib.suppress(OSError):  # with no writable home, later commands ask for --trust-code
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with self._path.open("a", encoding="ascii") as file:
                    file.write("".join(f"{each}\n" for each in new))

    def check(self, folder: Path, named: Iterable[str], group: Group | None = None) -> None:
        """Refuses the code and files that the folder has `named`, unless it is trusted."""
        if not self.holds(group) and (first := next(iter(named), None)):
            raise UntrustedError(
                f"{folder} names code or a file to load ({first!r:.200}), and you have not made or trusted that folder "
                "here. If you trust whoever made it, give --trust-code once."
            )


def paths_in(arguments: object) -> Iterator[str]:
    """The texts that may name a file, a module or an address."""
    if isinstance(arguments, Path) or (isinstance(arguments, str) and re.search(r"[/\\.:]", arguments)):
        yield str(arguments)
    if isinstance(arguments, Mapping | list | tuple):
        for part in arguments.values() if isinstance(arguments, Mapping) else arguments:
            yield from paths_in(part)


def code_in_images(sources: Iterable[object]) -> Iterator[str]:
    return paths_in([each for each in sources if not str(each).startswith(("obs:", "camera:"))])


def code_in_video_options(options: Mapping[str, Any]) -> Iterator[str]:
    yield from code_in_images(options.get("picture", ()))
    yield from paths_in([options.get(name) for name in ("render_args", "adjust_camera", "clip_when", "loader")])


def code_in_group(group: Group, with_env: bool) -> Iterator[str]:
    if with_env and not _is_registered_id(group.env):
        yield group.env
    yield from (name for name, _ in group.wrappers if ":" in name or name in WRAPPERS_WITH_EFFECTS)
    arguments = [args for name, args in group.wrappers if name not in BUILT_IN]
    yield from paths_in([group.env_args, group.options, group.varied, arguments])
    yield from code_in_images(group.observe.values())


def _is_registered_id(env: str) -> bool:
    """Also `package:Id`, where that is an installed package of environments."""
    where, _, name = env.rpartition(":")
    return (
        not where
        or where in plugins.built_in("envs")
        or bool(re.search(r"-v\d+$", name) and _is_package_of_envs(where))
    )


@functools.cache
def _is_package_of_envs(module: str) -> bool:
    packages = importlib.metadata.packages_distributions().get(module, ())
    return any(
        re.match(r"(?i)gymnasium\b", need) for each in packages for need in importlib.metadata.requires(each) or ()
    )
