# docs/kubernetes.md is the guide, and ../examples has complete values for vLLM and SGLang.

# The image that deploy/Dockerfile builds.
image:
  repository: kvferry
  tag: local
  pullPolicy: IfNotPresent
imagePullSecrets: []

token:
  # A Secret with the key `token`. Without one, the chart makes a random token and keeps it across
  # upgrades. Tools that use `helm template` cannot keep it, so give them a Secret.
  existingSecret: ""

tls:
  # A Secret with the leaders' tls.crt and tls.key, and the ca.crt that signed them. The certificate
  # must be for the name RELEASE-leader.NAMESPACE.svc.
  leaderSecret: ""
  # A Secret with a tls.crt and a tls.key for the workers, which then encrypt the blocks between them.
  workerSecret: ""

leader:
  # One is elected, and the others stand by. Change this with Helm, and not with `kubectl scale`.
  replicas: 2
  # Without the election there can be only one leader, which does not depend on the API server.
  election: true
  # An upgrade waits this long after starting each leader, so that DNS has its address everywhere.
  minReadySeconds: 30
  # Any flags of `kvferry leader`, spelled with underscores, such as silence_limit.
  settings: {}
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []

workers:
  # `sidecar` puts a group of workers in each engine pod, and `daemonset` puts one on each node.
  placement: sidecar
  # For vLLM, its tensor-parallel size times its pipeline-parallel size. For SGLang, always 1.
  ranks: 1
  # The pools of each rank, in Mi, Gi or Ti. Without diskSize there is no disk pool.
  hostSize: 1Gi
  diskSize: ""
  # For sidecars: the source of the volume that holds the disk pools. By default, an emptyDir. It
  # must end with the pod, as an `ephemeral` one does, since the next pod has another group's name.
  diskVolume: {}
  # The seconds that a terminating pod gets to copy its best blocks elsewhere. 0 turns that off.
  drainSeconds: 30
  # Let the workers open the engines' GPU memory. The image needs the extra `cuda`.
  gpu: false
  # Any flags of `kvferry worker`, spelled with underscores, such as object_store.
  settings: {}
  # Further variables, such as the Secret with an object store's AWS_* keys.
  envFrom: []
  # The chart requests memory for the pools by itself. What is given here overrides that.
  resources:
    requests: {cpu: 100m}
  daemonSet:
    # The node's folders for the sockets and the disk pools. Each release gets a subfolder.
    socketPath: /run/kvferry
    diskPath: /var/lib/kvferry
    # Kubernetes makes those subfolders for root, so a short init container runs as root to give them
    # to user 10001. Turn this off if the nodes' own set-up does that.
    changeOwner: true
    runtimeClassName: ""
    nodeSelector: {}
    tolerations: []

# A Deployment of engines that use the cache, and its Service. There is none without an image.
engine:
  # An image with kvferry installed, as deploy/Dockerfile.engine builds it.
  image: ""
  # The number at the first install. Upgrades keep whatever `kubectl scale` or an autoscaler has set.
  replicas: 1
  # Here $(CONNECTOR_SETTINGS) stands for the JSON members that name the leader, the group, the token
  # and TLS.
  command: []
  args: []
  port: 8000
  readinessPath: /health
  # Variables by name.
  env: {}
  envFrom: []
  resources: {}
  # Engines need more than the 64 MiB of /dev/shm that a pod has by default. Empty means no limit.
  sharedMemorySize: ""
  volumes: []
  volumeMounts: []
  securityContext: {}
  podSecurityContext: {}
  strategy: {}
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

monitoring:
  # The PodMonitor and the alerts need the Prometheus Operator. `auto` adds them if it is installed.
  podMonitor: auto
  alerts: auto
  # A ConfigMap with the label grafana_dashboard, which Grafana's sidecar loads.
  dashboard: true
  # Labels for all three, such as the `release` by which a Prometheus selects them.
  labels: {}
