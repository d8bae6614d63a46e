//! Requests that reach a message without naming its topic, and topics that hold others' messages.

use corestage::protocol::{PullHeader, Request, RequestCode as Code};

use crate::common::{Node, wait_until};
use crate::traffic::{GROUP, Message, PRODUCERS, Receipt, User, draft, pull, texts};
use crate::{account, is_denial, shop};

const EXPIRED: &str = "TRANS_CHECK_MAX_TIME_TOPIC";

/// Each claims that the message is in a topic that the account may read.
fn by_offset(code: Code, receipt: Receipt) -> Request {
    Request::new(code)
        .field("offset", receipt.id.physical_offset)
        .field("msgId", receipt.id)
        .field("topic", "Open")
        .field("originTopic", "Open")
        .field("group", GROUP)
        .field("delayLevel", -1)
}

fn may_pull(user: &mut User, topic: &str) -> bool {
    !is_denial(&user.pull(pull(topic, 0, 0)))
}

#[test]
fn view_and_send_back_go_by_the_stored_topic() {
    let node = shop(Node::serve());
    let (mut operator, mut shopper) = (account(&node, "operator"), account(&node, "shopper"));
    let hidden = [
        draft("Vault", 0, "gold"),
        draft("Vault", 0, "gold").with("DELAY", 18),
        draft("Vault", 0, "gold").half(),
        draft("Outbox", 0, "gold").with("RETRY_TOPIC", "Open"),
        draft("%RETRY%Tellers", 0, "gold").with("RETRY_TOPIC", "Open"),
    ];
    let hidden = hidden.map(|draft| operator.produce(draft));
    let open = operator.produce(draft("Open", 0, "bread"));
    for code in [Code::VIEW_MESSAGE_BY_ID, Code::CONSUMER_SEND_MSG_BACK] {
        for receipt in hidden {
            let answer = shopper.call(&by_offset(code, receipt)).unwrap();
            assert!(is_denial(&answer) && answer.body().is_empty(), "{answer:?}");
            assert!(!answer.remark().contains("Vault"));
        }
        shopper.call_ok(&by_offset(code, open)).unwrap();
    }
    assert_eq!(texts(&operator.read_queue("%DLQ%Readers", 0)), ["bread"]);
}

#[test]
fn consuming_directly_goes_by_the_stored_topic() {
    let node = shop(Node::serve());
    let (mut operator, mut consumer) = (account(&node, "operator"), account(&node, "shopper"));
    consumer.subscribe(corestage::model::MessageModel::Clustering, &[]);
    let [gold, bread] = [("Vault", "gold"), ("Open", "bread")].map(|(topic, text)| {
        let receipt = operator.produce(draft(topic, 0, text));
        let request = by_offset(Code::CONSUME_MESSAGE_DIRECTLY, receipt);
        (request.field("consumerGroup", GROUP)).field("clientId", "reader")
    });
    let mut shopper = account(&node, "shopper");
    assert!(shopper.is_denied(&gold));
    shopper.send(&bread).unwrap();
    let relayed = std::iter::repeat_with(|| consumer.request().unwrap())
        .find(|it| it.request_code() == Code::CONSUME_MESSAGE_DIRECTLY)
        .unwrap();
    assert_eq!(texts(&Message::all_of(&relayed)), ["bread"]);
    assert!(relayed.field("Signature").is_none());
}

#[test]
fn a_verdict_needs_leave_to_send_the_half_message() {
    let node = shop(Node::serve());
    let (mut operator, mut shopper) = (account(&node, "operator"), account(&node, "shopper"));
    let half = operator.produce(draft("Inbox", 0, "theirs").half());
    for verdict in [8, 12] {
        assert!(shopper.is_denied(&half.verdict(verdict).field("topic", "Open")));
    }
    operator.call_ok(&half.verdict(8)).unwrap();
    let own = shopper.produce(draft("Outbox", 0, "ours").half());
    shopper.call_ok(&own.verdict(8)).unwrap();
    assert_eq!(texts(&operator.read_queue("Inbox", 0)), ["theirs"]);
    assert_eq!(texts(&operator.read_queue("Outbox", 0)), ["ours"]);
}

fn eager_checks() -> Node {
    let node = Node::serve().set("transactionTimeOut", 0);
    node.set("transactionCheckInterval", 20)
}

#[test]
fn a_check_back_goes_only_to_a_producer_of_its_topic() {
    let node = shop(eager_checks().set("transactionCheckMax", 60_000));
    let (mut operator, mut liberal) = (account(&node, "operator"), account(&node, "liberal"));
    liberal.join("liberal", PRODUCERS);
    operator.produce(draft("Vault", 0, "gold").half());
    operator.produce(draft("Open", 0, "bread").half());
    let checked = |user: &mut User| Message::all_of(&user.request().unwrap()).remove(0);
    for _ in 0..5 {
        assert_eq!(checked(&mut liberal).text(), "bread");
    }
    operator.join("operator", PRODUCERS);
    wait_until("the check", || checked(&mut operator).text() == "gold");
}

#[test]
fn an_expired_transaction_is_neither_read_nor_resumed_by_others() {
    let node = shop(eager_checks().set("transactionCheckMax", 0));
    let (mut operator, mut liberal) = (account(&node, "operator"), account(&node, "liberal"));
    for (offset, (topic, is_denied)) in (0..).zip([("Vault", true), ("Open", false)]) {
        let mut receipt = operator.produce(draft(topic, 0, "late").half());
        wait_until("expiry", || operator.max_offset(EXPIRED, 0) > offset);
        receipt.id.physical_offset = operator.message(EXPIRED, 0, offset).offset();
        assert!(liberal.is_denied(&by_offset(Code::VIEW_MESSAGE_BY_ID, receipt)));
        let resume = by_offset(Code::RESUME_CHECK_HALF_MESSAGE, receipt);
        let answer = liberal.call(&resume).unwrap();
        assert_eq!(is_denial(&answer), is_denied);
        assert_eq!(answer.success().is_err(), is_denied);
    }
    assert!(!may_pull(&mut liberal, EXPIRED));
}

#[test]
fn retries_and_dead_letters_belong_to_their_group() {
    let node = shop(Node::serve());
    let (mut shopper, mut liberal) = (account(&node, "shopper"), account(&node, "liberal"));
    assert!(shopper.may_send("%RETRY%Readers") && may_pull(&mut shopper, "%RETRY%Readers"));
    assert!(may_pull(&mut liberal, "%DLQ%Readers"));
    assert!(!may_pull(&mut shopper, "%DLQ%Readers"));
    for topic in ["%RETRY%Tellers", "%DLQ%Tellers"] {
        assert!(!liberal.may_send(topic) && !may_pull(&mut liberal, topic));
    }
    let as_tellers = PullHeader::new("Tellers", "Open", 0, 0);
    assert!(is_denial(&liberal.pull(as_tellers)));
}

#[test]
fn every_account_may_write_traces_but_not_read_them() {
    let node = shop(Node::serve().set("traceTopicEnable", true));
    let mut outsider = account(&node, "outsider");
    assert!(outsider.may_send("RMQ_SYS_TRACE_TOPIC"));
    assert!(!may_pull(
        &mut account(&node, "shopper"),
        "RMQ_SYS_TRACE_TOPIC"
    ));
    assert!(!User::of(&node).may_send("RMQ_SYS_TRACE_TOPIC"));
}
