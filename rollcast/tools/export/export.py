"""Chooses the episodes, and sees to it that an export appears whole and replaces nothing."""

import contextlib
import heapq
import itertools
import logging
import math
import os
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast import plugins
from rollcast.actors.actor import Actor
from rollcast.actors.observer import ImageSource, portable_source
from rollcast.actors.scoring import success_kind
from rollcast.data.entries import Row
from rollcast.data.transitions import EpisodeArrays
from rollcast.errors import InputError, RollcastError, RunError, bad_paths_as_input_errors, explain, suggest
from rollcast.options.checks import whole_number
from rollcast.options.image_edits import split_edits
from rollcast.options.readers import IMAGE_NAME, text
from rollcast.options.settings import MOST_EPISODES, Settings
from rollcast.options.stored import stored_settings
from rollcast.recording.ledger import Ledger, reading
from rollcast.recording.run_folder import export_scratch, out_path
from rollcast.runtime.supervisor import ActorDiedError
from rollcast.tools.export import formats
from rollcast.tools.export.interface import BATCH_BYTES, BATCH_STEPS, Export, ExportFormat
from rollcast.tools.replayable import ReplayableRun, why_it_cannot_replay
from rollcast.tools.replaying import JobBatches, stored_actors

log = logging.getLogger("rollcast")
MOST_LISTED = 10
ADVICE = (
    "If the environment is unchanged, it does not repeat from a seed. --skip-diverged leaves such episodes out, and a "
    "run with --keep-observations needs no replay, except for images that its --observe did not give."
)


def replays(
    run: ReplayableRun, ledger: Ledger, episodes: list[int], settings: Settings, images: dict[str, Any] | None
) -> Generator[tuple[int, EpisodeArrays | str], None, None]:
    """In order, each with its number. One that diverges has a sentence on how it differs, in place of its arrays.

    Without `images`, they are those of the run's --observe. At most two batches for each actor are held.
    """
    if not episodes:
        return
    run.replay_job(ledger, episodes[0])  # what cannot be replayed at all is refused before Ray starts
    groups = ledger.groups()
    specs = [run.spec(groups[number]) for number in ledger.groups_of(episodes)]
    named = [split_edits(source)[0] for source in (images or {}).values()]
    if images:
        options = run.video_options(picture="render", adjust_camera=None)
        if options.bgr or options.pixel_range or options.render_args:
            images = {name: ImageSource.of_picture(each, options, may_import=False) for name, each in images.items()}
    with stored_actors(specs, settings, named) as actors:
        # The batches start small, since the observations' size is unknown.
        batches = JobBatches((run.replay_job(ledger, episode) for episode in episodes), steps=1)
        while wave := list(itertools.islice(batches, 2 * actors.size)):
            calls = [
                (jobs[0].group, jobs, groups[jobs[0].group].observe if images is None else images) for jobs in wave
            ]
            for replay_jobs, results in zip(wave, actors.map(Actor.replay_observations, calls), strict=True):
                if isinstance(results, ActorDiedError):
                    raise RunError(f"The episodes from {replay_jobs[0].episode} on cannot be replayed. {results}")
                for replay_job, result in zip(replay_jobs, results, strict=True):
                    if isinstance(result, EpisodeArrays):
                        batches.steps = min(BATCH_STEPS, BATCH_BYTES // result.observation_layout.row_bytes)
                    yield replay_job.episode, result


def named_images(picture: object, may_import: bool) -> dict[str, Any] | None:
    """The sources of --picture by the images' names, or None if none was given."""
    choices = list(picture) if isinstance(picture, list | tuple) else [] if picture is None else [picture]
    if choices == ["none"]:
        return {}
    images: dict[str, Any] = {}
    for choice in choices:
        named = re.fullmatch(f"({IMAGE_NAME})=(.*)", choice, re.DOTALL) if isinstance(choice, str) else None
        name, source = named.groups() if named else (_default_name(choice), choice)
        ImageSource.parse(source, "--picture", may_import)
        if name in images:
            raise InputError(f"Two images would be called {name!r}. Name each one, as in --picture wrist=SOURCE.")
        images[name] = portable_source(source)
    return images or None


def _default_name(choice: object) -> str:
    """That of the camera or the function. Not "image", which would replace a part of many observations."""
    source = split_edits(choice)[0]
    is_named = isinstance(source, str) and ":" in source and not source.startswith(("obs:", "{"))
    name = source.rpartition(":")[2] if is_named else getattr(source, "__name__", "")
    return name if name.isidentifier() else "render"


def _lacking_successes(run: ReplayableRun, ledger: Ledger, kept: dict[int, Path]) -> list[int]:
    """The kept episodes that succeeded at a step which their file does not name, and which a replay can find."""
    settings = stored_settings(run.description)
    if settings["success_when"] == "end" or success_kind(settings["success"]) not in ("default", "key"):
        return []
    rows = (
        row for row in ledger.chosen(list(kept)) if row["success"] and not why_it_cannot_replay(ledger.group_of(row))
    )
    episodes = (row["episode"] for row in rows if ledger.replay_job(row["episode"]))
    return [episode for episode in episodes if run.kept_arrays(episode, kept[episode]).successes is None]


def read_episodes(
    run: ReplayableRun,
    ledger: Ledger,
    episodes: list[int],
    settings: Settings,
    images: dict[str, Any] | None,
    diverged: list[int] | None,
    needs_successes: bool,
) -> Generator[tuple[Row, EpisodeArrays], None, None]:
    """In order. Those that do not replay are added to `diverged`; without that list, the first is an error."""
    has_kept_images = images is None or not (images or any(group.observe for group in ledger.groups().values()))
    kept = run.kept_files(ledger, episodes) if has_kept_images else {}
    if needs_successes:
        for episode in _lacking_successes(run, ledger, kept):
            del kept[episode]
    stored = ((episode, run.kept_arrays(episode, kept[episode])) for episode in sorted(kept))
    to_replay = [episode for episode in episodes if episode not in kept]
    with contextlib.closing(replays(run, ledger, to_replay, settings, images)) as replayed:
        for episode, arrays in heapq.merge(stored, replayed, key=lambda pair: pair[0]):
            if isinstance(arrays, EpisodeArrays):
                yield next(ledger.chosen([episode])), arrays
            elif diverged is None:
                raise RunError(f"Episode {episode} cannot be rebuilt. {arrays} {ADVICE}")
            else:
                diverged.append(episode)
    if diverged and len(diverged) == len(episodes):
        raise RunError(f"None of the {len(episodes):,} episodes replays. Run again with --keep-observations.")
    if diverged:
        listed = ", ".join(map(str, diverged[:MOST_LISTED])) + (" and more" if len(diverged) > MOST_LISTED else "")
        log.warning(f"Skipped {len(diverged):,} of {len(episodes):,} episodes, whose replays differ: {listed}.")


@bad_paths_as_input_errors()
def export(
    run: ReplayableRun,
    to: str,
    out: str | os.PathLike[str] | None = None,
    *,
    best: int | str | None = None,
    successes: bool = False,
    group: str | None = None,
    name: str | None = None,
    picture: object = None,
    skip_diverged: bool = False,
    workers: int | None = None,
    address: str | None = None,
    send_env: Sequence[str] = (),
) -> Path:
    """Gives the path of what was written. Of a run that is still going, it takes the episodes recorded so far."""
    form: ExportFormat = plugins.load("exports", text("to", to), "--to")
    if name and not form.names_data_sets:
        raise InputError(f"--name is for a Minari data set, and does nothing for --to {to}. Name its place with --out.")
    images = named_images(picture, may_import=run.env_config.python is None)
    if not form.holds_observations and (images or skip_diverged):
        raise InputError(f"--to {to} holds no observations. Drop --picture and --skip-diverged, or export --to npz.")
    diverged: list[int] | None = [] if skip_diverged else None
    pool = {"workers": workers, "address": address, "send_env": send_env}
    success = stored_settings(run.description)["success"]
    # Only `info` has a success for each step. Any return stands in for the rules that judge a whole episode.
    settings = Settings.from_keywords(pool | {"success": success if success_kind(success) in ("default", "key") else 0})
    name = formats.dataset_id(name or run.folder.resolve().name)
    root = (
        run.folder / "exports" / (f"episodes{form.suffix}" if form.suffix else to) if out is None else out_path(out)
    ).absolute()
    target = root / name if form.names_data_sets else root
    if root.suffix in (".csv", ".parquet") and root.suffix != form.suffix:
        raise InputError(f"The suffix of {root} does not match --to {to}. Change one of them.")
    if target.exists() and not (target.is_dir() and not form.suffix and not any(target.iterdir())):
        flags = "--out or --name" if form.names_data_sets else "--out"
        raise InputError(f"{target} exists. Remove it, or choose another {flags}.")
    with reading(run.folder) as ledger, contextlib.ExitStack() as stack:
        episodes = _choose(ledger, best, successes, group, with_errors=form.holds_errors)
        arrays = read_episodes(run, ledger, episodes, settings, images, diverged, form.holds_successes)
        stack.callback(arrays.close)
        try:
            scratch = stack.enter_context(export_scratch(target.parent))
            made = scratch / (name if form.names_data_sets else f"export{form.suffix}")
            form.write(Export(run.description, ledger, episodes, arrays, name, bool(images)), made)
            if not made.exists():
                raise RunError(f"The plug-in {to} wrote nothing. It must make the path that it is given.")
            made.replace(target)
        except RollcastError:
            raise
        except OSError as error:
            raise InputError(
                f"{target} cannot be written: {error}. Make room or allow writing, or choose another --out."
            ) from None
        except Exception as error:
            raise RunError(f"The export to {to} failed:\n{explain(error)}") from None
    loading = f" With MINARI_DATASETS_PATH={root}, minari.load_dataset({name!r}) opens them."
    log.info(f"Exported {len(episodes) - len(diverged or ()):,} episodes.{loading if to == 'minari' else ''}")
    return target


def _choose(ledger: Ledger, best: int | str | None, successes: bool, group: str | None, with_errors: bool) -> list[int]:
    """In order of number. `best` is of each case, among those that the other choices leave."""
    table = ledger.outcome_table()
    numbers = {each.name: number for number, each in ledger.groups().items()}
    chosen = {number for name, number in numbers.items() if group is None or f"{name}/".startswith(f"{group}/")}
    if group in numbers:  # the case `pick` is not the case `pick/hard`
        chosen = {numbers[group]}
    if group is not None and not chosen:
        raise InputError(f"The run has no case, checkpoint or generation {group!r}.{suggest(group, numbers)}")
    table = table[np.isin(table["group"], list(chosen))]
    if successes:
        if not (table["success"] == 1).any():
            raise InputError("No episode succeeded, or the run has no success signal. Leave out --successes.")
        table = table[table["success"] == 1]
    if best is not None:
        table = table[np.isfinite(table["score"])]
        table = table[np.lexsort((table["episode"], -table["score"]))]
        cases = {number: each.case if each.individual is None else "" for number, each in ledger.groups().items()}
        names = {case: place for place, case in enumerate(cases.values())}
        places = np.array([names[cases[number]] for number in table["group"].tolist()], int)
        by_case = np.split(table[np.argsort(places, kind="stable")], np.cumsum(np.bincount(places))[:-1])
        table = np.concatenate([own[: _how_many(best, len(own))] for own in by_case])
    episodes = table["episode"].tolist()
    if with_errors and best is None and not successes:
        pages = ledger.pages('"group"', "error IS NOT NULL")
        episodes += [episode for page in pages for episode, own in page if own in chosen]
    if not episodes:
        raise InputError("There is no finished episode to export. Wait for the run, or widen the choice.")
    return sorted(episodes)


def _how_many(best: int | str, total: int) -> int:
    if not isinstance(best, str):
        return whole_number("best", best, 1, MOST_EPISODES)
    if not (re.fullmatch(r"\d+(\.\d+)?%", best) and 0 < float(best[:-1]) <= 100):
        raise InputError(f"--best takes a number of episodes, or a share such as 10%; not {best!r}.")
    return math.ceil(round(total * float(best[:-1]) / 100, 6))
