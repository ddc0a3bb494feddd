//! The agent's part of the cgroup tree: `<parent>/mountwarden`, which holds the budget, and under it
//! one cgroup for each run and one for the keeper.
//!
//! kubelet kills any child of `kubepods` whose name contains `pod`, so that level's name is fixed.

use crate::layout::UnitId;
use crate::linux::cgroup::Cgroup;
use crate::linux::limits;
use crate::unit::Limits;
use anyhow::Result;

const NAME: &str = "mountwarden";
/// With kubelet's cgroupfs driver, and with its systemd driver.
const KUBEPODS: [&str; 2] = ["kubepods", "kubepods.slice"];
const KEEPER_PREFIX: &str = "keeper-";
/// Far more than the keeper and its helpers use, so that they are the last to be paged out.
const KEEPER_MEMORY: u64 = 16 << 20;
const KEEPER_CPU_WEIGHT: u64 = 1000;

#[derive(Clone)]
pub struct Subtree {
    parent: Option<Cgroup>,
    pub budget: u64,
}

impl Subtree {
    pub fn new(parent: Option<Cgroup>, budget: u64) -> Self {
        Self { parent, budget }
    }

    /// Asked anew for each run, because at boot the agent is up before kubelet.
    pub fn locate(&self) -> Cgroup {
        let kubepods = || KUBEPODS.map(Cgroup::at).into_iter().find(Cgroup::exists);
        self.parent.clone().or_else(kubepods).unwrap_or_else(|| Cgroup::at("/")).child(NAME)
    }

    pub fn prepare(&self, subtree: &Cgroup) -> Result<()> {
        subtree.make_parent()?;
        limits::set_memory_limit(subtree, self.budget)
    }

    pub fn make_run(&self, cgroup: &Cgroup, limits: &Limits) -> Result<()> {
        cgroup.ancestors().nth(1).iter().try_for_each(|subtree| self.prepare(subtree))?;
        cgroup.make()?;
        limits::kill_whole_on_oom(cgroup)?;
        crate::helper::set_limits(cgroup, limits)
    }

    /// Always a new one: many kernels kill a child that is cloned out of a cgroup that was once killed.
    pub fn make_keeper(&self) -> Result<Cgroup> {
        let subtree = self.locate();
        self.prepare(&subtree)?;
        for old in subtree.children().iter().filter(|child| child.name().starts_with(KEEPER_PREFIX)) {
            // One in which a helper still hangs stays until the next time.
            let _ = old.remove();
        }
        let cgroup = subtree.child(&format!("{KEEPER_PREFIX}{}", UnitId::generate()));
        cgroup.make()?;
        limits::set_memory_request(&cgroup, KEEPER_MEMORY)?;
        limits::set_cpu_weight(&cgroup, KEEPER_CPU_WEIGHT)?;
        Ok(cgroup)
    }
}
