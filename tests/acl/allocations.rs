//! Reading and checking a signed send takes no memory from the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::net::Ipv4Addr;

use bytes::BytesMut;
use corestage::auth::{Access, Authorizer, Security};
use corestage::config::BrokerConfig;
use corestage::protocol::signature::Credentials;
use corestage::protocol::{Encoding, Envelope, Frame, RequestCode, SendHeader};
use corestage::remoting::authenticate;

use crate::RULES;
use crate::common::scratch_dir;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: every call goes to `System` as it came, and the count needs no memory of its own.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller makes the promises that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `alloc` had this pointer from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// As a Java client writes it: in a binary header, with every field twice.
fn signed_send(encoding: Encoding) -> Vec<u8> {
    let mut header = SendHeader::new("Writers", "Open", 0);
    header.properties = b"TAGS\x01paid\x02WAIT\x01true".as_slice().into();
    let envelope = Envelope {
        encoding,
        ..Envelope::call(1)
    };
    let (code, mut plain, mut signed) = (RequestCode::SEND_MESSAGE_V2, Vec::new(), Vec::new());
    header.write(&mut plain, code, envelope).finish(b"body");
    let plain = Frame::decode(&mut plain.as_slice().into())
        .unwrap()
        .unwrap();
    let signature = Credentials::new("shopper", "hush-shopper").sign(plain.fields(), b"body");
    let repeats = plain.fields().filter(|_| encoding == Encoding::Binary);
    let writer = header.write(&mut signed, code, envelope);
    let writer = repeats.fold(writer, |it, (key, value)| it.field(&key.text(), value));
    (writer.field("AccessKey", "shopper"))
        .field("Signature", signature)
        .finish(b"body");
    signed
}

#[test]
fn checking_a_send_allocates_nothing() {
    let home = scratch_dir();
    std::fs::write(home.path().join("rules.yml"), RULES).unwrap();
    let mut config = BrokerConfig::default();
    config.acl_enable = true;
    config.rocketmq_home = home.path().display().to_string();
    config.acl_file = "rules.yml".to_owned();
    let (security, _) = Security::load(&config, Default::default()).unwrap();
    let authorizer = Authorizer::new(&security);
    for encoding in [Encoding::Json, Encoding::Binary] {
        let mut stream = BytesMut::from(signed_send(encoding).repeat(3).as_slice());
        let mut scratch = Vec::new();
        let counts = [(); 3].map(|()| {
            let before = ALLOCATIONS.get();
            let frame = Frame::decode(&mut stream).unwrap().unwrap();
            let ip = Ipv4Addr::LOCALHOST.into();
            let who = authenticate(&authorizer, ip, &frame, true, &mut scratch).unwrap();
            let topic = SendHeader::parse(&frame).unwrap().topic;
            assert!(authorizer.allows(&who, Access::Publish(&topic)));
            ALLOCATIONS.get() - before
        });
        assert!(counts[0] > 0, "the first one sets buffers up");
        assert_eq!(counts[1..], [0, 0], "{encoding:?}");
    }
}
