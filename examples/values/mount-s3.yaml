# Helm values for Mountpoint for Amazon S3, from its own image; see docs/daemon-images.md.
csi:
  runtimes:
    mount-s3:
      # Replace this. The image of AWS's own CSI driver has the program at this path.
      image: registry.example.com/mount-s3:1.23.0
      program: /mountpoint-s3/bin/mount-s3
  profiles:
    mount-s3:
      runtime: mount-s3
      program: mount-s3
      user: {uid: 60917}
      args:
        - "{{.bucket}}"
        - $(MOUNTWARDEN_TARGET)
        - --foreground
        # Without these two flags, mount-s3 queries the instance metadata service.
        - "--region={{.region}}"
        - --maximum-throughput-gbps=10
        - "{{with .endpoint}}--endpoint-url={{.}}{{end}}"
        - "{{if .endpoint}}--force-path-style{{end}}"
        - "{{with .prefix}}--prefix={{.}}/{{end}}"
        - --allow-other
        - --allow-delete
        - --allow-overwrite
        # mount-s3 refuses --gid=0, although 0 is its default.
        - '{{if and .fsGroup (ne .fsGroup "0")}}--gid={{.fsGroup}}{{end}}'
        - "--dir-mode={{if .fsGroup}}0770{{else}}0777{{end}}"
        - "--file-mode={{if .fsGroup}}0660{{else}}0666{{end}}"
      env:
        AWS_EC2_METADATA_DISABLED: "true"
      # Mountpoint aims at 95% of its limit, but never at less than 512Mi.
      memory: {default: 768Mi, min: 640Mi, max: 8Gi}
      attributes:
        bucket: {kind: bucket}
        region: {pattern: "[a-z0-9-]{1,40}", hint: "a region's name, such as eu-west-1"}
        # For a store other than AWS.
        endpoint: {schemes: [https, http], optional: true}
        prefix: {kind: prefix, optional: true}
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
          RCLONE_CONFIG_STORE_PROVIDER: "{{if .endpoint}}Other{{else}}AWS{{end}}"
          RCLONE_CONFIG_STORE_ENDPOINT: "{{.endpoint}}"
          RCLONE_CONFIG_STORE_REGION: "{{.region}}"
          RCLONE_CONFIG_STORE_ENV_AUTH: "true"
