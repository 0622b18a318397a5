"""The checksums of all that a run depends on besides its options, so that a resume can see a change."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollcast import usercode
from rollcast.data.groups import Case, field_name
from rollcast.digests import Definitions, module_files, path_checksum, stamp, with_imports
from rollcast.envs.external.batch import ExternalEnvSource
from rollcast.envs.wrappers import find_wrapper, is_named_code
from rollcast.options.checks import is_label
from rollcast.options.settings import Settings
from rollcast.options.stored import as_json, is_nameless
from rollcast.plan.spec import RunSpec
from rollcast.policies.source import PolicySource

Named = list[tuple[str, Any]]
WEIGHTS = "the policy's weights or data"  # begins the names of those that training changes
LOG_SUFFIXES = (".log", ".txt", ".csv", ".tsv", ".jsonl", ".out", "")
Stored = dict[str, str | None]  # by a name for the user. None for what the run itself writes


class Checksums:
    """Takes them before anything is played, and later gives up those of what the run turns out to write."""

    def __init__(self, spec: RunSpec, settings: Settings, stored: Mapping[str, str | None]) -> None:
        self._spec, self._settings = spec, settings
        self._paths: dict[str, Path] = {}  # by name
        self._named_objects = self._objects()
        self._in_memory = self._read_definitions()
        env_arguments: list[object] = [settings.env.env_args, settings.env.vary, [args for _, args in spec.wrappers]]
        for case in spec.cases:
            env_arguments += [case.env_args, case.options, _free_fields(case)]
        self._add_files("the file", env_arguments)
        self._add_files(f"{WEIGHTS} in", settings.policy.policy_args)
        self._stamps = {name: stamp(path) for name, path in self._paths.items() if _may_be_written(name, path)}
        files = {name: checksum for name, path in self._paths.items() if (checksum := path_checksum(path))}
        self.current: Stored = {**self._in_memory, **files} | {name: None for name in stored if not stored[name]}

    def _read_definitions(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for owner, objects in self._named_objects.items():
            read = Definitions(
                (name, value) for name, value in objects if value is not None and not isinstance(value, Path)
            )
            found |= {f"the {owner}'s {name}": checksum for name, checksum in read.code.items()}
            values = f"{WEIGHTS} in" if owner == "policy" else f"the {owner}'s value"
            found |= {f"{values} {name}": checksum for name, checksum in read.values.items()}
            self._add_files(f"{WEIGHTS} in" if owner == "policy" else "the file", list(read.files))
            unloaded = [value for _, value in objects if isinstance(value, Path)]
            for path in with_imports([*unloaded, *module_files(read.bytecode.imports)]):
                self._paths[f"the {owner}'s {path}"] = path
        return found

    def _objects(self) -> dict[str, Named]:
        """By owner. A path stands for code that cannot be loaded in this interpreter."""
        spec, settings, envs, python = self._spec, self._settings, Named(), self._settings.env.python
        for source in (each for env in spec.envs() for each in env.by_slot or [env]):
            is_external = isinstance(source, ExternalEnvSource)
            envs.append((_plain_name(source.name), _file_of(source.name) if is_external else source.load()))
        for name, args in spec.wrappers:
            is_external = bool(python and is_named_code(name))
            envs += [("wrapper", _file_of(str(name)) if is_external else find_wrapper(name)), *_objects_in(args)]
        envs += _objects_in(settings.env.env_args)
        for case in spec.cases:
            envs += _objects_in(case.env_args) + _objects_in(case.options or {}) + _objects_in(_free_fields(case))
        envs += [(name, _function(source, python)) for name, source in settings.policy.observe.items()]
        sources = (*spec.policies.items(), *spec.agent_policies.items())
        policies = [(f"{label} {_plain_name(source.name)}".strip(), _code_of(source)) for label, source in sources]
        policies.append(("loader", _function(settings.policy.loader, None)))
        scoring = [(name, _function(getattr(settings.scoring, name), None)) for name in ("success", "rank_by")]
        return {"environment": envs, "policy": policies + _objects_in(settings.policy.policy_args), "score": scoring}

    def _add_files(self, lead: str, arguments: object) -> None:
        self._paths |= {f"{lead} {path}": path for path in usercode.named_files(_leaves(arguments))}

    def changed(self, stored: Mapping[str, str | None], with_weights: bool) -> list[str]:
        names = (name for name, checksum in stored.items() if checksum and checksum != self.current.get(name))
        return [name for name in names if with_weights or not name.startswith(WEIGHTS)]

    def drop_written_files(self) -> bool:
        """Says whether there were any."""
        written = [name for name, before in self._stamps.items() if stamp(self._paths[name]) != before]
        for name in written:
            self.current[name] = None
            del self._stamps[name]
        return bool(written)

    def drop_written(self, was_played_here: bool) -> None:
        """At the run's end. Code that was played in this process has its counters and caches here too."""
        self.drop_written_files()
        now = self._read_definitions() if was_played_here else self._in_memory
        self.current |= {name: None for name, checksum in self._in_memory.items() if now.get(name) != checksum}


def _may_be_written(name: str, path: Path) -> bool:
    """By the run itself. A policy's data that changes meanwhile is a trainer's work."""
    return not name.startswith(WEIGHTS) or path.is_dir() or path.suffix in LOG_SUFFIXES


def _plain_name(name: str) -> str:
    """Without its file, or the checksum that tells lambdas apart."""
    return name.rpartition(":")[2] if usercode.is_reference(name) else name.strip("<>").split()[0]


def _code_of(policy: PolicySource) -> Any:
    """None for a model file, which has a checksum of its own, and for a server."""
    if usercode.is_reference(policy.name):
        return usercode.load(policy.name)
    held = policy.args.value.get("module", policy.code) if isinstance(policy.code, str) else policy.code
    return held.value if is_label(policy.name) and isinstance(held, usercode.Portable) else None


def _function(choice: Any, python: object) -> Any:
    if usercode.names_function(choice) and not (python or choice.startswith("camera:")):
        return usercode.load(choice)
    return choice if callable(choice) else None


def _free_fields(case: Case) -> dict[str, object]:
    return {name: value for name, value in case.fields.items() if field_name(name) != "policy"}


def _objects_in(arguments: Mapping[str, object]) -> Named:
    """Those that the run's settings cannot hold."""
    return [(str(name), value) for name, value in arguments.items() if is_nameless(as_json(value))]


def _leaves(value: object) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    else:
        yield value


def _file_of(reference: str) -> Path | None:
    where = reference.rpartition(":")[0]
    return Path(where) if where.endswith(".py") else next(module_files([(where, Path.cwd())]), None)
