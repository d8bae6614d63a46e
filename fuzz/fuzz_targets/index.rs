//! An index file, a snapshot, a checkpoint and a list of repairs.

#![no_main]

use corestage_fuzz::plant;
use corestage_shards::fuzz::{index_seeds, read_index};

libfuzzer_sys::fuzz_target!(init: plant("index", index_seeds()), |input: &[u8]| {
    read_index(input);
});
