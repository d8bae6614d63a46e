//! Recalling timer messages.

use std::time::Duration;

use corestage::model::RecallHandle;
use corestage::protocol::{Request, RequestCode};
use corestage_shards::Timestamp;

use crate::broker;
use crate::traffic::*;

fn timer(key: &str, due: Timestamp) -> Draft<'static> {
    let timer = draft("T", 1, key).with("UNIQ_KEY", key);
    timer.with("TIMER_DELIVER_MS", due)
}

fn send(user: &mut User, key: &str, due: Timestamp) -> RecallHandle {
    let answer = user.try_produce(&timer(key, due)).unwrap();
    RecallHandle::parse(&answer.required::<String>("recallHandle").unwrap()).unwrap()
}

fn recall(handle: impl ToString) -> Request {
    Request::new(RequestCode::RECALL_MESSAGE)
        .field("topic", "T")
        .field("recallHandle", handle.to_string())
}

#[test]
fn a_recall_holds_through_kill_9_and_a_late_one_says_so() {
    let mut node = broker().start();
    let mut user = User::of(&node);
    // A machine that is too slow for one try gets more time in the next.
    let mut seconds = (0..).map(|power| Duration::from_secs(1 << power));
    let (due, skipped) = loop {
        let due = Timestamp::now() + seconds.next().unwrap();
        let [own, apaches, _] = ["own", "apache's", "by-key"].map(|it| send(&mut user, it, due));
        let apaches = RecallHandle {
            due: Timestamp(due.0 / 1000 * 1000 + 1),
            origin: None,
            ..apaches
        };
        let by_key = timer("marker", due).with("TIMER_DEL_UNIQKEY", "T+by-key");
        let codes = [&own, &own, &apaches].map(|it| user.code(recall(it)));
        if codes == [0; 3] && user.send_code(by_key) == 0 {
            break (due, user.max_offset("T", 1));
        }
        assert!(Timestamp::now().0 >= due.0 - 1000, "{codes:?}");
    };
    let kept = send(
        &mut user,
        "kept",
        due.max(Timestamp::now() + Duration::from_millis(500)),
    );
    node.kill();
    node.restart();

    let mut user = User::of(&node);
    assert_eq!(user.message("T", 1, skipped).text(), "kept");
    assert_eq!(user.code(recall(&kept)), 604);
    let too_late = timer("marker", kept.due).with("TIMER_DEL_UNIQKEY", "kept");
    assert_eq!(user.send_code(too_late), 604);
}

#[test]
fn a_handle_recalls_only_the_message_that_it_names() {
    let node = broker().start();
    let mut user = User::of(&node);
    user.create_topic("Other", 1);
    let handle = send(
        &mut user,
        "key",
        Timestamp::now() + Duration::from_secs(3600),
    );
    let edited = |edit: fn(&mut RecallHandle)| {
        let mut handle = handle.clone();
        edit(&mut handle);
        recall(handle)
    };
    for wrong in [
        recall("no handle"),
        recall(&handle).field("topic", "Other"),
        edited(|it| it.topic = corestage_shards::Topic::new("Other")).field("topic", "Other"),
        edited(|it| it.broker_name.push('x')),
        edited(|it| it.unique_key.push('x')),
        edited(|it| it.due.0 += 1),
    ] {
        assert_eq!(user.code(wrong.clone()), 604, "{wrong:?}");
    }
    // As after an import.
    let moved = edited(|it| it.origin.as_mut().unwrap().0 += 1);
    let id: String = user.call_ok(&moved).unwrap().required("msgId").unwrap();
    assert_eq!(id, "key");

    let off = Request::new(RequestCode::UPDATE_BROKER_CONFIG).body("recallMessageEnable=false");
    user.call_ok(&off).unwrap();
    assert_eq!(user.code(recall(&handle)), 16);
}
