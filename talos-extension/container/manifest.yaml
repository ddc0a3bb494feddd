version: v1alpha1
metadata:
  name: mountwarden
  version: v@VERSION@
  author: The mountwarden project
  description: >-
    Runs the FUSE daemons of CSI drivers under cgroup limits. In this mode it cannot repair running
    containers, and a restart of the service restarts the daemons; prefer the DaemonSet.
  compatibility:
    talos:
      version: ">= v1.7.0 < v1.14.0"
