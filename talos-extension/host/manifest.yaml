version: v1alpha1
metadata:
  name: mountwarden
  version: v@VERSION@
  author: The mountwarden project
  description: Runs the FUSE daemons of CSI drivers under cgroup limits, and keeps their mounts alive.
  compatibility:
    talos:
      # Earlier versions ignore runnerMode.
      version: ">= v1.14.0"
