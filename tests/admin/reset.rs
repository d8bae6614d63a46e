//! Offset reset.

use super::*;

fn reset(time: i64, force: bool) -> Request {
    let request = about(Code::INVOKE_BROKER_TO_RESET_OFFSET, "T");
    request.field("timestamp", time).field("isForce", force)
}

fn targets(user: &mut User, request: Request) -> Vec<i64> {
    let table: Table<i64> = user.body(request);
    table.offset_table.into_values().collect()
}

#[test]
fn each_consumer_is_told_in_its_own_dialect() {
    let (node, mut user) = stocked(Node::serve());
    let members = ["JAVA", "GO", "CPP"].map(|language| pushed(&node, language, language));
    assert_eq!(targets(&mut user, reset(-1, true)), [3, 1]);
    let told = members.map(|mut member| {
        let told = member.asked(Code::RESET_CONSUMER_CLIENT_OFFSET);
        assert!(told.is_one_way());
        assert_eq!(told.required::<String>("group").unwrap(), GROUP);
        String::from_utf8(told.body().to_vec()).unwrap()
    });
    let map = r#"{"offsetTable":{{"brokerName":"broker-a","queueId":0,"topic":"T"}:3,{"brokerName":"broker-a","queueId":1,"topic":"T"}:1}}"#;
    let list = r#"{"offsetTable":[{"brokerName":"broker-a","offset":3,"queueId":0,"topic":"T"},{"brokerName":"broker-a","offset":1,"queueId":1,"topic":"T"}]}"#;
    assert_eq!(told, [map, map, list]);
}

#[test]
fn an_unforced_reset_never_skips_a_message() {
    let (node, mut user) = stocked(Node::serve());
    let _member = pushed(&node, "a", "JAVA");
    user.commit_as(GROUP, "T", 0, 2);
    assert!(
        user.refusal(reset(-1, false))
            .1
            .contains("no offset in T queue 1")
    );
    assert_eq!(targets(&mut user, reset(0, false)), [0, 0]);
    user.commit_as(GROUP, "T", 1, 0);
    assert_eq!(targets(&mut user, reset(-1, false)), [2, 0]);
}

#[test]
fn success_is_not_claimed_when_no_consumer_would_move() {
    let (node, mut user) = stocked(Node::serve());
    assert_eq!(user.refusal(reset(0, true)).0, 206);
    assert_eq!(user.refusal(reset(0, true).field("group", "Unknown")).0, 1);
    assert_eq!(user.refusal(reset(0, true).field("topic", "Unknown")).0, 1);
    let _elsewhere = consumer(&node, "a", "JAVA", "CONSUME_PASSIVELY", "Other");
    assert_eq!(user.refusal(reset(0, true)).0, 206);
    let _puller = consumer(&node, "b", "JAVA", "CONSUME_ACTIVELY", "T");
    assert!(user.refusal(reset(0, true)).1.contains("pull consumers"));
}

#[test]
fn one_queue_of_an_offline_group_is_moved_by_the_broker() {
    let (mut node, mut user) = stocked(Node::serve());
    let one = |queue: i32, offset: i64| {
        reset(0, false)
            .field("queueId", queue)
            .field("offset", offset)
    };
    assert_eq!(targets(&mut user, one(0, 2)), [2]);
    assert!(user.refusal(one(0, 4)).1.contains("from 0 to 3"));
    assert!(user.refusal(one(2, 0)).1.contains("no queue 2"));
    node.kill();
    node.restart();
    assert_eq!(User::of(&node).places(GROUP), [[3, 2], [1, 0]]);
}
