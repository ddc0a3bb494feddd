# Points version 1 of awslabs/mountpoint-s3-csi-driver at the agent. List this folder under `components` beside
# the driver's manifests.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: s3-csi-node}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: s3-csi-node
      spec:
        template:
          spec:
            containers:
              - name: s3-plugin
                volumeMounts:
                  # Up to 1.14 the driver mounts the socket file, so it would miss a restarted agent's socket.
                  - {mountPath: /run/systemd/private, $patch: delete}
                  - {mountPath: /run/systemd, name: systemd-bus}
            volumes:
              - name: systemd-bus
                hostPath:
                  path: /run/mountwarden/systemd
                  type: Directory
