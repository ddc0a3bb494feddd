# A folder of an SSH server. knownHosts takes lines of a known_hosts file that you trust.
apiVersion: v1
kind: Secret
metadata:
  name: sshfs
  namespace: default
stringData:
  privateKey: |
    YOUR_PRIVATE_KEY
  knownHosts: |
    YOUR_KNOWN_HOSTS
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: sshfs
spec:
  capacity: {storage: 1Ti}
  accessModes: [ReadWriteMany]
  claimRef: {namespace: default, name: sshfs}
  csi:
    driver: csi.mountwarden
    volumeHandle: sshfs
    volumeAttributes:
      profile: sshfs
      endpoint: ssh://files.example.com:22
      user: your-user
      path: /srv/share
    nodePublishSecretRef: {namespace: default, name: sshfs}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sshfs
  namespace: default
spec:
  storageClassName: ""
  volumeName: sshfs
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
---
apiVersion: v1
kind: Pod
metadata:
  name: sshfs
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
      persistentVolumeClaim: {claimName: sshfs}
