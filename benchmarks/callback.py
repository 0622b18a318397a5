"""How long 20 evaluations with videos stall PPO's loop: Rollcast's callback against Stable-Baselines3's own."""

import sys
import time

from measure import alternating, run_script, spread

ENV, EVALUATIONS, EVERY = "CartPole-v1", 20, 2048


def stall(kind):
    """The seconds in the callback within the loop; those with its start and its last wait; and those of `learn`."""
    from stable_baselines3 import PPO
    from stable_baselines3.common import callbacks, env_util, vec_env

    import rollcast.sb3

    if kind == "rollcast":
        callback = rollcast.sb3.EvalCallback(ENV, eval_freq=EVERY, best_model_save_path="best")
    else:  # like Rollcast's, it records about one episode of each evaluation's five
        envs = vec_env.VecVideoRecorder(env_util.make_vec_env(ENV), "videos", lambda step: False, video_length=10**6)

        envs.reset()

        class OneVideo(callbacks.EvalCallback):
            def _on_step(self):
                if self.n_calls % self.eval_freq == 0:
                    envs._start_video_recorder()
                return super()._on_step()

            def _log_success_callback(self, names, _):
                if names["done"] and envs.recording:
                    envs._stop_recording()

        callback = OneVideo(envs, eval_freq=EVERY, best_model_save_path="best")
    spent = []

    def timed(method):
        def call(*arguments):
            began = time.perf_counter()
            result = method(*arguments)
            spent.append(time.perf_counter() - began)
            return result

        return call

    for name in ("on_training_start", "on_step", "on_training_end"):
        setattr(callback, name, timed(getattr(callback, name)))
    model, began = PPO("MlpPolicy", ENV, seed=0, device="cpu"), time.perf_counter()
    model.learn(EVALUATIONS * EVERY, callback)
    print("RESULT", sum(spent[1:-1]), sum(spent), time.perf_counter() - began)


if __name__ == "__main__":
    if sys.argv[1:]:
        stall(sys.argv[1])
    else:
        ours, theirs = alternating(
            lambda: run_script("callback.py", "rollcast"), lambda: run_script("callback.py", "sb3"), 3
        )
        for place, what in enumerate(("The loop's stall", "That with the start and the end", "The whole training")):
            ratio = spread(ours[:, place] / theirs[:, place], 3)
            print(f"{what} ÷ that with EvalCallback and VecVideoRecorder: {ratio}, of {spread(theirs[:, place], 0)} s")
