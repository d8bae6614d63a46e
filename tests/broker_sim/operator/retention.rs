//! Giving retention cause to delete: a disk that is short of space, or a clock that has jumped past the retention time.
//!
//! No other fault strikes meanwhile, so that it is known who was the master.

use std::time::Duration;

use corestage_shards::runtime;

use super::Operator;
use super::brokers::Stop;
use super::servers::RETENTION_HOURS;
use crate::plan::Kind;
use crate::trace::note;

const LOOK_PERIOD: Duration = Duration::from_millis(100);
/// For a pass that has begun to end.
const PASS_MAX: Duration = Duration::from_millis(500);
/// For a commit to be logged and synced.
const FIRST_COMMIT_MAX: Duration = Duration::from_secs(2);

impl Operator {
    /// What a replica deletes for itself excuses nothing, since the master may still hold it.
    pub(super) async fn shorten_disk(&self) {
        let master = self.prepare_backlog().await;
        let replica = self.world.pick_any(self.others(master).into_iter());
        let place = replica.filter(|_| !self.world.one_in(4)).unwrap_or(master);
        let broker = &self.brokers[place];
        let percent = self.world.pick(&[87, 89, 95]);
        note!("SHORT DISK on {}: {percent}% used", broker.host.name);
        self.world.count(match place == master {
            true => "faults: short disks on a master",
            false => "faults: short disks on a replica",
        });
        let begin = || {
            broker
                .host
                .fill(self.world.pick(&[1 << 19, 1 << 21]), percent);
            if self.world.one_in(4) {
                broker.host.limit_growth(self.world.below(20_000));
            }
        };
        let restore = || {
            broker.host.free_space();
            broker.freed_at.set(self.world.now());
        };
        self.watch_retention(place, self.plan().deletes_unread, begin, restore)
            .await;
        self.start_broker(place);
        if place != master && !self.world.one_in(4) {
            self.fail_over(place).await;
        }
    }

    pub(super) async fn expire_segments(&self) {
        self.prepare_backlog().await;
        let place = self.world.below(self.brokers.len());
        let (host, millis) = (&self.brokers[place].host, (RETENTION_HOURS + 1) * 3_600_000);
        note!("CLOCK of {} jumps past the retention time", host.name);
        self.world.count("faults: clock steps");
        self.checker.leases.borrow_mut().has_stepped_clock = true;
        self.watch_retention(
            place,
            true,
            || host.step_clock(millis),
            || host.step_clock(-millis),
        )
        .await;
    }

    /// Fills a few segments, which a group may not have read. Gives the master.
    async fn prepare_backlog(&self) -> usize {
        self.disturb();
        self.mend_servers().await;
        self.create_topics().await;
        if !self.world.one_in(3) {
            self.stop_group(self.world.below(self.groups.len())).await;
        }
        let bytes = self.plan().segment_bytes as usize / 5;
        self.send_burst(8 * self.plan().shards as u64, bytes).await;
        self.wait_for_brokers().await
    }

    /// Lets a pass run on a broker between `begin` and `restore`. It excuses what a master may delete in that time.
    async fn watch_retention(
        &self,
        place: usize,
        deletes_unread: bool,
        begin: impl Fn(),
        restore: impl Fn(),
    ) {
        let groups = 0..self.groups.len();
        let mut has_offsets = Vec::new();
        for group in groups.clone() {
            has_offsets.push(self.has_offsets(place, group).await);
        }
        let excuse = async || {
            let master = self.find_master().await;
            if master.is_none_or(|it| it == place) {
                self.checker.messages.borrow_mut().allow_trimming();
                self.trimmed_at.set(Some(self.world.now()));
                for group in groups
                    .clone()
                    .filter(|&it| deletes_unread || !has_offsets[it])
                {
                    let is_broadcast = self.plan().groups[group].kind == Kind::Broadcast;
                    (self.checker).allow_expiry(group, has_offsets[group] || is_broadcast);
                }
            }
        };
        let watch = async |time: Duration| {
            let until = self.world.now() + time;
            while self.world.now() < until {
                excuse().await;
                runtime::sleep(LOOK_PERIOD).await;
            }
        };
        excuse().await;
        begin();
        watch(self.plan().clean_interval + LOOK_PERIOD).await;
        note!("the broker's disk and clock are as before");
        restore();
        watch(PASS_MAX).await;
        excuse().await;
    }

    /// Call this when a broker stops. A crash or a take-over may lose a group's first commits. If retention has taken a
    /// queue's first message, such a group then starts at the end, unless it is set to start at the first.
    pub(super) fn allow_late_starts(&self, how: Stop) {
        let is_recent = |at| self.world.now() < at + FIRST_COMMIT_MAX && how != Stop::Clean;
        let may_lose = |at| is_recent(at) || self.plan().has_slaves();
        if self.trimmed_at.get().is_some_and(may_lose) {
            for (group, plan) in self.plan().groups.iter().enumerate() {
                if !plan.starts_at_first && plan.kind != Kind::Broadcast {
                    self.checker.allow_expiry(group, false);
                }
            }
        }
    }

    /// Retention knows that a group reads a topic from its offsets.
    async fn has_offsets(&self, place: usize, group: usize) -> bool {
        for queue in 0..self.plan().queues {
            if self.stored_offset(place, group, queue).await.is_none() {
                return false;
            }
        }
        true
    }
}
