name: mountwarden
container:
  entrypoint: /mountwarden
  args: [serve]
  environment:
    # The service starts before kubelet has created this cgroup.
    - MOUNTWARDEN_CGROUP_PARENT=/kubepods
  security:
    # Without this setting, runc lets no mount reach the host, whatever the options below say.
    rootfsPropagation: shared
  mounts:
    - {source: /run/mountwarden, destination: /run/mountwarden, type: bind, options: [rbind, rshared, rw]}
    - {source: /var/lib/kubelet, destination: /var/lib/kubelet, type: bind, options: [rbind, rshared, rw]}
    - {source: /var/lib/mountwarden, destination: /var/lib/mountwarden, type: bind, options: [bind, rw]}
    # For local volumes, if MOUNTWARDEN_SOURCE_ROOT names a folder there.
    - {source: /var/mnt, destination: /var/mnt, type: bind, options: [rbind, rslave, rw]}
    - {source: /dev, destination: /dev, type: bind, options: [rbind, rslave, rw]}
    - {source: /sys/fs/cgroup, destination: /sys/fs/cgroup, type: bind, options: [bind, rw]}
# Once cri is up, /var is mounted. At shutdown, Talos stops this service before it unmounts /var.
depends:
  - service: cri
restart: always
