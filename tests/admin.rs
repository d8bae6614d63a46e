//! The admin requests, through the real binary. tests/interop/ has what the real tools make of them.

#[path = "admin/clients.rs"]
mod clients;
mod common;
#[path = "admin/figures.rs"]
mod figures;
#[path = "admin/progress.rs"]
mod progress;
#[path = "admin/reset.rs"]
mod reset;
#[path = "admin/settings.rs"]
mod settings;
mod traffic;

use std::collections::BTreeMap;

use corestage::model::MessageQueue;
use corestage::protocol::{Frame, Request, RequestCode as Code};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use common::Node;
use traffic::{GROUP, User, about_queue, draft};

/// The topic `T` has two queues, with three messages in the first and one in the second.
fn stocked(node: Node) -> (Node, User) {
    let node = node.start();
    let mut user = User::of(&node);
    user.create_topic("T", 2);
    user.set_group(|_| ());
    for queue in [0, 0, 0, 1] {
        user.produce(draft("T", queue, "m"));
    }
    (node, user)
}

fn about(code: Code, topic: &str) -> Request {
    let request = Request::new(code).field("topic", topic);
    request.field("group", GROUP).field("consumerGroup", GROUP)
}

/// A member of the group that subscribes to `topic`, as a client in this language would join.
fn consumer(node: &Node, id: &str, language: &str, kind: &str, topic: &str) -> User {
    let header = json!({ "code": 34, "language": language, "version": 333, "opaque": -7 });
    let group = json!({
        "groupName": GROUP,
        "consumeType": kind,
        "messageModel": "CLUSTERING",
        "subscriptionDataSet": [{ "topic": topic, "subString": "A", "subVersion": 1 }],
    });
    let body = json!({ "clientID": id, "consumerDataSet": [group] });
    let (header, body) = (header.to_string(), body.to_string());
    let lengths = [4 + header.len() + body.len(), header.len()].map(|it| (it as u32).to_be_bytes());
    let mut user = User::of(node);
    let frame = [&lengths.concat(), header.as_bytes(), body.as_bytes()].concat();
    user.send_bytes(&frame).unwrap();
    user.response(-7).unwrap().success().unwrap();
    user
}

fn pushed(node: &Node, id: &str, language: &str) -> User {
    consumer(node, id, language, "CONSUME_PASSIVELY", "T")
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Table<T> {
    offset_table: BTreeMap<MessageQueue, T>,
}

impl User {
    #[track_caller]
    fn body<T: DeserializeOwned>(&mut self, request: Request) -> T {
        self.call_ok(&request).unwrap().json_body().unwrap()
    }

    #[track_caller]
    fn value(&mut self, request: Request) -> Value {
        serde_json::from_slice(self.call_ok(&request).unwrap().body()).unwrap()
    }

    /// Two numbers from each queue's row.
    #[track_caller]
    fn rows(&mut self, request: Request, keys: [&str; 2]) -> Vec<[i64; 2]> {
        let table: Table<BTreeMap<String, i64>> = self.body(request);
        let rows = table.offset_table.values();
        rows.map(|row| keys.map(|key| row[key])).collect()
    }

    #[track_caller]
    fn refusal(&mut self, request: Request) -> (i32, String) {
        let refusal = self.call(&request).unwrap().success().unwrap_err();
        (refusal.code.0, refusal.remark)
    }

    fn commit_as(&mut self, group: &str, topic: &str, queue: i32, offset: i64) {
        let commit = about_queue(Code::UPDATE_CONSUMER_OFFSET, topic, queue);
        let commit = commit.field("consumerGroup", group);
        self.call_ok(&commit.field("commitOffset", offset)).unwrap();
    }

    /// Each queue's end, and the group's offset.
    fn places(&mut self, group: &str) -> Vec<[i64; 2]> {
        let request = Request::new(Code::GET_CONSUME_STATS).field("consumerGroup", group);
        self.rows(request, ["brokerOffset", "consumerOffset"])
    }

    /// The next request with this code from the broker.
    fn asked(&mut self, code: Code) -> Frame {
        let mut requests = std::iter::repeat_with(|| self.request().unwrap());
        requests.find(|it| it.request_code() == code).unwrap()
    }
}
