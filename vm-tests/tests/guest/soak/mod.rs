//! Long runs under faults, which `make soak` makes and `make test-all` makes briefly.

mod cycles;
mod exhaustion;
