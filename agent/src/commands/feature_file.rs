//! The feature file for Node Feature Discovery (NFD). The file expires unless a healthy agent renews it. So a node's
//! labels last through an upgrade, but disappear soon after the agent does.

use crate::linux::{files, host};
use crate::supervisor::Supervisor;
use crate::supervisor::requests;
use anyhow::{Context, Result};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

const PREFIX: &str = "mountwarden.feature.node.kubernetes.io";
const RENEWALS_PER_LIFETIME: u32 = 5;

pub async fn renew(supervisor: Arc<Supervisor>, path: PathBuf) {
    let lifetime = supervisor.env().settings().feature_lifetime;
    loop {
        let renewed = requests::check_health(&supervisor)
            .await
            .and_then(|()| write(&path, SystemTime::now() + lifetime));
        if let Err(error) = renewed {
            tracing::warn!("the feature file is not renewed: {error:#}");
        }
        tokio::time::sleep(lifetime / RENEWALS_PER_LIFETIME).await;
    }
}

fn write(path: &Path, expiry: SystemTime) -> Result<()> {
    let fuse = host::check_fuse().is_ok().to_string();
    let features =
        [("ready", "true"), ("api", "v1"), ("version", env!("CARGO_PKG_VERSION")), ("fuse", &fuse)];
    // The expiry covers only the lines after it.
    let text = format!("# +expiry-time={}\n", humantime::format_rfc3339_seconds(expiry))
        + &features.map(|(name, value)| format!("{PREFIX}/{name}={value}\n")).concat();
    // NFD ignores names that begin with a dot, and does not run as root.
    let temporary = files::hidden_draft(path);
    files::make_folder(path.parent().context("the file has no folder")?, 0o755)?;
    std::fs::write(&temporary, text)
        .and_then(|()| std::fs::set_permissions(&temporary, PermissionsExt::from_mode(0o644)))
        .and_then(|()| std::fs::rename(&temporary, path))
        .with_context(|| format!("cannot write {path:?}"))
}
