//! Test fixtures for the cluster that `with-cluster` has started.

pub use crate::rig::*;

pub const NODE_ADDRESS: &str = "10.99.0.1";
pub const AGENT_LABEL: &str = "mountwarden";
pub const AGENT_DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/mountwarden";
/// Needed because Helm 3's `--wait` treats a DaemonSet as ready while `maxUnavailable` of its pods are not.
pub const AWAIT_ROLLOUT: &str =
    "kubectl rollout status --namespace kube-system daemonset --selector app.kubernetes.io/name=mountwarden";
const PODS: &str = "/api/v1/namespaces/default/pods";

/// Kubernetes is slow under emulation, and each poll takes time from the guest's two cores.
const INTERVAL: Duration = Duration::from_millis(700);
pub const CLUSTER_PATIENCE: Duration = PATIENCE.saturating_mul(3);

#[track_caller]
pub fn await_some<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    poll_for(what, INTERVAL, CLUSTER_PATIENCE, look)
}

#[track_caller]
pub fn await_that(what: &str, mut condition: impl FnMut() -> bool) {
    await_some(what, || condition().then_some(()));
}

pub fn has_systemd() -> bool {
    exists("/run/systemd/system")
}

pub fn kubepods() -> &'static str {
    if has_systemd() { "/sys/fs/cgroup/kubepods.slice" } else { "/sys/fs/cgroup/kubepods" }
}

pub fn kubectl(words: &str) -> Ran {
    Ran::of(Command::new("kubectl").args(words.split_whitespace()))
}

/// Returns `Null` if the object does not exist.
#[track_caller]
pub fn api(method: &str, path: &str, body: Value) -> Value {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    match http(method, &format!("http://127.0.0.1:8001{path}"), &body).expect("the API does not answer") {
        (200..300, text) => serde_json::from_str(&text).unwrap_or(text.into()),
        (404, _) if matches!(method, "GET" | "DELETE") => Value::Null,
        (status, text) => panic!("{method} {path}: {status} {text}"),
    }
}

#[track_caller]
pub fn get(path: &str) -> Value {
    api("GET", path, Value::Null)
}

#[track_caller]
pub fn items(path: &str) -> Vec<Value> {
    get(path)["items"].as_array().unwrap().clone()
}

#[track_caller]
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string")).to_owned()
}

pub fn helm(verb: &str, values: Value, flags: &str) -> Ran {
    fs::write("/var/scratch/values.json", values.to_string()).unwrap();
    let words = format!(
        "{verb} mountwarden /payload/images/chart --namespace kube-system {flags} --values /var/scratch/values.json"
    );
    Ran::of(Command::new("helm").args(words.split_whitespace()))
}

/// Lists every process, mount, cgroup and file that has our name, except those of containerd and kubelet.
pub fn traces() -> String {
    sh("pgrep -lx mountwarden || true; grep mountwarden /proc/1/mountinfo || true
        find /sys/fs/cgroup /run /var/lib /etc \\( -name containerd -o -name kubernetes.io \\) -prune -o -name '*mountwarden*' -print 2>/dev/null || true")
}

/// Uninstalls the Helm release, if there is one.
pub fn remove_release() {
    if !items("/api/v1/secrets?labelSelector=owner%3Dhelm").is_empty() {
        sh("helm uninstall mountwarden --namespace kube-system");
        await_no_pods_of_ours();
    }
}

pub fn await_no_pods_of_ours() {
    await_that("our pods to go", || items("/api/v1/namespaces/kube-system/pods").is_empty());
}

pub fn agents_request() -> String {
    text(&Pod::labelled(AGENT_LABEL).object()["spec"]["containers"][0]["resources"]["requests"]["memory"])
}

pub fn set_taints(taints: Value) {
    api("PATCH", "/api/v1/nodes/guest", json!({ "spec": { "taints": taints } }));
}

/// Restarts kubelet. The new kubelet keeps running for later tests.
pub fn restart_kubelet(meanwhile: impl FnOnce()) {
    let pid: u32 = sh("pgrep -x kubelet").trim().parse().unwrap();
    let words = command_line(pid).join(" ");
    signal(pid, Signal::KILL);
    wait_until("kubelet to end", || !is_alive(pid));
    meanwhile();
    sh(&format!("cd /var/cluster; setsid -f {words} >> kubelet.log 2>&1"));
}

pub struct Cluster {
    pub node: Node,
}

impl Cluster {
    /// The cluster with the agent from dist/mountwarden.yaml.
    pub fn new() -> Self {
        let cluster = Self { node: Node::of_host() };
        remove_release();
        apply_once(AGENT_LABEL);
        cluster
    }

    /// The cluster with none of our objects in the API. The node may still have leftovers of an agent.
    pub fn empty() -> Self {
        let cluster = Self { node: Node::of_host() };
        remove_release();
        for name in names("/payload").iter().filter_map(|file| file.strip_suffix(".yaml")) {
            if is_applied(name) {
                kubectl(&format!("delete --wait=false -f /payload/{name}.yaml")).succeeds();
            }
        }
        await_no_pods_of_ours();
        cluster
    }
}

fn is_applied(name: &str) -> bool {
    !get(&format!("/apis/apps/v1/namespaces/kube-system/daemonsets/{name}")).is_null()
}

/// Applies the manifest `name` from dist/. Its DaemonSet and label have the same name.
pub fn apply_once(name: &str) -> Pod {
    if !is_applied(name) {
        kubectl(&format!("apply -f /payload/{name}.yaml")).succeeds();
    }
    Pod::labelled(name)
}

/// Waits without panicking, because a clean-up may run while its test is already panicking.
fn wait_briefly(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() && began.elapsed() < PATIENCE {
        std::thread::sleep(INTERVAL);
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = "kubectl get pods -A; kubectl get events -A --sort-by .lastTimestamp | tail -n 25;
                tail -qn 25 /var/log/pods/*/*/*.log; grep '^E' /var/cluster/kubelet.log | tail";
            println!("{}", Ran::of(Command::new("sh").args(["-c", script])).stdout);
        }
        api("DELETE", PODS, Value::Null);
        wait_briefly(|| items(PODS).is_empty());
        let units = self.node.call(self.node.client().list(v1::ListRequest::default()));
        for unit in units.map(|reply| reply.units).unwrap_or_default() {
            self.node.cli(&format!("stop {} --grace 1s", unit.name));
        }
        self.node.cli("drain --undo");
        let caches = self.node.call(self.node.client().list_caches(v1::ListCachesRequest {}));
        for cache in caches.map(|reply| reply.caches).unwrap_or_default() {
            self.node.cli(&format!("cache prune {}", cache.name));
        }
        let claims =
            ["namespaces/default/persistentvolumeclaims", "persistentvolumes", "namespaces/default/secrets"];
        for path in claims.map(|kind| format!("/api/v1/{kind}")) {
            api("DELETE", &path, Value::Null);
            wait_briefly(|| items(&path).is_empty());
        }
        set_taints(json!([]));
        unmount_all_under(&[Node::SCRATCH]);
        let _ = fs::remove_dir_all(Node::SCRATCH);
    }
}

#[derive(Clone)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub path: String,
    namespace: String,
}

impl Pod {
    /// A pod spec with one container. The script gets no grace period when the pod is deleted.
    pub fn spec(script: &str) -> Value {
        let container = json!({ "name": "main", "image": "busybox:1.37", "command": ["sh", "-c", script] });
        json!({ "containers": [container], "terminationGracePeriodSeconds": 1, "automountServiceAccountToken": false })
    }

    /// Like `spec`, with a folder of the node at /data.
    pub fn spec_with(folder: &str, script: &str) -> Value {
        let mut spec = Self::spec(script);
        spec["volumes"] = json!([{ "name": "data", "hostPath": { "path": folder } }]);
        spec["containers"][0]["volumeMounts"] = json!([{ "name": "data", "mountPath": "/data" }]);
        spec
    }

    pub fn create(name: &str, spec: Value) -> Self {
        Self::of(&api("POST", PODS, json!({ "metadata": { "name": name }, "spec": spec })))
    }

    pub fn of(object: &Value) -> Self {
        let [name, uid, namespace] = ["name", "uid", "namespace"].map(|key| text(&object["metadata"][key]));
        Self { path: format!("/api/v1/namespaces/{namespace}/pods/{name}"), name, uid, namespace }
    }

    /// Waits for the one pod of a DaemonSet to be ready.
    #[track_caller]
    pub fn labelled(name: &str) -> Self {
        await_some(&format!("the pod of {name}"), || {
            match &items(&format!("/api/v1/pods?labelSelector=app.kubernetes.io/name%3D{name}"))[..] {
                [pod] if is_ready(pod) => Some(Self::of(pod)),
                _ => None,
            }
        })
    }

    pub fn object(&self) -> Value {
        get(&self.path)
    }

    #[track_caller]
    pub fn ready(self) -> Self {
        await_that(&format!("{} to be ready", self.name), || is_ready(&self.object()));
        self
    }

    pub fn restarts(&self) -> u64 {
        self.object()["status"]["containerStatuses"][0]["restartCount"].as_u64().unwrap()
    }

    /// The cgroup folder of the pod's first container.
    pub fn container_cgroup(&self) -> String {
        let id = text(&self.object()["status"]["containerStatuses"][0]["containerID"])
            .replace("containerd://", "");
        sh(&format!("find {} -type d -name '*{id}*'", kubepods())).trim().to_owned()
    }

    pub fn cgroup(&self) -> String {
        self.container_cgroup().rsplit_once('/').unwrap().0.to_owned()
    }

    pub fn exec(&self, command: &[&str]) -> Ran {
        Ran::of(Command::new("kubectl").args(["exec", "-n", &self.namespace, &self.name, "--"]).args(command))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.exec(&["sh", "-ec", script]).succeeds().trim_end().to_owned()
    }

    pub fn log(&self) -> String {
        http("GET", &format!("http://127.0.0.1:8001{}/log", self.path), "").unwrap().1
    }

    pub fn begin_deleting(&self) {
        api("DELETE", &self.path, Value::Null);
    }

    #[track_caller]
    pub fn delete_all(pods: &[Self]) {
        pods.iter().for_each(Self::begin_deleting);
        pods.iter().for_each(Self::delete);
    }

    #[track_caller]
    pub fn delete(&self) {
        self.begin_deleting();
        await_that(&format!("{} to go", self.name), || self.object().is_null());
    }
}

fn is_ready(pod: &Value) -> bool {
    let conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    pod["metadata"]["deletionTimestamp"].is_null()
        && conditions.filter(|condition| condition["type"] == "Ready").any(|ready| ready["status"] == "True")
}

/// A script that writes numbered records through one open file, and exits at the first error.
pub const WRITER: &str =
    "exec 3>/data/records; n=0; while echo $n >&3; do n=$((n+1)); sleep 0.5; done; exit 1";

/// Checks that a file which `WRITER` is writing grows, and has every record.
#[track_caller]
pub fn assert_records_grow(records: impl Fn() -> String) {
    let before = records().lines().count();
    await_that("more records", || records().lines().count() > before + 1);
    assert!(records().lines().enumerate().all(|(index, line)| line == index.to_string()), "{}", records());
}
