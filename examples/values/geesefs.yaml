# Helm values for GeeseFS, from its own image; see docs/daemon-images.md.
csi:
  runtimes:
    geesefs:
      # Replace this with any image that has the program on its PATH.
      image: registry.example.com/geesefs:0.43.8
      program: geesefs
  profiles:
    geesefs:
      runtime: geesefs
      program: geesefs
      user: {uid: 60917}
      args:
        - -f
        - "--endpoint={{.endpoint}}"
        - "--region={{.region}}"
        # By default each start aborts the bucket's old multipart uploads, including those of other clients.
        - --no-expire-multipart
        # This limits only the cache of data. Uploads and Go's garbage need the rest.
        - "--memory-limit={{div .memoryMiB 4}}"
        - "--read-ahead-large={{mul .memoryMiB 32}}"
        - "--entry-limit={{mul .memoryMiB 100}}"
        - --print-stats=0
        - -o=allow_other
        - "{{with .fsGroup}}--gid={{.}}{{end}}"
        - "--dir-mode={{if .fsGroup}}0770{{else}}0777{{end}}"
        - "--file-mode={{if .fsGroup}}0660{{else}}0666{{end}}"
        - "{{.bucket}}{{with .prefix}}:{{.}}{{end}}"
        - $(MOUNTWARDEN_TARGET)
      # GeeseFS uploads after close has returned, even with --fsync-on-close. Once unmounted, it uploads the rest and exits.
      grace: 5m
      env:
        GOMEMLIMIT: "{{div (mul .memoryMiB 3) 4}}MiB"
        AWS_EC2_METADATA_DISABLED: "true"
      memory: {default: 256Mi, min: 256Mi, max: 8Gi}
      attributes:
        endpoint: {schemes: [https, http]}
        bucket: {kind: bucket}
        prefix: {kind: prefix, optional: true}
        region: {pattern: "[A-Za-z0-9._-]{1,64}", hint: "a region's name, such as eu-west-1", default: us-east-1}
      secrets:
        accessKeyID: {env: AWS_ACCESS_KEY_ID}
        secretAccessKey: {env: AWS_SECRET_ACCESS_KEY}
      # For a StorageClass. The driver's own rclone checks and deletes a claim's prefix.
      claims:
        attribute: prefix
        runtime: rclone
        create: [rclone-mount, mkdir, "store:{{.bucket}}/{{.prefix}}"]
        delete: [rclone-mount, purge, "store:{{.bucket}}/{{.prefix}}"]
        env:
          RCLONE_CONFIG: /dev/null
          RCLONE_CONFIG_STORE_TYPE: s3
          RCLONE_CONFIG_STORE_PROVIDER: Other
          RCLONE_CONFIG_STORE_ENDPOINT: "{{.endpoint}}"
          RCLONE_CONFIG_STORE_REGION: "{{.region}}"
          RCLONE_CONFIG_STORE_ENV_AUTH: "true"
