# Gives each claim a prefix of its own in a bucket, and mounts one in a pod that is not root.
# Put in your own keys, endpoint and bucket, then:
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
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: bucket
provisioner: csi.mountwarden
# Deleting a claim deletes its objects. Retain keeps them.
reclaimPolicy: Delete
parameters:
  profile: s3
  # Leave it out for AWS.
  endpoint: https://s3.example.com
  bucket: your-bucket
  csi.storage.k8s.io/node-publish-secret-name: bucket
  csi.storage.k8s.io/node-publish-secret-namespace: default
---
# From here on is all that a team writes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: bucket
  namespace: default
spec:
  storageClassName: bucket
  accessModes: [ReadWriteMany]
  resources:
    # Kubernetes requires a size, but a bucket has none.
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
