//! The metrics port.

use crate::rig::*;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

fn with_metrics(flags: &str) -> (Node, String) {
    let address = free_address();
    (Node::with(&format!("--metrics-address {address} {flags}")), address)
}

fn listening_ports(pid: u32) -> Vec<String> {
    let sockets = sh("ss -Hltnup");
    let own = sockets.lines().filter(|line| line.contains(&format!("pid={pid},")));
    own.map(|line| line.split_whitespace().nth(4).unwrap().to_owned()).collect()
}

#[test]
fn a_units_metrics_are_the_kernels_figures_and_pass_promtool() {
    let (node, address) = with_metrics("--memory-budget 256Mi");
    let volume = node.mount("a", "--memory 64Mi --cpu 100m", "");
    volume.tell("hold=32");
    volume.tell("spin");
    let cgroup = cgroup_of(node.pid("a"));
    wait_until("throttling", || number(&format!("{cgroup}/cpu.stat"), "throttled_usec") > 0);
    node.cli(&volume.words("--memory 65Mi", "")).fails(Code::AlreadyExists);
    assert_eq!(Ran::of(&mut systemd_run("-p PrivateTmp=yes true")).code, Some(1));

    let cpu = || number(&format!("{cgroup}/cpu.stat"), "usage_usec") as f64 / 1e6;
    let (before, metrics, after) = (cpu(), Metrics::scrape(&address), cpu());
    let of_unit =
        |metric| metrics.of_unit("a", metric).unwrap_or_else(|| panic!("{metric}:\n{}", metrics.text));
    assert!((before..=after).contains(&of_unit("cpu_seconds_total")));
    let mebibytes = ["memory_used_bytes", "memory_working_set_bytes"].map(|name| of_unit(name) / 1048576.0);
    assert!(mebibytes.iter().all(|used| (32.0..64.0).contains(used)), "{mebibytes:?}");
    assert!(of_unit("cpu_throttled_seconds_total") > 0.0 && of_unit("cpu_pressure_seconds_total") > 0.0);
    assert_eq!(
        ["ready", "restarts_total", "cpu_limit_cores", "memory_limit_bytes"].map(of_unit),
        [1.0, 0.0, 0.1, 67108864.0]
    );
    let of_node = [
        "memory_budget_bytes",
        "memory_requested_bytes",
        r#"units{state="ready"}"#,
        "start_duration_seconds_count",
        r#"call_errors_total{call="Start",code="AlreadyExists"}"#,
    ];
    assert_eq!(of_node.map(|series| metrics.get(series)), [268435456.0, 67108864.0, 1.0, 1.0, 1.0].map(Some));
    assert_eq!(metrics.get(r#"call_errors_total{call="systemd-run",code="InvalidArgument"}"#), Some(1.0));
    metrics.assert_promtool_accepts();

    let manual = include_str!("../../../docs/monitoring.md");
    for name in
        metrics.text.lines().filter_map(|line| line.strip_prefix("# TYPE mountwarden_")?.split(' ').next())
    {
        assert_contains(manual, &format!("`{}`", name.trim_start_matches("unit_")));
    }
}

#[test]
fn metrics_give_each_crashs_reason_and_a_units_counts_outlast_the_agent() {
    let (mut node, address) = with_metrics("");
    let volume = node.mount("a", "--memory 32Mi", "");
    let has_reason = |reason: &str| {
        Metrics::scrape(&address)
            .get(&format!(r#"unit_last_ending{{unit="a",owner="root",reason="{reason}"}}"#))
    };
    for (run, (order, reason)) in (2..).zip([("exit=2", "exited"), ("segv", "signalled"), ("eat", "oom")]) {
        volume.tell(order);
        node.wait_ready("a", run);
        assert_eq!(has_reason(reason), Some(1.0));
        assert_eq!(
            Metrics::scrape(&address).get(&format!(r#"run_endings_total{{reason="{reason}"}}"#)),
            Some(1.0)
        );
    }
    node.end_supervisor(Signal::KILL);
    node.serve();
    unmount(&volume.target);
    node.wait_state("a", v1::State::Exited);
    assert_eq!(has_reason("unmounted"), Some(1.0));
    let metrics = Metrics::scrape(&address);
    let counts = ["ready", "restarts_total", "oom_kills_total", "forced_stops_total"];
    assert_eq!(counts.map(|name| metrics.of_unit("a", name)), [None, Some(3.0), Some(1.0), Some(0.0)]);
}

#[test]
fn a_forced_stop_and_a_failed_repair_are_counted_and_a_clean_stop_leaves_no_series() {
    let (node, address) = with_metrics("");
    let volume = node.mount("broken", "", "");
    fs::create_dir(format!("{}/sub", volume.store)).unwrap();
    let consumer = Container::of(&volume.path("sub"));
    fs::remove_dir(format!("{}/sub", volume.store)).unwrap();
    assert_eq!(node.crash("broken").last_repair.unwrap().failed, 1);
    let metrics = Metrics::scrape(&address);
    assert_eq!(
        [metrics.of_unit("broken", "failed_repairs_total"), metrics.get("failed_repairs_total")],
        [Some(1.0); 2]
    );
    drop(consumer);
    node.stop_cleanly("broken");

    for _ in 0..2 {
        node.mount("forced", "--flush false", "");
        assert_eq!(Metrics::scrape(&address).of_unit("forced", "forced_stops_total"), Some(0.0));
        assert_eq!(node.stop("forced").0, "forced");
    }
    let metrics = Metrics::scrape(&address);
    let series: Vec<&str> = metrics.text.lines().filter(|line| line.contains("{unit=")).collect();
    assert_eq!(series, [r#"mountwarden_unit_forced_stops_total{unit="forced",owner="root"} 1.0"#]);
    assert_eq!(metrics.get("forced_stops_total"), Some(2.0));
}

#[test]
fn only_the_operators_labels_are_shown_and_their_values_stay_text() {
    let (node, address) = with_metrics("--metrics-label a.b/c,a-b-c,pod");
    let labels = [("a.b/c", "x\"} 1\nmountwarden_fake{y=\"\\"), ("a-b-c", "twin"), ("other", "unlisted")];
    let spec = v1::Spec {
        labels: labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
        ..v1::Spec::program(["sleep", "1000"])
    };
    let secrets = [("key".to_owned(), b"made-up-marker".to_vec())].into();
    node.start(v1::StartRequest { secrets, ..v1::StartRequest::new(r"a\x2db", spec) }).unwrap();
    let metrics = Metrics::scrape(&address);
    let series = r#"unit_ready{unit="a\\x2db",owner="root",label_a_b_c="x\"} 1\nmountwarden_fake{y=\"\\"}"#;
    assert_eq!(metrics.get(series), Some(1.0), "{}", metrics.text);
    assert!(["unlisted", "twin", "made-up-marker"].iter().all(|text| !metrics.text.contains(text)));
    metrics.assert_promtool_accepts();
    assert_contains(node.cli("serve --metrics-label a,b,c,d,e,f,g,h,i").stderr, "the most is 8");
}

#[test]
fn the_port_is_only_where_the_operator_says_and_serves_nothing_else() {
    let mut node = Node::new();
    assert_eq!(listening_ports(node.supervisor_pid()), [""; 0]);
    assert_contains(node.cli("serve --metrics-address :9746").stderr, "give an IP address and a port");

    node.end_supervisor(Signal::TERM);
    let squatter = TcpListener::bind("127.0.0.1:9746").unwrap();
    node.flags = vec!["--metrics-address=[127.0.0.1]:9746".to_owned()];
    node.serve();
    node.mount("a", "", "").assert_works();
    assert_contains(read(Node::LOG), "cannot listen on 127.0.0.1:9746");
    drop(squatter);
    Metrics::scrape("127.0.0.1:9746");
    assert_eq!(listening_ports(node.supervisor_pid()), ["127.0.0.1:9746"]);

    let status = |method, path| http(method, &format!("http://127.0.0.1:9746{path}"), "").unwrap().0;
    let calls = [("GET", "/"), ("POST", "/mountwarden.v1.AgentService/List"), ("POST", "/metrics")];
    assert_eq!(calls.map(|(method, path)| status(method, path)), [404, 404, 405]);
    for nonsense in [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), noise(100_000)] {
        let (mut client, mut answer) = (TcpStream::connect("127.0.0.1:9746").unwrap(), Vec::new());
        let _ = client.write_all(&nonsense).and_then(|()| client.read_to_end(&mut answer));
        assert!(!answer.starts_with(b"HTTP/1.1 200"));
    }
    let descriptors = || names(&format!("/proc/{}/fd", node.supervisor_pid())).len();
    let before = descriptors();
    let _silent: Vec<_> = (0..30).map(|_| TcpStream::connect("127.0.0.1:9746").unwrap()).collect();
    node.stop_cleanly("a");
    assert!(descriptors() <= before + 16);
    assert_eq!(Metrics::scrape("127.0.0.1:9746").get(r#"units{state="ready"}"#), Some(0.0));
}
