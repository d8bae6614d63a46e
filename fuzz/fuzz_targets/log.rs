//! A segment and the ring behind it: frames, salvage, entries, records and the state that they add up to.

#![no_main]

use corestage_fuzz::mutation::{Part, read, seeds};
use corestage_fuzz::plant;

libfuzzer_sys::fuzz_target!(init: plant("log", seeds()), |input: &[u8]| {
    read(Part::Log, input);
});
