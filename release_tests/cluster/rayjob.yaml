# Two nodes of four GPUs under KubeRay. Put in your image, and make a ReadWriteMany volume claim
# named distrain-release. Then:
#   kubectl apply -f release_tests/cluster/rayjob.yaml
# The table is at the end of the job's log, and in results/ on the volume.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distrain-release
spec:
  entrypoint: >-
    python -m release_tests --address auto --storage /mnt/release/storage
    --out /mnt/release/results --kill-nodes
  shutdownAfterJobFinishes: true
  activeDeadlineSeconds: 7200
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams: {}
      template: &pod
        spec:
          containers:
            - name: ray
              image: YOUR_REGISTRY/distrain-release
              resources:
                limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "4"}
              volumeMounts:
                - {name: release, mountPath: /mnt/release}
          volumes:
            - name: release
              persistentVolumeClaim: {claimName: distrain-release}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template: *pod
