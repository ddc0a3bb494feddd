# A bucket as an inline volume: read-only, and with the daemon charged to the pod.
# The operator must allow the endpoint, as values/private-store.yaml does.
apiVersion: v1
kind: Secret
metadata:
  name: inline
  namespace: default
stringData:
  accessKeyID: YOUR_ACCESS_KEY_ID
  secretAccessKey: YOUR_SECRET_ACCESS_KEY
---
apiVersion: v1
kind: Pod
metadata:
  name: inline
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
      csi:
        driver: csi.mountwarden
        readOnly: true
        volumeAttributes:
          profile: s3
          endpoint: https://s3.example.com
          bucket: your-bucket
          chargeToPod: "true"
        nodePublishSecretRef: {name: inline}
