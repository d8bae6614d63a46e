//! What `store dump` lists, and how. It prints as it reads, so its memory does not follow the log's size.

use std::fmt::Write;
use std::ops::ControlFlow;

use clap::Args;
use corestage_shards::inspect::{Inspector, Item, Kind, Severity};
use corestage_shards::record::sys_flag;
use corestage_shards::{LogPosition, PhysicalOffset, QueueId, QueueKey, ShardId, properties};
use serde_json::{Map, Value, json};

use super::failure::{Done, Failure};
use super::output::{Output, or_dash};
use super::store::Worst;

const HEADINGS: &str = "SHARD      POSITION    BYTES  KIND          STORED AT      HELD MESSAGE        QUEUE     OFFSET  TOPIC";

#[derive(Args)]
pub(super) struct DumpArgs {
    /// Only this topic's entries; damage is always listed
    #[arg(long)]
    topic: Option<String>,
    /// Only this queue of the topic
    #[arg(long, value_name = "ID", requires = "topic")]
    queue: Option<u32>,
    /// Start at this position of each shard's log
    #[arg(long, value_name = "POSITION", default_value_t = 0)]
    from: u64,
    /// Stop before this position
    #[arg(long, value_name = "POSITION")]
    to: Option<u64>,
    /// Print each message's properties and body, as stored: as text, or else in hex
    #[arg(long)]
    bodies: bool,
}

impl DumpArgs {
    pub fn wants(&self, shard: ShardId, shard_count: usize) -> bool {
        let queue = self.topic.as_deref().zip(self.queue);
        queue.is_none_or(|(topic, id)| QueueKey::new(topic, id).shard(shard_count) == shard)
    }

    pub fn begin(&self, out: &mut Output) -> Done {
        if out.is_json {
            Ok(())
        } else {
            out.line(HEADINGS)
        }
    }

    /// Says whether it met damage.
    pub async fn list(&self, out: &mut Output, shard: ShardId, inspector: &Inspector) -> Worst {
        let (mut worst, mut printed) = (None, Ok(()));
        let print = |item: &Item<'_>| {
            worst = worst.max((item.kind == Kind::Damage).then_some(Severity::Corrupt));
            if self.admits(item) {
                printed = self.print(out, shard, item);
            }
            match printed {
                Ok(()) => ControlFlow::Continue(()),
                Err(_) => ControlFlow::Break(()),
            }
        };
        let positions = LogPosition(self.from)..LogPosition(self.to.unwrap_or(u64::MAX));
        let dumped = inspector.dump(positions, print).await;
        dumped.map_err(Failure::failed)?;
        printed.map(|()| worst)
    }

    /// A topic's deletion names no queue, and counts for each.
    fn admits(&self, item: &Item<'_>) -> bool {
        let is_of_topic = self.topic.is_none() || self.topic.as_deref() == item.topic;
        let queues = self.queue.map(QueueId).zip(item.queue_id);
        let is_of_queue = queues.is_none_or(|(wanted, id)| id == wanted);
        matches!(item.kind, Kind::Damage | Kind::Repaired) || (is_of_topic && is_of_queue)
    }

    fn print(&self, out: &mut Output, shard: ShardId, item: &Item<'_>) -> Done {
        if out.is_json {
            return out.line(self.to_json(shard, item));
        }
        out.line(format_args!(
            "{:<5} {:>13} {:>8}  {:<12}  {:<13}  {:<19} {:>5} {:>10}  {}",
            shard.0,
            item.position.0,
            item.bytes,
            or_dash(json!(item.kind).as_str()),
            or_dash(item.record.map(|record| record.store_time)),
            or_dash(item.held),
            or_dash(item.queue_id),
            or_dash(item.queue_offset),
            or_dash(item.topic),
        ))?;
        let mut content = self.content(item).into_iter();
        content.try_for_each(|(name, value)| out.line(format_args!("      {name}: {value}")))
    }

    fn to_json(&self, shard: ShardId, item: &Item<'_>) -> Value {
        let mut entry = json!({
            "shard": shard,
            "position": item.position,
            "physicalOffset": PhysicalOffset::new(shard, item.position),
            "bytes": item.bytes,
            "kind": item.kind,
            "topic": item.topic,
            "queueId": item.queue_id,
            "queueOffset": item.queue_offset,
            "held": item.held,
            "due": item.due,
            "storeTime": item.record.map(|record| record.store_time),
        });
        for (name, value) in self.content(item) {
            entry[name] = value;
        }
        entry
    }

    fn content(&self, item: &Item<'_>) -> Vec<(&'static str, Value)> {
        let Some(record) = item.record.filter(|_| self.bodies) else {
            let names = [("group", item.group), ("client", item.client)].into_iter();
            return Vec::from_iter(names.filter_map(|(key, name)| Some((key, name?.into()))));
        };
        let text = String::from_utf8_lossy;
        let pair = |(name, value)| (text(name).into(), text(value).into());
        let pairs: Map<_, _> = properties::pairs(record.properties).map(pair).collect();
        let body = match str::from_utf8(record.body) {
            Ok(text) => ("body", text.into()),
            Err(_) => ("bodyHex", hex(record.body).into()),
        };
        let mut content = vec![("properties", pairs.into()), body];
        if record.sys_flag & sys_flag::COMPRESSED != 0 {
            content.push(("compressed", true.into()));
        }
        content
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}
