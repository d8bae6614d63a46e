use std::fs;
use std::time::Duration;

use corestage::model::MessageModel;
use corestage::protocol::{PullHeader, Request, RequestCode};
use corestage_shards::Timestamp;
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::common::{Node, wait_until};
use crate::relay::{CONTROL_LOG, Relay, shard_of};
use crate::traffic::{GROUP, Receipt, User, about_queue, draft, pull, subscription, texts};
use crate::{
    SECRET, Site, TOPIC, assert_copies, info, registered, shown_status, wait_for_info, web_page,
};

pub fn master(site: &Site, role: &str) -> Node {
    site.broker().set("brokerRole", role)
}

pub fn slave(site: &Site, id: u32) -> Node {
    master(site, "SLAVE")
        .set("brokerId", id)
        .unset("shardCount")
}

/// A running slave that has caught up, and whose streams the test can hold back.
pub fn relayed_slave(site: &Site, master: &Node, id: u32) -> (Node, Relay) {
    let relay = Relay::to(master);
    let slave = slave(site, id)
        .set("haMasterAddress", relay.address)
        .start();
    wait_for_info(&slave, "replicationCaughtUp", "true");
    (slave, relay)
}

/// A name server, and a master with one slave. Both have the topic, with one message in each queue.
pub fn pair(role: &str, configure: impl Fn(Node) -> Node) -> (Site, Node, Node) {
    let site = Site::new();
    let master = configure(master(&site, role)).start();
    let slave = configure(slave(&site, 1)).start();
    wait_for_info(&master, "replicationPeers", "1");
    let mut user = User::of(&master);
    user.create_topic(TOPIC, 2);
    user.produce_all("first");
    assert_copies(&slave, &master);
    (site, master, slave)
}

pub fn restart_as(node: &mut Node, role: &str, id: u32) {
    node.configure("brokerRole", role);
    node.configure("brokerId", id);
    node.restart();
}

fn reset(queue: i32, offset: i64) -> Request {
    about_queue(RequestCode::INVOKE_BROKER_TO_RESET_OFFSET, TOPIC, queue)
        .field("group", GROUP)
        .field("timestamp", 0)
        .field("offset", offset)
}

fn on_one_core(node: Node) -> Node {
    let (all, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set((0..CpuSet::MAX_CPU).find(|&cpu| all.is_set(cpu)).unwrap());
    sched_setaffinity(None, &one).unwrap();
    let node = node.start();
    sched_setaffinity(None, &all).unwrap();
    node
}

#[test]
fn slaves_copy_everything_from_empty_and_refuse_writes() {
    let site = Site::new();
    let configure = |node: Node| {
        let node = node.set("enablePropertyFilter", true);
        node.set("flushConsumerOffsetInterval", 100)
    };
    let master = configure(master(&site, "ASYNC_MASTER"))
        .set("shardCount", 3)
        .start();
    let mut user = User::of(&master);
    user.create_topic(TOPIC, 2);
    user.create_topic("Doomed", 1);
    let mut receipts = user.produce_all("before");
    user.commit(0, 1);

    let direct = slave(&site, 2).set("haMasterAddress", master.ports.replication());
    let slaves = [
        on_one_core(configure(slave(&site, 1))),
        configure(direct).start(),
    ];
    receipts.extend(user.produce_all(&"large".repeat(600_000)));
    user.set_group(|group| group.retry_max_times = 3);
    user.subscribe(
        MessageModel::Clustering,
        &[subscription(TOPIC, "SQL92", "price > 7", 1)],
    );
    user.delete_topic("Doomed");
    user.commit(1, 2);
    assert_eq!(Vec::from_iter(registered(&site).into_keys()), [0, 1, 2]);

    for slave in &slaves {
        assert_copies(slave, &master);
        let mut copy = User::of(slave);
        copy.wait_for_offset(1, Some(2));
        assert_eq!((copy.committed(0), copy.retry_max()), (Some(1), Some(3)));
        assert!(!copy.has_topic("Doomed"));
        for &receipt in &receipts {
            assert_eq!(copy.view(receipt), user.view(receipt));
        }
        let filters = slave.store().join("config/consumerFilter.json");
        wait_until("the filter", || {
            fs::read_to_string(&filters).is_ok_and(|it| it.contains("price > 7"))
        });

        assert_eq!(copy.send_code(draft(TOPIC, 0, "refused")), 14);
        assert_eq!(copy.code(receipts[0].verdict(8)), 11);
        let delete = Request::new(RequestCode::DELETE_TOPIC_IN_BROKER).field("topic", TOPIC);
        assert_eq!(copy.code(delete), 1);
        let clone = Request::new(RequestCode::CLONE_GROUP_OFFSET).field("srcGroup", GROUP);
        assert_eq!(copy.code(clone.field("destGroup", "Clones")), 1);
        assert_eq!(copy.code(reset(0, 0)), 1);
        let ahead = copy.pull(pull(TOPIC, 0, 9));
        let next: i64 = ahead.required("nextBeginOffset").unwrap();
        assert_eq!((ahead.response_code().0, next), (20, 9));
        assert!(slave.log().contains("replicationSecret is not set"));
    }
    wait_for_info(&master, "replicationPeers", "2");
    wait_for_info(&slaves[0], "replicationLagBytes", "0");
}

#[test]
fn a_sync_master_says_when_no_slave_has_a_message() {
    let (_site, mut master, mut slave) =
        pair("SYNC_MASTER", |node| node.set("slaveTimeout", 100_000));
    let mut user = User::of(&master);
    let send_back = Request::new(RequestCode::CONSUMER_SEND_MSG_BACK)
        .field("group", GROUP)
        .field("offset", user.produce_all("second")[0].id.physical_offset);
    assert_eq!(user.code(send_back.clone()), 0);
    master.kill();
    User::of(&slave).assert_holds(&["first", "second"]);

    master.configure("slaveTimeout", 200);
    master.restart();
    wait_for_info(&master, "replicationPeers", "1");
    let mut user = User::of(&master);
    slave.signal(Signal::STOP);
    assert_eq!(user.send_code(draft(TOPIC, 0, "late")), 12);
    slave.kill();
    wait_for_info(&master, "replicationPeers", "0");
    assert_eq!(user.send_code(draft(TOPIC, 0, "alone")), 11);
    assert_eq!(user.code(send_back), 1);
    assert_eq!(
        texts(&user.read_queue(TOPIC, 0)),
        ["first", "second", "late", "alone"]
    );
    slave.restart();
    assert_copies(&slave, &master);
}

#[test]
fn consumers_go_on_from_a_slave_and_keep_their_offsets() {
    let (_site, mut master, mut slave) = pair("ASYNC_MASTER", |node| {
        node.set("slaveReadEnable", true)
            .set("accessMessageInMemoryMaxRatio", 0)
    });
    let mut user = User::of(&master);
    for _ in 0..3 {
        user.produce_all("more");
    }
    let behind = user.pull(PullHeader {
        max_msg_nums: 1,
        ..pull(TOPIC, 0, 0)
    });
    assert_eq!(behind.required::<i64>("suggestWhichBrokerId").unwrap(), 1);
    user.commit(0, 2);
    assert!(master.terminate().success());

    assert!(slave.terminate().success());
    slave.restart();
    let mut copy = User::of(&slave);
    assert_eq!(copy.committed(0), Some(2));
    assert_eq!(copy.pull_code(PullHeader::new("Newcomers", TOPIC, 0, 0)), 0);
    copy.commit(0, 4);

    master.restart();
    let mut user = User::of(&master);
    user.commit(0, 3);
    user.commit(1, 1);
    copy.wait_for_offset(1, Some(1));
    user.commit(1, 2);
    copy.wait_for_offset(1, Some(2));
    assert_eq!(copy.committed(0), Some(4));
    user.commit(0, 1);
    copy.wait_for_offset(0, Some(1));
    let delete = Request::new(RequestCode::DELETE_SUBSCRIPTIONGROUP).field("groupName", GROUP);
    assert_eq!(user.code(delete.field("removeOffset", true)), 0);
    copy.wait_for_offset(0, None);
}

#[test]
fn a_reset_reaches_a_slave_that_was_stopped_or_loses_its_master_at_once() {
    let (_site, mut master, mut slave) =
        pair("SYNC_MASTER", |node| node.set("slaveTimeout", 100_000));
    let mut user = User::of(&master);
    for queue in [0, 1] {
        user.commit(queue, 1);
        User::of(&slave).wait_for_offset(queue, Some(1));
    }
    assert!(slave.terminate().success());
    assert_eq!(user.code(reset(0, 0)), 0);
    slave.restart();
    User::of(&slave).wait_for_offset(0, Some(0));

    assert_eq!(user.code(reset(1, 0)), 0);
    master.kill();
    User::of(&slave).wait_for_offset(1, Some(0));
}

#[test]
fn a_former_master_keeps_the_topics_that_it_made_without_a_slave() {
    let (_site, mut master, mut slave) = pair("ASYNC_MASTER", |node| node);
    slave.kill();
    assert!(master.terminate().success());
    master.restart();
    User::of(&master).create_topic("Later", 1);
    assert!(master.terminate().success());
    restart_as(&mut master, "SLAVE", 2);
    assert!(User::of(&master).has_topic("Later"));
}

#[test]
fn a_slave_catches_up_from_behind_retention() {
    let (_site, master, mut slave) = pair("ASYNC_MASTER", |node| {
        node.set("mappedFileSizeCommitLog", 64 << 10)
            .set("fileReservedTime", 0)
    });
    let mut user = User::of(&master);
    user.create_topic("Doomed", 1);
    wait_until("the topic", || User::of(&slave).has_topic("Doomed"));
    slave.kill();
    user.delete_topic("Doomed");
    for _ in 0..20 {
        user.produce_all(&"x".repeat(20_000));
    }
    // Enough changes of topics for the control log to lose its start too.
    let first_segment = master.store().join("control/00000000000000000000.log");
    assert!(first_segment.exists());
    let mut queues = 0;
    wait_until("the control log to be trimmed", || {
        queues = queues % 8 + 1;
        let topic = |n| serde_json::json!({"topicName": format!("{n:0>120}"), "readQueueNums": queues, "writeQueueNums": queues, "perm": 6});
        let list = serde_json::json!({"topicConfigList": Vec::from_iter((0..2000).map(topic))});
        assert_eq!(
            user.code(Request::new(RequestCode::UPDATE_AND_CREATE_TOPIC_LIST).json_body(&list)),
            0
        );
        !first_segment.exists()
    });
    let min_offset =
        |user: &mut User| user.number(about_queue(RequestCode::GET_MIN_OFFSET, TOPIC, 0), "offset");
    wait_until("retention", || {
        user.code(Request::new(RequestCode::DELETE_EXPIRED_COMMITLOG));
        min_offset(&mut user) > 10
    });
    user.produce_all("last");

    slave.restart();
    let mut copy = User::of(&slave);
    wait_until("the copy", || copy.max_offset(TOPIC, 0) == 22);
    assert_eq!(copy.message(TOPIC, 0, 21), user.message(TOPIC, 0, 21));
    assert!(min_offset(&mut copy) > 10);
    wait_until("the image", || !copy.has_topic("Doomed"));
    assert!(copy.has_topic(TOPIC) && copy.has_topic(&format!("{:0>120}", 1999)));
}

#[test]
fn a_slave_takes_over_with_timers_and_open_transactions() {
    let (site, mut old, mut new) = pair("SYNC_MASTER", |node| {
        let node = node
            .set("slaveTimeout", 100_000)
            .set("messageDelayLevel", "2s");
        node.set("flushConsumerOffsetInterval", 3_600_000)
    });
    let mut user = User::of(&old);
    user.commit(0, 1);
    User::of(&new).wait_for_offset(0, Some(1));
    let half: Receipt = user.produce(draft(TOPIC, 0, "half").half());
    user.produce(draft(TOPIC, 1, "delayed").with("DELAY", 1));
    old.kill();
    new.kill();

    restart_as(&mut new, "ASYNC_MASTER", 0);
    assert_eq!(registered(&site)[&0], new.broker_addr().to_string());
    let mut user = User::of(&new);
    assert_eq!(user.committed(0), Some(1));
    assert_eq!(user.code(half.verdict(8)), 0);
    wait_until("the delayed message", || {
        user.read_from(TOPIC, 1, 0).len() == 2
    });
    user.produce_all("after");
    assert_eq!(
        texts(&user.read_from(TOPIC, 0, 0)),
        ["first", "half", "after"]
    );
    assert_eq!(
        texts(&user.read_from(TOPIC, 1, 0)),
        ["first", "delayed", "after"]
    );
}

#[test]
fn a_master_that_stops_writes_no_more_and_waits_for_every_slave() {
    let (site, mut old, mut new) = pair("ASYNC_MASTER", |node| node);
    let laggard = slave(&site, 2).start();
    wait_for_info(&old, "replicationPeers", "2");
    let mut user = User::of(&old);
    for millis in (0..300).map(|n| 1 + n * 100) {
        user.produce(draft(TOPIC, 0, "delayed").with("TIMER_DELAY_MS", millis));
    }
    user.message(TOPIC, 0, 1);
    laggard.signal(Signal::STOP);
    user.produce_all("last");
    assert!(old.terminate().success());
    let exited = Timestamp::now();
    assert!(old.log().contains("stopping although a slave lacks"));
    // It has waited 3 s for the laggard, and timers fell due all the while.
    let newest = User::of(&new).read_queue(TOPIC, 0).pop().unwrap();
    assert!(exited.since(newest.store_time()) > Duration::from_secs(2));

    assert!(new.terminate().success());
    restart_as(&mut new, "ASYNC_MASTER", 0);
    restart_as(&mut old, "SLAVE", 1);
    User::of(&new).produce(draft(TOPIC, 1, "after"));
    wait_for_info(&old, "replicationPeers", "1");
    wait_until("the copy", || {
        texts(&User::of(&old).read_from(TOPIC, 1, 2)) == ["after"]
    });
}

#[test]
fn a_master_that_stops_says_so_if_its_slave_has_left_without_all_messages() {
    let (_site, mut master, mut slave) = pair("ASYNC_MASTER", |node| node);
    wait_for_info(&master, "replicationPeers", "1");
    slave.kill();
    wait_for_info(&master, "replicationPeers", "0");
    User::of(&master).produce_all("stranded");
    assert!(master.terminate().success());
    assert!(master.log().contains("stopping although a slave lacks"));
}

#[test]
fn a_former_master_follows_unless_it_holds_messages_of_its_own() {
    let (site, mut one, mut other) = pair("ASYNC_MASTER", |node| node);
    assert!(other.terminate().success());
    User::of(&one).create_topic("Unshipped", 1);
    assert!(one.terminate().success());
    restart_as(&mut other, "ASYNC_MASTER", 0);
    restart_as(&mut one, "SLAVE", 1);
    User::of(&other).produce_all("second");
    assert_copies(&one, &other);
    wait_until("the master's topics", || {
        !User::of(&one).has_topic("Unshipped")
    });
    assert!(one.log().contains("give way to its new master"));

    assert!(one.terminate().success());
    User::of(&other).produce_all("unshipped");
    other.kill();
    restart_as(&mut one, "ASYNC_MASTER", 0);
    User::of(&one).produce_all("third");
    User::of(&one).create_topic("Later", 1);
    restart_as(&mut other, "SLAVE", 1);
    other.wait_for_log("topics and groups stay as they are");
    assert!(!User::of(&other).has_topic("Later"));
    wait_for_info(&other, "replicationDiverged", "true");
    other.wait_for_log("has diverged");
    let metrics = web_page(&other, "/metrics");
    let is_one = |series: &str| {
        metrics
            .lines()
            .any(|it| it.contains(series) && it.ends_with("} 1"))
    };
    assert!(
        is_one("corestage_replication_diverged") && is_one(r#"role="slave""#),
        "{metrics}"
    );
    assert!(web_page(&other, "/api/overview").contains(r#""hasDiverged":true"#));
    User::of(&other).assert_holds(&["first", "second", "unshipped"]);
    let shown = shown_status(&site);
    assert!(
        shown.contains("slave 1") && shown.contains("has diverged"),
        "{shown}"
    );
}

#[test]
fn only_a_slave_with_the_secret_and_the_store_is_fed() {
    let (site, master, mut slave) =
        pair("ASYNC_MASTER", |node| node.set("replicationSecret", SECRET));
    let config = User::of(&master)
        .call_ok(&Request::new(RequestCode::GET_BROKER_CONFIG))
        .unwrap();
    assert!(!String::from_utf8_lossy(config.body()).contains(SECRET));
    for secret in ["another group's secret", ""] {
        slave.kill();
        User::of(&master).produce_all("private");
        slave.configure("replicationSecret", secret);
        slave.restart();
        slave.wait_for_log("do not have the same replicationSecret");
        User::of(&slave).assert_holds(&["first"]);
    }
    master.wait_for_log("do not have the same replicationSecret");
    assert!(!(master.log() + &slave.log()).contains(SECRET));

    let mut foreign = self::master(&site, "ASYNC_MASTER")
        .unset("namesrvAddr")
        .start();
    User::of(&foreign).produce_all("foreign");
    foreign.kill();
    foreign.configure("replicationSecret", SECRET);
    foreign.configure("haMasterAddress", master.ports.replication());
    restart_as(&mut foreign, "SLAVE", 2);
    wait_until("the refusal", || {
        info(&foreign, "replicationFault").is_some_and(|it| it.contains("another store"))
    });
    User::of(&foreign).assert_holds(&["foreign"]);
}

#[test]
fn without_a_secret_a_slave_at_an_unregistered_address_gets_nothing() {
    let site = Site::new();
    // Calls on loopback come from 127.0.0.1, which neither broker registers.
    let master = master(&site, "ASYNC_MASTER")
        .set("bindAddress", "127.0.0.2")
        .start();
    let mut slave = slave(&site, 1).set("bindAddress", "127.0.0.3");
    slave.spawn(slave.command());
    slave.wait_for_log("not that of a broker in this group");
    master.wait_for_log("not that of a broker in this group");
    assert!(slave.terminate().success());
    assert!(!slave.store().join("manifest.json").exists());
}

#[test]
fn an_empty_slave_whose_log_began_in_a_term_that_the_master_never_saw_starts_over() {
    empty_slave_starts_over(true);
}

#[test]
fn an_empty_slave_whose_log_began_past_the_masters_end_of_a_term_starts_over() {
    empty_slave_starts_over(false);
}

fn empty_slave_starts_over(in_new_term: bool) {
    let (site, mut old, mut new) = pair("ASYNC_MASTER", |node| {
        node.set("mappedFileSizeCommitLog", 64 << 10)
            .set("fileReservedTime", 0)
            .set("keepExpiredUntilConsumed", false)
    });
    // The old master's log comes to start past the new one's end.
    assert!(new.terminate().success());
    if in_new_term {
        assert!(old.terminate().success());
        old.restart();
    }
    let mut user = User::of(&old);
    for _ in 0..20 {
        user.produce_all(&"x".repeat(20_000));
    }
    wait_until("retention", || {
        user.code(Request::new(RequestCode::DELETE_EXPIRED_COMMITLOG));
        user.number(about_queue(RequestCode::GET_MIN_OFFSET, TOPIC, 0), "offset") > 10
    });

    // This slave learns where that log starts, and gets none of its frames.
    let relay = Relay::to(&old);
    for shard in [shard_of(0), shard_of(1), CONTROL_LOG] {
        relay.hold(shard);
    }
    let mut empty = slave(&site, 2)
        .set("haMasterAddress", relay.address)
        .start();
    wait_for_info(&old, "replicationPeers", "1");
    old.kill();
    assert!(empty.terminate().success());

    restart_as(&mut new, "ASYNC_MASTER", 0);
    User::of(&new).produce_all("second");
    empty.configure("haMasterAddress", new.ports.replication());
    empty.restart();
    wait_for_info(&new, "replicationPeers", "1");
    wait_for_info(&empty, "replicationCaughtUp", "true");
    assert_copies(&empty, &new);
    User::of(&empty).assert_holds(&["first", "second"]);
}
