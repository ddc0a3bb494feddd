# Helm values for an S3 server in the cluster, whose certificate is from a private CA. Add the CA with
#   --set-file csi.profiles.rclone-s3.caBundle=ca.crt --set-file csi.profiles.s3fs.caBundle=ca.crt
csi:
  inlineEndpoints: [https://s3.example.com, "https://*.storage.svc.cluster.local:9000"]
  profiles:
    rclone-s3:
      clusterDNS: true
    s3fs:
      clusterDNS: true
