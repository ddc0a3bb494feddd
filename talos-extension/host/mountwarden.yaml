name: mountwarden
runnerMode: host
container:
  entrypoint: /usr/local/bin/mountwarden
  args: [serve]
  environment:
    # The service starts before kubelet has created this cgroup.
    - MOUNTWARDEN_CGROUP_PARENT=/kubepods
# Once cri is up, /var is mounted. At shutdown, Talos stops this service before it unmounts /var.
depends:
  - service: cri
restart: always
# The daemons outlive the service, and would keep /var busy. A hook that fails may abort the shutdown.
preShutdown:
  entrypoint: /usr/local/bin/mountwarden
  args: [drain, --timeout=60s, --best-effort]
  timeout: 70s
