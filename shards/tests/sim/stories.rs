//! What failing seeds have found, each told so that it does not depend on a seed's luck.

use std::rc::Rc;
use std::time::Duration;

use corestage_shards::{
    Deferral, DelayLevel, FlushMode, QueueOffset, Shard, ShardConfig, ShardError,
};

use crate::clients::{Clients, Subject, queues};
use crate::damage::Rot;
use crate::model::Restart;
use crate::world::{Fault, World};
use crate::{operator, plan};

/// Nothing may be lost. The checkpoint is written only at the start, and no segment rolls by age.
pub fn start(subject: &Rc<Subject>) -> Rc<Clients> {
    try_start(subject).unwrap()
}

pub fn try_start(subject: &Rc<Subject>) -> Result<Rc<Clients>, ShardError> {
    let process = subject.machine.start();
    let config = ShardConfig {
        flush_mode: FlushMode::Sync,
        flush_interval: Duration::from_secs(3600),
        segment_bytes: 16 << 10,
        segment_age_max: Duration::MAX,
        cache_bytes: 0,
        ..plan::draw_config(&subject.machine.world)
    };
    let shard = process
        .finish(Shard::open(process.env(), config.clone()))
        .inspect_err(|_| process.kill())?;
    subject
        .model
        .borrow_mut()
        .restart(&shard, Restart::default());
    Ok(Clients::new(subject, process, shard, config))
}

pub fn rest(clients: &Clients) {
    clients.world.run_until(Duration::from_secs(2), || false);
    assert_eq!(clients.calls.get(), 0);
}

/// A shard that was killed after it had acknowledged this many messages.
fn killed_with(seed: u64, messages: usize) -> Rc<Subject> {
    let subject = Subject::new(&World::new(seed, false));
    let clients = start(&subject);
    rest(&clients);
    (0..messages).for_each(|_| clients.send(&queues().next().unwrap(), &[700], Deferral::None));
    rest(&clients);
    clients.process.kill();
    subject
}

/// Misreads a bit in each read of a start in turn. Every message must be served, then and after another start.
fn survives_any_misread(messages: usize, prepare: impl Fn(&Subject)) {
    for reads in 0.. {
        let subject = killed_with(reads, messages);
        prepare(&subject);
        subject.machine.disk.arm(Fault::MisreadBit, reads);
        for _ in 0..2 {
            let clients = start(&subject);
            subject.machine.disk.disarm();
            clients.check_state();
            clients.start(async |this| this.read_everything(true).await.unwrap());
            rest(&clients);
            clients.process.kill();
        }
        if !subject.machine.disk.has_struck(Fault::MisreadBit) {
            return assert!(reads > 3);
        }
    }
}

/// The messages lie past the checkpoint's mark, where a bad frame is a torn tail, and in the last
/// block, which the start reads once more in order to write it again.
#[test]
fn a_misread_at_start_neither_cuts_the_log_nor_is_written_into_it() {
    survives_any_misread(3, |_| {});
}

#[test]
fn a_misread_of_a_sealed_segment_is_not_corruption() {
    survives_any_misread(40, |subject| subject.machine.disk.delete("snapshot"));
}

/// Keeps pulling from offset 0 until retention has deleted one more segment.
fn pull_while_retiring(clients: &Rc<Clients>) {
    let log_start = clients.shard.stats().log_start;
    clients.start(async |this| this.retire_segment().await.unwrap());
    while clients.shard.stats().log_start == log_start {
        for tag in 0..3 {
            clients.start(async move |this| {
                let queue = queues().next().unwrap();
                this.pull(&queue, QueueOffset(0), Some(tag), Duration::ZERO)
                    .await
                    .unwrap();
            });
        }
        let pause = Duration::from_micros(clients.world.draw(..1_000));
        clients.world.run_until(pause, || false);
    }
    rest(clients);
    clients.process.kill();
}

/// A filter that has to read each message makes a pull go back to the index several times.
#[test]
fn a_pull_that_retention_overtakes_hides_no_gap() {
    for seed in 0..6 {
        pull_while_retiring(&start(&killed_with(seed, 40)));
    }
}

/// A start that cannot read an index leaves the minimum too low, so a pull must search for the first message.
#[test]
fn a_pull_that_retention_overtakes_in_its_search_hides_no_gap() {
    let lagging = |seed, chances| {
        let subject = killed_with(seed, 60);
        let clients = start(&subject);
        clients.start(async |this| this.retire_segment().await.unwrap());
        rest(&clients);
        clients.process.kill();
        subject.machine.disk.arm(Fault::IoError, chances);
        let clients = try_start(&subject).ok()?;
        subject.machine.disk.disarm();
        let lags = clients.shard.range(&queues().next().unwrap()).min == QueueOffset(0);
        if !lags {
            clients.process.kill();
        }
        lags.then_some(clients)
    };
    let (chances, clients) = (0..400)
        .find_map(|seed| Some((seed % 40, lagging(seed, seed % 40)?)))
        .expect("no start has left the minimum too low");
    pull_while_retiring(&clients);
    (0..200)
        .filter_map(|seed| lagging(seed, chances))
        .for_each(|clients| pull_while_retiring(&clients));
}

/// Damages one piece of the log, for each of a few seeds, and has it repaired. `before` runs on the
/// shard until then, and `after` on its files. Every message that the repair does not name must be served.
fn survives_repairs(before: impl Fn(&Rc<Clients>), after: impl Fn(&Subject)) {
    let mut repairs = 0;
    for seed in 0..16 {
        let subject = killed_with(seed, 3);
        before(&start(&subject));
        let clients = start(&subject);
        clients.process.kill();
        subject.rot.replace(Rot::inflict(
            &subject.machine,
            clients.shard.stats().log_synced,
            &[],
        ));
        operator::mend(&subject);
        after(&subject);
        let clients = start(&subject);
        clients.check_state();
        clients.start(async |this| this.read_everything(true).await.unwrap());
        rest(&clients);
        clients.process.kill();
        repairs += subject.repaired.borrow().len();
    }
    assert!(repairs > 0);
}

#[test]
fn repaired_damage_is_no_torn_tail_when_the_checkpoint_is_lost() {
    survives_repairs(
        |clients| clients.process.kill(),
        |subject| subject.machine.disk.delete("checkpoint"),
    );
}

#[test]
fn a_repair_names_the_first_retained_message_of_a_queue() {
    let leave_one_message = |clients: &Rc<Clients>| {
        clients.send(&queues().next().unwrap(), &[15_000], Deferral::None);
        rest(clients);
        clients.start(async |this| this.retire_segment().await.unwrap());
        rest(clients);
        clients.process.kill();
    };
    survives_repairs(leave_one_message, |_| {});
}

/// A frame is also closed when the next one needs new memory, and can be written before its turn ends.
#[test]
fn a_synchronous_send_never_waits_for_the_flush_interval() {
    for seed in 0..40 {
        let clients = start(&Subject::new(&World::new(seed, false)));
        for _ in 0..12 {
            clients.send(&queues().next().unwrap(), &[5_000], Deferral::None);
            let pause = Duration::from_micros(clients.world.draw(..200));
            clients.world.run_until(pause, || false);
        }
        rest(&clients);
        clients.process.kill();
    }
}

#[test]
fn a_shortened_level_holds_no_new_timer_behind_an_old_one() {
    let send = |clients: &Rc<Clients>, seconds| {
        let (level, delay) = (DelayLevel(1), Duration::from_secs(seconds));
        clients.send(
            &queues().next().unwrap(),
            &[10],
            Deferral::Level { level, delay },
        );
        rest(clients);
        assert_eq!(clients.shard.stats().pending_timers, 1);
    };
    let subject = Subject::new(&World::new(1, false));
    for delays in [[300, 1], [1, 1]] {
        let clients = start(&subject);
        delays.into_iter().for_each(|delay| send(&clients, delay));
        clients.process.kill();
    }
}

#[test]
fn a_failed_sync_of_the_commits_file_or_its_directory_stops_the_shard() {
    for syncs_before in 0..2 {
        let clients = start(&Subject::new(&World::new(1, false)));
        rest(&clients);
        (clients.subject.machine.disk).arm(Fault::FailedSync, syncs_before);
        let shard = clients.shard.clone();
        let offset = corestage_shards::CommittedOffset {
            group: corestage_shards::Group::new("readers"),
            queue: queues().next().unwrap(),
            offset: QueueOffset(0),
        };
        let (saved, next) = clients.process.finish(async move {
            let saved = shard.take_in_offsets(vec![offset]).await;
            (saved, shard.durable().await)
        });
        assert!(matches!(saved, Err(ShardError::SyncFailed { .. })));
        assert_eq!(next, Err(corestage_shards::AppendError::Failed));
        clients.process.kill();
    }
}
