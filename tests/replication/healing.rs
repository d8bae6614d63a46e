//! A flipped bit on one replica. The simulator tries every kind of damage; this shows the way between real brokers.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::common::{Node, wait_until};
use crate::raft::Group;
use crate::relay::shard_of;
use crate::slaves::{master, slave};
use crate::traffic::{User, draft};
use crate::{Site, TOPIC, store_tool};

const VICTIM: &str = "the body that rots";

/// Gives the segment, and the place in it.
fn flip_a_bit(node: &Node) -> (PathBuf, usize) {
    let shard = format!("shard-{:03}/00000000000000000000.log", shard_of(0));
    let mut paths = ["shards", "commitlog"]
        .map(|it| node.store().join(it).join(&shard))
        .into_iter();
    let path = paths.find(|it| it.exists()).unwrap();
    let at = memchr::memmem::find(&fs::read(&path).unwrap(), VICTIM.as_bytes()).unwrap();
    let file = File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"T", at as u64).unwrap();
    file.sync_all().unwrap();
    (path, at)
}

fn is_sound((path, at): &(PathBuf, usize)) -> bool {
    fs::read(path).unwrap()[*at..].starts_with(VICTIM.as_bytes())
}

#[test]
fn a_member_fetches_what_its_disk_has_damaged() {
    let mut group = Group::new(|node| node.set("scrubIntervalMillis", 500)).start();
    group.send(VICTIM);
    group.assert_all_hold(&[VICTIM]);
    assert!(group.members[0].terminate().success());
    let damage = flip_a_bit(&group.members[0]);
    group.members[0].restart();
    assert!(is_sound(&damage) && group.members[0].log().contains("is healed"));

    (0..3).for_each(|_| _ = group.produce(draft(TOPIC, 0, ".".repeat(600_000))));
    let leader = &group.members[group.send("last")];
    let damage = flip_a_bit(leader);
    leader.wait_for_log("is healed, with");
    assert!(is_sound(&damage));
    assert_eq!(User::of(leader).message(TOPIC, 0, 0).text(), VICTIM);
}

#[test]
fn a_repaired_master_feeds_a_new_slave() {
    let site = Site::new();
    let mut master = master(&site, "ASYNC_MASTER").start();
    for text in ["before", VICTIM, "after"] {
        User::of(&master).produce(draft(TOPIC, 0, text));
    }
    assert!(master.terminate().success());
    flip_a_bit(&master);
    assert!(store_tool(&master, "repair").status.success());
    master.restart();
    let mut slave = slave(&site, 1).start();
    User::of(&master).produce(draft(TOPIC, 0, "new"));
    wait_until("the copy", || {
        let mut user = User::of(&slave);
        user.has_topic(TOPIC) && user.max_offset(TOPIC, 0) == 4
    });
    assert_eq!(User::of(&slave).retained(0), ["before", "after", "new"]);
    assert!(slave.terminate().success());
    assert!(store_tool(&slave, "verify").status.success());
}
