import numpy as np
import pytest
from helpers import rows, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Counter, Succeeding

import rollcast


class QuickToFail(Counter):
    def reset(self, *, seed=None, options=None):
        self.fixed_length = 200 if seed % 2 else 1
        return super().reset(seed=seed)

    def info(self):
        return {"is_success": self.t == 200}


def success_points(folder):
    return EventAccumulator(f"{folder}/tensorboard").Reload().Scalars("rollout/success_rate")


def test_a_runs_curves_follow_the_episodes_numbers_so_short_ones_are_not_favoured():
    for episodes in (21, 50):
        run(QuickToFail, episodes=episodes, out="a", resume=True)
    found, points = rows("a"), success_points("a")
    steps, successes = (np.cumsum([row[name] for row in found]) for name in ("length", "success"))
    assert [point.step for point in points] == steps.tolist()
    assert [point.value for point in points[:21]] == pytest.approx(successes[:21] / np.arange(1, 22))


def test_a_streams_curves_begin_with_its_first_whole_batch():
    with rollcast.Rollout(QuickToFail, workers=0, envs_per_worker=16, best=0, out="a") as rollout:
        list(rollout.fragments(50, 16, 10))
    successes = np.cumsum([row["success"] for row in rows("a")[:16]])
    assert [point.value for point in success_points("a")[:16]] == pytest.approx(successes / np.arange(1, 17))


def test_errors_of_a_stream_stay_in_their_places_although_they_are_tried_again_later():
    class Brittle(Counter):
        def reward(self, action):
            return 1 / (self.key % 9)

    with rollcast.Rollout(Brittle, workers=0, best=0, out="a") as rollout:
        next(iter(rollout.episodes(3)))
        for count in (300, 90):
            list(rollout.episodes(count))
    is_error = [row["error"] is not None for row in rows("a")]
    points = EventAccumulator("a/tensorboard").Reload().Scalars("rollout/error_rate")
    rates = np.convolve(is_error, np.full(100, 0.01), "valid")
    assert points[-1].value == pytest.approx(rates[-1])
    assert max(point.value for point in points[-100:]) <= rates.max() + 1e-6


def test_a_task_with_no_signal_is_left_out_of_the_success_curve():
    cases = [{"name": "rated", "env": "toys:Succeeding"}, {"name": "unrated", "env": "CartPole-v1"}]
    summary = run(Succeeding, cases=cases, episodes=20, out="a")
    assert 0 < summary.success_rate == pytest.approx(success_points("a")[-1].value)


def test_a_refused_run_has_no_curves():
    class StillAlive(Counter):
        def info(self):
            return {"success": self.t < 2}

    with pytest.raises(rollcast.InputError, match="--success-when"):
        run(StillAlive, episodes=40, out="a")
    assert EventAccumulator("a/tensorboard").Reload().Tags()["scalars"] == []
