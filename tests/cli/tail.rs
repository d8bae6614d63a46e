use std::io::{Read, Write};
use std::process::Stdio;

use corestage::protocol::{Request, RequestCode, SendHeader};
use corestage_shards::Timestamp;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::Value;

use crate::common::{Node, wait_until};
use crate::tool::{column, connect, numbered, served};

fn put(node: &Node, sys_flag: i32, body: &[u8]) {
    let header = SendHeader {
        sys_flag,
        ..SendHeader::new("producer", "T", 0)
    };
    let mut client = connect(node);
    let code = RequestCode::SEND_MESSAGE_V2;
    let sent = client.send_with(|to, out| header.write(out, code, to).finish(body));
    client.response(sent.unwrap()).unwrap().success().unwrap();
}

#[test]
fn it_waits_for_its_topic_and_misses_nothing() {
    let (_node, tool) = served(Node::serve());
    tool.run("tail T --no-follow").fails(4, "does not exist");
    let tail = tool.spawn("tail T --raw --count 3");
    tail.await_err("Waiting for the topic T");
    tool.ok("send T a b c -k key --by-key");
    assert_eq!(tail.finish().ok().out, "a\nb\nc\n");
}

#[test]
fn it_follows_from_the_end_across_a_restart_and_commits_nothing() {
    let (mut node, tool) = served(Node::serve());
    tool.ok("send T old");
    let tail = tool.spawn("tail T --raw --count 2");
    tail.await_err("Waiting for new messages");
    tool.ok("send T before");
    tail.await_lines(1);
    node.kill();
    tail.await_err("trying again");
    node.restart();
    tool.await_brokers(1);
    tool.ok("send T after");
    assert_eq!(tail.finish().ok().out, "before\nafter\n");

    let request = Request::new(RequestCode::GET_ALL_CONSUMER_OFFSET);
    let offsets = connect(&node).call_ok(&request).unwrap();
    assert!(!String::from_utf8_lossy(offsets.body()).contains("T@"));
}

#[test]
fn a_backlog_comes_in_the_order_of_sending_from_the_start_or_a_time() {
    let (_node, tool) = served(Node::serve());
    tool.feed("send T", numbered(0..300)).ok();
    assert_eq!(tool.ok("tail T --no-follow --raw").out, numbered(0..300));

    let stored = tool.stored("T");
    let time = |message: &Value| message["storeTime"].as_i64().unwrap();
    let middle = time(&stored[150]);
    let later = stored.iter().filter(|message| time(message) >= middle);
    let tailed = tool
        .ok(&format!("tail T --no-follow --json --from {middle}"))
        .lines();
    assert_eq!(column(&tailed, "body"), column(later, "body"));

    let after_all = time(&stored[299]) + 1;
    wait_until("the clock", || Timestamp::now().0 >= after_all);
    assert_eq!(
        tool.ok(&format!("tail T --no-follow --from {after_all}"))
            .out,
        ""
    );
}

#[test]
fn filters_are_exact_whether_or_not_the_broker_knows_sql() {
    for knows_sql in [true, false] {
        let (_node, tool) = served(Node::serve().set("enablePropertyFilter", knows_sql));
        // The first two tags have the same hash.
        for (body, tag, size) in [("a", "Aa", 1), ("b", "BB", 20), ("c", "other", 30)] {
            tool.ok(&format!("send T {body} -t {tag} -p size={size}"));
        }
        let tail = |filter: [&str; 2]| tool.run_with("tail T --no-follow --raw", &filter);
        assert_eq!(tail(["--tag", "Aa || other"]).ok().out, "a\nc\n");
        assert_eq!(
            tail(["--sql", "size > 5 AND TAGS <> 'other'"]).ok().out,
            "b\n"
        );
        tail(["--sql", "size >"]).fails(2, "error: --sql: ");
    }
}

#[test]
fn compressed_bodies_are_inflated_and_a_broken_one_is_reported() {
    let (node, tool) = served(Node::serve());
    tool.ok("topic create T --queues 1");
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    zlib.write_all(b"zlib").unwrap();
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    lz4.write_all(b"lz4").unwrap();
    put(&node, 0x001, &zlib.finish().unwrap());
    put(&node, 0x101, &lz4.finish().unwrap());
    put(&node, 0x301, b"not zlib");
    put(
        &node,
        0x201,
        &compress_to_vec(&b"zstd"[..], CompressionLevel::Fastest),
    );
    let ran = tool.run("tail T --no-follow --raw");
    assert_eq!(
        ran.fails(1, "cannot read the body of broker-a/0@2").out,
        "zlib\nlz4\nzstd\n"
    );
}

#[test]
fn hostile_text_is_escaped_for_people_and_exact_for_programs() {
    const HOSTILE: &str = "a\u{1b}[2J\n\u{9b}\u{202e}\\\"中";
    let (_node, tool) = served(Node::serve());
    let property = format!("{HOSTILE}={HOSTILE}");
    tool.run_with(
        "send T",
        &[HOSTILE, "-t", HOSTILE, "-k", HOSTILE, "-p", &property],
    )
    .ok();

    let (text, json) = (
        tool.ok("tail T --no-follow -v"),
        tool.ok("tail T --no-follow --json"),
    );
    for shown in [&text.out, &json.out] {
        assert!(
            !shown
                .trim_end()
                .contains(['\u{1b}', '\n', '\u{9b}', '\u{202e}']),
            "{shown:?}"
        );
    }
    assert_eq!(
        text.out.matches(r#"a\u001b[2J\n\u009b\u202e\"中"#).count(),
        5
    );
    let json = json.json();
    for value in [
        &json["body"],
        &json["tag"],
        &json["keys"][0],
        &json["properties"][HOSTILE],
    ] {
        assert_eq!(value, HOSTILE);
    }
    tool.feed("send Binary", b"\xff\x1b").ok();
    assert!(
        tool.ok("tail Binary --no-follow")
            .out
            .ends_with("  \\xff\\u001b\n")
    );
    assert_eq!(
        tool.ok("tail Binary --no-follow --raw").bytes,
        b"\xff\x1b\n"
    );
}

#[test]
fn it_ends_quietly_when_its_reader_leaves() {
    let (_node, tool) = served(Node::serve());
    tool.ok("send T hello");
    let mut tail = tool.spawn_with("tail T --from start", &[], |command| {
        command.stdout(Stdio::piped());
    });
    tail.child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0])
        .unwrap();
    assert_eq!(tail.finish().ok().err, "");
}
