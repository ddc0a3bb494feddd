//! Jobs that protect a target between two runs, and repair its consumers.

use crate::helper::consumers;
use crate::helper::guard::{self, Lifted};
use crate::helper::job::{Job, JobIo};
use crate::helper::lock::LockClass;
use crate::helper::pins::{Held, Pins};
use crate::helper::repair::{self, RepairOutcome};
use crate::helper::stale::{self, Consumers, NewMount, Review};
use crate::helper::target::{BlockOutcome, ClearOutcome, TargetPaths};
use crate::linux::fuse::Connection;
use crate::unit::{Consumer, MountId, ResolvedBind};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// Leaves a dead mount on the target, so that writes fail.
#[derive(Serialize, Deserialize)]
pub struct BlockTarget {
    pub paths: TargetPaths,
    pub mount: Option<MountId>,
    pub binds: Vec<ResolvedBind>,
    pub caller_may_unmount: bool,
    /// Whether a stand-in has the connection.
    pub is_paused: bool,
}

impl Job for BlockTarget {
    type Output = BlockOutcome;
    const LOCK: LockClass = LockClass::Change;
    const READS_TENANT_INPUT: bool = true;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        self.paths.block(self.mount, &self.binds, self.caller_may_unmount, self.is_paused)
    }
}

/// Pins the dead mount, guards the directory under it, and unmounts it.
#[derive(Serialize, Deserialize)]
pub struct ClearTarget {
    pub paths: TargetPaths,
    pub mount: Option<MountId>,
    /// The next run mounts elsewhere, so the old mount stays.
    pub is_staged: bool,
}

impl Job for ClearTarget {
    type Output = ClearOutcome;
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        self.paths.clear(self.mount, self.is_staged)
    }
}

/// Makes a bare directory immutable.
#[derive(Serialize, Deserialize)]
pub struct RaiseGuard {
    pub directory: PathBuf,
    pub journal: PathBuf,
}

impl Job for RaiseGuard {
    type Output = ();
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        guard::raise(&self.directory, &self.journal)
    }
}

/// Clears the immutable flag that a journal entry names.
#[derive(Serialize, Deserialize)]
pub struct LiftGuard {
    pub journal: PathBuf,
}

impl Job for LiftGuard {
    type Output = Lifted;
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        guard::lift(&self.journal)
    }
}

/// Names the mount namespaces that hold a device.
#[derive(Serialize, Deserialize)]
pub struct FindHolders {
    pub device: u64,
}

impl Job for FindHolders {
    type Output = Vec<String>;
    const LOCK: LockClass = LockClass::Survey;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        consumers::holders(self.device)
    }
}

/// Pins a mount that only consumers still hold. The descriptor is its FUSE connection.
#[derive(Serialize, Deserialize)]
pub struct PinFromConsumer {
    pub paths: TargetPaths,
    pub device: u64,
}

impl Job for PinFromConsumer {
    type Output = ();
    const LOCK: LockClass = LockClass::Survey;

    fn run(self, io: JobIo<'_>) -> Result<Self::Output> {
        let connection = Connection::from(io.descriptor()?.try_clone_to_owned()?);
        consumers::pin_from_consumer(&Pins::at(&self.paths.pins), self.device, &connection)
    }
}

/// Finds the consumers that need a repair.
#[derive(Serialize, Deserialize)]
pub struct FindConsumers {
    pub paths: TargetPaths,
    /// The new mount.
    pub mount: MountId,
}

impl Job for FindConsumers {
    type Output = Consumers;
    const LOCK: LockClass = LockClass::Survey;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        stale::find(&Pins::at(&self.paths.pins), self.mount)
    }
}

/// Replaces one consumer's dead mounts.
#[derive(Serialize, Deserialize)]
pub struct RepairConsumer {
    pub paths: TargetPaths,
    pub new_mount: NewMount,
    pub consumer: Consumer,
}

impl Job for RepairConsumer {
    type Output = RepairOutcome;
    const LOCK: LockClass = LockClass::Survey;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        repair::repair(&self.paths, &self.new_mount, &self.consumer)
    }
}

/// Finds the dead mounts that are still held after a repair.
#[derive(Serialize, Deserialize)]
pub struct ReviewRepair {
    pub paths: TargetPaths,
    /// The devices that stand-ins serve.
    pub served: Vec<u64>,
}

impl Job for ReviewRepair {
    type Output = Review;
    const LOCK: LockClass = LockClass::Survey;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        stale::review(&Pins::at(&self.paths.pins), &self.served)
    }
}

/// Lifts the guard, and removes the pins that no consumer needs.
#[derive(Serialize, Deserialize)]
pub struct FinishRestart {
    pub paths: TargetPaths,
    /// `None` keeps every pin.
    pub still_held: Option<Held>,
}

impl Job for FinishRestart {
    type Output = ();
    const LOCK: LockClass = LockClass::Change;

    fn run(self, _: JobIo<'_>) -> Result<Self::Output> {
        self.paths.finish_restart(self.still_held.as_ref())
    }
}
