//! What one seed does: its mix of work and faults, and the configuration of each start.
//!
//! A seed leaves out some kinds of work and of fault altogether, so that the rest go further.

use std::rc::Rc;
use std::time::Duration;

use corestage_shards::store::StoreId;
use corestage_shards::{FlushMode, ShardConfig, ShardId};

use crate::clients::Clients;
use crate::damage;
use crate::world::{Fault, World};

pub const STORE: StoreId = StoreId(0x5EED);
pub const SHARD: ShardId = ShardId(5);

pub type Action = fn(&Rc<Clients>);

/// Each with its weight, and one in how many seeds has it.
const WORK: &[(usize, u64, Action)] = &[
    (40, 1, Clients::send_plain),
    (10, 1, Clients::send_batch),
    (5, 2, Clients::send_large),
    (12, 1, Clients::send_delayed),
    (30, 3, Clients::send_delayed),
    (1, 12, Clients::send_many_delayed),
    (8, 1, Clients::send_half),
    (20, 3, Clients::send_half),
    (8, 1, |clients| {
        clients.start(async |this| this.give_verdict().await)
    }),
    (20, 3, |clients| {
        clients.start(async |this| this.give_verdict().await)
    }),
    (4, 2, |clients| {
        clients.start(async |this| this.check_back().await)
    }),
    (2, 2, |clients| {
        clients.start(async |this| this.expire().await)
    }),
    (10, 2, |clients| {
        clients.start(async |this| this.commit().await)
    }),
    (20, 1, |clients| {
        clients.start(async |this| this.pull_anywhere().await)
    }),
    (5, 1, |clients| {
        clients.start(async |this| this.look_up_id().await)
    }),
    (4, 2, |clients| {
        clients.start(async |this| this.look_up_key().await)
    }),
    (3, 2, |clients| {
        clients.start(async |this| this.look_up_time().await)
    }),
    (2, 2, |clients| {
        clients.start(async |this| this.delete_topic().await)
    }),
    (3, 2, |clients| {
        clients.start(async |this| this.retire_segments().await)
    }),
    (12, 2, |clients| {
        clients.start(async |this| this.retire_segments().await)
    }),
];

const FAULTS: &[(usize, u64, Action)] = &[
    (2, 2, |clients| {
        let millis = clients
            .world
            .pick(&[-5_000, -300, -3, 3, 300, 5_000, 120_000]);
        clients.subject.machine.step_clock(millis);
    }),
    (3, 3, |clients| {
        let free = clients
            .world
            .pick(&[None, None, Some(0), Some(0), Some(10_000), Some(50_000)]);
        clients.subject.machine.disk.leave_free(free);
    }),
    (1, 4, |clients| arm(clients, Fault::FailedSync)),
    (2, 4, |clients| arm(clients, Fault::IoError)),
    // One for each process: a disk that misreads the same entry twice running has damaged it.
    (3, 3, |clients| {
        if !clients.has_struck(Fault::MisreadBit) {
            arm(clients, Fault::MisreadBit);
        }
    }),
    (4, 3, |clients| {
        if damage::spoil(&clients.subject.machine, ".index") {
            clients.has_spoilt_index.set(true);
            clients.world.count("damage: indexes in use");
        }
    }),
];

fn arm(clients: &Clients, fault: Fault) {
    clients
        .subject
        .machine
        .disk
        .arm(fault, clients.world.draw(..8));
}

pub struct Plan {
    /// Each as often as its weight says.
    pub actions: Vec<Action>,
    pub pause_micros: u64,
    pub spoils_files: bool,
    pub rots_segments: bool,
    pub troubles_recovery: bool,
}

impl Plan {
    pub fn draw(world: &World) -> Self {
        let chosen = WORK
            .iter()
            .chain(FAULTS)
            .filter(|kind| world.one_in(kind.1));
        Self {
            actions: chosen
                .flat_map(|&(weight, _, action)| std::iter::repeat_n(action, weight))
                .collect(),
            pause_micros: world.pick(&[200, 3_000, 30_000]),
            spoils_files: world.one_in(2),
            rots_segments: world.one_in(4),
            troubles_recovery: world.one_in(2),
        }
    }
}

pub fn draw_config(world: &World) -> ShardConfig {
    let store_host = world
        .pick(&["127.0.0.1:10911", "[::1]:10911"])
        .parse()
        .unwrap();
    ShardConfig {
        flush_mode: world.pick(&[FlushMode::Async, FlushMode::Async, FlushMode::Sync]),
        flush_interval: Duration::from_millis(world.pick(&[20, 100, 500])),
        segment_bytes: world.pick(&[16 << 10, 16 << 10, 20_000, 32 << 10, 96 << 10]),
        segment_age_max: Duration::from_millis(world.pick(&[300, 3_600_000])),
        ring_bytes: world.pick(&[4 << 10, 12 << 10, 64 << 10]),
        cache_bytes: world.pick(&[0, 16 << 10, 96 << 10, 512 << 10]),
        cold_distance_bytes: world.pick(&[10_000, u64::MAX]),
        ..ShardConfig::new(SHARD, STORE, store_host)
    }
}
