//! Creating, changing and deleting topics and groups.

use std::sync::atomic::{AtomicUsize, Ordering};

use corestage::model::SubscriptionGroupConfig;
use corestage::model::names::TOPIC_BYTES_MAX;

use super::*;
use crate::common::wait_until;
use crate::traffic::{draft, pull, texts};

fn group_config(group: &str) -> Request {
    Request::new(Code::GET_SUBSCRIPTIONGROUP_CONFIG).field("group", group)
}

#[test]
fn a_new_broker_has_rocketmqs_topics_and_groups() {
    let (node, mut user) = started();
    let topics = user.topics().topic_config_table.into_values();
    let topics: Vec<_> = topics
        .map(|it| format!("{} {} {}", it.topic_name, it.write_queue_nums, it.perm.0))
        .collect();
    let expected = [
        "BenchmarkTest 1024 6",
        "DefaultCluster 16 7",
        "DefaultCluster_REPLY_TOPIC 1 6",
        "OFFSET_MOVED_EVENT 1 6",
        "RMQ_SYS_TRANS_HALF_TOPIC 1 6",
        "SCHEDULE_TOPIC_XXXX 18 6",
        "SELF_TEST_TOPIC 1 6",
        "TBW102 8 7",
        "broker-a 1 7",
    ];
    assert_eq!(topics, expected);
    assert_eq!(route(&node, "TBW102"), Some((8, 7)));
    let groups = user.groups().subscription_group_table;
    assert_eq!(groups.len(), 7);
    assert!(groups.contains_key("TOOLS_CONSUMER"));
}

#[test]
fn built_in_topics_follow_the_config_of_each_start() {
    let (mut node, _) = started();
    assert!(node.terminate().success());
    node.configure("autoCreateTopicEnable", false);
    node.configure("traceTopicEnable", true);
    node.configure("brokerTopicEnable", false);
    let mut user = restarted(&mut node);
    assert_eq!(route(&node, "TBW102"), None);
    assert_eq!(route(&node, "RMQ_SYS_TRACE_TOPIC"), Some((1, 6)));
    assert_eq!(route(&node, "broker-a"), Some((1, 1)));
    assert_eq!(user.send_code(draft("Unknown", 0, "x")), 17);
}

#[test]
fn a_change_reaches_every_connection_and_the_name_server() {
    let (node, mut admin) = started();
    let mut others = [(); 4].map(|()| User::of(&node));
    for (queues, perm) in [(4, 6), (9, 4)] {
        admin.set_topic("Orders", queues, perm);
        for other in &mut others {
            let topic = other.topic("Orders").unwrap();
            assert_eq!((topic.read_queue_nums, topic.perm.0), (queues, perm));
        }
        // The answer waits for the name server, but only for a second.
        wait_until("the route", || {
            route(&node, "Orders") == Some((queues, perm))
        });
    }
}

#[test]
fn bad_topics_are_refused_and_change_nothing() {
    let (_node, mut user) = started();
    let before = user.topics();
    let long = "x".repeat(TOPIC_BYTES_MAX + 1);
    user.assert_refused(put_topic(&long, 1, 6), 1, "the limit is 127");
    user.assert_refused(put_topic("../up", 1, 6), 1, "illegal characters");
    user.assert_refused(put_topic("T", -1, 6), 1, "readQueueNums");
    user.assert_refused(put_topic("T", 65_537, 6), 1, "at most 65536 queues");
    user.assert_refused(put_topic("T", 1, 16), 1, "no permission");
    for system in ["TBW102", "broker-a", "DefaultCluster", "rmq_sys_mine"] {
        user.assert_refused(put_topic(system, 1, 6), 1, "system topic");
        user.assert_refused(delete_topic(system), 1, "system topic");
    }
    assert_eq!(user.topics(), before);
}

#[test]
fn a_list_of_topics_is_taken_whole_or_not_at_all() {
    let (_node, mut user) = started();
    let list = |count: usize, queues| {
        let topics = (0..count).map(|n| TopicConfig::new(format!("T{n}"), queues));
        let body = serde_json::json!({ "topicConfigList": Vec::from_iter(topics) });
        Request::new(Code::UPDATE_AND_CREATE_TOPIC_LIST).json_body(&body)
    };
    user.assert_refused(list(62, 65_536), 1, "at most 4000000 queues");
    assert_eq!(user.topic("T0"), None);
    user.ok(list(3, 2));
    assert_eq!(user.topic("T2"), Some(TopicConfig::new("T2", 2)));
}

#[test]
fn pipelined_changes_to_one_topic_keep_their_order() {
    let (_node, mut user) = started();
    let requests = (1..=50).flat_map(|queues| [delete_topic("T"), put_topic("T", queues, 6)]);
    let pending: Vec<_> = requests.map(|it| user.send(&it).unwrap()).collect();
    for opaque in pending {
        user.response(opaque).unwrap().success().unwrap();
    }
    assert_eq!(user.topic("T"), Some(TopicConfig::new("T", 50)));
}

#[test]
fn a_topic_that_is_made_again_starts_empty() {
    let (mut node, mut user) = started();
    user.create_topic("T", 2);
    for queue in 0..2 {
        user.fill("T", queue, 3);
        user.ok(commit("T", queue, 2));
    }
    assert!(node.terminate().success());
    let mut user = restarted(&mut node);
    user.ok(delete_topic("T"));
    assert_eq!(user.pull_code(pull("T", 0, 0)), 17);
    user.ok(delete_topic("T"));

    user.create_topic("T", 2);
    user.produce(draft("T", 0, "new"));
    node.kill();
    let mut user = restarted(&mut node);
    assert_eq!(texts(&user.read_from("T", 0, 0)), ["new"]);
    assert_eq!(user.read_from("T", 1, 0), []);
    assert_eq!([0, 1].map(|queue| user.committed("T", queue)), [None; 2]);
}

#[test]
fn sends_that_race_a_deletion_leave_nothing_behind() {
    let (node, mut admin) = started_with(Node::serve().set("autoCreateTopicEnable", false));
    for _ in 0..10 {
        admin.create_topic("T", 2);
        assert_eq!(
            [0, 1].map(|queue| admin.read_from("T", queue, 0).len()),
            [0, 0]
        );
        let rounds = AtomicUsize::new(0);
        let send_until_refused = |mut user: User| loop {
            let posts = (0..64).map(|n| user.post(&draft("T", n % 2, "old")).unwrap());
            let codes: Vec<_> = Vec::from_iter(posts)
                .into_iter()
                .map(|opaque| user.response(opaque).unwrap().response_code().0)
                .collect();
            assert!(codes.iter().all(|code| [0, 17].contains(code)), "{codes:?}");
            rounds.fetch_add(1, Ordering::Relaxed);
            if codes.contains(&17) {
                return;
            }
        };
        std::thread::scope(|scope| {
            for user in [(); 4].map(|()| User::of(&node)) {
                scope.spawn(|| send_until_refused(user));
            }
            wait_until("traffic", || rounds.load(Ordering::Relaxed) >= 4);
            admin.ok(delete_topic("T"));
        });
    }
}

#[test]
fn the_name_servers_list_sets_the_order_flag() {
    let (mut node, mut user) = started();
    user.create_topic("T", 1);
    let list = Request::new(Code::PUT_KV_CONFIG)
        .field("namespace", "ORDER_TOPIC_CONFIG")
        .field("key", "T")
        .field("value", "broker-a:1");
    User::at(node.namesrv_addr()).ok(list);
    assert!(node.terminate().success());
    let mut user = restarted(&mut node);
    wait_until("the flag", || user.topic("T").unwrap().order);
    user.create_topic("T", 2);
    assert!(user.topic("T").unwrap().order);
}

#[test]
fn groups_are_created_updated_and_deleted() {
    let (_node, mut user) = started();
    user.assert_refused(group_config(GROUP), 26, GROUP);
    user.set_group(|group| group.retry_max_times = 3);
    let answer = user.ok(group_config(GROUP));
    let config: SubscriptionGroupConfig = answer.json_body().unwrap();
    assert_eq!(config.retry_max_times, 3);

    let list = |second: &str| {
        let groups = ["first", second].map(SubscriptionGroupConfig::new);
        let body = serde_json::json!({ "groupConfigList": groups });
        Request::new(Code::UPDATE_AND_CREATE_SUBSCRIPTIONGROUP_LIST).json_body(&body)
    };
    user.assert_refused(list("a@b"), 1, "illegal characters");
    user.assert_refused(group_config("first"), 26, "first");
    user.ok(list("second"));
    user.ok(Request::new(Code::DELETE_SUBSCRIPTIONGROUP).field("groupName", "first"));
    let groups = user.groups().subscription_group_table;
    assert!(groups.contains_key("second") && !groups.contains_key("first"));
}

#[test]
fn a_group_that_falls_too_far_behind_is_stopped_when_the_config_says_so() {
    let node = Node::serve().set("consumerFallbehindThreshold", 10_000);
    let (mut node, mut user) = started_with(node);
    user.create_topic("T", 1);
    user.fill("T", 0, 300);
    assert_eq!([(); 9].map(|()| user.pull_code(pull("T", 0, 0))), [0; 9]);
    assert!(node.terminate().success());

    node.configure("disableConsumeIfConsumerReadSlowly", true);
    let mut user = restarted(&mut node);
    assert_eq!(user.pull_code(pull("T", 0, 299)), 0);
    assert!(user.groups().subscription_group_table[GROUP].consume_enable);
    wait_until("the refusal", || user.pull_code(pull("T", 0, 0)) == 16);
    node.wait_for_log("the group Readers is");
}
