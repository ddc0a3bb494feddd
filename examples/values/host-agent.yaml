# Helm values for nodes that run the agent themselves, as a Talos extension or a Flatcar sysext.
# Only the CSI driver is installed.
agent:
  enabled: false
