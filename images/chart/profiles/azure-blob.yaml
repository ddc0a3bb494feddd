# A container of Azure Blob Storage.
extends: rclone
user: {uid: 60917}
args: [mount, &remote "store:{{.container}}/{{.prefix}}", $(MOUNTWARDEN_TARGET)]
claims:
  attribute: prefix
  create: [rclone-mount, mkdir, *remote]
  delete: [rclone-mount, purge, *remote]
env:
  RCLONE_CONFIG_STORE_TYPE: azureblob
  RCLONE_CONFIG_STORE_ACCOUNT: "{{.account}}"
  RCLONE_CONFIG_STORE_ENDPOINT: '{{or .endpoint (printf "https://%s.blob.core.windows.net" .account)}}'
  RCLONE_CONFIG_STORE_DIRECTORY_MARKERS: "{{.directoryMarkers}}"
  RCLONE_CONFIG_STORE_NO_CHECK_CONTAINER: "true"
  RCLONE_CONFIG_STORE_UPLOAD_CONCURRENCY: "2"
  # Nobody could upload what a pod writes to a public container.
  RCLONE_READ_ONLY: "{{or .readOnly .anonymous}}"
destination: "{{.endpoint}} {{.account}} {{.container}} {{.prefix}}"
attributes:
  account: {pattern: "[a-z0-9]{3,24}", hint: "the storage account's name, in lower-case letters and digits"}
  container: {kind: container}
  prefix: {kind: prefix, optional: true}
  endpoint: {schemes: [https, http], allowPath: true, optional: true, implied: "https://{{.account}}.blob.core.windows.net"}
  anonymous: {kind: switch, default: "false"}
  directoryMarkers: {kind: switch, default: "false"}
secrets:
  accountKey: {aliases: [azurestorageaccountkey, AZURE_STORAGE_KEY], unless: [anonymous], or: sasToken}
  sasToken: {aliases: [azurestorageaccountsastoken, AZURE_STORAGE_SAS_TOKEN], optional: true}
