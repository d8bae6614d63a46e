//! A replica gives no answer that it does not know.

use corestage::model::{ConsumerData, HeartbeatData};
use corestage::protocol::{Request, RequestCode};
use serde_json::{Value, json};

use crate::common::{Node, wait_for, wait_until};
use crate::raft::Group;
use crate::relay::{Relay, shard_of};
use crate::slaves::{master, relayed_slave, restart_as, slave};
use crate::traffic::{GROUP, User, about_queue};
use crate::{Site, TOPIC, empty_disk, shown_status, times_in_control_log, web_page};

fn offset_query() -> Request {
    about_queue(RequestCode::QUERY_CONSUMER_OFFSET, TOPIC, 0).field("consumerGroup", GROUP)
}

fn member_list() -> Request {
    Request::new(RequestCode::GET_CONSUMER_LIST_BY_GROUP).field("consumerGroup", GROUP)
}

#[track_caller]
fn assert_does_not_know(site: &Site, node: &Node) {
    let readiness = web_page(node, "/readyz");
    assert!(
        readiness.contains(" 503 ") && readiness.contains("has not caught up"),
        "{readiness}"
    );
    assert!(shown_status(site).contains("NOT READY"));
    let queue = json!({"topic": TOPIC, "brokerName": "broker-a", "queueId": 0});
    let locks = json!({"consumerGroup": GROUP, "clientId": "reader", "mqSet": [queue]});
    let questions = [
        offset_query(),
        about_queue(RequestCode::GET_MIN_OFFSET, TOPIC, 0),
        about_queue(RequestCode::GET_MAX_OFFSET, TOPIC, 0),
        about_queue(RequestCode::SEARCH_OFFSET_BY_TIMESTAMP, TOPIC, 0).field("timestamp", 0),
        Request::new(RequestCode::LOCK_BATCH_MQ).json_body(&locks),
        member_list(),
    ];
    let asked = questions.map(|question| {
        let mut user = User::of(node);
        (user.send(&question).unwrap(), user)
    });
    for (opaque, mut user) in asked {
        let answer = user.response(opaque);
        assert!(answer.is_err(), "{answer:?}");
    }
}

/// The first answer that the node gives to an offset query.
#[track_caller]
fn assert_first_answer(node: &Node, offset: i64) {
    let answer = wait_for("an answer", || User::of(node).call(&offset_query()).ok());
    assert_eq!(
        answer.success().unwrap().required::<i64>("offset").unwrap(),
        offset
    );
    wait_until("readiness", || web_page(node, "/readyz").contains(" 200 "));
}

#[test]
fn a_wiped_member_that_cannot_join_is_not_ready_and_gives_no_answer() {
    let mut group = Group::new(|node| node).start();
    (0..3).for_each(|_| _ = group.send("message"));
    group.commit_everywhere(0, 2);
    group.members[..2].iter_mut().for_each(Node::kill);
    empty_disk(&group.members[0]);
    group.members[0].restart();
    assert_does_not_know(&group.site, &group.members[0]);
    let absent = &mut group.members[1];
    absent.spawn(absent.command());
    assert_first_answer(&group.members[0], 2);
}

#[test]
fn a_slave_whose_first_copy_was_broken_off_does_not_know_even_after_a_restart() {
    let site = Site::new();
    let mut master = master(&site, "ASYNC_MASTER").start();
    let (mut user, relay) = (User::of(&master), Relay::to(&master));
    (0..3).for_each(|_| drop(user.produce_all("message")));
    user.commit(0, 2);
    relay.hold(shard_of(0));
    let mut slave = slave(&site, 1)
        .set("haMasterAddress", relay.address)
        .start();
    wait_until("the topic", || User::of(&slave).has_topic(TOPIC));
    assert!(master.terminate().success() && slave.terminate().success());
    slave.restart();
    assert_does_not_know(&site, &slave);

    relay.release();
    master.restart();
    assert_first_answer(&slave, 2);
    master.kill();
    slave.kill();
    slave.restart();
    assert_first_answer(&slave, 2);
}

fn consumer(node: &Node, client: &str) -> User {
    let consumer = ConsumerData {
        group_name: GROUP.into(),
        ..Default::default()
    };
    let heartbeat = HeartbeatData {
        client_id: client.into(),
        consumer_data_set: vec![consumer],
        ..Default::default()
    };
    let mut user = User::of(node);
    assert_eq!(
        user.code(Request::new(RequestCode::HEART_BEAT).json_body(&heartbeat)),
        0
    );
    user
}

/// The consumer "early" asks before "late" has found the new master.
#[track_caller]
fn assert_lists_both(master: &Node) {
    let mut early = consumer(master, "early");
    let asked = early.send(&member_list()).unwrap();
    assert_eq!(
        early.code(Request::new(RequestCode::GET_BROKER_RUNTIME_INFO)),
        0
    );
    let _late = consumer(master, "late");
    let list: Value = early.response(asked).unwrap().json_body().unwrap();
    assert_eq!(list["consumerIdList"], json!(["early", "late"]));
}

fn has_both(node: &Node) -> bool {
    times_in_control_log(node, r#"["early","late"]"#) > 0
}

#[test]
fn a_new_leader_lists_no_members_until_it_has_heard_from_all() {
    let mut group = Group::new(|node| node).start();
    let old = group.send("first");
    let _consumers = ["early", "late"].map(|it| consumer(&group.members[old], it));
    wait_until("the list", || group.members.iter().all(has_both));
    group.members[old].kill();
    assert_lists_both(&group.members[group.leader_besides(Some(old))]);
}

#[test]
fn a_slave_that_takes_over_lists_no_members_until_it_has_heard_from_all() {
    let site = Site::new();
    let mut old = master(&site, "ASYNC_MASTER").start();
    let (mut new, _relay) = relayed_slave(&site, &old, 1);
    let _consumers = ["early", "late"].map(|it| consumer(&old, it));
    wait_until("the list", || has_both(&new));
    old.kill();
    assert!(new.terminate().success());
    restart_as(&mut new, "ASYNC_MASTER", 0);
    assert_lists_both(&new);
}
