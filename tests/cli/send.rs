use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::json;

use crate::common::{Node, scratch_dir, wait_until};
use crate::tool::{Tool, column, numbered, served, two_brokers};

fn sorted_bodies(tool: &Tool, topic: &str) -> BTreeSet<String> {
    column(&tool.stored(topic), "body").into_iter().collect()
}

fn set_of(lines: &str) -> BTreeSet<String> {
    lines.lines().map(str::to_owned).collect()
}

#[test]
fn the_first_steps_work_right_after_one_another() {
    let (_node, tool) = served(Node::serve());
    let sent = tool.ok("send Greetings hello");
    assert!(
        sent.out.starts_with("Sent to Greetings: broker-a queue "),
        "{sent:?}"
    );
    let tailed = tool.ok("tail Greetings --from start --count 1");
    assert!(tailed.out.ends_with("@0  hello\n"), "{tailed:?}");
    assert_eq!(sent.err + &tailed.err, "");
}

#[test]
fn every_mode_delivers_every_line_over_all_queues() {
    let (_node, tool) = served(Node::serve());
    let lines = numbered(0..400);
    for (mode, summary) in [
        ("sync", "Sent 400 messages to sync.\n"),
        ("pipelined", "Sent 400 messages to pipelined.\n"),
        (
            "one-way",
            "Wrote 400 messages to one-way, unacknowledged.\n",
        ),
    ] {
        assert_eq!(
            tool.feed(&format!("send {mode} --mode {mode}"), &lines)
                .ok()
                .out,
            summary
        );
        let stored = tool
            .ok(&format!("tail {mode} --from start --count 400 --json"))
            .lines();
        assert_eq!(BTreeSet::from_iter(column(&stored, "body")), set_of(&lines));
        assert_eq!(BTreeSet::from_iter(column(&stored, "id")).len(), 400);
        let in_first = column(&stored, "queueId")
            .iter()
            .filter(|id| *id == "0")
            .count();
        assert_eq!(in_first, 100);
    }
}

#[test]
fn labels_files_and_receipts_are_exact() {
    let (_node, tool) = served(Node::serve());
    let dir = scratch_dir();
    let file = dir.path().join("input");
    std::fs::write(&file, b"one\r\n\n\xff\x00").unwrap();
    let flags = ["--file", file.to_str().unwrap()];
    let receipts = tool
        .run_with("send T --json -t paid -k a -k b -p x=1=2", &flags)
        .ok()
        .lines();
    assert_eq!(column(&receipts, "line"), ["1", "3"]);
    tool.run_with("send T --whole", &flags).ok();

    let stored = tool.stored("T");
    let of = |at: usize| {
        stored
            .iter()
            .find(|it| it["id"] == receipts[at]["id"])
            .unwrap()
    };
    assert_eq!(
        (&of(0)["body"], &of(1)["bodyBase64"]),
        (&json!("one"), &json!("/wA="))
    );
    assert_eq!(
        (&of(0)["tag"], &of(0)["keys"]),
        (&json!("paid"), &json!(["a", "b"]))
    );
    assert_eq!(of(0)["properties"]["x"], "1=2");
    for key in ["offsetId", "queueId", "queueOffset", "broker"] {
        assert_eq!(of(1)[key], receipts[1][key]);
    }
    assert!(column(&stored, "bodyBase64").contains(&"b25lDQoK/wA=".to_owned()));
}

#[test]
fn messages_with_one_key_keep_their_queue_and_order() {
    let (_node, tool) = served(Node::serve());
    let lines: String = (0..300).map(|n| format!("k{}:{n}\n", n % 5)).collect();
    tool.feed("send T --mode pipelined --by-key --key-separator :", lines)
        .ok();
    let mut by_key: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for message in tool.stored("T") {
        by_key
            .entry(message["keys"][0].to_string())
            .or_default()
            .push(message);
    }
    assert_eq!(by_key.len(), 5);
    for (first, messages) in by_key.values().enumerate() {
        let wanted: Vec<_> = (first..300).step_by(5).map(|n| n.to_string()).collect();
        assert_eq!(column(messages, "body"), wanted);
        assert_eq!(BTreeSet::from_iter(column(messages, "queueId")).len(), 1);
    }
}

#[test]
fn a_delayed_message_is_not_stored_early() {
    let (_node, tool) = served(Node::serve());
    tool.ok("send T level --delay-level 1");
    tool.ok("send T timer --delay 1s");
    for message in tool.ok("tail T --from start --count 2 --json").lines() {
        let time = |key| message[key].as_i64().unwrap();
        assert!(time("storeTime") >= time("bornTime") + 1000, "{message}");
    }
}

#[test]
fn every_line_arrives_when_one_of_two_brokers_is_killed() {
    for mode in ["sync", "pipelined"] {
        let ([_namesrv, mut a, _b], tool) = two_brokers();
        tool.ok("topic create T --queues 2");
        let mut sender = tool.spawn(&format!("send T --json --mode {mode}"));
        sender.write(&numbered(0..200));
        sender.await_lines(200);
        // Frozen, the broker is sure to die with sends in flight or still routed to it.
        a.signal(Signal::STOP);
        sender.write(&numbered(200..600));
        a.kill();
        let receipts = sender.finish().ok().lines();

        assert_eq!(column(&receipts, "status"), ["acknowledged"; 600]);
        assert!(column(&receipts[..200], "broker").contains(&"broker-a".to_owned()));
        assert_eq!(column(&receipts[200..], "broker"), ["broker-b"; 400]);
        a.restart();
        tool.await_brokers(2);
        assert_eq!(sorted_bodies(&tool, "T"), set_of(&numbered(0..600)));
    }
}

#[test]
fn a_repeated_try_finds_a_broker_that_the_old_route_lacked() {
    let ([_namesrv, mut a, _b], tool) = two_brokers();
    tool.ok("topic create T --broker broker-a");
    let mut sender = tool.spawn("send T --json");
    sender.write("before\n");
    sender.await_lines(1);
    tool.ok("topic create T --broker broker-b");
    a.kill();
    sender.write("after\n");
    let receipts = sender.finish().ok().lines();
    assert_eq!(column(&receipts, "broker"), ["broker-a", "broker-b"]);
}

#[test]
fn a_broker_that_hangs_costs_one_timeout() {
    let ([_namesrv, a, _b], tool) = two_brokers();
    tool.ok("topic create T --queues 1");
    a.signal(Signal::STOP);
    let receipts = tool
        .feed("send T --json --timeout 8s", numbered(0..6))
        .ok()
        .lines();
    assert_eq!(column(&receipts, "broker"), ["broker-b"; 6]);
    assert!(column(&receipts, "tries").contains(&"2".to_owned()));
}

#[test]
fn lines_that_were_not_acknowledged_are_named() {
    let (mut node, tool) = served(Node::serve().set("maxMessageSize", 1000));
    let input = format!("first\n{}\nthird\n", "x".repeat(2000));
    let ran = tool.feed("send T", input).fails(1, "error: line 2: ");
    assert!(
        ran.err.ends_with(
            "Sent 1 message to T. Not acknowledged: line 2. Nothing after line 2 was sent.\n"
        ),
        "{ran:?}"
    );
    tool.feed("send T --key-separator :", "k:fourth\nno key\nk:sixth\n")
        .fails(1, "line 2: it lacks the key separator");
    assert_eq!(sorted_bodies(&tool, "T"), set_of("first\nfourth"));

    let mut sender = tool.spawn("send T --json");
    sender.write("before\n");
    sender.await_lines(1);
    node.kill();
    sender.write("after\n");
    let ran = sender
        .finish()
        .fails(3, "line 2, after 3 tries: cannot reach");
    assert_eq!(column(&ran.lines(), "status"), ["acknowledged", "failed"]);
}

#[test]
fn a_closed_output_does_not_stop_the_sending() {
    let (_node, tool) = served(Node::serve());
    let mut sender = tool.spawn_with("send T --json", &[], |command| {
        command.stdout(Stdio::piped());
    });
    drop(sender.child.stdout.take());
    sender.write(&numbered(0..20));
    assert_eq!(sender.finish().ok().err, "");
    assert_eq!(tool.stored("T").len(), 20);
}

#[test]
fn a_send_that_cannot_work_says_why() {
    let (_node, tool) = served(Node::serve().set("autoCreateTopicEnable", false));
    tool.run("send T hello").fails(4, "corestage topic create");
    tool.ok("topic create T --permission read");
    tool.run("send T hello")
        .fails(1, "no queue of the topic T is writable");
    tool.run("send T --file missing")
        .fails(1, "cannot read missing");
    tool.run_with("send T", &[""]).fails(2, "cannot be empty");
    tool.run_with("send T x -p", &["a=\u{2}TAGS\u{1}b"])
        .fails(2, "0x01 and 0x02");
    tool.run_with("send T x -k", &["a b"]).fails(2, "space");
    tool.run("send a.b x").fails(2, "illegal characters");
    tool.run("send T x --by-key").fails(2, "--key");
    tool.ok("topic create T --permission read-write --update");
    wait_until("the topic to be writable", || {
        tool.run("send T hello").code == 0
    });
}
