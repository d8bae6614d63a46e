//! Members, questions that are relayed to them, and queues that are assigned to them.

use corestage::protocol::{Response, ResponseCode};

use super::*;
use crate::common::wait_until;
use crate::traffic::{Message, PRODUCERS};

#[test]
fn connections_are_listed_while_they_are_open() {
    let (node, mut user) = stocked(Node::serve());
    let consumers = about(Code::GET_CONSUMER_CONNECTION_LIST, "");
    let producers =
        Request::new(Code::GET_PRODUCER_CONNECTION_LIST).field("producerGroup", PRODUCERS);
    let mut member = pushed(&node, "a", "GO");
    let address = member.local_addr().unwrap().to_string();
    let listed = user.value(consumers.clone());
    let connection =
        json!({ "clientAddr": address, "clientId": "a", "language": "GO", "version": 333 });
    assert_eq!(listed["connectionSet"], json!([connection]));
    let subscribed = user.value(about(Code::QUERY_SUBSCRIPTION_BY_CONSUMER, "T"));
    assert_eq!(subscribed["subscriptionData"]["subString"], "A");
    assert_eq!(
        listed["subscriptionTable"]["T"],
        subscribed["subscriptionData"]
    );

    member.join("p", PRODUCERS);
    assert_eq!(
        user.value(producers.clone())["connectionSet"][0]["clientId"],
        "p"
    );
    let all = user.value(Request::new(Code::GET_ALL_PRODUCER_INFO));
    assert_eq!(all["data"][PRODUCERS][0]["remoteIP"], format!("/{address}"));
    drop(member);
    wait_until("the group to go", || user.code(consumers.clone()) == 206);
    assert_eq!(user.refusal(producers).0, 1);
}

#[test]
fn a_relay_carries_the_message_there_and_the_answer_back_but_no_signature() {
    let (node, mut user) = stocked(Node::serve());
    let sent = user.produce(draft("T", 1, "direct"));
    let mut member = pushed(&node, "a", "JAVA");
    let request = about(Code::CONSUME_MESSAGE_DIRECTLY, "T").field("clientId", "a");
    let request = request
        .field("msgId", sent.id.to_string())
        .field("Signature", "secret");
    let waiting = user.send(&request).unwrap();
    let asked = member.asked(Code::CONSUME_MESSAGE_DIRECTLY);
    assert_eq!(Message::all_of(&asked)[0].text(), "direct");
    assert_eq!(asked.required::<String>("brokerName").unwrap(), "broker-a");
    assert!(asked.field("Signature").is_none());
    let verdict = Response::new(ResponseCode::SYSTEM_BUSY)
        .remark("busy")
        .body("why");
    member.reply(&asked, verdict).unwrap();
    let answer = user.response(waiting).unwrap();
    assert_eq!(
        (answer.response_code().0, &*answer.remark(), answer.body()),
        (2, "busy", &b"why"[..])
    );
}

#[test]
fn a_relay_ends_when_its_client_is_silent_gone_or_unknown() {
    let (node, mut user) = stocked(Node::serve());
    let request = about(Code::GET_CONSUMER_RUNNING_INFO, "").field("clientId", "a");
    assert!(user.refusal(request.clone()).1.contains("not online"));
    let mut member = pushed(&node, "a", "JAVA");
    assert_eq!(user.refusal(request.clone()).0, 207);
    member.asked(Code::GET_CONSUMER_RUNNING_INFO);
    let waiting = user.send(&request).unwrap();
    member.asked(Code::GET_CONSUMER_RUNNING_INFO);
    drop(member);
    assert!(user.response(waiting).unwrap().remark().contains("closed"));
}

#[test]
fn consumer_status_gathers_the_members_that_answer() {
    let (node, mut user) = stocked(Node::serve());
    let [mut good, mut garbled, _cpp] = [("a", "JAVA"), ("b", "GO"), ("c", "CPP")]
        .map(|(id, language)| pushed(&node, id, language));
    let waiting = user
        .send(&about(Code::INVOKE_BROKER_TO_GET_CONSUMER_STATUS, "T"))
        .unwrap();
    let table = r#"{{"brokerName":"broker-a","queueId":0,"topic":"T"}:2}"#;
    for (member, body) in [
        (&mut good, format!(r#"{{"messageQueueTable":{table}}}"#)),
        (&mut garbled, "{".to_owned()),
    ] {
        let asked = member.asked(Code::GET_CONSUMER_STATUS_FROM_CLIENT);
        member
            .reply(&asked, Response::success().body(body))
            .unwrap();
    }
    let expected = format!(r#"{{"consumerTable":{{"a":{table}}},"messageQueueTable":{{}}}}"#);
    assert_eq!(user.response(waiting).unwrap().body(), expected.as_bytes());
}

#[test]
fn an_assignment_spans_the_queues_of_every_broker() {
    let (node, mut user) = stocked(Node::serve());
    let second = Node::broker(&[node.namesrv_addr()])
        .set("brokerName", "broker-b")
        .start();
    User::of(&second).create_topic("T", 1);
    let _members = ["y", "x"].map(|id| pushed(&node, id, "JAVA"));
    let query = |client: &str, strategy: &str| {
        let body = json!({
            "topic": "T", "consumerGroup": GROUP, "clientId": client,
            "strategyName": strategy, "messageModel": "CLUSTERING",
        });
        Request::new(Code::QUERY_ASSIGNMENT).body(body.to_string())
    };
    let queues = |queues: &[(&str, i32)]| {
        let entry = |(broker, id): &(&str, i32)| json!({ "messageQueue": { "brokerName": broker, "queueId": id, "topic": "T" }, "mode": "PULL" });
        json!({ "messageQueueAssignments": Vec::from_iter(queues.iter().map(entry)) })
    };
    wait_until("both brokers in the route", || {
        let answer = user.call(&query("y", "AVG")).unwrap();
        serde_json::from_slice(answer.body()).ok() == Some(queues(&[("broker-b", 0)]))
    });
    assert_eq!(
        user.value(query("x", "AVG")),
        queues(&[("broker-a", 0), ("broker-a", 1)])
    );
    assert_eq!(
        user.value(query("y", "AVG_BY_CIRCLE")),
        queues(&[("broker-a", 1)])
    );
    assert_eq!(user.value(query("stranger", "AVG")), json!({}));
    assert!(user.refusal(query("x", "CONFIG")).1.contains("AVG"));
}
