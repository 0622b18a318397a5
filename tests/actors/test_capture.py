import pytest

from rollcast.actors.camera import plan_capture
from rollcast.data.groups import EnvTraits, Group
from rollcast.options.settings import VideoSelection

SHARED_STREAM = {"policy_shares_stream": True, "steps_draw_globally": True}


@pytest.mark.parametrize(
    ("traits", "options", "method", "records_live"),
    [
        ({}, {}, "reuse", False),
        ({"fresh": True}, {}, "fresh", False),
        ({"replay_problem": "x"}, {}, "live", True),
        ({"replay_problem": "x", "draws_from_states": "whole"}, {}, "states", False),
        ({"replay_problem": "x", "draws_from_states": "whole"}, {"capture": "live"}, "live", True),
        ({"replay_problem": "x"}, {"best": 0}, "live", False),
        ({"replay_problem": "x", "render_problem": "y"}, {}, "live", False),
        ({"replay_problem": "x"}, {"capture": "reuse"}, "reuse", False),
        ({"fresh": True}, {"capture": "live"}, "live", True),
        (SHARED_STREAM, {"capture": "reuse"}, "live", True),
    ],
)
def test_the_method_follows_from_traits_and_options(traits, options, method, records_live):
    plan = plan_capture(Group(traits=EnvTraits(**traits)), VideoSelection(**options))
    assert (plan.method, plan.records_live, plan.may_switch_to_live) == (method, records_live, "capture" not in options)


def test_a_group_keeps_the_method_that_it_has():
    assert plan_capture(Group(capture="live"), VideoSelection()).records_live
