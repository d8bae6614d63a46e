//! Feeds any bytes to the readers of a shard's files, for the fuzz targets and the property tests.
//!
//! Every checksum counts as 0 while one of these functions runs, so that a mutation reaches the code
//! behind it. A mutation of the checksum itself is still damage.

pub(crate) mod file;
mod samples;

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use futures_lite::future::block_on;

use self::file::{Inline, OneFile};
pub use self::samples::{index_seeds, log_seeds};
use crate::cache::BlockCache;
use crate::checksum::Salt;
use crate::directory::Directory;
use crate::env::{Access, BLOCK_BYTES};
use crate::error::Result;
use crate::index::file::FileIndex;
use crate::index::rows::{KeyHash, SegmentOffset};
use crate::log::checkpoint::Checkpoint;
use crate::log::frame::{Frame, Link};
use crate::log::repairs::Repairs;
use crate::log::ring::Ring;
use crate::log::scan::{Found, Synced, scan};
use crate::state::State;
use crate::store::StoreId;
use crate::{DelayLevel, LogPosition, ShardId, Timestamp};

/// The segment that an index is read for.
const SEGMENT: Range<LogPosition> = LogPosition(0)..LogPosition(1 << 20);

thread_local!(static BLIND: Cell<bool> = const { Cell::new(false) });

pub(crate) fn is_blind() -> bool {
    BLIND.get()
}

fn blindly<T>(work: impl AsyncFnOnce(Salt) -> T) -> T {
    BLIND.set(true);
    let result = block_on(work(Salt::new(StoreId(1), ShardId(0))));
    BLIND.set(false);
    result
}

/// Replays a log, and gives the number of entries found. The input is how far the log was synced
/// and where the ring takes over, as two `u16`, and then the log. An odd second number seals the segment.
pub fn read_log(input: &[u8]) -> usize {
    let Some((&[a, b, c, d], log)) = input.split_first_chunk() else {
        return 0;
    };
    let synced = LogPosition(u16::from_be_bytes([a, b]).into());
    let written = log.len().min(u16::from_be_bytes([c, d]).into());
    let synced = match d % 2 {
        0 => Synced::AtLeast(synced),
        _ => Synced::Whole(synced),
    };
    blindly(async |salt| {
        let mut state = State::new(SEGMENT.start);
        let (mut entries, mut link, mut is_sound) =
            replay(salt, &log[..written], synced, &mut state).await;
        if !log.is_empty() {
            // The first frame's place serves again, so that a frame can wrap around.
            let mut ring = Ring(Box::new(OneFile::of(&vec![0; log.len() - written / 2])));
            ring.write(LogPosition(written as u64), &log[written..]);
            while let Some(bytes) = ring.frame_at(salt, link.end)
                && let Some(frame) = Frame::verify(salt, link, &bytes)
            {
                is_sound = is_sound
                    && frame
                        .entries
                        .iter()
                        .all(|entry| state.apply(entry).is_some());
                (entries, link) = (entries + frame.entries.len(), frame.header.link());
            }
        }
        if is_sound {
            let (index, snapshot) = state.seal(salt, link);
            State::from_snapshot(salt, &snapshot).expect("a snapshot of ours is read back");
            let image = crate::index::file::build(&index, SEGMENT.end, salt, &Inline).await;
            ask_index(salt, &image)
                .await
                .expect("an index of ours is read back");
        }
        entries
    })
}

/// Gives the number of entries, the log's end, and whether `state` took them all.
async fn replay(salt: Salt, log: &[u8], synced: Synced, state: &mut State) -> (usize, Link, bool) {
    let file = directory(log)
        .open("", Access::Read)
        .await
        .expect("every name opens");
    let (mut entries, mut is_sound, mut reached) = (0, true, SEGMENT.start);
    let visit = |found: Found<'_, '_>| {
        match found {
            Found::Entry(entry) => {
                assert!(
                    entry.span.position >= reached,
                    "{:?} is found twice",
                    entry.span
                );
                (entries, reached) = (entries + 1, entry.span.end());
                is_sound = is_sound && state.apply(entry).is_some();
            }
            Found::Frame(header) => state.history.note(header.position, header.link()),
            Found::Damage(range) => assert!(!range.is_empty()),
        }
        Ok(())
    };
    let scanned = scan(&file, salt, Link::unknown(SEGMENT.start), synced, visit).await;
    (entries, scanned.expect("memory is readable").link, is_sound)
}

/// Reads an index, a snapshot or another small file, and says whether it was valid. The first byte
/// says which. An index comes as its pages without their padding, each behind a `u16` length. A
/// snapshot comes without its length and checksum.
pub fn read_index(input: &[u8]) -> bool {
    blindly(async |salt| match input {
        [0, pages @ ..] => ask_index(salt, &pad(pages)).await.is_ok(),
        [1, payload @ ..] => {
            let Some((mut state, link)) = State::from_snapshot(salt, &salt.wrap(payload)) else {
                return false;
            };
            let (timers, now) = (&mut state.timers, Timestamp(i64::MAX));
            drop((
                timers.unread(),
                timers.progress(),
                timers.due(&state.index, now),
            ));
            timers.schedule(DelayLevel(1), Timestamp(0), now);
            timers.pending();
            replay(
                salt,
                &samples::log(salt).0,
                Synced::AtLeast(SEGMENT.start),
                &mut state,
            )
            .await;
            state.timers.drop_before(link.end);
            state.seal(salt, link);
            true
        }
        [_, content @ ..] => {
            let directory = directory(content);
            let repairs = Repairs::load(&directory, salt)
                .await
                .expect("memory is readable");
            let mut state = State::new(SEGMENT.start);
            repairs
                .notes_from(SEGMENT.start)
                .before(SEGMENT.end)
                .all(|note| state.apply(&note).is_some());
            repairs.cover(&SEGMENT)
                | matches!(Checkpoint::load(&directory, salt).await, Ok(Some(_)))
        }
        [] => false,
    })
}

/// Puts every kind of question to an index.
async fn ask_index(salt: Salt, image: &[u8]) -> Result<()> {
    let directory = directory(image);
    let cache = BlockCache::new(directory.clone(), Rc::new(Inline), image.len());
    let index = FileIndex::open(&cache, &directory, salt, SEGMENT).await?;
    let end = SegmentOffset::saturating(SEGMENT.end, SEGMENT.start);
    for hash in [KeyHash(0), KeyHash::of("T", b"k"), KeyHash(u32::MAX)] {
        index.with_key(hash, end, 64).await?;
    }
    let timers = index.timers_after(None, 4).await?;
    index
        .timers_after(timers.first().map(|row| row.key), 128)
        .await?;
    for run in index.runs().await?.into_iter().take(8) {
        index.run(run.serial).await?;
        let slots = index.slots(run, 0..run.count as usize).await?;
        if let Some(slot) = slots.last() {
            slot.span(SEGMENT.end).end();
            index.has_record_at(slot.offset).await?;
        }
    }
    Ok(())
}

fn pad(mut pages: &[u8]) -> Vec<u8> {
    let mut image = Vec::new();
    while let Some((&length, rest)) = pages.split_first_chunk()
        && image.len() < 32 * BLOCK_BYTES
    {
        let page;
        (page, pages) = rest.split_at(rest.len().min(u16::from_be_bytes(length).into()));
        let end = image.len() + BLOCK_BYTES;
        image.extend_from_slice(page);
        image.resize(end, 0);
    }
    image
}

fn directory(content: &[u8]) -> Directory {
    Directory(Rc::new(OneFile::of(content)))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn the_seeds_are_valid() {
        assert!(
            log_seeds()
                .iter()
                .all(|seed| read_log(seed) == samples::ENTRIES)
        );
        assert!(index_seeds().iter().all(|seed| read_index(seed)));
    }

    fn damaged(seeds: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
        let byte = prop_oneof![Just(0), Just(0xFF), any::<u8>()];
        let damage = vec((any::<Index>(), byte), 1..5);
        (
            proptest::sample::select(seeds),
            damage,
            proptest::option::weighted(0.1, any::<Index>()),
        )
            .prop_map(|(mut input, damage, cut)| {
                for (at, byte) in damage {
                    *at.get_mut(&mut input) = byte;
                }
                input.truncate(cut.map_or(input.len(), |cut| cut.index(input.len())));
                input
            })
    }

    proptest! {
        #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(0xC0DE), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_damaged_log_causes_no_panic_and_gains_no_entry(input in damaged(log_seeds())) {
            prop_assert!(read_log(&input) <= samples::ENTRIES);
        }

        #[test]
        fn a_damaged_index_or_snapshot_causes_no_panic(input in damaged(index_seeds())) {
            read_index(&input);
        }
    }
}
