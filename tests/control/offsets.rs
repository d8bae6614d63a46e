//! Committed offsets and queue locks.

use std::fs;

use corestage::model::MessageQueue;
use corestage::model::QueueLocks;
use corestage::protocol::body::LockedQueues;

use super::*;
use crate::common::wait_until;
use crate::traffic::{draft, texts};

fn locks(code: Code, client: &str, queues: &[i32]) -> Request {
    let queue = |&queue_id| MessageQueue {
        broker_name: "broker-a".into(),
        queue_id,
        topic: "T".into(),
    };
    Request::new(code).json_body(&QueueLocks {
        client_id: client.into(),
        consumer_group: GROUP.into(),
        mq_set: queues.iter().map(queue).collect(),
    })
}

fn lock(node: &Node, client: &str, queues: &[i32]) -> Vec<i32> {
    let answer = User::of(node).ok(locks(Code::LOCK_BATCH_MQ, client, queues));
    let locked = answer.json_body::<LockedQueues>().unwrap().locked;
    assert!(locked.iter().all(|queue| queue.broker_name == "broker-a"));
    let mut ids: Vec<_> = locked.iter().map(|queue| queue.queue_id).collect();
    ids.sort();
    ids
}

#[test]
fn an_offset_moves_either_way_and_a_young_queue_starts_at_zero() {
    let (_node, mut user) = started();
    user.create_topic("T", 2);
    user.fill("T", 0, 5);
    assert_eq!(user.number(query_offset("T", 0), "offset"), 0);
    assert_eq!(user.committed("T", 0), None);
    user.ok(commit("T", 0, 4));
    user.send_one_way(&commit("T", 0, 2)).unwrap();
    assert_eq!(user.committed("T", 0), Some(2));

    user.ok(commit("T", 1, 0));
    user.assert_refused(commit("T", 0, -1), 1, "commitOffset");
    user.assert_refused(commit("Unknown", 0, 1), 17, "Unknown");
    let all = user.ok(Request::new(Code::GET_ALL_CONSUMER_OFFSET));
    assert_eq!(all.body(), br#"{"offsetTable":{"T@Readers":{0:2,1:0}}}"#);
}

#[test]
fn offsets_are_saved_at_a_stop_and_in_between() {
    let node = Node::serve().set("flushConsumerOffsetInterval", 3_600_000);
    let (mut node, mut user) = started_with(node);
    user.create_topic("T", 1);
    user.fill("T", 0, 9);
    user.ok(commit("T", 0, 3));
    assert!(node.terminate().success());

    node.configure("flushConsumerOffsetInterval", 20);
    let mut user = restarted(&mut node);
    assert_eq!(user.committed("T", 0), Some(3));
    user.ok(commit("T", 0, 8));
    let saved = || fs::read_to_string(file(&node, "consumerOffset.json")).unwrap();
    wait_until("the save", || saved().contains('8'));
    node.kill();
    assert_eq!(restarted(&mut node).committed("T", 0), Some(8));
}

#[test]
fn an_offset_past_the_end_is_pulled_back_for_good() {
    let node = Node::serve().set("flushConsumerOffsetInterval", 3_600_000);
    let (mut node, mut user) = started_with(node);
    user.create_topic("T", 1);
    user.fill("T", 0, 2);
    user.ok(commit("T", 0, 5));
    assert!(node.terminate().success());

    restarted(&mut node).fill("T", 0, 9);
    assert!(node.log().contains("1 offsets lay past the end"));
    node.kill();
    assert_eq!(restarted(&mut node).committed("T", 0), Some(2));
}

#[test]
fn deleting_a_group_keeps_its_offsets_unless_asked() {
    let (mut node, mut user) = started();
    user.create_topic("T", 1);
    user.fill("T", 0, 1);
    let delete = Request::new(Code::DELETE_SUBSCRIPTIONGROUP).field("groupName", GROUP);
    for key in ["removeOffset", "cleanOffset"] {
        user.ok(commit("T", 0, 1));
        user.ok(delete.clone().field(key, false));
        assert!(node.terminate().success());
        user = restarted(&mut node);
        assert_eq!(user.committed("T", 0), Some(1));

        user.ok(delete.clone().field(key, true));
        node.kill();
        user = restarted(&mut node);
        assert_eq!(user.committed("T", 0), None);
    }
}

#[test]
fn a_lock_outlives_its_connection_and_only_its_owner_releases_it() {
    let (node, mut user) = started();
    assert_eq!(lock(&node, "a", &[0, 1, 1, -1]), [0, 1]);
    assert_eq!(lock(&node, "b", &[0, 1, 2]), [2]);
    user.ok(locks(Code::UNLOCK_BATCH_MQ, "b", &[0, 1]));
    user.ok(locks(Code::UNLOCK_BATCH_MQ, "a", &[1]));
    assert_eq!(lock(&node, "b", &[0, 1, 2]), [1, 2]);
    let too_many = Vec::from_iter(0..65_537);
    user.assert_refused(locks(Code::LOCK_BATCH_MQ, "a", &too_many), 1, "at most");
}

#[test]
fn a_lock_stays_its_owners_across_a_restart() {
    let (mut node, _) = started();
    assert_eq!(lock(&node, "a", &[0, 1]), [0, 1]);
    assert!(node.terminate().success());
    node.restart();
    assert_eq!(lock(&node, "b", &[0, 1, 2]), [2]);
    node.kill();
    node.restart();
    assert_eq!(lock(&node, "a", &[0, 1, 2]), [0, 1]);
}

#[test]
fn a_client_is_told_when_the_lock_of_one_that_has_left_is_free() {
    let (node, mut user) = started();
    assert_eq!(lock(&node, "gone", &[0]), [0]);
    let ask = |user: &mut User| {
        let answer = user.ok(locks(Code::LOCK_BATCH_MQ, "heir", &[0]));
        answer.json_body::<LockedQueues>().unwrap().locked.len()
    };
    assert_eq!(ask(&mut user), 0);
    assert_eq!(
        user.request().unwrap().request_code(),
        Code::NOTIFY_CONSUMER_IDS_CHANGED
    );
    assert_eq!(ask(&mut user), 1);
}

#[test]
fn a_consumer_with_the_offset_of_a_deleted_topic_misses_nothing_of_the_new_one() {
    let (_node, mut user) = started();
    user.create_topic("T", 1);
    user.fill("T", 0, 20);
    user.ok(commit("T", 0, 20));
    user.ok(delete_topic("T"));
    user.create_topic("T", 1);
    assert_eq!(user.committed("T", 0), None);
    (0..10).for_each(|_| _ = user.produce(draft("T", 0, "new")));
    let start = user.number(query_offset("T", 0), "offset");
    user.ok(commit("T", 0, 20));
    for offset in [0, 7, 20, start] {
        assert_eq!(texts(&user.read_from("T", 0, offset)), ["new"; 10]);
    }
    assert_eq!(lag(&mut user), 10);
}

/// What mqadmin subtracts.
fn lag(user: &mut User) -> i64 {
    let stats = user.ok(Request::new(Code::GET_CONSUME_STATS).field("consumerGroup", GROUP));
    let stats = String::from_utf8(stats.body().to_vec()).unwrap();
    let number = |key| {
        let digits = stats.split_once(key).unwrap().1.split([',', '}']).next();
        digits.unwrap().parse::<i64>().unwrap()
    };
    number(r#""brokerOffset":"#) - number(r#""consumerOffset":"#)
}

/// The ring is what a power cut takes, when nothing has been written since the start.
#[test]
fn offsets_that_a_power_cut_took_are_not_given_out_again() {
    let node = Node::serve().set("flushIntervalCommitLog", i32::MAX);
    let (mut node, mut user) = started_with(node);
    user.create_topic("T", 1);
    user.fill("T", 0, 5);
    user.ok(commit("T", 0, 2));
    assert!(node.terminate().success());
    restarted(&mut node).fill("T", 0, 20);
    node.kill();
    for shard in ["shard-000", "shard-001"] {
        fs::remove_file(node.store().join("shards").join(shard).join("ring")).unwrap();
    }

    let mut user = restarted(&mut node);
    (0..50).for_each(|_| _ = user.produce(draft("T", 0, "new")));
    assert_eq!(texts(&user.read_from("T", 0, 25)), ["new"; 50]);
    assert_eq!(user.read_from("T", 0, 0).len(), 55);
    assert_eq!(lag(&mut user), 53);
    let shown = crate::common::corestage(node.dir())
        .args(["group", "lag", GROUP, "--json", "-n"])
        .arg(node.namesrv_addr().to_string())
        .output()
        .unwrap();
    let shown: serde_json::Value = serde_json::from_slice(&shown.stdout).unwrap();
    assert_eq!(shown["queues"][0]["maxOffset"], user.max_offset("T", 0));
    assert_eq!(shown["queues"][0]["lag"], 53);
    let refusal = user
        .call(&locks(Code::LOCK_BATCH_MQ, "a", &[0]))
        .unwrap()
        .success()
        .unwrap_err();
    assert!(refusal.remark.contains("queue locks"), "{refusal}");
}
