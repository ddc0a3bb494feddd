# Helm values for Mountpoint for Amazon S3. The flags come from Mountpoint's source, and have not been run.
# The profile needs a runtime called mount-s3, which the driver's image does not include; see docs/volumes.md.
csi:
  profiles:
    mount-s3:
      runtime: mount-s3
      program: mount-s3
      args:
        - "{{.bucket}}"
        - $(MOUNTWARDEN_TARGET)
        - --foreground
        # Without these two flags, mount-s3 queries the instance metadata service.
        - "--region={{.region}}"
        - --maximum-throughput-gbps=10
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
      memory: {default: 768Mi, min: 640Mi, max: 8Gi}
      attributes:
        bucket: {kind: bucket}
        region: {pattern: "[a-z0-9-]{1,40}", hint: "a region's name, such as eu-west-1"}
        prefix: {kind: prefix, optional: true}
      secrets:
        accessKeyID: {env: AWS_ACCESS_KEY_ID}
        secretAccessKey: {env: AWS_SECRET_ACCESS_KEY}
