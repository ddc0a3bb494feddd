# How scripts/generate makes the Go code. It runs in api/go, whose go.mod pins the plugins.
version: v2
clean: true
managed:
  enabled: true
  override:
    - file_option: go_package
      path: mountwarden
      value: mountwarden.invalid/api/mountwardenv1
plugins:
  - local: [go, tool, protoc-gen-go]
    out: mountwardenv1
    opt: module=mountwarden.invalid/api/mountwardenv1
  - local: [go, tool, protoc-gen-go-grpc]
    out: mountwardenv1
    opt: module=mountwarden.invalid/api/mountwardenv1
