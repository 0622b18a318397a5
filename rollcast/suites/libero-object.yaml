protocol:
  name: LIBERO-Object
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
env_args: {benchmark: libero_object, scene_seed: 7}
options: {start: "{index}"}
episodes: 50
max_steps: 280
cases:
  - name: pick_up_the_alphabet_soup_and_place_it_in_the_basket
    env_args: {task: pick_up_the_alphabet_soup_and_place_it_in_the_basket}
    prompt: pick up the alphabet soup and place it in the basket
  - name: pick_up_the_cream_cheese_and_place_it_in_the_basket
    env_args: {task: pick_up_the_cream_cheese_and_place_it_in_the_basket}
    prompt: pick up the cream cheese and place it in the basket
  - name: pick_up_the_salad_dressing_and_place_it_in_the_basket
    env_args: {task: pick_up_the_salad_dressing_and_place_it_in_the_basket}
    prompt: pick up the salad dressing and place it in the basket
  - name: pick_up_the_bbq_sauce_and_place_it_in_the_basket
    env_args: {task: pick_up_the_bbq_sauce_and_place_it_in_the_basket}
    prompt: pick up the bbq sauce and place it in the basket
  - name: pick_up_the_ketchup_and_place_it_in_the_basket
    env_args: {task: pick_up_the_ketchup_and_place_it_in_the_basket}
    prompt: pick up the ketchup and place it in the basket
  - name: pick_up_the_tomato_sauce_and_place_it_in_the_basket
    env_args: {task: pick_up_the_tomato_sauce_and_place_it_in_the_basket}
    prompt: pick up the tomato sauce and place it in the basket
  - name: pick_up_the_butter_and_place_it_in_the_basket
    env_args: {task: pick_up_the_butter_and_place_it_in_the_basket}
    prompt: pick up the butter and place it in the basket
  - name: pick_up_the_milk_and_place_it_in_the_basket
    env_args: {task: pick_up_the_milk_and_place_it_in_the_basket}
    prompt: pick up the milk and place it in the basket
  - name: pick_up_the_chocolate_pudding_and_place_it_in_the_basket
    env_args: {task: pick_up_the_chocolate_pudding_and_place_it_in_the_basket}
    prompt: pick up the chocolate pudding and place it in the basket
  - name: pick_up_the_orange_juice_and_place_it_in_the_basket
    env_args: {task: pick_up_the_orange_juice_and_place_it_in_the_basket}
    prompt: pick up the orange juice and place it in the basket
