# Each target installs what it needs, given Rust and either Go or micromamba.

.PHONY: demo dist lint test test-all

demo:
	scripts/demo

dist:
	scripts/dist

lint:
	scripts/lint

test:
	cargo test --locked
	vm-tests/run

test-all: test
	vm-tests/run slow
	scripts/demo
	scripts/test-install
