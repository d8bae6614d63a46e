//! A `SYNC_MASTER` with two slaves.

use rustix::process::Signal;

use crate::common::{Node, wait_for, wait_until};
use crate::relay::{CONTROL_LOG, Relay, shard_of};
use crate::slaves::{master, relayed_slave};
use crate::traffic::{User, draft};
use crate::{Site, TOPIC, assert_copies, info, shown_status, wait_for_info, web_page};

const CONFIRMING: &str = "replicationConfirmingSlave";

/// The slave with the id 1 confirms, and both have all.
fn trio() -> (Site, Node, [(Node, Relay); 2]) {
    let site = Site::new();
    let master = master(&site, "SYNC_MASTER")
        .set("slaveTimeout", 2000)
        .start();
    let first = relayed_slave(&site, &master, 1);
    let mut user = User::of(&master);
    user.create_topic(TOPIC, 2);
    (0..2).for_each(|queue| insist(&mut user, queue, "first"));
    let second = relayed_slave(&site, &master, 2);
    assert_copies(&second.0, &master);
    wait_for_info(&second.0, CONFIRMING, "1");
    (site, master, [first, second])
}

fn insist(user: &mut User, queue: i32, text: &str) {
    wait_until("SEND_OK", || user.send_code(draft(TOPIC, queue, text)) == 0);
}

fn slave_lag(master: &Node, id: u32) -> Option<u64> {
    info(master, &format!("replicationSlaveLagBytes_{id}"))?
        .parse()
        .ok()
}

#[test]
fn one_slave_has_all_that_got_send_ok_and_the_operator_sees_which() {
    let (site, mut master, [(first, to_first), (_second, to_second)]) = trio();
    to_first.hold(shard_of(1));
    to_second.hold(shard_of(0));
    let mut user = User::of(&master);
    insist(&mut user, 0, "only on the first");
    assert_eq!(user.send_code(draft(TOPIC, 1, "only on the second")), 12);
    assert!(slave_lag(&master, 1) > Some(0) && slave_lag(&master, 2) > Some(0));
    assert_ne!(info(&master, "replicationLagBytes").as_deref(), Some("0"));
    let metrics = web_page(&master, "/metrics");
    let value = |series: &str| {
        let mut lines = metrics.lines().filter(|it| !it.starts_with('#'));
        lines.find(|it| it.contains(series))?.rsplit(' ').next()
    };
    assert_eq!(value("corestage_replication_confirming_slave"), Some("1"));
    assert!(
        value(r#"broker_id="2""#).is_some_and(|lag| lag != "0"),
        "{metrics}"
    );
    assert!(web_page(&master, "/api/overview").contains(r#""confirmingSlave":{"brokerId":1"#));
    assert!(master.log().contains("brokerId 1 confirms sends"));

    master.kill();
    let shown = shown_status(&site);
    assert!(
        shown.contains("slave 1 has all that got SEND_OK"),
        "{shown}"
    );
    assert_eq!(
        User::of(&first).retained(0).last().unwrap(),
        "only on the first"
    );
}

#[test]
fn another_slave_confirms_when_the_first_stalls_and_the_later_choice_is_shown() {
    let (site, mut master, [(first, to_first), (second, _to_second)]) = trio();
    to_first.hold(CONTROL_LOG);
    first.signal(Signal::STOP);
    insist(&mut User::of(&master), 0, "second");
    assert_eq!(info(&master, CONFIRMING).as_deref(), Some("2"));
    master.kill();
    first.signal(Signal::CONT);
    wait_for_info(&second, CONFIRMING, "2");
    let shown = shown_status(&site);
    assert!(
        shown.contains("slave 2 has all that got SEND_OK"),
        "{shown}"
    );
}

#[test]
fn a_slave_confirms_nothing_while_it_lacks_what_was_confirmed_before_a_restart_of_the_master() {
    let (_site, mut master, [(mut first, _to_first), (mut second, to_second)]) = trio();
    to_second.hold(shard_of(0));
    insist(&mut User::of(&master), 0, "only on the first");
    [&mut master, &mut first, &mut second]
        .into_iter()
        .for_each(Node::kill);
    master.restart();
    second.restart();
    wait_for("the second slave", || slave_lag(&master, 2));
    let mut user = User::of(&master);
    assert_eq!(user.send_code(draft(TOPIC, 1, "unconfirmed")), 12);
    to_second.release();
    insist(&mut user, 1, "confirmed");
    assert_eq!(
        User::of(&second).retained(0).last().unwrap(),
        "only on the first"
    );
}

#[test]
fn a_slave_shows_a_new_choice_as_soon_as_a_send_has_relied_on_it() {
    let site = Site::new();
    let mut master = master(&site, "SYNC_MASTER").start();
    let (slave, _relay) = relayed_slave(&site, &master, 1);
    User::of(&master).create_topic(TOPIC, 2);
    let mut last: Option<i64> = None;
    // Each run of the master chooses anew. The slave's periodic read of its log may be in time once, but not always.
    for run in 0..10 {
        if run > 0 {
            master.kill();
            master.restart();
        }
        insist(&mut User::of(&master), 0, "confirmed");
        let since = info(&slave, "replicationConfirmingSince");
        let since: Option<i64> = since.map(|it| it.parse().unwrap());
        assert!(since > last, "run {run} shows {since:?} after {last:?}");
        last = since;
    }
}
