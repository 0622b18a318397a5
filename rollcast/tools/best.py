"""`rollcast best` and `rollcast.open_all`: the episodes of many runs, ranked wherever their returns are comparable."""

import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from rollcast import usercode
from rollcast.data.agents import matches
from rollcast.data.entries import BestEpisode
from rollcast.data.groups import Group
from rollcast.data.variation import vary_texts
from rollcast.errors import InputError, RollcastError, brief
from rollcast.options.checks import is_label, whole_number
from rollcast.options.keywords import OpeningOptions
from rollcast.options.stored import as_json
from rollcast.plan.cases import short_env_name
from rollcast.recording import run_folder as files
from rollcast.recording.downloads import local_folder
from rollcast.recording.formats import OF_ENVIRONMENTS
from rollcast.recording.ledger import reading
from rollcast.recording.videos import episode_videos, write_video
from rollcast.runtime.store import with_urls
from rollcast.tools.stored import Run

log = logging.getLogger("rollcast")
MOST_TOP = 1000
ADDED_COLUMNS = ("run", "task", "env", "case", "rank")
# Wrappers that change what the policy sees, and neither rewards nor ends.
OF_OBSERVATIONS = re.compile(r"StackFrames|FlattenPaths|\w+Observation")


class Task(NamedTuple):
    """Episodes whose returns are comparable."""

    env: str
    case: str
    conditions: tuple[tuple[str, str], ...]  # all else that a return depends on, by name


def _short(name: str) -> str:
    """Without its folder, which differs between a team's machines."""
    return re.sub(r"^/[^:]*/(?=[^/]*\.py:)", "", name)


def _own_code(run: Run, groups: Collection[Group]) -> str | None:
    """A checksum of the user's own code and files in a run's environments, if they have any."""
    checksums = run.description.get("checksums", {})
    names = sorted((name for name in checksums if name.startswith(OF_ENVIRONMENTS)), key=_without_folder)
    # An installed environment or wrapper has checksums too, under its own name.
    wrappers = [name for each in groups for name, _ in each.wrappers]
    installed = [each.env for each in groups if not _is_own(each.env)]
    if not any(map(_is_own, wrappers)):
        installed.append("wrapper")
    if all(name.startswith(OF_ENVIRONMENTS[0]) and any(word in name for word in installed) for name in names):
        return None
    return usercode.value_key(*(checksums[name] or "" for name in names))[:8]


def _without_folder(name: str) -> str:
    return re.sub(r"/.*/", "", name)


def _is_own(name: str) -> bool:
    return is_label(name) or usercode.is_reference(name)


def _other_agents_policies(run: Run, group: Group) -> list[tuple[str, list[str]]]:
    """Each with its agents. A team's return depends on whom it plays with and against."""
    assigned, found = run.description.get("agent_policies", ()), defaultdict(list)
    usual = group.policy or run.description["policy"], group.policy_checksum
    for agent in group.traits.agents:
        if group.team and not any(matches(agent, pattern) for pattern in group.team):
            name, checksum = next((own for pattern, *own in assigned if matches(agent, pattern)), usual)
            found[f"{name.rpartition('/')[2]} {checksum[:8]}".strip()].append(agent)
    return sorted(found.items())


def task_of(run: Run, group: Group, code: str | None) -> Task:
    wrappers = [(_short(name), args) for name, args in group.wrappers if not OF_OBSERVATIONS.fullmatch(name)]
    conditions: dict[str, object] = {
        **{f"options.{name}": value for name, value in (group.options or {}).items()},
        "step limit": group.max_steps or group.traits.step_limit,
        "wrappers": wrappers,
        "--vary": sorted(vary_texts(group.varied)),
        "--team": list(group.team),
        "the other agents": _other_agents_policies(run, group),
        "code": code,
        "engine": ("JAX" if group.traits.is_jax_env else "vector" if group.traits.is_vector_env else None),
    }
    if conditions["engine"]:  # the first release gave some engines' clipped rewards
        conditions["rules"] = group.rules
    given = {name: value for name, value in conditions.items() if as_json(value) not in (None, [])}
    # As pairs, since an argument may have the name of a condition.
    texts = [
        (name, json.dumps(as_json(each), sort_keys=True)) for name, each in (*group.env_args.items(), *given.items())
    ]
    # A run of several environments names each case after its environment.
    case = "" if group.case in (group.env, short_env_name(group.env)) else group.case
    return Task(_short(group.env), case, tuple(sorted(texts)))


def task_names(tasks: list[Task]) -> dict[Task, str]:
    """Where several share their environment and case, each name says what sets it apart."""
    alike = Counter(task[:2] for task in tasks)
    shared = Counter((task[:2], each) for task in tasks for each in task.conditions)
    names = {}
    for task in tasks:
        own = [
            f"{name}={value}" for name, value in task.conditions if shared[task[:2], (name, value)] < alike[task[:2]]
        ]
        names[task] = ", ".join(filter(None, [task.env, task.case, *own]))
    return names


class Runs:
    """What `rollcast.open_all` returns. Iterating gives each `Run`.

    Attributes:
        skipped (dict): For each folder that cannot be read or has no results, the reason.
    """

    def __init__(self, folders: list[Path], opening: Mapping[str, Any]) -> None:
        self.skipped: dict[str, str] = {}
        self._runs: dict[Run, dict[Task, list[Group]]] = {}
        played: dict[float, tuple[int, Run]] = {}  # by start, which a run's copies share
        for folder in folders:
            try:
                run = Run(folder, **opening)
                if refusal := run.description.get("refusal"):
                    raise InputError(f"It has no results. {refusal.splitlines()[0]}")
                with reading(folder) as ledger:
                    groups, count = ledger.groups(), ledger.next_number()
                code, started = _own_code(run, groups.values()), float(run.description["started"])
                tasks = defaultdict[Task, list[Group]](list)
                for group in groups.values():
                    tasks[task_of(run, group, code)].append(group)
            except Exception as error:  # a folder may hold anything
                self._skip(folder, error)
                continue
            if count > played.get(started, (-1,))[0]:
                self._runs.pop(played.get(started, (0, run))[1], None)
                self._runs[run], played[started] = tasks, (count, run)
        self._names = task_names(list(dict.fromkeys(task for own in self._runs.values() for task in own)))

    def _skip(self, folder: Path, error: Exception) -> None:
        self.skipped[with_urls(folder)] = reason = with_urls(brief(error))
        log.warning(f"{with_urls(folder)} is left out: {reason}")

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def __repr__(self) -> str:
        return f"Runs({len(self)})"

    def best(self, top: int = 10) -> list[BestEpisode]:
        """The `top` episodes of each task by return, task after task. Ties go to the earlier run and episode."""
        top = whole_number("top", top, 1, MOST_TOP)
        by_task = defaultdict[Task, list[Any]](list)
        for run, tasks in self._runs.items():
            try:
                with reading(run.folder) as ledger:
                    for task, groups in tasks.items():
                        numbers = [group.number for group in groups]
                        where = 'return IS NOT NULL AND "group" IN (SELECT value FROM json_each(?))'
                        for row in ledger.search(where, [json.dumps(numbers)], "return DESC, episode", top):
                            by_task[task].append((run, row, ledger.group_of(row).policy or run.description["policy"]))
            except RollcastError as error:
                self._skip(run.folder, error)
        found: list[BestEpisode] = []
        for task in sorted(by_task, key=self._names.__getitem__):
            for rank, (run, row, policy) in enumerate(
                sorted(by_task[task], key=lambda each: -each[1]["return"])[:top], 1
            ):
                place = {"task": self._names[task], "env": task.env, "case": task.case, "rank": rank}
                facts = {name: row[name] for name in ("episode", "seed", "return", "length", "success")}
                entry: Any = {"run": with_urls(run.folder), **facts, **place, "policy": policy, "video": None}
                found.append(entry)
        return found

    def table(self) -> Any:
        """Every episode, as a pandas DataFrame. It has the columns of `Run.table`, and `run`, `task`, `env`, `case`
        and `rank`, which is the episode's place in its task, as `best` gives it. A case's value with one of those
        names is under `values/NAME`.
        """
        pandas, parts = usercode.require("pandas", "table()"), []
        for run, tasks in self._runs.items():
            by_name = {group.name: task for task, groups in tasks.items() for group in groups}
            part = run.table().reset_index().rename(columns={name: f"values/{name}" for name in ADDED_COLUMNS})
            part = part[part["group"].isin(by_name)]
            for place, column in enumerate(("task", "env", "case")):
                texts = {name: (self._names[task], task.env, task.case)[place] for name, task in by_name.items()}
                part.insert(place, column, part["group"].map(texts))
            part.insert(0, "run", with_urls(run.folder))
            parts.append(part)
        columns = ["run", "task", "env", "case", "episode", "return"]
        table = pandas.concat(parts, ignore_index=True) if parts else pandas.DataFrame(columns=columns)
        ranks = table["return"].astype(float).groupby(table["task"]).rank(method="first", ascending=False)
        return table.assign(rank=ranks.astype("Int64"))

    def write_best(self, out: str | os.PathLike[str], top: int = 10) -> list[BestEpisode]:
        """Copy or render the videos of `best(top)` into a folder, with one page for them all."""
        from rollcast.report.pages import write_page  # slow to import

        folder, episodes, problems = files.out_path(out), self.best(top), {}
        try:
            _clear_earlier_choice(folder)
            runs, subfolders = {with_urls(run.folder): run for run in self._runs}, dict[str, str]()
            for each in episodes:
                subfolder = subfolders.setdefault(
                    each["task"], f"{len(subfolders) + 1}-{files.safe_name(each['task'])}"
                )
                run = runs[each["run"]]
                stem = (
                    f"{subfolder}/{each['rank']}-{files.safe_name(run.folder.resolve().name)}-episode-{each['episode']}"
                )
                try:
                    suffix, data = _video(run, each["episode"])
                except Exception as error:  # the folder's own code may raise anything
                    problems[f"{each['run']}#{each['episode']}"] = problem = with_urls(brief(error))
                    log.warning(f"No video of episode {each['episode']} of {each['run']}: {problem}")
                    continue
                write_video(folder / (stem + suffix), data)
                each["video"] = stem + suffix
            files.write_json(folder / files.BEST, {"episodes": episodes, "problems": problems, "skipped": self.skipped})
            write_page(folder)
        except OSError as error:
            raise InputError(f"{folder} cannot be written: {error}. Choose another --out.") from None
        return episodes


def _video(run: Run, episode: int) -> tuple[str, bytes]:
    """A stored file is taken as it is, unless it is a link: a folder that was sent could name any file so."""
    for place in episode_videos(run.folder):
        if place.episode != episode:
            continue
        if not (path := run.folder / place.path).resolve().is_relative_to(run.folder.resolve()):
            raise InputError(f"{path} is a link that leads out of the run folder.")
        if place.suffix == ".gif":
            return place.suffix, path.read_bytes()
    return ".mp4", run.video_bytes(episode)


def _clear_earlier_choice(folder: Path) -> None:
    """Removes only the videos that an earlier `best` lists there."""
    if folder.exists() and any(folder.iterdir()) and not (folder / files.BEST).is_file():
        raise InputError(f"{folder} holds other files. Choose another --out.")
    for each in files.read_json(folder / files.BEST).get("episodes", ()):
        if each["video"] and (path := (folder / each["video"]).resolve()).is_relative_to(folder.resolve()):
            path.unlink(missing_ok=True)
            if path.parent.is_dir() and not any(path.parent.iterdir()):
                path.parent.rmdir()
    folder.mkdir(parents=True, exist_ok=True)
    files.write_json(folder / files.BEST, {"episodes": []})


def _runs_below(top: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(top):
        is_run = files.DESCRIPTION in names or files.LEDGER in names
        folders[:] = sorted(each for each in folders if (each == files.EVALUATION if is_run else each[0] != "."))
        if is_run:
            yield Path(parent)


def open_all(*folders: str | os.PathLike[str], **options: Unpack[OpeningOptions]) -> Runs:
    """Open every run below some folders or URLs. The keywords are those of `rollcast.open`."""
    found = []
    for given in folders:
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"Give the paths of folders, each as an argument of its own; not {given!r}.")
        if not (runs := list(_runs_below(local_folder(given)))):
            raise InputError(f"{given} holds no run. Give the folder that --out named, or one above it.")
        found += runs
    return Runs(found, options)
