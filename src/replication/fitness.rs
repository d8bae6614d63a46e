//! Whether this member could serve clients as the master. It tells its shards, which tell the other members.

use std::rc::Rc;
use std::time::Duration;

use corestage_shards::replica::Fitness;

use super::Replication;

const CHECK_PERIOD: Duration = Duration::from_millis(250);
/// A disk that takes this long over one write or sync counts as hung.
pub const HUNG_DISK: Duration = Duration::from_secs(4);

/// It runs on the control core. `refuses_sends` is retention's word on the disk's space.
pub(super) async fn keep_checking(replication: Rc<Replication>, refuses_sends: impl Fn() -> bool) {
    let mut last = None;
    while replication.tasks.sleep(CHECK_PERIOD).await {
        let found = find_cause(&replication, refuses_sends()).await;
        if std::mem::replace(&mut last, found) == found || replication.requests.is_leaving.get() {
            continue;
        }
        match found {
            Some((_, cause)) => tracing::warn!("this member is unfit to be the master: {cause}"),
            None => tracing::info!("this member is fit to be the master again"),
        }
        tell_shards(&replication, found.map_or(Fitness::Fit, |it| it.0)).await;
    }
}

pub(super) async fn tell_shards(replication: &Replication, fitness: Fitness) {
    let tell = move |it: &Rc<Replication>| {
        let shards = it.shards();
        let members = shards.iter().filter_map(|shard| shard.member.get());
        members.for_each(|it| it.set_fitness(fitness));
        it.leaders_changed.notify();
    };
    replication.router.ask_all(tell).await;
}

async fn find_cause(
    replication: &Replication,
    refuses_sends: bool,
) -> Option<(Fitness, &'static str)> {
    let look =
        |it: &Rc<Replication>| Vec::from_iter(it.shards().iter().map(|it| it.replica.progress()));
    let logs = replication.router.ask_all(look).await.concat();
    let registration = &replication.metadata().registration;
    if logs.iter().any(|it| it.disk_wait >= HUNG_DISK) {
        Some((Fitness::Hung, "its disk does not answer"))
    } else if refuses_sends || logs.iter().any(|it| it.is_full) {
        Some((Fitness::Unfit, "its disk is too full for sends"))
    } else if registration.is_cut_off() {
        Some((Fitness::Unfit, "no name server answers it"))
    } else {
        None
    }
}
