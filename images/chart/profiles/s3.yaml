# A bucket of any S3 provider.
extends: rclone
user: {uid: 60917}
args: [mount, &remote "store:{{.bucket}}/{{.prefix}}", $(MOUNTWARDEN_TARGET)]
claims:
  attribute: prefix
  create: [rclone-mount, mkdir, *remote]
  delete: [rclone-mount, purge, *remote]
env:
  RCLONE_CONFIG_STORE_TYPE: s3
  RCLONE_CONFIG_STORE_PROVIDER: "{{.provider}}"
  RCLONE_CONFIG_STORE_ENDPOINT: "{{.endpoint}}"
  RCLONE_CONFIG_STORE_REGION: "{{.region}}"
  RCLONE_CONFIG_STORE_DIRECTORY_MARKERS: "{{.directoryMarkers}}"
  RCLONE_CONFIG_STORE_NO_CHECK_BUCKET: "true"
  RCLONE_UPLOAD_TIMES: '{{ne .keepTimes "true"}}'
  # Long enough for a temporary file to be renamed first.
  RCLONE_VFS_WRITE_BACK: 1s
  RCLONE_VFS_WRITE_BACK_LARGE: 100ms
  RCLONE_TRANSFERS: "{{if lt .memoryMiB 512}}{{div .memoryMiB 8}}{{else}}64{{end}}"
  RCLONE_CONFIG_STORE_NO_HEAD: "true"
  # With equal cutoffs, parts are sent straight from the cache. Otherwise each would have a buffer.
  RCLONE_MULTI_THREAD_CUTOFF: &cutoff 16M
  RCLONE_CONFIG_STORE_UPLOAD_CUTOFF: *cutoff
  RCLONE_CONFIG_STORE_CHUNK_SIZE: 8M
  RCLONE_CONFIG_STORE_UPLOAD_CONCURRENCY: "2"
  # The provider AWS sends checksums after the data, which its SDK does only over TLS.
  RCLONE_CONFIG_STORE_USE_DATA_INTEGRITY_PROTECTIONS: '{{if eq (printf "%.5s" .endpoint) "http:"}}false{{end}}'
  RCLONE_CONFIG_STORE_USE_UNSIGNED_PAYLOAD: '{{if eq (printf "%.5s" .endpoint) "http:"}}true{{end}}'
  # Nobody could upload what a pod writes to a public bucket.
  RCLONE_READ_ONLY: "{{or .readOnly .anonymous}}"
  # The AWS SDK renews keys. It gets them for the pod's token if there is a role, and otherwise from the volume's
  # Secret. The node's own identity is switched off.
  RCLONE_CONFIG_STORE_ENV_AUTH: '{{ne .anonymous "true"}}'
  AWS_CONFIG_FILE: /etc/aws-config
  AWS_SHARED_CREDENTIALS_FILE: /dev/null
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ROLE_ARN: "{{.role}}"
  AWS_WEB_IDENTITY_TOKEN_FILE: "{{if .role}}$(MOUNTWARDEN_SECRETS)/token{{end}}"
  AWS_REGION: "{{.region}}"
  # MinIO and Ceph serve tokens at their S3 endpoint.
  AWS_ENDPOINT_URL_STS: '{{if .role}}{{or .stsEndpoint (and (ne .provider "AWS") .endpoint) ""}}{{end}}'
destination: "{{.endpoint}} {{.bucket}} {{.prefix}}"
attributes:
  provider: {kind: s3Provider, optional: true}
  endpoint: {schemes: [https, http], allowPath: true, optional: true, implied: "https://s3.{{.region}}.amazonaws.com"}
  bucket: {kind: bucket}
  prefix: {kind: prefix, optional: true}
  region: {pattern: "[A-Za-z0-9._-]{1,64}", hint: "a region's name, such as eu-west-1", optional: true}
  anonymous: {kind: switch, default: "false"}
  role: {pattern: "arn:.+", hint: "a role's ARN, such as arn:aws:iam::123456789012:role/photos", optional: true}
  stsEndpoint: {schemes: [https, http], allowPath: true, optional: true}
  # Off, because some servers store the marker of a folder as a file.
  directoryMarkers: {kind: switch, default: "false"}
  # Off, because it costs a request for each file that is listed.
  keepTimes: {kind: switch, default: "false"}
mountOptions:
  region: region
  prefix: prefix
  endpoint-url: endpoint
  no-sign-request: anonymous
secrets:
  accessKeyID: {aliases: [AWS_ACCESS_KEY_ID, key_id], unless: [anonymous, role]}
  secretAccessKey: {aliases: [AWS_SECRET_ACCESS_KEY, access_key], unless: [anonymous, role]}
  sessionToken: {aliases: [AWS_SESSION_TOKEN, session_token], optional: true}
tokenAudience: sts.amazonaws.com
tokenAttribute: role
