# A bucket of Google Cloud Storage, through its own API.
extends: rclone
user: {uid: 60917}
args: [mount, &remote "store:{{.bucket}}/{{.prefix}}", $(MOUNTWARDEN_TARGET)]
claims:
  attribute: prefix
  create: [rclone-mount, mkdir, *remote]
  delete: [rclone-mount, purge, *remote]
env:
  RCLONE_CONFIG_STORE_TYPE: gcs
  RCLONE_CONFIG_STORE_ENDPOINT: "{{with .endpoint}}{{.}}/storage/v1/{{end}}"
  RCLONE_CONFIG_STORE_ANONYMOUS: "{{.anonymous}}"
  RCLONE_CONFIG_STORE_DIRECTORY_MARKERS: "{{.directoryMarkers}}"
  RCLONE_CONFIG_STORE_NO_CHECK_BUCKET: "true"
  # Sends no ACL, which a bucket with uniform access would refuse.
  RCLONE_CONFIG_STORE_BUCKET_POLICY_ONLY: "true"
  # Nobody could upload what a pod writes to a public bucket.
  RCLONE_READ_ONLY: "{{or .readOnly .anonymous}}"
  # Replaces the address in the key, so that a Secret cannot make the node call another server.
  GCS_TOKEN_URI: "{{.tokenEndpoint}}"
# Each upload has a buffer of 16 MiB.
memory: {default: 128Mi, min: 64Mi, max: 2Gi}
destination: "{{.endpoint}} {{.bucket}} {{.prefix}}"
attributes:
  bucket: {kind: bucket}
  prefix: {kind: prefix, optional: true}
  endpoint: {schemes: [https, http], optional: true, implied: "https://storage.googleapis.com"}
  tokenEndpoint: {schemes: [https, http], allowPath: true, default: "https://oauth2.googleapis.com/token"}
  anonymous: {kind: switch, default: "false"}
  directoryMarkers: {kind: switch, default: "false"}
mountOptions:
  only-dir: prefix
  anonymous-access: anonymous
secrets:
  serviceAccountKey: {aliases: [key.json, credentials.json], unless: [anonymous]}
