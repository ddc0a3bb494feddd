module mountwarden.invalid/csi-driver

go 1.26.0

require (
	github.com/container-storage-interface/spec v1.12.0 // Later ones drop VolumeCondition, which kubelet 1.34 reads.
	go.yaml.in/yaml/v3 v3.0.6
	google.golang.org/grpc v1.85.0
	google.golang.org/protobuf v1.36.12
	k8s.io/kubelet v0.34.1
	mountwarden.invalid/api v0.0.0
)

require (
	golang.org/x/net v0.60.0 // indirect
	golang.org/x/sys v0.48.0 // indirect
	golang.org/x/text v0.42.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260817212433-ac3dfec99bb1 // indirect
)

replace mountwarden.invalid/api => ../api/go
