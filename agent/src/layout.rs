//! The paths of the agent's files, shared by the supervisor, the keeper and helpers.

use crate::linux::files;
use crate::linux::shortage::is_shortage;
use crate::unit::{Digest, Key, Labels, Owner};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::{Path, PathBuf};

/// Beside the gRPC socket.
pub const SYSTEMD_RUN_SOCKET: &str = "systemd-run.sock";
/// In the same folder as `fusermount`, which can then find the socket without an environment variable.
pub const FUSE_SOCKET: &str = "fuse.sock";
pub const SIDECAR_PROGRAM: &str = "mountwarden";
pub const FUSERMOUNT_NAMES: [&str; 2] = ["fusermount", "fusermount3"];
/// The subfolder of a cache for files that the daemon must neither upload nor delete.
pub const SET_ASIDE: &str = "set-aside";
/// The name of the agent's own cgroup, under `kubepods` and under a pod's.
pub const CGROUP: &str = "mountwarden";
pub const DEFAULT_RUN_DIR: &str = "/run/mountwarden";

/// Generated, so that no caller's text is ever part of a path or of a cgroup's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UnitId(u64);

impl UnitId {
    pub fn generate() -> Self {
        use std::hash::{BuildHasher, RandomState};
        Self(RandomState::new().hash_one(()))
    }

    /// A number from 0 to 1, evenly distributed over units.
    pub fn fraction(self) -> f64 {
        self.0 as f64 / u64::MAX as f64
    }

    /// The unit to which a file or cgroup of this name belongs.
    pub fn of(name: &str) -> Option<Self> {
        u64::from_str_radix(name.get(..16)?, 16).ok().map(Self)
    }
}

impl fmt::Display for UnitId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// The folder for state that lasts until the next boot.
#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

impl RunDir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Holds only sockets, so that drivers can mount it.
    pub fn api(&self) -> PathBuf {
        self.0.join("api")
    }

    pub fn api_socket(&self) -> PathBuf {
        self.api().join("v1.sock")
    }

    /// Each owner has its own folder of sockets.
    pub fn socket_of(&self, owner: &Owner) -> PathBuf {
        if *owner == Owner::default() {
            self.api_socket()
        } else {
            self.owners().join(owner.to_string()).join("v1.sock")
        }
    }

    /// Where the docs put systemd's socket and its drop-ins.
    pub fn systemd(&self) -> PathBuf {
        self.0.join("systemd")
    }

    pub fn owners(&self) -> PathBuf {
        self.0.join("owners")
    }

    /// The first folder of every daemon's PATH.
    pub fn bin(&self) -> PathBuf {
        self.0.join("bin")
    }

    /// A tmpfs for the agent's binary, if the binary comes from a container.
    pub fn binaries(&self) -> PathBuf {
        self.0.join("binaries")
    }

    pub fn state(&self) -> PathBuf {
        self.0.join("state")
    }

    pub fn supervisor_lock(&self) -> PathBuf {
        self.state().join("supervisor.lock")
    }

    pub fn helper_locks(&self) -> PathBuf {
        self.state().join("helpers.lock")
    }

    pub fn keeper_socket(&self) -> PathBuf {
        self.state().join("keeper.sock")
    }

    /// Names the folders whose unmounting means that the host is shutting down.
    pub fn host_disks(&self) -> PathBuf {
        self.state().join("anchors.json")
    }

    /// Exists from a drain until it is undone.
    pub fn draining(&self) -> PathBuf {
        self.state().join("draining")
    }

    /// Why stops were forced, until their callers have been told.
    pub fn forced_stops(&self) -> PathBuf {
        self.state().join("forced")
    }

    /// A ramfs, which is never swapped out.
    pub fn all_secrets(&self) -> PathBuf {
        self.state().join("secrets")
    }

    pub fn secrets(&self, unit: UnitId) -> PathBuf {
        self.all_secrets().join(unit.to_string())
    }

    /// A shared tmpfs for the targets that the agent chooses.
    pub fn stages(&self) -> PathBuf {
        self.state().join("stages")
    }

    /// The target is alone in its folder, so a daemon that is given the folder sees no other volume.
    pub fn chosen_target(&self, unit: UnitId) -> PathBuf {
        self.stages().join(unit.to_string()).join("target")
    }

    pub fn records(&self) -> PathBuf {
        self.state().join("units")
    }

    pub fn record(&self, unit: UnitId) -> PathBuf {
        self.records().join(format!("{unit}.json"))
    }

    /// The exit records: one file for each run, named after the run's cgroup.
    pub fn runs(&self) -> PathBuf {
        self.state().join("runs")
    }

    /// The sockets and the reports of stand-ins.
    pub fn stand_ins(&self) -> PathBuf {
        self.state().join("stand-ins")
    }

    /// The agent's own tmpfs: limited in size for the logs, and private for the pins.
    pub fn tmpfs(&self) -> PathBuf {
        self.state().join("tmpfs")
    }

    pub fn logs(&self) -> PathBuf {
        self.tmpfs().join("logs")
    }

    pub fn log(&self, unit: UnitId) -> PathBuf {
        self.logs().join(unit.to_string())
    }

    pub fn all_pins(&self) -> PathBuf {
        self.tmpfs().join("pins")
    }

    pub fn pins(&self, unit: UnitId) -> PathBuf {
        self.all_pins().join(unit.to_string())
    }
}

/// The folder for state that must survive a reboot. It is created on first use.
#[derive(Clone, Debug)]
pub struct DataDir(PathBuf);

impl DataDir {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn runtimes(&self) -> PathBuf {
        self.0.join("runtimes")
    }

    pub fn runtime(&self, digest: &Digest) -> PathBuf {
        self.runtimes().join(digest.hex())
    }

    pub fn runtime_names(&self) -> PathBuf {
        self.0.join("runtime-names")
    }

    /// Says which version a runtime's name stands for.
    pub fn runtime_name(&self, key: &Key) -> PathBuf {
        self.runtime_names().join(key.file_name())
    }

    pub fn caches(&self) -> PathBuf {
        self.0.join("caches")
    }

    /// The caches that are not being deleted.
    pub fn stored_caches(&self) -> Result<Vec<(CacheDir, CacheLabel)>> {
        let caches = files::try_list(&self.caches())?.into_iter().filter(|cache| cache.extension().is_none());
        let labelled = |cache: CacheDir| Ok(cache.read_label()?.map(|label| (cache, label)));
        caches.map(CacheDir).map(labelled).filter_map(Result::transpose).collect()
    }

    /// The path depends on the unit's name, so a later unit of that name gets the same cache.
    pub fn cache(&self, key: &Key) -> CacheDir {
        CacheDir(self.caches().join(key.file_name()))
    }

    pub fn guards(&self) -> PathBuf {
        self.0.join("guards")
    }

    /// Names the directory that was made immutable for this unit.
    pub fn guard(&self, unit: UnitId) -> PathBuf {
        self.guards().join(unit.to_string())
    }

    /// Like `guard`, for one of the unit's targets while the unit waits for the agent's container to come back.
    pub fn new_exit_guard(&self, unit: UnitId) -> PathBuf {
        self.guards().join(format!("{unit}-{}", UnitId::generate()))
    }
}

/// Says which unit a cache belongs to. The label is stored next to the cached files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheLabel {
    /// The unit that uses the cache, or last used it.
    #[serde(flatten)]
    pub key: Key,
    pub id: Option<String>,
    #[serde(default)]
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CacheDir(pub PathBuf);

impl CacheDir {
    /// The folder that the daemon is given.
    pub fn files(&self) -> PathBuf {
        self.0.join("files")
    }

    pub fn set_aside(&self) -> PathBuf {
        self.files().join(SET_ASIDE)
    }

    /// `None` if the label is missing or damaged. One bad label must not hide the other caches.
    pub fn read_label(&self) -> Result<Option<CacheLabel>> {
        files::read_json(&self.label())
            .or_else(|error| if is_shortage(&error) { Err(error) } else { Ok(None) })
    }

    pub fn write_label(&self, label: &CacheLabel) -> Result<()> {
        files::replace_durably(&self.label(), &serde_json::to_vec(label)?)
    }

    /// When the unit in the label took the cache.
    pub fn labelled_at(&self) -> Option<std::time::SystemTime> {
        self.label().metadata().ok()?.modified().ok()
    }

    fn label(&self) -> PathBuf {
        self.0.join("unit.json")
    }
}

/// The paths that a program sees inside a runtime. Callers rely on `TARGET`.
pub mod inside {
    pub const BIN: &str = "/run/mountwarden/bin";
    pub const CACHE: &str = "/run/mountwarden/cache";
    pub const SECRETS: &str = "/run/mountwarden/secrets";
    pub const STAGE: &str = "/run/mountwarden/mnt";
    pub const TARGET: &str = "/run/mountwarden/mnt/target";
    /// The mount points that every runtime must have.
    pub const FOLDERS: [&str; 6] = ["/dev", "/etc", "/proc", "/run", "/sys", "/tmp"];
    pub const FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];
}
