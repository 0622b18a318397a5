- name: panda
  env_args: {robots: Panda, horizon: 60, use_camera_obs: false}
  prompt: lift the red cube
- name: iiwa
  env_args: {robots: IIWA, horizon: 60, use_camera_obs: false}
  prompt: lift the red cube
