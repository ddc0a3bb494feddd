//! A volume for the test daemon (a target and its backing store), and a workload that writes to it.

use super::*;
use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::JoinHandle;

pub struct Volume {
    pub name: String,
    pub target: String,
    pub store: String,
    /// A file for the daemon to wait for. `open_gate` creates it.
    pub gate: String,
}

impl Node {
    /// Creates a volume whose store has one file, called `name`, that contains the volume's name.
    pub fn volume(&self, name: &str) -> Volume {
        let [target, store] = [Self::ROOT, Self::SCRATCH].map(|folder| format!("{folder}/{name}"));
        [&target, &store].iter().for_each(|folder| _ = fs::create_dir(folder));
        fs::write(format!("{store}/name"), name).unwrap();
        Volume { name: name.to_owned(), gate: format!("{store}.gate"), target, store }
    }

    #[track_caller]
    pub fn mount(&self, name: &str, options: &str, daemon_flags: &str) -> Volume {
        let volume = self.volume(name);
        self.cli(&volume.words(options, daemon_flags)).succeeds();
        volume
    }

    /// An empty directory under the mount root.
    pub fn directory(&self, name: &str) -> String {
        let path = format!("{}/{name}", Self::ROOT);
        fs::create_dir_all(&path).unwrap();
        path
    }

    /// Mounts a daemon whose later runs wait at the gate.
    pub fn mount_gated(&self, name: &str) -> Volume {
        self.volume(name).open_gate();
        let volume = self.mount(name, "", "--mount-after GATE");
        volume.close_gate();
        volume
    }

    /// Crashes a daemon from `mount_gated`, and returns while its target is bare.
    pub fn hold_in_restart(&self, volume: &Volume) {
        volume.tell("exit=1");
        wait_until("the next run", || {
            self.cli(&format!("logs {}", volume.name)).succeeds() == "starting\nstarting\n"
        });
        assert_eq!(mounts_at(&volume.target), []);
        assert_ne!(names(Self::GUARDS), [""; 0]);
    }

    /// Kills the daemon, and waits for the next run.
    #[track_caller]
    pub fn crash(&self, name: &str) -> v1::Unit {
        let run = self.unit(name).run;
        signal(self.pid(name), Signal::KILL);
        self.wait_ready(name, run + 1)
    }
}

impl Volume {
    /// The test daemon's command line. `GATE` in its flags stands for the gate.
    pub fn daemon(&self, flags: &str) -> String {
        format!("/payload/testfs {} {} {}", self.target, self.store, flags.replace("GATE", &self.gate))
    }

    /// The agent's command line that mounts this volume.
    pub fn words(&self, options: &str, daemon_flags: &str) -> String {
        format!("{} -- {}", self.mount_words(options), self.daemon(daemon_flags))
    }

    /// Like `words`, but the agent chooses the target. `options` must name a bind.
    pub fn shared_words(&self, options: &str, daemon_flags: &str) -> String {
        let daemon = self.daemon(daemon_flags).replacen(&self.target, "$(MOUNTWARDEN_TARGET)", 1);
        format!("mount {} --expand {options} -- {daemon}", self.name)
    }

    pub fn mount_words(&self, options: &str) -> String {
        format!("mount {} --target {} {options}", self.name, self.target)
    }

    pub fn spec(&self, daemon_flags: &str) -> v1::Spec {
        v1::Spec::program(self.daemon(daemon_flags).split_whitespace()).on(&self.target)
    }

    pub fn request(&self, daemon_flags: &str) -> v1::StartRequest {
        v1::StartRequest::new(&self.name, self.spec(daemon_flags))
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.target)
    }

    /// Triggers one of the faults in the test daemon's module `faults`.
    pub fn tell(&self, order: &str) {
        fs::metadata(self.path(&format!("!{order}"))).unwrap_err();
    }

    pub fn open_gate(&self) {
        fs::write(&self.gate, "").unwrap();
    }

    pub fn close_gate(&self) {
        fs::remove_file(&self.gate).unwrap();
    }

    #[track_caller]
    pub fn assert_works(&self) {
        assert_eq!(the_mount_at(&self.target).kind, "fuse.testfs");
        assert_eq!(read(self.path("name")), self.name);
    }

    /// Checks that the target has no mount, is empty, and can be removed.
    #[track_caller]
    pub fn assert_bare(&self) {
        assert_eq!(mounts_at(&self.target), []);
        fs::remove_dir(&self.target).unwrap();
        fs::create_dir(&self.target).unwrap();
    }
}

/// Writes numbered records through one open file, until it is finished.
pub struct Writer {
    written: Arc<AtomicU64>,
    done: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Writer {
    pub fn begin(path: &str) -> Self {
        let (mut file, written, done) =
            (File::create(path).unwrap(), Arc::<AtomicU64>::default(), Arc::<AtomicBool>::default());
        let (count, stop) = (Arc::clone(&written), Arc::clone(&done));
        let thread = std::thread::spawn(move || {
            while !stop.load(SeqCst) {
                file.write_all(format!("{}\n", count.load(SeqCst)).as_bytes()).unwrap();
                count.fetch_add(1, SeqCst);
                std::thread::sleep(Duration::from_millis(25));
            }
        });
        Self { written, done, thread }
    }

    #[track_caller]
    pub fn assert_advances(&self) {
        let before = self.written.load(SeqCst);
        wait_until("the writer to advance", || {
            assert!(!self.thread.is_finished(), "a write failed");
            self.written.load(SeqCst) > before + 3
        });
    }

    /// Checks that `stored` has every record.
    #[track_caller]
    pub fn finish(self, stored: &str) {
        self.done.store(true, SeqCst);
        self.thread.join().unwrap();
        let expected: Vec<String> = (0..self.written.load(SeqCst)).map(|number| number.to_string()).collect();
        assert_eq!(read(stored), expected.join("\n"));
    }
}
