//! Turns a unit's record into what the keeper needs to start one of its programs.

use super::{Node, Record, secrets};
use crate::keeper::launch::Launch;
use crate::keeper::runtime_root::RuntimeRoot;
use crate::layout::inside;
use crate::linux::cgroup::Cgroup;
use crate::unit::{Limits, Placeholders, SECRETS_VARIABLE};
use anyhow::{Context, Result, anyhow};
use std::path::{Path, PathBuf};

impl Node {
    pub(super) fn launch(
        &self,
        record: &Record,
        argv: &[String],
        cgroup: &Cgroup,
        limits: &Limits,
    ) -> Result<Launch> {
        let program = record.spec.program().context("the unit has no program")?;
        let secrets = self.secrets(record.id).0;
        let cache = program.cache.as_ref().map(|_| self.data_dir.cache(&record.key).files());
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
            secrets: text(as_seen(&secrets, inside::SECRETS).join(secrets::CURRENT)),
        };
        let expand = |text: &String| match program.expand {
            true => values.expand(text).map_err(|name| anyhow!("the placeholder {name} has no value")),
            false => Ok(text.clone()),
        };
        let env = program.env.iter().map(|(name, value)| Ok((name.clone(), expand(value)?)));
        let is_daemon = record.cgroup.as_ref() == Some(cgroup);
        let service = record.spec.service.as_ref();
        let run = service.and(record.cgroup.as_ref()).filter(|_| !is_daemon);
        let main = run.map(Cgroup::pids).transpose()?.and_then(|pids| pids.first().copied());
        let secret_file = |key: &String| secrets.join(secrets::CURRENT).join(key);
        Ok(Launch {
            argv: argv.iter().map(expand).collect::<Result<_>>()?,
            env: env
                .chain([Ok((SECRETS_VARIABLE.to_owned(), values.secrets.clone()))])
                .chain(main.map(|pid| Ok(("MAINPID".to_owned(), pid.as_raw_pid().to_string()))))
                .collect::<Result<_>>()?,
            secret_env: program
                .secret_env
                .iter()
                .map(|(name, key)| (name.clone(), secret_file(key)))
                .collect(),
            bin: as_seen(&self.run_dir.bin(), inside::BIN),
            log: self.run_dir.log(record.id),
            open_files: limits.open_files_limit,
            oom_score_adj: limits.oom_score_adj(self.budget()),
            // Immune to the OOM killer, it could use up the budget and leave the kernel only others to kill.
            // On ext4 the same capability would lift its cache's quota.
            drop_sys_resource: limits.may_burst() || cache_size.is_some(),
            capabilities: program.capabilities.clone(),
            user: program.user,
            fuse: record.target.clone().zip(program.fuse.clone()).filter(|_| is_daemon),
            directory: service.and_then(|service| service.directory.clone()).unwrap_or_else(|| "/".into()),
            is_service: service.is_some(),
            runtime_root: record.runtime.as_ref().map(|digest| RuntimeRoot {
                root: self.data_dir.runtime(digest),
                cgroup: cgroup.folder(),
                bin: self.run_dir.bin(),
                secrets: secrets.clone(),
                stage: record.target.as_deref().and_then(Path::parent).map(Path::to_owned),
                cache,
                resolv_conf: program.resolv_conf.clone(),
            }),
        })
    }
}
