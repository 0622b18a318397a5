protocol:
  name: LIBERO-Spatial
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
env_args: {benchmark: libero_spatial, scene_seed: 7}
options: {start: "{index}"}
episodes: 50
max_steps: 220
cases:
  - name: pick_up_the_black_bowl_between_the_plate_and_the_ramekin_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_between_the_plate_and_the_ramekin_and_place_it_on_the_plate}
    prompt: pick up the black bowl between the plate and the ramekin and place it on the plate
  - name: pick_up_the_black_bowl_next_to_the_ramekin_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_next_to_the_ramekin_and_place_it_on_the_plate}
    prompt: pick up the black bowl next to the ramekin and place it on the plate
  - name: pick_up_the_black_bowl_from_table_center_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_from_table_center_and_place_it_on_the_plate}
    prompt: pick up the black bowl from table center and place it on the plate
  - name: pick_up_the_black_bowl_on_the_cookie_box_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_on_the_cookie_box_and_place_it_on_the_plate}
    prompt: pick up the black bowl on the cookie box and place it on the plate
  - name: pick_up_the_black_bowl_in_the_top_drawer_of_the_wooden_cabinet_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_in_the_top_drawer_of_the_wooden_cabinet_and_place_it_on_the_plate}
    prompt: pick up the black bowl in the top drawer of the wooden cabinet and place it on the plate
  - name: pick_up_the_black_bowl_on_the_ramekin_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_on_the_ramekin_and_place_it_on_the_plate}
    prompt: pick up the black bowl on the ramekin and place it on the plate
  - name: pick_up_the_black_bowl_next_to_the_cookie_box_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_next_to_the_cookie_box_and_place_it_on_the_plate}
    prompt: pick up the black bowl next to the cookie box and place it on the plate
  - name: pick_up_the_black_bowl_on_the_stove_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_on_the_stove_and_place_it_on_the_plate}
    prompt: pick up the black bowl on the stove and place it on the plate
  - name: pick_up_the_black_bowl_next_to_the_plate_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_next_to_the_plate_and_place_it_on_the_plate}
    prompt: pick up the black bowl next to the plate and place it on the plate
  - name: pick_up_the_black_bowl_on_the_wooden_cabinet_and_place_it_on_the_plate
    env_args: {task: pick_up_the_black_bowl_on_the_wooden_cabinet_and_place_it_on_the_plate}
    prompt: pick up the black bowl on the wooden cabinet and place it on the plate
