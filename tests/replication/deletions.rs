//! A topic's deletion travels in the control log and in each shard's log, and a slave may have only some of them.

use std::fs;

use corestage::protocol::{Request, RequestCode};
use serde_json::json;

use crate::common::{Node, wait_until};
use crate::relay::{CONTROL_LOG, Relay, shard_of};
use crate::slaves::{master, relayed_slave, restart_as, slave};
use crate::traffic::{User, draft};
use crate::{Site, TOPIC, assert_copies, times_in_control_log, wait_for_info};

const PURGED: &str = r#""purged":["Orders"]"#;

/// A master and its slave, both with 50 messages in each queue.
fn pair(role: &str) -> (Site, Node, Node, Relay) {
    let site = Site::new();
    let master = master(&site, role).set("slaveTimeout", 100_000).start();
    let (slave, relay) = relayed_slave(&site, &master, 1);
    let mut user = User::of(&master);
    user.create_topic(TOPIC, 2);
    (0..50).for_each(|_| drop(user.produce_all("deleted")));
    assert_copies(&slave, &master);
    (site, master, slave, relay)
}

fn take_over(old: &mut Node, new: &mut Node) -> User {
    old.kill();
    assert!(new.terminate().success());
    restart_as(new, "ASYNC_MASTER", 0);
    User::of(new)
}

#[test]
fn a_slave_that_takes_over_finishes_a_deletion_that_one_shard_has_not_received() {
    let (_site, mut old, mut new, relay) = pair("SYNC_MASTER");
    relay.hold(shard_of(0));
    User::of(&old).delete_topic(TOPIC);
    wait_until("the deletion", || times_in_control_log(&new, PURGED) == 1);

    let mut user = take_over(&mut old, &mut new);
    assert!(!user.has_topic(TOPIC));
    user.create_topic(TOPIC, 2);
    user.produce_all("new");
    assert_eq!([user.retained(0), user.retained(1)], [["new"], ["new"]]);
}

#[test]
fn a_topic_that_was_made_again_keeps_its_new_messages_and_none_of_the_old() {
    let (site, mut old, mut new, relay) = pair("ASYNC_MASTER");
    relay.hold(shard_of(0));
    let (mut user, mut copy) = (User::of(&old), User::of(&new));
    user.delete_topic(TOPIC);
    user.create_topic(TOPIC, 2);
    user.create_topic("Last", 1);
    let end = user.produce_all("second life")[1].queue_offset as i64 + 1;
    wait_until("all that is not held", || {
        let has_topics = times_in_control_log(&new, r#""Last""#) > 0;
        has_topics && copy.max_offset(TOPIC, 1) == end && !copy.has_topic(TOPIC)
    });

    let role = fs::read(new.store().join("role.json")).unwrap();
    let mut user = take_over(&mut old, &mut new);
    assert!(user.has_topic("Last"));
    user.produce_all("third");
    let assert_whole = |node: &Node| {
        assert_eq!(User::of(node).retained(0), ["third"]);
        assert_eq!(User::of(node).retained(1), ["second life", "third"]);
    };
    assert_whole(&new);

    // The role is saved last, so after a crash the take-over is repeated.
    new.kill();
    fs::write(new.store().join("role.json"), role).unwrap();
    new.restart();
    assert_whole(&new);

    // The next slave reads of the old master's places too, and must neither wait for them nor delete again.
    let mut next = slave(&site, 2).start();
    wait_for_info(&next, "replicationCaughtUp", "true");
    take_over(&mut new, &mut next);
    assert_whole(&next);
}

#[test]
fn an_image_that_a_shard_has_not_reached_takes_no_message_of_a_live_topic() {
    let (_site, mut old, mut new, relay) = pair("ASYNC_MASTER");
    relay.hold(shard_of(0));
    User::of(&old).produce_all("unshipped");
    old.kill();
    old.restart();
    wait_until("the image", || times_in_control_log(&new, "imageEnds") == 2);
    assert_eq!(take_over(&mut old, &mut new).retained(0).len(), 50);
}

#[test]
fn a_deletion_that_a_slave_learns_of_only_from_an_image_is_finished_too() {
    take_over_after_an_image(|_| {});
}

#[test]
fn an_image_tells_a_topic_that_was_made_again_from_its_earlier_life() {
    take_over_after_an_image(|master| master.create_topic(TOPIC, 2));
}

#[test]
fn a_part_of_an_image_that_names_a_topic_made_again_brings_no_deleted_message_back() {
    const NEW_LIFE: &str = r#""readQueueNums":3"#;
    let (_site, mut old, mut new, relay) = pair("ASYNC_MASTER");
    assert!(new.terminate().success() && old.terminate().success());
    old.restart();
    let mut user = User::of(&old);
    user.delete_topic(TOPIC);
    user.create_topic(TOPIC, 3);
    // They follow it in the image, which then takes several messages on the link.
    let filler =
        |it| json!({"topicName": format!("Z{it:0100}"), "readQueueNums": 1, "writeQueueNums": 1});
    let list = json!({"topicConfigList": Vec::from_iter((0..10_000).map(filler))});
    let create = Request::new(RequestCode::UPDATE_AND_CREATE_TOPIC_LIST);
    user.call_ok(&create.body(list.to_string())).unwrap();
    relay.hold(shard_of(0));
    relay.hold_control_log_after(NEW_LIFE);
    new.restart();
    wait_until("the topic", || times_in_control_log(&new, NEW_LIFE) == 1);
    assert_eq!(times_in_control_log(&new, "imagePlaces"), 1);

    let mut user = take_over(&mut old, &mut new);
    user.produce_all("new");
    assert_eq!([user.retained(0), user.retained(1)], [["new"], ["new"]]);
}

fn take_over_after_an_image(after_deletion: impl Fn(&mut User)) {
    let (_site, mut old, mut new, relay) = pair("ASYNC_MASTER");
    assert!(new.terminate().success() && old.terminate().success());
    old.restart();
    User::of(&old).delete_topic(TOPIC);
    after_deletion(&mut User::of(&old));
    relay.hold(shard_of(0));
    new.restart();
    wait_until("the image", || times_in_control_log(&new, "imageEnds") == 2);
    assert_eq!(times_in_control_log(&new, PURGED), 0);

    let mut user = take_over(&mut old, &mut new);
    user.create_topic(TOPIC, 2);
    user.produce_all("new");
    assert_eq!([user.retained(0), user.retained(1)], [["new"], ["new"]]);
}

/// If it did, and took over, it would finish the deletion that it knows of, and take the new messages with it.
#[test]
fn a_slave_that_does_not_know_that_a_topic_was_made_again_confirms_no_send() {
    let site = Site::new();
    let master = master(&site, "SYNC_MASTER").start();
    let (_slave, relay) = relayed_slave(&site, &master, 1);
    let mut user = User::of(&master);
    wait_until("SEND_OK", || {
        user.send_code(draft(TOPIC, 0, "deleted")) == 0
    });
    relay.hold(CONTROL_LOG);
    user.delete_topic(TOPIC);
    user.create_topic(TOPIC, 2);
    assert!([11, 12].contains(&user.send_code(draft(TOPIC, 0, "unconfirmed"))));
    relay.release();
    wait_until("a confirmed send", || {
        user.send_code(draft(TOPIC, 0, "confirmed")) == 0
    });
}
