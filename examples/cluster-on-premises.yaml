# A Ray cluster on machines that you reach by SSH and that have Docker. Put in their addresses, your user and
# a key, then run `ray up examples/cluster-on-premises.yaml` from the top of a checkout. It was never launched.
# Ray listens on the nodes' network: keep it behind a firewall that admits only SSH from outside.
cluster_name: rollcast
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/rollcast  # it is copied to the head, which reaches the workers with it. No passphrase
min_workers: 2
max_workers: 2

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: rollcast
  run_options: ["--ulimit nofile=65536:65536"]

file_mounts:
  ~/rollcast: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq libosmesa6  # MuJoCo renders with no display
  # From a copy, since pip writes where it builds, and the mounted checkout belongs to the host's user.
  # Add your simulator to this one command, with its version, so that pip chooses a NumPy and a MuJoCo that fit it.
  - >-
    source=$(mktemp -d) && cp -r ~/rollcast/. "$source" &&
    pip install "${source}[box2d,mujoco]" ray==2.61.0
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # Autoscaler v2, which `ray up` switches on, marks the head of a `local` cluster as terminated.
  - >-
    RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
