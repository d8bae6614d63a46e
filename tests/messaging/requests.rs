//! What is accepted can take every later step, and what cannot be honoured is refused by its name.

use corestage::json;
use corestage::model::{
    BatchEntry, ConsumerData, HeartbeatData, SubscriptionGroupConfig, SubscriptionGroupWrapper,
    TopicConfig, Version,
};
use corestage::protocol::SendHeader;

use super::*;

/// The code, once the remark is seen to name the cause.
#[track_caller]
pub fn refusal(answer: Frame, cause: &str) -> i32 {
    let refusal = answer.success().expect_err(cause);
    assert!(refusal.remark.contains(cause), "{refusal}");
    refusal.code.0
}

fn consumer_heartbeat(group: &str) -> Request {
    Request::new(RequestCode::HEART_BEAT).json_body(&HeartbeatData {
        client_id: "reader".into(),
        consumer_data_set: vec![ConsumerData {
            group_name: group.into(),
            ..Default::default()
        }],
        ..Default::default()
    })
}

#[test]
fn a_consumer_group_whose_name_leaves_no_room_for_retries_is_refused_from_the_first() {
    let node = broker().start();
    let mut user = User::of(&node);
    let offset = user.produce(draft("T", 0, "x")).id.physical_offset;
    let (longest, long) = ("g".repeat(120), "g".repeat(121));
    let create = Request::new(RequestCode::UPDATE_AND_CREATE_SUBSCRIPTIONGROUP);
    for request in [
        consumer_heartbeat(&long),
        create.json_body(&SubscriptionGroupConfig::new(&*long)),
    ] {
        assert_eq!(refusal(user.call(&request).unwrap(), "more than 120"), 1);
    }
    let pulled = user.pull(PullHeader::new(&long, "T", 0, 0));
    assert_eq!(refusal(pulled, "more than 120"), 1);
    user.join("writer", &"p".repeat(255));

    user.call_ok(&consumer_heartbeat(&longest)).unwrap();
    for (level, prefix) in [(1, "%RETRY%"), (-1, "%DLQ%")] {
        user.call_ok(&send_back(offset, level).field("group", &longest))
            .unwrap();
        assert_eq!(
            user.message(&format!("{prefix}{longest}"), 0, 0).text(),
            "x"
        );
    }
}

#[test]
fn such_a_group_that_exists_goes_on_with_a_warning_and_a_line_in_doctor() {
    let node = broker();
    let long = "g".repeat(124);
    let mut saved = SubscriptionGroupWrapper::default();
    let table = &mut saved.subscription_group_table;
    table.insert((*long).into(), SubscriptionGroupConfig::new(&*long));
    let directory = node.store().join("config");
    let mut node = node.start();
    assert!(node.terminate().success());
    std::fs::write(
        directory.join("subscriptionGroup.json"),
        json::to_vec(&saved),
    )
    .unwrap();
    node.restart();
    let warning = format!("the consumer group {long} has a name of 124 bytes");
    node.wait_for_log(&warning);

    let mut user = User::of(&node);
    let offset = user.produce(draft("T", 0, "x")).id.physical_offset;
    user.call_ok(&consumer_heartbeat(&long)).unwrap();
    assert_eq!(user.pull_code(PullHeader::new(&long, "T", 0, 0)), 0);
    let given_back = user.call(&send_back(offset, 0).field("group", &long));
    assert_eq!(refusal(given_back.unwrap(), "no retry topic"), 1);

    let mut doctor = common::corestage(node.dir());
    let doctor = doctor.arg("doctor").args(node.command().get_args());
    let report = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
    assert!(
        report.contains(&format!("WARN  groups        {warning}")),
        "{report}"
    );
}

/// The longest value of one more property that a send of `message` takes.
fn longest_filling(user: &mut User, message: &Draft<'_>) -> String {
    let lengths = Vec::from_iter(0..40_000);
    let count = lengths.partition_point(|&length| {
        user.send_code(message.clone().with("filling", "v".repeat(length))) == 0
    });
    "v".repeat(count - 1)
}

#[test]
fn the_longest_properties_can_be_committed_retried_sent_again_and_dead_lettered() {
    let node = broker().start();
    let mut user = User::of(&node);
    let (topic, group) = ("T".repeat(127), "g".repeat(120));
    let retries = format!("%RETRY%{group}");
    let filling = longest_filling(&mut user, &draft(&topic, 0, "x").half());
    let half = user.produce(draft(&topic, 1, "x").half().with("filling", &filling));
    user.call_ok(&half.verdict(COMMIT)).unwrap();
    let committed = user.message(&topic, 1, 0);
    user.call_ok(&send_back(committed.offset(), 0).field("group", &group))
        .unwrap();
    let retried = user.message(&retries, 0, 0);
    assert_eq!(retried.property("RETRY_TOPIC"), Some(&*topic));
    assert!(retried.property("ORIGIN_MESSAGE_ID").is_some());

    // What the Java consumer adds before it sends a message again.
    let again = [
        "MIN_OFFSET",
        "MAX_OFFSET",
        "CONSUME_START_TIME",
        "RECONSUME_TIME",
    ]
    .into_iter()
    .fold(
        draft(&retries, 0, "x").edit(|it| it.properties = retried.record().properties.to_vec()),
        |draft, name| draft.with(name, i64::MAX),
    )
    .with("MAX_RECONSUME_TIMES", i32::MAX)
    .with("UNIQ_KEY", "U".repeat(56));
    user.produce(again.clone());
    user.produce(again.edit(|it| it.header.reconsume_times = 17));
    let dead = user.message(&format!("%DLQ%{group}"), 0, 0);
    assert_eq!(dead.property("filling"), Some(&*filling));
}

#[test]
fn a_stored_message_with_no_room_for_the_marks_of_a_retry_is_retried_without_them() {
    let node = broker().start();
    let mut user = User::of(&node);
    let filling = longest_filling(&mut user, &draft("%RETRY%Others", 0, "x"));
    let full = user.produce(draft("%RETRY%Others", 0, "x").with("filling", &filling));
    for (level, topic) in [(1, RETRIES), (-1, DEAD_LETTERS)] {
        user.call_ok(&send_back(full.id.physical_offset, level))
            .unwrap();
        assert_eq!(
            user.message(topic, 0, 0).property("filling"),
            Some(&*filling)
        );
    }
}

#[test]
fn a_resend_gets_its_last_retry_unless_an_old_orderly_consumer_has_given_up() {
    let node = broker().start();
    let mut user = User::of(&node);
    let (old, new) = (Version::V4_9_4, Version::V5_1_1);
    // The level is 3 more than the count before the try that failed.
    for (text, version, times, level) in [
        ("old last retry", old, 2, 4),
        ("old spent", old, 3, 5),
        ("old orderly", old, 2, 5),
        ("new last retry", new, 2, 4),
        ("new level of its own", new, 2, 9),
        ("new spent", new, 3, 5),
    ] {
        let properties = format!("DELAY\x01{level}");
        let header = SendHeader {
            reconsume_times: times,
            max_reconsume_times: Some(2),
            properties: properties.as_bytes().into(),
            ..SendHeader::new(PRODUCERS, RETRIES, 0)
        };
        let opaque = user.send_with(|envelope, out| {
            let envelope = corestage::protocol::Envelope {
                encoding: corestage::protocol::Encoding::Binary,
                ..envelope
            };
            let start = out.len();
            header
                .write(out, RequestCode::SEND_MESSAGE_V2, envelope)
                .finish(text.as_bytes());
            // After the two lengths, the code and the language.
            out[start + 11..start + 13].copy_from_slice(&(version.0 as u16).to_be_bytes());
        });
        user.response(opaque.unwrap()).unwrap().success().unwrap();
    }
    assert_eq!(
        texts(&user.read_queue(DEAD_LETTERS, 0)),
        ["old spent", "old orderly", "new spent"]
    );
    wait_until("the retries", || user.max_offset(RETRIES, 0) == 3);
}

fn topic_config(user: &mut User, topic: &str) -> TopicConfig {
    let request = Request::new(RequestCode::GET_TOPIC_CONFIG).field("topic", topic);
    user.call_ok(&request).unwrap().json_body().unwrap()
}

#[test]
fn a_retry_topic_grows_with_its_group_and_takes_no_retry_that_nobody_could_read() {
    let node = broker().start();
    let mut user = User::of(&node);
    let offset = user.produce(draft("T", 0, "x")).id.physical_offset;
    user.set_group(|group| group.retry_queue_nums = 0);
    user.subscribe(Clustering, &[]);
    for (wanted, queues) in [(3, 3), (1, 3)] {
        user.set_group(|group| group.retry_queue_nums = wanted);
        assert_eq!(topic_config(&mut user, RETRIES).read_queue_nums, queues);
    }
    user.create_topic(RETRIES, 0);
    assert_eq!(
        refusal(user.call(&send_back(offset, 1)).unwrap(), "no queue"),
        1
    );
}

fn batch_of_one(properties: &str) -> Draft<'static> {
    let entry = BatchEntry {
        flag: 0,
        body: b"x",
        properties: properties.as_bytes(),
    };
    let mut body = Vec::new();
    entry.encode(&mut body).unwrap();
    draft("T", 0, body).edit(|it| it.header.batch = true)
}

#[test]
fn a_send_that_asks_for_what_the_broker_lacks_is_refused_by_name() {
    let node = broker().start();
    let mut user = User::of(&node);
    let mut refused = |sent: Draft<'_>, cause| {
        assert_eq!(refusal(user.try_produce(&sent).unwrap(), cause), 13);
    };
    let names = ["__LITE_TOPIC", "INNER_MULTI_DISPATCH", "INNER_NUM"];
    for name in names {
        refused(draft("T", 0, "x").with(name, 1), name);
        refused(
            draft("T", 0, "x").with(name, 1).with("TIMER_DELAY_MS", 1),
            name,
        );
        refused(batch_of_one(&format!("{name}\x011")), name);
    }
    refused(batch_of_one("TIMER_DEL_UNIQKEY\x011"), "TIMER_DEL_UNIQKEY");
    refused(
        batch_of_one("_SYS_MSG_PRIORITY_\x011"),
        "_SYS_MSG_PRIORITY_",
    );
    refused(
        batch_of_one(&format!("a\x01{}", "v".repeat(32_000))),
        "properties",
    );
    refused(
        draft("T", 0, "x").edit(|it| it.header.sys_flag = 0xC0),
        "sysFlag",
    );
    refused(
        draft("T", 0, "x").half().with("PGROUP", "p".repeat(256)),
        "PGROUP",
    );
    assert_eq!(user.max_offset("T", 0), 0);
    // An imported message may have them, and must still be retried.
    user.produce(
        names
            .iter()
            .fold(draft(RETRIES, 0, "x"), |it, name| it.with(name, 1)),
    );
}

#[test]
fn a_priority_picks_the_queue_of_a_plain_message() {
    let node = broker().start();
    let mut user = User::of(&node);
    user.create_topic("T", 4);
    let with = |priority: i32| draft("T", 1, "x").with("_SYS_MSG_PRIORITY_", priority);
    let sent = [
        with(0),
        with(2),
        with(9),
        with(-1),
        with(2).with("__SHARDINGKEY", "a"),
        with(2).with("DELAY", 1),
        with(2).half(),
    ];
    let queue = |sent| user.try_produce(&sent).unwrap().required("queueId");
    assert_eq!(sent.map(queue), [0, 2, 3, 1, 1, 1, 1].map(Ok));
}

#[test]
fn a_consumed_message_that_is_sent_on_loses_its_receipt_and_waits_for_a_new_time() {
    let node = broker().start();
    let mut user = User::of(&node);
    let consumed = draft("T", 0, "x")
        .with("POP_CK", "0 1 2")
        .with("TIMER_OUT_MS", 1);
    let due = Timestamp::now() + Duration::from_millis(500);
    user.produce(consumed.with("TIMER_DELIVER_MS", due));
    let message = user.message("T", 0, 0);
    assert!(message.store_time() >= due);
    assert_eq!(message.property("POP_CK"), None);
}

#[test]
fn a_query_searches_the_index_that_it_names() {
    let node = broker().set("mappedFileSizeCommitLog", 64 << 10).start();
    let mut user = User::of(&node);
    user.produce(draft("T", 0, "given").with("KEYS", "Aa"));
    user.produce(draft("T", 1, "unique").with("UNIQ_KEY", "Aa"));
    let mut times = Vec::new();
    for number in 0..4 {
        user.produce(draft("T", number % 3, number.to_string()).with("TAGS", "Aa"));
        times.push(Timestamp::now());
        // This tag has the same hash.
        for _ in 0..400 {
            user.post(&draft("T", 0, "other").with("TAGS", "BB"))
                .unwrap();
        }
        user.produce(draft("T", 0, "other"));
        wait_until("the clock to move", || {
            times.last() < Some(&Timestamp::now())
        });
    }
    let of_type = |kind: &str, count| query("T", "Aa", count).field("indexType", kind);
    for (request, found) in [
        (of_type("K", 64), &["given"][..]),
        (of_type("U", 64), &["unique"]),
        (
            of_type("K", 64).field("_UNIQUE_KEY_QUERY", true),
            &["unique"],
        ),
        (of_type("T", 64), &["0", "1", "2", "3"]),
        (of_type("T", 2), &["2", "3"]),
        (of_type("T", 2).field("endTimestamp", times[2]), &["1", "2"]),
        (
            of_type("T", 64).field("beginTimestamp", times[1].0 + 1),
            &["2", "3"],
        ),
    ] {
        assert_eq!(
            texts(&Message::all_of(&user.call_ok(&request).unwrap())),
            found
        );
    }
    for (request, cause) in [
        (of_type("X", 64), "indexType"),
        (of_type("K", 64).field("lastKey", "0@T@K@Aa@U@0"), "lastKey"),
    ] {
        assert_eq!(refusal(user.call(&request).unwrap(), cause), 1);
    }
}

#[test]
fn an_update_sets_and_clears_a_topics_order_flag() {
    let node = broker().start();
    let mut user = User::of(&node);
    for order in [true, false] {
        let request = Request::new(RequestCode::UPDATE_AND_CREATE_TOPIC)
            .field("topic", "T")
            .field("readQueueNums", 1)
            .field("writeQueueNums", 1)
            .field("perm", 6);
        user.call_ok(&request.field("order", order)).unwrap();
        assert_eq!(topic_config(&mut user, "T").order, order);
    }
}
