//! The leases that the broker renews for a gRPC push consumer.

use std::task::Poll;

use corestage::grpc::messages as m;

use crate::common::Node;
use crate::grpc_client::*;
use crate::traffic::{GROUP, User, draft};

fn broker(invisible_millis: u32) -> Node {
    let node = with_grpc(crate::broker())
        .set("defaultInvisibleTimeMills", invisible_millis)
        .start();
    User::of(&node).fill(1, "first");
    node
}

fn pushed() -> m::ReceiveMessageRequest {
    m::ReceiveMessageRequest {
        auto_renew: true,
        ..receive("*", 20)
    }
}

fn other(node: &Node) -> Client {
    let mut client = Client::of(node);
    client.headers[0].1 = "other".to_owned();
    client
}

fn attempts(messages: &[m::Message]) -> Vec<(&[u8], i32)> {
    let attempt = |it: &m::Message| {
        it.system_properties
            .as_ref()
            .unwrap()
            .delivery_attempt
            .unwrap()
    };
    Vec::from_iter(messages.iter().map(|it| (&it.body[..], attempt(it))))
}

#[test]
fn a_message_stays_hidden_past_its_lease_and_its_first_handle_stays_good() {
    let node = broker(4000);
    let mut client = Client::of(&node);
    let first = client.receive(&pushed()).remove(0);
    // This receive outlasts the lease, and ends with a message that is due after that.
    User::of(&node).produce(draft("T", 0, "later").with("TIMER_DELAY_MS", "6000"));
    assert_eq!(attempts(&client.receive(&pushed())), [(&b"later"[..], 1)]);
    assert_eq!(
        client.code("AckMessage", &ack(GROUP, "T", &handle(&first))),
        OK
    );
}

#[test]
fn the_messages_of_an_answer_that_the_client_has_not_read_in_time_come_again() {
    let node = broker(1000);
    let mut paused = Client::of(&node);
    assert_eq!(paused.route("T").status.unwrap().code, OK);
    paused.headers.push(("grpc-timeout", "600m".to_owned()));
    let _answer = paused.start("ReceiveMessage", framed(&pushed())).unwrap();
    paused.finish(async {});
    let mut user = User::of(&node);
    crate::common::wait_until("the lease", || user.lag_and_in_flight().0 == 1);
    assert_eq!(
        attempts(&other(&node).receive(&receive("*", 20))),
        [(&b"first"[..], 2)]
    );
}

#[test]
fn the_messages_of_a_consumer_that_has_left_come_again_long_before_their_lease_ends() {
    for says_goodbye in [true, false] {
        let node = broker(3_600_000);
        let mut client = Client::of(&node);
        assert_eq!(client.receive(&pushed()).len(), 1);
        if says_goodbye {
            assert_eq!(client.code("NotifyClientTermination", &m::Unread {}), OK);
        }
        drop(client);
        assert_eq!(
            attempts(&other(&node).receive(&receive("*", 20))),
            [(&b"first"[..], 2)]
        );
    }
}

#[test]
fn the_messages_of_an_answer_that_was_cancelled_halfway_come_again() {
    let node = broker(1000);
    let mut client = Client::with_window(&node, 10);
    let answer = client.start("ReceiveMessage", framed(&pushed())).unwrap();
    drop(client.finish(answer).unwrap());
    let waiting = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| other(&node).receive(&receive("*", 20)));
        // Meanwhile it answers pings.
        client.finish(std::future::poll_fn(|_| match waiting.is_finished() {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }));
        waiting.join().unwrap()
    });
    assert_eq!(attempts(&waiting), [(&b"first"[..], 2)]);
}
