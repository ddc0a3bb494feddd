//! Starts and ends units in every way, while the supervisor, the keeper and daemons are killed at random.

use crate::rig::*;
use mountwarden_api::Client;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use tokio::runtime::Handle;

const WORKERS: u64 = 3;
/// After this time, the remaining cycles are skipped and the test fails.
const TIME_LIMIT: Duration = Duration::from_secs(45 * 60);
/// How much the heap may still grow late in the run, in KiB.
const SLACK: u64 = 256;

fn setting(name: &str) -> u64 {
    std::env::var(name).unwrap().parse().unwrap()
}

/// The same seed gives each cycle the same kind. The timing of the kills still depends on the scheduler.
fn draw(step: u64, bound: u64) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new().hash_one((setting("MOUNTWARDEN_SEED"), step, bound)) % bound
}

struct Worker {
    volume: Volume,
    /// Whether the unit's daemon was killed in this cycle.
    was_hit: Mutex<bool>,
    /// Starts whose outcome is not the expected one for their kind. A kill can cause that.
    surprises: AtomicU64,
    /// Runs that the agent reported as out of memory.
    ooms: AtomicU64,
    /// Readers that outlasted a crash. A kill of the keeper may break one.
    kept_readers: AtomicU64,
    client: Client,
    runtime: Handle,
}

impl Worker {
    /// Retries a call, as kubelet does, until the agent itself gives a final answer.
    fn insist<T>(
        &self,
        call: impl AsyncFn(Client) -> Result<tonic::Response<T>, tonic::Status>,
    ) -> Result<T, tonic::Status> {
        let is_passing = |status: &tonic::Status| {
            std::error::Error::source(status).is_some()
                || matches!(status.code(), Code::Unavailable | Code::Aborted | Code::Cancelled)
        };
        let attempt = || self.runtime.block_on(call(self.client.clone())).map(tonic::Response::into_inner);
        wait_for("an answer", || Some(attempt()).filter(|result| !result.as_ref().is_err_and(is_passing)))
    }

    fn start(&self, spec: v1::Spec) -> Result<v1::StartResponse, tonic::Status> {
        self.insist(async |mut client| {
            client.start(v1::StartRequest::new(&self.volume.name, spec.clone())).await
        })
    }

    fn unit(&self) -> Option<v1::Unit> {
        self.insist(async |mut client| client.get(v1::GetRequest { name: self.volume.name.clone() }).await)
            .ok()?
            .unit
    }

    /// Returns whether a write was acknowledged and checked.
    fn cycle(&self, number: u64) -> bool {
        let (volume, kind, data) =
            (&self.volume, draw(number, 6), noise(1000 + usize::try_from(draw(number, 50_000)).unwrap()));
        let cache = format!("{}.cache", volume.store);
        fs::create_dir_all(&cache).unwrap();
        *self.was_hit.lock().unwrap() = false;
        let limited = Some(v1::Resources { memory_limit_bytes: Some(8 << 20), ..Default::default() });
        let spec = match kind {
            0 => volume.spec(&format!("--cache {cache}")),
            1 => v1::Spec::program(["/no/such/program"]).on(&volume.target),
            2 => volume.spec(""),
            3 => v1::Spec {
                start_timeout: Duration::from_millis(200).try_into().ok(),
                ..volume.spec("--mount-after GATE")
            },
            4 => v1::Spec { resources: limited, ..volume.spec("") },
            _ => v1::Spec::program(
                format!("setsid --fork {}", volume.daemon(&format!("--fork --cache {cache}"))).split(' '),
            )
            .on(&volume.target),
        };
        let keep_open_files = seconds(20).filter(|_| draw(number, 7) < 4);
        let spec =
            v1::Spec { restart: Some(v1::RestartPolicy { keep_open_files, ..Default::default() }), ..spec };
        let (expected, found) = (
            [Code::Ok, Code::FailedPrecondition, Code::Ok, Code::DeadlineExceeded, Code::Ok, Code::Ok],
            self.start(spec),
        );
        let (is_up, code) = (found.is_ok(), found.map_or_else(|status| status.code(), |_| Code::Ok));
        assert!(!is_up || ![1, 3].contains(&kind), "cycle {number} cannot have started");
        self.surprises.fetch_add((code != expected[usize::try_from(kind).unwrap()]).into(), SeqCst);
        let (file, source) = (volume.path("file"), format!("{}.data", volume.store));
        fs::write(&source, &data).unwrap();
        let is_written = is_up && Ran::of(Command::new("cp").args([&source, &file])).code == Some(0);
        assert!(is_written == is_up || *self.was_hit.lock().unwrap(), "cycle {number}: a write failed");
        if is_written && [2, 4].contains(&kind) {
            let mut reader = Caller::after(&[]);
            let is_open = reader.call(&format!("open {}", volume.path("name"))) == "ok";
            reader.call(&format!("stat {}", volume.path(if kind == 2 { "!exit=1" } else { "!eat" })));
            let unit = wait_for("the next run", || {
                self.unit().filter(|unit| unit.run > 1 && unit.state() == v1::State::Ready)
            });
            self.ooms.fetch_add((unit.last_ending.unwrap().reason() == v1::Reason::Oom).into(), SeqCst);
            let result = if is_open { reader.call("read") } else { "ENOTCONN".to_owned() };
            let is_kept = result == format!("ok {}", volume.name);
            assert!(
                is_kept || ["ENOTCONN", "ECONNABORTED"].contains(&&*result),
                "cycle {number}: a reader got {result}"
            );
            self.kept_readers.fetch_add(is_kept.into(), SeqCst);
        }
        self.insist(async |mut client| {
            client.stop(v1::StopRequest { name: volume.name.clone(), grace: None }).await
        })
        .unwrap();

        let (stored, is_checked) =
            (format!("{}/file", volume.store), is_written && !*self.was_hit.lock().unwrap());
        assert!(
            !is_checked || fs::read(&stored).is_ok_and(|found| found == data),
            "cycle {number}, of kind {kind}, lost a write"
        );
        [stored, format!("{cache}/file")].iter().for_each(|file| _ = fs::remove_file(file));
        // Removing the target fails if it has a stray write, a mount or a guard.
        fs::remove_dir(&volume.target)
            .unwrap_or_else(|error| panic!("cycle {number}, of kind {kind}: {error}"));
        fs::create_dir(&volume.target).unwrap();
        is_checked
    }

    fn kill_daemon(&self) {
        let mut was_hit = self.was_hit.lock().unwrap();
        if let Some(unit) = self.unit().filter(|unit| unit.state() == v1::State::Ready) {
            *was_hit = true;
            let pids = members(&format!("/sys/fs/cgroup{}", unit.cgroup)).into_iter();
            pids.filter_map(|pid| rustix::process::Pid::from_raw(pid.try_into().ok()?))
                .for_each(|pid| _ = rustix::process::kill_process(pid, Signal::KILL));
        }
    }
}

/// Lists everything that must be unchanged after the cycles.
fn census(node: &Node) -> Vec<(&'static str, String)> {
    let agent = [node.supervisor_pid(), node.keeper_pid()];
    // A supervisor has a pidfd of the keeper only if it has started that keeper, which depends on the last kill.
    let kinds = |pid| {
        let others = format!("cd /proc/{pid}/fdinfo; grep -sLP '^Pid:\\t{}$' *", agent[1]);
        sh(&format!("for fd in $({others}); do readlink /proc/{pid}/fd/$fd; done | tr -d 0-9 | sort"))
    };
    vec![
        ("descriptors", format!("{:?}", agent.map(kinds))),
        ("threads", format!("{:?}", agent.map(|pid| names(&format!("/proc/{pid}/task")).len()))),
        ("zombies", sh("ps -e -o stat= | grep -c Z || true")),
        ("helpers", node.helpers_at_work().to_string()),
        ("cgroups", sh("find /sys/fs/cgroup -type d | wc -l")),
        ("mounts", mounts().len().to_string()),
        ("connections", names("/var/scratch/fusectl").join(" ")),
        ("terminals", names("/dev/pts").join(" ")),
        ("files", sh("find /run/mountwarden /var/lib/mountwarden | sort")),
    ]
}

#[test]
fn no_acknowledged_write_is_lost_and_nothing_is_left_behind() {
    let (cycles, began) = (setting("MOUNTWARDEN_SOAK_CYCLES"), Instant::now());
    let mut node = Node::with("--probe-interval 1s");
    node.watch_for(TIME_LIMIT + PATIENCE);
    mount_fusectl();
    let kept = node.mount("kept", "", "");
    node.crash("kept");
    let writer = Writer::begin(&kept.path("records"));
    let baseline = wait_for("the agent to rest", || {
        Some(census(&node)).filter(|census| census[3].1 == "0" && *census == self::census(&node))
    });

    let worker = |index| Worker {
        volume: node.volume(&format!("worker{index}")),
        was_hit: Mutex::default(),
        surprises: AtomicU64::default(),
        ooms: AtomicU64::default(),
        kept_readers: AtomicU64::default(),
        client: node.client(),
        runtime: node.runtime.handle().clone(),
    };
    let workers: Vec<Worker> = (0..WORKERS).map(worker).collect();
    let (next, checked, mut kills, mut heap) = (AtomicU64::new(0), AtomicU64::new(0), [0; 3], None);
    let heap_now = |node: &Node| {
        [node.supervisor_pid(), node.keeper_pid()]
            .iter()
            .map(|pid| number(&format!("/proc/{pid}/status"), "RssAnon:"))
            .sum::<u64>()
    };
    std::thread::scope(|scope| {
        let work = |worker: &Worker| {
            while let Some(number) = Some(next.fetch_add(1, SeqCst))
                .filter(|number| *number < cycles && began.elapsed() < TIME_LIMIT)
            {
                checked.fetch_add(worker.cycle(number).into(), SeqCst);
            }
        };
        let threads: Vec<_> = workers.iter().map(|worker| scope.spawn(move || work(worker))).collect();
        for step in (0..).take_while(|_| threads.iter().all(|thread| !thread.is_finished())) {
            std::thread::sleep(Duration::from_millis(draw(step, 1500)));
            // Restarting the supervisor or keeper would hide a leak, so neither is killed in the last two fifths of the
            // cycles.
            let (done, victim) = (next.load(SeqCst), usize::try_from(draw(step, 3)).unwrap());
            heap = heap.or((done > cycles * 4 / 5).then(|| heap_now(&node)));
            match victim {
                0 | 1 if done > cycles * 3 / 5 => continue,
                0 => {
                    node.end_supervisor(Signal::KILL);
                    node.serve();
                }
                1 => signal(node.keeper_pid(), Signal::KILL),
                _ => workers[usize::try_from(draw(step + 1, WORKERS)).unwrap()].kill_daemon(),
            }
            kills[victim] += 1;
        }
        next.fetch_max(cycles, SeqCst);
    });
    let surprises: u64 = workers.iter().map(|worker| worker.surprises.load(SeqCst)).sum();
    let kept_readers: u64 = workers.iter().map(|worker| worker.kept_readers.load(SeqCst)).sum();
    println!("{kept_readers} readers outlasted a crash");
    // A third of the cycles crash, and over half of those keep their files.
    assert!(kept_readers > cycles / 12);
    let ooms: u64 = workers.into_iter().map(|worker| worker.ooms.into_inner()).sum();
    println!("{surprises} starts were upset by a kill, and {ooms} runs ended out of memory");
    // A sixth of the cycles run out of memory, but a kill may end the daemon first.
    assert!(surprises <= kills.iter().sum() && ooms > cycles / 12);
    assert!(began.elapsed() < TIME_LIMIT, "only {} cycles were made in time", next.load(SeqCst));

    let (earlier, now) = (heap.unwrap(), heap_now(&node));
    println!(
        "{cycles} cycles in {:.0?}, {checked:?} writes checked, kills of supervisor, keeper and daemons {kills:?}",
        began.elapsed()
    );
    println!("the two heaps went from {earlier} to {now} KiB in the last fifth");
    assert!(now <= earlier + SLACK && checked.into_inner() > cycles / 3);
    let deadline = Instant::now() + PATIENCE;
    let last =
        std::iter::repeat_with(|| census(&node)).find(|now| *now == baseline || Instant::now() > deadline);
    assert_eq!(last.unwrap(), baseline);
    writer.finish(&format!("{}/records", kept.store));
}
