//! `mountwarden doctor`: checks the host without an agent, and gives a remedy for each failed check.

use super::arguments::Output;
use crate::linux::{host, selinux};
use crate::supervisor::HostSettings;
use anyhow::{Result, ensure};
use std::path::PathBuf;

pub fn run(settings: &HostSettings, output: Output) -> Result<()> {
    // An optional check only warns, because most mounts work without it.
    let finding = |check: &str, optional, result: Result<()>| match result {
        Ok(()) => ["ok", check, ""].map(String::from),
        Err(error) => {
            [if optional { "warning" } else { "failed" }, check, &format!("{error:#}")].map(String::from)
        }
    };
    let mut findings = vec![
        finding("root", false, host::check_root()),
        finding("SELinux", false, selinux::check()),
        finding("static binary", true, host::check_static()),
        finding("cgroup v2", false, host::check_cgroup_v2()),
        finding("memory, cpu and pids controllers", false, host::check_controllers()),
        finding("/dev/fuse", false, host::check_fuse()),
    ];
    let propagation = |root: &PathBuf| {
        finding(&format!("mount propagation of {}", root.display()), false, host::check_propagation(root))
    };
    findings.extend(settings.mount_roots.iter().map(propagation));
    findings.extend([
        finding("PID namespace", false, host::check_pid_namespace(settings.enter_host)),
        finding("kernel", false, host::check_kernel()),
        finding("kernel: system calls", false, host::check_system_calls()),
        finding("kernel: mounting beneath", true, host::check_mounting_beneath()),
        finding("kernel: unique mount IDs", true, host::check_unique_mount_ids()),
        finding("kernel: pressure statistics", true, host::check_pressure()),
    ]);

    output.print_checks(&findings)?;
    let failed = findings.iter().filter(|[result, ..]| result == "failed").count();
    ensure!(failed == 0, "{failed} of the checks failed");
    Ok(())
}
