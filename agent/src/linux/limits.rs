//! Writes a cgroup's limits, and reads each one back. A limit that did not take effect is an error.

use super::cgroup::{Cgroup, ROOT};
use super::files;
use crate::unit::Limits;
use anyhow::{Context, Result, ensure};
use cgroups_rs::fs::{MaxValue, cpu::CpuController, memory::MemController, pid::PidController};

const CPU_PERIOD_MICROS: u64 = 100_000;

pub fn set_all(cgroup: &Cgroup, limits: &Limits) -> Result<()> {
    set_memory_limit(cgroup, limits.memory_limit)?;
    set_memory_request(cgroup, limits.memory_request)?;
    set_swap_limit(cgroup, limits.swap_limit)?;
    set_cpu_limit(cgroup, limits.cpu_limit)?;
    set_cpu_weight(cgroup, limits.cpu_weight())?;
    set_pids_limit(cgroup, limits.pids_limit)
}

pub fn set_memory_limit(cgroup: &Cgroup, bytes: u64) -> Result<()> {
    let bytes = whole_pages(bytes);
    confirm(cgroup, "memory.max", bytes, memory(cgroup).set_limit(bytes.try_into()?))
}

pub fn has_memory_limit(cgroup: &Cgroup, bytes: u64) -> bool {
    cgroup.number("memory.max") == Some(whole_pages(bytes))
}

/// Under pressure, the kernel takes memory from the cgroups that are above this amount first.
pub fn set_memory_request(cgroup: &Cgroup, bytes: u64) -> Result<()> {
    let bytes = whole_pages(bytes);
    confirm(cgroup, "memory.low", bytes, memory(cgroup).set_soft_limit(bytes.try_into()?))
}

/// Above this, the kernel slows the cgroup down and kills nothing.
pub fn set_memory_high(cgroup: &Cgroup, bytes: u64) -> Result<()> {
    let bytes = whole_pages(bytes).to_string();
    files::set(cgroup.file("memory.high"), &bytes)
        .and_then(|()| confirm(cgroup, "memory.high", bytes, Ok(())))
}

pub fn set_swap_limit(cgroup: &Cgroup, bytes: u64) -> Result<()> {
    // A kernel built without swap has no `memory.swap.max`, and no swap to forbid.
    if bytes == 0 && !std::path::Path::new("/proc/swaps").exists() {
        return Ok(());
    }
    let bytes = whole_pages(bytes);
    confirm(cgroup, "memory.swap.max", bytes, memory(cgroup).set_memswap_limit(bytes.try_into()?))
}

/// Makes an OOM kill take every process of the cgroup.
pub fn kill_whole_on_oom(cgroup: &Cgroup) -> Result<()> {
    files::set(cgroup.file("memory.oom.group"), "1")
}

pub fn set_cpu_limit(cgroup: &Cgroup, millis: Option<u64>) -> Result<()> {
    let quota = millis.map(|millis| millis * CPU_PERIOD_MICROS / 1000);
    let written =
        cpu(cgroup).set_cfs_quota_and_period(Some(quota.unwrap_or(0).try_into()?), Some(CPU_PERIOD_MICROS));
    let quota = quota.map_or("max".to_owned(), |quota| quota.to_string());
    confirm(cgroup, "cpu.max", format!("{quota} {CPU_PERIOD_MICROS}"), written)
}

pub fn set_cpu_weight(cgroup: &Cgroup, weight: u64) -> Result<()> {
    confirm(cgroup, "cpu.weight", weight, cpu(cgroup).set_shares(weight))
}

pub fn set_pids_limit(cgroup: &Cgroup, tasks: u64) -> Result<()> {
    let controller = PidController::new(cgroup.folder(), ROOT.into(), true);
    confirm(cgroup, "pids.max", tasks, controller.set_pid_max(MaxValue::Value(tasks.try_into()?)))
}

fn memory(cgroup: &Cgroup) -> MemController {
    MemController::new(cgroup.folder(), ROOT.into(), true)
}

fn cpu(cgroup: &Cgroup) -> CpuController {
    CpuController::new(cgroup.folder(), ROOT.into(), true)
}

/// The kernel rounds down in the same way.
fn whole_pages(bytes: u64) -> u64 {
    bytes - bytes % rustix::param::page_size() as u64
}

fn confirm(
    cgroup: &Cgroup,
    file: &str,
    value: impl ToString,
    written: cgroups_rs::fs::error::Result<()>,
) -> Result<()> {
    let path = cgroup.file(file);
    let value = value.to_string();
    written.with_context(|| format!("cannot write {value:?} to {path:?}"))?;
    let found = files::read(&path)?;
    ensure!(found.trim() == value, "{path:?} holds {:?} after {value:?} was written", found.trim());
    Ok(())
}
