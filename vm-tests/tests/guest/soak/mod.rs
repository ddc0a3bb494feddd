//! Long runs under faults. `make soak` runs them in full, and `make test-all` runs them briefly.

mod cycles;
mod exhaustion;
