//! Damage on one disk of a group: healed from the others where they have the bytes, and passed on once it is given up.

use std::rc::Rc;
use std::time::Duration;

use corestage_shards::inspect::{Inspector, Severity, Verification};
use corestage_shards::replica::Past;
use corestage_shards::{Deferral, Pull, PullLimit, Shard, ShardConfig};

use super::{Group, work};
use crate::damage::segments;
use crate::plan::{SHARD, STORE};
use crate::world::World;

const SEEDS: u64 = 48;

fn filled(seed: u64, is_raft: bool) -> Rc<Group> {
    let group = Group::start(&World::new(seed, false), 3, is_raft, |config| ShardConfig {
        scrub_interval: Duration::from_secs(5),
        segment_bytes: 32 << 10,
        segment_age_max: Duration::from_secs(3600),
        ..config
    });
    send(&group, 60);
    group
}

fn send(group: &Rc<Group>, count: usize) {
    for _ in 0..count {
        let (index, shard) = group.leader().unwrap();
        group.send_bytes(
            index,
            shard,
            Deferral::None,
            group.world.pick(&[10, 2_000, 6_000]),
        );
        group
            .world
            .run_until(Duration::from_millis(group.world.pick(&[0, 30])), || false);
    }
    group.settle();
}

/// Changes from one byte to several frames, anywhere in what is written of that segment.
fn ruin(group: &Group, index: usize, segment: usize, log_end: u64) -> (String, Vec<u8>) {
    let (world, disk) = (&group.world, &group.nodes[index].machine.disk);
    let all = segments(&group.nodes[index].machine);
    let (base, name) = all[segment].clone();
    let length = (all.get(segment + 1).map_or(log_end, |it| it.0) - base) as usize;
    let (sound, count) = (
        disk.content(&name)[..length].to_vec(),
        world.pick(&[1, 1, 100, 9_000]),
    );
    let start = world.pick(&[0, length.saturating_sub(count), world.below(length.max(1))]);
    (start..length.min(start + count)).for_each(|at| disk.set_byte(&name, at, !sound[at]));
    (name, sound)
}

fn verify(group: &Group, index: usize) -> Verification {
    inspect(group, index, async |it| it.verify().await.unwrap())
}

fn inspect<T: 'static>(
    group: &Group,
    index: usize,
    work: impl AsyncFnOnce(Inspector) -> T + 'static,
) -> T {
    let process = group.nodes[index].machine.start();
    let env = process.env();
    process.finish(async move { work(Inspector::open(&env, STORE, SHARD).await.unwrap()).await })
}

#[test]
fn a_member_heals_its_damage_while_it_runs_and_as_it_starts() {
    for seed in 0..SEEDS {
        let group = filled(seed, true);
        let (index, is_stopped) = (group.world.below(3), seed % 2 == 0);
        let (node, end) = (
            &group.nodes[index],
            group.leader().unwrap().1.stats().log_end,
        );
        let count = segments(&node.machine).len();
        if is_stopped {
            let replica = node.replica().unwrap();
            node.finish(async move { replica.close().await.unwrap() });
            node.kill();
        }
        let segment = if is_stopped {
            group.world.pick(&[0, count - 2, count - 1])
        } else {
            group.world.below(count - 1)
        };
        let (name, sound) = ruin(&group, index, segment, end.0);
        group.revive(index);
        group.wait("the healing", || {
            node.machine.disk.content(&name).starts_with(&sound)
        });
        group.finish();
        group.shut_down();
        assert!(
            verify(&group, index).severity() <= Some(Severity::Notice),
            "seed {seed}"
        );
    }
}

/// The offsets and bodies that a consumer gets.
async fn served(shard: Rc<Shard>) -> Vec<Vec<u8>> {
    let (limit, mut all) = (
        PullLimit {
            messages: 1,
            bytes: 1 << 20,
        },
        Vec::new(),
    );
    for queue in work::queues() {
        let mut offset = shard.range(&queue).min;
        while offset < shard.range(&queue).max {
            let (filter, wait, reader) = Default::default();
            let pull = Pull {
                queue: queue.clone(),
                offset,
                filter,
                hot: limit,
                cold: limit,
                wait,
                reader,
            };
            let pulled = shard.pull(pull).await.unwrap();
            offset = pulled.next_offset;
            all.push(pulled.records.clone());
        }
    }
    all.retain(|it| !it.is_empty());
    all
}

#[test]
fn a_repaired_store_feeds_empty_slaves_and_members() {
    for seed in 0..2 * SEEDS {
        let group = filled(seed, seed % 2 == 0);
        let (source, end) = group
            .leader()
            .map(|it| (it.0, it.1.stats().log_end))
            .unwrap();
        group.nodes.iter().for_each(|it| it.kill());
        let count = segments(&group.nodes[source].machine).len();
        for _ in 0..group.world.draw(1..4) {
            ruin(&group, source, group.world.below(count - 1), end.0);
        }
        assert!(inspect(&group, source, async |it| it.repair().await.unwrap()).is_enough());
        // As a lone broker that founds a group.
        let mut founders = group.founders.borrow().clone();
        founders.epoch.0 += 1;
        group.wanted.replace(founders.clone());
        for (index, (node, listing)) in group.nodes.iter().zip(&mut founders.list).enumerate() {
            listing.is_voter = index == source;
            match index == source {
                true => node.past.set(Past::Nothing),
                false => node.wipe(),
            }
        }
        group.founders.replace(founders);
        group.heal();
        group.wait("a leader", || group.leader().is_some());
        group.wait("every member's vote", || {
            !group.is_raft || group.restore_members()
        });
        send(&group, 10);

        // What each has learnt must outlast a restart.
        group.nodes.iter().for_each(|it| it.kill());
        group.heal();
        group.settle();
        let read = |(index, shard): (usize, Rc<Shard>)| group.nodes[index].finish(served(shard));
        let copies = Vec::from_iter(group.shards().map(read));
        assert!(
            copies[0].len() > 30 && copies.iter().all(|it| *it == copies[0]),
            "seed {seed}"
        );
        group.shut_down();
        for index in 0..3 {
            let found = verify(&group, index);
            assert!(
                found.severity() <= Some(Severity::Notice),
                "seed {seed}: {found:?}"
            );
        }
    }
}
