# Replaces the name that the release's objects start with.
fullnameOverride: ""

# No image is published: build the `coordinator` target of deploy/Dockerfile and push it to your registry.
image:
  repository: training-guard
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# For all pods, as in [{name: my-registry}].
imagePullSecrets: []

auth:
  # A Secret with the keys `agent-token` and `operator-token`. Empty: one is generated and kept across upgrades.
  # Set it if you deploy with `helm template` or Argo CD, which would make new tokens each time.
  existingSecret: ""

tls:
  # Turn it off only where the network encrypts, as a service mesh does: tokens are then sent as they are.
  enabled: true
  # A Secret with tls.crt, tls.key and ca.crt, for the name NAME.NAMESPACE.svc.
  # Empty: a certificate for ten years is generated and kept across upgrades.
  existingSecret: ""

webhook:
  # A Secret whose key `url` is a Slack-compatible webhook.
  existingSecret: ""

# The journal's volume. SQLite needs a block device, not NFS. Kubernetes does not let an upgrade change these.
persistence:
  enabled: true
  size: 10Gi
  # Empty: the cluster's default.
  storageClass: ""

resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}

# For all pods. On OpenShift set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

networkPolicy:
  enabled: true
  # Who may reach the gRPC port, besides the pods of this namespace. NetworkPolicy peers.
  extraClients: []
  # Who may reach the metrics port. By default the pods of any namespace.
  scrapers:
    - namespaceSelector: {}

# These two need prometheus-operator. `labels` are for its selectors, as in {release: kube-prometheus-stack}.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  # Where your engineers can open docs/runbook.md.
  runbookUrl: docs/runbook.md
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}

# A RayJob that runs your script under `guard run`. It needs KubeRay 1.5.1 or later.
job:
  enabled: false
  # The run's name. The same name and storage resume a run. Empty: the release's name.
  name: ""
  # Built on the `training` target of deploy/Dockerfile.
  image:
    repository: training-guard-training
    tag: ""
    pullPolicy: IfNotPresent
  # The script's path in the image.
  script: train.py
  # Or its text, which wins: --set-file job.source=train.py
  source: ""
  args: []
  # The guard's config keys, merged over the script's.
  config:
    # Time for Kubernetes to give a lost node up, add another and pull the image.
    node_timeout: 1800
  # Of the RayJob, as in {kueue.x-k8s.io/queue-name: research} or {volcano.sh/queue-name: research}.
  labels: {}
  annotations: {}
  # For the head and the workers, as in a container's spec.
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  # Merged over one that meets Pod Security `restricted`.
  securityContext: {}
  # Ray's runtime_env.
  runtimeEnv: {}
  # New Ray clusters to try after the job has failed. A halt counts as a failure too.
  retries: 0
  # Seconds for which the Ray cluster, with its GPUs, outlives the job.
  ttlSecondsAfterFinished: 60

  # Run folders and checkpoints. The first of `url`, `existingClaim` and a new claim is used.
  storage:
    # Such as s3://bucket/runs. The image needs the fsspec package for it.
    url: ""
    # A ReadWriteMany claim.
    existingClaim: ""
    # Of the new ReadWriteMany claim, which `helm uninstall` leaves in place.
    size: 100Gi
    storageClass: ""

  workers:
    pods: 1
    # More pods, which hold their GPUs idle. The job moves to one at once when it leaves or loses another.
    sparePods: 0
    ranksPerPod: 1
    # With 0 the job trains on CPUs.
    gpusPerRank: 1
    gpuResource: nvidia.com/gpu
    # Of one pod. The guard's snapshots take up to a quarter of the memory, or `snapshot.memory` a rank.
    # Other devices go in `limits`, as in {rdma/hca_shared_devices_a: 1} or {vpc.amazonaws.com/efa: 4}.
    resources:
      requests: {cpu: 4, memory: 32Gi}
      limits: {memory: 32Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}
    priorityClassName: ""
    runtimeClassName: ""
    podLabels: {}
    podAnnotations: {}
    # Needs the nodes' addresses in networkPolicy.extraClients.
    hostNetwork: false
    # A ceiling, which fits 140 GB of state for each rank: a pod ends as soon as its ranks have saved.
    # The head's too. It is raised to 10 s above `config.preemption_grace`, if you set that.
    terminationGracePeriodSeconds: 3000

  # The head runs the launcher and no rank. Keep it off nodes that can be preempted.
  # All but `resources` also apply to the pod that submits the job.
  head:
    resources:
      requests: {cpu: 1, memory: 4Gi}
      limits: {memory: 4Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}
    priorityClassName: ""
    podLabels: {}
    # An autoscaler would evict the head to free its node, and so end the job.
    podAnnotations:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      karpenter.sh/do-not-disrupt: "true"
