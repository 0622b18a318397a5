protocol:
  name: Meta-World MT50
  source: Yu et al. 2019, "Meta-World"; metaworld.MT50 and metaworld/evaluation.py in Meta-World 3.1.2.
  install: pip install metaworld==3.1.2 mujoco==3.3.0
  most_episodes: 50
  settings:
    success_when: any
    envs_per_worker: 4
    # A failure lasts longer, and so collects more reward than a success.
    rank_by: success
    best: 1
    failed: 1
    picture: "camera:corner2,rotate=180"
    frame_every: 4
env: rollcast.suites.metaworld_task:Task
env_args: {benchmark: MT50, goal_seed: "{seed}"}
options: {goal: "{index}"}
episodes: 50
max_steps: 500
cases:
  - {name: assembly-v3, env_args: {task: assembly-v3}}
  - {name: basketball-v3, env_args: {task: basketball-v3}}
  - {name: bin-picking-v3, env_args: {task: bin-picking-v3}}
  - {name: box-close-v3, env_args: {task: box-close-v3}}
  - {name: button-press-topdown-v3, env_args: {task: button-press-topdown-v3}}
  - {name: button-press-topdown-wall-v3, env_args: {task: button-press-topdown-wall-v3}}
  - {name: button-press-v3, env_args: {task: button-press-v3}}
  - {name: button-press-wall-v3, env_args: {task: button-press-wall-v3}}
  - {name: coffee-button-v3, env_args: {task: coffee-button-v3}}
  - {name: coffee-pull-v3, env_args: {task: coffee-pull-v3}}
  - {name: coffee-push-v3, env_args: {task: coffee-push-v3}}
  - {name: dial-turn-v3, env_args: {task: dial-turn-v3}}
  - {name: disassemble-v3, env_args: {task: disassemble-v3}}
  - {name: door-close-v3, env_args: {task: door-close-v3}}
  - {name: door-lock-v3, env_args: {task: door-lock-v3}}
  - {name: door-open-v3, env_args: {task: door-open-v3}}
  - {name: door-unlock-v3, env_args: {task: door-unlock-v3}}
  - {name: hand-insert-v3, env_args: {task: hand-insert-v3}}
  - {name: drawer-close-v3, env_args: {task: drawer-close-v3}}
  - {name: drawer-open-v3, env_args: {task: drawer-open-v3}}
  - {name: faucet-open-v3, env_args: {task: faucet-open-v3}}
  - {name: faucet-close-v3, env_args: {task: faucet-close-v3}}
  - {name: hammer-v3, env_args: {task: hammer-v3}}
  - {name: handle-press-side-v3, env_args: {task: handle-press-side-v3}}
  - {name: handle-press-v3, env_args: {task: handle-press-v3}}
  - {name: handle-pull-side-v3, env_args: {task: handle-pull-side-v3}}
  - {name: handle-pull-v3, env_args: {task: handle-pull-v3}}
  - {name: lever-pull-v3, env_args: {task: lever-pull-v3}}
  - {name: pick-place-wall-v3, env_args: {task: pick-place-wall-v3}}
  - {name: pick-out-of-hole-v3, env_args: {task: pick-out-of-hole-v3}}
  - {name: pick-place-v3, env_args: {task: pick-place-v3}}
  - {name: plate-slide-v3, env_args: {task: plate-slide-v3}}
  - {name: plate-slide-side-v3, env_args: {task: plate-slide-side-v3}}
  - {name: plate-slide-back-v3, env_args: {task: plate-slide-back-v3}}
  - {name: plate-slide-back-side-v3, env_args: {task: plate-slide-back-side-v3}}
  - {name: peg-insert-side-v3, env_args: {task: peg-insert-side-v3}}
  - {name: peg-unplug-side-v3, env_args: {task: peg-unplug-side-v3}}
  - {name: soccer-v3, env_args: {task: soccer-v3}}
  - {name: stick-push-v3, env_args: {task: stick-push-v3}}
  - {name: stick-pull-v3, env_args: {task: stick-pull-v3}}
  - {name: push-v3, env_args: {task: push-v3}}
  - {name: push-wall-v3, env_args: {task: push-wall-v3}}
  - {name: push-back-v3, env_args: {task: push-back-v3}}
  - {name: reach-v3, env_args: {task: reach-v3}}
  - {name: reach-wall-v3, env_args: {task: reach-wall-v3}}
  - {name: shelf-place-v3, env_args: {task: shelf-place-v3}}
  - {name: sweep-into-v3, env_args: {task: sweep-into-v3}}
  - {name: sweep-v3, env_args: {task: sweep-v3}}
  - {name: window-open-v3, env_args: {task: window-open-v3}}
  - {name: window-close-v3, env_args: {task: window-close-v3}}
