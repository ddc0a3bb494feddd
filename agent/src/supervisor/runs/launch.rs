//! Turns a unit's record into what the keeper needs to start one of the unit's programs.

use crate::keeper::launch::{Launch, ServiceLaunch};
use crate::keeper::runtime_root::RuntimeRoot;
use crate::layout::inside;
use crate::linux::cgroup::Cgroup;
use crate::supervisor::env::Env;
use crate::supervisor::record::Record;
use crate::supervisor::stores::SecretStore;
use crate::unit::{Limits, Placeholders, SECRETS_VARIABLE};
use anyhow::{Context, Result, anyhow};
use std::path::{Path, PathBuf};

pub fn build(
    env: &Env,
    record: &Record,
    argv: &[String],
    cgroup: &Cgroup,
    limits: &Limits,
) -> Result<Launch> {
    let program = record.spec.program().context("the unit has no program")?;
    let secrets = env.run_dir().secrets(record.id);
    let cache = program.cache.as_ref().map(|_| env.data_dir().cache(&record.key).files());
    let cache_size = program.cache.as_ref().and_then(|cache| cache.size);
    let as_seen = |on_host: &Path, in_runtime: &str| match record.runtime {
        Some(_) => PathBuf::from(in_runtime),
        None => on_host.to_owned(),
    };
    let text = |path: PathBuf| path.to_string_lossy().into_owned();
    let values = Placeholders {
        target: record.target.as_ref().map(|target| text(as_seen(target, inside::TARGET))),
        memory_limit: record.limits.memory_limit,
        cache: cache.as_ref().map(|cache| text(as_seen(cache, inside::CACHE))),
        cache_size,
        secrets: text(SecretStore::current_in(&as_seen(&secrets, inside::SECRETS))),
    };
    let expand = |text: &String| match program.expand {
        true => values.expand(text).map_err(|name| anyhow!("the placeholder {name} has no value")),
        false => Ok(text.clone()),
    };
    let variables = program.env.iter().map(|(name, value)| Ok((name.clone(), expand(value)?)));
    let secret_file = |key: &String| SecretStore::current_in(&secrets).join(key);
    let is_daemon = record.cgroup.as_ref() == Some(cgroup);
    Ok(Launch {
        argv: argv.iter().map(expand).collect::<Result<_>>()?,
        env: variables
            .chain([Ok((SECRETS_VARIABLE.to_owned(), values.secrets.clone()))])
            .collect::<Result<_>>()?,
        secret_env: program.secret_env.iter().map(|(name, key)| (name.clone(), secret_file(key))).collect(),
        bin: as_seen(&env.run_dir().bin(), inside::BIN),
        log: env.run_dir().log(record.id),
        open_files: limits.open_files_limit,
        oom_score_adj: limits.oom_score_adj(env.budget()),
        // With this capability a daemon could make itself immune to the OOM killer, and get others killed instead.
        // On ext4 it could also exceed its cache's quota.
        drop_sys_resource: limits.may_burst() || cache_size.is_some(),
        capabilities: program.capabilities.clone(),
        user: program.user,
        fuse: if is_daemon { record.mount_point().zip(program.fuse.clone()) } else { None },
        service: service_launch(record, is_daemon)?,
        runtime_root: record.runtime.as_ref().map(|digest| RuntimeRoot {
            root: env.data_dir().runtime(digest),
            cgroup: cgroup.folder(),
            bin: env.run_dir().bin(),
            secrets: secrets.clone(),
            stage: record.target.as_deref().and_then(Path::parent).map(Path::to_owned),
            cache,
            resolv_conf: program.resolv_conf.clone(),
        }),
    })
}

fn service_launch(record: &Record, is_daemon: bool) -> Result<Option<ServiceLaunch>> {
    let Some(service) = &record.spec.service else { return Ok(None) };
    let main_pid = match &record.cgroup {
        Some(daemon) if !is_daemon => daemon.pids()?.first().map(|pid| pid.as_raw_pid()),
        _ => None,
    };
    Ok(Some(ServiceLaunch { directory: service.directory.clone(), main_pid }))
}
