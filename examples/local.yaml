# A directory on one node. It must exist, and lie under the chart's agent.sourceRoots.
# For a disk, give localDevice instead, and its file system as csi.fsType.
# With applyFSGroup: "true", the files' group is changed to the pod's fsGroup.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: local
spec:
  capacity: {storage: 1Ti}
  accessModes: [ReadWriteOnce]
  claimRef: {namespace: default, name: local}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: kubernetes.io/hostname, operator: In, values: [storage-1]}
  csi:
    driver: csi.mountwarden
    volumeHandle: local
    volumeAttributes:
      localPath: /var/mnt/kubernetes-local/data
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: local
  namespace: default
spec:
  storageClassName: ""
  volumeName: local
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: Pod
metadata:
  name: local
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
      persistentVolumeClaim: {claimName: local}
