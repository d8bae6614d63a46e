//! How a broker answers while it is not the master: as a slave, or as a follower in a Raft group.
//!
//! Its queues may be behind the master's, so it does not tell a consumer that an offset is wrong.

use corestage_shards::{Group, PullStatus, Pulled, QueueOffset};

use super::Broker;
use super::lifecycle::cold_distance_bytes;
use crate::config::Part;
use crate::model::MASTER_ID;

pub fn corrects_offsets(broker: &Broker) -> bool {
    broker.router.role.is_master() || {
        let config = broker.config();
        config.offset_check_in_slave && config.part() == Part::Slave
    }
}

/// Turns a correction into "ask again at the same offset".
pub fn keep_offset(pulled: &mut Pulled, asked: i64) {
    if let (PullStatus::OffsetTooSmall | PullStatus::OffsetTooLarge, Ok(asked)) =
        (pulled.status, asked.try_into())
    {
        (pulled.status, pulled.next_offset) = (PullStatus::NoMatch, QueueOffset(asked));
    }
}

/// The broker that the consumer should pull from next.
pub fn suggest(broker: &Broker, group: &Group, pulled: &Pulled) -> i64 {
    let group = broker
        .config()
        .slave_read_enable
        .then(|| broker.metadata.group(group.as_str()));
    group.flatten().map_or(MASTER_ID, |group| {
        match pulled.behind_bytes > cold_distance_bytes(&broker.config(), broker.router.shard_count)
        {
            true => group.which_broker_when_consume_slowly,
            false => group.broker_id,
        }
    })
}
