# An S3 bucket through rclone. Writes go to a cache on the node's disk, and are uploaded after close.
runtime: rclone
program: rclone-helper
user: {uid: 60917}
args:
  - mount
  - "store:{{.bucket}}{{with .prefix}}/{{.}}{{end}}"
  - $(MOUNTWARDEN_TARGET)
  - --allow-other
  - "{{with .fsGroup}}--gid={{.}}{{end}}"
  - "--umask={{if .fsGroup}}007{{else}}000{{end}}"
  - --cache-dir=$(MOUNTWARDEN_CACHE)
  - --vfs-cache-mode=writes
  # Uploaded files that stay in the cache must leave room for new writes.
  - "--vfs-cache-max-size={{div .cacheMiB 10}}M"
  - --vfs-cache-poll-interval=2s
  - --vfs-cache-max-age=10m
  - --vfs-write-back=2s
  - --dir-cache-time=10s
  - "--s3-directory-markers={{.directoryMarkers}}"
  - "--transfers={{if lt .memoryMiB 512}}{{div .memoryMiB 8}}{{else}}64{{end}}"
  # Otherwise each open file would have its own buffer.
  - --buffer-size=0
  - --s3-upload-concurrency=2
  - --multi-thread-streams=2
  # From this size on, rclone uploads in parts. This flag has them sent straight from the cache, with no buffers.
  - --multi-thread-cutoff=200M
  # Speed comes from many connections, and HTTP/2 would use one.
  - --s3-disable-http2
env:
  GOMEMLIMIT: "{{div .memoryMiB 2}}MiB"
  RCLONE_CONFIG: /dev/null
  # Show files as owned by root, not by the daemon's user.
  RCLONE_UID: "0"
  RCLONE_GID: "0"
  # Go trusts this file besides the public roots in /etc/ssl/certs. RCLONE_CA_CERT would replace those roots.
  SSL_CERT_FILE: "{{.caBundle}}"
  RCLONE_CONFIG_STORE_TYPE: s3
  RCLONE_CONFIG_STORE_PROVIDER: Other
  RCLONE_CONFIG_STORE_ENDPOINT: "{{.endpoint}}"
  RCLONE_CONFIG_STORE_REGION: "{{.region}}"
  RCLONE_CONFIG_STORE_NO_CHECK_BUCKET: "true"
  # rclone reads rotated keys only through the AWS SDK. This file makes the volume's Secret the SDK's only source of
  # keys. The node's own identity is switched off.
  RCLONE_CONFIG_STORE_ENV_AUTH: "true"
  AWS_CONFIG_FILE: /etc/aws-config
  AWS_SHARED_CREDENTIALS_FILE: /dev/null
  AWS_EC2_METADATA_DISABLED: "true"
flush: [rclone-helper, flush, $(MOUNTWARDEN_CACHE)]
report: [rclone-helper, report, $(MOUNTWARDEN_CACHE)]
claims:
  attribute: prefix
  create: [rclone-mount, mkdir, "store:{{.bucket}}/{{.prefix}}"]
  delete: [rclone-mount, purge, "store:{{.bucket}}/{{.prefix}}"]
grace: 10m
cache: kept
cacheSize: {default: 10Gi, min: 64Mi, max: 4Ti}
destination: "{{.endpoint}} {{.bucket}} {{.prefix}}"
memory: {default: 128Mi, min: 32Mi, max: 2Gi}
attributes:
  endpoint: {schemes: [https, http], allowPath: true}
  bucket: {kind: bucket}
  prefix: {kind: prefix, optional: true}
  region: {pattern: "[A-Za-z0-9._-]{1,64}", hint: "a region's name, such as eu-west-1", default: us-east-1}
  # Off, because some servers store the marker of a folder as a file.
  directoryMarkers: {kind: switch, default: "false"}
secrets:
  accessKeyID: {}
  secretAccessKey: {}
  sessionToken: {optional: true}
