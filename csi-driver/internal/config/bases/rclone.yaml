# What the profiles of rclone's stores have in common. Writes go to a cache on the node's disk, and are uploaded after
# close. Each RCLONE_ variable is a flag of rclone, so that a profile or a chart value can change one of them.
runtime: rclone
program: rclone-helper
env:
  GOMEMLIMIT: "{{div .memoryMiB 2}}MiB"
  # Go trusts this file besides the public roots in /etc/ssl/certs.
  SSL_CERT_FILE: "{{.caBundle}}"
  RCLONE_CONFIG: /dev/null
  RCLONE_CACHE_DIR: $(MOUNTWARDEN_CACHE)
  RCLONE_ALLOW_OTHER: "true"
  RCLONE_READ_ONLY: "{{.readOnly}}"

  RCLONE_UID: '{{or .uid "0"}}'
  RCLONE_GID: '{{or .gid .fsGroup "0"}}'
  RCLONE_FILE_PERMS: '{{or .fileMode (and .fsGroup (not .umask) "0660") "0666"}}'
  RCLONE_DIR_PERMS: '{{or .dirMode (and .fsGroup (not .umask) "0770") "0777"}}'
  RCLONE_UMASK: '{{or .umask "0000"}}'
  # Modes with no owner would lock out every pod that is not root.
  RCLONE_DEFAULT_PERMISSIONS: '{{or .checkModes (and (or .uid .gid) (or .fileMode .dirMode .umask) "true")}}'
  RCLONE_VFS_LINKS: "{{.symlinks}}"

  RCLONE_DIR_CACHE_TIME: "{{.dirCacheTime}}"
  RCLONE_ATTR_TIMEOUT: "{{.attrCacheTime}}"
  RCLONE_VFS_CACHE_MODE: "{{if .readCacheMiB}}full{{else}}writes{{end}}"
  # Uploaded files that stay in the cache must leave room for new writes.
  RCLONE_VFS_CACHE_MAX_SIZE: "{{or .readCacheMiB (div .cacheMiB 10)}}M"
  RCLONE_VFS_CACHE_MAX_AGE: "{{if .readCacheMiB}}1y{{else}}10m{{end}}"
  RCLONE_VFS_CACHE_POLL_INTERVAL: 2s
  RCLONE_VFS_WRITE_BACK: 2s

  RCLONE_TRANSFERS: "{{div .memoryMiB 64}}"
  RCLONE_MULTI_THREAD_STREAMS: "2"
  # Otherwise each open file would have its own buffer.
  RCLONE_BUFFER_SIZE: "0"
  # HTTP/2 would buffer 4 MiB for each open file too. It would also put parallel requests on one connection.
  RCLONE_DISABLE_HTTP2: "true"
flush: [rclone-helper, flush, $(MOUNTWARDEN_CACHE)]
report: [rclone-helper, report, $(MOUNTWARDEN_CACHE)]
grace: 10m
keepOpenFiles: true
cache: kept
cacheSize: {default: 10Gi, min: 64Mi, max: 4Ti}
maxReadCache: 4Ti
memory: {default: 128Mi, min: 32Mi, max: 2Gi}
attributes:
  uid: {max: 4294967294, optional: true}
  gid: {max: 4294967294, optional: true}
  fileMode: {kind: mode, optional: true}
  dirMode: {kind: mode, optional: true}
  umask: {kind: mode, optional: true}
  checkModes: {kind: switch, optional: true}
  symlinks: {kind: switch, default: "true"}
  readOnly: {kind: switch, optional: true}
  dirCacheTime: {kind: duration, default: 10s}
  attrCacheTime: {kind: duration, default: 1s}
# The spellings of rclone, mount-s3, geesefs, gcsfuse, s3fs and mount(8).
mountOptions:
  uid: uid
  gid: gid
  file-mode: fileMode
  file-perms: fileMode
  dir-mode: dirMode
  dir-perms: dirMode
  umask: umask
  default-permissions: checkModes
  symlinks: symlinks
  links: symlinks
  vfs-links: symlinks
  ro: readOnly
  read-only: readOnly
  dir-cache-time: dirCacheTime
  metadata-ttl: dirCacheTime
  stat-cache-ttl: dirCacheTime
  stat-cache-expire: dirCacheTime
  attr-timeout: attrCacheTime
  read-cache: readCache
  vfs-cache-max-size: readCache
  keep-open-files: keepOpenFiles
  # These ask for what every volume already does.
  allow-other: ""
  allow-root: ""
  allow-delete: ""
  allow-overwrite: ""
  implicit-dirs: ""
  defaults: ""
  rw: ""
  noatime: ""
  nodev: ""
  nosuid: ""
  netdev: ""
