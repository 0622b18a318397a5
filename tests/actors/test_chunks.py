import pytest

from rollcast.actors.chunks import ActionPlan


def played(latency, size, steps=10):
    """Each action is 10 times the step that its request saw, plus its place in the chunk."""
    plan, actions = ActionPlan(latency), []
    for step in range(steps):
        if plan.wants_request:
            plan.note_request()
            plan.note_reply([10 * step + place for place in range(size)], None, 0.5)
        assert not plan.is_waiting
        actions.append(plan.take_action()[0])
    return actions, plan.requests


@pytest.mark.parametrize(
    ("latency", "size", "expected", "requests"),
    [
        (0, 1, [0, 10, 20, 30, 40, 50, 60, 70, 80, 90], 10),
        (0, 4, [0, 1, 2, 3, 40, 41, 42, 43, 80, 81], 3),
        (1, 4, [0, 1, 2, 3, 30, 31, 32, 33, 70, 71], 3),
        (3, 4, [0, 1, 2, 3, 10, 11, 12, 13, 50, 51], 4),
        (3, 2, [0, 1, 1, 1, 10, 11, 11, 40, 41, 41], 4),
    ],
)
def test_a_reply_takes_effect_after_its_latency_and_the_last_chunk_is_played_meanwhile(
    latency, size, expected, requests
):
    assert played(latency, size) == (expected, (requests, 0.5))


def test_it_waits_only_once_the_reply_is_due():
    plan, waits = ActionPlan(2), []
    plan.note_request()
    assert plan.is_waiting
    plan.note_reply([0, 1, 2], None, 0)
    for _ in range(3):
        if plan.wants_request:
            plan.note_request()
        plan.take_action()
        waits.append(plan.is_waiting)
    assert waits == [False, False, True]
