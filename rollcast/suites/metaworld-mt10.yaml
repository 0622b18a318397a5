protocol:
  name: Meta-World MT10
  source: Yu et al. 2019, "Meta-World"; metaworld.MT10 and metaworld/evaluation.py in Meta-World 3.1.2.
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
env_args: {benchmark: MT10, goal_seed: "{seed}"}
options: {goal: "{index}"}
episodes: 50
max_steps: 500
cases:
  - {name: reach-v3, env_args: {task: reach-v3}}
  - {name: push-v3, env_args: {task: push-v3}}
  - {name: pick-place-v3, env_args: {task: pick-place-v3}}
  - {name: door-open-v3, env_args: {task: door-open-v3}}
  - {name: drawer-open-v3, env_args: {task: drawer-open-v3}}
  - {name: drawer-close-v3, env_args: {task: drawer-close-v3}}
  - {name: button-press-topdown-v3, env_args: {task: button-press-topdown-v3}}
  - {name: peg-insert-side-v3, env_args: {task: peg-insert-side-v3}}
  - {name: window-open-v3, env_args: {task: window-open-v3}}
  - {name: window-close-v3, env_args: {task: window-close-v3}}
