# Helm values for Bottlerocket. The agent's pod is privileged, so it has the SELinux type control_t.
# The agent needs no more than that. Do not ask for super_t.
agent:
  # Only /var, /opt and /mnt are writable, and local disks belong under /mnt.
  sourceRoots: [/mnt/kubernetes-local]
# control_t may not write to /etc.
featureFile:
  enabled: false
