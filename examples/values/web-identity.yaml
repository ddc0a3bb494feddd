# Helm values for workload identity. kubelet then gives the driver a token for each pod. A volume of the profile s3
# that has the attribute `role` needs no Secret: its daemon exchanges the token for keys, and renews them.
csi:
  tokenRequests:
    - {audience: sts.amazonaws.com, expirationSeconds: 3600}
  # For a token service that expects another audience, change it in both places.
  profiles:
    s3:
      tokenAudience: sts.amazonaws.com
