//! A member that is far behind catches up over a slow link, while a quarter of that link goes to new messages.

use std::time::Duration;

use corestage_shards::{Deferral, LogPosition, ShardConfig};

use super::Group;
use crate::world::World;

const LINK_BYTES_PER_SECOND: u64 = 2_000_000;
const BACKLOG_BYTES: u64 = 20_000_000;
const BODY_BYTES: u64 = 50_000;
const LIVE_PERIOD: Duration = Duration::from_millis(4 * 1000 * BODY_BYTES / LINK_BYTES_PER_SECOND);

#[test]
fn a_member_that_was_stopped_is_sent_its_backlog_once_and_at_the_links_rate() {
    catch_up(|group, member| group.nodes[member].kill());
}

#[test]
fn so_is_one_whose_disk_was_emptied() {
    catch_up(Group::empty_disk);
}

fn catch_up(stop: fn(&Group, usize)) {
    let world = World::new(1, false);
    let group = Group::start(&world, 3, true, |config| ShardConfig {
        segment_bytes: 8 << 20,
        segment_age_max: Duration::from_secs(3600),
        ring_bytes: 1 << 20,
        cache_bytes: 4 << 20,
        ..config
    });
    let (leader, shard) = group.leader().unwrap();
    let (late, end) = ((leader + 1) % 3, || shard.stats().log_end.0);
    let send = |pause| {
        group.send_bytes(leader, shard.clone(), Deferral::None, BODY_BYTES as usize);
        world.run_until(pause, || false);
    };
    send(Duration::from_secs(1));
    stop(&group, late);
    while end() < BACKLOG_BYTES {
        send(Duration::from_millis(10));
    }

    group.network.limit(late, LINK_BYTES_PER_SECOND);
    group.revive(late);
    let (began, backlog) = (world.now(), end());
    let copied = || {
        group.nodes[late]
            .shard()
            .map_or(LogPosition(0), |it| it.stats().log_end)
            .0
    };
    let spare_rate = LINK_BYTES_PER_SECOND as f64 * 0.75;
    let time_max = Duration::from_secs_f64(backlog as f64 / (0.8 * spare_rate));
    while end() - copied() > 2 * BODY_BYTES {
        let (behind, sent) = (end() - copied(), group.network.limited_bytes.get());
        assert!(
            world.now() - began < time_max,
            "{behind} bytes behind, with {sent} sent"
        );
        send(LIVE_PERIOD);
    }
    let for_backlog = group.network.limited_bytes.get() - (end() - backlog);
    println!(
        "{for_backlog} bytes for a backlog of {backlog}, in {:?}",
        world.now() - began
    );
    assert!(
        for_backlog <= backlog * 12 / 10,
        "{for_backlog} bytes were sent"
    );
    drop(shard);
    group.shut_down();
}
