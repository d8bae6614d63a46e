//! Which back end runs, who says so, and that both serve the same store.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use rustix::process::Resource;
use serde_json::Value;

use crate::common::{self, Node, sandbox};
use crate::traffic::{User, draft, texts};

fn start(node: &mut Node, confine: impl FnOnce(&mut Command)) {
    let mut command = node.command();
    confine(&mut command);
    node.spawn(command);
    node.wait_until_ready();
}

fn low_memlock(command: &mut Command) {
    sandbox::limit(command, Resource::Memlock, 0, 0);
}

#[track_caller]
fn assert_runs_on(node: &Node, backend: &str) {
    let log = node.log();
    let ready = log.lines().find(|line| line.contains("is ready")).unwrap();
    assert!(ready.contains("io_backend=") && ready.contains(backend));

    let (mut stream, mut page) = (
        TcpStream::connect(node.ports.metrics()).unwrap(),
        String::new(),
    );
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    let is_series = |line: &&str| line.starts_with("corestage_io_backend{");
    let series = Vec::from_iter(page.lines().filter(is_series));
    assert_eq!(series.len(), 1, "{page}");
    assert!(series[0].contains(&format!("backend=\"{backend}\"")));
}

/// What a tool prints with `--json` where io_uring is blocked, if it exits with `code`.
fn blocked_tool(node: &Node, arguments: &[&str], code: i32) -> Option<Value> {
    let mut command = common::corestage(node.dir());
    sandbox::block_io_uring(&mut command);
    let output = command.args(arguments).arg("--json").output().unwrap();
    (output.status.code() == Some(code)).then(|| serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn a_store_moves_between_the_back_ends_across_kills() {
    let (mut node, mut sent) = (Node::serve(), Vec::new());
    for backend in ["uring", "epoll", "uring"] {
        start(&mut node, |command| {
            if backend == "epoll" {
                sandbox::block_io_uring(command);
            }
        });
        assert_runs_on(&node, backend);
        assert_eq!(node.log().contains("seccomp"), backend == "epoll");

        let namesrv = node.namesrv_addr().to_string();
        let status = common::wait_for("the broker to register", || {
            blocked_tool(&node, &["status", "-n", &namesrv], 0)
        });
        assert_eq!(status["brokers"][0]["ioBackend"], backend);

        let mut user = User::of(&node);
        user.create_topic("T", 1);
        user.produce(draft("T", 0, backend));
        sent.push(backend);
        assert_eq!(texts(&user.read_queue("T", 0)), sent);
        node.kill();
    }
    let store = node.store();
    let verify = ["store", "verify", store.to_str().unwrap()];
    assert!(blocked_tool(&node, &verify, 0).is_some());
    let on_uring = [&verify[..], &["--set", "ioBackend=uring"]].concat();
    let mut command = common::corestage(node.dir());
    sandbox::block_io_uring(&mut command);
    let refusal = command.args(on_uring).output().unwrap();
    assert_eq!(refusal.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("seccomp"));
}

#[test]
fn a_low_limit_on_locked_memory_is_no_obstacle() {
    for mut node in [Node::serve(), Node::namesrv()] {
        start(&mut node, low_memlock);
        assert_runs_on(&node, "epoll");
        assert!(node.log().contains("ulimit -l"));
        assert!(node.terminate().success());
    }
}

#[test]
fn epoll_can_be_chosen_where_io_uring_works() {
    for node in [Node::serve(), Node::namesrv(), Node::broker(&[])] {
        let node = node.set("ioBackend", "epoll").start();
        assert_runs_on(&node, "epoll");
        assert!(!node.log().contains("slower"));
    }
}

#[test]
fn doctor_fails_for_blocked_io_uring_only_where_a_start_would() {
    for (wanted, code, io_uring) in [
        ("auto", 0, Some("warn")),
        ("uring", 1, Some("fail")),
        ("epoll", 0, None),
    ] {
        let node = Node::namesrv().set("ioBackend", wanted);
        let server = node.command();
        let settings = server.get_args().map(|it| it.to_str().unwrap());
        let arguments = Vec::from_iter(["doctor"].into_iter().chain(settings));
        let report = blocked_tool(&node, &arguments, code).unwrap();
        let field = |check: &str, field: &str| {
            let mut checks = report["checks"].as_array().unwrap().iter();
            checks.find(|it| it["check"] == check)?[field].as_str()
        };
        assert_eq!(field("io_uring", "status"), io_uring);
        let backend = (code == 0).then_some("the server would run on epoll");
        assert_eq!(field("ioBackend", "detail"), backend);
    }
}
