# A dataset that the node storage-1 exports. Pods on that node get the directory itself, and other pods use NFS.
# localPath must be a mount point, and lie under the chart's agent.sourceRoots.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: local-else-nfs
spec:
  capacity: {storage: 1Ti}
  accessModes: [ReadWriteMany]
  claimRef: {namespace: default, name: local-else-nfs}
  mountOptions: [vers=4.2]
  csi:
    driver: csi.mountwarden
    volumeHandle: local-else-nfs
    volumeAttributes:
      storageNode: storage-1
      localPath: /var/mnt/kubernetes-local/tank
      nfs: storage-1.example.com:/tank
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: local-else-nfs
  namespace: default
spec:
  storageClassName: ""
  volumeName: local-else-nfs
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: Pod
metadata:
  name: local-else-nfs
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
      persistentVolumeClaim: {claimName: local-else-nfs}
