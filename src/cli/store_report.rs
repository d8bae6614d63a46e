//! What `store verify` and `store repair` print.

use corestage_shards::inspect::{Finding, Knowledge, Loss, Repair, Severity, Step, Verification};
use corestage_shards::{QueueKey, ShardId};
use serde::Serialize;
use serde_json::{Value, json};

use super::failure::{Done, Failure};
use super::output::{Output, Table, or_dash, table};
use super::store::Worst;

#[derive(Serialize)]
pub(super) struct OfShard<T> {
    pub shard: ShardId,
    #[serde(flatten)]
    pub report: T,
}

pub(super) fn verification(out: &mut Output, shards: &[OfShard<Verification>]) -> Worst {
    let worst = shards.iter().filter_map(|it| it.report.severity()).max();
    if out.is_json {
        out.line(json!({ "severity": worst, "shards": to_json(shards)? }))?;
        return Ok(worst);
    }
    let sizes = table! { for OfShard { shard, report } in shards;
        "SHARD" => shard,
        "SEGMENTS" => report.segments,
        "LOG START" => report.log_start,
        "LOG END" => report.log_end,
        "ENTRIES" => report.entries,
        "MESSAGES" => report.messages,
        "ONLY IN RING" => report.entries_only_in_ring,
    };
    paragraph(out, sizes)?;
    findings(out, shards.iter().flat_map(|shard| &shard.report.findings))?;
    out.line(match worst {
        None | Some(Severity::Notice) => "The store is sound.",
        Some(Severity::Damaged) => {
            "No message is damaged. `corestage store repair` has the bad files made again."
        }
        Some(Severity::Corrupt) => {
            "The log is damaged. Restore these files from a backup, or see what a repair would lose with \
             `corestage store repair --dry-run`."
        }
    })?;
    Ok(worst)
}

pub(super) fn repair(out: &mut Output, dry_run: bool, shards: &[OfShard<Repair>]) -> Worst {
    let repairs = || shards.iter().map(|shard| &shard.report);
    let left = repairs().filter(|repair| dry_run || !repair.is_enough());
    let worst = left.filter_map(|repair| repair.found.severity()).max();
    if out.is_json {
        out.line(json!({ "dryRun": dry_run, "severity": worst, "shards": to_json(shards)? }))?;
        return Ok(worst);
    }
    let given_up = || repairs().flat_map(|repair| &repair.given_up);
    let losses = || repairs().flat_map(|repair| &repair.losses);
    let steps = || repairs().flat_map(|repair| &repair.steps);
    let ranges = table! { for it in given_up();
        "GIVEN UP, AND KEPT IN" => it.file.display(),
        "AT BYTE" => it.at,
        "BYTES" => it.bytes,
        "WHAT IT HELD" => match it.content {
            Knowledge::Known => "is known",
            Knowledge::Indexed => "is known from the index, and for transactions as far as the snapshot tells",
            Knowledge::Unknown => "cannot be known, except from gaps in offsets and from the snapshot",
        },
    };
    let gone = table! { for (kind, queue, which) in losses().map(describe);
        "GONE" => kind,
        "TOPIC" => or_dash(queue.as_ref().map(|queue| &queue.topic)),
        "QUEUE" => or_dash(queue.as_ref().map(|queue| queue.id)),
        "WHICH" => which,
    };
    let done = table! { for step @ (Step::Create(file) | Step::Write(file) | Step::Remove(file)) in steps();
        if dry_run { "WOULD DO" } else { "DONE" } => match step {
            Step::Create(_) => "create, empty",
            Step::Write(_) => "write",
            Step::Remove(_) => "remove",
        },
        "FILE" => file.display(),
    };
    findings(out, repairs().flat_map(|repair| &repair.found.findings))?;
    paragraph(out, ranges)?;
    paragraph(out, gone)?;
    paragraph(out, done)?;

    let count = |loss: &Loss| match loss {
        Loss::Messages { offsets, .. } => offsets.end - offsets.start,
        Loss::Timer { .. } | Loss::Half { .. } => 1,
        Loss::Resolution { .. } | Loss::Firing { .. } => 0,
    };
    let lost = losses().map(count).fold(0, u64::saturating_add);
    out.line(format_args!("Messages known to be gone: {lost}."))?;
    if given_up().any(|range| range.content == Knowledge::Unknown) {
        out.line(
            "What some bytes held cannot be known. A queue's last messages may be gone too, and their offsets \
             used again; so may delayed and half messages. One that was settled there may be delivered or checked again."
        )?;
    }
    let is_enough = repairs().all(Repair::is_enough);
    out.line(match steps().next() {
        _ if !is_enough => "A fault stays that no repair can mend.",
        None => "There is nothing to repair.",
        Some(_) if dry_run => "Nothing was changed.",
        Some(_) => "The store is repaired. The broker's next start may read the whole log.",
    })?;
    Ok(worst)
}

fn findings<'a>(out: &mut Output, findings: impl Iterator<Item = &'a Finding>) -> Done {
    let table = table! { for it in findings;
        "FOUND" => or_dash(json!(it.problem.severity()).as_str()),
        "FILE" => it.file.display(),
        "AT BYTE" => it.at,
        "BYTES" => or_dash(it.bytes),
        "PROBLEM" => it.problem,
    };
    paragraph(out, table)
}

/// What is gone, from which queue, and which one.
fn describe(loss: &Loss) -> (&str, &Option<QueueKey>, String) {
    let settled = |id| format!("physical offset {id}, which stays settled");
    match loss {
        Loss::Messages { queue, offsets } => match (offsets.start.0, offsets.end.0 - 1) {
            (first, last) if first == last => ("message", queue, format!("offset {first}")),
            (first, last) => ("messages", queue, format!("offsets {first} to {last}")),
        },
        Loss::Timer { queue, id, due } => {
            let which = format!("physical offset {id}, due at {due}");
            ("delayed message", queue, which)
        }
        Loss::Half { queue, id } => ("half message", queue, format!("physical offset {id}")),
        Loss::Resolution { id } => ("commit or rollback", &None, format!("of {}", settled(id))),
        Loss::Firing { id } => ("timer's firing", &None, format!("of {}", settled(id))),
    }
}

/// A path that is not UTF-8 is the one thing that can fail.
fn to_json(shards: &[impl Serialize]) -> Result<Value, Failure> {
    serde_json::to_value(shards).map_err(|error| Failure::of_output(error.into()))
}

/// The table and then an empty line, or nothing if it has no rows.
fn paragraph<const N: usize>(out: &mut Output, table: Table<N>) -> Done {
    if table.rows.is_empty() {
        return Ok(());
    }
    out.table(table).and_then(|()| out.line(""))
}
