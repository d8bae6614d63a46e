//! A repair may take the damaged message and no other, and must name it.

use corestage_shards::inspect::Loss;
use corestage_shards::{Hold, QueueOffset};

use super::{Fate, LifeId, MessageId, Model, Place};

impl Model {
    /// Takes a repair's report, which also lists what earlier repairs gave up. Whatever it does not
    /// name is still owed.
    pub fn give_up(&mut self, losses: &[Loss], victim: Option<(MessageId, Place)>) {
        for loss in losses {
            let is_right = match loss {
                Loss::Messages { queue, offsets } => {
                    let is_here = |life: LifeId| Some(&self.lives[life].queue) == queue.as_ref();
                    let named = victim.filter(|(id, place)| is_here(self.messages[*id].life) && offsets.contains(&place.offset));
                    let lives: Vec<LifeId> = (0..self.lives.len()).filter(|&life| is_here(life)).collect();
                    if let Some((id, place)) = named {
                        self.place(id, place);
                        self.messages[id].is_given_up = true;
                    }
                    (offsets.start.0..offsets.end.0).all(|offset| lives.iter().any(|&life| self.is_hole(life, QueueOffset(offset))))
                }
                Loss::Timer { id, .. } | Loss::Half { id, .. } => self.messages.iter().any(|message| {
                    message.is_damaged && !matches!(message.fate, Fate::Stored(position, _) if position != id.position())
                }),
                Loss::Verdict { .. } | Loss::Firing { .. } => self.messages.iter().any(|message| message.is_damaged),
            };
            assert!(
                is_right,
                "the repair names {loss:?}, but the damage is in {victim:?}"
            );
        }
    }

    pub fn is_hole(&self, life: LifeId, offset: QueueOffset) -> bool {
        let id = self.lives[life].slots.get(&offset);
        id.is_some_and(|&id| self.messages[id].is_given_up)
    }

    /// Whether a repair may have taken the entry that a look-up by id would find.
    pub fn is_excused_from_look_up(&self, id: MessageId) -> bool {
        let message = &self.messages[id];
        message.is_given_up || (message.hold != Hold::None && message.is_damaged)
    }
}
