//! A consumer: a process in its own mount namespace, which holds volumes as a container does.

use super::*;
use std::io::{BufRead, BufReader};

pub struct Container(Process);

impl Container {
    /// See programs/container.rs for the syntax of a volume.
    pub fn with(volumes: &[String]) -> Self {
        Self::run(Command::new("/payload/container").args(volumes))
    }

    /// A shell that has run `script` in a private copy of the host's mounts. `flags` are for `unshare`.
    pub fn after(flags: &str, script: &str) -> Self {
        let script = format!("{script}; echo ready; read line");
        Self::run(
            Command::new("unshare")
                .arg("--mount")
                .args(flags.split_whitespace())
                .args(["sh", "-ec", &script]),
        )
    }

    fn run(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        Self(process)
    }

    /// A container that has `source` at /data, with default propagation.
    pub fn of(source: &str) -> Self {
        Self::with(&[format!("{source}:/data")])
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Translates a path in the container to a path that the test can open.
    pub fn path(&self, path: &str) -> String {
        format!("/proc/{}/root{path}", self.pid())
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        read(self.path(path))
    }

    pub fn mounts(&self) -> Vec<Mount> {
        mounts_of(&self.pid().to_string())
    }

    #[track_caller]
    pub fn mount_at(&self, point: &str) -> Mount {
        let [mount] = &self.mounts().into_iter().filter(|mount| mount.point == point).collect::<Vec<_>>()[..]
        else {
            panic!("not one mount at {point}: {:#?}", self.mounts())
        };
        mount.clone()
    }
}
