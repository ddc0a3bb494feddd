//! The agent's part of the cgroup tree: `<parent>/mountwarden`, which holds the budget, and under it
//! one cgroup for each run and one for the keeper. A pod's units are in `<pod>/mountwarden` instead.
//!
//! kubelet kills any child of `kubepods` whose name contains `pod`, so the middle level has a fixed name. That level
//! also keeps the limits in force under systemd, which cannot disable a controller that a child cgroup has enabled.

use super::kubepods::{Kubepods, pod_cpu_weight};
use crate::layout::{CGROUP, UnitId};
use crate::linux::cgroup::Cgroup;
use crate::linux::{files, limits};
use crate::unit::{Code, Limits, PodUid, Refusal};
use anyhow::{Result, ensure};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const KEEPER_PREFIX: &str = "keeper-";
/// Far more than the keeper and its helpers use, so that they are the last to be paged out.
const KEEPER_MEMORY: u64 = 16 << 20;
const KEEPER_CPU_WEIGHT: u64 = 1000;
/// The keeper mounts and probes even when no unit requests CPU.
const MIN_CPU_REQUEST: u64 = 100;

#[derive(Clone)]
pub struct CgroupTree {
    parent: Option<Cgroup>,
    kubepods: Kubepods,
    budget: u64,
    cpu_request: Arc<AtomicU64>,
}

impl CgroupTree {
    pub fn new(parent: Option<Cgroup>, budget: u64) -> Self {
        let hints = parent.clone().into_iter().chain(Cgroup::of(rustix::process::getpid()).ok().flatten());
        Self { kubepods: Kubepods::around(hints), parent, budget, cpu_request: Arc::default() }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// The parent is looked up for each run, because at boot the agent starts before kubelet.
    pub fn locate(&self) -> Cgroup {
        self.parent.clone().or_else(|| self.kubepods.find()).unwrap_or_else(|| Cgroup::at("/")).child(CGROUP)
    }

    /// Every cgroup that `locate` may have returned since the boot.
    pub fn all_locations(&self) -> [Cgroup; 2] {
        [self.locate(), self.parent.clone().unwrap_or_else(|| Cgroup::at("/")).child(CGROUP)]
    }

    pub fn find_pod(&self, uid: &PodUid) -> Result<Cgroup, Refusal> {
        self.kubepods.find_pod(uid).ok_or_else(|| {
            Code::FailedPrecondition.because(format!(
                "spec.pod_uid: kubelet has no cgroup for the pod {uid}; give the UID of a pod that is on this node"
            ))
        })
    }

    pub fn locate_run(&self, pod: Option<&Cgroup>, unit: UnitId, run: u32) -> Cgroup {
        pod.map_or_else(|| self.locate(), |pod| pod.child(CGROUP)).child(&format!("{unit}-{run}"))
    }

    pub fn prepare(&self, subtree: &Cgroup) -> Result<()> {
        subtree.make_parent()?;
        self.weigh(subtree)?;
        limits::set_memory_limit(subtree, self.budget)
    }

    /// Prepares a subtree that is new, or that another program has changed.
    fn mend(&self, subtree: &Cgroup) -> Result<()> {
        if limits::has_memory_limit(subtree, self.budget) {
            subtree.make_parent()
        } else {
            self.prepare(subtree)
        }
    }

    /// Makes the subtree weigh as much as a pod that requests `millis`.
    pub fn set_cpu_request(&self, millis: u64) {
        if self.cpu_request.swap(millis, Relaxed) != millis {
            // The subtree may not exist yet. `prepare` then weighs it, and reports a failure.
            let _ = self.weigh(&self.locate());
        }
    }

    fn weigh(&self, subtree: &Cgroup) -> Result<()> {
        limits::set_cpu_weight(subtree, pod_cpu_weight(self.cpu_request.load(Relaxed).max(MIN_CPU_REQUEST)))
    }

    pub fn make_run(&self, pod: Option<&Cgroup>, cgroup: &Cgroup, limits: &Limits) -> Result<()> {
        match pod {
            Some(pod) => {
                ensure!(pod.exists(), "its pod has left the node");
                pod.child(CGROUP).make_parent()?;
            }
            None => cgroup.ancestors().nth(1).iter().try_for_each(|subtree| self.mend(subtree))?,
        }
        cgroup.make()?;
        limits::kill_whole_on_oom(cgroup)?;
        limits::set_all(cgroup, limits)
    }

    pub fn remove_run(&self, pod: Option<&Cgroup>, cgroup: &Cgroup) -> Result<()> {
        cgroup.remove()?;
        if let Some(pod) = pod {
            // The kernel refuses while the pod has another run.
            let _ = files::remove_folder(&pod.child(CGROUP).folder());
        }
        Ok(())
    }

    /// A keeper's cgroup in which a helper still hangs stays until the next call.
    pub fn remove_old_keepers(&self) {
        let children = files::list(&self.locate().folder());
        let keepers = children.iter().filter(|child| files::name(child).starts_with(KEEPER_PREFIX));
        keepers.for_each(|keeper| _ = files::remove_folder(keeper));
    }

    /// Each keeper gets a new cgroup: many kernels kill a child that is cloned out of a cgroup that was once killed.
    pub fn make_keeper(&self) -> Result<Cgroup> {
        let subtree = self.locate();
        self.prepare(&subtree)?;
        self.remove_old_keepers();
        let cgroup = subtree.child(&format!("{KEEPER_PREFIX}{}", UnitId::generate()));
        cgroup.make()?;
        limits::set_memory_request(&cgroup, KEEPER_MEMORY)?;
        limits::set_cpu_weight(&cgroup, KEEPER_CPU_WEIGHT)?;
        Ok(cgroup)
    }
}
