//! kubelet's cgroups, as its cgroupfs driver and its systemd driver name them.

use crate::linux::cgroup::Cgroup;
use crate::unit::PodUid;

const USUAL: [&str; 2] = ["kubepods", "kubepods.slice"];

/// The places where kubelet may keep its pods.
#[derive(Clone)]
pub struct Kubepods(Vec<Cgroup>);

impl Kubepods {
    /// kubelet's `cgroupRoot` need not be `/`. The path of any cgroup inside a pod shows where the pods are.
    pub fn around(hints: impl Iterator<Item = Cgroup>) -> Self {
        let is_kubepods =
            |cgroup: &Cgroup| USUAL.contains(&cgroup.name()) || cgroup.name().ends_with("-kubepods.slice");
        let hinted = hints.filter_map(|hint| hint.ancestors().find(is_kubepods));
        Self(hinted.chain(USUAL.map(Cgroup::at)).collect())
    }

    pub fn find(&self) -> Option<Cgroup> {
        self.0.iter().find(|cgroup| cgroup.exists()).cloned()
    }

    /// kubelet does not tell a driver the pod's QoS class.
    pub fn find_pod(&self, uid: &PodUid) -> Option<Cgroup> {
        in_each_class(&self.find()?, uid).into_iter().find(Cgroup::exists)
    }
}

/// The `cpu.weight` that kubelet gives a pod. It maps cgroup v1's shares, 1024 a core, onto 1 to 10000.
pub fn pod_cpu_weight(millis: u64) -> u64 {
    let shares = (millis.saturating_mul(1024) / 1000).clamp(2, 262_144);
    1 + (shares - 2) * 9999 / 262_142
}

fn in_each_class(kubepods: &Cgroup, uid: &PodUid) -> [Cgroup; 3] {
    let pod = format!("pod{uid}");
    [kubepods.clone(), child(kubepods, "burstable"), child(kubepods, "besteffort")]
        .map(|class| child(&class, &pod))
}

/// A slice's name spells out its parents, joined by dashes.
fn child(parent: &Cgroup, name: &str) -> Cgroup {
    match parent.name().strip_suffix(".slice") {
        Some(parents) => parent.child(&format!("{parents}-{}.slice", name.replace('-', "_"))),
        None => parent.child(name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_are_found_under_a_cgroup_root_of_kubelets_own() {
        let uid = PodUid::parse("", "a-b").unwrap();
        let burstable =
            |own: &str| in_each_class(&Kubepods::around([Cgroup::at(own)].into_iter()).0[0], &uid)[1].clone();
        assert_eq!(burstable("/k/kubepods/besteffort/podx/c"), Cgroup::at("/k/kubepods/burstable/poda-b"));
        assert_eq!(burstable("/system.slice/agent.service"), Cgroup::at("/kubepods/burstable/poda-b"));
        assert_eq!(
            burstable("/k.slice/k-kubepods.slice/k-kubepods-podx.slice/c.scope"),
            Cgroup::at(
                "/k.slice/k-kubepods.slice/k-kubepods-burstable.slice/k-kubepods-burstable-poda_b.slice"
            )
        );
    }
}
