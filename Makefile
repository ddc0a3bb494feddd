# Each target installs what it needs, given Rust and Go. Each step prints its time, and adds it to target/times.

.PHONY: bench check demo dist guests lint lint-go lint-rust profiles push soak test test-all unit
# Some tests have deadlines.
.NOTPARALLEL:

ARCH = x86_64 aarch64
step := @scripts/timed

bench:
	scripts/bench

demo:
	scripts/demo

dist:
	scripts/dist dist $(ARCH)

# Builds dist/, pushes it to REGISTRY, and prints the command that installs it.
push:
	@scripts/push "$$REGISTRY" dist $(ARCH)

# All that needs no guest.
check: lint unit profiles

test: unit profiles guests

# These two test an agent that is quick to build. test-all tests the release build.
check test: export MOUNTWARDEN_QUICK_BUILD = 1

lint: lint-rust lint-go

# With the scripts, the API and the chart.
lint-rust:
	$(step) scripts/lint

lint-go:
	$(step) scripts/lint-go

# lint-go has run vet.
unit:
	$(step) cargo test --locked
	$(step) go -C api/go test -trimpath -vet=off ./...
	$(step) go -C api/go/tools test -trimpath -vet=off ./...
	$(step) go -C csi-driver test -trimpath -vet=off ./...

# As in the builds, so that no Go package is compiled twice.
unit: export CGO_ENABLED = 0

profiles:
	$(step) scripts/test-profiles
	$(step) scripts/test-daemon-image

guests:
	$(step) vm-tests/run bare
	$(step) vm-tests/run no-controllers
	$(step) vm-tests/run node
	$(step) vm-tests/run go
	$(step) vm-tests/run peers
	$(step) vm-tests/run cluster

test-all: unit profiles guests
	$(step) env MOUNTWARDEN_ALL_STORES=1 scripts/test-profiles
	$(step) scripts/test-claims
	$(step) scripts/test-push
	$(step) vm-tests/run sanity
	$(step) vm-tests/run node-slow
	$(step) vm-tests/run cluster-slow
	$(step) vm-tests/run upgrade
	$(step) vm-tests/run slow
	$(step) vm-tests/run soak
	$(step) vm-tests/run peers-systemd
	$(step) vm-tests/run old-kernel
	$(step) vm-tests/run talos
	$(step) vm-tests/run flatcar
	$(step) vm-tests/run arm64
	$(step) vm-tests/run cluster-systemd
	$(step) scripts/demo
	$(step) scripts/test-install
	$(step) scripts/test-dist

soak:
	MOUNTWARDEN_SOAK_CYCLES=5000 vm-tests/run soak
