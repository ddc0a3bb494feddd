name: mountwarden
runnerMode: host
container:
  entrypoint: /usr/local/bin/mountwarden
  args: [serve]
  environment:
    # The service is up before kubelet has made this cgroup.
    - MOUNTWARDEN_CGROUP_PARENT=/kubepods
# By then /var is mounted. At shutdown, Talos stops the service before it unmounts that.
depends:
  - service: cri
restart: always
# The daemons outlive the service, and would keep /var busy. A hook that fails may abort the shutdown.
preShutdown:
  entrypoint: /usr/local/bin/mountwarden
  args: [drain, --timeout=60s, --best-effort]
  timeout: 70s
