# Two nodes of four GPUs on AWS. Put in your image and your bucket, which the nodes' role must be
# allowed to write to. Then:
#   ray up release_tests/cluster/ray-cluster.yaml
#   ray exec release_tests/cluster/ray-cluster.yaml 'cd ~/distrain && python -m release_tests \
#     --address auto --storage s3://YOUR_BUCKET/release --kill-nodes'
#   ray down release_tests/cluster/ray-cluster.yaml
cluster_name: distrain-release
max_workers: 1
provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu
docker:
  image: YOUR_REGISTRY/distrain-release
  container_name: ray
head_node_type: head
available_node_types:
  head:
    resources: {GPU: 4}
    node_config: &machine
      InstanceType: g5.12xlarge
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
  worker:
    min_workers: 1
    max_workers: 1
    resources: {GPU: 4}
    node_config: *machine
