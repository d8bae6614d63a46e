//! One seed, from an empty directory to its digest.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use crate::checker::Checker;
use crate::machines::{Host, Process, Simulation};
use crate::operator::Operator;
use crate::plan::{Mode, Plan, ip};
use crate::world::{Tally, World};

/// The stores' real files are synced all the time, which costs nothing in memory.
const STORES: &str = "/dev/shm";
const RUN_MAX: Duration = Duration::from_secs(3600);

/// Panics if a promise is broken. Gives a digest of every poll and of all that the shards wrote, and what was reached.
pub fn run(seed: u64) -> (u64, Tally) {
    // As the broker's `main` does.
    corestage_shards::store::keep_new_files_private();
    let directory = tempfile::tempdir_in(STORES).unwrap();
    let world = World::new(seed, false);
    let _simulation = Simulation::begin(&world);
    // The broker notes when its process began, once, and samples its counters on the seconds since.
    corestage::stats::uptime();

    let checker = Checker::new(&world, Plan::draw(&world));
    let operator = Operator::new(&checker, directory.path());
    let process = Process::start(&Host::new(&world, "operator".into(), ip(2), 1));
    let has_ended = Rc::new(Cell::new(false));
    let (run, ended) = (operator.clone().run(), has_ended.clone());
    process.run(async move {
        run.await;
        ended.set(true);
    });
    assert!(
        world.run_until(RUN_MAX, || has_ended.get()),
        "stuck: the operator waits for ever"
    );

    let (runs, seconds) = match checker.plan.mode {
        Mode::Lone => ("runs: lone broker", "seconds: lone broker"),
        Mode::AsyncMaster => ("runs: ASYNC_MASTER", "seconds: ASYNC_MASTER"),
        Mode::SyncMaster => ("runs: SYNC_MASTER", "seconds: SYNC_MASTER"),
        Mode::Raft => ("runs: Raft", "seconds: Raft"),
    };
    world.count(runs);
    world.count_many(seconds, world.now().as_secs());
    let outcome = world.outcome();
    operator.kill_all();
    process.kill();
    outcome
}
