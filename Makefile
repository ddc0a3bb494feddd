# Each target installs what it needs, given Rust and Go.

.PHONY: demo dist lint test test-all

demo:
	scripts/demo

dist:
	scripts/dist

lint:
	scripts/lint
	scripts/lint-go

test:
	cargo test --locked
	cd api/go && go test ./...
	cd csi-driver && go test ./...
	vm-tests/run

test-all: test
	vm-tests/run slow
	vm-tests/run peers-systemd
	vm-tests/run old-kernel
	vm-tests/run talos
	vm-tests/run flatcar
	vm-tests/run arm64
	vm-tests/run cluster-systemd
	scripts/demo
	scripts/test-install
	scripts/test-dist
