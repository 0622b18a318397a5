"""When a run should stop because all its episodes fail. No I/O."""

from rollcast.core.jobs import Span

FIRST_EPISODES = 10


class EarlyFailureCheck:
    """Tells when nothing works, so that the run stops instead of recording errors for ever."""

    def __init__(self, spans: list[Span], any_finished: bool) -> None:
        firsts: dict[int, list[int]] = {}
        for span in spans:
            chosen = firsts.setdefault(span.group, [])
            chosen += range(span.episode, span.stop)[: FIRST_EPISODES - len(chosen)]
        self._not_failed = set().union(*firsts.values())
        self._any_finished, self._has_one_group, self._errors_in_a_row = any_finished, len(firsts) == 1, 0

    def add_success(self) -> None:
        self._any_finished, self._errors_in_a_row = True, 0

    def all_fail_with(self, episode: int, slots: int) -> bool:
        """True if the first episodes of every group have now failed, or if a lone group has only failed for long."""
        self._not_failed.discard(episode)
        self._errors_in_a_row += 1
        # Errors can come sooner than episodes end, so the bound grows with the slots.
        has_broken = self._has_one_group and self._errors_in_a_row > max(100, 4 * slots)
        return has_broken or not (self._not_failed or self._any_finished)
