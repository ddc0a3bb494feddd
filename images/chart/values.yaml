# The chart's default values. docs/kubernetes.md explains them. An unknown key is an error.

# kubelet's --root-dir, such as /var/lib/k0s/kubelet.
kubeletDir: /var/lib/kubelet
imagePullSecrets: []
# Whether the DaemonSets run on control planes: always, never or auto. With auto they do if a control plane has no
# taint, or if they did before an upgrade. `helm template` cannot see the cluster, so there auto means never.
controlPlanes: auto

agent:
  enabled: true
  image:
    repository: localhost/mountwarden
    # The chart's appVersion if empty.
    tag: ""
    # Such as sha256:…. If it is set, it decides which image runs.
    digest: ""
    pullPolicy: IfNotPresent
  # The most memory that the mounts of a node may share. The pod's request follows what they request.
  memoryCeiling: 8Gi
  # What the pod requests beyond that, once anything is mounted. A start that fits in it needs no API server.
  memoryHeadroom: 128Mi
  # Set this for a fixed budget instead, which the pod always requests. Before Kubernetes 1.33, empty means 1Gi.
  memoryBudget: ""
  cpuRequest: 10m
  # Merged into the agent's container. The values above set its memory.
  resources: {}
  # Nodes whose poolLabel has one of a pool's values get that pool's budget instead.
  poolLabel: node.kubernetes.io/instance-type
  pools: []
  #  - name: large
  #    values: [m7i.4xlarge, m7i.8xlarge]
  #    memoryBudget: 8Gi
  # Folders for targets, besides kubeletDir.
  mountRoots: []
  # Folders and devices that may be mounted, such as /var/mnt/kubernetes-local.
  sourceRoots: []
  # The contents of a policy file; see docs/security.md.
  policy: {}
  # How many lines a second of each daemon's output reach `kubectl logs`.
  echoLines: 50
  # Further MOUNTWARDEN_* variables; see docs/settings.md.
  env: {}
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  affinity: {}
  podAnnotations: {}
  # Replacing the agent's pod harms no mount, but no mount starts or stops on that node meanwhile.
  maxUnavailable: 10%

# Resizes the agent's pod. It runs beside each agent that has no fixed budget, from the agent's image.
sizer:
  # The agent's request covers it. With a request of its own, its arrival on a full node would preempt a pod.
  resources: {}
  seLinuxOptions: {}

metrics:
  # For the agent and the driver. The driver serves them on port 9809 of its pod.
  enabled: false
  # An IP address on the host's network. The node's own address if empty. The metrics have no authentication.
  address: ""
  port: 9746
  # The unit labels that are copied to each unit's metrics.
  unitLabels: [volume, namespace, pod]
  # podMonitor and alerts need the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# For Node Feature Discovery.
featureFile:
  enabled: false
  path: /etc/kubernetes/node-feature-discovery/features.d/mountwarden

# Replaces the agent with pods that clean their nodes. Run `helm uninstall` once they are ready.
uninstall:
  enabled: false
  # Stop the remaining mounts, and delete caches even if they hold files that were not uploaded.
  force: false

# The driver csi.mountwarden; see docs/csi-driver.md.
csi:
  enabled: true
  image:
    repository: localhost/mountwarden-csi
    # The chart's appVersion if empty.
    tag: ""
    # Such as sha256:…. If it is set, it decides which image runs.
    digest: ""
    pullPolicy: IfNotPresent
  # The profiles from profiles/ that the driver offers.
  shippedProfiles: [s3, gcs, azure-blob, webdav, sftp, rclone-s3, s3fs, sshfs]
  # Further profiles, and changes that are merged into the shipped ones.
  profiles: {}
  #  rclone-s3:
  #    clusterDNS: true
  # Daemons from their own container images, by the name that a profile's `runtime` gives; see docs/daemon-images.md.
  runtimes: {}
  #  geesefs: {image: "registry.example.com/geesefs:0.43.8", program: /usr/bin/geesefs}
  # The endpoints that a pod's author may name in an inline volume, such as https://s3.*.amazonaws.com.
  inlineEndpoints: []
  # The node's volume limit is the agent's ceiling or fixed budget, divided by this.
  memoryPerVolume: 128Mi
  # How much of the agent's budget one namespace may take on a node.
  namespaceSharePercent: 100
  nodeDirectorySize: {default: 64Mi, min: 1Mi, max: 256Mi}
  # Lets any pod serve a volume with a FUSE daemon in its own sidecar; see docs/unprivileged.md.
  sidecars: false
  # As in a CSIDriver. The chart adds each profile's tokenAudience that is not listed here.
  tokenRequests: []
  # The next three values give the driver API access: to create Events, to get claims and volumes, and to patch nodes.
  events: true
  # Follow the annotation csi.mountwarden/memory on claims. The default is the value of events.
  # claimAnnotations: true
  startupTaint: ""
  # The folder of the agent's socket, if the driver is not to use the operator's socket.
  agentSocketDir: ""
  # None by default. An upgrade runs two of these critical pods on a node, and a request could evict another pod.
  resources: {}
  # Serves StorageClasses; see docs/storage-classes.md. It may read any Secret, and create PersistentVolumes.
  provisioner:
    enabled: true
    resources:
      requests: {cpu: 10m, memory: 64Mi}
    # For the short-lived pods that make and delete local claims' directories.
    taskResources: {}
    priorityClassName: system-cluster-critical
    nodeSelector:
      kubernetes.io/os: linux
    tolerations: []
    affinity: {}
  seLinuxOptions: {}
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  affinity: {}
  podAnnotations: {}
  # On how many nodes at once a new pod starts beside the old one, which keeps the driver's absence to a second or two.
  # If empty it is 10%, or 0 if resources or maxUnavailable is set.
  maxSurge: ""
  # On how many nodes at once a pod is replaced with no surge. If empty it is 10%.
  maxUnavailable: ""
