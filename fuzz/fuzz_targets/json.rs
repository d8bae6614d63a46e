//! The JSON dialect as each body type, the compressed registration, and changes to attributes.
//! What is read must survive being written again.

#![no_main]

use std::fmt::Debug;
use std::io::{Read, Write};

use corestage::json;
use corestage::model::{self, attributes};
use corestage::protocol::body;
use corestage_fuzz::{captured, plant};
use flate2::{Compression, read::ZlibDecoder, write::ZlibEncoder};
use serde::{Serialize, de::DeserializeOwned};

/// The first byte of an input picks one. Each says whether the input was valid.
const READERS: &[fn(&[u8]) -> bool] = &[
    check::<body::CheckClientBody>,
    check::<body::ClusterInfo>,
    check::<body::ConsumerIdList>,
    check::<model::ConsumerOffsetWrapper>,
    check::<model::HeartbeatData>,
    check::<body::KvTable>,
    check::<model::QueueLocks>,
    check::<body::LockedQueues>,
    check::<body::RegisterBrokerBody>,
    check::<model::SubscriptionGroupWrapper>,
    check::<model::TopicConfigWrapper>,
    check::<body::TopicList>,
    check::<body::TopicRouteData>,
    check_untyped,
    check_compressed,
    deflate_and_check,
    check_attributes,
];

libfuzzer_sys::fuzz_target!(init: plant("json", seeds()), |input: &[u8]| {
    if let Some((&kind, text)) = input.split_first() {
        READERS[usize::from(kind) % READERS.len()](text);
    }
});

fn seeds() -> Vec<Vec<u8>> {
    let mut texts: Vec<_> = captured().map(|(_, body)| body).collect();
    let registrations = texts
        .iter()
        .filter_map(|text| body::RegisterBrokerBody::decode(text, false).ok());
    let largest = registrations.max_by_key(|body| body.topics.topic_config_table.len());
    let (compressed, mut inflated) = (largest.unwrap().encode(true), Vec::new());
    ZlibDecoder::new(&*compressed)
        .read_to_end(&mut inflated)
        .unwrap();
    let changes = b"+message.type=FIFO,+reserve.time=-1,-queue.type".to_vec();
    texts.extend([compressed, inflated, changes]);
    texts.sort();
    texts.dedup();
    let mut seeds = Vec::new();
    for (kind, read) in (0..).zip(READERS) {
        seeds.extend(
            texts
                .iter()
                .filter(|text| read(text))
                .map(|text| [&[kind], &text[..]].concat()),
        );
    }
    seeds
}

fn check<T: Serialize + DeserializeOwned + PartialEq + Debug>(text: &[u8]) -> bool {
    let Ok(value) = json::from_slice::<T>(text) else {
        return false;
    };
    if let Ok(bounded) = json::from_peer::<T>(text) {
        assert_eq!(bounded, value);
    }
    for write in [json::to_vec, json::to_vec_pretty, json::to_vec_standard] {
        assert_eq!(json::from_slice::<T>(&write(&value)).unwrap(), value);
    }
    true
}

/// Values are not compared, since a whole number that was read as a float comes back as an integer.
fn check_untyped(text: &[u8]) -> bool {
    let Ok(value) = json::from_slice::<serde_json::Value>(text) else {
        return false;
    };
    json::from_slice::<serde_json::Value>(&json::to_vec(&value)).unwrap();
    true
}

fn check_compressed(deflated: &[u8]) -> bool {
    let Ok(registration) = body::RegisterBrokerBody::decode(deflated, true) else {
        return false;
    };
    let again = body::RegisterBrokerBody::decode(&registration.encode(true), true);
    assert_eq!(again.unwrap(), registration);
    true
}

/// Takes mutations past zlib's checksum.
fn deflate_and_check(plain: &[u8]) -> bool {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(plain).unwrap();
    check_compressed(&encoder.finish().unwrap())
}

fn check_attributes(text: &[u8]) -> bool {
    let Ok(changes) = attributes::parse_changes(&String::from_utf8_lossy(text)) else {
        return false;
    };
    for rules in [attributes::OF_TOPICS, attributes::OF_GROUPS] {
        if let Ok(created) = attributes::apply(rules, None, &changes) {
            assert_eq!(created.len(), changes.len());
            if let Ok(again) = attributes::apply(rules, Some(&created), &changes) {
                assert_eq!(again, created);
            }
        }
    }
    true
}
