# One run on Kubernetes, with the KubeRay operator. Build and push the image (examples/Dockerfile), make a secret
# named rollcast-store that holds your AWS_* variables, name your bucket below,
# then `kubectl apply -f examples/kuberay-job.yaml`. It was never launched.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollcast
spec:
  # With --resume, a retry on a new head continues the run from the bucket.
  entrypoint: >-
    rollcast run LunarLander-v3 --policy examples/lander.py:Pilot
    --episodes 100000 --workers 32 --out s3://your-bucket/lander --resume
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    # This needs KubeRay 1.5.1 or newer. With an older one, remove it, and give both containers
    # env: [{name: RAY_AUTH_MODE, value: disabled}]
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: rollcast:0.2.0
              resources: {limits: {cpu: "4", memory: 16Gi}}
              envFrom: [{secretRef: {name: rollcast-store}}]
    workerGroupSpecs:
      - groupName: actors
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: rollcast:0.2.0
                resources: {limits: {cpu: "8", memory: 16Gi}}
