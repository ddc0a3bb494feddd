# Gives each claim a directory of a dataset that the node storage-1 exports. Pods on that node get the directory
# itself, and other pods use NFS. localPath must be a mount point, and lie under the chart's agent.sourceRoots.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: tank
provisioner: csi.mountwarden
allowVolumeExpansion: true
mountOptions: [vers=4.2]
parameters:
  storageNode: storage-1
  localPath: /var/mnt/kubernetes-local/tank
  nfs: storage-1.example.com:/tank
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tank
  namespace: default
spec:
  storageClassName: tank
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: tank
  namespace: default
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000}
  terminationGracePeriodSeconds: 1
  containers:
    - name: list
      image: busybox:1.37
      command: [sh, -c, "ls -l /data && exec sleep 86400"]
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: tank}
