protocol:
  name: LIBERO-10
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
env_args: {benchmark: libero_10, scene_seed: 7}
options: {start: "{index}"}
episodes: 50
max_steps: 520
cases:
  - name: LIVING_ROOM_SCENE2_put_both_the_alphabet_soup_and_the_tomato_sauce_in_the_basket
    env_args: {task: LIVING_ROOM_SCENE2_put_both_the_alphabet_soup_and_the_tomato_sauce_in_the_basket}
    prompt: put both the alphabet soup and the tomato sauce in the basket
  - name: LIVING_ROOM_SCENE2_put_both_the_cream_cheese_box_and_the_butter_in_the_basket
    env_args: {task: LIVING_ROOM_SCENE2_put_both_the_cream_cheese_box_and_the_butter_in_the_basket}
    prompt: put both the cream cheese box and the butter in the basket
  - name: KITCHEN_SCENE3_turn_on_the_stove_and_put_the_moka_pot_on_it
    env_args: {task: KITCHEN_SCENE3_turn_on_the_stove_and_put_the_moka_pot_on_it}
    prompt: turn on the stove and put the moka pot on it
  - name: KITCHEN_SCENE4_put_the_black_bowl_in_the_bottom_drawer_of_the_cabinet_and_close_it
    env_args: {task: KITCHEN_SCENE4_put_the_black_bowl_in_the_bottom_drawer_of_the_cabinet_and_close_it}
    prompt: put the black bowl in the bottom drawer of the cabinet and close it
  - name: LIVING_ROOM_SCENE5_put_the_white_mug_on_the_left_plate_and_put_the_yellow_and_white_mug_on_the_right_plate
    env_args: {task: LIVING_ROOM_SCENE5_put_the_white_mug_on_the_left_plate_and_put_the_yellow_and_white_mug_on_the_right_plate}
    prompt: put the white mug on the left plate and put the yellow and white mug on the right plate
  - name: STUDY_SCENE1_pick_up_the_book_and_place_it_in_the_back_compartment_of_the_caddy
    env_args: {task: STUDY_SCENE1_pick_up_the_book_and_place_it_in_the_back_compartment_of_the_caddy}
    prompt: pick up the book and place it in the back compartment of the caddy
  - name: LIVING_ROOM_SCENE6_put_the_white_mug_on_the_plate_and_put_the_chocolate_pudding_to_the_right_of_the_plate
    env_args: {task: LIVING_ROOM_SCENE6_put_the_white_mug_on_the_plate_and_put_the_chocolate_pudding_to_the_right_of_the_plate}
    prompt: put the white mug on the plate and put the chocolate pudding to the right of the plate
  - name: LIVING_ROOM_SCENE1_put_both_the_alphabet_soup_and_the_cream_cheese_box_in_the_basket
    env_args: {task: LIVING_ROOM_SCENE1_put_both_the_alphabet_soup_and_the_cream_cheese_box_in_the_basket}
    prompt: put both the alphabet soup and the cream cheese box in the basket
  - name: KITCHEN_SCENE8_put_both_moka_pots_on_the_stove
    env_args: {task: KITCHEN_SCENE8_put_both_moka_pots_on_the_stove}
    prompt: put both moka pots on the stove
  - name: KITCHEN_SCENE6_put_the_yellow_and_white_mug_in_the_microwave_and_close_it
    env_args: {task: KITCHEN_SCENE6_put_the_yellow_and_white_mug_in_the_microwave_and_close_it}
    prompt: put the yellow and white mug in the microwave and close it
