use crate::common::{Node, wait_until};
use crate::tool::{Tool, numbered, served};
use crate::traffic::{User, draft};

const SHRINK: &str = "topic create T --queues 4 --update";

/// The topic's read and write queues.
fn queues(tool: &Tool) -> [u64; 2] {
    let topics = tool.ok("topic list --json").json();
    ["readQueues", "writeQueues"].map(|key| topics[0]["brokers"][0][key].as_u64().unwrap())
}

#[test]
fn queues_go_only_once_every_group_has_read_them_and_take_no_writes_meanwhile() {
    let (node, tool) = served(Node::serve());
    tool.ok("topic create T");
    let mut user = User::of(&node);
    for number in 0..24 {
        user.produce(draft("T", number % 8, "x"));
    }
    tool.run(SHRINK)
        .fails(1, "would hide 12 messages that no group has read");
    assert_eq!(queues(&tool), [8, 4]);
    wait_until("the route", || {
        tool.ok("topic describe T --json").json()["brokers"][0]["writeQueues"] == 4
    });
    tool.feed("send T", numbered(0..16)).ok();

    for (group, place) in [("fast", "end"), ("slow", "start")] {
        tool.ok(&format!("group create {group}"));
        tool.ok(&format!("group reset {group} -t T --to {place}"));
    }
    tool.run(SHRINK)
        .fails(1, "would hide 12 messages not yet read by slow;");
    tool.ok("group reset slow -t T --to end");
    tool.ok(SHRINK);
    assert_eq!(queues(&tool), [4, 4]);
}

#[test]
fn held_messages_keep_their_queues_too_unless_forced() {
    let (node, tool) = served(Node::serve().set("mappedFileSizeCommitLog", 64 << 10));
    let mut user = User::of(&node);
    let far = |topic, queue| draft(topic, queue, [0; 1000]).with("TIMER_DELAY_SEC", 3600);
    for topic in ["T", "Unrelated"] {
        user.create_topic(topic, 8);
        // Enough follow to seal several segments, whose lists keep this timer after it has fired.
        user.produce(draft(topic, 6, "x").with("TIMER_DELAY_SEC", 2));
        for number in 0..300 {
            user.produce(far(topic, number % 6));
        }
    }
    user.produce(draft("T", 7, "x").half());
    let settled = user.produce(draft("T", 7, "x").half());
    user.call_ok(&settled.verdict(12)).unwrap();
    user.message("T", 6, 0);
    tool.run(SHRINK).fails(
        1,
        "would hide 1 message that no group has read and 101 delayed or uncommitted messages;",
    );
    tool.ok(&format!("{SHRINK} --force"));
    assert_eq!(queues(&tool), [4, 4]);
}
