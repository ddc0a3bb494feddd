//! The resources that a unit asks for, and the limits that follow from them and the defaults.

use super::Refusal;
use super::quantity::{show_bytes, show_millis};
use serde::{Deserialize, Serialize};
use std::ops::RangeInclusive;

/// Below this even a static program is killed while it loads.
pub const MIN_MEMORY: u64 = 4 << 20;
const MAX_MEMORY: u64 = 1 << 50;
/// The kernel's shortest quota is 1 ms, which is 10m of a 100 ms period.
const MIN_CPU_LIMIT: u64 = 10;
const MAX_CPU: u64 = 4096 * 1000;
/// The kernel's `PID_MAX_LIMIT`.
const MAX_PIDS: u64 = 4 << 20;
const OPEN_FILES: RangeInclusive<u64> = 16..=1 << 30;

/// Memory is in bytes, and CPU in thousandths of a core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub memory_request: Option<u64>,
    pub memory_limit: Option<u64>,
    pub swap_limit: Option<u64>,
    pub cpu_request: Option<u64>,
    pub cpu_limit: Option<u64>,
    pub pids_limit: Option<u64>,
    pub open_files_limit: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_request: u64,
    pub memory_limit: u64,
    pub swap_limit: u64,
    pub cpu_request: u64,
    pub cpu_limit: Option<u64>,
    pub pids_limit: u64,
    pub open_files_limit: u64,
}

impl Resources {
    /// `prefix` goes before the name of a field that is refused.
    pub fn check(&self, prefix: &str) -> Result<(), Refusal> {
        let check = |field: &str, value: Option<u64>, range: RangeInclusive<u64>, show: fn(u64) -> String| {
            let Some(value) = value.filter(|value| !range.contains(value)) else { return Ok(()) };
            let remedy = if value < *range.start() {
                format!("too small; ask for at least {}", show(*range.start()))
            } else {
                format!("too large; ask for at most {}", show(*range.end()))
            };
            Err(Refusal::invalid(&format!("{prefix}{field}"), format!("{} is {remedy}", show(value))))
        };
        let count = |value: u64| value.to_string();
        let max_memory_request = self.memory_limit.unwrap_or(MAX_MEMORY);
        let max_cpu_request = self.cpu_limit.unwrap_or(MAX_CPU);
        check("memory_limit_bytes", self.memory_limit, MIN_MEMORY..=MAX_MEMORY, show_bytes)?;
        check("memory_request_bytes", self.memory_request, 0..=max_memory_request, show_bytes)?;
        check("swap_limit_bytes", self.swap_limit, 0..=MAX_MEMORY, show_bytes)?;
        check("cpu_limit_millis", self.cpu_limit, MIN_CPU_LIMIT..=MAX_CPU, show_millis)?;
        check("cpu_request_millis", self.cpu_request, 0..=max_cpu_request, show_millis)?;
        check("pids_limit", self.pids_limit, 1..=MAX_PIDS, count)?;
        check("open_files_limit", self.open_files_limit, OPEN_FILES, count)
    }

    /// A limit without a request is also the request. A request without a limit raises the default limit if that is
    /// lower.
    pub fn limits(&self, defaults: &Limits) -> Limits {
        let memory_request = self.memory_request.or(self.memory_limit).unwrap_or(defaults.memory_request);
        let default_cpu_limit = defaults.cpu_limit.map(|limit| limit.max(self.cpu_request.unwrap_or(0)));
        Limits {
            memory_request,
            memory_limit: self.memory_limit.unwrap_or(defaults.memory_limit.max(memory_request)),
            swap_limit: self.swap_limit.unwrap_or(defaults.swap_limit),
            cpu_request: self.cpu_request.or(self.cpu_limit).unwrap_or(defaults.cpu_request),
            cpu_limit: self.cpu_limit.or(default_cpu_limit),
            pids_limit: self.pids_limit.unwrap_or(defaults.pids_limit),
            open_files_limit: self.open_files_limit.unwrap_or(defaults.open_files_limit),
        }
    }
}

impl Limits {
    /// Fields that `change` omits keep their values, except that a request which equalled its limit follows the new
    /// limit.
    pub fn changed_by(&self, change: &Resources) -> Self {
        let request = |request: u64, old_limit: Option<u64>, new_limit: Option<u64>| match new_limit {
            Some(limit) if old_limit == Some(request) => limit,
            limit => request.min(limit.unwrap_or(u64::MAX)),
        };
        Self {
            memory_request: change.memory_request.unwrap_or(request(
                self.memory_request,
                Some(self.memory_limit),
                change.memory_limit,
            )),
            memory_limit: change.memory_limit.unwrap_or(self.memory_limit),
            swap_limit: change.swap_limit.unwrap_or(self.swap_limit),
            cpu_request: change.cpu_request.unwrap_or(request(
                self.cpu_request,
                self.cpu_limit,
                change.cpu_limit,
            )),
            cpu_limit: change.cpu_limit.or(self.cpu_limit),
            pids_limit: change.pids_limit.unwrap_or(self.pids_limit),
            open_files_limit: change.open_files_limit.unwrap_or(self.open_files_limit),
        }
    }

    pub fn may_burst(&self) -> bool {
        self.memory_request < self.memory_limit
    }

    /// One core weighs 100, the kernel's default.
    pub fn cpu_weight(&self) -> u64 {
        (self.cpu_request / 10).clamp(1, 10_000)
    }

    /// When the budget runs out, the kernel kills the process with the highest sum of its memory
    /// and this many thousandths of the budget. So the victim is the unit that is furthest above its
    /// request, and never one whose request equals its limit. -1000 would make a unit unkillable.
    pub fn oom_score_adj(&self, budget: u64) -> i32 {
        if !self.may_burst() {
            return -998;
        }
        let share = u128::from(self.memory_request) * 1000 / u128::from(budget.max(1));
        -i32::try_from(share).unwrap_or(i32::MAX).min(997)
    }
}

impl From<Limits> for Resources {
    fn from(limits: Limits) -> Self {
        Self {
            memory_request: Some(limits.memory_request),
            memory_limit: Some(limits.memory_limit),
            swap_limit: Some(limits.swap_limit),
            cpu_request: Some(limits.cpu_request),
            cpu_limit: limits.cpu_limit,
            pids_limit: Some(limits.pids_limit),
            open_files_limit: Some(limits.open_files_limit),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MI: u64 = 1 << 20;
    const DEFAULTS: Limits = Limits {
        memory_request: 8 * MI,
        memory_limit: 2048 * MI,
        swap_limit: 0,
        cpu_request: 1000,
        cpu_limit: None,
        pids_limit: 4096,
        open_files_limit: 65536,
    };

    fn memory(request: Option<u64>, limit: Option<u64>) -> Resources {
        Resources {
            memory_request: request.map(|n| n * MI),
            memory_limit: limit.map(|n| n * MI),
            ..Default::default()
        }
    }

    #[test]
    fn requests_and_limits_fill_each_other_in() {
        let cases = [
            (None, None, (8, 2048)),
            (None, Some(64), (64, 64)),
            (Some(32), None, (32, 2048)),
            (Some(4096), None, (4096, 4096)),
            (Some(32), Some(64), (32, 64)),
        ];
        for (request, limit, expected) in cases {
            let limits = memory(request, limit).limits(&DEFAULTS);
            assert_eq!((limits.memory_request / MI, limits.memory_limit / MI), expected);
        }
        assert_eq!(
            Resources { cpu_limit: Some(500), ..Default::default() }.limits(&DEFAULTS).cpu_weight(),
            50
        );
    }

    #[test]
    fn a_request_above_its_limit_is_refused() {
        let refusal = memory(Some(65), Some(64)).check("").unwrap_err();
        assert_eq!(refusal.message, "memory_request_bytes: 65Mi is too large; ask for at most 64Mi");
    }

    #[test]
    fn a_unit_that_may_burst_is_killed_first() {
        let score =
            |request, limit| memory(Some(request), Some(limit)).limits(&DEFAULTS).oom_score_adj(1000 * MI);
        assert_eq!([score(0, 64), score(250, 500), score(1000, 2000), score(64, 64)], [0, -250, -997, -998]);
    }
}
