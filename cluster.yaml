# A Ray cluster on AWS: one head, and spot workers that come and go. docs/clusters.md has the steps.
# Run `ray up cluster.yaml` from the top of a checkout. It is checked with Ray's validation, but was never launched.
# `ray up` gives every node this machine's token, from ~/.ray/auth_token.
# The head's disk goes with the cluster, so keep runs in a bucket. The launcher's own role lets the head write to S3:
#   ray exec cluster.yaml 'rollcast run LunarLander-v3 --address auto --out s3://YOUR-BUCKET/lander --resume'
cluster_name: rollcast
max_workers: 16
upscaling_speed: 2.0
idle_timeout_minutes: 5

# The launcher's own security group admits SSH from outside, and anything only between the nodes.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: rollcast
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # its cores are for the caller and the recorder
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image ami-0a2b85e15b7c0ac34  # Ray 2.61's own choice for us-west-2. Elsewhere, any Ubuntu with Docker
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}]
  spot:
    min_workers: 0
    max_workers: 16
    resources: {}
    node_config:
      InstanceType: c7i.4xlarge  # one kind of CPU, so that a network gives the same bits on every node
      ImageId: *image
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 140}}]
      InstanceMarketOptions: {MarketType: spot}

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
    pip install "${source}[box2d,mujoco,s3]" ray==2.61.0
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
