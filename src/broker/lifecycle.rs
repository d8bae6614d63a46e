//! Starting and stopping the broker's own tasks on all cores. Both are done from the control core.

use std::rc::Rc;
use std::time::Duration;

use super::{Broker, admin, checker, delays};
use crate::config::{BrokerConfig, machine_memory_bytes};

const COUNTER_SWEEP_INTERVAL: Duration = Duration::from_secs(60);

impl Broker {
    /// The services on the control core must have started.
    pub async fn start(self: &Rc<Self>) {
        self.router.ask_all(Self::start_here).await;
        self.tasks
            .spawn_background(delays::keep_saved(self.clone()));
        self.tasks
            .spawn_background(admin::watch_acl_files(self.clone()));
    }

    /// From here on the broker is not ready, though it still serves.
    pub async fn begin_leaving(&self) {
        self.router
            .ask_all(|it: &Rc<Self>| it.is_leaving.set(true))
            .await;
    }

    /// Answers the parked pulls and parks no more. Front ends then finish what they have in flight.
    pub async fn begin_stop(&self) {
        let announce = |broker: &Rc<Self>| {
            broker.tasks.begin_stop();
            broker
                .router
                .shards()
                .iter()
                .for_each(|shard| shard.release_pulls());
        };
        self.router.ask_all(announce).await;
    }

    /// Waits for the broker's tasks to end. The shards stay open.
    pub async fn stopped(&self) {
        self.router
            .call_all(async |it: Rc<Self>| it.tasks.ended().await)
            .await;
    }

    pub fn is_stopping(&self) -> bool {
        self.tasks.is_stopping()
    }

    /// Resolves once the broker has begun to stop.
    pub async fn stopping(&self) {
        self.tasks.stopping().await;
    }

    fn start_here(self: &Rc<Self>) {
        for shard in self.router.shards() {
            self.tasks
                .spawn_background(checker::run(self.clone(), shard.id()));
        }
        self.tasks.spawn_background(self.clone().sweep_counters());
        self.tasks
            .spawn(self.stats.clone().keep_sampling(self.tasks.clone()));
    }

    async fn sweep_counters(self: Rc<Self>) {
        while self.tasks.sleep(COUNTER_SWEEP_INTERVAL).await {
            self.stats
                .counters
                .retain(
                    |topic| self.metadata.topic(topic.as_str()).is_some(),
                    |group| self.metadata.group(group.as_str()).is_some(),
                )
                .await;
        }
    }
}

/// A message that lies further than this behind its shard's end is far behind.
pub fn cold_distance_bytes(config: &BrokerConfig, shard_count: usize) -> u64 {
    machine_memory_bytes() / 100 * u64::from(config.access_message_in_memory_max_ratio)
        / shard_count as u64
}
