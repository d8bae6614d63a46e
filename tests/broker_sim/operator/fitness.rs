//! A Raft group's master that cannot serve must give way. No other fault strikes meanwhile.

use std::time::Duration;

use corestage_shards::runtime;

use super::Operator;
use crate::plan::NAME_SERVER;
use crate::trace::note;

const GIVE_WAY_MAX: Duration = Duration::from_secs(10);

enum Trouble {
    HungDisk,
    NoNameServer,
}

impl Operator {
    pub(super) async fn make_masters_unfit(&self) {
        let mut troubles = [Trouble::HungDisk, Trouble::NoNameServer];
        troubles.rotate_left(self.world.below(2));
        for trouble in troubles {
            self.make_master_unfit(trouble).await;
        }
    }

    /// Ends every fault, and gives the master, which the producer then knows too.
    pub(super) async fn settle_group(&self) -> usize {
        self.disturb();
        self.mend_servers().await;
        self.create_topics().await;
        let master = self
            .until(async || {
                self.settled_master()
                    .await
                    .ok_or("the group has not settled".into())
            })
            .await;
        let producer = self.producer.clone();
        self.run_in(&self.producer_process, async move {
            producer.refresh_route().await
        })
        .await;
        master
    }

    async fn make_master_unfit(&self, trouble: Trouble) {
        // A disk is known to hang only once a write waits for it.
        let master = self.settle_group().await;
        let (host, began) = (&self.brokers[master].host, self.world.now());
        if let Trouble::HungDisk = trouble {
            note!("HUNG DISK on {}", host.name);
            self.world.count("faults: hung disks");
            host.set_disks_hung(true);
        } else {
            self.world
                .count("faults: masters cut off from the name server");
            self.cut(host.ip, &[NAME_SERVER.ip()], None);
        }
        while self.find_master().await.is_none_or(|it| it == master) {
            let waited = self.world.now() - began;
            assert!(
                waited < GIVE_WAY_MAX,
                "stuck: {} has not given way",
                host.name
            );
            self.send_burst(2, 10).await;
            runtime::sleep(Duration::from_millis(200)).await;
        }
        self.pause(3000).await;
        host.set_disks_hung(false);
    }

    /// The master, if every member is fit and has no lag.
    async fn settled_master(&self) -> Option<usize> {
        let master = self.find_master().await?;
        for place in 0..self.brokers.len() {
            let status = self.status(place).await?.table;
            let has = |key: &str, value: &str| status.get(key).is_some_and(|it| it == value);
            let role = if place == master {
                "leader"
            } else {
                "follower"
            };
            let is_sound = has("replicationRole", role)
                && has("replicationLagBytes", "0")
                && has("replicationFit", "true");
            is_sound.then_some(())?;
        }
        Some(master)
    }
}
