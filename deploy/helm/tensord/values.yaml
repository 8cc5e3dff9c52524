# The image that deploy/container/Containerfile builds, in a registry of yours.
image:
  repository: tensord
  # The chart's appVersion by default.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemons' user, which must be able to read the models.
uid: 7400
# The daemons' group. Worker pods list it in supplementalGroups.
gid: 7400
# For the daemons' pods and the example worker. Where SELinux is enforcing, a container of the
# default type may use neither a host path nor another pod's socket: set {type: spc_t}, or a type
# from a policy of your own, and give the workers' pods the same.
seLinuxOptions: {}

ports:
  grpc: 7400
  health: 7401
  metrics: 9400

# How long a daemon may take to preload before it is restarted.
startupSeconds: 3600

# Between the nodes and their upstream. Name both secrets, or set insecure.
auth:
  # Has ca.crt and, for the chart's own origin, tls.crt and tls.key, as cert-manager writes them.
  # The certificate is for FULLNAME-origin.NAMESPACE.svc.
  tlsSecret: ""
  # Has the key "token".
  tokenSecret: ""
  # No TLS and no token: any pod that reaches the origin can read every model.
  insecure: false

# The DaemonSet.
node:
  # The folder on the host in which the socket appears. Worker pods mount it at /run/tensord.
  socketFolder: /run/tensord
  # The kubelet makes that folder for root, so an init container, as root with CAP_CHOWN alone,
  # gives it to uid. Turn this off if the hosts make the folder themselves.
  chownSocketFolder: true
  # A volume source, served as the root /models. With neither this nor an upstream, it is the
  # host's /srv/models.
  models: {}
  # An origin outside this release, such as grpcs://models.example.com:7400.
  upstream: ""
  # More keys of the config file, such as {cache-size: 48GiB, pin: ["llama:f32"]}.
  config: {}
  # The shared tensors count against this limit, and not against the workers'. The cache takes up
  # to 80% of it. The request equals it, because memory that workers hold cannot be given back.
  resources:
    requests: {cpu: 500m, memory: 16Gi}
    limits: {memory: 16Gi}
  priorityClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The DaemonSet that holds each node's cache while its daemon is replaced. It runs where the daemons
# do. It has only descriptors, and is not charged for the memory behind them.
keeper:
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 128Mi}

# The Deployment that the nodes fetch from.
origin:
  enabled: false
  # Replicas should share one network volume, so that they agree on versions.
  replicas: 1
  # A volume source, such as {persistentVolumeClaim: {claimName: models}}.
  models: {}
  config: {}
  # It streams from the files, so most of this is page cache.
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 4Gi}
  priorityClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# A pod to copy from. It loads a Hugging Face model and holds it.
exampleWorker:
  enabled: false
  # An image with Python, tensord, torch and transformers.
  image: ""
  # The daemon's name for the weights.
  checkpoint: ""
  # A volume source with config.json and the tokenizer's files, such as {configMap: {name: llama}}.
  files: {}
