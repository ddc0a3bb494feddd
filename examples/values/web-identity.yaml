# Helm values for a token service that expects another audience than sts.amazonaws.com, or another lifetime than an
# hour. These are the defaults; put your audience in both places.
# Workload identity itself needs no values: give a volume of the profile s3 the attribute `role`.
csi:
  profiles:
    s3:
      tokenAudience: sts.amazonaws.com
  tokenRequests:
    - {audience: sts.amazonaws.com, expirationSeconds: 3600}
