//! `mountwarden doctor`: checks the host, with no agent, and gives a remedy for each miss.

use super::arguments::Output;
use super::text;
use crate::linux::host;
use crate::supervisor::HostSettings;
use anyhow::{Result, ensure};
use serde_json::json;
use std::path::PathBuf;

struct Finding {
    check: String,
    /// Without it the agent has a fallback.
    optional: bool,
    miss: Option<String>,
}

impl Finding {
    fn verdict(&self) -> &'static str {
        match self.miss {
            None => "ok",
            Some(_) if self.optional => "warning",
            Some(_) => "failed",
        }
    }
}

pub fn run(settings: &HostSettings, output: Output) -> Result<()> {
    let finding = |check: &str, optional, result: Result<()>| Finding {
        check: check.to_owned(),
        optional,
        miss: result.err().map(|error| format!("{error:#}")),
    };
    let mut findings = vec![
        finding("root", false, host::check_root()),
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

    let row = |found: &Finding| {
        [found.verdict().to_owned(), found.check.clone(), found.miss.clone().unwrap_or_default()]
    };
    let object =
        |found: &Finding| json!({ "check": found.check, "result": found.verdict(), "message": found.miss });
    output.print(|| text::table(findings.iter().map(row)), || findings.iter().map(object).collect())?;
    let failed = findings.iter().filter(|found| found.verdict() == "failed").count();
    ensure!(failed == 0, "{failed} of the checks failed");
    Ok(())
}
