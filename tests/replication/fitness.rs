//! Which broker can serve, and how an operator learns that. Hung disks and lost name servers are the simulator's job.

use std::net::TcpStream;

use corestage::protocol::{Request, RequestCode};

use crate::common::{Node, corestage, wait_until};
use crate::raft::Group;
use crate::relay::shard_of;
use crate::slaves::{master, relayed_slave};
use crate::traffic::{User, draft};
use crate::{Site, TOPIC, assert_copies, registered, shown_status, wait_for_info, web_page};

fn set_full(node: &Node, is_full: bool) {
    let bytes = if is_full { 1u64 << 49 } else { 1 };
    let update = Request::new(RequestCode::UPDATE_BROKER_CONFIG);
    User::of(node)
        .call_ok(&update.body(format!("diskMinFreeBytes={bytes}")))
        .unwrap();
    wait_for_info(node, "replicationFit", &(!is_full).to_string());
}

#[test]
fn a_master_with_a_full_disk_gives_way_to_the_member_that_has_space() {
    let group = Group::new(|node| node.set("cleanResourceInterval", 100)).start();
    let first = group.send("first");
    let (full, fit) = ((first + 1) % 3, (first + 2) % 3);
    set_full(&group.members[full], true);
    set_full(&group.members[first], true);
    assert_eq!(group.send("second"), fit);

    set_full(&group.members[fit], true);
    set_full(&group.members[full], false);
    assert_eq!(group.send("third"), full);
    group.assert_all_hold(&["first", "second", "third"]);
}

#[test]
fn a_member_that_waits_for_its_group_is_alive_and_not_ready() {
    let mut group = Group::new(|node| node);
    let alone = &mut group.members[1];
    alone.spawn(alone.command());
    wait_until("the port", || {
        TcpStream::connect(alone.ports.metrics()).is_ok()
    });
    assert!(web_page(alone, "/healthz").contains(" 200 "));
    let readiness = web_page(alone, "/readyz");
    assert!(
        readiness.contains(" 503 ") && readiness.contains("waiting for the other"),
        "{readiness}"
    );
    for other in [0, 2] {
        let other = &mut group.members[other];
        other.spawn(other.command());
    }
    group.members[1].wait_until_ready();
    wait_until("readiness", || {
        web_page(&group.members[1], "/readyz").contains(" 200 ")
    });
}

#[test]
fn a_replica_that_is_far_behind_is_not_ready_and_status_fails_without_a_master() {
    let site = Site::new();
    let mut master = master(&site, "ASYNC_MASTER").start();
    let (mut slave, relay) = relayed_slave(&site, &master, 1);
    let mut user = User::of(&master);
    user.produce_all("first");
    assert_copies(&slave, &master);
    wait_for_info(&slave, "replicationCaughtUp", "true");
    assert!(slave.terminate().success());
    let body = "x".repeat(4_000_000);
    (0..18).for_each(|_| _ = user.produce(draft(TOPIC, 0, &body)));
    relay.hold(shard_of(0));
    slave.restart();
    wait_until("the lag", || {
        web_page(&slave, "/readyz").contains("MiB behind its master")
    });
    relay.release();
    wait_until("readiness", || {
        web_page(&slave, "/readyz").contains(" 200 ")
    });
    let shown = shown_status(&site);
    let row = shown.lines().find(|it| it.contains(" master ")).unwrap();
    assert_eq!(row.split_whitespace().nth_back(1), Some("-"), "{shown}");

    master.kill();
    wait_until("the route", || !registered(&site).contains_key(&0));
    let mut status = corestage(site.namesrv.dir());
    status.args(["status", "-n", &site.namesrv.namesrv_addr().to_string()]);
    let output = status.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("broker-a has no master"));
}
