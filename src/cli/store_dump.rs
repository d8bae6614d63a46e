//! What `store dump` lists, and how. It prints as it reads, so its memory does not follow the log's size.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::ops::ControlFlow;

use clap::Args;
use corestage_shards::inspect::{Inspector, Item, Kind, Severity};
use corestage_shards::record::sys_flag;
use corestage_shards::{LogPosition, PhysicalOffset, QueueId, QueueKey, ShardId, properties};
use serde_json::{Map, Value, json};

use super::store::Error;
use super::store_report::{cell, json_line};
use crate::logging::escape_controls;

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

    pub fn begin(&self, out: &mut impl Write, json: bool) -> io::Result<()> {
        let titles = [
            "SHARD",
            "POSITION",
            "BYTES",
            "KIND",
            "STORED AT",
            "HELD MESSAGE",
            "QUEUE",
            "OFFSET",
            "TOPIC",
        ];
        if json {
            Ok(())
        } else {
            row(out, titles.map(String::from))
        }
    }

    /// Says whether it met damage.
    pub async fn list(
        &self,
        out: &mut impl Write,
        json: bool,
        shard: ShardId,
        inspector: &Inspector,
    ) -> Result<Option<Severity>, Error> {
        let (mut worst, mut printed) = (None, Ok(()));
        let print = |item: &Item<'_>| {
            worst = worst.max((item.kind == Kind::Damage).then_some(Severity::Corrupt));
            if self.admits(item) {
                printed = match json {
                    true => json_line(out, &self.to_json(shard, item)),
                    false => self.print(out, shard, item),
                };
            }
            if printed.is_ok() {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        let positions = LogPosition(self.from)..LogPosition(self.to.unwrap_or(u64::MAX));
        inspector.dump(positions, print).await?;
        printed?;
        Ok(worst)
    }

    /// A topic's deletion names no queue, and counts for each.
    fn admits(&self, item: &Item<'_>) -> bool {
        let is_of_topic = self
            .topic
            .as_deref()
            .is_none_or(|topic| item.topic == Some(topic));
        let is_of_queue = self
            .queue
            .zip(item.queue_id)
            .is_none_or(|(wanted, id)| id == QueueId(wanted));
        matches!(item.kind, Kind::Damage | Kind::Repaired) || (is_of_topic && is_of_queue)
    }

    fn print(&self, out: &mut impl Write, shard: ShardId, item: &Item<'_>) -> io::Result<()> {
        row(
            out,
            [
                shard.to_string(),
                item.position.to_string(),
                item.bytes.to_string(),
                cell(json!(item.kind).as_str()),
                cell(item.record.map(|record| record.store_time)),
                cell(item.held),
                cell(item.queue_id),
                cell(item.queue_offset),
                escape_controls(&cell(item.topic)),
            ],
        )?;
        for (name, value) in self.content(item) {
            writeln!(out, "      {name}: {}", escape_controls(&value.to_string()))?;
        }
        Ok(())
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
            return Vec::new();
        };
        let pair = |(name, value)| {
            (
                String::from_utf8_lossy(name).into(),
                String::from_utf8_lossy(value).into(),
            )
        };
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

fn row(
    out: &mut impl Write,
    [
        shard,
        position,
        bytes,
        kind,
        time,
        held,
        queue,
        offset,
        topic,
    ]: [String; 9],
) -> io::Result<()> {
    writeln!(
        out,
        "{shard:<5} {position:>13} {bytes:>8}  {kind:<12}  {time:<13}  {held:<19} {queue:>5} {offset:>10}  {topic}"
    )
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}
