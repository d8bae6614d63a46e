//! What reading a peer's bytes may take from the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use corestage::json;
use corestage::model::compression::inflate;
use corestage::model::{HeartbeatData, QueueLocks, SubscriptionGroupConfig, TopicConfig};
use corestage::protocol::body::RegisterBrokerBody;
use serde::de::DeserializeOwned;

const MIB: isize = 1 << 20;

thread_local! {
    /// The bytes that this thread holds, and the most that it has held.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    HELD.with(|held| held.update(|(now, peak)| (now + bytes, peak.max(now + bytes))));
}

#[allow(unsafe_code)]
// SAFETY: every call goes to `System` as it came, and the count needs no memory of its own.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller makes the promises that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: `alloc` had this pointer from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn peak_of(work: impl FnOnce()) -> isize {
    HELD.set((0, 0));
    work();
    HELD.get().1
}

/// The most that is held while 15 MB of `element` are refused.
fn peak_of_refusing<T: DeserializeOwned>(before: &str, element: &str) -> isize {
    let text = [before, &element.repeat(15_000_000 / element.len())].concat();
    peak_of(|| {
        let error = json::from_peer::<T>(text.as_bytes()).err().unwrap();
        assert!(error.at < text.len() / 2, "{error}");
    })
}

#[test]
fn a_list_is_refused_at_its_limit() {
    let subscriptions = r#"{"consumerDataSet":[{"subscriptionDataSet":["#;
    for peak in [
        peak_of_refusing::<HeartbeatData>(subscriptions, "{},"),
        peak_of_refusing::<HeartbeatData>(r#"{"consumerDataSet":["#, "{},"),
        peak_of_refusing::<HeartbeatData>(r#"{"producerDataSet":["#, "{},"),
        peak_of_refusing::<QueueLocks>(r#"{"mqSet":["#, "{},"),
    ] {
        assert!(peak < 8 * MIB, "{peak}");
    }
}

#[test]
fn lists_without_a_limit_of_their_own_share_one() {
    let group = format!(r#"{{"subscriptionDataSet":[{}{{}}]}},"#, "{},".repeat(1000));
    let tags = r#"{"consumerDataSet":[{"subscriptionDataSet":[{"tagsSet":["#;
    for peak in [
        peak_of_refusing::<HeartbeatData>(r#"{"consumerDataSet":["#, &group),
        peak_of_refusing::<HeartbeatData>(tags, "1,"),
        peak_of_refusing::<SubscriptionGroupConfig>(r#"{"subscriptionDataSet":["#, "{},"),
        peak_of_refusing::<Vec<TopicConfig>>("[", r#"{"attributes":{1:1}},"#),
        peak_of_refusing::<RegisterBrokerBody>(r#"{"filterServerList":["#, "1,"),
    ] {
        // A list that grows holds its old place and the new one, which is twice as large.
        assert!(
            peak < 3 * json::list_bytes_max(usize::MAX) as isize,
            "{peak}"
        );
    }
}

#[test]
fn the_start_of_a_zstd_body_takes_no_more_for_a_large_window() {
    // A window of 128 MiB, and blocks that each repeat one byte 128 Ki times.
    let header = [0x28, 0xB5, 0x2F, 0xFD, 0x00, 0x88];
    let stored = [&header[..], &[0x02, 0x00, 0x10, b'x'].repeat(9000)].concat();
    let peak = peak_of(|| assert_eq!(inflate(2, &stored, 65_536).unwrap(), [b'x'; 65_537]));
    assert!(peak < MIB, "{peak}");
}
