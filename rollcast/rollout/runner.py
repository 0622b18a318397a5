"""Turns what the user asks of an open run into work for the dispatch loop."""

from dataclasses import replace

from rollcast.actors.capture import side_by_side
from rollcast.actors.group_spec import GroupSpec
from rollcast.core.jobs import Span, first_episodes
from rollcast.learner.feed import EpisodeFeed
from rollcast.options.settings import MOST_EPISODES
from rollcast.policies.source import PolicySource
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.rollout.dispatch import dispatch
from rollcast.rollout.episode_work import EpisodeWork
from rollcast.rollout.fragment_work import FragmentWork, shard_width
from rollcast.rollout.goals import Goal, StepGoal
from rollcast.rollout.numbering import PLAIN_GROUP
from rollcast.rollout.session import Session


async def play_episodes(
    session: Session, episodes: int | None, steps: int | None, feed: EpisodeFeed | None = None, more: bool = False
) -> None:
    """Brings the run to so many episodes or steps, or, with `more`, plays so many more. With neither, plays all."""
    with session.tasks.foreground():
        if feed and _is_training(session, is_endless=session.spec.is_plain and not (episodes or steps)):
            await _train_side_by_side(session)
        stats, numbers = session.stats, session.registry.numbers
        planned = numbers.of_whole_run()
        stats.set_totals(await session.recorder.call(Recorder.totals))
        if episodes and not more:
            planned = first_episodes(planned, episodes)
        spans, goal = await session.recorder.read(Ledger.missing, numbers.possibly_missing(planned)), Goal()
        numbers.note_missing(spans)
        if episodes or not session.spec.is_plain:
            spans = first_episodes(spans, episodes or MOST_EPISODES)
            stats.wanted_episodes = stats.episodes + stats.errors + sum(span.count for span in spans)
        elif steps:
            stats.wanted_steps = stats.steps + steps if more else steps
            step_limit = session.pool.specs[PLAIN_GROUP].group.traits.step_limit
            next_number = await session.recorder.read(Ledger.next_number)
            goal = StepGoal(spans, stats.wanted_steps - stats.steps, step_limit, next_number)
        await _play(session, spans, goal, feed)


def _is_training(session: Session, is_endless: bool) -> bool:
    """Whether the policy has had new weights since it began to play, or may get them in a stream with no end."""
    return session.weights.have_changed or (is_endless and _takes_weights(session))


def _takes_weights(session: Session) -> bool:
    return any(source.takes_weights() for source in session.spec.policies.values())


async def _train_side_by_side(session: Session) -> None:
    session.auditor.note_training()
    if _takes_weights(session):  # a resume may then bring others, even if none have been sent yet
        await session.recorder.call(Recorder.note, {"trains": True})
    for group in [spec.group for spec in session.pool.specs.values() if spec.group.individual is None]:
        if group.in_order and not session.settings.env.in_order:
            await session.registry.replace_group(side_by_side(group, session.settings.videos))


async def play_rounds(session: Session, groups: list[int], rounds: int) -> None:
    """Plays those of these groups' first episodes that the run lacks."""
    if session.spec.is_plain:
        planned = first_episodes(session.registry.numbers.of_whole_run(), rounds)
    else:
        planned = await session.registry.extend(groups, rounds)
    spans, stats = await session.recorder.read(Ledger.missing, planned), session.stats
    stats.wanted_episodes = stats.episodes + stats.errors + sum(span.count for span in spans)
    await _play(session, spans, Goal(), None)


async def _play(session: Session, spans: list[Span], goal: Goal, feed: EpisodeFeed | None) -> None:
    work = EpisodeWork(session.pool, session.ingest, session.weights, feed, spans, goal)
    await session.recorder.call(Recorder.begin_stream, spans)
    await dispatch(work, session.videos, session.auditor, session.nodes)
    await session.recorder.call(Recorder.end_stream)
    session.stats.seems_endless = False


async def play_fragments(session: Session, length: int, batch: int, count: int | None, feed: EpisodeFeed) -> None:
    with session.tasks.foreground():
        await _train_side_by_side(session)
        session.stats.wanted_steps = count and session.stats.steps + count * length * batch
        series = await session.registry.series(batch, shard_width(session.pool.specs[PLAIN_GROUP].group, batch))
        work = FragmentWork(session.pool, session.ingest, session.weights, feed, series, length, count)
        await session.recorder.call(Recorder.begin_stream, [])
        await dispatch(work, session.videos, session.auditor, session.nodes)


async def play_generation(session: Session, specs: list[GroupSpec], feed: EpisodeFeed | None) -> list[Span]:
    """Adds the individuals' groups, plays all their episodes, and renders their videos. Gives those episodes."""
    with session.tasks.foreground():
        spans = await session.registry.register(await session.preflight.check_groups(specs, session.probes))
        await _play(session, spans, Goal(), feed)
        if session.stats.has_success:
            await session.findings.check_success_rule()
        for span in spans:  # replays need no weights, so their memory is freed
            session.pool.put_spec(replace(session.pool.specs[span.group], weights=None))
        await session.videos.render_remaining(grids_within=specs[0].group.subfolders[-1])
        return spans


async def add_policies(session: Session, policies: dict[str, PolicySource]) -> None:
    """Adds a group for each of these checkpoints in each case."""
    with session.tasks.foreground():
        specs = session.preflight.group_specs(policies)
        await session.registry.register(await session.preflight.check_groups(specs, session.probes))
