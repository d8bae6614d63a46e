//! A repair may take the damaged message and no other, and must name it.

use corestage_shards::inspect::Loss;
use corestage_shards::{Deferral, LogPosition, QueueOffset};

use super::{Fate, LifeId, MessageId, Model};
use crate::damage::Rot;

impl Model {
    /// Takes a repair's report, which also lists what earlier repairs gave up. Whatever it does not
    /// name is still owed.
    pub fn give_up(&mut self, losses: &[Loss], rot: &Rot) {
        let victim = rot.victim;
        let held = victim.filter(|(id, _)| self.messages[*id].is_damaged);
        self.just_repaired.extend(held.map(|(id, _)| id));
        for loss in losses {
            let is_right = match loss {
                Loss::Messages { queue, offsets } => {
                    let is_here = |life: LifeId| Some(&self.lives[life].queue) == queue.as_ref();
                    let named = victim.filter(|_| !rot.is_held).filter(|(id, place)| {
                        is_here(self.messages[*id].life) && offsets.contains(&place.offset)
                    });
                    let lives: Vec<LifeId> = (0..self.lives.len())
                        .filter(|&life| is_here(life))
                        .collect();
                    if let Some((id, place)) = named {
                        self.place(id, place);
                        self.messages[id].is_given_up = true;
                    }
                    (offsets.start.0..offsets.end.0).all(|offset| {
                        lives
                            .iter()
                            .any(|&life| self.is_hole(life, QueueOffset(offset)))
                    })
                }
                Loss::Timer { id, .. } | Loss::Half { id, .. } => self.lose_held(id.position()),
                Loss::Resolution { .. } | Loss::Firing { .. } => {
                    self.messages.iter().any(|message| message.is_damaged)
                }
            };
            assert!(
                is_right,
                "the repair names {loss:?}, but the damage is in {victim:?}"
            );
        }
    }

    /// False if no damaged message can have been stored at `origin`.
    fn lose_held(&mut self, origin: LogPosition) -> bool {
        let is_elsewhere = |fate| matches!(fate, Fate::Stored(position, _) if position != origin);
        let damaged = self.messages.iter_mut().filter(|it| it.is_damaged);
        let named = damaged.filter(|message| !is_elsewhere(message.fate));
        named.map(|message| message.is_lost = true).count() > 0
    }

    pub fn is_hole(&self, life: LifeId, offset: QueueOffset) -> bool {
        let id = self.lives[life].slots.get(&offset);
        id.is_some_and(|&id| self.messages[id].is_given_up)
    }

    /// Whether a repair may have taken the entry that a look-up by id would find.
    pub fn is_excused_from_look_up(&self, id: MessageId) -> bool {
        let message = &self.messages[id];
        message.is_given_up || (message.deferral != Deferral::None && message.is_damaged)
    }
}
