//! A gRPC request to send, as it is checked before it is decoded, and receipt handles.

#![no_main]

use corestage::grpc::messages::{SendMessageRequest, check_send_request};
use corestage::grpc::receipt::ReceiptHandle;
use corestage_fuzz::plant;
use corestage_shards::{Group, Topic};
use prost::Message;

const SEEDS: [&str; 2] = ["\n\u{b}\n\u{3}\u{12}\u{1}T\"\u{4}body", "0.1.2.3.4.5"];
const BYTES_MAX: usize = 64;

libfuzzer_sys::fuzz_target!(init: plant("grpc", SEEDS), |bytes: &[u8]| {
    if check_send_request(bytes, BYTES_MAX).is_ok()
        && let Ok(request) = SendMessageRequest::decode(bytes)
    {
        let properties = request.messages.iter().map(|it| it.user_properties.len());
        assert!(properties.sum::<usize>() <= BYTES_MAX);
    }
    let (group, topic) = (&Group::new("G"), &Topic::new("T"));
    if let Some(handle) = ReceiptHandle::parse(&String::from_utf8_lossy(bytes), group, topic) {
        assert_eq!(ReceiptHandle::parse(&handle.encode(group, topic), group, topic), Some(handle));
    }
});
