//! The agent under test. It uses its default folders, which are cleared when the test ends.

use super::*;
use mountwarden_api::Client;
use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

pub const AGENT: &str = "/payload/mountwarden";

pub struct Node {
    pub flags: Vec<String>,
    pub supervisor: Option<Process>,
    pub runtime: tokio::runtime::Runtime,
    /// False if a cluster or a host runs the agent, and the test only calls it.
    is_own: bool,
    _watchdog: mpsc::Sender<()>,
}

/// A command that has ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn succeeds(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds()).unwrap()
    }

    /// The command line's exit status is the call's gRPC code.
    #[track_caller]
    pub fn fails(self, code: Code) -> String {
        assert_eq!(self.code, Some(code as i32), "{self:#?}");
        self.stderr
    }
}

impl Node {
    pub const ROOT: &str = "/var/lib/kubelet";
    pub const SCRATCH: &str = "/var/scratch";
    pub const STATE: &str = "/run/mountwarden/state";
    pub const SUBTREE: &str = "/sys/fs/cgroup/mountwarden";
    /// The journal of guards. The agent creates this folder for the first guard.
    pub const GUARDS: &str = "/var/lib/mountwarden/guards";
    pub const LOG: &str = "/var/scratch/agent.log";

    pub fn new() -> Self {
        Self::with("")
    }

    pub fn with(flags: &str) -> Self {
        let mut node = Self::stopped(flags);
        node.serve();
        node
    }

    /// A node whose agent has not been started.
    pub fn stopped(flags: &str) -> Self {
        Self::prepare(flags, true)
    }

    pub fn of_host() -> Self {
        Self::prepare("", false)
    }

    fn prepare(flags: &str, is_own: bool) -> Self {
        assert!(
            std::env::var_os("MOUNTWARDEN_GUEST").is_some(),
            "these tests change the machine's mounts and cgroups; run them with vm-tests/run"
        );
        [Self::ROOT, Self::SCRATCH].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self {
            flags: flags.split_whitespace().map(str::to_owned).collect(),
            supervisor: None,
            runtime,
            is_own,
            _watchdog: watchdog(PATIENCE * if is_own { 5 } else { 15 }),
        }
    }

    /// Sets the watchdog's timeout, for a test that takes longer than the others.
    pub fn watch_for(&mut self, time: Duration) {
        self._watchdog = watchdog(time);
    }

    pub fn serve(&mut self) {
        self.serve_by(&mut Command::new(AGENT));
    }

    /// Appends `serve` and the flags to a command that ends with the agent's path.
    pub fn serve_by(&mut self, command: &mut Command) {
        let log = File::options().create(true).append(true).open(Self::LOG).unwrap();
        let mut supervisor = Process::spawn(command.arg("serve").args(&self.flags).stderr(log));
        wait_until("the agent's socket", || {
            assert!(supervisor.is_running(), "the agent ended: {}", read(Self::LOG));
            UnixStream::connect(mountwarden_api::DEFAULT_SOCKET).is_ok()
        });
        self.supervisor = Some(supervisor);
    }

    pub fn supervisor_pid(&self) -> u32 {
        self.supervisor.as_ref().unwrap().pid()
    }

    pub fn end_supervisor(&mut self, with: Signal) {
        let mut supervisor = self.supervisor.take().unwrap();
        signal(supervisor.pid(), with);
        supervisor.0.wait().unwrap();
    }

    /// Kills the supervisor, the keeper and every helper.
    pub fn kill_agent(&mut self) {
        self.supervisor = None;
        self.keeper_cgroups().iter().for_each(|cgroup| kill_cgroup(cgroup));
    }

    fn cgroups(&self, of_keeper: bool) -> Vec<String> {
        let subtrees =
            ["", "/kubepods", "/kubepods.slice"].map(|parent| format!("/sys/fs/cgroup{parent}/mountwarden"));
        let children = subtrees.iter().flat_map(|subtree| {
            names_if_any(subtree).into_iter().map(move |name| format!("{subtree}/{name}"))
        });
        children
            .filter(|path| exists(&format!("{path}/cgroup.procs")) && path.contains("/keeper-") == of_keeper)
            .collect()
    }

    pub fn keeper_cgroups(&self) -> Vec<String> {
        self.cgroups(true)
    }

    pub fn run_cgroups(&self) -> Vec<String> {
        self.cgroups(false)
    }

    /// The keeper and its helpers.
    pub fn keeper_family(&self) -> Vec<u32> {
        self.keeper_cgroups().iter().flat_map(|cgroup| members(cgroup)).collect()
    }

    /// The keeper differs from its helpers in that it leads its own session.
    pub fn keeper_pid(&self) -> u32 {
        let leads = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/status"))
                .is_ok_and(|text| text.replace('\n', "\t").contains(&format!("NSsid:\t{pid}\t")))
        };
        wait_for("the keeper", || self.keeper_family().into_iter().find(leads))
    }

    pub fn helpers(&self) -> Vec<u32> {
        let keeper = self.keeper_pid();
        self.keeper_family().into_iter().filter(|pid| *pid != keeper).collect()
    }

    /// Counts all helpers but one idle prober.
    pub fn helpers_at_work(&self) -> usize {
        const RECVMSG: &str = "47 ";
        let is_idle = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/syscall")).is_ok_and(|call| call.starts_with(RECVMSG))
        };
        let helpers = self.helpers();
        helpers.len() - usize::from(helpers.iter().any(is_idle))
    }

    /// Makes the next probe need a fork.
    pub fn kill_helpers(&self) {
        self.helpers().into_iter().for_each(|pid| signal(pid, Signal::KILL));
    }

    /// The PSS of the supervisor, and of the keeper with its prober. Another helper would share their pages.
    pub fn pss_kibibytes(&self) -> [u64; 2] {
        let size = |pid| number(&format!("/proc/{pid}/smaps_rollup"), "Pss:");
        wait_until("a moment with no helper at work", || self.helpers_at_work() == 0);
        [size(self.supervisor_pid()), self.keeper_family().into_iter().map(size).sum()]
    }

    /// Builds an agent command. `words` is split at spaces, so no argument may contain one.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(AGENT);
        command.args(words.split_whitespace());
        command
    }

    pub fn cli(&self, words: &str) -> Ran {
        Ran::of(&mut self.command(words))
    }

    pub fn begin(&self, words: &str) -> Process {
        Process::capture(&mut self.command(words))
    }

    /// Runs a command against the socket of an owner in the policy.
    pub fn cli_as(&self, owner: &str, words: &str) -> Ran {
        self.cli(&format!("--socket /run/mountwarden/owners/{owner}/v1.sock {words}"))
    }

    /// Discards everything that a reboot would lose, and starts the agent again.
    pub fn reboot(&mut self) {
        self.kill_agent();
        kill_cgroup(Self::SUBTREE);
        remove_cgroup(Self::SUBTREE);
        unmount_all_under(&["/run/mountwarden", &format!("{}/", Self::ROOT)]);
        fs::remove_dir_all("/run/mountwarden").unwrap();
        self.serve();
    }

    /// Runs `words -- sh -c script`.
    pub fn script(&self, words: &str, script: &str) -> Ran {
        Ran::of(self.command(words).args(["--", "sh", "-c", script]))
    }

    pub fn client(&self) -> Client {
        let _entered = self.runtime.enter();
        mountwarden_api::connect(mountwarden_api::DEFAULT_SOCKET)
    }

    pub fn call<T>(
        &self,
        call: impl Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    ) -> Result<T, tonic::Status> {
        self.runtime
            .block_on(async { tokio::time::timeout(PATIENCE, call).await })
            .expect("the call hangs")
            .map(tonic::Response::into_inner)
    }

    pub fn start(&self, request: v1::StartRequest) -> Result<v1::Unit, tonic::Status> {
        self.call(self.client().start(request)).map(|reply| reply.unit.unwrap())
    }

    pub fn find(&self, name: &str) -> Option<v1::Unit> {
        match self.call(self.client().get(v1::GetRequest { name: name.into() })) {
            Err(status) if status.code() == Code::NotFound => None,
            reply => reply.unwrap().unit,
        }
    }

    #[track_caller]
    pub fn unit(&self, name: &str) -> v1::Unit {
        self.find(name).unwrap_or_else(|| panic!("there is no unit {name}"))
    }

    #[track_caller]
    pub fn wait(&self, name: &str, what: &str, condition: impl Fn(&v1::Unit) -> bool) -> v1::Unit {
        wait_for(&format!("{name} {what}"), || self.find(name).filter(&condition))
    }

    #[track_caller]
    pub fn wait_state(&self, name: &str, state: v1::State) -> v1::Unit {
        self.wait(name, state.as_str_name(), |unit| unit.state() == state)
    }

    #[track_caller]
    pub fn wait_ready(&self, name: &str, run: u32) -> v1::Unit {
        self.wait(name, &format!("ready in run {run}"), |unit| {
            unit.state() == v1::State::Ready && unit.run >= run
        })
    }

    /// The unit's only process.
    #[track_caller]
    pub fn pid(&self, name: &str) -> u32 {
        let cgroup = format!("/sys/fs/cgroup{}", self.unit(name).cgroup);
        wait_for("one process", || Some(members(&cgroup)).filter(|pids| pids.len() == 1))[0]
    }

    /// Returns `clean` or `forced`, and the message.
    #[track_caller]
    pub fn stop(&self, words: &str) -> (String, String) {
        let result = self.cli(&format!("stop {words} -o json")).json();
        (
            result["outcome"].as_str().unwrap().to_owned(),
            result["message"].as_str().unwrap_or_default().to_owned(),
        )
    }

    #[track_caller]
    pub fn stop_cleanly(&self, name: &str) {
        assert_eq!(self.stop(name), ("clean".to_owned(), String::new()));
    }

    /// Checks that no mount, cgroup, pin or guard of any unit is left.
    #[track_caller]
    pub fn assert_nothing_runs(&self) {
        let is_units = |mount: &Mount| {
            mount.point.starts_with(Self::ROOT)
                || ["/pins/", "/stages/"].iter().any(|part| mount.point.contains(part))
        };
        assert_eq!(mounts().into_iter().filter(is_units).collect::<Vec<_>>(), []);
        assert_eq!(self.run_cgroups(), [""; 0]);
        for folder in ["runs", "stand-ins", "tmpfs/pins"] {
            assert_eq!(names(&format!("{}/{folder}", Self::STATE)), [""; 0], "in {folder}");
        }
        assert_eq!(names_if_any(Self::GUARDS), [""; 0]);
    }

    /// Also checks that no record, log or helper is left.
    #[track_caller]
    pub fn assert_empty(&self) {
        self.assert_nothing_runs();
        for folder in ["units", "tmpfs/logs", "secrets", "stages"] {
            assert_eq!(names(&format!("{}/{folder}", Self::STATE)), [""; 0], "in {folder}");
        }
        wait_until("the helpers to end", || self.keeper_family().len() == 1);
    }
}

/// A test that hangs on a mount cannot fail by itself, so the watchdog ends the whole run.
fn watchdog(patience: Duration) -> mpsc::Sender<()> {
    let (test, (alive, ended)) = (std::thread::current(), mpsc::channel());
    std::thread::spawn(move || {
        if ended.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) {
            let _ = writeln!(std::io::stderr(), "{:?} hangs\n{}", test.name(), end_of_log());
            std::process::abort();
        }
    });
    alive
}

fn end_of_log() -> String {
    let log = fs::read_to_string(Node::LOG).unwrap_or_default();
    let lines: Vec<&str> = log.lines().collect();
    format!("the end of the agent's log:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"))
}

impl Drop for Node {
    fn drop(&mut self) {
        if !self.is_own {
            return;
        }
        if std::thread::panicking() {
            println!("{}", end_of_log());
        }
        self.supervisor = None;
        for cgroup in
            ["mountwarden", "kubepods", "kubepods.slice"].map(|name| format!("/sys/fs/cgroup/{name}"))
        {
            kill_cgroup(&cgroup);
            remove_cgroup(&cgroup);
        }
        let folders = [Self::ROOT, Self::SCRATCH, "/run/mountwarden", "/var/lib/mountwarden"];
        unmount_all_under(&folders);
        if fs::remove_dir_all(Self::ROOT).is_err() && exists("/bin/sh") {
            sh(&format!("chattr -Rf -i {} || true", Self::ROOT));
        }
        folders.iter().for_each(|folder| _ = fs::remove_dir_all(folder));
    }
}
