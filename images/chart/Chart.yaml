apiVersion: v2
name: mountwarden
description: A node agent that runs FUSE daemons under cgroup limits, and a CSI driver that uses it
version: 0.1.0
appVersion: 0.1.0
# From 1.26 kubelet leaves fsGroup to the driver. The -0 admits vendors' versions, such as 1.34.1-eks-1.
kubeVersion: ">=1.26.0-0"
type: application
keywords: [csi, fuse, s3, storage]
