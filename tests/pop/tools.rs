//! What the commands and the console show of a group that pops, and set for one.

use std::io::Write;
use std::net::TcpStream;

use serde_json::Value;

use crate::common::{Node, corestage, wait_until};
use crate::traffic::User;
use crate::{broker, hide, pop};

fn run(node: &Node, words: &str) -> String {
    let mut command = corestage(node.dir());
    command
        .args(words.split(' '))
        .arg("-n")
        .arg(node.namesrv_addr().to_string());
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_lag_is_shown_as_ready_in_flight_and_retrying() {
    let node = broker().start();
    let mut user = User::of(&node);
    user.fill(1, "a b c d e f");
    let popped = user.pop(pop().field("maxMsgNums", 3));
    user.call_ok(&hide(&popped[0], 0)).unwrap();
    wait_until("the expiry", || {
        run(&node, "group describe Readers").contains("6 (3 ready, 2 in flight, 1 retrying)")
    });
    let lag: Value = serde_json::from_str(&run(&node, "group lag Readers --json")).unwrap();
    assert_eq!(
        [&lag["queues"][0]["inFlight"], &lag["queues"][0]["retrying"]],
        [2, 1]
    );
    let mut stream = TcpStream::connect(node.ports.metrics()).unwrap();
    write!(
        stream,
        "GET /api/group?group=Readers HTTP/1.0\r\nHost: localhost\r\n\r\n"
    )
    .unwrap();
    let page = std::io::read_to_string(stream).unwrap();
    assert!(
        page.contains(r#""inFlight":2"#) && page.contains(r#""retrying":1"#),
        "{page}"
    );
}

#[test]
fn a_topics_message_type_and_a_groups_order_can_be_set() {
    let node = broker().start();
    for (create, summary) in [
        (
            "topic create Events --message-type FIFO",
            "for fifo messages.",
        ),
        ("group create ledger --orderly true", "enabled, orderly."),
    ] {
        run(&node, create);
        let again = run(&node, create);
        assert!(
            again.starts_with("Kept") && again.contains(summary),
            "{again}"
        );
    }
}
