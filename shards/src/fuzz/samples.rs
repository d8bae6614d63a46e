//! Valid inputs, all made from one small log with every kind of entry.

use std::time::Duration;

use super::file::Inline;
use super::{SEGMENT, blindly, replay};
use crate::checksum::Salt;
use crate::env::BLOCK_BYTES;
use crate::log::entry::{Checks, Entry, Held, Meta, TimerKey};
use crate::log::frame::{Digest, HEADER_BYTES, Header, Link, Term};
use crate::log::mark::{self, MARK_BYTES};
use crate::log::repairs::{Note, Repairs};
use crate::log::scan::Synced;
use crate::record::Record;
use crate::state::State;
use crate::{
    DelayLevel, LogPosition, PhysicalOffset, QueueId, QueueKey, QueueOffset, QueueSerial,
    Timestamp, Topic,
};

pub(super) const ENTRIES: usize = 12;
const ENTRIES_PER_FRAME: usize = 3;

/// The sample log as a sealed segment, as an active one, and with its end in the ring.
pub fn log_seeds() -> Vec<Vec<u8>> {
    let (log, frame_ends) = blindly(async |salt| log(salt));
    let seed = |synced: usize, written: usize| {
        let marks = [synced, written].map(|mark| (mark as u16).to_be_bytes());
        [marks.as_flattened(), &log].concat()
    };
    let mut seeds: Vec<_> = frame_ends.iter().map(|&end| seed(end, end)).collect();
    seeds.push(seed(0, log.len().next_multiple_of(2)));
    seeds.push(marked_log_seed());
    seeds
}

/// The sample log with a bad first frame, and a mark which proves that all of it was synced.
fn marked_log_seed() -> Vec<u8> {
    blindly(async |salt| {
        let (mut log, at) = (log(salt).0, BLOCK_BYTES - MARK_BYTES);
        let synced = LogPosition(log.len() as u64);
        log[0] ^= 1;
        log.resize(at, 0);
        log.extend(mark::encode(salt, LogPosition(at as u64), synced));
        [&[0, 0], &(BLOCK_BYTES as u16).to_be_bytes(), &log[..]].concat()
    })
}

pub fn index_seeds() -> Vec<Vec<u8>> {
    blindly(async |salt| {
        let mut state = State::new(SEGMENT.start);
        let (_, link, _) = replay(
            salt,
            &log(salt).0,
            Synced::AtLeast(SEGMENT.start),
            &mut state,
        )
        .await;
        let (index, snapshot) = state.seal(
            salt,
            Link {
                end: SEGMENT.start,
                ..link
            },
        );
        let mut pages = vec![0];
        for page in crate::index::file::build(&index, SEGMENT.end, salt, &Inline)
            .await
            .chunks(BLOCK_BYTES)
        {
            let used = page
                .iter()
                .rposition(|&byte| byte != 0)
                .map_or(0, |last| last + 1);
            pages.extend((used as u16).to_be_bytes());
            pages.extend(&page[..used]);
        }
        let notes = metas().map(|meta| Note { at: link.end, meta }).into();
        let repairs = Repairs {
            ranges: vec![SEGMENT],
            notes,
        };
        vec![
            pages,
            [&[1], salt.unwrap(&snapshot).expect("it was just wrapped")].concat(),
            [vec![2], repairs.encode(salt)].concat(),
            [vec![2], salt.wrap(&[1, 44, 1])].concat(),
        ]
    })
}

/// The log, and where each of its frames ends.
pub(super) fn log(salt: Salt) -> (Vec<u8>, Vec<usize>) {
    let (mut log, mut frame_ends, mut link) =
        (Vec::new(), Vec::new(), Link::unknown(SEGMENT.start));
    let mut offset = QueueOffset(0);
    for metas in metas().chunks(ENTRIES_PER_FRAME) {
        let (start, mut digest) = (log.len(), Digest::default());
        log.extend([0; HEADER_BYTES]);
        for meta in metas {
            let (position, record) = (
                LogPosition(log.len() as u64),
                meta.destination().map(|_| record(offset)),
            );
            digest.add(Entry::encode(&mut log, salt, position, meta.clone(), record).checksum);
            offset = offset + u64::from(meta.enqueues().is_some());
        }
        let header = Header::after(link, salt, Term(1), (log.len() - start) as u32, digest);
        log[start..][..HEADER_BYTES].copy_from_slice(&header.encode());
        link = header.link();
        frame_ends.push(log.len());
    }
    (log, frame_ends)
}

fn metas() -> [Meta; ENTRIES] {
    let (serial, level, checks) = (
        QueueSerial(1),
        DelayLevel(1),
        Checks {
            count: 1,
            expired: false,
        },
    );
    let key = |origin| TimerKey {
        due: Timestamp(9),
        origin: LogPosition(origin),
    };
    let timer = |origin, replaces| Meta::Timer {
        serial,
        key: key(origin),
        level,
        replaces,
    };
    let half = |origin| Meta::Half {
        serial,
        origin: LogPosition(origin),
        since: Timestamp(5),
        immunity: Some(Duration::from_secs(1)),
        checks,
    };
    let transaction = |origin| Held::Transaction {
        origin: LogPosition(origin),
    };
    [
        Meta::Message { serial },
        timer(1, None),
        timer(2, Some(LogPosition(2))),
        half(3),
        half(4),
        half(5),
        Meta::Checked {
            origin: LogPosition(3),
            checks,
        },
        Meta::Delivery {
            serial,
            settles: Held::Timer {
                at: LogPosition(1),
                key: key(1),
                level,
            },
        },
        Meta::Delivery {
            serial,
            settles: transaction(4),
        },
        Meta::Discard {
            settles: transaction(5),
        },
        Meta::QueueEnd {
            serial: QueueSerial(2),
            queue: QueueKey::new("U", 0),
            next: QueueOffset(7),
        },
        Meta::TopicDeleted {
            topic: Topic::new("V"),
        },
    ]
}

fn record(queue_offset: QueueOffset) -> Record<'static> {
    Record {
        body_crc: 0,
        queue_id: QueueId(0),
        flag: 0,
        queue_offset,
        physical_offset: PhysicalOffset(0),
        sys_flag: 0,
        born_time: Timestamp(4),
        born_host: (std::net::Ipv6Addr::LOCALHOST, 1).into(),
        store_time: Timestamp(5),
        store_host: ([127, 0, 0, 1], 2).into(),
        reconsume_times: 0,
        prepared_offset: PhysicalOffset(0),
        body: b"body",
        topic: "T",
        properties: b"TAGS\x01t\x02KEYS\x01k l\x02PGROUP\x01g",
    }
}
