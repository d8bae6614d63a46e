//! Retries, delays, transactions, filters, queries and request-reply, against the real binary.

mod common;
#[path = "messaging/requests.rs"]
mod requests;
#[path = "messaging/settings.rs"]
mod settings;
mod traffic;

use std::collections::BTreeMap;
use std::time::Duration;

use common::{Node, wait_until};
use corestage::model::MessageId;
use corestage::model::MessageModel::Clustering;
use corestage::protocol::body::CheckClientBody;
use corestage::protocol::{Frame, PullHeader, Refusal, Request, RequestCode, Response};
use corestage_shards::{PhysicalOffset, Timestamp};
use traffic::*;

const RETRIES: &str = "%RETRY%Readers";
const DEAD_LETTERS: &str = "%DLQ%Readers";
const EXPIRED: &str = "TRANS_CHECK_MAX_TIME_TOPIC";
const COMMIT: i32 = 8;
const ROLLBACK: i32 = 12;

fn broker() -> Node {
    Node::broker(&[]).set("messageDelayLevel", "1s 1s 1s 1s")
}

fn send_back(offset: PhysicalOffset, level: i32) -> Request {
    Request::new(RequestCode::CONSUMER_SEND_MSG_BACK)
        .field("offset", offset)
        .field("group", GROUP)
        .field("delayLevel", level)
}

fn wait_for_topic(user: &mut User, topic: &str) {
    wait_until(topic, || user.max_offset(topic, 0) > 0);
}

#[test]
fn a_message_that_keeps_failing_backs_off_and_ends_as_a_dead_letter() {
    let node = broker().start();
    let mut user = User::of(&node);
    user.set_group(|group| group.retry_max_times = 2);
    let first = user.produce(draft("T", 1, "poison").half().with("UNIQ_KEY", "U"));
    assert_eq!(
        user.code(send_back(first.id.physical_offset, 0)),
        1,
        "a half message was retried"
    );
    user.call_ok(&first.verdict(COMMIT)).unwrap();
    let original = user.message("T", 1, 0);
    let origin_id = MessageId {
        physical_offset: original.offset(),
        ..first.id
    }
    .to_string();

    let mut failed = original.clone();
    for (offset, level) in [(0, "3"), (1, "4")] {
        let before = Timestamp::now();
        user.call_ok(&send_back(failed.offset(), 0)).unwrap();
        failed = user.message(RETRIES, 0, offset);
        assert!(failed.store_time() >= before + Duration::from_secs(1));
        assert_eq!(
            (failed.record().reconsume_times, failed.property("DELAY")),
            (offset as i32 + 1, Some(level))
        );
        assert_eq!(failed.property("REAL_TOPIC"), Some(RETRIES));
    }
    user.call_ok(&send_back(failed.offset(), 0)).unwrap();
    let dead = user.read_queue(DEAD_LETTERS, 0).remove(0);
    assert_eq!((dead.text(), dead.record().reconsume_times), ("poison", 3));
    assert_eq!(dead.record().born_host, original.record().born_host);
    let properties = ["RETRY_TOPIC", "ORIGIN_MESSAGE_ID", "UNIQ_KEY", "DELAY"]
        .map(|name| dead.property(name).unwrap());
    assert_eq!(properties, ["T", &origin_id, "U", "0"]);
}

#[test]
fn a_send_back_follows_the_request_and_the_group() {
    let node = broker().start();
    let mut user = User::of(&node);
    let offset = user.produce(draft("T", 0, "x")).id.physical_offset;
    user.call_ok(&send_back(offset, -1)).unwrap();
    user.call_ok(&send_back(offset, 0).field("maxReconsumeTimes", 0))
        .unwrap();
    assert_eq!(user.max_offset(DEAD_LETTERS, 0), 2);
    for wrong in [offset.0 + 1, -1, i64::MAX] {
        assert_eq!(user.code(send_back(PhysicalOffset(wrong), 0)), 1);
    }
    user.set_topic(RETRIES, 1, 4);
    assert_eq!(user.code(send_back(offset, -1)), 16);
    user.set_group(|group| group.retry_queue_nums = 0);
    assert_eq!(user.code(send_back(offset, -1)), 0);
    assert_eq!(user.max_offset(DEAD_LETTERS, 0), 2);
}

#[test]
fn a_client_may_send_its_retry_itself() {
    let node = broker().start();
    let mut user = User::of(&node);
    let retry = |times: i32| {
        draft(RETRIES, 0, times.to_string())
            .half()
            .with("DELAY", 1)
            .edit(|draft| {
                (
                    draft.header.reconsume_times,
                    draft.header.max_reconsume_times,
                ) = (times, Some(2));
            })
    };
    // This client announces 5.2.0, whose count includes the try that has just failed.
    user.produce(retry(2));
    user.produce(retry(3));
    assert_eq!(texts(&user.read_queue(DEAD_LETTERS, 0)), ["3"]);
    assert_eq!(user.message(RETRIES, 0, 0).text(), "2");
}

#[test]
fn delayed_messages_come_in_order_never_early_and_are_counted() {
    let mut node = broker().start();
    let mut user = User::of(&node);
    user.create_topic("Doomed", 2);
    let start = Timestamp::now();
    for queue in 0..2 {
        user.produce(draft("Doomed", queue, "x").with("DELAY", 1));
        for text in ["a", "b", "c"] {
            user.produce(
                draft("T", queue, text)
                    .with("DELAY", 99)
                    .with("TIMER_DELAY_SEC", 3600),
            );
        }
    }
    user.call_ok(&Request::new(RequestCode::DELETE_TOPIC_IN_BROKER).field("topic", "Doomed"))
        .unwrap();
    for queue in 0..2 {
        wait_until("the deliveries", || user.max_offset("T", queue) == 3);
        let delivered = user.read_queue("T", queue);
        assert_eq!(texts(&delivered), ["a", "b", "c"]);
        assert!(delivered[0].store_time() >= start + Duration::from_secs(1));
        let properties =
            ["DELAY", "REAL_TOPIC", "REAL_QID"].map(|name| delivered[0].property(name).unwrap());
        assert_eq!(properties, ["4", "T", &queue.to_string()]);
    }
    assert_eq!(user.delay_offsets()[&4], 6);
    assert!(node.terminate().success());
    let file = std::fs::read(node.store().join("config/delayOffset.json")).unwrap();
    let saved: BTreeMap<String, BTreeMap<u32, u64>> = corestage::json::from_slice(&file).unwrap();
    assert_eq!(saved["offsetTable"][&4], 6);
}

#[test]
fn a_timer_fires_at_its_time_and_only_once_for_a_forwarded_message() {
    let node = broker().start();
    let mut user = User::of(&node);
    user.produce(draft("T", 0, "far").with("TIMER_DELAY_SEC", 3600));
    user.produce(draft("T", 0, "past").with("TIMER_DELIVER_MS", 1));
    let start = Timestamp::now();
    user.produce(draft("T", 0, "near").with("TIMER_DELAY_MS", 300));
    let near = user.message("T", 0, 1);
    assert!(near.store_time() >= start + Duration::from_millis(300));
    user.produce(
        draft("T", 0, "forwarded")
            .edit(|draft| draft.properties = near.record().properties.to_vec()),
    );
    assert_eq!(
        texts(&user.read_queue("T", 0)),
        ["past", "near", "forwarded"]
    );
}

#[test]
fn the_first_verdict_is_final_and_waits_for_no_flush() {
    let node = broker().set("flushIntervalCommitLog", 3_600_000).start();
    let mut user = User::of(&node);
    let [kept, dropped] = ["kept", "dropped"].map(|text| user.produce(draft("T", 0, text).half()));
    assert_eq!(user.code(kept.verdict(0)), 0);
    assert_eq!(user.code(kept.verdict(4)), 1);
    assert_eq!(
        user.code(kept.verdict(COMMIT).field("producerGroup", "Others")),
        1
    );
    assert_eq!(
        user.code(kept.verdict(COMMIT).field("tranStateTableOffset", 77)),
        1
    );
    assert_eq!(
        user.code(kept.verdict(COMMIT).field("commitLogOffset", -5)),
        1
    );
    assert_eq!(user.max_offset("T", 0), 0);

    let verdicts = [
        (kept, COMMIT),
        (dropped, ROLLBACK),
        (kept, COMMIT),
        (kept, ROLLBACK),
        (dropped, COMMIT),
    ];
    let pipelined = verdicts.map(|(half, verdict)| user.send(&half.verdict(verdict)).unwrap());
    assert_eq!(
        pipelined.map(|opaque| user.response(opaque).unwrap().response_code().0),
        [0, 0, 1, 1, 1]
    );
    let delivered = user.read_queue("T", 0);
    assert_eq!(texts(&delivered), ["kept"]);
    let record = delivered[0].record();
    assert_eq!(
        (record.sys_flag, record.prepared_offset),
        (COMMIT, kept.id.physical_offset)
    );
}

fn checking_broker(checks_max: u32) -> Node {
    broker()
        .set("transactionTimeOut", 0)
        .set("transactionCheckInterval", 30)
        .set("transactionCheckMax", checks_max)
}

/// The next check: the names to answer with, and the message.
fn next_check(producer: &mut User) -> (Receipt, Message) {
    let check = producer.request().unwrap();
    assert!(check.request_code() == RequestCode::CHECK_TRANSACTION_STATE && check.is_one_way());
    let receipt = Receipt {
        id: check.required("offsetMsgId").unwrap(),
        queue_offset: check.required("tranStateTableOffset").unwrap(),
    };
    assert_eq!(
        check.required("commitLogOffset"),
        Ok(receipt.id.physical_offset)
    );
    (receipt, Message::all_of(&check).remove(0))
}

#[test]
fn a_transaction_is_checked_only_when_a_producer_is_there_then_expires_and_can_be_resumed() {
    let mut node = checking_broker(2).start();
    let (mut user, mut producer) = (User::of(&node), User::of(&node));
    user.produce(
        draft("T", 1, "immune")
            .half()
            .with("CHECK_IMMUNITY_TIME_IN_SECONDS", 3600),
    );
    let half = user.produce(draft("T", 1, "doubt").half().with("UNIQ_KEY", "U"));
    // Another group's transaction shows that whole rounds have passed with none of our producers there.
    let mut witness = User::of(&node);
    witness.join("witness", "Witnesses");
    user.produce(draft("T", 1, "witness").half().with("PGROUP", "Witnesses"));
    wait_for_topic(&mut user, EXPIRED);

    producer.join("producer", PRODUCERS);
    for times in ["1", "2"] {
        let (named, message) = next_check(&mut producer);
        assert_eq!(
            (named, message.text(), message.record().topic),
            (half, "doubt", "T")
        );
        assert_eq!(message.property("TRANSACTION_CHECK_TIMES"), Some(times));
    }
    let expired = user.message(EXPIRED, 0, 1);
    assert_eq!(
        (expired.text(), expired.property("REAL_TOPIC")),
        ("doubt", Some("T"))
    );
    assert_eq!(user.code(half.verdict(COMMIT)), 1);

    let resume = |physical_offset| {
        Request::new(RequestCode::RESUME_CHECK_HALF_MESSAGE).field(
            "msgId",
            MessageId {
                physical_offset,
                ..half.id
            },
        )
    };
    assert_eq!(user.code(resume(half.id.physical_offset)), 1);
    node.kill();
    node.configure("transactionCheckMax", 60_000);
    node.restart();
    let mut user = User::of(&node);
    user.call_ok(&resume(expired.offset())).unwrap();
    user.join("user", PRODUCERS);
    let (resumed, _) = next_check(&mut user);
    user.call_ok(&resumed.verdict(COMMIT)).unwrap();
    assert_eq!(texts(&user.read_queue("T", 1)), ["doubt"]);
    assert_eq!(texts(&user.read_queue(EXPIRED, 0)), ["witness", "doubt"]);
}

#[test]
fn checks_go_to_the_producers_in_turn() {
    let node = checking_broker(60_000).start();
    let mut producers = [User::of(&node), User::of(&node)];
    producers[0].join("first", PRODUCERS);
    producers[1].join("second", PRODUCERS);
    let half = producers[0].produce(draft("T", 0, "x").half());
    assert_eq!(
        producers.each_mut().map(|producer| next_check(producer).0),
        [half, half]
    );
}

#[test]
fn transactions_can_be_switched_off() {
    let node = broker().set("rejectTransactionMessage", true).start();
    assert_eq!(User::of(&node).send_code(draft("T", 0, "x").half()), 16);
}

#[test]
fn sql_filters_work_per_pull_by_heartbeat_and_on_retries() {
    let node = broker()
        .set("enablePropertyFilter", true)
        .set("filterSupportRetry", true)
        .start();
    let mut user = User::of(&node);
    let offsets = [1, 5, 9].map(|size| {
        user.produce(draft("T", 0, size.to_string()).with("size", size))
            .id
            .physical_offset
    });
    let own = |text: &'static str| PullHeader {
        subscription: Some(text.into()),
        expression_type: "SQL92".into(),
        ..pull("T", 0, 0)
    };
    let shared = |topic| PullHeader {
        subscription: None,
        ..pull(topic, 0, 0)
    };
    assert_eq!(
        texts(&Message::all_of(&user.pull(own("size BETWEEN 2 AND 6")))),
        ["5"]
    );
    assert_eq!(
        [
            user.pull_code(own("size > 9")),
            user.pull_code(own("size >"))
        ],
        [20, 23]
    );
    for (text, code) in [("size > 1", 0), ("size >", 23)] {
        let body = CheckClientBody {
            subscription_data: Some(subscription("T", "SQL92", text, 1)),
            ..Default::default()
        };
        assert_eq!(
            user.code(Request::new(RequestCode::CHECK_CLIENT_CONFIG).json_body(&body)),
            code
        );
    }
    user.subscribe(Clustering, &[subscription("T", "SQL92", "size >", 1)]);
    assert_eq!(user.pull_code(shared("T")), 27);
    user.subscribe(
        Clustering,
        &[
            subscription("T", "SQL92", "size <> 5", 2),
            subscription(RETRIES, "TAG", "*", 2),
        ],
    );
    assert_eq!(texts(&Message::all_of(&user.pull(shared("T")))), ["1", "9"]);

    for offset in offsets {
        user.call_ok(&send_back(offset, 1)).unwrap();
    }
    wait_until("the retries", || user.max_offset(RETRIES, 0) == 3);
    assert_eq!(
        texts(&Message::all_of(&user.pull(shared(RETRIES)))),
        ["1", "9"]
    );
    assert_eq!(
        user.pull_code(PullHeader {
            queue_offset: 1,
            max_msg_nums: 1,
            ..shared(RETRIES)
        }),
        20
    );
}

fn query(topic: &str, key: &str, count: i32) -> Request {
    Request::new(RequestCode::QUERY_MESSAGE)
        .field("topic", topic)
        .field("key", key)
        .field("maxNum", count)
        .field("beginTimestamp", 0)
        .field("endTimestamp", i64::MAX)
}

#[test]
fn messages_are_found_by_key_and_offset_on_every_shard_and_segment() {
    let node = broker()
        .set("mappedFileSizeCommitLog", 64 << 10)
        .set("traceTopicEnable", true)
        .start();
    let mut user = User::of(&node);
    let receipts = [0, 1, 2, 3].map(|number| {
        let sent =
            draft("T", number % 2, number.to_string()).with("KEYS", format!("all k{number}"));
        let receipt = user.produce(sent.with("UNIQ_KEY", format!("U{number}")));
        user.produce(draft("T", number % 2, [0; 50_000]));
        let stored = Timestamp::now();
        wait_until("the clock to move", || Timestamp::now() > stored);
        receipt
    });
    user.produce(draft("RMQ_SYS_TRACE_TOPIC", 0, "trace").with("KEYS", "all"));
    let mut find = |request: Request| Message::all_of(&user.call_ok(&request).unwrap());
    let all = find(query("T", "all", 64));
    assert_eq!(texts(&all), ["0", "1", "2", "3"]);
    assert_eq!(texts(&find(query("T", "all", 3))), ["1", "2", "3"]);
    assert_eq!(
        texts(&find(
            query("T", "all", 64).field("endTimestamp", all[1].store_time())
        )),
        ["0", "1"]
    );
    assert_eq!(
        texts(&find(query("T", "U2", 0).field("_UNIQUE_KEY_QUERY", true))),
        ["2"]
    );
    assert_eq!(
        texts(&find(query("RMQ_SYS_TRACE_TOPIC", "all", 64))),
        ["trace"]
    );
    let view = |offset: i64| Request::new(RequestCode::VIEW_MESSAGE_BY_ID).field("offset", offset);
    assert_eq!(
        receipts.map(|receipt| find(view(receipt.id.physical_offset.0)).remove(0)),
        *all
    );
    assert_eq!(user.code(query("T", "none", 64)), 22);
    assert_eq!(
        [all[0].offset().0 + 4, -1, i64::MAX].map(|offset| user.code(view(offset))),
        [1; 3]
    );
}

#[test]
fn the_answer_to_a_query_fits_one_frame() {
    let node = broker().start();
    let mut user = User::of(&node);
    for number in 0..5 {
        user.produce(draft("T", number % 2, vec![0; 4 << 20]).with("KEYS", "big"));
    }
    assert_eq!(
        Message::all_of(&user.call_ok(&query("T", "big", 64)).unwrap()).len(),
        3
    );
}

#[test]
fn a_reply_is_pushed_to_its_requester_and_stored() {
    const REPLIES: &str = "DefaultCluster_REPLY_TOPIC";
    let node = broker().start();
    let (mut requester, mut responder) = (User::of(&node), User::of(&node));
    requester.join("asker", PRODUCERS);
    let reply = |code, client: &str| {
        draft(REPLIES, 0, "pong")
            .with("REPLY_TO_CLIENT", client)
            .edit(|draft| draft.code = code)
    };
    let mut exchange = |code, answer: Response| -> Frame {
        let opaque = responder.post(&reply(code, "asker")).unwrap();
        let push = requester.request().unwrap();
        assert_eq!(
            (push.request_code(), push.body()),
            (RequestCode::PUSH_REPLY_MESSAGE_TO_CLIENT, &b"pong"[..])
        );
        assert!(
            push.required::<String>("properties")
                .unwrap()
                .contains("PUSH_REPLY_TIME\x01")
        );
        assert_eq!(
            push.required("storeHost"),
            Ok(node.broker_addr().to_string())
        );
        requester.reply(&push, answer).unwrap();
        responder.response(opaque).unwrap()
    };
    assert_eq!(
        Receipt::of(&exchange(
            RequestCode::SEND_REPLY_MESSAGE,
            Response::success()
        ))
        .queue_offset,
        0
    );
    let refused = exchange(
        RequestCode::SEND_REPLY_MESSAGE_V2,
        Refusal::system_error("no").into(),
    );
    assert_eq!(refused.response_code().0, 1);
    assert_eq!(
        responder.send_code(reply(RequestCode::SEND_REPLY_MESSAGE_V2, "stranger")),
        1
    );
    assert_eq!(responder.read_queue(REPLIES, 0).len(), 3);
}
