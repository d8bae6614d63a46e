//! kill -9 at random moments, under load. A failing test prints its seed; `CORESTAGE_TEST_SEED`
//! repeats the choices, though not the timing.

mod common;
mod traffic;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use common::{Node, wait_until};
use corestage::net::blocking::Error;
use corestage_shards::Timestamp;
use fastrand::Rng;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use traffic::*;

const QUEUES: i32 = 4;
const KILLS: usize = 5;
const WRITERS: usize = 2;
const COMMIT: i32 = 8;
const EXPIRED: &str = "TRANS_CHECK_MAX_TIME_TOPIC";

fn seeded() -> Rng {
    let seed = std::env::var("CORESTAGE_TEST_SEED")
        .map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap());
    println!("CORESTAGE_TEST_SEED={seed}");
    Rng::with_seed(seed)
}

fn broker(flush_mode: &str) -> Node {
    Node::broker(&[])
        .set("flushDiskType", flush_mode)
        .set("mappedFileSizeCommitLog", 128 << 10)
}

/// What a writer has for one life of the broker.
struct Writer<'a> {
    user: User,
    /// Starts every body that it sends.
    name: String,
    rng: Rng,
    progress: &'a AtomicUsize,
}

/// Kills the broker again and again, each time after a random number of steps of the writers, which
/// work until their connections break. Leaves it running, and gives all that the writers noted.
fn kill_repeatedly<T: Send>(
    node: &mut Node,
    steps: std::ops::Range<usize>,
    work: impl Fn(Writer<'_>, &mut Vec<T>) -> Result<(), Error> + Sync,
) -> Vec<T> {
    let (mut rng, mut notes) = (seeded(), Vec::new());
    for life in 0..KILLS {
        let (progress, goal) = (AtomicUsize::new(0), rng.usize(steps.clone()));
        thread::scope(|scope| {
            let writers = Vec::from_iter((0..WRITERS).map(|number| {
                let name = format!("{life}.{number}");
                let writer = Writer {
                    user: User::of(node),
                    name,
                    rng: rng.fork(),
                    progress: &progress,
                };
                scope.spawn(|| {
                    let mut notes = Vec::new();
                    let end = work(writer, &mut notes);
                    assert!(matches!(end, Err(Error::Closed | Error::Io(_))), "{end:?}");
                    notes
                })
            }));
            let failed = || writers.iter().any(|writer| writer.is_finished());
            wait_until("the writers", || {
                progress.load(Ordering::Relaxed) >= goal || failed()
            });
            node.kill();
            notes.extend(
                writers
                    .into_iter()
                    .flat_map(|writer| writer.join().unwrap()),
            );
        });
        node.restart();
    }
    notes
}

fn read_topic(user: &mut User, topic: &str) -> Vec<Vec<Message>> {
    (0..QUEUES)
        .map(|queue| user.read_queue(topic, queue))
        .collect()
}

/// A body's writer, and its number among that writer's messages to its queue.
fn signature(message: &Message) -> (&str, usize) {
    let mut words = message.text().split(' ');
    (
        words.next().unwrap(),
        words.next().unwrap().parse().unwrap(),
    )
}

/// Each writer's messages must be all those that it sent up to some point, once each and in order.
fn assert_no_gap_or_repeat(queue: &[Message]) {
    let mut next = BTreeMap::new();
    for (writer, number) in queue.iter().map(signature) {
        let expected = next.entry(writer).or_insert(0);
        assert_eq!(number, *expected, "writer {writer}");
        *expected += 1;
    }
}

fn acknowledged_sends_survive(flush_mode: &str) {
    let mut node = broker(flush_mode).start();
    User::of(&node).create_topic("T", QUEUES as u32);
    let acknowledged = kill_repeatedly(&mut node, 300..900, |mut writer, acknowledged| {
        let (mut in_flight, mut sent) = (VecDeque::new(), [0; QUEUES as usize]);
        loop {
            let queue = writer.rng.usize(..sent.len());
            let body = format!(
                "{} {} {}",
                writer.name,
                sent[queue],
                "x".repeat(writer.rng.usize(..3000))
            );
            sent[queue] += 1;
            in_flight.push_back((
                writer.user.post(&draft("T", queue as i32, &body))?,
                queue,
                body,
            ));
            if in_flight.len() == 32 {
                let (opaque, queue, body) = in_flight.pop_front().unwrap();
                acknowledged.push((queue, Receipt::of(&writer.user.response(opaque)?), body));
                writer.progress.fetch_add(1, Ordering::Relaxed);
            }
        }
    });
    let queues = read_topic(&mut User::of(&node), "T");
    queues
        .iter()
        .for_each(|queue| assert_no_gap_or_repeat(queue));
    assert!(acknowledged.len() >= 300 * KILLS);
    for (queue, receipt, body) in acknowledged {
        let stored = queues[queue]
            .get(receipt.queue_offset as usize)
            .expect("an acknowledged message is lost");
        assert_eq!(
            (stored.text(), stored.offset()),
            (&*body, receipt.id.physical_offset)
        );
    }
}

#[test]
fn acknowledged_sends_survive_kills_under_async_flush() {
    acknowledged_sends_survive("ASYNC_FLUSH");
}

#[test]
fn acknowledged_sends_survive_kills_under_sync_flush() {
    acknowledged_sends_survive("SYNC_FLUSH");
}

#[test]
fn a_store_written_on_all_cores_opens_on_one() {
    let mut node = broker("ASYNC_FLUSH").set("shardCount", 3).start();
    let mut user = User::of(&node);
    for number in 0..400 {
        user.produce(draft("T", number % QUEUES, format!("{number:2000}")));
    }
    let written = read_topic(&mut user, "T");
    node.kill();

    // The server inherits the CPUs of the thread that starts it.
    let (all, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set((0..CpuSet::MAX_CPU).find(|&cpu| all.is_set(cpu)).unwrap());
    sched_setaffinity(None, &one).unwrap();
    node.restart();
    sched_setaffinity(None, &all).unwrap();
    let mut user = User::of(&node);
    assert!(read_topic(&mut user, "T") == written);
    assert!((0..QUEUES).all(|queue| user.produce(draft("T", queue, "more")).queue_offset == 100));
}

#[test]
fn delayed_messages_survive_kills_and_come_once_and_never_early() {
    let mut node = broker("ASYNC_FLUSH").set("messageDelayLevel", "1s").start();
    let mut user = User::of(&node);
    user.create_topic("Levels", QUEUES as u32);
    user.create_topic("Timers", QUEUES as u32);
    let acknowledged = kill_repeatedly(&mut node, 200..600, |mut writer, acknowledged| {
        let mut sent = [0; QUEUES as usize];
        loop {
            let queue = writer.rng.usize(..sent.len());
            let body = format!("{} {} {queue:300}", writer.name, sent[queue]);
            sent[queue] += 1;
            let now = Timestamp::now().0;
            let due = now + writer.rng.i64(1..150);
            let level = draft("Levels", queue as i32, &body)
                .with("DELAY", 1)
                .with("due", now + 1000);
            let timer = draft("Timers", queue as i32, &body)
                .with("TIMER_DELIVER_MS", due)
                .with("due", due);
            for sent in [level, timer] {
                writer.user.try_produce(&sent)?.success()?;
            }
            acknowledged.push(body);
            writer.progress.fetch_add(1, Ordering::Relaxed);
        }
    });
    let mut user = User::of(&node);
    for topic in ["Levels", "Timers"] {
        // These are due after all others, so once they are there nothing is left to come.
        for queue in 0..QUEUES {
            let (name, value) = if topic == "Levels" {
                ("DELAY", 1)
            } else {
                ("TIMER_DELAY_MS", 200)
            };
            user.produce(
                draft(topic, queue, format!("last 0 {queue}"))
                    .with(name, value)
                    .with("due", 0),
            );
        }
        for queue in 0..QUEUES {
            wait_until("the last delivery", || {
                match user.max_offset(topic, queue) {
                    0 => false,
                    end => signature(&user.message(topic, queue, end - 1)).0 == "last",
                }
            });
        }
        let (queues, mut delivered) = (read_topic(&mut user, topic), BTreeSet::new());
        for message in queues.iter().flatten() {
            let due = Timestamp(message.property("due").unwrap().parse().unwrap());
            assert_eq!(
                due.since(message.store_time()),
                Duration::ZERO,
                "early: {:?}",
                signature(message)
            );
            assert!(
                delivered.insert(message.text()),
                "repeated: {:?}",
                signature(message)
            );
        }
        assert_eq!(
            acknowledged
                .iter()
                .find(|body| !delivered.contains(body.as_str())),
            None,
            "lost in {topic}"
        );
        if topic == "Levels" {
            queues
                .iter()
                .for_each(|queue| assert_no_gap_or_repeat(queue));
        }
    }
}

fn verdicts_survive(flush_mode: &str) {
    const ROLLBACK: i32 = 12;
    let mut node = broker(flush_mode).start();
    User::of(&node).create_topic("T", QUEUES as u32);
    let transactions = kill_repeatedly(&mut node, 30..120, |mut writer, transactions| {
        loop {
            let body = format!("{} {} {:1500}", writer.name, transactions.len(), "");
            let half = draft("T", writer.rng.i32(0..QUEUES), &body).half();
            let half = Receipt::of(&writer.user.try_produce(&half)?);
            let verdict = if writer.rng.bool() { COMMIT } else { ROLLBACK };
            transactions.push((half, body, verdict, false));
            // Some stay open across kills.
            if writer.rng.u8(..8) > 0 {
                writer.user.call_ok(&half.verdict(verdict))?;
                transactions.last_mut().unwrap().3 = true;
            }
            writer.progress.fetch_add(1, Ordering::Relaxed);
        }
    });
    let (mut user, mut expected) = (User::of(&node), Vec::new());
    for (half, body, verdict, acknowledged) in transactions {
        if !acknowledged {
            user.call(&half.verdict(verdict)).unwrap();
        }
        assert_eq!(
            [COMMIT, ROLLBACK].map(|late| user.code(half.verdict(late))),
            [1, 1],
            "reopened: {half:?}"
        );
        expected.extend((verdict == COMMIT).then_some(body));
    }
    let queues = read_topic(&mut user, "T").concat();
    let mut delivered = texts(&queues);
    delivered.sort();
    expected.sort();
    assert!(
        delivered == expected,
        "{} delivered, {} committed",
        delivered.len(),
        expected.len()
    );
}

#[test]
fn verdicts_survive_kills_under_async_flush() {
    verdicts_survive("ASYNC_FLUSH");
}

#[test]
fn verdicts_survive_kills_under_sync_flush() {
    verdicts_survive("SYNC_FLUSH");
}

#[test]
fn an_expired_transaction_is_copied_once_whenever_the_broker_is_killed() {
    let node = broker("SYNC_FLUSH")
        .set("transactionTimeOut", 0)
        .set("transactionCheckMax", 0);
    let mut node = node.set("transactionCheckInterval", 1).start();
    User::of(&node).create_topic("T", QUEUES as u32);
    let acknowledged = kill_repeatedly(&mut node, 30..120, |mut writer, acknowledged| {
        loop {
            let body = format!("{} {}", writer.name, acknowledged.len());
            writer
                .user
                .try_produce(&draft("T", writer.rng.i32(0..QUEUES), &body).half())?
                .success()?;
            acknowledged.push(body);
            writer.progress.fetch_add(1, Ordering::Relaxed);
        }
    });
    // A round that reaches a later transaction has passed all earlier ones. A second wave shows
    // that the page of the first is done too.
    let (mut user, mut copies) = (User::of(&node), Vec::new());
    for wave in ["first", "second"] {
        (0..QUEUES).for_each(|queue| {
            _ = user.produce(draft("T", queue, format!("{wave} {queue}")).half())
        });
        wait_until("the last copies", || {
            if user.max_offset(EXPIRED, 0) > 0 {
                copies = user.read_queue(EXPIRED, 0);
            }
            copies
                .iter()
                .filter(|copy| signature(copy).0 == wave)
                .count()
                >= QUEUES as usize
        });
    }
    let distinct = BTreeSet::from_iter(texts(&copies));
    assert_eq!(distinct.len(), copies.len(), "a message was copied twice");
    assert_eq!(
        acknowledged
            .iter()
            .find(|body| !distinct.contains(body.as_str())),
        None,
        "lost"
    );
}

/// With no `fileReservedTime` at all, every transaction is older than it.
#[test]
fn an_old_transaction_waits_for_its_first_check_and_then_for_a_while() {
    let node = broker("ASYNC_FLUSH").set("shardCount", 1);
    let mut node = node.set("transactionCheckInterval", 3_600_000).start();
    let mut user = User::of(&node);
    let half = user.produce(draft("T", 0, "old").half());
    user.produce(draft("T", 0, "witness").half().with("PGROUP", "Witnesses"));
    node.kill();
    node.configure("fileReservedTime", 0);
    node.configure("transactionTimeOut", 0);
    node.configure("transactionCheckInterval", 20);
    node.configure("transactionCheckMax", 100);
    node.restart();

    // Its producer is asked and leaves, so the later transaction is the first to be retired.
    let (mut user, mut witness) = (User::of(&node), User::of(&node));
    witness.join("witness", "Witnesses");
    witness.request().unwrap();
    drop(witness);
    wait_until("the witness", || user.max_offset(EXPIRED, 0) > 0);
    let retired = user.read_queue(EXPIRED, 0);
    assert_eq!(texts(&retired), ["witness"]);
    assert_ne!(retired[0].property("TRANSACTION_CHECK_TIMES"), Some("100"));

    user.join("producer", PRODUCERS);
    assert_eq!(texts(&Message::all_of(&user.request().unwrap())), ["old"]);
    let mut user = User::of(&node);
    user.call_ok(&half.verdict(COMMIT)).unwrap();
    assert_eq!(user.message("T", 0, 0).text(), "old");
}

#[test]
fn a_level_that_was_shortened_delivers_new_messages_before_an_old_one() {
    let node = broker("ASYNC_FLUSH").set("shardCount", 1);
    let mut node = node.set("messageDelayLevel", "5m").start();
    User::of(&node).produce(draft("T", 0, "old").with("DELAY", 1));
    node.kill();
    node.configure("messageDelayLevel", "1s");
    node.restart();
    let mut user = User::of(&node);
    user.produce(draft("T", 0, "new").with("DELAY", 1));
    assert_eq!(user.message("T", 0, 0).text(), "new");
}
