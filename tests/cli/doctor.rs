use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;

use serde_json::Value;

use crate::common::Node;
use crate::tool::{Ran, Running, column, served};

/// With the node's own role and settings, all on loopback.
fn doctor(node: &Node) -> Ran {
    let server = node.command();
    Running::spawn(|it| _ = it.args(["doctor", "--json"]).args(server.get_args())).finish()
}

fn checks(ran: &Ran) -> Vec<Value> {
    ran.json()["checks"].as_array().unwrap().clone()
}

#[track_caller]
fn failures(ran: &Ran) -> Vec<Value> {
    assert_eq!(ran.code, 1, "{ran:?}");
    checks(ran)
        .into_iter()
        .filter(|it| it["status"] == "fail")
        .collect()
}

#[test]
fn it_checks_everything_and_leaves_nothing_behind() {
    let node = Node::serve();
    let ran = doctor(&node).ok();
    let names = BTreeSet::from_iter(column(&checks(&ran), "check"));
    assert_eq!(
        Vec::from_iter(names).join(", "),
        "O_DIRECT, TLS, advertised, config, disk sync, ioBackend, io_uring, kernel, memlock, open files, port, store"
    );
    assert_eq!(fs::read_dir(node.dir()).unwrap().count(), 0);
}

#[test]
fn it_knows_the_running_server_and_does_not_disturb_it() {
    let (node, tool) = served(Node::serve());
    let ran = doctor(&node).ok();
    assert!(
        ran.out
            .contains("(broker) is in use: the server is running"),
        "{ran:?}"
    );
    let entries = fs::read_dir(node.store()).unwrap();
    assert!(
        entries
            .flatten()
            .all(|it| !it.file_name().to_string_lossy().contains("doctor"))
    );
    tool.ok("send T still-there");

    let other = Node::serve()
        .set("brokerName", "other")
        .set("listenPort", node.broker_addr().port());
    assert_eq!(
        column(&failures(&doctor(&other)), "check"),
        ["port", "port"]
    );
}

#[test]
fn each_fault_fails_its_own_check_with_a_remedy() {
    let taken = Node::serve();
    let _holder = TcpListener::bind(taken.ports.vip()).unwrap();
    let blocked = Node::serve();
    fs::write(blocked.store(), "a file").unwrap();
    for (node, check, remedy) in [
        (taken, "port", "--set listenPort=PORT"),
        (blocked, "store", "storePathRootDir"),
        (
            Node::serve().set("diskMinFreeBytes", i64::MAX),
            "store",
            "free some space",
        ),
        (
            Node::serve().set("brokerIP1", "127.0.0.2"),
            "advertised",
            "set brokerIP1",
        ),
        (
            Node::serve().set("flushDiskType", "SYNC"),
            "config",
            "SYNC_FLUSH",
        ),
    ] {
        let failures = failures(&doctor(&node));
        // A disk that can never have enough free is both full and too small.
        let mut failed = column(&failures, "check");
        failed.dedup();
        assert_eq!(failed, [check]);
        assert!(
            column(&failures, "remedy")[0].contains(remedy),
            "{failures:?}"
        );
    }
}

#[test]
fn low_limits_are_found() {
    let node = Node::namesrv().set("ioBackend", "uring");
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", "ulimit -n 256 && ulimit -l 64 && exec \"$@\"", "sh"]);
    shell
        .args([env!("CARGO_BIN_EXE_corestage"), "doctor"])
        .args(node.command().get_args());
    let output = shell.env("HOME", node.dir()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1), "{text}");
    for wanted in [
        "FAIL  memlock",
        "-> raise it with `ulimit -l",
        "WARN  open files    only 256",
    ] {
        assert!(text.contains(wanted), "{text}");
    }
}

#[test]
fn an_apache_store_in_its_default_place_counts_as_it_does_at_a_start() {
    for (node, status) in [(Node::broker(&[]), "fail"), (Node::serve(), "warn")] {
        fs::create_dir_all(node.dir().join("store/commitlog")).unwrap();
        let node = node.unset("storePathRootDir");
        let ran = Running::spawn(|it| {
            it.env("HOME", node.dir()).args(["doctor", "--json"]);
            it.args(node.command().get_args());
        });
        let checks = checks(&ran.finish());
        let mut found = checks
            .iter()
            .filter(|it| it["remedy"].to_string().contains("corestage import --from"));
        assert_eq!(
            found.next().map(|it| &it["status"]),
            Some(&status.into()),
            "{checks:?}"
        );
    }
}

#[test]
fn a_store_with_too_few_shards_for_the_machine_is_pointed_out() {
    let mut node = Node::serve()
        .set("coreCount", 3)
        .set("shardCount", 1)
        .start();
    let has_warning =
        |node: &Node| column(&checks(&doctor(node)), "check").contains(&"shards".to_owned());
    assert!(!has_warning(&node));
    node.terminate();
    let (node, tool) = served(node.unset("shardCount"));
    assert!(has_warning(&node));
    assert!(
        tool.ok("status")
            .out
            .contains("its store has 1 shard, and could use 3 cores")
    );
}
