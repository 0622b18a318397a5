"""Warnings, at a run's end, of options that found nothing to work on."""

from rollcast.actors.scoring import success_kind
from rollcast.core.paths import LONGEST_VECTOR, Selector
from rollcast.core.warnings import warn
from rollcast.options.settings import Settings
from rollcast.results import Summary
from rollcast.rollout.stats import RunStats


def warn_of_unused_options(summary: Summary, settings: Settings, stats: RunStats) -> None:
    lacks_signal = stats.new_episodes and not stats.has_success and summary["success_rate"] is None
    if settings.videos.failed and lacks_signal:
        warn("--failed found no success signal in info['is_success'] or info['success']. Set --success.")
    if success_kind(settings.scoring.success) == "key" and lacks_signal:
        warn(f"--success found no {settings.scoring.success!r} in any episode's info. Check its spelling.")
    for path in settings.scoring.record if stats.new_episodes else ():
        selector = Selector.parse(path)
        if not any(name.startswith(selector.name) for name in stats.recorded):
            other = "" if selector.at_start or selector.summed else f", or try start:{path}"
            kinds = f"finite numbers{'' if selector.summed else ' and texts'}, and vectors of up to {LONGEST_VECTOR}"
            warn(f"--record found nothing at {path!r}. Check its spelling{other}. It takes {kinds}.")
    ranked = summary["videos"] or summary["missing_videos"]
    if (settings.videos.best or settings.videos.worst) and summary["episodes"] and not ranked:
        warn(f"No episode was ranked: --rank-by {settings.plain().scoring.rank_by} gave no number at an episode's end.")
