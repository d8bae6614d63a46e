//! A segment and the ring behind it: frames, salvage, entries, records and the state that they add up to.

#![no_main]

use corestage_fuzz::plant;
use corestage_shards::fuzz::{log_seeds, read_log};

libfuzzer_sys::fuzz_target!(init: plant("log", log_seeds()), |input: &[u8]| {
    read_log(input);
});
