import logging

import gymnax
import jax
import jax.numpy as jnp
import jax_toys
import numpy as np
import psutil
import pytest
from helpers import ROOT, collect, ledger, rows, run, video_frames
from jax_toys import LEANING, JaxCounter, Walk, lean, leaning, plain_episode, upright
from processes import holds_ledger, hosts_under
from toys import by_step, colour_for, length_for

import rollcast

CARTPOLE, TOYS = "gymnax:CartPole-v1", ROOT / "tests/support/jax_toys.py"


def by_step_in_jax(weights, observation, key):
    return observation[2].astype(jnp.int32) % 3


counting = rollcast.JaxPolicy(by_step_in_jax)


@pytest.mark.slow
def test_cartpole_equals_a_plain_loop_from_the_same_keys(caplog):
    caplog.set_level(logging.INFO, "rollcast")
    episodes, _ = collect(CARTPOLE, leaning, count=12, envs_per_worker=4)
    assert "compiled together" in caplog.text and max(episode.length for episode in episodes) > 256
    policy = jax.jit(lambda observation, key: lean(LEANING, observation, key).actions)
    env, params = gymnax.make("CartPole-v1")
    for episode in episodes[:6]:
        observations, actions, rewards, *ends = plain_episode(env, params, episode.seed, policy)
        assert (episode.actions.tolist(), [episode.terminated, episode.truncated]) == (actions.tolist(), ends)
        assert episode.observations == pytest.approx(observations, abs=1e-6) and episode.return_ == rewards.sum()
        assert episode.extras["logit"] == pytest.approx(observations[:-1] @ LEANING, abs=1e-4)


@pytest.mark.slow
def test_a_step_that_draws_gets_the_documented_key():
    env, params = gymnax.make("BernoulliBandit-misc")
    for episode in collect("gymnax:BernoulliBandit-misc", count=2, envs_per_worker=2)[0]:
        _, actions, rewards, *_ = plain_episode(
            env, params, episode.seed, lambda _, key: jax.random.randint(key, (), 0, 2)
        )
        assert (episode.actions.tolist(), episode.rewards.tolist()) == (actions.tolist(), rewards.tolist())


def test_compiled_and_step_by_step_give_the_same_ledger_and_arrays():
    options = {"envs_per_worker": 8, "count": 300, "record": "t", "max_steps": 15}
    (compiled, first), (stepwise, second) = (collect(JaxCounter, policy, **options) for policy in (counting, by_step))
    assert ledger(first.folder) == ledger(second.folder)
    for one, other in zip(compiled, stepwise, strict=True):
        length = min(15, length_for(one.seed))
        assert one.observations.tolist() == [[one.seed >> 16, one.seed & 0xFFFF, t] for t in range(length + 1)]
        assert (one.info, one.success, one.truncated) == ({"t": length}, one.seed % 2 == 0, length == 15)
        for name in ("observations", "actions", "rewards", "versions"):
            assert getattr(one, name).dtype == getattr(other, name).dtype
            assert (getattr(one, name) == getattr(other, name)).all()


def test_fragments_are_those_of_a_step_at_a_time_even_where_steps_fail():
    found = []
    for policy in (counting, by_step):
        with rollcast.Rollout(JaxCounter, policy, workers=0, best=0, env_args={"nan_at": 7}) as rollout:
            found.append((list(rollout.fragments(9, 4, count=12)), ledger(rollout.folder)))
    assert found[0][1] == found[1][1] and not all(fragment.active.all() for fragment in found[0][0])
    for compiled, stepwise in zip(found[0][0], found[1][0], strict=True):
        for name in ("active", "first", "terminated", "truncated", "episodes", "rewards", "versions"):
            assert getattr(compiled, name).tolist() == getattr(stepwise, name).tolist(), name
        for name in ("observations", "actions", "next_observations"):
            assert (getattr(compiled, name)[compiled.active] == getattr(stepwise, name)[compiled.active]).all()


def test_new_weights_are_played_and_compile_nothing():
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, _, **__: compilations.append("compile" in name))
    with rollcast.Rollout(CARTPOLE, leaning, workers=0, best=0, envs_per_worker=4, max_lag=0) as rollout:
        for version, fragment in enumerate(rollout.fragments(20, 4, count=4)):
            assert (fragment.versions == version).all()
            assert fragment.extras["logit"] == pytest.approx(fragment.observations @ LEANING * (version + 1), abs=1e-4)
            if not version:
                assert any(compilations)
                compilations.clear()
            rollout.set_weights(LEANING.astype(float) * (version + 2))
        assert not any(compilations)


def test_an_episode_that_spans_fragments_has_its_first_and_last_version():
    with rollcast.Rollout(JaxCounter, counting, workers=0, best=0, max_lag=0) as rollout:
        for _ in rollout.fragments(6, 4, count=20):
            rollout.set_weights(np.zeros(1))
    found = rows(rollout.folder)
    assert len(found) > 20 and [(row["first_version"], row["last_version"]) for row in found] == [
        ((row["batch_steps"] - row["length"]) // 6, (row["batch_steps"] - 1) // 6) for row in found
    ]


def test_episodes_stay_whole_when_normalising_begins_between_fragments():
    with rollcast.Rollout(JaxCounter, counting, workers=0, best=0, max_lag=0) as rollout:
        for count, _ in enumerate(rollout.fragments(10, 4, count=8)):
            if count == 2:
                rollout.normalize()
        rollout.set_weights(np.zeros(1))
        assert any(np.any(values > 100) for values in rollout.statistics.values())
    found = rows(rollout.folder)
    assert len(found) >= 8 and all(row["length"] == length_for(row["seed"]) for row in found)


@pytest.mark.slow
def test_the_ledger_is_the_same_at_any_worker_count_and_after_a_resume(tmp_path):
    expected = ledger(run(CARTPOLE, f"{TOYS}:leaning", episodes=700))
    run(CARTPOLE, leaning, episodes=150, workers=1, out=tmp_path / "run")
    assert ledger(run(CARTPOLE, leaning, episodes=700, workers=2, out=tmp_path / "run", resume=True)) == expected
    with pytest.raises(rollcast.InputError, match="weights"):
        run(CARTPOLE, rollcast.JaxPolicy(lean, -LEANING), out=tmp_path / "run", resume=True)
    comparison = rollcast.compare(run(CARTPOLE, upright, episodes=700, workers=1).folder, tmp_path / "run", videos=0)
    assert (comparison.pairs, comparison.verdict["winner"]) == (700, "b")


@pytest.mark.slow
def test_a_killed_actor_changes_no_episode(caplog):
    with rollcast.Rollout(CARTPOLE, workers=1, best=0) as rollout:
        for count, _ in enumerate(rollout.episodes(20_000)):
            if count == 10:
                next(host for host in hosts_under(psutil.Process()) if not holds_ledger(host)).kill()
    assert "Worker 0 died" in caplog.text and ledger(rollout.folder) == ledger(run(CARTPOLE, episodes=20_000))


@pytest.mark.parametrize("name", ["Acrobot-v1", "MountainCarContinuous-v0"])
@pytest.mark.slow
def test_a_replay_has_the_same_bits_as_the_compiled_episode(name):
    episodes, rollout = collect(f"gymnax:{name}", count=20, max_steps=300)
    assert (rollcast.open(rollout.folder).episode(19).observations == episodes[19].observations).all()
    assert rollcast.verify(rollout.folder, episodes=5, workers=0)["differing"] == []


def test_videos_are_checked_replays_with_the_true_last_frame():
    summary = run(JaxCounter, counting, episodes=30, best=1, envs_per_worker=4)
    best = rows(summary)[summary.videos[0]["episode"]]
    colours = [colour_for(best["seed"], time) for time in range(best["length"] + 1)]
    assert np.abs(video_frames(summary, summary.videos[0]).mean(axis=(1, 2)) - colours).max() < 5
    assert summary.warnings == []


def test_verify_finds_the_step_from_the_fingerprints_of_a_block():
    class Shifted(JaxCounter):
        def get_obs(self, state, params=None, key=None):
            return super().get_obs(state) + 1000 * (state.time == 3)

    stored = run(JaxCounter, counting, episodes=8, envs_per_worker=4)
    differing = rollcast.verify(stored.folder, env=Shifted, workers=0)["differing"]
    expected = [row["episode"] for row in rows(stored) if row["episode"] == 2 or row["length"] == 3]
    assert [(each["episode"], each["step"]) for each in differing] == [(episode, 2) for episode in expected]


@pytest.mark.slow
def test_parameters_are_arguments_and_can_be_varied():
    varied = run(JaxCounter, counting, episodes=8, vary={"bonus": [0, 2.5]}, envs_per_worker=4)
    assert [row["return"] for row in rows(varied)] == [
        sum(time % 3 / 8 + row["values"]["bonus"] for time in range(row["length"])) for row in rows(varied)
    ]
    limited = run(CARTPOLE, leaning, episodes=4, env_args={"max_steps_in_episode": 7}, envs_per_worker=4)
    assert {row["length"] for row in rows(limited)} == {7}


def test_a_reward_that_is_no_number_is_an_error_row_with_its_step():
    for row in rows(run(JaxCounter, counting, episodes=20, env_args={"nan_at": 3}, envs_per_worker=4)):
        error = row["error"] or ""
        assert ("failed at step 2:" in error and "reward is nan" in error) == (
            row["seed"] % 2 == 0 and length_for(row["seed"]) >= 3
        )


def test_an_action_that_does_not_fit_stops_the_run():
    policy = rollcast.JaxPolicy(lambda weights, observation, key: jnp.where(observation[2] == 14, 7, 0))
    with pytest.raises(rollcast.InputError, match="at step 14:\nThe policy's action 7 does not fit"):
        run(JaxCounter, policy, episodes=20, envs_per_worker=4)


@pytest.mark.slow
def test_an_environment_with_braxs_interface_equals_a_plain_loop():
    episodes, _ = collect(Walk, count=6, max_steps=12, record="far")
    env, step = Walk(), jax.jit(Walk().step)
    for episode in episodes:
        state = env.reset(jax.random.PRNGKey(episode.seed))
        for time, action in enumerate(episode.actions):
            assert not state.done and episode.observations["at"][time] == pytest.approx(
                state.obs["at"].tolist(), abs=1e-5
            )
            state = step(state, action)
        assert (episode.terminated, episode.truncated) == (bool(state.done), episode.length == 12)
        assert episode.info == {"far": pytest.approx(float(state.metrics["far"]), abs=1e-5)}


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("gymnax:CartPol-v1", {}, "CartPole-v1"),
        (CARTPOLE, {"env_args": {"gravty": 1}}, "mean gravity"),
        (CARTPOLE, {"env_args": {"gravity": "high"}}, "gravity takes a number"),
        (JaxCounter, {"env_args": {"bonsu": 1}}, "mean bonus"),
        (CARTPOLE, {"wrappers": ["FlattenObservation"]}, "Drop --wrapper"),
        (CARTPOLE, {"vary": {"options.low": (0, 1)}}, "takes no options"),
        ("gymnax:Catch-bsuite", {"vary": {"rows": [5, 6]}}, "rows is not one"),
        (CARTPOLE, {"policy": rollcast.JaxPolicy(lambda weights, observation, key: observation)}, "shape"),
    ],
)
def test_bad_input(env, options, words):
    with pytest.raises(rollcast.InputError, match=words):
        run(env, envs_per_worker=4, **options)


def test_a_value_that_starts_as_an_integer_keeps_its_fractions():
    class Accumulating(Walk):
        def reset(self, key):
            return super().reset(key)._replace(reward=jnp.int32(0))

        def step(self, state, action):
            return state._replace(reward=state.reward + 0.5)

    assert {row["return"] for row in rows(run(Accumulating, episodes=2, max_steps=10))} == {27.5}


def test_a_later_run_plays_what_the_factory_builds_then(monkeypatch):
    for bonus in (0, 100):
        monkeypatch.setattr(jax_toys, "BONUS", bonus)
        found = rows(run("jax_toys:with_bonus", counting, episodes=2, envs_per_worker=2))
        assert {row["return"] // row["length"] for row in found} == {bonus}


@pytest.mark.slow
def test_max_steps_raises_an_ids_limit_but_not_one_that_was_given():
    options = {"episodes": 2, "envs_per_worker": 2, "max_steps": 230}
    assert {row["length"] for row in rows(run("gymnax:Pendulum-v1", **options))} == {230}
    varied = run("gymnax:Pendulum-v1", vary={"max_steps_in_episode": [3, 300]}, **options)
    assert {row["values"]["max_steps_in_episode"]: row["length"] for row in rows(varied)} == {3: 3, 300: 230}


def test_weights_may_be_any_tree_with_random_keys_in_it():
    from flax import nnx

    def with_bias(action):
        layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        layer.bias[...] = jnp.array([action], float)
        return nnx.split(nnx.Sequential(layer, nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))))

    graph, state = with_bias(1)
    policy = rollcast.JaxPolicy(lambda state, *_: nnx.merge(graph, state)(jnp.zeros(1))[0].astype(int), state)
    with rollcast.Rollout("toys:Counter", policy, workers=0, best=0, max_lag=0) as rollout:
        assert {action for each in rollout.episodes(2) for action in each.actions} == {1}
        rollout.set_weights(with_bias(2)[1])
        assert {action for each in rollout.episodes(2) for action in each.actions} == {2}
