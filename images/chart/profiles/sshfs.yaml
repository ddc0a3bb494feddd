# A folder of an SSH server. The server's host key must be in the Secret. ssh offers only the Secret's private key.
runtime: sshfs
program: sshfs
user: {uid: 60917}
args:
  - "{{.user}}@{{.endpointHost}}:{{.path}}"
  - $(MOUNTWARDEN_TARGET)
  - -f
  - "{{with .endpointPort}}-oport={{.}}{{end}}"
  - "-oallow_other{{with .fsGroup}},gid={{.}}{{end}}"
  # Otherwise only the first close or fsync waits for earlier writes and gets their error. That may be a child's close.
  - '{{if ne .asyncWrites "true"}}-osshfs_sync{{end}}'
  - -odcache_timeout=20
  - -oreconnect,ServerAliveInterval=15,ConnectTimeout=30
  - -ossh_command=ssh -F none -oIdentityAgent=none -oUpdateHostKeys=no
  - -oBatchMode=yes,PreferredAuthentications=publickey,IdentitiesOnly=yes,IdentityFile=$(MOUNTWARDEN_SECRETS)/privateKey
  - -oStrictHostKeyChecking=yes,GlobalKnownHostsFile=/dev/null,UserKnownHostsFile=$(MOUNTWARDEN_SECRETS)/knownHosts
claims:
  attribute: path
  runtime: rclone
  create: [rclone-mount, mkdir, "store:{{.path}}"]
  delete: [rclone-mount, purge, "store:{{.path}}"]
  env:
    RCLONE_CONFIG: /dev/null
    RCLONE_CONFIG_STORE_TYPE: sftp
    RCLONE_CONFIG_STORE_HOST: "{{.endpointHost}}"
    RCLONE_CONFIG_STORE_PORT: "{{.endpointPort}}"
    RCLONE_CONFIG_STORE_USER: "{{.user}}"
    RCLONE_CONFIG_STORE_SHELL_TYPE: none
memory: {default: 64Mi, min: 16Mi, max: 1Gi}
attributes:
  endpoint: {schemes: [ssh]}
  user: {pattern: "[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,127}", hint: "a login name, such as backup"}
  path: {kind: path, optional: true}
  asyncWrites: {kind: switch, default: "false"}
secrets:
  privateKey: {}
  knownHosts: {}
