//! Config over the wire.

use super::*;

fn update(lines: &str) -> Request {
    Request::new(Code::UPDATE_BROKER_CONFIG).body(lines.to_owned())
}

fn has_line(user: &mut User, line: &str) -> bool {
    let answer = user
        .call_ok(&Request::new(Code::GET_BROKER_CONFIG))
        .unwrap();
    str::from_utf8(answer.body())
        .unwrap()
        .lines()
        .any(|it| it == line)
}

#[test]
fn a_change_takes_effect_at_once_on_every_core_and_survives_a_kill() {
    let (mut node, mut user) = stocked(Node::serve());
    // Connections are dealt to the cores in turn.
    let codes = |node: &Node| [0; 2].map(|_| User::of(node).send_code(draft("T", 0, "m").half()));
    assert_eq!(codes(&node), [0, 0]);
    assert_eq!(user.code(update("rejectTransactionMessage=true")), 0);
    assert_eq!(codes(&node), [16, 16]);
    node.kill();
    node.restart();
    assert_eq!(codes(&node), [16, 16]);
    assert!(has_line(
        &mut User::of(&node),
        "rejectTransactionMessage=true"
    ));
}

#[test]
fn a_change_reaches_the_topics_and_the_log_level() {
    let (node, mut user) = stocked(Node::serve().set("logLevel", "info"));
    assert_eq!(
        user.code(update("logLevel=error\nautoCreateTopicEnable=false")),
        0
    );
    assert_eq!(user.refusal(about(Code::GET_TOPIC_CONFIG, "TBW102")).0, 17);
    assert_eq!(user.code(update("logLevel=info")), 0);
    node.wait_for_log("has set logLevel=info");
    assert!(!node.log().contains("has set autoCreateTopicEnable"));
}

#[test]
fn a_path_or_a_wrong_value_refuses_the_whole_request() {
    let (mut node, mut user) = stocked(Node::serve());
    let path = format!(
        "storePathRootDir={}",
        node.dir().join("elsewhere").display()
    );
    for bad in [&path, "transactionCheckMax=many", "noSuchKey=1"] {
        let (code, remark) = user.refusal(update(&format!("fileReservedTime=1\n{bad}")));
        assert!(
            code == 1 && remark.contains(bad.split('=').next().unwrap()),
            "{remark}"
        );
    }
    assert!(has_line(&mut user, "fileReservedTime=72"));
    node.kill();
    node.restart();
    assert!(has_line(&mut User::of(&node), "fileReservedTime=72"));
}

#[test]
fn changes_that_arrive_together_are_all_kept() {
    let (mut node, _) = stocked(Node::serve());
    let lines = [
        "fileReservedTime=5",
        "transactionCheckMax=6",
        "maxMsgsNumBatch=7",
        "timerMaxDelaySec=8",
    ];
    let mut users = lines.map(|_| User::of(&node));
    let waiting = Vec::from_iter(
        users
            .iter_mut()
            .zip(lines)
            .map(|(it, line)| it.send(&update(line)).unwrap()),
    );
    for (user, waiting) in users.iter_mut().zip(waiting) {
        user.response(waiting).unwrap().success().unwrap();
    }
    node.kill();
    node.restart();
    let mut user = User::of(&node);
    assert_eq!(lines.map(|line| has_line(&mut user, line)), [true; 4]);
}
