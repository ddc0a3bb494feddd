# A folder of a WebDAV server. Its files belong to the pod's user, and can be run.
apiVersion: v1
kind: Secret
metadata:
  name: webdav
  namespace: default
stringData:
  username: YOUR_USER
  password: YOUR_PASSWORD
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: webdav
spec:
  capacity: {storage: 1Ti}
  accessModes: [ReadWriteMany]
  claimRef: {namespace: default, name: webdav}
  mountOptions: [uid=1000, gid=1000, file-mode=0755]
  csi:
    driver: csi.mountwarden
    volumeHandle: webdav
    volumeAttributes:
      profile: webdav
      endpoint: https://files.example.com/dav
      path: share
      readCache: 1Gi
    nodePublishSecretRef: {namespace: default, name: webdav}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: webdav
  namespace: default
spec:
  storageClassName: ""
  volumeName: webdav
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: Pod
metadata:
  name: webdav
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
      persistentVolumeClaim: {claimName: webdav}
