//! What an operator knows a unit by: its namespace, volumes and pods. A driver's name for it is often a hash.

use super::Labels;
use std::collections::BTreeSet;
use std::fmt;

/// How many names a table's cell or a log line has. A unit may serve thousands of pods.
const MAX_SHOWN: usize = 3;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Identity<'a> {
    pub namespace: Option<&'a str>,
    pub volumes: BTreeSet<&'a str>,
    pub pods: BTreeSet<&'a str>,
}

impl<'a> Identity<'a> {
    /// Each of `places` is the unit's target or a bind's, with its pod or else "". They come before the labels,
    /// which have the volume's ID and not its name, and only the pod that started the unit.
    pub fn of(labels: &'a Labels, places: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let label = |key: &str| labels.get(key).map(String::as_str).filter(|value| !value.is_empty());
        let mut identity = Self { namespace: label("namespace"), ..Self::default() };
        for (target, pod) in places {
            identity.volumes.extend(volume_at(target));
            identity.pods.extend(Some(pod).filter(|pod| !pod.is_empty()));
        }
        for (names, key) in [(&mut identity.volumes, "volume"), (&mut identity.pods, "pod")] {
            if names.is_empty() {
                names.extend(label(key));
            }
        }
        identity
    }

    /// The namespace, the volumes and the pods, each as a short text.
    pub fn texts(&self) -> [Option<String>; 3] {
        [self.namespace.map(str::to_owned), shorten(&self.volumes), shorten(&self.pods)]
    }
}

/// The known parts as the fields of a log line, each with a space before it.
impl fmt::Display for Identity<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = ["namespace", "volume", "pods"].into_iter().zip(self.texts());
        fields.try_for_each(|(key, text)| text.map_or(Ok(()), |text| write!(f, " {key}={text:?}")))
    }
}

/// kubelet names a target after the PersistentVolume, or after an inline volume's name in its pod.
pub fn volume_at(target: &str) -> Option<&str> {
    let (folder, volume) = target.strip_suffix("/mount")?.rsplit_once('/')?;
    folder.ends_with("/kubernetes.io~csi").then_some(volume)
}

fn shorten(names: &BTreeSet<&str>) -> Option<String> {
    let shown = names.iter().take(MAX_SHOWN).copied().collect::<Vec<_>>().join(",");
    match names.len() {
        0 => None,
        1..=MAX_SHOWN => Some(shown),
        count => Some(format!("{shown},+{}", count - MAX_SHOWN)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels() -> Labels {
        [("namespace", "blue"), ("volume", "id"), ("pod", "first")].map(|(k, v)| (k.into(), v.into())).into()
    }

    #[test]
    fn binds_name_the_volume_and_the_pods_and_labels_stand_in_for_them() {
        let target = "/k/pods/1/volumes/kubernetes.io~csi/photos/mount";
        assert_eq!(
            Identity::of(&labels(), ["e", "d", "c", "b", "a", "a"].map(|pod| (target, pod))).to_string(),
            r#" namespace="blue" volume="photos" pods="a,b,c,+2""#
        );
        assert_eq!(
            Identity::of(&labels(), [("/k/other/photos/mount", "")]).to_string(),
            r#" namespace="blue" volume="id" pods="first""#
        );
        assert_eq!(Identity::of(&Labels::new(), []).to_string(), "");
    }

    #[test]
    fn a_name_cannot_forge_a_field_or_a_line() {
        let shown = Identity::of(&Labels::new(), [("", "a\" owner=b\nc")]).to_string();
        assert_eq!(shown, r#" pods="a\" owner=b\nc""#);
    }
}
