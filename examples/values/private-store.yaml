# Helm values for an S3 server in the cluster, whose certificate is from a private CA. Add the CA with
#   --set-file csi.profiles.s3.caBundle=ca.crt
# and likewise for each other profile that uses the server.
csi:
  inlineEndpoints: [https://s3.example.com, "https://*.storage.svc.cluster.local:9000"]
  profiles:
    s3:
      clusterDNS: true
    rclone-s3:
      clusterDNS: true
    s3fs:
      clusterDNS: true
