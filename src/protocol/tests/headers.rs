use std::collections::BTreeMap;
use std::sync::LazyLock;

use corestage_shards::{PhysicalOffset, QueueId, QueueOffset};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::model::*;

fn fields(frame: &Frame) -> BTreeMap<String, String> {
    frame
        .fields()
        .map(|(key, value)| (key.text().into(), value.text().into()))
        .collect()
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut out = Vec::new();
    write(&mut out);
    out
}

fn encoded(reply: impl Reply, encoding: Encoding) -> Vec<u8> {
    let opaque = 7;
    written(|out| reply.encode(ReplyTo { opaque, encoding }, out))
}

/// Checks the scanner's reading of a JSON header against an independent reader's.
fn assert_agrees_with_serde_json(header: &[u8], frame: &Frame) {
    let expected: serde_json::Value = serde_json::from_slice(header).unwrap();
    assert_eq!(expected["code"], frame.request_code().0);
    assert_eq!(expected["opaque"], frame.opaque());
    assert_eq!(expected["version"], frame.version().0);
    assert_eq!(expected["language"], frame.language().name().unwrap());
    let flag = u8::from(frame.is_response()) + 2 * u8::from(frame.is_one_way());
    assert_eq!(expected["flag"], flag);
    assert_eq!(expected["remark"].as_str().unwrap_or(""), frame.remark());
    let text = |value: &serde_json::Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let pairs = expected["extFields"].as_object().into_iter().flatten();
    let pairs = pairs.map(|(key, value)| (key.clone(), text(value)));
    assert_eq!(fields(frame), pairs.collect());
}

#[test]
fn every_captured_header_reads_as_it_does_with_serde_json() {
    let samples = captured();
    assert!(samples.len() > 100);
    for sample in samples {
        assert_agrees_with_serde_json(sample.header.as_bytes(), &sample.frame);
        assert!(RequestCode(sample.exchange).name().is_some());
    }
}

#[test]
fn a_stream_that_arrives_byte_by_byte_yields_the_same_frames() {
    let mut stream = BytesMut::new();
    for sample in captured() {
        for byte in &sample.wire {
            assert!(Frame::decode(&mut stream).unwrap().is_none());
            stream.put_u8(*byte);
        }
        let frame = Frame::decode(&mut stream).unwrap().unwrap();
        assert_eq!(fields(&frame), fields(&sample.frame));
        assert_eq!(frame.body(), sample.frame.body());
    }
}

#[test]
fn captured_binary_headers_are_written_again_to_the_byte() {
    let headers = Vec::from_iter(include_str!("captured_binary.txt").lines().skip(1));
    assert!(!headers.is_empty());
    for header in headers {
        let mut wire = framed(1, &unhex(header), b"body");
        // The samples carry their sender's version, and ours is 453, `V5_2_0`.
        wire[11..13].copy_from_slice(&453_u16.to_be_bytes());
        let (frame, mut out) = (decode(&wire), Vec::new());
        let (to, mut envelope) = (frame.reply_to().unwrap(), Envelope::call(frame.opaque()));
        envelope.encoding = frame.encoding();
        let writer = match frame.is_response() {
            true => FrameWriter::response(&mut out, to, frame.response_code(), ""),
            false => FrameWriter::request(&mut out, frame.request_code(), envelope),
        };
        let copy =
            |writer, (key, value): (Value<'_>, _)| FrameWriter::field(writer, &key.text(), value);
        // The signed send has each of its lettered fields twice, and the frame keeps one.
        let repeated = || frame.fields().filter(|(key, _)| key.bytes().len() == 1);
        let once = frame.fields().filter(|(key, _)| key.bytes().len() > 1);
        let fields = repeated().chain(repeated()).chain(once);
        fields.fold(writer, copy).finish(frame.body());
        assert_eq!(out, wire);
    }
}

#[test]
fn a_code_too_large_for_a_binary_header_goes_as_json() {
    let (pop, mut envelope) = (Request::new(RequestCode::POP_MESSAGE), Envelope::one_way(1));
    envelope.encoding = Encoding::Binary;
    let frame = decode(&written(|out| pop.encode(envelope, out)));
    assert_eq!(frame.encoding(), Encoding::Json);
    assert_eq!(frame.request_code(), RequestCode::POP_MESSAGE);
    assert_eq!(frame.reply_to(), None);
}

#[test]
fn a_bad_prefix_is_refused_before_the_rest_arrives() {
    use FrameError::{Encoding, HeaderLength, Length};
    let decode = |bytes: &[u8]| Frame::decode(&mut bytes.into()).map(|frame| frame.is_some());
    assert_eq!(decode(&[0, 0xFF, 0xFF, 0xFC, 0]), Ok(false));
    for (prefix, bytes) in [([0, 0xFF, 0xFF, 0xFD], (16 << 20) + 1), ([0, 0, 0, 3], 7)] {
        assert_eq!(decode(&prefix), Err(Length { bytes }));
    }
    assert_eq!(decode(&[0, 0, 1, 0, 2]), Err(Encoding(2)));
    assert!(matches!(decode(b"GET / HTTP/1.1"), Err(Length { .. })));
    let header_too_long = decode(&[0, 0, 0, 4, 0, 0, 0, 1]);
    assert!(matches!(header_too_long, Err(HeaderLength { .. })));
}

#[test]
fn malformed_headers_are_refused() {
    let deep = format!(r#"{{"x":{}"#, "[".repeat(100_000));
    let crowded = format!(
        r#"{{"extFields":{{{}"a":1}}}}"#,
        r#""a":1,"#.repeat(FIELDS_MAX)
    );
    let bad = [
        "",
        "[]",
        "{",
        "{}x",
        r#"{"code":1.5}"#,
        r#"{"opaque":2147483648}"#,
        r#"{"remark":"a\"}"#,
        r#"{"extFields":{"a":{}}}"#,
        &deep,
        &crowded,
    ];
    for header in bad {
        let decoded = Frame::decode(&mut framed(0, header.as_bytes(), b"\"}"));
        assert!(decoded.is_err(), "{}", excerpt(header));
    }
}

#[test]
fn fields_are_read_as_java_reads_them() {
    let frame = json_frame(
        r#" { "new":[{"a":null}], "language":"ZIG", "remark":null, "extFields": {"n":"1", "n":-9223372036854775808,
        "gone":null, "yes":"TRUE", "one":1, "no":"yes", "t\u006fpic":"\ud83d\ude00\ud83d\/\uZ"}}"#,
    );
    assert_eq!(frame.language(), Language::OTHER);
    assert_eq!(frame.required("n"), Ok(i64::MIN));
    let flags = ["yes", "one", "no"].map(|key| frame.required::<bool>(key).unwrap());
    assert_eq!(flags, [true, true, false]);
    let topic: String = frame.required("topic").unwrap();
    assert_eq!(topic, "😀\u{FFFD}/\u{FFFD}Z");
    let missing = FieldError::Missing { key: "gone" };
    assert_eq!(frame.required::<i32>("gone"), Err(missing));
    assert_eq!(
        frame.required::<i32>("n").unwrap_err().to_string(),
        r#"the header field n is "-9223372036854775808", which is not a 32-bit integer"#
    );
}

#[test]
fn sends_of_java_and_cpp_are_understood() {
    let frames = [310, 10].map(request);
    let [java, cpp] = frames.each_ref().map(|it| SendHeader::parse(it).unwrap());
    assert_eq!((&*java.topic, java.queue_id), ("Tour", 1));
    assert_eq!((java.born_timestamp, java.batch), (1798179527151, false));
    let properties = java.properties.text();
    assert!(properties.starts_with("KEYS\u{1}k1 订单2\u{2}UNIQ_KEY\u{1}"));
    assert_eq!((&*cpp.topic, cpp.batch), ("Cpp", false));
    assert_eq!(cpp.default_topic_queue_nums, 4);
    assert_eq!(cpp.producer_group.text(), "cpp_pg");
}

#[test]
fn a_send_takes_only_the_keys_of_its_code() {
    for (code, topic) in [(10, "Long"), (310, "Short")] {
        let frame = json_frame(&format!(
            r#"{{"code":{code},"extFields":{{"b":"Short","e":0,"topic":"Long","queueId":0}}}}"#
        ));
        assert_eq!(SendHeader::parse(&frame).unwrap().topic, topic);
    }
}

#[test]
fn sends_and_pulls_are_written_with_the_fields_that_java_writes() {
    let (send, pull, to) = (request(310), request(11), Envelope::call(1));
    let (header, code) = (SendHeader::parse(&send).unwrap(), send.request_code());
    let again = written(|out| header.write(out, code, to).finish(b""));
    assert_eq!(fields(&decode(&again)), fields(&send));
    let again = written(|out| PullHeader::parse(&pull).unwrap().encode(to, out));
    assert_eq!(fields(&decode(&again)), fields(&pull));
}

#[test]
fn a_pull_field_counts_only_if_its_flag_is_set() {
    for frame in frames(11, false) {
        let pull = PullHeader::parse(&frame).unwrap();
        let flags: i32 = frame.required("sysFlag").unwrap();
        let present = [
            pull.commit_offset.is_some(),
            pull.suspend_timeout_millis.is_some(),
            pull.subscription.is_some(),
        ];
        assert_eq!(present, [1, 2, 4].map(|bit| flags & bit != 0));
        assert_eq!(pull.expression_type, "TAG");
    }
}

#[test]
fn replies_have_the_fields_of_apaches() {
    for encoding in [Encoding::Json, Encoding::Binary] {
        for (code, offsets, first) in [(310, &[0][..], 0), (320, &[0x239, 0x304], 1)] {
            let reply = SendReply {
                code: ResponseCode::SUCCESS,
                store_host: "127.0.0.1:10911".parse().unwrap(),
                physical_offsets: &Vec::from_iter(offsets.iter().copied().map(PhysicalOffset)),
                queue_id: QueueId(1),
                queue_offset: QueueOffset(first),
                region: "DefaultRegion",
                trace_on: true,
                recall_handle: None,
                transaction_id: None,
            };
            let frame = decode(&encoded(reply, encoding));
            assert_eq!(fields(&frame), fields(&response(code)));
            assert_eq!(SendReceipt::parse(&frame).unwrap().queue_offset.0, first);
        }
        let reply = PullReply {
            code: ResponseCode::SUCCESS,
            remark: "FOUND",
            offsets: PullOffsets::parse(&response(11)).unwrap(),
            records: b"abc",
        };
        let frame = decode(&encoded(reply, encoding));
        assert_eq!(fields(&frame), fields(&response(11)));
        assert_eq!(frame.body(), b"abc");
    }
}

#[test]
fn captured_batches_decode_whole_or_not_at_all() {
    let mut sends = [frames(320, false), frames(10, false)].concat();
    sends.retain(|frame| SendHeader::parse(frame).unwrap().batch);
    assert_eq!(sends.len(), 2);
    for body in sends.iter().map(Frame::body) {
        let (batch, mut again) = (Batch::parse(body).unwrap(), Vec::new());
        assert_eq!(batch.len(), 2);
        batch.for_each(|entry| entry.encode(&mut again).unwrap());
        assert_eq!(again, body);
        let whole = (0..body.len()).filter(|&end| Batch::parse(&body[..end]).is_ok());
        assert_eq!(Vec::from_iter(whole), [body.len() / 2]);
    }
    let crowded = vec![0; 22 * (BATCH_MESSAGES_MAX + 1)];
    assert_eq!(Batch::parse(&crowded).err(), Some(BatchError::TooMany));
}

#[test]
fn only_real_message_ids_parse() {
    let id: MessageId = "7f00000100002A9F0000000000000239".parse().unwrap();
    assert_eq!((id.store_host.port(), id.physical_offset.0), (10911, 0x239));
    let unique_key = "7F0000010AEA4E0E2F2A7CF369EF0000";
    for bad in [
        "",
        unique_key,
        "7F00000100002A9F8000000000000000",
        "+F00000100002A9F0000000000000239",
        &"é".repeat(16),
    ] {
        assert_eq!(bad.parse::<MessageId>(), Err(MessageIdError), "{bad}");
    }
}

#[test]
fn names_follow_rocketmqs_rules() {
    assert_eq!(
        names::check_topic(&format!("%|_-aZ9{}", "x".repeat(120))),
        Ok(())
    );
    for bad in ["", "a b", "a@b", "../a", "订单", "a\n", &"x".repeat(128)] {
        assert!(names::check_topic(bad).is_err(), "{bad}");
    }
    let name = |bytes| "x".repeat(bytes);
    assert_eq!(names::check_group(&name(120)), Ok(()));
    assert_eq!(names::check_topic(&names::retry_topic(&name(120))), Ok(()));
    assert!(names::check_group(&name(121)).is_err());
    assert_eq!(names::check_existing_group(&name(255)), Ok(()));
    assert!(names::check_existing_group(&name(256)).is_err());
}

fn read_everything(mut stream: BytesMut) {
    while let Ok(Some(frame)) = Frame::decode(&mut stream) {
        let _ = (
            SendHeader::parse(&frame),
            PullHeader::parse(&frame),
            format!("{frame:?}"),
        );
        let _ = Batch::parse(frame.body()).map(Iterator::count);
        let _ = frame.json_body::<HeartbeatData>();
        let _ = frame.json_body::<body::RegisterBrokerBody>();
        let _ = frame.json_body::<serde_json::Value>();
    }
}

/// The captured frames, and each again with a binary header.
static WIRE: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let both = |Captured { wire, frame, .. }| {
        let copy = |response: Response, (key, value): (String, _)| response.field(&key, value);
        let response = Response::new(frame.response_code()).body(frame.body().to_vec());
        let response = fields(&frame).into_iter().fold(response, copy);
        [wire.to_vec(), encoded(response, Encoding::Binary)]
    };
    captured().into_iter().flat_map(both).collect()
});

proptest! {
    #![proptest_config(Config { cases: 2000, ..seeded() })]

    #[test]
    fn no_damage_to_a_frame_causes_a_panic(
        sample: Index,
        damage in vec((any::<Index>(), prop_oneof![any::<u8>(), proptest::sample::select(&b"\"\\{}[],:u"[..])]), 1..4),
    ) {
        let mut wire = BytesMut::from(sample.get(&WIRE).as_slice());
        for (at, byte) in damage {
            *at.get_mut(&mut wire) = byte;
        }
        read_everything(wire);
    }

    #[test]
    fn no_header_causes_a_panic(encoding in 0..2u8, header in vec(any::<u8>(), 0..48)) {
        read_everything(framed(encoding, &header, &header));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_response_survives_the_wire(
        code: i16, binary: bool, remark in "(?s).{0,20}", body: Vec<u8>,
        pairs in btree_map("(?s).{0,9}", "(?s)[\\x00-\\x22\\\\u]{0,9}.{0,20}", 0..24),
    ) {
        let response = Response::new(ResponseCode(code.into())).remark(&remark).body(body.clone());
        let response = pairs.iter().fold(response, |response, (key, value)| response.field(key, value));
        let wire = encoded(response, if binary { Encoding::Binary } else { Encoding::Json });
        let frame = decode(&wire);
        assert_eq!((frame.response_code().0, frame.opaque(), frame.is_response()), (code.into(), 7, true));
        assert_eq!((fields(&frame), &*frame.remark(), frame.body()), (pairs, &*remark, &*body));
        if !binary {
            assert_agrees_with_serde_json(&wire[8..wire.len() - body.len()], &frame);
        }
    }

    #[test]
    fn a_batch_survives_the_wire_and_is_refused_when_cut_inside_a_message(
        messages in vec(any::<(i32, Vec<u8>, Vec<u8>)>(), 1..5), cut: Index,
    ) {
        let entries = messages.iter().map(|(flag, body, properties)| BatchEntry { flag: *flag, body, properties });
        let (mut wire, mut ends) = (Vec::new(), Vec::new());
        for entry in entries.clone() {
            entry.encode(&mut wire).unwrap();
            ends.push(wire.len());
        }
        assert!(Batch::parse(&wire).unwrap().eq(entries));
        let cut = cut.index(wire.len());
        assert_eq!(Batch::parse(&wire[..cut]).is_ok(), ends.contains(&cut));
    }

    #[test]
    fn any_message_id_survives_as_text(ip: std::net::IpAddr, port: u16, offset in 0..=i64::MAX) {
        let id = MessageId { store_host: (ip, port).into(), physical_offset: PhysicalOffset(offset) };
        assert_eq!(id.to_string().parse(), Ok(id));
    }
}

#[test]
fn a_json_header_has_every_member_that_apache_never_leaves_out() {
    let members = |header: &[u8]| -> BTreeMap<String, serde_json::Value> {
        serde_json::from_slice(header).unwrap()
    };
    let responses = captured().into_iter().filter(|it| it.frame.is_response());
    let theirs = Vec::from_iter(responses.map(|it| members(it.header.as_bytes())));
    let request = written(|out| Request::new(RequestCode(39)).encode(Envelope::call(7), out));
    let refusal = encoded(Refusal::system_error("no"), Encoding::Json);
    for frame in [request, refusal] {
        let ours = members(&frame[8..]);
        for name in theirs[0].keys() {
            let is_optional = theirs.iter().any(|header| !header.contains_key(name));
            assert!(is_optional || ours.contains_key(name), "{name} is missing");
        }
        assert_eq!(ours["serializeTypeCurrentRPC"], "JSON");
    }
}
