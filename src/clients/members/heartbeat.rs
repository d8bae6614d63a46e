//! One group's part of a heartbeat, on its way into the tables.
//!
//! It is admitted, compiled and entered. Compiling needs no table, so a large one can be compiled on another thread. The
//! group's members must not change between the first step and the last.

use std::sync::Arc;

use corestage_shards::{Group, MemberId};

use super::interest::Interest;
use super::subscriptions::{MemberSubscriptions, Subscriptions};
use crate::model::{ConsumeFromWhere, ConsumeType, ConsumerData};

/// The limits leave room for it.
pub struct Admitted {
    /// The weight of its subscriptions.
    pub bytes: usize,
    pub(super) earlier: Option<(Arc<MemberSubscriptions>, Arc<Interest>)>,
    pub(super) of_group: Arc<Subscriptions>,
    /// For a member that is new.
    pub(super) free_id: MemberId,
}

pub struct Compiled {
    pub(super) group: Group,
    pub(super) consume_type: Option<ConsumeType>,
    pub(super) consume_from_where: Option<ConsumeFromWhere>,
    pub(super) subscriptions: Arc<MemberSubscriptions>,
    pub(super) interest: Arc<Interest>,
    pub(super) bytes: usize,
    pub(super) has_changed: bool,
    pub(super) have_topics_changed: bool,
}

impl Admitted {
    pub fn compile(self, data: &ConsumerData) -> Compiled {
        let earlier = self.earlier.as_ref().map(|(earlier, _)| &**earlier);
        let unchanged = (self.earlier.clone()).filter(|(it, _)| it.table.matches_heartbeat(data));
        let has_changed = unchanged.is_none();
        let (subscriptions, interest) = unchanged.unwrap_or_else(|| {
            let known = earlier.map_or(&*self.of_group, |it| &it.table);
            let subscriptions = MemberSubscriptions {
                id: earlier.map_or(self.free_id, |it| it.id),
                table: Subscriptions::of_heartbeat(data, known),
            };
            (Arc::new(subscriptions), Arc::new(Interest::new(data)))
        });
        let have_topics_changed = earlier.filter(|_| has_changed).is_some_and(|it| {
            let (old, new) = (&it.table.by_topic, &subscriptions.table.by_topic);
            old.len() != new.len() || old.keys().any(|topic| !new.contains_key(topic))
        });
        Compiled {
            group: Group::new(&data.group_name),
            consume_type: data.consume_type,
            consume_from_where: data.consume_from_where,
            subscriptions,
            interest,
            bytes: self.bytes,
            has_changed,
            have_topics_changed,
        }
    }
}
