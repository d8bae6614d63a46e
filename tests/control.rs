//! Topics, groups, members, offsets and their files, through the real binary.

#[path = "control/bodies.rs"]
mod bodies;
mod common;
#[path = "control/files.rs"]
mod files;
#[path = "control/members.rs"]
mod members;
#[path = "control/offsets.rs"]
mod offsets;
#[path = "control/subscriptions.rs"]
mod subscriptions;
#[path = "control/topics.rs"]
mod topics;
mod traffic;

use std::path::PathBuf;

use corestage::model::{SubscriptionGroupWrapper, TopicConfig, TopicConfigWrapper};
use corestage::protocol::body::TopicRouteData;
use corestage::protocol::{Request, RequestCode as Code, ResponseCode};

use common::Node;
use traffic::{GROUP, User, about_queue};

fn started() -> (Node, User) {
    started_with(Node::serve())
}

fn started_with(node: Node) -> (Node, User) {
    let node = node.start();
    let user = User::of(&node);
    (node, user)
}

fn restarted(node: &mut Node) -> User {
    node.restart();
    User::of(node)
}

fn file(node: &Node, name: &str) -> PathBuf {
    node.store().join("config").join(name)
}

fn about_topic(code: Code, topic: &str) -> Request {
    Request::new(code).field("topic", topic)
}

fn put_topic(topic: &str, queues: i64, perm: u32) -> Request {
    about_topic(Code::UPDATE_AND_CREATE_TOPIC, topic)
        .field("readQueueNums", queues)
        .field("writeQueueNums", queues)
        .field("perm", perm)
}

fn delete_topic(topic: &str) -> Request {
    about_topic(Code::DELETE_TOPIC_IN_BROKER, topic)
}

fn commit(topic: &str, queue: i32, offset: i64) -> Request {
    about_queue(Code::UPDATE_CONSUMER_OFFSET, topic, queue)
        .field("consumerGroup", GROUP)
        .field("commitOffset", offset)
}

fn query_offset(topic: &str, queue: i32) -> Request {
    about_queue(Code::QUERY_CONSUMER_OFFSET, topic, queue).field("consumerGroup", GROUP)
}

/// The read queues and the permission that the name server gives out.
fn route(node: &Node, topic: &str) -> Option<(u32, u32)> {
    let request = about_topic(Code::GET_ROUTEINFO_BY_TOPIC, topic);
    let answer = User::at(node.namesrv_addr()).found(request, ResponseCode::TOPIC_NOT_EXIST)?;
    let queues = &answer.json_body::<TopicRouteData>().unwrap().queue_datas[0];
    Some((queues.read_queue_nums, queues.perm.0))
}

impl User {
    #[track_caller]
    fn ok(&mut self, request: Request) -> corestage::protocol::Frame {
        self.call_ok(&request).unwrap()
    }

    /// A success, or `None` for the one other answer that is allowed.
    #[track_caller]
    fn found(
        &mut self,
        request: Request,
        absent: ResponseCode,
    ) -> Option<corestage::protocol::Frame> {
        let answer = self.call(&request).unwrap();
        (answer.response_code() != absent).then(|| answer.success().unwrap())
    }

    #[track_caller]
    fn assert_refused(&mut self, request: Request, code: i32, words: &str) {
        let refusal = self.call(&request).unwrap().success().unwrap_err();
        assert_eq!(refusal.code.0, code, "{refusal}");
        assert!(refusal.remark.contains(words), "{refusal}");
    }

    fn topics(&mut self) -> TopicConfigWrapper {
        let answer = self.ok(Request::new(Code::GET_ALL_TOPIC_CONFIG));
        answer.json_body().unwrap()
    }

    fn topic(&mut self, name: &str) -> Option<TopicConfig> {
        let request = about_topic(Code::GET_TOPIC_CONFIG, name);
        let answer = self.found(request, ResponseCode::TOPIC_NOT_EXIST)?;
        Some(answer.json_body().unwrap())
    }

    fn groups(&mut self) -> SubscriptionGroupWrapper {
        let answer = self.ok(Request::new(Code::GET_ALL_SUBSCRIPTIONGROUP_CONFIG));
        answer.json_body().unwrap()
    }

    fn committed(&mut self, topic: &str, queue: i32) -> Option<i64> {
        let request = query_offset(topic, queue).field("setZeroIfNotFound", false);
        let answer = self.found(request, ResponseCode::QUERY_NOT_FOUND)?;
        Some(answer.required("offset").unwrap())
    }

    fn fill(&mut self, topic: &str, queue: i32, messages: usize) {
        for _ in 0..messages {
            self.produce(traffic::draft(topic, queue, "old"));
        }
    }
}
