# A volume whose daemon runs in the pod, with no privileges: the pod meets the `restricted` Pod Security level.
# The operator must set csi.sidecars. The daemon's image needs no files from mountwarden.
apiVersion: v1
kind: Pod
metadata:
  name: sidecar
  namespace: default
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    seccompProfile: {type: RuntimeDefault}
  terminationGracePeriodSeconds: 1
  initContainers:
    - name: daemon
      restartPolicy: Always
      image: your-image-with-squashfuse
      command: [/fuse/mountwarden, sidecar, --, squashfuse, -f, /image.sqfs, /dev/fd/3]
      # For a daemon that runs fusermount3 instead.
      env:
        - {name: PATH, value: "/fuse:/usr/local/bin:/usr/bin:/bin"}
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: fuse, mountPath: /fuse}
    - name: init
      image: busybox:1.37
      command: [cat, /data/file]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: data, mountPath: /data}
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, "86400"]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: fuse
      emptyDir: {}
    - name: data
      csi:
        driver: csi.mountwarden
        volumeAttributes:
          sidecar: fuse
