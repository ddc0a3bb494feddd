# Helm values for Bottlerocket. The agent's pod is privileged, and so has the SELinux type control_t,
# which is all that it needs. Do not ask for super_t.
agent:
  # /var, /opt and /mnt are the only places that can be written, and /mnt is the one for local disks.
  sourceRoots: [/mnt/kubernetes-local]
# control_t may not write to /etc.
featureFile:
  enabled: false
