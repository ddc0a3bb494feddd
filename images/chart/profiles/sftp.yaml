# A folder of an SFTP server. The server's host key must be in the Secret.
extends: rclone
user: {uid: 60917}
args: [mount, &remote "store:{{.path}}", $(MOUNTWARDEN_TARGET)]
claims:
  attribute: path
  create: [rclone-mount, mkdir, *remote]
  delete: [rclone-mount, purge, *remote]
env:
  RCLONE_CONFIG_STORE_TYPE: sftp
  RCLONE_CONFIG_STORE_HOST: "{{.endpointHost}}"
  RCLONE_CONFIG_STORE_PORT: "{{.endpointPort}}"
  RCLONE_CONFIG_STORE_USER: "{{.user}}"
  # Runs no command on the server.
  RCLONE_CONFIG_STORE_SHELL_TYPE: none
  # rclone would show a link as its target, and `rm -r` would then empty the target.
  RCLONE_CONFIG_STORE_SKIP_LINKS: "true"
  # More connections than uploads, and fewer than OpenSSH lets log in at once.
  RCLONE_CONFIG_STORE_CONNECTIONS: "8"
  RCLONE_TRANSFERS: "{{if lt .memoryMiB 256}}{{div .memoryMiB 64}}{{else}}4{{end}}"
  # Each open file has this many buffers of 32 KiB.
  RCLONE_CONFIG_STORE_CONCURRENCY: "{{div .memoryMiB 32}}"
destination: "{{.endpoint}} {{.user}} {{.path}}"
attributes:
  endpoint: {schemes: [ssh]}
  user: {pattern: "[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,127}", hint: "a login name, such as backup"}
  path: {kind: folder, optional: true}
secrets:
  privateKey: {aliases: [ssh-privatekey], or: password}
  password: {optional: true}
  knownHosts: {aliases: [known_hosts]}
