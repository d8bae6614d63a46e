//! Offsets and locks when the master changes.

use corestage::protocol::{Request, RequestCode};
use serde_json::{Value, json};

use crate::TOPIC;
use crate::common::{wait_for, wait_until};
use crate::raft::Group;
use crate::slaves::{pair, restart_as};
use crate::traffic::{GROUP, User, about_queue, draft, texts};

fn about_offset(code: RequestCode) -> Request {
    about_queue(code, TOPIC, 0).field("consumerGroup", GROUP)
}

fn commit(user: &mut User, offset: i64) {
    let request = about_offset(RequestCode::UPDATE_CONSUMER_OFFSET);
    user.call_ok(&request.field("commitOffset", offset))
        .unwrap();
}

fn committed(user: &mut User) -> Option<i64> {
    let request = about_offset(RequestCode::QUERY_CONSUMER_OFFSET);
    let answer = user.call_ok(&request.field("setZeroIfNotFound", false));
    answer.ok().map(|it| it.required("offset").unwrap())
}

#[test]
fn a_master_that_returns_brings_no_offset_of_a_deleted_topic() {
    let (_site, mut old, mut new) = pair("SYNC_MASTER", |node| node);
    let mut user = User::of(&old);
    (1..100).for_each(|_| _ = user.produce(draft(TOPIC, 0, "old")));
    commit(&mut user, 100);
    assert!(old.terminate().success() && new.terminate().success());

    restart_as(&mut new, "ASYNC_MASTER", 0);
    let mut user = User::of(&new);
    assert_eq!(committed(&mut user), Some(100));
    user.delete_topic(TOPIC);
    user.create_topic(TOPIC, 2);
    let sent = Vec::from_iter((0..120).map(|_| user.produce(draft(TOPIC, 0, "new"))));
    commit(&mut user, sent[10].queue_offset as i64);
    restart_as(&mut old, "SLAVE", 1);
    wait_until("the offset", || {
        committed(&mut User::of(&old)) == Some(sent[10].queue_offset as i64)
    });
    assert!(new.terminate().success() && old.terminate().success());

    restart_as(&mut old, "ASYNC_MASTER", 0);
    let mut user = User::of(&old);
    let offset = committed(&mut user).unwrap();
    assert_eq!(texts(&user.read_from(TOPIC, 0, offset)), ["new"; 110]);
}

#[test]
fn a_commit_to_a_slave_does_not_outlive_its_topic() {
    let (_site, master, mut slave) = pair("SYNC_MASTER", |node| node);
    commit(&mut User::of(&slave), 1);
    assert!(slave.terminate().success());
    let mut user = User::of(&master);
    user.delete_topic(TOPIC);
    user.create_topic(TOPIC, 2);
    slave.restart();
    wait_until("the deletion", || {
        committed(&mut User::of(&slave)).is_none()
    });
    slave.kill();
    slave.restart();
    assert_eq!(committed(&mut User::of(&slave)), None);
}

#[test]
fn a_commit_to_a_raft_follower_does_not_outlive_its_topic() {
    let group = Group::new(|node| node).start();
    let follower = (group.send("first") + 1) % 3;
    group.assert_all_hold(&["first"]);
    let mut user = User::of(&group.members[follower]);
    commit(&mut user, 1);
    assert_eq!(committed(&mut user), Some(1));
    group.insist(Request::new(RequestCode::DELETE_TOPIC_IN_BROKER).field("topic", TOPIC));
    group.send("second");
    wait_until("the deletion", || committed(&mut user).is_none());
}

#[test]
fn a_lock_stays_its_owners_across_a_change_of_leader() {
    let mut group = Group::new(|node| node).start();
    group.send("first");
    let lock = |group: &Group, client: &str| {
        let queue = |id: i32| json!({"topic": TOPIC, "brokerName": "broker-a", "queueId": id});
        let queues = if client == "owner" { 0..1 } else { 0..2 };
        let queues = Vec::from_iter(queues.map(queue));
        let body = json!({"consumerGroup": GROUP, "clientId": client, "mqSet": queues});
        let request = Request::new(RequestCode::LOCK_BATCH_MQ).json_body(&body);
        wait_for("a grant", || {
            let master = &group.members[group.routed()?];
            let answer = User::of(master).call_ok(&request).ok()?;
            let locked = answer.json_body::<Value>().unwrap()["lockOKMQSet"].take();
            let ids = locked.as_array()?.iter().map(|it| it["queueId"].as_i64());
            Option::<Vec<_>>::from_iter(ids).filter(|it| !it.is_empty())
        })
    };
    assert_eq!(lock(&group, "owner"), [0]);
    let old = group.leader_besides(None);
    group.members[old].kill();
    group.leader_besides(Some(old));
    assert_eq!(lock(&group, "other"), [1]);
    assert_eq!(lock(&group, "owner"), [0]);
}

#[test]
fn a_slave_that_takes_over_gives_out_no_offset_that_its_master_did() {
    let (_site, mut master, mut slave) = pair("ASYNC_MASTER", |node| node);
    assert!(slave.terminate().success());
    let mut user = User::of(&master);
    (0..20).for_each(|_| _ = user.produce(draft(TOPIC, 0, "lost")));
    master.kill();
    restart_as(&mut slave, "ASYNC_MASTER", 0);
    let mut user = User::of(&slave);
    (0..50).for_each(|_| _ = user.produce(draft(TOPIC, 0, "new")));
    assert_eq!(texts(&user.read_from(TOPIC, 0, 21)), ["new"; 50]);
}
