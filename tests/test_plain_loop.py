"""Whatever habits an environment and a policy have, a run gives a plain loop's episodes, or is refused for cause."""

import tempfile

import habits
import pytest
from helpers import rows, run
from hypothesis import given, settings
from hypothesis import strategies as st

import rollcast

EPISODES = 40
OPTIONS = {
    "envs_per_worker": st.sampled_from([1, 3, 16]),
    "max_steps": st.sampled_from([7, 14, 30]),
    "in_order": st.just(True),
    "best": st.just(1),
}
RUNS = st.tuples(
    st.lists(st.sampled_from(habits.ENV_HABITS), max_size=3, unique=True),
    st.sampled_from(habits.POLICY_HABITS),
    st.fixed_dictionaries({"seed": st.integers(0, 99)}, optional=OPTIONS),
    st.booleans(),
)


def causes_to_refuse(env_habits, make_policy, is_resumed):
    """What a refusal of this run may say."""
    has_errors = "crashes" in env_habits or make_policy is habits.crashes
    causes = {
        "does not fit the type": "gives fractions as integers" in env_habits,
        "action 3 does not fit": make_policy is habits.leaves_the_space,
        "--in-order": "curriculum" in env_habits,
        "cannot be brought back": is_resumed and (has_errors or make_policy is habits.counts_in_a_closure),
    }
    return [words for words, applies in causes.items() if applies]


def check(env_habits, make_policy, options, is_resumed):
    env_args = {"habits": env_habits, "config": {"wind": 0.0625}}
    options = options | {"env_args": env_args, "out": tempfile.mkdtemp(dir=".")}
    try:
        for episodes in (EPISODES // 2, EPISODES)[not is_resumed :]:
            summary = run(habits.make_slide, make_policy(), episodes=episodes, resume=True, **options)
    except rollcast.InputError as refusal:
        assert any(words in str(refusal) for words in causes_to_refuse(env_habits, make_policy, is_resumed)), refusal
        return
    found = [(row["return"], row["length"], row["success"]) for row in rows(summary)]
    seeds = [row["seed"] for row in rows(summary)]
    loops = [habits.plain_loop(env_args, make_policy(), seeds, options.get("max_steps"))]
    if "leaks" in env_habits and not options.get("in_order"):
        loops.append(habits.plain_loop(env_args, make_policy(), seeds, options.get("max_steps"), in_new_envs=True))
    assert found in loops
    assert summary.success_rate == sum(bool(success) for _, _, success in found) / EPISODES


@settings(max_examples=60)
@given(RUNS)
def test_a_run_is_a_plain_loop_or_is_refused(each):
    check(*each)


@pytest.mark.slow
@settings(max_examples=6)
@given(RUNS)
def test_on_ray_too(each):
    env_habits, make_policy, options, is_resumed = each
    check(env_habits, make_policy, options | {"workers": 2}, is_resumed)
