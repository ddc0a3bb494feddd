//! A handle on the FUSE connection of a unit that is being stopped.
//!
//! The kernel names a connection by its device number, which it reuses at once. So the handle is opened while the
//! mount is still in place. After the unmount, only the handle tells the unit's connection from others.

use crate::helper::Presence;
use crate::linux::fuse::Connection;
use crate::supervisor::env::shortage::{read_until_ok, retry_in_shortage};
use crate::supervisor::sync::lock;
use crate::unit::MountId;
use anyhow::Result;
use std::sync::Mutex;

#[derive(Default)]
pub struct HeldConnection(Mutex<Option<Connection>>);

impl HeldConnection {
    /// Opens the connection by its number, and keeps it if `locate` then finds that the mount was still there.
    pub async fn open(&self, mount: MountId, locate: impl Future<Output = Result<Presence>>) -> Result<()> {
        let connection = retry_in_shortage(|| Connection::open(mount.device)).await.ok();
        if locate.await? != Presence::Gone {
            *lock(&self.0) = connection;
        }
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// Whether some mount or open file still uses the connection. `None` if the agent has no handle.
    pub async fn is_in_use(&self) -> Option<bool> {
        read_until_ok(|| lock(&self.0).as_ref().map(Connection::is_held).transpose()).await
    }

    pub fn abort(&self) -> Result<()> {
        lock(&self.0).as_ref().map_or(Ok(()), Connection::abort)
    }

    pub fn take(&self) -> Option<Connection> {
        lock(&self.0).take()
    }
}
