//! Every job that a helper can run. To add one, implement `Job` and list it at the end of this file.

mod directories;
mod inspect;
mod mounts;
mod pause;
mod resources;
mod restart;

use super::job::{Job, JobIo, execute};
use serde::{Deserialize, Serialize};

macro_rules! register {
    ($($module:ident: [$($job:ident,)*],)*) => {
        $(pub use $module::{$($job),*};)*

        /// A job as it travels to the helper.
        #[derive(Serialize, Deserialize)]
        pub enum AnyJob {
            $($($job($job),)*)*
        }

        $($(impl From<$job> for AnyJob {
            fn from(job: $job) -> Self {
                Self::$job(job)
            }
        })*)*

        impl AnyJob {
            pub fn name(&self) -> &'static str {
                match self {
                    $($(Self::$job(_) => stringify!($job),)*)*
                }
            }

            pub fn is_probe(&self) -> bool {
                match self {
                    $($(Self::$job(_) => $job::IS_PROBE,)*)*
                }
            }

            pub(super) fn execute(self, io: JobIo<'_>) -> anyhow::Result<serde_json::Value> {
                match self {
                    $($(Self::$job(job) => execute(job, io),)*)*
                }
            }
        }
    };
}

register! {
    directories: [
        MakeDirectory,
        DeleteDirectory,
    ],
    inspect: [
        Ping,
        Resolve,
        AwaitMount,
        DiscoverMount,
        Probe,
        BatchProbe,
        Locate,
        FindMount,
    ],
    mounts: [
        PrepareRun,
        MountWithoutDaemon,
        MountFuse,
        MountForSidecar,
        ServeSidecarSocket,
        Unmount,
        MakeBinds,
        RemoveBinds,
        CleanUp,
    ],
    restart: [
        BlockTarget,
        ClearTarget,
        RaiseGuard,
        LiftGuard,
        FindHolders,
        PinFromConsumer,
        FindConsumers,
        RepairConsumer,
        ReviewRepair,
        FinishRestart,
    ],
    pause: [
        CopyConnection,
        FindWriter,
        Shield,
        Unshield,
        LeaveStage,
    ],
    resources: [
        SetLimits,
        EnforceCacheSize,
        MeasureCache,
        KeepOnlySetAside,
        ListSetAside,
        ExportSetAside,
        RemoveSetAside,
        UnpackRuntime,
        DeleteTree,
    ],
}
