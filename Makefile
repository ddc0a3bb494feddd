# Each target installs what it needs, given Rust and Go.

.PHONY: bench demo dist lint soak test test-all

bench:
	scripts/bench

demo:
	scripts/demo

dist:
	scripts/dist

lint:
	scripts/lint
	scripts/lint-go

soak:
	MOUNTWARDEN_SOAK_CYCLES=5000 vm-tests/run soak

test:
	cargo test --locked
	cd api/go && go test ./...
	cd csi-driver && CGO_ENABLED=0 go test -trimpath ./...
	scripts/test-profiles
	vm-tests/run

test-all: test
	vm-tests/run upgrade
	vm-tests/run slow
	vm-tests/run soak
	vm-tests/run peers-systemd
	vm-tests/run old-kernel
	vm-tests/run talos
	vm-tests/run flatcar
	vm-tests/run arm64
	vm-tests/run cluster-slow
	vm-tests/run cluster-systemd
	scripts/demo
	scripts/test-install
	scripts/test-dist
