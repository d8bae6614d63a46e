//! What clients hand back: recall handles, POP's receipts and the bit sets of batch acks.

#![no_main]

use corestage::model::RecallHandle;
use corestage::protocol::pop::{ExtraInfo, batch_receipts};
use corestage_fuzz::plant;
use corestage_shards::{LeaseId, QueueOffset, Timestamp};

const SEEDS: [&str; 3] = ["djEgVCBiIDEwMDAgayA3", "5 1000 60000 0 0 b 1 5", "BQ=="];

libfuzzer_sys::fuzz_target!(init: plant("handles", SEEDS), |text: &str| {
    if let Some(handle) = RecallHandle::parse(text) {
        assert_eq!(RecallHandle::parse(&handle.to_string()), Some(handle));
    }
    ExtraInfo::parse(text);
    let receipts = batch_receipts(QueueOffset(u64::MAX - 9), LeaseId(Timestamp(0)), text);
    assert!(receipts.is_none_or(|it| it.len() <= 6 * text.len()));
});
