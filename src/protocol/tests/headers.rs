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

fn encoded(reply: impl Reply, encoding: Encoding) -> Vec<u8> {
    let mut out = Vec::new();
    reply.encode(
        ReplyTo {
            opaque: 7,
            encoding,
        },
        &mut out,
    );
    out
}

/// Checks the scanner's reading of a JSON header against an independent reader's.
fn assert_agrees_with_serde_json(header: &[u8], frame: &Frame) {
    let expected: serde_json::Value = serde_json::from_slice(header).unwrap();
    assert_eq!(expected["code"], frame.request_code().0);
    assert_eq!(expected["opaque"], frame.opaque());
    assert_eq!(expected["version"], frame.version().0);
    assert_eq!(expected["language"], frame.language().name().unwrap());
    assert_eq!(
        expected["flag"],
        u8::from(frame.is_response()) + 2 * u8::from(frame.is_one_way())
    );
    assert_eq!(expected["remark"].as_str().unwrap_or(""), frame.remark());
    let text = |value: &serde_json::Value| value.as_str().map_or(value.to_string(), str::to_owned);
    let pairs = expected["extFields"].as_object().into_iter().flatten();
    assert_eq!(
        fields(frame),
        pairs
            .map(|(key, value)| (key.clone(), text(value)))
            .collect()
    );
}

#[test]
fn every_captured_header_reads_as_it_does_with_serde_json() {
    let samples = captured();
    assert!(samples.len() > 100);
    for Captured {
        header,
        frame,
        exchange,
        ..
    } in samples
    {
        assert_agrees_with_serde_json(header.as_bytes(), &frame);
        assert!(RequestCode(exchange).name().is_some());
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
        assert_eq!(
            (fields(&frame), frame.body()),
            (fields(&sample.frame), sample.frame.body())
        );
    }
}

#[test]
fn captured_binary_headers_are_written_again_to_the_byte() {
    let headers: Vec<_> = include_str!("captured_binary.txt")
        .lines()
        .skip(1)
        .map(unhex)
        .collect();
    assert!(!headers.is_empty());
    for header in headers {
        let wire = framed(1, &header, b"body");
        let (frame, mut out) = (decode(&wire), Vec::new());
        let (opaque, encoding) = (frame.opaque(), frame.encoding());
        let writer = if frame.is_response() {
            FrameWriter::response(
                &mut out,
                ReplyTo { opaque, encoding },
                frame.response_code(),
                "",
            )
        } else {
            FrameWriter::request(
                &mut out,
                frame.request_code(),
                Envelope {
                    encoding,
                    ..Envelope::call(opaque)
                },
            )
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
    let mut out = Vec::new();
    let envelope = Envelope {
        encoding: Encoding::Binary,
        ..Envelope::one_way(1)
    };
    Request::new(RequestCode::POP_MESSAGE).encode(envelope, &mut out);
    let frame = decode(&out);
    assert_eq!(
        (frame.encoding(), frame.request_code()),
        (Encoding::Json, RequestCode::POP_MESSAGE)
    );
    assert_eq!(frame.reply_to(), None);
}

#[test]
fn a_bad_prefix_is_refused_before_the_rest_arrives() {
    let decode = |bytes: &[u8]| Frame::decode(&mut bytes.into()).map(|frame| frame.is_some());
    assert_eq!(decode(&[0, 0xFF, 0xFF, 0xFC, 0]), Ok(false));
    assert_eq!(
        decode(&[0, 0xFF, 0xFF, 0xFD]),
        Err(FrameError::Length {
            bytes: (16 << 20) + 1
        })
    );
    assert_eq!(decode(&[0, 0, 0, 3]), Err(FrameError::Length { bytes: 7 }));
    assert_eq!(decode(&[0, 0, 1, 0, 2]), Err(FrameError::Encoding(2)));
    assert!(matches!(
        decode(b"GET / HTTP/1.1"),
        Err(FrameError::Length { .. })
    ));
    assert!(matches!(
        decode(&[0, 0, 0, 4, 0, 0, 0, 1]),
        Err(FrameError::HeaderLength { .. })
    ));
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
        assert!(
            Frame::decode(&mut framed(0, header.as_bytes(), b"\"}")).is_err(),
            "{}",
            excerpt(header)
        );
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
    assert_eq!(
        ["yes", "one", "no"].map(|key| frame.required::<bool>(key).unwrap()),
        [true, true, false]
    );
    assert_eq!(
        frame.required::<String>("topic").unwrap(),
        "😀\u{FFFD}/\u{FFFD}Z"
    );
    assert_eq!(
        frame.required::<i32>("gone"),
        Err(FieldError::Missing { key: "gone" })
    );
    assert_eq!(
        frame.required::<i32>("n").unwrap_err().to_string(),
        r#"the header field n is "-9223372036854775808", which is not a 32-bit integer"#
    );
}

#[test]
fn sends_of_java_and_cpp_are_understood() {
    let (java, cpp) = (&frames(310, false)[0], &frames(10, false)[0]);
    let (java, cpp) = (
        SendHeader::parse(java).unwrap(),
        SendHeader::parse(cpp).unwrap(),
    );
    assert_eq!(
        (&*java.topic, java.queue_id, java.born_timestamp, java.batch),
        ("Tour", 1, 1798179527151, false)
    );
    assert!(
        java.properties
            .text()
            .starts_with("KEYS\u{1}k1 订单2\u{2}UNIQ_KEY\u{1}")
    );
    assert_eq!(
        (&*cpp.topic, cpp.default_topic_queue_nums, cpp.batch),
        ("Cpp", 4, false)
    );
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
    let (send, mut out) = (&frames(310, false)[0], Vec::new());
    SendHeader::parse(send)
        .unwrap()
        .write(&mut out, RequestCode::SEND_MESSAGE_V2, Envelope::call(1))
        .finish(b"");
    assert_eq!(fields(&decode(&out)), fields(send));

    let (pull, mut out) = (&frames(11, false)[0], Vec::new());
    PullHeader::parse(pull)
        .unwrap()
        .encode(Envelope::call(1), &mut out);
    assert_eq!(fields(&decode(&out)), fields(pull));
}

#[test]
fn a_pull_field_counts_only_if_its_flag_is_set() {
    for frame in frames(11, false) {
        let (pull, flags) = (
            PullHeader::parse(&frame).unwrap(),
            frame.required::<i32>("sysFlag").unwrap(),
        );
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
                physical_offsets: &offsets
                    .iter()
                    .copied()
                    .map(PhysicalOffset)
                    .collect::<Vec<_>>(),
                queue_id: QueueId(1),
                queue_offset: QueueOffset(first),
                region: "DefaultRegion",
                trace_on: true,
            };
            let frame = decode(&encoded(reply, encoding));
            assert_eq!(fields(&frame), fields(&frames(code, true)[0]));
            assert_eq!(
                SendReceipt::parse(&frame).unwrap().queue_offset,
                QueueOffset(first)
            );
        }
        let sample = &frames(11, true)[0];
        let offsets = PullOffsets::parse(sample).unwrap();
        let reply = PullReply {
            code: ResponseCode::SUCCESS,
            remark: "FOUND",
            offsets,
            records: &["ab", "c"],
        };
        let frame = decode(&encoded(reply, encoding));
        assert_eq!(
            (fields(&frame), frame.body()),
            (fields(sample), &b"abc"[..])
        );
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
        let whole: Vec<_> = (0..body.len())
            .filter(|&end| Batch::parse(&body[..end]).is_ok())
            .collect();
        assert_eq!(whole, [body.len() / 2]);
    }
    assert_eq!(
        Batch::parse(&vec![0; 22 * (BATCH_MESSAGES_MAX + 1)]).err(),
        Some(BatchError::TooMany)
    );
}

#[test]
fn only_real_message_ids_parse() {
    let id: MessageId = "7f00000100002A9F0000000000000239".parse().unwrap();
    assert_eq!(
        (id.store_host.port(), id.physical_offset),
        (10911, PhysicalOffset(0x239))
    );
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
    let theirs: Vec<_> = captured()
        .iter()
        .filter(|sample| sample.frame.is_response())
        .map(|sample| members(sample.header.as_bytes()))
        .collect();
    let mut request = Vec::new();
    FrameWriter::request(&mut request, RequestCode(39), Envelope::call(7)).finish(b"");
    for frame in [
        request,
        encoded(Refusal::system_error("no"), Encoding::Json),
    ] {
        let ours = members(&frame[8..]);
        for name in theirs[0].keys() {
            let is_optional = theirs.iter().any(|header| !header.contains_key(name));
            assert!(is_optional || ours.contains_key(name), "{name} is missing");
        }
        assert_eq!(ours["serializeTypeCurrentRPC"], "JSON");
    }
}
