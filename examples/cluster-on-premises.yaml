# A Ray cluster on machines that you reach by SSH and that have Docker. Put in their addresses and your user,
# then run `ray up examples/cluster-on-premises.yaml` from the top of a checkout.
# Ray listens on the nodes' network: keep it behind a firewall that admits only SSH from outside.
cluster_name: rollcast
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: ubuntu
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
cluster_synced_files: [~/.ray/auth_token]

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq libosmesa6
  - pip install "$HOME/rollcast[box2d,mujoco]" ray==2.61.0 gymnasium==1.4.0 numpy==2.4.6 mujoco==4.2.0
head_setup_commands:
  - ray get-auth-token --generate > /dev/null
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
