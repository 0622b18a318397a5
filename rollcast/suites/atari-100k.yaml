protocol:
  name: Atari-100k
  source: >-
    The games of Kaiser et al. 2020, "Model-Based Reinforcement Learning for Atari", with the evaluation of Agarwal et al. 2021
    (dopamine/labs/atari_100k), and the random and human scores that it uses.
  install: pip install ale-py==0.12.1
  settings:
    wrappers:
      - AtariPreprocessing(noop_max=30, frame_skip=4, screen_size=84)
      - FrameStackObservation(stack_size=4, padding_type="zero")
    envs_per_worker: 4
    best: 1
env_args: {frameskip: 1, repeat_action_probability: 0.0}
episodes: 100
max_steps: 27000
cases:
  - {name: Alien, env: ALE/Alien-v5, score_low: 227.8, score_high: 7127.7}
  - {name: Amidar, env: ALE/Amidar-v5, score_low: 5.8, score_high: 1719.5}
  - {name: Assault, env: ALE/Assault-v5, score_low: 222.4, score_high: 742.0}
  - {name: Asterix, env: ALE/Asterix-v5, score_low: 210.0, score_high: 8503.3}
  - {name: BankHeist, env: ALE/BankHeist-v5, score_low: 14.2, score_high: 753.1}
  - {name: BattleZone, env: ALE/BattleZone-v5, score_low: 2360.0, score_high: 37187.5}
  - {name: Boxing, env: ALE/Boxing-v5, score_low: 0.1, score_high: 12.1}
  - {name: Breakout, env: ALE/Breakout-v5, score_low: 1.7, score_high: 30.5}
  - {name: ChopperCommand, env: ALE/ChopperCommand-v5, score_low: 811.0, score_high: 7387.8}
  - {name: CrazyClimber, env: ALE/CrazyClimber-v5, score_low: 10780.5, score_high: 35829.4}
  - {name: DemonAttack, env: ALE/DemonAttack-v5, score_low: 152.1, score_high: 1971.0}
  - {name: Freeway, env: ALE/Freeway-v5, score_low: 0.0, score_high: 29.6}
  - {name: Frostbite, env: ALE/Frostbite-v5, score_low: 65.2, score_high: 4334.7}
  - {name: Gopher, env: ALE/Gopher-v5, score_low: 257.6, score_high: 2412.5}
  - {name: Hero, env: ALE/Hero-v5, score_low: 1027.0, score_high: 30826.4}
  - {name: Jamesbond, env: ALE/Jamesbond-v5, score_low: 29.0, score_high: 302.8}
  - {name: Kangaroo, env: ALE/Kangaroo-v5, score_low: 52.0, score_high: 3035.0}
  - {name: Krull, env: ALE/Krull-v5, score_low: 1598.0, score_high: 2665.5}
  - {name: KungFuMaster, env: ALE/KungFuMaster-v5, score_low: 258.5, score_high: 22736.3}
  - {name: MsPacman, env: ALE/MsPacman-v5, score_low: 307.3, score_high: 6951.6}
  - {name: Pong, env: ALE/Pong-v5, score_low: -20.7, score_high: 14.6}
  - {name: PrivateEye, env: ALE/PrivateEye-v5, score_low: 24.9, score_high: 69571.3}
  - {name: Qbert, env: ALE/Qbert-v5, score_low: 163.9, score_high: 13455.0}
  - {name: RoadRunner, env: ALE/RoadRunner-v5, score_low: 11.5, score_high: 7845.0}
  - {name: Seaquest, env: ALE/Seaquest-v5, score_low: 68.4, score_high: 42054.7}
  - {name: UpNDown, env: ALE/UpNDown-v5, score_low: 533.4, score_high: 11693.2}
