# A tmpfs on a node, shared by all pods of this namespace that give its name. It is removed with the last such pod.
apiVersion: v1
kind: Pod
metadata:
  name: node-directory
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
        volumeAttributes:
          nodeDirectory: sockets
          size: 16Mi
