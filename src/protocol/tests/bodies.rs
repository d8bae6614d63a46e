use std::collections::BTreeMap;
use std::io::Write;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Any;

use super::body::*;
use super::*;
use crate::json;
use crate::model::*;

fn read<T: DeserializeOwned>(text: impl AsRef<[u8]>) -> Result<T, json::Error> {
    json::from_slice(text.as_ref())
}

/// Reads Java's bodies as `T` and writes them again. Only the order of map entries may differ.
fn assert_nothing_is_lost<T: Serialize + DeserializeOwned>(exchange: i32, responses: bool) {
    let mut samples = frames(exchange, responses);
    samples.retain(|frame| frame.language() == Language::JAVA && !frame.body().is_empty());
    assert!(!samples.is_empty(), "no body of {exchange}");
    for frame in samples {
        let again = json::to_vec(&frame.json_body::<T>().unwrap());
        assert_eq!(
            read::<Any>(again).unwrap(),
            read::<Any>(frame.body()).unwrap()
        );
    }
}

#[test]
fn captured_bodies_keep_every_field() {
    assert_nothing_is_lost::<TopicConfigWrapper>(21, true);
    assert_nothing_is_lost::<HeartbeatData>(34, false);
    assert_nothing_is_lost::<ConsumerIdList>(38, true);
    assert_nothing_is_lost::<QueueLocks>(41, false);
    assert_nothing_is_lost::<LockedQueues>(41, true);
    assert_nothing_is_lost::<CheckClientBody>(46, false);
    assert_nothing_is_lost::<RegisterBrokerBody>(103, false);
    assert_nothing_is_lost::<TopicRouteData>(105, true);
    assert_nothing_is_lost::<ClusterInfo>(106, true);
    assert_nothing_is_lost::<SubscriptionGroupWrapper>(201, true);
    assert_nothing_is_lost::<TopicList>(206, true);
}

#[test]
fn cluster_info_and_the_checksum_match_apache_to_the_byte() {
    let info: ClusterInfo = response(106).json_body().unwrap();
    assert_eq!(json::to_vec(&info), response(106).body());
    let crc = register_body_crc(request(103).body());
    assert_eq!(request(103).required("bodyCrc32"), Ok(crc));
}

#[test]
fn a_cpp_heartbeat_has_ordinals_and_numbers_in_quotes() {
    let mut frames = frames(34, false).into_iter();
    let frame = frames.find(|it| it.language() == Language::CPP).unwrap();
    let heartbeat: HeartbeatData = frame.json_body().unwrap();
    let consumer = &heartbeat.consumer_data_set[0];
    let from_last = ConsumeFromWhere::ConsumeFromLastOffset;
    assert_eq!(consumer.consume_from_where, Some(from_last));
    assert_eq!(consumer.consume_type, Some(ConsumeType::ConsumePassively));
    assert_eq!(consumer.message_model, Some(MessageModel::Clustering));
    assert_eq!(consumer.subscription_data_set[1].sub_version, 1798179575739);
    assert!(consumer.subscription_data_set[1].filters_by_tag());
}

#[test]
fn a_go_heartbeat_has_nulls_and_names_of_its_own() {
    let heartbeat: HeartbeatData = json::from_slice(
        br#"{"clientId":"c","producerDataSet":null,"consumerDataSet":[{"consumeFromWhere":"UNKNOWN",
        "messageModel":"BroadCasting","subscriptionDataSet":[{"codeSet":["-5"],"tagsSet":null}]}]}"#,
    ).unwrap();
    let consumer = &heartbeat.consumer_data_set[0];
    assert_eq!(heartbeat.client_id, "c");
    assert_eq!(consumer.consume_from_where, None);
    assert_eq!(consumer.message_model, Some(MessageModel::Broadcasting));
    assert_eq!(consumer.subscription_data_set[0].code_set, [-5]);
}

#[test]
fn objects_can_be_keys() {
    type Reset = BTreeMap<String, BTreeMap<MessageQueue, i64>>;
    let wire = r#"{"offsetTable":{{"brokerName":"b","queueId":0,"topic":"T"}:5,{"brokerName":"b","queueId":1,"topic":"T"}:0}}"#;
    assert_eq!(json::to_string(&read::<Reset>(wire).unwrap()), wire);
}

#[test]
fn each_style_writes_integer_keys_its_own_way() {
    let compact = r#"{"offsetTable":{"T@g":{0:1,1:2},"U@g":{}}}"#;
    let standard = r#"{"offsetTable":{"T@g":{"0":1,"1":2},"U@g":{}}}"#;
    let pretty = "{\n\t\"offsetTable\":{\n\t\t\"T@g\":{\n\t\t\t0:1,\n\t\t\t1:2\n\t\t},\n\t\t\"U@g\":{}\n\t}\n}";
    let offsets: ConsumerOffsetWrapper = serde_json::from_str(standard).unwrap();
    assert_eq!(json::to_string(&offsets), compact);
    assert_eq!(json::to_vec_standard(&offsets), standard.as_bytes());
    assert_eq!(json::to_vec_pretty(&offsets), pretty.as_bytes());
}

#[test]
fn a_file_that_was_cut_short_is_never_accepted() {
    let groups: SubscriptionGroupWrapper = response(201).json_body().unwrap();
    let whole = json::to_vec_pretty(&groups);
    let is_accepted = |&end: &usize| read::<SubscriptionGroupWrapper>(&whole[..end]).is_ok();
    assert_eq!((0..whole.len()).find(is_accepted), None);
}

#[test]
fn nesting_is_bounded_whether_it_is_read_or_skipped() {
    let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    assert!(read::<Any>(nested(json::DEPTH_MAX)).is_ok());
    assert!(read::<Any>(nested(json::DEPTH_MAX + 1)).is_err());
    assert!(read::<KvTable>(format!(r#"{{"x":{}"#, "{".repeat(1 << 20))).is_err());
}

#[test]
fn an_error_says_where() {
    let error = read::<DataVersion>(r#"{"counter":"many"}"#).unwrap_err();
    let expected = "invalid JSON at byte 17: expected a number";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn a_registration_survives_compression() {
    let body: RegisterBrokerBody = request(103).json_body().unwrap();
    let compressed = body.encode(true);
    assert_eq!(RegisterBrokerBody::decode(&compressed, true).unwrap(), body);
    assert!(RegisterBrokerBody::decode(&compressed[..compressed.len() / 2], true).is_err());
}

fn deflate(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn inflation_is_bounded() {
    let decoded =
        RegisterBrokerBody::decode(&deflate(&vec![0; REGISTER_INFLATED_BYTES_MAX + 1]), true);
    assert!(matches!(decoded, Err(RegisterBodyError::TooLarge)));
}

fn any_json() -> impl Strategy<Value = Any> {
    let scalar = prop_oneof![
        Just(Any::Null),
        any::<bool>().prop_map(Any::from),
        any::<i64>().prop_map(Any::from),
        any::<u64>().prop_map(Any::from),
        any::<i32>().prop_map(|eighths| Any::from(f64::from(eighths) / 8.0)),
        "(?s).{0,12}".prop_map(Any::from),
    ];
    scalar.prop_recursive(4, 32, 4, |inner| {
        let object = btree_map("(?s).{0,6}", inner.clone(), 0..4).prop_map(Any::from_iter);
        prop_oneof![vec(inner, 0..4).prop_map(Any::from), object]
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn standard_json_passes_both_ways_between_us_and_serde_json(value in any_json()) {
        assert_eq!(json::from_slice::<Any>(&serde_json::to_vec_pretty(&value).unwrap()).unwrap(), value);
        for written in [json::to_vec(&value), json::to_vec_pretty(&value)] {
            assert_eq!(serde_json::from_slice::<Any>(&written).unwrap(), value);
        }
    }

    #[test]
    fn no_compressed_registration_causes_a_panic(count: u32, rest in vec(prop_oneof![Just(0), any::<u8>()], 0..40)) {
        let plain = [&b"\0\0\0\x02{}"[..], &count.to_be_bytes(), &rest].concat();
        let _ = RegisterBrokerBody::decode(&deflate(&plain), true);
    }
}
