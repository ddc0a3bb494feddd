# Mounts a whole bucket, with the objects that it has, in a pod that is not root.
# Put in your own keys, endpoint and bucket, then:
#   kubectl apply -f existing-bucket.yaml
#   kubectl wait --for=condition=Ready --timeout=5m pod/existing-bucket
#   kubectl logs existing-bucket
apiVersion: v1
kind: Secret
metadata:
  name: existing-bucket
  namespace: default
stringData:
  accessKeyID: YOUR_ACCESS_KEY_ID
  secretAccessKey: YOUR_SECRET_ACCESS_KEY
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: existing-bucket
spec:
  # Kubernetes requires a size, but nothing enforces it.
  capacity: {storage: 1Ti}
  accessModes: [ReadWriteMany]
  claimRef: {namespace: default, name: existing-bucket}
  csi:
    driver: csi.mountwarden
    # Any text that is unique among the volumes.
    volumeHandle: existing-bucket
    volumeAttributes:
      profile: s3
      endpoint: https://s3.example.com
      bucket: your-bucket
      memory: 128Mi
    nodePublishSecretRef: {namespace: default, name: existing-bucket}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: existing-bucket
  namespace: default
spec:
  storageClassName: ""
  volumeName: existing-bucket
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: Pod
metadata:
  name: existing-bucket
  namespace: default
spec:
  securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 2000}
  terminationGracePeriodSeconds: 1
  initContainers:
    - name: write
      image: busybox:1.37
      command: [sh, -c, "echo hello from a pod > /data/hello-mountwarden.txt"]
      volumeMounts:
        - {name: data, mountPath: /data}
  containers:
    - name: read
      image: busybox:1.37
      command: [sh, -c, "ls -l /data && cat /data/hello-mountwarden.txt && exec sleep 86400"]
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: existing-bucket}
