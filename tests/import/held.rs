//! Delays, timers and transactions, and the physical offsets that running clients still hold.

use corestage::protocol::{Request, RequestCode};
use corestage_shards::Timestamp;

use crate::apache::{Apache, Letter, SCHEDULE, Stored, letter};
use crate::common::wait_until;
use crate::traffic::{GROUP, Message, PRODUCERS, User, draft};
use crate::{TOPIC, dues, import, target};

const WHEEL: &str = "rmq_sys_wheel_timer";
const HOUR: i64 = 3_600_000;

fn verdict(old: &mut Apache, halves: &str) {
    old.put(&letter("RMQ_SYS_TRANS_OP_HALF_TOPIC", 0, halves).with("TAGS", "d"));
}

fn commit(at: i64, number: u64) -> Request {
    Request::new(RequestCode::END_TRANSACTION)
        .field("producerGroup", PRODUCERS)
        .field("tranStateTableOffset", number)
        .field("commitLogOffset", at)
        .field("commitOrRollback", 8)
}

#[test]
fn a_delay_keeps_its_due_time_and_fires_once_whatever_the_saved_progress() {
    for progress in [r#"{"offsetTable":{1:1}}"#, "{"] {
        let mut old = Apache::new();
        let delayed = |topic, body, level: u32| {
            letter(topic, 2, body)
                .with("DELAY", level)
                .held_in(SCHEDULE, level - 1)
        };
        for body in ["saved", "delivered", "overdue"] {
            old.put(&Letter {
                tag: old.now + 1,
                ..delayed(TOPIC, body, 1)
            });
        }
        let overdue = old.now;
        old.put(&delayed(TOPIC, "saved", 1).to(TOPIC, 2));
        old.put(&delayed(TOPIC, "delivered", 1).to(TOPIC, 2));
        // The old broker's second level was an hour, and its last message has no row yet.
        let later = old.now + HOUR;
        old.put(&Letter {
            tag: later,
            ..delayed(TOPIC, "later", 2)
        });
        old.dispatches = false;
        old.put(&delayed(TOPIC, "last", 2));
        old.put(&delayed("Gone", "orphan", 2));
        old.put(&delayed(TOPIC, "by the config", 17));
        old.write("config/delayOffset.json", progress);
        old.kill(0);

        let node = target();
        let counts = import(old.root(), &node, &[]);
        assert_eq!(
            [&counts["leftOut"]["settled"], &counts["leftOut"]["deleted"]],
            [2, 1]
        );
        assert_eq!(dues(&node), [overdue, later, later + 1, later + 3]);
        let node = node.start();
        let mut user = User::of(&node);
        assert_eq!(user.message(TOPIC, 2, 2).property("DELAY"), Some("1"));
        assert_eq!(
            user.listing(TOPIC, 2),
            ["0:saved", "1:delivered", "2:overdue"]
        );
    }
}

#[test]
fn a_timer_of_the_wheel_is_kept_unless_it_has_fired_or_was_cancelled() {
    let mut old = Apache::new();
    let (past, future) = (old.now, Timestamp::now().0 + HOUR);
    let timer = |body, slot: i64| {
        letter(TOPIC, 1, body)
            .with("TIMER_OUT_MS", slot)
            .held_in(WHEEL, 0)
    };
    old.put(&timer("long ago", past - 5000));
    old.put(&timer("fired", past));
    old.put(&timer("missed", past));
    old.put(&timer("exact", future).with("TIMER_DELIVER_MS", future + 123));
    old.put(&timer("rolled", future + 5000));
    old.put(&timer("cancelled", future));
    old.put(&timer("also cancelled", future));
    old.put(&timer("marker", future).with("TIMER_DEL_UNIQKEY", "Orders+key-cancelled"));
    old.put(&timer("old marker", future).with("TIMER_DEL_UNIQKEY", "key-also cancelled"));
    old.put(&timer("rolled", future + 5000).with("TIMER_ROLL_TIMES", 1));
    old.put(&timer("cancelled", future).with("TIMER_ROLL_TIMES", 1));
    old.put(&letter(TOPIC, 1, "fired").with("TIMER_OUT_MS", past));
    old.put(&timer("not taken in", past - 3000));
    old.write(
        "config/timercheck",
        [past - 1000, 0, 11, 11].map(i64::to_be_bytes).concat(),
    );

    let node = target();
    import(old.root(), &node, &[]);
    assert_eq!(
        dues(&node),
        [past - 2000, past + 1000, future + 123, future + 6000]
    );
    let node = node.start();
    let mut user = User::of(&node);
    user.message(TOPIC, 1, 2);
    assert_eq!(
        user.listing(TOPIC, 1),
        ["0:fired", "1:not taken in", "2:missed"]
    );
}

#[test]
fn only_open_transactions_are_checked_and_no_old_offset_names_anything() {
    let mut old = Apache::new();
    let half = |body| letter(TOPIC, 0, body).half();
    let again = |body| half(body).with("TRANSACTION_CHECK_TIMES", 1);
    let mut stale: Vec<Stored> = Vec::new();
    for body in [
        "open",
        "rolled back",
        "no verdict stored",
        "settled late",
        "raced",
        "parked",
    ] {
        stale.push(old.put(&half(body)));
    }
    stale.push(old.put(&again("open")));
    old.put(&again("settled late"));
    let committed = Letter {
        sys_flag: 8,
        prepared_offset: stale[2].at,
        ..half("no verdict stored")
    };
    stale.push(old.put(&committed.to(TOPIC, 0)));
    verdict(&mut old, "1,3,4,");
    old.put(&again("raced"));
    old.put(&half("parked").to("TRANS_CHECK_MAX_TIME_TOPIC", 0));
    old.kill(0);

    let node = target()
        .set("shardCount", 1)
        .set("transactionCheckInterval", 50);
    assert_eq!(import(old.root(), &node, &[])["openTransactions"], 1);
    let node = node.set("transactionCheckMax", 60_000).start();
    let mut user = User::of(&node);
    user.produce(draft(TOPIC, 1, "new"));
    for Stored { at, offset, .. } in stale {
        assert_eq!(user.code(commit(at as i64, offset)), 1);
        let back = Request::new(RequestCode::CONSUMER_SEND_MSG_BACK).field("group", GROUP);
        assert_eq!(
            user.code(back.field("offset", at).field("delayLevel", -1)),
            1
        );
    }
    assert_eq!(user.listing(TOPIC, 0), ["0:no verdict stored"]);

    let mut producer = User::of(&node);
    producer.join("writer", PRODUCERS);
    let check = producer.request().unwrap();
    let asked = Message::all_of(&check).remove(0);
    assert_eq!(
        (asked.text(), asked.property("TRANSACTION_CHECK_TIMES")),
        ("open", Some("2"))
    );
    let names =
        ["commitLogOffset", "tranStateTableOffset"].map(|it| check.required::<i64>(it).unwrap());
    assert_eq!(user.code(commit(names[0], names[1] as u64)), 0);
    wait_until("the commit", || user.max_offset(TOPIC, 0) == 2);
    assert_eq!(user.listing(TOPIC, 0), ["0:no verdict stored", "1:open"]);
}
