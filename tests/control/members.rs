//! Heartbeats, member lists and notices.

use corestage::json;
use corestage::model::MessageModel;
use corestage::protocol::PullHeader;
use corestage::protocol::body::ConsumerIdList;
use serde_json::{Value, json};

use super::*;
use crate::common::{wait_for, wait_until};
use crate::traffic::{Message, draft, pull, subscription, texts};

fn heartbeat(client: &str, groups: &[&str], tags: &str) -> Request {
    let consumer = |group| {
        json!({
            "groupName": group,
            "messageModel": "CLUSTERING",
            "subscriptionDataSet": [{ "topic": "T", "subString": tags, "subVersion": 1 }],
        })
    };
    let consumers: Vec<_> = groups.iter().map(consumer).collect();
    let body = json!({ "clientID": client, "consumerDataSet": consumers });
    Request::new(Code::HEART_BEAT).body(body.to_string())
}

fn joined(node: &Node, client: &str) -> User {
    let mut user = User::of(node);
    user.ok(heartbeat(client, &[GROUP], "*"));
    user
}

fn unregister() -> Request {
    Request::new(Code::UNREGISTER_CLIENT).field("consumerGroup", GROUP)
}

/// A pull that relies on the heartbeat's subscription.
fn bare_pull() -> PullHeader<'static> {
    PullHeader {
        subscription: None,
        ..pull("T", 0, 0)
    }
}

impl User {
    fn members(&mut self, group: &str) -> Vec<String> {
        let request = Request::new(Code::GET_CONSUMER_LIST_BY_GROUP).field("consumerGroup", group);
        let answer = self.found(request, ResponseCode::SYSTEM_ERROR);
        let list = answer.map(|it| it.json_body::<ConsumerIdList>().unwrap());
        let ids = list.unwrap_or_default().consumer_id_list.into_iter();
        let mut ids: Vec<_> = ids.map(String::from).collect();
        ids.sort();
        ids
    }

    /// Waits for the next notice, and gives its group.
    fn notice(&mut self) -> String {
        let notice = self.request().unwrap();
        assert_eq!(notice.request_code(), Code::NOTIFY_CONSUMER_IDS_CHANGED);
        assert!(notice.is_one_way());
        notice.required("consumerGroup").unwrap()
    }
}

#[test]
fn a_group_hears_of_each_member_that_joins_unregisters_or_drops() {
    let (node, _) = started();
    let mut first = joined(&node, "a");
    assert_eq!(first.notice(), GROUP);
    let mut second = joined(&node, "b");
    assert_eq!([first.notice(), second.notice()], [GROUP; 2]);
    let third = joined(&node, "c");
    first.notice();
    assert_eq!(first.members(GROUP), ["a", "b", "c"]);

    second.ok(unregister());
    first.notice();
    assert_eq!(first.members(GROUP), ["a", "c"]);
    drop(third);
    first.notice();
    assert_eq!(first.members(GROUP), ["a"]);
}

impl User {
    /// Asks for the members after each notice, as a client does, until there are `count`. Gives the number of notices.
    fn notices_until(&mut self, count: usize) -> usize {
        let mut notices = 0;
        loop {
            self.notice();
            notices += 1;
            if self.members(GROUP).len() == count {
                return notices + self.waiting_notices();
            }
        }
    }

    /// A small group of its own is told at once, so that notice ends those that are on their way.
    fn waiting_notices(&mut self) -> usize {
        self.ok(heartbeat("last", &["own"], "*"));
        let count = std::iter::repeat_with(|| self.notice())
            .take_while(|it| it == GROUP)
            .count();
        self.ok(Request::new(Code::UNREGISTER_CLIENT).field("consumerGroup", "own"));
        count
    }
}

#[test]
fn a_large_group_hears_of_many_changes_in_one_notice_and_always_of_the_last() {
    let (node, _) = started();
    let mut members = Vec::from_iter((0..400).map(|_| User::of(&node)));
    for (number, member) in members.iter_mut().enumerate() {
        member
            .send(&heartbeat(&format!("c{number}"), &[GROUP], "*"))
            .unwrap();
    }
    let mut watcher = joined(&node, "watcher");
    let of_joining = watcher.notices_until(401);
    members.truncate(200);
    let of_leaving = watcher.notices_until(201);
    assert!(
        of_leaving < 50 && of_joining < 100,
        "{of_joining} and {of_leaving}"
    );
}

#[test]
fn a_long_heartbeat_counts_whole_and_is_not_overtaken() {
    let (_node, mut user) = started();
    let topics =
        Vec::from_iter((0..10_000).map(|n| json!({"topic": format!("T{n}"), "subString": "*"})));
    let consumer = json!({"groupName": GROUP, "subscriptionDataSet": topics});
    let long = Request::new(Code::HEART_BEAT)
        .json_body(&json!({"clientID": "a", "consumerDataSet": [consumer]}));
    user.call_ok(&long).unwrap();
    let online =
        user.ok(Request::new(Code::GET_CONSUMER_CONNECTION_LIST).field("consumerGroup", GROUP));
    let online: Value = online.json_body().unwrap();
    assert_eq!(
        online["subscriptionTable"].as_object().unwrap().len(),
        10_000
    );

    let pending = user.send(&long).unwrap();
    user.ok(unregister());
    user.response(pending).unwrap().success().unwrap();
    assert_eq!(user.members(GROUP), [""; 0]);
}

#[test]
fn a_connection_that_closes_leaves_all_of_its_many_groups() {
    let (node, mut user) = started_with(Node::serve().set("autoCreateSubscriptionGroup", false));
    let groups = Vec::from_iter((0..3000).map(|n| format!("g{n}")));
    let mut crowded = User::of(&node);
    crowded.ok(heartbeat(
        "a",
        &Vec::from_iter(groups.iter().map(String::as_str)),
        "*",
    ));
    let mut online = || {
        let answer = user.ok(about_topic(Code::QUERY_TOPIC_CONSUME_BY_WHO, "T"));
        answer.json_body::<Value>().unwrap()["groupList"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(online(), 3000);
    drop(crowded);
    wait_until("every group to be empty", || online() == 0);
}

#[test]
fn a_list_that_is_too_long_is_refused_by_name() {
    let (_node, mut user) = started();
    let list = vec![r#"{"topic":"T","groupName":"g"}"#; 260_000].join(",");
    for (code, before, after, words) in [
        (
            Code::HEART_BEAT,
            r#"{"consumerDataSet":["#,
            "]}",
            "10000 groups",
        ),
        (
            Code::HEART_BEAT,
            r#"{"consumerDataSet":[{"subscriptionDataSet":["#,
            "]}]}",
            "10000 topics",
        ),
        (Code::UNLOCK_BATCH_MQ, r#"{"mqSet":["#, "]}", "65536 queues"),
        (
            Code::UPDATE_AND_CREATE_TOPIC_LIST,
            r#"{"topicConfigList":["#,
            "]}",
            "250000 topics",
        ),
        (
            Code::UPDATE_AND_CREATE_SUBSCRIPTIONGROUP_LIST,
            r#"{"groupConfigList":["#,
            "]}",
            "100000 consumer groups",
        ),
    ] {
        user.assert_refused(
            Request::new(code).body([before, &list, after].concat()),
            1,
            words,
        );
    }
    let names = "T;".repeat(300_000);
    let stats = Request::new(Code::GET_CONSUME_STATS).field("consumerGroup", GROUP);
    user.assert_refused(stats.field("topicList", &names), 1, "524288 bytes");
    user.assert_refused(
        Request::new(Code::UPDATE_BROKER_CONFIG).body(names),
        1,
        "524288 bytes",
    );
}

#[test]
fn a_group_can_turn_its_notices_off() {
    let (_node, mut user) = started();
    user.set_group(|group| group.notify_consumer_ids_changed_enable = false);
    user.ok(heartbeat("a", &[GROUP], "*"));
    user.ok(heartbeat("a", &["loud"], "*"));
    assert_eq!(user.notice(), "loud");
}

#[test]
fn a_heartbeat_makes_the_group_and_its_retry_topic_where_it_may() {
    let (node, mut user) = started_with(Node::serve().set("autoCreateSubscriptionGroup", false));
    user.set_group(|group| group.retry_queue_nums = 3);
    let long = format!("CID_RMQ_SYS_{}", "x".repeat(108));
    user.ok(heartbeat("a", &[GROUP, "unknown", &long], "*"));
    wait_until("the route", || {
        route(&node, "%RETRY%Readers") == Some((3, 6))
    });
    assert_eq!(user.topic("%RETRY%unknown"), None);
    let groups = user.groups().subscription_group_table;
    assert!(groups.contains_key(&*long) && !groups.contains_key("unknown"));
}

#[test]
fn every_core_has_the_subscription_once_the_heartbeat_is_answered() {
    let (node, mut user) = started();
    user.create_topic("T", 1);
    for tag in ["a", "b"] {
        user.produce(draft("T", 0, tag).with("TAGS", tag));
    }
    let mut others = [(); 4].map(|()| User::of(&node));
    for (version, tag) in (1..20).zip(["a", "b"].into_iter().cycle()) {
        let subscriptions = [subscription("T", "TAG", tag, version)];
        user.subscribe(MessageModel::Clustering, &subscriptions);
        for other in &mut others {
            let answer = other.pull(PullHeader {
                sub_version: version,
                ..bare_pull()
            });
            assert_eq!(texts(&Message::all_of(&answer)), [tag], "{answer:?}");
        }
    }
    drop(user);
    wait_until("the end", || others[0].pull_code(bare_pull()) == 24);
}

#[test]
fn the_heartbeats_of_go_and_cpp_filter_by_their_tags_and_not_their_codes() {
    let go = r#"{"clientID":"go","producerDataSet":null,"consumerDataSet":[{"groupName":"Readers","consumeType":"CONSUME_PASSIVELY","messageModel":"Clustering","consumeFromWhere":"CONSUME_FROM_LAST_OFFSET","subscriptionDataSet":[{"classFilterMode":false,"topic":"T","subString":"标签","tagsSet":["标签"],"codeSet":["-12"],"subVersion":1798179575739000000,"expressionType":"TAG"}],"unitMode":false}]}"#;
    let cpp = r#"{"clientID":"cpp","consumerDataSet":[{"consumeFromWhere":0,"consumeType":1,"groupName":"Readers","messageModel":1,"subscriptionDataSet":[{"codeSet":[0],"subString":"TagA","subVersion":"1798179575739","tagsSet":["TagA"],"topic":"T"}]}]}"#;
    let (_node, mut user) = started();
    user.create_topic("T", 1);
    for tag in ["标签", "TagA", "other"] {
        user.produce(draft("T", 0, tag).with("TAGS", tag));
    }
    for (body, client, tag) in [(go, "go", "标签"), (cpp, "cpp", "TagA")] {
        user.ok(Request::new(Code::HEART_BEAT).body(body));
        assert_eq!(user.members(GROUP), [client]);
        assert_eq!(texts(&Message::all_of(&user.pull(bare_pull()))), [tag]);
        user.ok(unregister());
    }
}

#[test]
fn a_silent_member_expires() {
    let (node, mut user) = started_with(Node::serve().set("channelExpiredTimeout", 300));
    let _silent = joined(&node, "silent");
    wait_until("only the live member to be left", || {
        user.ok(heartbeat("live", &[GROUP], "*"));
        user.members(GROUP) == ["live"]
    });
    node.wait_for_log("leaves the group Readers: no heartbeat");
}

#[test]
fn a_heartbeat_cannot_overtake_the_end_of_its_membership() {
    let (node, mut user) = started_with(Node::serve().set("channelExpiredTimeout", 3_600_000));
    // Each group is new, so its heartbeat waits for the disk while the connection closes.
    let groups: Vec<_> = (0..20).map(|n| format!("g{n}")).collect();
    for group in &groups {
        User::of(&node)
            .send(&heartbeat("gone", &[group], "*"))
            .unwrap();
    }
    let pending = user.send(&heartbeat("a", &[GROUP], "*")).unwrap();
    user.ok(unregister());
    user.response(pending).unwrap().success().unwrap();
    assert_eq!(user.members(GROUP), [""; 0]);
    for group in &groups {
        let retry_topic = format!("%RETRY%{group}");
        wait_for("the heartbeat", || user.topic(&retry_topic));
        wait_until("the member to go", || user.members(group).is_empty());
    }
}

#[test]
fn members_that_subscribe_differently_are_named_once() {
    let (node, mut first) = started();
    let mut second = User::of(&node);
    for _ in 0..3 {
        first.ok(heartbeat("host-1", &[GROUP], "paid"));
        second.ok(heartbeat("host-2", &[GROUP], "sent"));
    }
    let log = node.log();
    let warnings: Vec<_> = log
        .lines()
        .filter(|it| it.contains("differently"))
        .collect();
    assert_eq!(warnings.len(), 1);
    for word in ["WARN", GROUP, "host-1", "host-2", "from T", "paid", "sent"] {
        assert!(warnings[0].contains(word), "{word}");
    }
}

#[test]
fn a_bad_part_of_a_heartbeat_is_refused_and_the_rest_counts() {
    let (_node, mut user) = started();
    let long = "x".repeat(1025);
    user.assert_refused(heartbeat(&long, &[GROUP], "*"), 1, "1 to 1024 bytes");
    user.assert_refused(Request::new(Code::HEART_BEAT).body("{"), 1, "JSON");
    assert_eq!(user.members(GROUP), [""; 0]);
    user.assert_refused(heartbeat("a", &["a b", GROUP], "*"), 1, "illegal");
    assert_eq!(user.members(GROUP), ["a"]);
}

#[test]
fn sql_subscriptions_are_recorded_in_consumer_filter_json() {
    let node = Node::serve().set("flushConsumerOffsetInterval", 20);
    let (node, mut user) = started_with(node);
    let subscriptions = [
        subscription("T", "SQL92", "a > 1", 7),
        subscription("Tagged", "TAG", "a", 7),
    ];
    user.subscribe(MessageModel::Clustering, &subscriptions);
    let saved = || {
        let content = std::fs::read(file(&node, "consumerFilter.json")).ok()?;
        Some(json::from_slice::<Value>(&content).unwrap()["filterDataByTopic"].take())
    };
    let topics = wait_for("the file", saved);
    assert_eq!(topics.as_object().unwrap().len(), 1);
    let entry = &topics["T"]["groupFilterData"][GROUP];
    assert_eq!(entry["expression"], "a > 1");
    assert_eq!(entry["dead"], false);
    drop(user);
    wait_until("the filter to be marked", || {
        saved().unwrap()["T"]["groupFilterData"][GROUP]["dead"] == true
    });
}
