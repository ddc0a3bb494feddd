# Points yandex-cloud/k8s-csi-s3 at the agent. List this folder under `components` beside the driver's manifests.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: csi-s3}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata:
        name: csi-s3
      spec:
        template:
          spec:
            volumes:
              - name: systemd-control
                hostPath:
                  path: /run/mountwarden/systemd
                  type: Directory
