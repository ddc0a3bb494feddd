# Helm values for drivers that call systemd. Point each driver at the agent with its patch in ../kustomize.
agent:
  env:
    MOUNTWARDEN_SYSTEMD_SOCKET: /run/mountwarden/systemd/private
  policy:
    version: 1
    rules:
      - {program: geesefs, memory: 1536Mi, memoryRequest: 128Mi}
      - {program: mount-s3, memory: 2Gi, memoryRequest: 128Mi}
