# docs/kubernetes.md explains these.

image:
  repository: corestage
  # Empty is the chart's own version.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

clusterName: DefaultCluster
# The DNS domain of the Kubernetes cluster.
clusterDomain: cluster.local
# Where probes and metrics listen. Set "::" if pods have IPv6 addresses.
monitorAddress: 0.0.0.0

# Each item is one brokerName, and can override whatever is under `broker`.
brokers:
  - name: broker-a

broker:
  # 1 is a lone broker, and 3 or more are a Raft group.
  members: 3
  # Lines for broker.conf. Without shardCount, a new store would have a shard for each core of its node.
  config:
    shardCount: 4
  # Kubernetes does not let these two change after the install.
  storage:
    size: 100Gi
    className: ""
  # The broker sizes its caches by the memory limit.
  resources:
    requests: { cpu: 1, memory: 2Gi }
    limits: { memory: 2Gi }
  # `required` gives each member a node of its own. `preferred` lets them share one if they must.
  antiAffinity: required
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  priorityClassName: ""
  # The Service that is the broker's stable address.
  service:
    type: ClusterIP
    annotations: {}
    # The host that clients are told to dial. Empty is the Service's name in the cluster.
    host: ""
  # A backup from which the first pod fills its empty volume, such as s3://bucket/prefix/broker-a.
  restoreFrom: ""

nameServer:
  replicas: 2
  # How long a rollout leaves the brokers to register with a new name server before it stops the next.
  minReadySeconds: 60
  # Lines for namesrv.conf.
  config: {}
  # For the KV config.
  storage:
    size: 1Gi
    className: ""
  resources:
    requests: { cpu: 100m, memory: 256Mi }
    limits: { memory: 256Mi }
  antiAffinity: preferred
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  priorityClassName: ""
  service:
    type: ClusterIP
    annotations: {}

keys:
  # A Secret with `replicationSecret` and `adminSecretKey`. If this is empty, the install makes one.
  existingSecret: ""

acl:
  enabled: true
  # A Secret of ACL files whose names end in .yml, with the accounts besides the admin `operator`.
  existingSecret: ""

tls:
  # A Secret with tls.crt, tls.key and ca.crt, for all servers. Naming it turns TLS on.
  existingSecret: ""
  # `permissive` also takes plain connections.
  mode: enforcing
  requireClientCertificate: false

backup:
  enabled: false
  schedule: "17 3 * * *"
  # s3://bucket/prefix, or a directory under /backup. Each broker adds its name to it.
  target: ""
  # The PersistentVolumeClaim that is mounted at /backup.
  existingClaim: ""
  # A Secret of AWS_* variables.
  existingSecret: ""
  # For web identity, such as eks.amazonaws.com/role-arn.
  serviceAccountAnnotations: {}
  # Whether credentials may come from the node's instance metadata service.
  instanceMetadata: false
  keep: 7
  # 0 is no limit.
  bytesPerSecond: 0
  # The number of the pod whose volume is read.
  member: 0
  # A job that has not ended by then fails, and leaves room for the next.
  deadlineSeconds: 72000
  resources:
    requests: { cpu: 100m, memory: 512Mi }
    limits: { memory: 512Mi }

# It needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10911
  runAsGroup: 10911
  fsGroup: 10911
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

# The path of packaging/docker/seccomp.json below each kubelet's seccomp directory. With it, brokers run on io_uring.
seccompProfile: ""
