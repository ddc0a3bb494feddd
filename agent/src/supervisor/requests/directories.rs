//! The requests that make and delete directories below a caller's source roots.

use super::paths::resolve;
use crate::helper::{Role, SourceDirectory, jobs};
use crate::supervisor::handle::Supervisor;
use crate::unit::{Code, Grant, MAX_PATH_BYTES, Refusal, check_path, check_text};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Component, PathBuf};

const ROOT_FIELD: &str = "directory.root";
const PATH_FIELD: &str = "directory.path";

/// A directory as a caller names it.
pub struct DirectoryRequest {
    pub root: PathBuf,
    pub path: PathBuf,
    pub require_mount_point: bool,
}

pub struct MadeDirectory {
    pub size_enforced: bool,
    pub root_is_mount_point: bool,
}

pub async fn make_directory(
    supervisor: &Supervisor,
    grant: &Grant,
    request: DirectoryRequest,
    size: Option<u64>,
    must_exist: bool,
) -> Result<MadeDirectory, Refusal> {
    let (directory, root_is_mount_point) = locate(supervisor, grant, request).await?;
    let path = directory.full_path();
    let made =
        supervisor.env().keeper().ask(&path, jobs::MakeDirectory { directory, size, must_exist }).await;
    let size_enforced =
        made.map_err(|why| Code::FailedPrecondition.because(format!("cannot set up {path:?}: {why:#}")))?;
    Ok(MadeDirectory { size_enforced, root_is_mount_point })
}

pub async fn delete_directory(
    supervisor: &Supervisor,
    grant: &Grant,
    request: DirectoryRequest,
) -> Result<(), Refusal> {
    let (directory, _) = locate(supervisor, grant, request).await?;
    let path = directory.full_path();
    let refuse = |why: String| Code::FailedPrecondition.because(format!("cannot delete {path:?}: {why}"));
    let users =
        supervisor.units().list(|record| record.source.as_ref().is_some_and(|used| used.starts_with(&path)));
    if let Some(user) = users.first() {
        let name =
            if grant.may_see(&user.key.owner) { user.key.name.to_string() } else { "a unit".to_owned() };
        return Err(refuse(format!("{name} mounts it; stop that first")));
    }
    let deleted = supervisor.env().keeper().ask(&path, jobs::DeleteDirectory { directory }).await;
    deleted.map_err(|why| refuse(format!("{why:#}")))
}

/// Also returns whether the root is a mount point.
async fn locate(
    supervisor: &Supervisor,
    grant: &Grant,
    DirectoryRequest { root, path, require_mount_point }: DirectoryRequest,
) -> Result<(SourceDirectory, bool), Refusal> {
    check_path(ROOT_FIELD, &root)?;
    check_text(PATH_FIELD, &path.to_string_lossy(), MAX_PATH_BYTES)?;
    let path: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
    if path.file_name().is_none() || !path.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(Refusal::invalid(PATH_FIELD, "give a relative path below the root, with no .."));
    }
    // The key selects the helper's lock, so a root that hangs holds up no other.
    let key = grant.key(&format!("root-{:x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(&root)))?;
    let found = resolve(supervisor.env(), grant, &key, ROOT_FIELD, &root, Role::Directory).await?;
    if require_mount_point && found.mount.is_none() {
        let why = format!("{ROOT_FIELD}: {root:?} is not a mount point; mount its disk first");
        return Err(Code::FailedPrecondition.because(why));
    }
    Ok((SourceDirectory { root: found.path, path }, found.mount.is_some()))
}
