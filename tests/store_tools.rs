//! `corestage store` on stores that the real broker wrote and that were then damaged.

mod common;
mod stored;
mod traffic;

use std::collections::BTreeSet;
use std::fs::{self, OpenOptions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use corestage::protocol::{Request, RequestCode};
use serde_json::{Value, json};

use common::{Node, corestage, wait_until};
use stored::*;
use traffic::{User, draft, pull};

const QUEUES: u64 = 2;
/// For each queue. Together they fill three segments and part of a fourth.
const MESSAGES: u64 = 36;
const FRAME_HEADER_BYTES: u64 = 44;
const COMMIT: i32 = 8;
const ROLLBACK: i32 = 12;

type Offsets = BTreeSet<(u64, u64)>;

fn broker() -> Node {
    Node::broker(&[])
        .set("shardCount", 1)
        .set("mappedFileSizeCommitLog", 64 << 10)
        .set("deleteWhen", "")
        .set("transactionCheckInterval", 3_600_000)
}

fn body(queue: u64, offset: u64) -> String {
    format!("{:.<3000}", format!("{queue}/{offset}"))
}

fn fill(user: &mut User) {
    user.create_topic("T", QUEUES as u32);
    for offset in 0..MESSAGES {
        for queue in 0..QUEUES {
            user.produce(draft("T", queue as i32, body(queue, offset)));
        }
    }
}

/// Stops the broker once every sealed segment has its index and the snapshot.
fn stop(node: &mut Node) {
    assert!(node.terminate().success());
    node.restart();
    assert!(node.terminate().success());
}

/// A stopped broker whose first segment starts with what `first` does.
fn stocked_after(first: impl FnOnce(&mut User)) -> Node {
    let mut node = broker().start();
    let mut user = User::of(&node);
    first(&mut user);
    fill(&mut user);
    stop(&mut node);
    node
}

fn stocked() -> Node {
    stocked_after(|_| {})
}

fn message(node: &Node, queue: u64, offset: u64) -> Value {
    dump(node, &format!("--topic T --queue {queue}")).remove(offset as usize)
}

/// The messages of `T` that have a byte within these positions.
fn messages_within(node: &Node, from: u64, to: u64) -> Offsets {
    let overlaps = |entry: &&Value| {
        number(&entry["position"]) < to
            && number(&entry["position"]) + number(&entry["bytes"]) > from
    };
    let offsets = |entry: &Value| (number(&entry["queueId"]), number(&entry["queueOffset"]));
    dump(node, "--topic T")
        .iter()
        .filter(overlaps)
        .map(offsets)
        .collect()
}

/// Each finding's problem, file and byte.
#[track_caller]
fn verify(node: &Node, code: i32) -> Vec<(String, PathBuf, u64)> {
    let brief = |found: &Value| {
        let [problem, file] = ["problem", "file"].map(|key| found[key].as_str().unwrap());
        (problem.into(), file.into(), number(&found["at"]))
    };
    let report = report(node, "verify", code);
    report["shards"][0]["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(brief)
        .collect()
}

fn found(problem: &str, file: &Path, at: u64) -> (String, PathBuf, u64) {
    (problem.into(), file.into(), at)
}

fn contents(node: &Node, ending: &str) -> Vec<(PathBuf, Vec<u8>)> {
    let read = |path| (PathBuf::clone(&path), fs::read(path).unwrap());
    files(node, 0, ending).into_iter().map(read).collect()
}

/// Repairs the store as the dry run says, without touching a segment. Gives the shard's report.
#[track_caller]
fn repair(node: &Node, code_before: i32) -> Value {
    let (before, segments) = (contents(node, ""), contents(node, ".log"));
    assert_eq!(tool(node, "verify").code, code_before);
    let plan = report(node, "repair --dry-run", code_before);
    assert!(contents(node, "") == before, "a file changed");
    let mut done = report(node, "repair", 0);
    assert_eq!(done["shards"], plan["shards"]);
    let after = contents(node, ".log");
    assert!(
        segments.iter().all(|segment| after.contains(segment)),
        "a segment changed"
    );
    let again = report(node, "repair", 0);
    assert_eq!(again["shards"][0]["steps"], json!([]));
    done["shards"][0].take()
}

/// The messages of `T` that a repair says are gone. It must list nothing else.
#[track_caller]
fn gone(repair: &Value) -> Offsets {
    let offsets = |loss: &Value| {
        assert_eq!([&loss["kind"], &loss["queue"]["topic"]], ["messages", "T"]);
        let queue = number(&loss["queue"]["id"]);
        (number(&loss["offsets"]["start"])..number(&loss["offsets"]["end"]))
            .map(move |offset| (queue, offset))
    };
    repair["losses"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(offsets)
        .collect()
}

/// The broker serves exactly the rest, goes on from the old ends, and leaves a sound store.
#[track_caller]
fn assert_serves_all_but(node: &mut Node, gone: &Offsets) {
    for sent in MESSAGES..MESSAGES + 2 {
        node.restart();
        let mut user = User::of(node);
        for queue in 0..QUEUES {
            let kept = (0..sent).filter(|&offset| !gone.contains(&(queue, offset)));
            let served = user.consume("T", queue as i32);
            let offsets: Vec<_> = served
                .iter()
                .map(|message| message.record().queue_offset.0)
                .collect();
            assert_eq!(offsets, kept.collect::<Vec<_>>());
            assert!(
                served
                    .iter()
                    .zip(offsets)
                    .all(|(message, offset)| message.text() == body(queue, offset))
            );
            assert_eq!(
                user.produce(draft("T", queue as i32, body(queue, sent)))
                    .queue_offset,
                sent
            );
        }
        assert!(node.terminate().success());
        verify(node, 0);
    }
}

#[track_caller]
fn assert_refuses_to_start(node: &mut Node) {
    node.spawn(node.command());
    assert!(!node.wait_for_exit().success());
    assert!(node.log().contains("corestage store repair"));
}

#[test]
fn a_sound_store_verifies_and_needs_no_repair() {
    let node = stocked();
    assert_eq!(verify(&node, 0), []);
    let shard = &report(&node, "verify", 0)["shards"][0];
    assert_eq!(
        [&shard["segments"], &shard["messages"]],
        [4, QUEUES * MESSAGES]
    );
    assert_eq!(repair(&node, 0)["steps"], json!([]));
}

#[test]
fn the_tools_find_a_store_by_config_and_leave_a_running_or_absent_one_alone() {
    let mut node = broker().start();
    for name in ["verify", "dump", "repair"] {
        let output = tool(&node, name);
        assert!(
            output.code == 1 && output.errors.contains("is locked"),
            "{}",
            output.errors
        );
    }
    assert!(node.terminate().success());
    fs::write(
        node.dir().join("broker.conf"),
        format!("storePathRootDir={}", node.store().display()),
    )
    .unwrap();
    let run = |arguments: &str| {
        corestage(node.dir())
            .args(arguments.split(' '))
            .output()
            .unwrap()
            .status
            .code()
            .unwrap()
    };
    assert_eq!(run("store verify -c broker.conf"), 0);
    assert_eq!(run("store verify -c broker.conf --shard 1"), 1);
    assert_eq!(
        run("store repair -c broker.conf --set storePathRootDir=absent"),
        1
    );
    assert!(!node.dir().join("absent").exists());
    assert_eq!(run("store dump -c broker.conf --queue 1"), 2);
}

#[test]
fn dump_filters_entries_and_keeps_users_text_from_the_terminal() {
    let hostile = "\u{1b}[2J\u{9b}\u{202e}\n";
    let node = stocked_after(|user| {
        user.produce(draft("Odd", 0, hostile).with("KEYS", hostile));
        user.produce(draft("Odd", 0, [0xFF, 0]));
    });
    let odd = dump(&node, "--topic Odd --bodies");
    assert_eq!(
        [
            &odd[0]["body"],
            &odd[0]["properties"]["KEYS"],
            &odd[1]["bodyHex"]
        ],
        [hostile, hostile, "ff00"]
    );
    for arguments in [
        "dump --topic Odd --bodies",
        "dump --topic Odd --bodies --json",
    ] {
        let text = tool(&node, arguments).text;
        assert!(
            text.contains("[2J")
                && text
                    .lines()
                    .all(|line| line.chars().all(|c| (' '..='~').contains(&c))),
            "{text}"
        );
    }
    let queue = dump(&node, "--topic T --queue 1");
    assert!(
        queue
            .iter()
            .map(|entry| number(&entry["queueOffset"]))
            .eq(0..MESSAGES)
    );
    assert_eq!(queue[0].get("body"), None);
    let between = format!(
        "--topic T --queue 1 --from {} --to {}",
        queue[20]["position"], queue[30]["position"]
    );
    assert_eq!(dump(&node, &between), queue[20..30]);
}

#[test]
fn a_flipped_body_in_a_sealed_segment_costs_that_message_alone() {
    let mut node = stocked();
    let entry = message(&node, 1, 13);
    let (segment, at) = place(&node, &entry);
    flip_body(&node, &entry);
    assert_eq!(verify(&node, 4), [found("logDamaged", &segment, at)]);
    assert_eq!(
        (tool(&node, "dump").code, &message(&node, 1, 13)["kind"]),
        (4, &json!("damage"))
    );
    let table = tool(&node, "repair --dry-run").text;
    assert!(
        table.contains("message  T      1      offset 13"),
        "{table}"
    );

    node.restart();
    assert_eq!(User::of(&node).pull_code(pull("T", 1, 13)), 1);
    assert!(node.terminate().success());

    let repair = repair(&node, 4);
    assert_eq!(
        (gone(&repair), &repair["givenUp"][0]["content"]),
        ([(1, 13)].into(), &json!("known"))
    );
    assert_serves_all_but(&mut node, &gone(&repair));
    assert_eq!(verify(&node, 0), [found("repaired", &segment, at)]);
}

#[test]
fn a_flipped_body_of_a_queues_last_message_does_not_free_its_offset() {
    let mut node = stocked();
    flip_body(&node, &message(&node, 1, MESSAGES - 1));
    assert_refuses_to_start(&mut node);
    let gone = gone(&repair(&node, 4));
    assert_eq!(gone, [(1, MESSAGES - 1)].into());
    assert_serves_all_but(&mut node, &gone);
}

#[test]
fn a_flipped_frame_header_costs_no_message() {
    let mut node = stocked();
    let mut expected = Vec::new();
    for (offset, byte) in [(5, 0), (MESSAGES - 2, 10)] {
        let (segment, at) = place(&node, &message(&node, 0, offset));
        flip(&segment, at - FRAME_HEADER_BYTES + byte);
        expected.push(found("logDamaged", &segment, at - FRAME_HEADER_BYTES));
    }
    assert_eq!(verify(&node, 4), expected);
    let repair = repair(&node, 4);
    assert_eq!(
        [0, 1].map(|range| &repair["givenUp"][range]["content"]),
        ["known"; 2]
    );
    assert_eq!(gone(&repair), [].into());
    assert_serves_all_but(&mut node, &[].into());
}

#[test]
fn an_unreadable_entry_in_the_active_segment_is_found_by_its_gap_and_said_to_be_unknown() {
    let mut node = stocked();
    let (segment, at) = place(&node, &message(&node, 0, MESSAGES - 3));
    flip(&segment, at + 5);
    assert!(
        tool(&node, "repair --dry-run")
            .text
            .contains("cannot be known")
    );
    let repair = repair(&node, 4);
    assert_eq!(
        (gone(&repair), &repair["givenUp"][0]["content"]),
        ([(0, MESSAGES - 3)].into(), &json!("unknown"))
    );
    assert_serves_all_but(&mut node, &gone(&repair));
}

#[test]
fn a_cut_segment_costs_what_lay_behind_the_cut() {
    let mut node = stocked();
    let segments = files(&node, 0, ".log");
    let cut = messages_within(&node, base(&segments[1]) + 20_000, base(&segments[2]));
    OpenOptions::new()
        .write(true)
        .open(&segments[1])
        .unwrap()
        .set_len(20_000)
        .unwrap();
    let findings = verify(&node, 4);
    assert_eq!(
        (findings.len(), &*findings[0].0, &findings[0].1),
        (1, "segmentCut", &segments[1])
    );
    let repair = repair(&node, 4);
    assert_eq!(
        (gone(&repair), &repair["givenUp"][0]["content"]),
        (cut, &json!("indexed"))
    );
    assert_serves_all_but(&mut node, &gone(&repair));
}

#[test]
fn a_missing_segment_is_accounted_for_with_or_without_its_index() {
    for endings in [&[".log"][..], &[".log", ".index"]] {
        let mut node = stocked();
        let segments = files(&node, 0, ".log");
        let held = messages_within(&node, base(&segments[1]), base(&segments[2]));
        for ending in endings {
            fs::remove_file(&files(&node, 0, ending)[1]).unwrap();
        }
        assert!(verify(&node, 4).contains(&found("segmentMissing", &segments[1], 0)));
        assert_eq!(gone(&repair(&node, 4)), held);
        assert_serves_all_but(&mut node, &held);
    }
}

#[test]
fn a_missing_active_segment_leaves_the_sealed_ones_served() {
    let mut node = stocked();
    let last = files(&node, 0, ".log").remove(3);
    let sealed = messages_within(&node, 0, base(&last));
    fs::remove_file(&last).unwrap();
    assert_eq!(verify(&node, 4), [found("segmentMissing", &last, 0)]);
    assert_refuses_to_start(&mut node);
    assert_eq!(repair(&node, 4)["givenUp"][0]["content"], "unknown");
    node.restart();
    let mut user = User::of(&node);
    user.produce(draft("T", 0, "after"));
    stop(&mut node);
    node.restart();
    let mut user = User::of(&node);
    assert_eq!(
        user.consume("T", 0).len() + user.consume("T", 1).len(),
        sealed.len() + 1
    );
}

#[test]
fn a_quiet_queue_keeps_its_next_offset_as_long_as_an_index_or_the_snapshot_knows_it() {
    for also_lost in ["snapshot", ".index"] {
        let mut node =
            stocked_after(|user| (0..3).for_each(|_| _ = user.produce(draft("Quiet", 0, "x"))));
        let (segment, at) = place(&node, &dump(&node, "--topic Quiet")[2]);
        flip(&segment, at + 5);
        files(&node, 0, also_lost)
            .iter()
            .for_each(|file| fs::remove_file(file).unwrap());
        let loss = json!({ "kind": "messages", "queue": { "topic": "Quiet", "id": 0 }, "offsets": { "start": 2, "end": 3 } });
        assert_eq!(repair(&node, 4)["losses"], json!([loss]));
        assert_serves_all_but(&mut node, &[].into());
        // Nothing but the log and the list of repairs is left to know it.
        fs::remove_file(&files(&node, 0, "snapshot")[0]).unwrap();
        node.restart();
        let mut user = User::of(&node);
        assert_eq!(user.consume("Quiet", 0).len(), 2);
        assert_eq!(user.produce(draft("Quiet", 0, "next")).queue_offset, 3);
        assert_eq!(user.message("Quiet", 0, 2).text(), "next");
    }
}

#[test]
fn lost_timers_half_messages_and_verdicts_are_named_and_what_was_settled_stays_so() {
    let mut halves = Vec::new();
    let mut node = stocked_after(|user| {
        user.produce(draft("Held", 0, "fired").with("TIMER_DELAY_MS", 200));
        user.message("Held", 0, 0);
        user.produce(draft("Held", 0, "pending").with("TIMER_DELAY_SEC", 3600));
        halves.extend(
            ["open", "rolled back", "spared"]
                .map(|text| user.produce(draft("Held", 0, text).half())),
        );
        user.call_ok(&halves[1].verdict(ROLLBACK)).unwrap();
        user.produce(draft("Doomed", 0, "x"));
        user.call_ok(&Request::new(RequestCode::DELETE_TOPIC_IN_BROKER).field("topic", "Doomed"))
            .unwrap();
    });
    let entries = dump(&node, "");
    let nth = |kind: &str, n| {
        entries
            .iter()
            .filter(|entry| entry["kind"] == kind)
            .nth(n)
            .unwrap()
    };
    let hit = [
        nth("timerFired", 0),
        nth("timer", 1),
        nth("half", 0),
        nth("rollback", 0),
        nth("topicDeleted", 0),
    ];
    for entry in hit {
        let (segment, at) = place(&node, entry);
        flip(&segment, at + 5);
    }
    let losses = json!([
        { "kind": "messages", "queue": { "topic": "Held", "id": 0 }, "offsets": { "start": 0, "end": 1 } },
        { "kind": "timer", "queue": null, "id": hit[1]["held"], "due": hit[1]["due"] },
        { "kind": "half", "queue": null, "id": hit[2]["held"] },
        { "kind": "firing", "id": hit[0]["held"] },
        { "kind": "verdict", "id": hit[3]["held"] },
    ]);
    assert_eq!(repair(&node, 4)["losses"], losses);
    assert_serves_all_but(&mut node, &[].into());

    node.restart();
    let mut user = User::of(&node);
    halves
        .iter()
        .for_each(|half| _ = user.call(&half.verdict(COMMIT)).unwrap());
    wait_until("the commit", || user.max_offset("Held", 0) > 1);
    assert_eq!(traffic::texts(&user.consume("Held", 0)), ["spared"]);
    assert_eq!(user.produce(draft("Doomed", 0, "again")).queue_offset, 1);
    assert_eq!(traffic::texts(&user.consume("Doomed", 0)), ["again"]);
}

#[test]
fn damaged_indexes_and_snapshots_are_named_and_cost_no_message() {
    let mut node = stocked();
    let (indexes, snapshot) = (
        files(&node, 0, ".index"),
        files(&node, 0, "snapshot").remove(0),
    );
    let last_page = fs::metadata(&indexes[2]).unwrap().len() - 4096;
    for (file, at) in [
        (&snapshot, 12),
        (&indexes[0], 12),
        (&indexes[2], last_page + 2000),
    ] {
        flip(file, at);
    }
    let expected = [
        found("snapshotDamaged", &snapshot, 0),
        found("indexDamaged", &indexes[0], 0),
        found("indexDamaged", &indexes[2], last_page),
    ];
    assert_eq!(verify(&node, 3), expected);
    assert_eq!(gone(&repair(&node, 3)), [].into());
    assert_serves_all_but(&mut node, &[].into());
    assert_eq!(verify(&node, 0), []);
}

#[test]
fn a_repair_that_was_interrupted_is_finished_by_the_next() {
    let mut node = stocked();
    let (segment, at) = place(&node, &message(&node, 0, 4));
    flip(&segment, at + 5);
    let (index, snapshot) = (
        contents(&node, ".index").remove(0),
        contents(&node, "snapshot").remove(0),
    );
    let whole = repair(&node, 4);
    for undone in [vec![&snapshot, &index], vec![&index]] {
        undone
            .iter()
            .for_each(|(file, content)| fs::write(file, content).unwrap());
        assert!(verify(&node, 3).contains(&found("indexDisagrees", &index.0, 0)));
        assert_eq!(repair(&node, 3)["losses"], whole["losses"]);
        assert!(!index.0.exists() && !snapshot.0.exists());
    }
    assert_serves_all_but(&mut node, &[(0, 4)].into());
}

#[test]
fn what_a_crash_leaves_is_no_fault() {
    let mut node = stocked().set("flushIntervalCommitLog", 3_600_000).start();
    User::of(&node).produce(draft("T", 0, "only in the ring"));
    node.kill();
    let (segment, at) = place(&node, &message(&node, 0, MESSAGES));
    flip(&segment, at + 5000);
    let shard = &report(&node, "verify", 0)["shards"][0];
    assert_eq!(shard["entriesOnlyInRing"], 1);
    assert_eq!(
        verify(&node, 0),
        [found(
            "tornTail",
            &segment,
            number(&shard["logEnd"]) - base(&segment)
        )]
    );
    assert_eq!(repair(&node, 0)["steps"], json!([]));
}

#[test]
fn a_delayed_message_that_cannot_be_read_is_reported_and_comes_once_it_can() {
    let damaged = format!("{:.<3000}", "damaged");
    // A slow machine can fire the timers before the broker has stopped, and then gets more time.
    let with_timers = |seconds: u32| {
        let node = stocked_after(|user| {
            for text in [&damaged, "intact"] {
                user.produce(draft("Held", 0, text).with("TIMER_DELAY_SEC", seconds));
            }
        });
        (dump(&node, "--topic Held").len() == 2).then_some(node)
    };
    let mut node = [3, 15, 90].into_iter().find_map(with_timers).unwrap();
    let timer = dump(&node, "--topic Held").remove(0);
    let (segment, at) = place(&node, &timer);
    flip_body(&node, &timer);

    node.restart();
    assert_eq!(User::of(&node).message("Held", 0, 0).text(), "intact");
    node.wait_for_log("set aside");
    assert!(node.terminate().success());
    let expected = ["logDamaged", "timerSetAside"].map(|problem| found(problem, &segment, at));
    assert_eq!(verify(&node, 4), expected);
    let is_set_aside = |entry: &Value| entry["kind"] == "timerSetAside";
    let aside = dump(&node, "").into_iter().find(is_set_aside).unwrap();
    assert_eq!(aside["held"], timer["held"]);

    node.restart();
    assert_eq!(unreadable_held_messages(&node), "1");
    flip_body(&node, &timer);
    assert_eq!(User::of(&node).message("Held", 0, 1).text(), damaged);
    assert_eq!(unreadable_held_messages(&node), "0");
    stop(&mut node);
    assert_eq!(verify(&node, 0), []);
}

fn unreadable_held_messages(node: &Node) -> String {
    let (mut stream, mut page) = (
        TcpStream::connect(node.ports.metrics()).unwrap(),
        String::new(),
    );
    let request = "GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut page).unwrap();
    let is_ours = |line: &&str| line.starts_with("corestage_shard_unreadable_held_messages{");
    let series = page.lines().find(is_ours).unwrap();
    series.rsplit(' ').next().unwrap().to_owned()
}

#[test]
fn damage_to_what_was_acknowledged_just_before_a_kill_is_no_torn_tail() {
    let node = broker().set("flushDiskType", "SYNC_FLUSH");
    let mut node = node.set("flushIntervalCommitLog", 3_600_000).start();
    let mut user = User::of(&node);
    (0..3).for_each(|_| _ = user.produce(draft("Late", 0, body(0, 0))));
    node.kill();
    let late = dump(&node, "--topic Late").remove(1);
    let (segment, at) = place(&node, &late);
    flip_body(&node, &late);
    assert_eq!(verify(&node, 4), [found("logDamaged", &segment, at)]);
    assert_refuses_to_start(&mut node);
    let lost = json!([
        { "kind": "messages", "queue": { "topic": "Late", "id": 0 }, "offsets": { "start": 1, "end": 2 } },
    ]);
    assert_eq!(repair(&node, 4)["losses"], lost);
    node.restart();
    assert_eq!(User::of(&node).consume("Late", 0).len(), 2);
}
