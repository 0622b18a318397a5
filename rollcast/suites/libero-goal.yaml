protocol:
  name: LIBERO-Goal
  source: The tasks and starts of Liu et al. 2023, "LIBERO", with the evaluation of openpi's examples/libero/main.py.
  install: |
    python3.11 -m venv .venv-libero
    .venv-libero/bin/pip install robosuite==1.4.0 bddl==1.0.1 mujoco==3.3.2 numpy==1.26.4 cloudpickle easydict future gymnasium huggingface_hub matplotlib pyyaml termcolor
    .venv-libero/bin/pip install --no-deps hf-libero==0.1.6
    # and then run with --python .venv-libero/bin/python
  most_episodes: 50
  servers:
    openpi: {request: "rollcast.policies.remote.libero:openpi", chunk: 5}
    vla-eval: {request: "rollcast.policies.remote.libero:vla_eval"}
  settings:
    # Policies were trained on the simulator's images turned by 180 degrees, which is an upright image mirrored.
    observe:
      agentview: "camera:agentview,flip=horizontal,size=256x256"
      wrist: "camera:robot0_eye_in_hand,flip=horizontal,size=256x256"
    envs_per_worker: 1
    best: 1
    failed: 1
    picture: "camera:agentview,flip=horizontal"
    frame_every: 2
env: rollcast.suites.libero_task:Task
env_args: {benchmark: libero_goal, scene_seed: 7}
options: {start: "{index}"}
episodes: 50
max_steps: 300
cases:
  - name: open_the_middle_drawer_of_the_cabinet
    env_args: {task: open_the_middle_drawer_of_the_cabinet}
    prompt: open the middle drawer of the cabinet
  - name: put_the_bowl_on_the_stove
    env_args: {task: put_the_bowl_on_the_stove}
    prompt: put the bowl on the stove
  - name: put_the_wine_bottle_on_top_of_the_cabinet
    env_args: {task: put_the_wine_bottle_on_top_of_the_cabinet}
    prompt: put the wine bottle on top of the cabinet
  - name: open_the_top_drawer_and_put_the_bowl_inside
    env_args: {task: open_the_top_drawer_and_put_the_bowl_inside}
    prompt: open the top drawer and put the bowl inside
  - name: put_the_bowl_on_top_of_the_cabinet
    env_args: {task: put_the_bowl_on_top_of_the_cabinet}
    prompt: put the bowl on top of the cabinet
  - name: push_the_plate_to_the_front_of_the_stove
    env_args: {task: push_the_plate_to_the_front_of_the_stove}
    prompt: push the plate to the front of the stove
  - name: put_the_cream_cheese_in_the_bowl
    env_args: {task: put_the_cream_cheese_in_the_bowl}
    prompt: put the cream cheese in the bowl
  - name: turn_on_the_stove
    env_args: {task: turn_on_the_stove}
    prompt: turn on the stove
  - name: put_the_bowl_on_the_plate
    env_args: {task: put_the_bowl_on_the_plate}
    prompt: put the bowl on the plate
  - name: put_the_wine_bottle_on_the_rack
    env_args: {task: put_the_wine_bottle_on_the_rack}
    prompt: put the wine bottle on the rack
