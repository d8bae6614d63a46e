//! Frames and their headers, in both encodings. What is read must survive being written again.

#![no_main]

use bytes::BytesMut;
use corestage::model::MessageId;
use corestage::protocol::{
    Encoding, Envelope, Frame, FrameWriter, PullHeader, PullOffsets, RecentHeaders, SendHeader,
    SendReceipt,
};
use corestage_fuzz::{captured, plant, with_header};

libfuzzer_sys::fuzz_target!(init: plant("frame", seeds()), |input: &[u8]| {
    let (mut stream, mut again) = (BytesMut::from(input), BytesMut::from(input));
    let mut recent = RecentHeaders::default();
    loop {
        let decoded = Frame::decode(&mut stream);
        let compared = Frame::decode_with(&mut again, &mut recent);
        assert_eq!(format!("{decoded:?}"), format!("{compared:?}"));
        let Ok(Some(frame)) = decoded else { break };
        check(&frame);
    }
    // A mutation that changes a header's length would otherwise never get past the prefix.
    if let Some((&[.., encoding, _, _, _], header)) = input.split_first_chunk::<8>()
        && let Some(frame) = with_header(encoding, header)
    {
        check(&frame);
    }
});

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    captured().flat_map(|(header, _)| {
        let frame = with_header(0, header.as_bytes()).unwrap();
        let [json, binary] = [Encoding::Json, Encoding::Binary].map(|it| rewrite(&frame, it));
        [json.repeat(2), json, binary]
    })
}

fn check(frame: &Frame) {
    drop((
        format!("{frame:?}"),
        PullOffsets::parse(frame),
        SendReceipt::parse(frame),
    ));
    drop(
        frame
            .optional::<String>("msgId")
            .map(|id| id?.parse::<MessageId>().ok()),
    );
    for encoding in [Encoding::Json, Encoding::Binary] {
        let again = decode(&rewrite(frame, encoding));
        assert_eq!(
            (fields(&again), again.body()),
            (fields(frame), frame.body())
        );
    }
    if let Ok(pull) = PullHeader::parse(frame) {
        let mut wire = Vec::new();
        pull.encode(Envelope::call(1), &mut wire);
        assert_eq!(PullHeader::parse(&decode(&wire)), Ok(pull));
    }
    if let Ok(send) = SendHeader::parse(frame) {
        let mut wire = Vec::new();
        send.write(&mut wire, frame.request_code(), Envelope::call(1))
            .finish(&[]);
        assert_eq!(
            format!("{:?}", SendHeader::parse(&decode(&wire)).unwrap()),
            format!("{send:?}")
        );
    }
}

fn rewrite(frame: &Frame, encoding: Encoding) -> Vec<u8> {
    let (mut wire, envelope) = (
        Vec::new(),
        Envelope {
            encoding,
            ..Envelope::call(frame.opaque())
        },
    );
    let start = FrameWriter::request(&mut wire, frame.request_code(), envelope);
    let add = |writer, (key, value): &(String, String)| FrameWriter::field(writer, key, value);
    fields(frame).iter().fold(start, add).finish(frame.body());
    wire
}

fn decode(wire: &[u8]) -> Frame {
    Frame::decode(&mut wire.into()).unwrap().unwrap()
}

fn fields(frame: &Frame) -> Vec<(String, String)> {
    frame
        .fields()
        .map(|(key, value)| (key.text().into(), value.text().into()))
        .collect()
}
