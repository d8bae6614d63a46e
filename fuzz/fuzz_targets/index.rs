//! An index file, a snapshot, a checkpoint and a list of repairs.

#![no_main]

use corestage_fuzz::mutation::{Part, read, seeds};
use corestage_fuzz::plant;

libfuzzer_sys::fuzz_target!(init: plant("index", seeds()), |input: &[u8]| {
    read(Part::Index, input);
});
