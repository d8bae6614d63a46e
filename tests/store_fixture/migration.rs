//! A store of format 1 becomes one of format 2 at its first start, wherever that is killed.

use std::fs;
use std::mem::MaybeUninit;

use corestage::protocol::{Request, RequestCode};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

use crate::common::Node;
use crate::stored::{dump, report};
use crate::traffic::{GROUP, User, about_queue};
use crate::{fixture, generate, served, unpacked};

/// Starts the broker, and kills it once it has put this many files in place, as each step of a migration does.
/// False if it was ready before that.
pub fn kill_after_renames(node: &mut Node, renames: usize) -> bool {
    let watcher = inotify::init(CreateFlags::NONBLOCK).unwrap();
    for directory in ["", "config", "shards/shard-000", "shards/shard-001"] {
        inotify::add_watch(&watcher, node.store().join(directory), WatchFlags::MOVED_TO).unwrap();
    }
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let (mut events, mut seen) = (inotify::Reader::new(&watcher, &mut buffer), 0);
    node.spawn(node.command());
    let began = std::time::Instant::now();
    while seen < renames && !node.is_ready() {
        assert!(began.elapsed() < crate::common::PATIENCE);
        seen += usize::from(events.next().is_ok());
        std::thread::yield_now();
    }
    node.kill();
    seen == renames
}

fn committed(node: &Node) -> i64 {
    let query = about_queue(RequestCode::QUERY_CONSUMER_OFFSET, "Orders", 1);
    User::of(node).number(query.field("consumerGroup", GROUP), "offset")
}

#[test]
fn a_store_migrates_whole_wherever_it_is_killed() {
    for renames in 1.. {
        let mut node = unpacked();
        let was_cut_short = kill_after_renames(&mut node, renames);
        node.restart();
        let listing = fs::read_to_string(fixture("format-1.txt")).unwrap();
        assert_eq!(served(&mut User::of(&node)), listing);
        assert_eq!(committed(&node), generate::COMMITTED);
        let lock = br#"{"consumerGroup":"g","clientId":"a","mqSet":[{"topic":"Orders","brokerName":"b","queueId":0}]}"#;
        let lock = Request::new(RequestCode::LOCK_BATCH_MQ).body(lock.to_vec());
        assert_eq!(
            User::of(&node).code(lock),
            14,
            "a client may still trust a lock of format 1"
        );
        assert!(node.terminate().success());
        report(&node, "verify", 0);
        if !was_cut_short {
            return assert!(renames > 3);
        }
    }
}

#[test]
fn after_the_migration_the_log_has_the_offsets_and_the_file_is_only_an_export() {
    let mut node = unpacked().start();
    assert!(node.terminate().success());
    let read = |name| fs::read_to_string(node.store().join(name)).unwrap();
    assert!(read("manifest.json").contains(r#""formatVersion": 2"#));
    let is_logged = |entry: &serde_json::Value| {
        entry["group"] == GROUP && entry["queueOffset"] == generate::COMMITTED
    };
    assert!(
        dump(&node, "--topic Orders --queue 1")
            .iter()
            .any(is_logged)
    );

    let export = read("config/consumerOffset.json");
    let edited = export.replace(&generate::COMMITTED.to_string(), "17");
    for (text, expected) in [
        (&edited, generate::COMMITTED),
        (&edited.replace("true", "false"), 17),
    ] {
        fs::write(node.store().join("config/consumerOffset.json"), text).unwrap();
        node.restart();
        assert_eq!(committed(&node), expected);
        node.kill();
    }
}
