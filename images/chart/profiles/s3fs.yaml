# An S3 bucket through s3fs. A file has been uploaded when close returns, so it needs no flush.
runtime: s3fs
program: s3fs
args:
  - "{{.bucket}}{{with .prefix}}:/{{.}}{{end}}"
  - $(MOUNTWARDEN_TARGET)
  - -f
  - "-ourl={{.endpoint}},endpoint={{.region}},use_path_request_style,sigv4"
  # Not every S3 server can copy an object onto itself.
  - -onocopyapi
  # s3fs checks modes itself, and does not see supplementary groups such as fsGroup.
  - "-oallow_other,umask=0000{{with .fsGroup}},gid={{.}}{{end}}"
  - -otmpdir=$(MOUNTWARDEN_CACHE)
  - "-omax_stat_cache_size={{mul .memoryMiB 200}},stat_cache_expire=10"
env:
  CURL_CA_BUNDLE: "{{.caBundle}}"
cache: disposable
memory: {default: 128Mi, min: 32Mi, max: 2Gi}
attributes:
  endpoint: {schemes: [https, http]}
  bucket: {pattern: "[A-Za-z0-9][A-Za-z0-9._-]{0,254}"}
  prefix: {pattern: "[^/:]+(/[^/:]+)*", optional: true}
  region: {pattern: "[a-z0-9-]{1,40}", default: us-east-1}
# With these set s3fs looks for no others. It would use the node's role only with iam_role or ecs.
secrets:
  accessKeyID: {env: AWS_ACCESS_KEY_ID}
  secretAccessKey: {env: AWS_SECRET_ACCESS_KEY}
