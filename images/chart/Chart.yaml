apiVersion: v2
name: mountwarden
description: A node agent that runs FUSE daemons under cgroup limits, and a CSI driver that uses it
version: 0.1.0
appVersion: 0.1.0
