//! What an operator does while the shard is down: verifies it, repairs it, or restores a file.

use corestage_shards::Deferral;
use corestage_shards::inspect::{Inspector, Knowledge, Loss, Problem, Severity};

use crate::clients::Subject;
use crate::damage::Rot;
use crate::plan::{SHARD, STORE};
use crate::world::trace;

fn inspect<T: 'static>(subject: &Subject, work: impl AsyncFnOnce(Inspector) -> T + 'static) -> T {
    subject.machine.disk.disarm();
    let process = subject.machine.start();
    let env = process.env();
    process.finish(async move { work(Inspector::open(&env, STORE, SHARD).await.unwrap()).await })
}

/// No crash may leave what passes for corruption.
pub fn verify(subject: &Subject) -> Vec<Problem> {
    let found = inspect(subject, async |inspector| inspector.verify().await.unwrap());
    assert!(
        found.severity() < Some(Severity::Corrupt) || subject.rot.borrow().is_some(),
        "{found:?}"
    );
    subject.machine.world.count("stores verified");
    found.findings.iter().map(|found| found.problem).collect()
}

/// Repairs the damage in the log, if the repair can tell exactly what that costs. Otherwise restores the file.
pub fn mend(subject: &Subject) {
    let Some(rot) = subject.rot.take() else {
        return;
    };
    let (machine, world) = (&subject.machine, &subject.machine.world);
    let plan = inspect(subject, async |inspector| {
        inspector.plan_repair().await.unwrap()
    });
    trace!(world, "REPAIR {plan:?}");
    let is_plain = rot
        .victim
        .is_some_and(|(id, _)| subject.model.borrow().messages[id].deferral == Deferral::None);
    let is_named = !plan
        .losses
        .iter()
        .any(|loss| matches!(loss, Loss::Messages { queue: None, .. }));
    let damage = plan
        .given_up
        .iter()
        .find(|given_up| given_up.file.ends_with(&rot.file));
    let is_exact = damage.is_some_and(|damage| {
        assert_eq!(
            (damage.at, damage.bytes),
            (rot.piece.start as u64, rot.piece.len() as u64)
        );
        let is_listed = is_plain || rot.is_timer;
        damage.content == Knowledge::Known || (damage.content == Knowledge::Indexed && is_listed)
    });
    if !(is_exact && is_named) || world.one_in(4) {
        return rot.undo(machine);
    }
    repair(subject, rot);
}

/// Gives the damage up, and tells the model what the repair names as lost.
pub fn repair(subject: &Subject, rot: Rot) -> Vec<Loss> {
    subject.machine.disk.leave_free(None);
    let repair = inspect(subject, async |inspector| inspector.repair().await.unwrap());
    assert!(repair.is_enough());

    subject.model.borrow_mut().give_up(&repair.losses, &rot);
    subject.repaired.borrow_mut().push(rot.file);
    subject.machine.world.count("damage: repaired");
    repair.losses
}
