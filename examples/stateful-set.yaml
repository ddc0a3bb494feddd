# Gives each pod of a StatefulSet a prefix of its own in a bucket. The StorageClass is in bucket.yaml.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shelf
  namespace: default
spec:
  replicas: 1
  selector:
    matchLabels: {app: shelf}
  template:
    metadata:
      labels: {app: shelf}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000}
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: busybox:1.37
          command: [sh, -ec, "hostname > /data/owner; exec sleep 86400"]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: bucket
        accessModes: [ReadWriteOnce]
        resources:
          # Kubernetes requires a size, but a bucket has none.
          requests: {storage: 1Ti}
