//! Finds the unit that an operator means, for the commands that change nothing.

use super::text;
use mountwarden_api::{Client, v1};
use tonic::{Code, Status};

/// How many candidates an error lists.
const MAX_CANDIDATES: usize = 20;

/// Returns the unit, and the name by which this socket's calls take it.
pub async fn find(agent: &mut Client, wanted: &str) -> Result<(String, v1::Unit), Status> {
    let refusal = match get(agent, wanted).await {
        // A volume's name need not be valid as a unit's.
        Err(refusal) if matches!(refusal.code(), Code::NotFound | Code::InvalidArgument) => refusal,
        found => return found,
    };
    let owner = agent.info(v1::InfoRequest {}).await?.into_inner().owner;
    let all = v1::ListRequest { all_owners: true, omit_usage: true, ..Default::default() };
    let units = agent.list(all).await?.into_inner().units;
    match candidates(&units, &owner, wanted)[..] {
        [] => Err(refusal),
        [unit] => get(agent, &address(unit, &owner)).await,
        ref several => Err(ambiguous(wanted, several, &owner)),
    }
}

async fn get(agent: &mut Client, name: &str) -> Result<(String, v1::Unit), Status> {
    let reply = agent.get(v1::GetRequest { name: name.to_owned() }).await?;
    Ok((name.to_owned(), reply.into_inner().unit.unwrap_or_default()))
}

/// `owner` is the socket's.
fn address(unit: &v1::Unit, owner: &str) -> String {
    if unit.owner == owner { unit.name.clone() } else { format!("{}/{}", unit.owner, unit.name) }
}

/// The units of the volume with that name or ID, or else those with a name that begins so.
fn candidates<'a>(units: &'a [v1::Unit], owner: &str, wanted: &str) -> Vec<&'a v1::Unit> {
    let named = |fits: &dyn Fn(&str) -> bool| -> Vec<&'a v1::Unit> {
        let has_name = |unit: &&v1::Unit| {
            let id = unit.spec.as_ref().and_then(|spec| spec.labels.get("volume"));
            let mut volumes = text::identity(unit).volumes.into_iter().chain(id.map(String::as_str));
            volumes.any(fits) || fits(&address(unit, owner))
        };
        units.iter().filter(|_| !wanted.is_empty()).filter(has_name).collect()
    };
    let exact = named(&|name| name == wanted);
    if exact.is_empty() { named(&|name| name.starts_with(wanted)) } else { exact }
}

fn ambiguous(wanted: &str, units: &[&v1::Unit], owner: &str) -> Status {
    let line = |unit: &&v1::Unit| format!("\n  {}{}", address(unit, owner), text::identity(unit));
    let lines: String = units.iter().take(MAX_CANDIDATES).map(line).collect();
    let rest = if units.len() > MAX_CANDIDATES { "\n  ..." } else { "" };
    Status::invalid_argument(format!("{wanted:?} fits {} units; name one of them:{lines}{rest}", units.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unit(owner: &str, name: &str, volume: &str) -> v1::Unit {
        let target = format!("/k/pods/1/volumes/kubernetes.io~csi/{volume}/mount");
        v1::Unit {
            owner: owner.into(),
            name: name.into(),
            spec: Some(v1::Spec {
                labels: [("volume".into(), format!("id/{name}"))].into(),
                ..Default::default()
            }),
            binds: vec![v1::Bind { target, ..Default::default() }],
            ..Default::default()
        }
    }

    #[test]
    fn a_volumes_whole_name_comes_before_a_prefix() {
        let units =
            [unit("root", "s3-1a", "pv"), unit("root", "s3-1b", "pv-2"), unit("other", "nfs", "pv-3")];
        let found = |owner, wanted| {
            let names = candidates(&units, owner, wanted).into_iter().map(|unit| address(unit, owner));
            names.collect::<Vec<_>>().join(" ")
        };
        for (wanted, names) in [
            ("pv", "s3-1a"),
            ("pv-", "s3-1b other/nfs"),
            ("s3", "s3-1a s3-1b"),
            ("id/s3-1b", "s3-1b"),
            ("other/n", "other/nfs"),
            ("nfs", ""),
            ("1a", ""),
            ("", ""),
        ] {
            assert_eq!(found("root", wanted), names, "{wanted:?}");
        }
        assert_eq!(found("other", "n"), "nfs");
    }
}
