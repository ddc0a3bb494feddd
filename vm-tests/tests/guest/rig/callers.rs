//! Processes that use a volume through a crash. See programs/caller.rs.

use super::*;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

const PROGRAM: &str = "/payload/caller";
const CGROUP: &str = "/sys/fs/cgroup/readers";
const KINDS: [&str; 9] = ["read", "pread", "direct", "mmap", "exe", "fstat", "list", "cwd", "path"];

/// A new file that takes a process's output.
fn output_of(command: &mut Command) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let path = format!("{}/output-{}", Node::SCRATCH, COUNT.fetch_add(1, SeqCst));
    let file = fs::File::create(&path).unwrap();
    command.stdout(file.try_clone().unwrap()).stderr(file);
    path
}

/// `prefix` is a command that runs its arguments, such as `nsenter` or `setpriv`.
fn command(prefix: &str, words: &str) -> Command {
    let mut command = Command::new("env");
    command.args(prefix.split_whitespace()).args(words.split_whitespace());
    command
}

/// A process that makes one call at a time.
pub struct Caller {
    process: Process,
    output: String,
    calls: usize,
}

impl Caller {
    /// Makes these calls, which must succeed.
    #[track_caller]
    pub fn after(calls: &[&str]) -> Self {
        Self::through("", calls)
    }

    #[track_caller]
    pub fn through(prefix: &str, calls: &[&str]) -> Self {
        let mut command = command(prefix, PROGRAM);
        let output = output_of(&mut command);
        let mut caller = Self { process: Process::spawn(command.stdin(Stdio::piped())), output, calls: 0 };
        for call in calls {
            let result = caller.call(call);
            assert!(result.starts_with("ok"), "{call}: {result}");
        }
        caller
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Returns `ok` with the result, or the error's name.
    #[track_caller]
    pub fn call(&mut self, call: &str) -> String {
        self.begin(call);
        self.result()
    }

    pub fn begin(&mut self, call: &str) {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{call}").unwrap();
        self.calls += 1;
    }

    /// Returns once the call waits for the mount.
    #[track_caller]
    pub fn begin_to_wait(&mut self, call: &str) {
        self.begin(call);
        wait_until(&format!("{call:?} to wait"), || {
            assert_eq!(self.last_result(), None, "{call}");
            let place = read(format!("/proc/{}/wchan", self.pid()));
            place != "0" && !place.contains("pipe")
        });
    }

    #[track_caller]
    pub fn result(&mut self) -> String {
        wait_for("a call to return", || self.last_result())
    }

    fn last_result(&self) -> Option<String> {
        let text = fs::read_to_string(&self.output).unwrap();
        text.split_inclusive('\n').nth(self.calls - 1)?.strip_suffix('\n').map(str::to_owned)
    }
}

/// Gives a store the files that `Readers` need.
pub fn fill_for_readers(store: &str) {
    ["sub/deep", "many"].iter().for_each(|folder| fs::create_dir_all(format!("{store}/{folder}")).unwrap());
    for (index, kind) in KINDS.iter().enumerate() {
        fs::write(format!("{store}/sub/{kind}"), noise(150_000 + index)).unwrap();
    }
    fs::write(format!("{store}/sub/deep/file"), "deep").unwrap();
    (0..60).for_each(|index| fs::write(format!("{store}/many/file-{index}"), "").unwrap());
    fs::copy(PROGRAM, format!("{store}/program")).unwrap();
}

/// Nine processes that each read in another way, and check every byte.
pub struct Readers(Vec<(&'static str, Process, String)>);

impl Readers {
    /// How many regular files they hold for good. The two that open by path may each hold one more.
    pub const FILES: u32 = 6;

    #[track_caller]
    pub fn begin(prefix: &str, volume: &str, store: &str) -> Self {
        let _ = fs::create_dir(CGROUP);
        let start = |kind| {
            let program = if kind == "exe" { format!("{volume}/program") } else { PROGRAM.to_owned() };
            let mut command = Command::new("sh");
            command.args([
                "-c",
                &format!("echo 0 > {CGROUP}/cgroup.procs; exec {prefix} {program} {kind} {volume} {store}"),
            ]);
            let output = output_of(&mut command);
            (kind, Process::spawn(&mut command), output)
        };
        let mut readers = Self(KINDS.map(start).into());
        readers.assert_advance();
        readers
    }

    /// Evicts their pages, so that the mapping and the executable are read again too. The kernel reports an error when
    /// it finds less to evict.
    pub fn evict(&self) {
        let _ = fs::write(format!("{CGROUP}/memory.reclaim"), "64M");
    }

    /// Holds them between two calls, until the result is dropped.
    pub fn freeze(&self) -> impl Drop + use<> {
        struct Frozen(Vec<u32>);
        impl Drop for Frozen {
            fn drop(&mut self) {
                self.0.iter().for_each(|pid| signal(*pid, Signal::CONT));
            }
        }
        let pids: Vec<u32> = self.0.iter().map(|(_, process, _)| process.pid()).collect();
        pids.iter().for_each(|pid| signal(*pid, Signal::STOP));
        wait_until("the readers to stop", || {
            pids.iter().all(|pid| field(&format!("/proc/{pid}/status"), "State:").starts_with('T'))
        });
        Frozen(pids)
    }

    /// Waits until each has made a whole new round.
    #[track_caller]
    pub fn assert_advance(&mut self) {
        self.evict();
        let rounds = |output: &String| fs::metadata(output).unwrap().len();
        let before: Vec<u64> = self.0.iter().map(|(.., output)| rounds(output)).collect();
        for ((kind, process, output), before) in self.0.iter_mut().zip(before) {
            wait_until(&format!("the reader {kind} to advance"), || {
                let text = read(&*output);
                assert!(process.is_running() && text.bytes().all(|byte| byte == b'.'), "{kind}: {text}");
                rounds(output) > before + 1
            });
        }
    }
}

impl Drop for Readers {
    fn drop(&mut self) {
        self.0.clear();
        remove_cgroup(CGROUP);
    }
}
