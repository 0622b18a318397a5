"""Warnings, at a run's end, of options that found nothing to work on."""

import logging

from rollcast.core.paths import LONGEST_VECTOR, Selector
from rollcast.core.settings import Settings
from rollcast.recording.summary import Summary
from rollcast.rollout.stats import RunStats

log = logging.getLogger("rollcast")


def warn_of_unused_options(summary: Summary, settings: Settings, stats: RunStats) -> None:
    if settings.videos.failed and summary["episodes"] and summary["success_rate"] is None:
        log.warning("--failed found no success signal in info['is_success'] or info['success']. Set --success.")
    if isinstance(settings.scoring.success, str) and summary["episodes"] and summary["success_rate"] is None:
        log.warning(f"--success found no {settings.scoring.success!r} in any episode's info. Check its spelling.")
    for path in settings.scoring.record if stats.new_episodes else ():
        selector = Selector.parse(path)
        if not any(name.startswith(selector.name) for name in stats.recorded):
            other = "" if selector.at_start or selector.summed else f", or try start:{path}"
            kinds = f"finite numbers{'' if selector.summed else ' and texts'}, and vectors of up to {LONGEST_VECTOR}"
            log.warning(f"--record found nothing at {path!r}. Check its spelling{other}. It takes {kinds}.")
    ranked = summary["videos"] or summary["missing_videos"]
    if (settings.videos.best or settings.videos.worst) and summary["episodes"] and not ranked:
        log.warning(
            f"No episode was ranked: --rank-by {settings.plain().scoring.rank_by} gave no number at an episode's end."
        )
