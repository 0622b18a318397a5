"""Finds a suite by its name, and reads its file."""

import difflib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rollcast import plugins, usercode
from rollcast.data.groups import RULES, field_name
from rollcast.errors import InputError, first_few, suggest
from rollcast.options.checks import whole_number
from rollcast.options.settings import DEFAULT_EPISODES, MOST_EPISODES, OPTIONS, Settings, options_tagged
from rollcast.plan.case_files import column_of, file_entries
from rollcast.plan.cases import read_cases
from rollcast.plan.suites import Suite
from rollcast.plugins import SUITE
from rollcast.policies.remote.source import MAPPING_ARGS, SERVER_KINDS

FOLDER = Path(__file__).parents[1] / "suites"
PROTOCOL_KEYS = ("name", "source", "install", "most_episodes", "settings", "servers")


def _find(name: str) -> tuple[str, Path]:
    """Gives a name for the suite that holds in any folder, and the path of its file."""
    built_in = {path.stem: path for path in FOLDER.glob("*.yaml")}
    if name in built_in:
        return name, built_in[name]
    if plugins.exists("suites", name):
        return name, Path(plugins.load("suites", name, SUITE)())
    if not os.path.isfile(path := os.path.abspath(os.path.expanduser(name))):
        known = [*sorted(built_in), *plugins.names("suites")]
        raise InputError(
            f"There is no suite or file {name!r}. The suites are {', '.join(known)}.{suggest(name, known)}"
        )
    return path, Path(path)


def find_suite(env: object) -> Suite | None:
    """Gives None if `env` names an environment and not a suite."""
    if not (isinstance(env, str) and env.startswith(SUITE)):
        return None
    name, path = _find(env.removeprefix(SUITE))
    try:
        return _read(SUITE + name, path)
    except InputError as error:
        raise InputError(f"{path}: {error}{'' if str(error).endswith(('.', '?')) else '.'}") from None


def _read(label: str, path: Path) -> Suite:
    entries = list(file_entries(path, RULES))
    beside = dict(entries[0][2]) if entries else {}
    protocol = beside.pop("protocol", {})
    _check_keys(protocol, "protocol", PROTOCOL_KEYS)
    protocol = {key: value for key, value in protocol.items() if value is not None}
    _check_none_is_misplaced(beside)
    settings = protocol.get("settings", {})
    _check_keys(settings, "settings", OPTIONS)
    for name in settings.keys() & {*options_tagged("incidental"), "seed", "cases", "case"}:
        raise InputError(f"{name} is for each run to choose. Take it out of `settings`")
    # As options, these give way to the user's flags.
    shared = [key for key in beside if column_of(str(key))[0] in ("max_steps", "env_args", "episodes")]
    (usual,) = read_cases([{key: beside.pop(key) for key in shared}])
    from_cases = {name: value for name in ("max_steps", "env_args") if (value := getattr(usual, name))}
    if twice := settings.keys() & from_cases:
        raise InputError(f"{min(twice)} is both beside `cases` and under `settings`. Put it all in one place")
    settings |= from_cases
    Settings.from_keywords(settings)
    most = whole_number("most_episodes", protocol.get("most_episodes", MOST_EPISODES), 1, MOST_EPISODES, has_flag=False)
    episodes = whole_number("episodes", usual.episodes or min(most, DEFAULT_EPISODES), 1, most, has_flag=False)
    cases = _beside(path, beside) | {"cases": [_beside(path, entry) for _, entry, _ in entries]}
    envs = [case.env for case in read_cases(cases)]
    if not all(envs):
        raise InputError("a suite must name its environment. Add `env`, beside `cases` or in each case")
    texts = {key: str(protocol.get(key, "")) for key in ("source", "install")}
    name = str(protocol.get("name", path.stem))
    servers = _read_servers(path, protocol.get("servers", {}))
    return Suite(
        label, path, envs[0], episodes, cases, name, texts["source"], texts["install"], most, settings, servers
    )


def _check_keys(mapping: object, name: str, known: Collection[str]) -> None:
    if not isinstance(mapping, dict):
        raise InputError(f"`{name}` must be a mapping, not {mapping!r:.60}")
    for key in (str(key) for key in mapping if key not in known):
        raise InputError(f"`{name}` has no key {key!r}.{suggest(key, known) or f' It takes {first_few([*known], 8)}'}")


def _check_none_is_misplaced(beside: Mapping[Any, Any]) -> None:
    """Such a key would become a free field of the cases, and the protocol would silently lack it."""
    for key in (str(key) for key in beside if not column_of(str(key))[0]):
        name = field_name(key)
        if difflib.get_close_matches(name, ["protocol"], cutoff=0.75):
            raise InputError(f"{key!r} is not a known key. Did you mean protocol?")
        if name in (*PROTOCOL_KEYS, *OPTIONS):
            raise InputError(f"move {key} into `protocol`{'' if name in PROTOCOL_KEYS else ', under `settings`'}")


def _read_servers(path: Path, servers: Any) -> dict[str, dict[str, Any]]:
    _check_keys(servers, "servers", SERVER_KINDS)
    for kind, args in servers.items():
        _check_keys(args, kind, MAPPING_ARGS)
    return {kind: {key: _found(path, value) for key, value in args.items()} for kind, args in servers.items()}


def _beside(path: Path, entry: object) -> Any:
    if not isinstance(entry, dict):
        return entry
    return {key: _found(path, value) if column_of(str(key))[0] == "env" else value for key, value in entry.items()}


def _found(path: Path, value: Any) -> Any:
    """A `file.py:name` is found from the suite's folder."""
    is_in_file = isinstance(value, str) and value.rpartition(":")[0].endswith(".py")
    return usercode.absolute(str(path.parent / value)) if is_in_file else value
