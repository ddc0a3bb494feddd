//! `mountwarden top`: each unit's memory use, and its CPU use between two samples.

use super::arguments::Output;
use super::{json, text};
use crate::unit::quantity::show_millis;
use anyhow::Result;
use mountwarden_api::{Client, v1};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// A unit, its usage, and its CPU use in thousandths of a core.
type Sample<'a> = (&'a v1::Unit, &'a v1::Usage, u64);

pub async fn run(mut agent: Client, interval: Duration, once: bool, output: Output) -> Result<()> {
    let live = !once && output == Output::Text && std::io::stdout().is_terminal();
    let mut sample = async || {
        anyhow::Ok((
            agent.list(v1::ListRequest { all_owners: true, ..Default::default() }).await?.into_inner().units,
            Instant::now(),
        ))
    };
    let (mut before, mut then) = sample().await?;
    loop {
        tokio::time::sleep(interval.max(Duration::from_millis(100))).await;
        let (units, now) = sample().await?;
        let mut rows: Vec<Sample<'_>> = units
            .iter()
            .filter_map(|unit| {
                let usage = unit.usage.as_ref()?;
                let earlier = before
                    .iter()
                    .find(|earlier| earlier.cgroup == unit.cgroup)
                    .and_then(|earlier| earlier.usage.as_ref());
                let micros = usage.cpu_micros.saturating_sub(earlier.map_or(0, |earlier| earlier.cpu_micros));
                Some((unit, usage, (u128::from(micros) / (now - then).as_millis().max(1)).try_into().ok()?))
            })
            .collect();
        rows.sort_by_key(|(_, usage, cpu)| std::cmp::Reverse((*cpu, usage.memory_bytes)));

        let object = |(unit, _, cpu): &Sample<'_>| {
            let mut object = json::unit(unit);
            object["usage"]["cpu_millis"] = (*cpu).into();
            object
        };
        let table = || text::with_subjects(["CPU", "MEMORY", "TASKS"], rows.iter().map(row));
        output.print(
            || if live { CLEAR_SCREEN.to_owned() + &table() } else { table() },
            || rows.iter().map(object).collect(),
        )?;
        if !live {
            return Ok(());
        }
        (before, then) = (units, now);
    }
}

fn row<'a>(&(unit, usage, cpu): &Sample<'a>) -> (text::Subject<'a>, [Option<String>; 3]) {
    let limit = unit.resources.and_then(|limits| limits.cpu_limit_millis).map_or("-".to_owned(), show_millis);
    let cells = [Some(format!("{cpu}m/{limit}")), text::memory(unit), Some(usage.tasks.to_string())];
    (text::Subject::of(unit), cells)
}
