# Mounts a bucket in a pod that is not root. Put in your own keys, endpoint and bucket, then:
#   kubectl apply -f bucket.yaml
#   kubectl wait --for=condition=Ready --timeout=5m pod/bucket
#   kubectl logs bucket
apiVersion: v1
kind: Secret
metadata:
  name: bucket
  namespace: default
stringData:
  accessKeyID: YOUR_ACCESS_KEY_ID
  secretAccessKey: YOUR_SECRET_ACCESS_KEY
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: bucket
spec:
  # Kubernetes requires a size, but nothing enforces it.
  capacity: {storage: 1Ti}
  accessModes: [ReadWriteMany]
  claimRef: {namespace: default, name: bucket}
  csi:
    driver: csi.mountwarden
    # Any text that is unique among the volumes.
    volumeHandle: bucket
    volumeAttributes:
      profile: rclone-s3
      endpoint: https://s3.example.com
      bucket: your-bucket
      memory: 128Mi
    nodePublishSecretRef: {namespace: default, name: bucket}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: bucket
  namespace: default
spec:
  storageClassName: ""
  volumeName: bucket
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: Pod
metadata:
  name: bucket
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
      persistentVolumeClaim: {claimName: bucket}
