//! The body of a batch send, and the properties of its messages.

#![no_main]

use corestage::model::{Batch, BatchEntry};
use corestage_fuzz::{captured, plant};
use corestage_shards::properties::{self, Labels};

libfuzzer_sys::fuzz_target!(init: plant("batch", seeds()), |input: &[u8]| {
    let Ok(batch) = Batch::parse(input) else {
        return;
    };
    let (entries, mut again): (Vec<BatchEntry>, _) = (batch.clone().collect(), Vec::new());
    assert_eq!(entries.len(), batch.len());
    for entry in &entries {
        entry.encode(&mut again).unwrap();
        let tidy = properties::without(entry.properties, &[]);
        assert!(properties::pairs(&tidy).eq(properties::pairs(entry.properties)));
        let labels = Labels::of(entry.properties);
        assert_eq!(labels.tag, properties::get(&tidy, properties::TAGS));
        assert!(labels.keys().all(|key| !key.is_empty()));
    }
    assert_eq!(again.len(), input.len());
    assert!(Batch::parse(&again).unwrap().eq(entries));
});

fn seeds() -> impl Iterator<Item = Vec<u8>> {
    captured()
        .map(|(_, body)| body)
        .filter(|body| Batch::parse(body).is_ok())
}
