//! What POP consumers of RocketMQ 5 had not acknowledged.

use corestage::protocol::{Request, RequestCode};
use serde_json::{Value, json};

use crate::apache::{Apache, Letter, letter};
use crate::traffic::{Message, User};
use crate::{TOPIC, assert_refused, import, target};

const GROUP: &str = "pop_pers";
const RETRIES: &str = "%RETRY%pop_pers";
const POP_RETRIES: &str = "%RETRY%pop_pers_Orders";
const REVIVE: &str = "rmq_sys_REVIVE_LOG_DefaultCluster";

fn source(offsets: Value) -> Apache {
    let old = Apache::new();
    old.topics(&[TOPIC, POP_RETRIES]);
    let groups = json!({"subscriptionGroupTable": {GROUP: {"groupName": GROUP}}});
    old.write("config/subscriptionGroup.json", groups.to_string());
    old.write(
        "config/consumerOffset.json",
        json!({"offsetTable": offsets}).to_string(),
    );
    old
}

/// A checkpoint or an acknowledgement, for the pop at `start` and `time`.
fn note(tag: &str, (topic, start, time): (&str, u64, i64), mut body: Value) -> Letter {
    let common = json!({"c": GROUP, "t": topic, "q": 0, "so": start, "pt": time});
    body.as_object_mut()
        .unwrap()
        .extend(common.as_object().unwrap().clone());
    letter(REVIVE, 0, &body.to_string()).with("TAGS", tag)
}

fn in_wheel(note: Letter) -> Letter {
    note.with("TIMER_OUT_MS", i64::MAX / 2)
        .held_in("rmq_sys_wheel_timer", 0)
}

#[test]
fn unacknowledged_messages_and_unread_retries_go_to_the_groups_retry_topic() {
    let mut old = source(json!({
        "Orders@pop_pers": {"0": 8},
        format!("{POP_RETRIES}@{GROUP}"): {"0": 2},
        format!("{REVIVE}@CID_RMQ_SYS_REVIVE_GROUP"): {"0": 0},
    }));
    let modes = json!({TOPIC: {GROUP: {"mode": "POP", "popShareQueueNum": 3, "topic": TOPIC}}});
    old.write(
        "config/messageRequestMode.json",
        json!({"messageRequestModeMap": modes}).to_string(),
    );
    old.fill(TOPIC, 0, "m", 10);
    old.fill(POP_RETRIES, 0, "r", 3);
    for note in [
        // Apache's broker has dealt with this one.
        note("ck", (TOPIC, 0, 1), json!({"n": 1, "d": [0]})),
        note(
            "ck",
            (TOPIC, 1, 2),
            json!({"n": 3, "d": [0, 1, 3], "bm": 1}),
        ),
        in_wheel(note("ack", (TOPIC, 1, 2), json!({"ao": 2}))),
        in_wheel(note("ck", (TOPIC, 5, 3), json!({"n": 3}))),
        in_wheel(note("bAck", (TOPIC, 5, 3), json!({"aol": [5, 6, 7]}))),
        // A change of the invisible time is a new checkpoint and an ack of the old one.
        in_wheel(note("ck", (TOPIC, 6, 4), json!({"n": 1, "d": [0]}))),
        // The saved offset has not passed these.
        in_wheel(note("ck", (TOPIC, 8, 5), json!({"n": 2}))),
        in_wheel(note("ck", (POP_RETRIES, 1, 6), json!({"n": 1}))),
    ] {
        old.put(&note);
    }

    let node = target();
    let report = import(old.root(), &node, &[]);
    assert_eq!(
        [&report["unacknowledged"], &report["pendingDelays"]],
        [4, 0]
    );
    let node = node.start();
    let mut user = User::of(&node);
    let describe = |it: &Message| {
        let (topic, times) = (
            it.property("RETRY_TOPIC").unwrap(),
            it.record().reconsume_times,
        );
        format!("{} {topic} {times}", it.text().trim_end())
    };
    let retries = Vec::from_iter(user.consume(RETRIES, 0).iter().map(describe));
    assert_eq!(
        retries,
        ["m4 Orders 3", "m6 Orders 3", "r1 Orders 3", "r2 Orders 2"]
    );

    let mut ask = |request: Request| {
        String::from_utf8(user.call_ok(&request).unwrap().body().to_vec()).unwrap()
    };
    let progress = ask(Request::new(RequestCode::GET_CONSUME_STATS).field("consumerGroup", GROUP));
    assert!(
        progress.contains(&format!("{RETRIES:?}")) && !progress.contains(POP_RETRIES),
        "{progress}"
    );
    let groups = ask(Request::new(RequestCode::GET_ALL_SUBSCRIPTIONGROUP_CONFIG));
    assert!(
        groups.contains(r#""Orders":{"mode":"POP","popShareQueueNum":3}"#),
        "{groups}"
    );
}

#[test]
fn the_copies_follow_what_the_retry_topic_has() {
    let mut old = source(json!({format!("{RETRIES}@{GROUP}"): {"0": 1}}));
    old.topics(&[TOPIC, POP_RETRIES, RETRIES]);
    old.put(&letter(POP_RETRIES, 0, "popped"));
    old.fill(RETRIES, 0, "pulled", 2);
    let node = target();
    import(old.root(), &node, &[]);
    assert_eq!(
        User::of(&node.start()).listing(RETRIES, 0),
        ["0:pulled0", "1:pulled1", "2:popped"]
    );
}

#[test]
fn a_checkpoint_that_cannot_be_followed_stops_the_import() {
    let mut old = source(json!({}));
    old.fill(TOPIC, 0, "m", 1);
    old.put(&note("ck", (TOPIC, 1, 1), json!({"n": 1})));
    // It may be from before the topic was deleted and made again.
    assert_eq!(import(old.root(), &target(), &[])["unacknowledged"], 0);
    old.dispatches = false;
    old.fill(TOPIC, 0, "unlisted", 1);
    assert_refused(old.root(), &target(), &[], "consume queue");
    old.put(&letter(REVIVE, 0, "{").with("TAGS", "ck"));
    assert_refused(old.root(), &target(), &[], "of POP is unreadable");
}
