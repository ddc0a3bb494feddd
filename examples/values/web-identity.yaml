# Helm values for a profile that needs no Secret. rclone exchanges the pod's service account token for keys at the
# store's token service, and again whenever the keys expire. The profile has not been run against a token service.
csi:
  tokenRequests:
    - {audience: sts.example.com, expirationSeconds: 3600}
  profiles:
    rclone-web-identity:
      runtime: rclone
      program: rclone-helper
      args:
        - mount
        - "store:{{.bucket}}"
        - $(MOUNTWARDEN_TARGET)
        - --allow-other
        - "{{with .fsGroup}}--gid={{.}}{{end}}"
        - "--umask={{if .fsGroup}}007{{else}}000{{end}}"
        - --cache-dir=$(MOUNTWARDEN_CACHE)
        - --vfs-cache-mode=writes
        - --vfs-cache-max-size=1G
        - --buffer-size=0
      env:
        GOMEMLIMIT: "{{div .memoryMiB 2}}MiB"
        RCLONE_CONFIG: /dev/null
        RCLONE_CONFIG_STORE_TYPE: s3
        RCLONE_CONFIG_STORE_PROVIDER: Other
        RCLONE_CONFIG_STORE_ENDPOINT: https://s3.example.com
        # The region for S3. AWS_REGION applies only to the token service.
        RCLONE_CONFIG_STORE_REGION: us-east-1
        RCLONE_CONFIG_STORE_NO_CHECK_BUCKET: "true"
        RCLONE_CONFIG_STORE_ENV_AUTH: "true"
        AWS_EC2_METADATA_DISABLED: "true"
        AWS_REGION: us-east-1
        AWS_ENDPOINT_URL_STS: https://sts.example.com
        AWS_ROLE_ARN: "{{.role}}"
        AWS_WEB_IDENTITY_TOKEN_FILE: $(MOUNTWARDEN_SECRETS)/token
      flush: [rclone-helper, flush, $(MOUNTWARDEN_CACHE)]
      report: [rclone-helper, report, $(MOUNTWARDEN_CACHE)]
      grace: 10m
      cache: kept
      cacheSize: {default: 10Gi}
      memory: {default: 256Mi}
      tokenAudience: sts.example.com
      attributes:
        bucket: {kind: bucket}
        role: {pattern: "arn:.+", hint: "a role's ARN"}
