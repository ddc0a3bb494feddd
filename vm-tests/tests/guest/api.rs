//! The API as clients use it: a real grpc-go client, and a client that outlives the agent.

use crate::rig::*;
use std::io::{BufRead, BufReader, Read, Write};
use v1::EventKind;

fn grpcurl(flags: &[&str], what: &str) -> Ran {
    let socket = format!("unix://{}", mountwarden_api::DEFAULT_SOCKET);
    Ran::of(Command::new("grpcurl").arg("-plaintext").args(flags).arg(socket).args(what.split(' ')))
}

#[test]
fn a_grpc_go_client_finds_the_api_by_reflection_and_mounts() {
    let node = Node::new();
    let volume = node.volume("a");
    let services = grpcurl(&[], "list").succeeds();
    assert_contains(&services, "grpc.health.v1.Health");
    assert_contains(&services, "mountwarden.v1.AgentService");
    assert_contains(
        grpcurl(&["-d", r#"{"service": "mountwarden.v1.AgentService"}"#], "grpc.health.v1.Health/Check")
            .succeeds(),
        "SERVING",
    );

    let spec = serde_json::json!({ "program": { "argv": ["/payload/testfs", volume.target, volume.store] }, "target": { "path": volume.target } });
    let request = serde_json::json!({ "name": "a", "spec": spec }).to_string();
    assert_contains(
        grpcurl(&["-d", &request], "mountwarden.v1.AgentService/Start").succeeds(),
        "STATE_READY",
    );
    volume.assert_works();
}

#[test]
fn a_client_may_send_the_sockets_path_as_its_authority() {
    let _node = Node::new();
    for authority in [mountwarden_api::DEFAULT_SOCKET, "run%2Fmountwarden%2Fapi%2Fv1.sock"] {
        assert_contains(
            grpcurl(&["-authority", authority], "mountwarden.v1.AgentService/Info").succeeds(),
            "memoryBudgetBytes",
        );
    }
}

#[test]
fn garbage_on_the_socket_closes_only_that_connection() {
    let node = Node::new();
    let mut client = node.client();
    node.call(client.info(v1::InfoRequest {})).unwrap();
    for start in [&b""[..], b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"] {
        let mut socket = std::os::unix::net::UnixStream::connect(mountwarden_api::DEFAULT_SOCKET).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let _ = socket.write_all(&[start, &[0xff; 4096]].concat());
        assert!(
            !socket
                .read_to_end(&mut Vec::new())
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        );
    }
    node.call(client.info(v1::InfoRequest {})).unwrap();
}

#[test]
fn clients_reconnect_to_a_new_socket_and_the_event_stream_says_it_has_a_gap() {
    let mut node = Node::new();
    let volume = node.volume("a");
    let mut client = node.client();
    node.call(client.start(volume.request(""))).unwrap();
    // Like a driver's container, this container mounts only the socket's folder.
    let driver = Container::with(&["/run/mountwarden/api:/api".to_owned()]);
    let mut watcher = node.begin(&format!("watch -o json --socket {}", driver.path("/api/v1.sock")));
    let mut lines = BufReader::new(watcher.0.stdout.take().unwrap()).lines();
    let mut next = |count: usize| -> Vec<String> {
        let events =
            lines.by_ref().take(count).map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        events.map(|event| format!("{} {}", event["kind"].as_str().unwrap(), event["unit"]["run"])).collect()
    };
    assert_eq!(next(2), ["current 1", "synced null"]);

    let daemon = node.pid("a");
    node.end_supervisor(Signal::KILL);
    wait_until("UNAVAILABLE", || {
        node.call(client.start(volume.request(""))).unwrap_err().code() == Code::Unavailable
    });
    node.serve();
    node.call(client.start(volume.request(""))).unwrap();
    assert_eq!(node.pid("a"), daemon);
    assert_eq!(next(3), ["gap null", "current 1", "synced null"]);
    node.crash("a");
    assert_eq!(next(3), ["ended 1", "starting 2", "ready 2"]);
}

#[test]
fn a_watcher_that_falls_behind_gets_a_gap_and_old_results_are_dropped() {
    let node = Node::new();
    let mut watcher = node.begin("watch");
    let mut lines = BufReader::new(watcher.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_contains(lines.next().unwrap(), "synced");
    signal(watcher.pid(), Signal::STOP);
    // Large events fill the connection's window sooner.
    let (mut client, program) = (node.client(), format!("/{}", "x".repeat(30_000)));
    for index in 0..400 {
        let request = v1::StartRequest::new(format!("u{index}"), v1::Spec::program([&program]));
        assert_eq!(node.call(client.start(request)).unwrap_err().code(), Code::FailedPrecondition);
    }
    assert_eq!(names(&format!("{}/units", Node::STATE)).len(), 256);
    assert!(node.find("u143").is_none() && node.find("u144").is_some());

    signal(watcher.pid(), Signal::CONT);
    let after_gap = lines
        .by_ref()
        .skip_while(|line| !line.ends_with("gap"))
        .skip(1)
        .take_while(|line| !line.ends_with("synced"));
    assert_eq!(after_gap.filter(|line| line.contains("current")).count(), 256);
    let mut one =
        node.call(client.watch(v1::WatchRequest { name: "u399".into(), all_owners: false })).unwrap();
    assert_eq!(
        [(); 2].map(|()| node.runtime.block_on(one.message()).unwrap().unwrap().kind()),
        [EventKind::Current, EventKind::Synced]
    );
}
