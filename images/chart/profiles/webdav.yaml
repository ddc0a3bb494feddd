# A folder of a WebDAV server.
extends: rclone
user: {uid: 60917}
args: [mount, &remote "store:{{.path}}", $(MOUNTWARDEN_TARGET)]
claims:
  attribute: path
  create: [rclone-mount, mkdir, *remote]
  delete: [rclone-mount, purge, *remote]
env:
  RCLONE_CONFIG_STORE_TYPE: webdav
  RCLONE_CONFIG_STORE_URL: "{{.endpoint}}"
  # Plain WebDAV, with modification times. Without those, rclone would miss a change that keeps a file's size.
  RCLONE_CONFIG_STORE_VENDOR: rclone
  # The default allows only 100 requests a second.
  RCLONE_CONFIG_STORE_PACER_MIN_SLEEP: 1ms
destination: "{{.endpoint}} {{.path}}"
attributes:
  endpoint: {schemes: [https, http], allowPath: true}
  path: {kind: folder, optional: true}
  anonymous: {kind: switch, default: "false"}
secrets:
  username: {unless: [anonymous]}
  password: {unless: [anonymous]}
