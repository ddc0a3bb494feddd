# Gives each pod of a StatefulSet a directory on the node that it is scheduled to.
# localPath must exist on those nodes, and lie under the chart's agent.sourceRoots.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local
provisioner: csi.mountwarden
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  localPath: /var/mnt/kubernetes-local
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: notes
  namespace: default
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: notes}
  template:
    metadata:
      labels: {app: notes}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000}
      terminationGracePeriodSeconds: 1
      containers:
        - name: write
          image: busybox:1.37
          command: [sh, -c, "hostname > /data/owner && exec sleep 86400"]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: local
        accessModes: [ReadWriteOnce]
        resources:
          # Enforced if the file system is mounted with prjquota.
          requests: {storage: 1Gi}
