# A patch for a Talos machine config that sets the agent's settings. The extension also starts without it.
# Changing the settings restarts the service. Give only `environment`: in host mode `configFiles` make the start fail.
apiVersion: v1alpha1
kind: ExtensionServiceConfig
name: mountwarden
environment:
  - MOUNTWARDEN_MEMORY_BUDGET=1Gi
  - MOUNTWARDEN_SOURCE_ROOT=/var/mnt/kubernetes-local
  - MOUNTWARDEN_ECHO_LINES=50
