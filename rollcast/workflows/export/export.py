"""Chooses the episodes, and sees to it that an export appears whole and replaces nothing."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast import plugins
from rollcast.core.checks import whole_number
from rollcast.core.errors import InputError, RollcastError, RunError, bad_paths_as_input_errors, explain, suggest
from rollcast.options.readers import text
from rollcast.options.settings import MOST_EPISODES, Settings
from rollcast.recording.ledger import Ledger, reading
from rollcast.recording.run_folder import export_scratch, out_path
from rollcast.workflows.export import datasets
from rollcast.workflows.export.episodes import named_images, read_episodes
from rollcast.workflows.export.interface import Export, ExportFormat
from rollcast.workflows.replayable import ReplayableRun

log = logging.getLogger("rollcast")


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
    picture: Any = None,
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
    settings = Settings.from_keywords({"workers": workers, "address": address, "send_env": send_env})
    name = datasets.dataset_id(name or run.folder.resolve().name)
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
        arrays = read_episodes(run, ledger, episodes, settings, images, diverged)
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
    """In order of number. `best` is of those that the other choices leave."""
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
        table = table[np.lexsort((table["episode"], -table["score"]))[: _how_many(best, len(table))]]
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
