//! A group's place in each queue, as its brokers report it.

use std::collections::BTreeMap;

use serde::Deserialize;
use smol_str::SmolStr;

use crate::cli::failure::Done;
use crate::cli::output::{Output, counted};
use crate::model::MessageQueue;
use crate::protocol::{Request, RequestCode};
use crate::tools::client::{Cluster, Error, Progress};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Place {
    #[serde(flatten)]
    pub progress: Progress,
    /// The subscription that the offset is held for. Apache's brokers hold none.
    pub held_for: Option<SmolStr>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Places {
    pub offset_table: BTreeMap<MessageQueue, Place>,
}

impl Places {
    /// Adds those on one broker.
    pub fn fetch(
        &mut self,
        cluster: &mut Cluster,
        address: &str,
        group: &str,
        topic: Option<&str>,
    ) -> Result<(), Error> {
        let request = Request::new(RequestCode::GET_CONSUME_STATS)
            .field("consumerGroup", group)
            .optional_field("topic", topic);
        let more: Self = cluster.fetch(address, &request)?;
        self.offset_table.extend(more.offset_table);
        Ok(())
    }

    pub fn lag(&self) -> u64 {
        let lags = self.offset_table.values().map(|it| it.progress.lag());
        lags.fold(0, u64::saturating_add)
    }

    /// `None` without an offset in the topic.
    pub fn lag_in(&self, topic: &str) -> Option<u64> {
        let queues = self.offset_table.iter().filter(|(it, _)| it.topic == topic);
        (queues.map(|(_, it)| it.progress.lag())).reduce(u64::saturating_add)
    }

    /// For each topic and subscription, the number of queues whose offset is held for it.
    pub fn holds(&self) -> BTreeMap<(&SmolStr, &SmolStr), usize> {
        let mut holds = BTreeMap::new();
        for (queue, place) in &self.offset_table {
            if let Some(subscription) = &place.held_for {
                *holds.entry((&queue.topic, subscription)).or_default() += 1;
            }
        }
        holds
    }

    pub fn explain_holds(&self, out: &mut Output) -> Done {
        for ((topic, subscription), queues) in self.holds() {
            let queues = counted(queues, "queue");
            out.line("")?;
            out.line(format_args!(
                "The offset is held in {queues} of {topic}, for the members that take {subscription}: \
                 the member that reads there subscribes differently."
            ))?;
        }
        Ok(())
    }
}
