//! A backup's manifest. One that is accepted must survive being written again.

#![no_main]

use corestage::tools::backup::Manifest;
use corestage_fuzz::plant;

const SEED: &str = r#"{"version":1,"brokerName":"a","store":{"formatVersion":2,"storeId":7,"shardCount":1},"began":1,"ended":2,
"metadata":{"topics.json":{"name":"corestage-objects/files/1","bytes":2,"hash":"1"}},
"shards":[{"files":{},"segments":[{"base":0,"first":{"position":0,"checksum":5},"last":null,
"parts":[{"name":"corestage-objects/shard-000/0-2.part","bytes":44,"hash":"2"}],"index":null}]}]}"#;

libfuzzer_sys::fuzz_target!(init: plant("backup", [SEED]), |input: &[u8]| {
    if let Ok(manifest) = Manifest::parse(input, String::new()) {
        let again = Manifest::parse(&serde_json::to_vec(&manifest).unwrap(), String::new());
        assert_eq!(again.unwrap().summary("").bytes, manifest.summary("").bytes);
    }
});
