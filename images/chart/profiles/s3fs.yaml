# An S3 bucket through s3fs. A file has been uploaded when close returns, so the profile needs no flush command.
runtime: s3fs
program: s3fs
user: {uid: 60917}
args:
  - "{{.bucket}}{{with .prefix}}:/{{.}}{{end}}"
  - $(MOUNTWARDEN_TARGET)
  - -f
  - "-ourl={{.endpoint}},endpoint={{.region}},use_path_request_style,sigv4"
  # Not every S3 server can copy an object onto itself.
  - -onocopyapi
  # s3fs checks modes itself, and does not see supplementary groups such as fsGroup. Only root may name group 0.
  - '-oallow_other,umask=0000{{if and .fsGroup (ne .fsGroup "0")}},gid={{.fsGroup}}{{end}}'
  # By default s3fs would publish the first 5 GiB of a file that is still being written.
  - -omax_dirty_data=-1
  - -otmpdir=$(MOUNTWARDEN_CACHE)
  - "-omax_stat_cache_size={{mul .memoryMiB 200}},stat_cache_expire=10"
env:
  # libcurl trusts this file besides the public roots in /etc/ssl/certs.
  CURL_CA_BUNDLE: "{{.caBundle}}"
claims:
  attribute: prefix
  runtime: rclone
  create: [rclone-mount, mkdir, "store:{{.bucket}}/{{.prefix}}"]
  delete: [rclone-mount, purge, "store:{{.bucket}}/{{.prefix}}"]
  env:
    SSL_CERT_FILE: "{{.caBundle}}"
    RCLONE_CONFIG: /dev/null
    RCLONE_CONFIG_STORE_TYPE: s3
    RCLONE_CONFIG_STORE_PROVIDER: Other
    RCLONE_CONFIG_STORE_ENDPOINT: "{{.endpoint}}"
    RCLONE_CONFIG_STORE_REGION: "{{.region}}"
    RCLONE_CONFIG_STORE_ENV_AUTH: "true"
    AWS_EC2_METADATA_DISABLED: "true"
cache: disposable
cacheSize: {default: 10Gi, min: 256Mi, max: 4Ti}
memory: {default: 128Mi, min: 32Mi, max: 2Gi}
attributes:
  endpoint: {schemes: [https, http]}
  bucket: {kind: bucket}
  prefix: {kind: prefix, optional: true}
  region: {pattern: "[A-Za-z0-9._-]{1,64}", hint: "a region's name, such as eu-west-1", default: us-east-1}
# With these keys set, s3fs looks for no others. It would use the node's role only with iam_role or ecs.
secrets:
  accessKeyID: {env: AWS_ACCESS_KEY_ID}
  secretAccessKey: {env: AWS_SECRET_ACCESS_KEY}
