//! What `store verify` and `store repair` print. Every cell and every line of JSON is escaped for terminals.

use std::io::{self, Write};

use corestage_shards::inspect::{
    Finding, GivenUp, Knowledge, Loss, Repair, Severity, Step, Verification,
};
use corestage_shards::{QueueKey, ShardId};
use serde::Serialize;
use serde_json::json;

use super::store::Error;
use crate::logging::escape_controls;

#[derive(Serialize)]
pub(super) struct OfShard<T> {
    pub shard: ShardId,
    #[serde(flatten)]
    pub report: T,
}

pub(super) fn verification(
    out: &mut impl Write,
    json: bool,
    shards: &[OfShard<Verification>],
) -> Result<Option<Severity>, Error> {
    let worst = shards
        .iter()
        .filter_map(|shard| shard.report.severity())
        .max();
    if json {
        json_line(
            out,
            &json!({ "severity": worst, "shards": to_json(&shards)? }),
        )?;
        return Ok(worst);
    }
    let rows = shards.iter().map(|OfShard { shard, report }| {
        let Verification {
            segments,
            log_start,
            log_end,
            entries,
            messages,
            entries_only_in_ring,
            ..
        } = report;
        [
            u64::from(shard.0),
            *segments as u64,
            log_start.0,
            log_end.0,
            *entries,
            *messages,
            *entries_only_in_ring,
        ]
        .map(|number| number.to_string())
    });
    table(
        out,
        [
            "SHARD",
            "SEGMENTS",
            "LOG START",
            "LOG END",
            "ENTRIES",
            "MESSAGES",
            "ONLY IN RING",
        ],
        rows,
    )?;
    findings(out, shards.iter().flat_map(|shard| &shard.report.findings))?;
    let verdict = match worst {
        None | Some(Severity::Notice) => "The store is sound.",
        Some(Severity::Damaged) => {
            "No message is damaged. `corestage store repair` has the bad files made again."
        }
        Some(Severity::Corrupt) => {
            "The log is damaged. Restore these files from a backup, or see what a repair would lose with \
             `corestage store repair --dry-run`."
        }
    };
    writeln!(out, "{verdict}")?;
    Ok(worst)
}

pub(super) fn repair(
    out: &mut impl Write,
    json: bool,
    dry_run: bool,
    shards: &[OfShard<Repair>],
) -> Result<Option<Severity>, Error> {
    let repairs = || shards.iter().map(|shard| &shard.report);
    let left = repairs().filter(|repair| dry_run || !repair.is_enough());
    let worst = left.filter_map(|repair| repair.found.severity()).max();
    if json {
        json_line(
            out,
            &json!({ "dryRun": dry_run, "severity": worst, "shards": to_json(&shards)? }),
        )?;
        return Ok(worst);
    }
    findings(out, repairs().flat_map(|repair| &repair.found.findings))?;
    let given_up = || repairs().flat_map(|repair| &repair.given_up);
    table(
        out,
        ["GIVEN UP, AND KEPT IN", "AT BYTE", "BYTES", "WHAT IT HELD"],
        given_up().map(given_up_row),
    )?;
    let losses = || repairs().flat_map(|repair| &repair.losses);
    table(
        out,
        ["GONE", "TOPIC", "QUEUE", "WHICH"],
        losses().map(loss_row),
    )?;
    let steps = || repairs().flat_map(|repair| &repair.steps);
    table(
        out,
        [if dry_run { "WOULD DO" } else { "DONE" }, "FILE"],
        steps().map(step_row),
    )?;

    let count = |loss: &Loss| match loss {
        Loss::Messages { offsets, .. } => offsets.end - offsets.start,
        Loss::Timer { .. } | Loss::Half { .. } => 1,
        Loss::Resolution { .. } | Loss::Firing { .. } => 0,
    };
    writeln!(
        out,
        "Messages known to be gone: {}.",
        losses().map(count).fold(0, u64::saturating_add)
    )?;
    if given_up().any(|range| range.content == Knowledge::Unknown) {
        writeln!(
            out,
            "What some bytes held cannot be known. A queue's last messages may be gone too, and their offsets \
             used again; so may delayed and half messages. One that was settled there may be delivered or checked again."
        )?;
    }
    let verdict = match (repairs().all(Repair::is_enough), steps().next(), dry_run) {
        (false, ..) => "A fault stays that no repair can mend.",
        (true, None, _) => "There is nothing to repair.",
        (true, Some(_), true) => "Nothing was changed.",
        (true, Some(_), false) => {
            "The store is repaired. The broker's next start may read the whole log."
        }
    };
    writeln!(out, "{verdict}")?;
    Ok(worst)
}

fn findings<'a>(
    out: &mut impl Write,
    findings: impl Iterator<Item = &'a Finding>,
) -> io::Result<()> {
    let row = |Finding {
                   problem,
                   file,
                   at,
                   bytes,
               }: &Finding| {
        let severity = match problem.severity() {
            Severity::Notice => "notice",
            Severity::Damaged => "damaged",
            Severity::Corrupt => "corrupt",
        };
        [
            severity.into(),
            file.display().to_string(),
            at.to_string(),
            cell(*bytes),
            problem.to_string(),
        ]
    };
    table(
        out,
        ["FOUND", "FILE", "AT BYTE", "BYTES", "PROBLEM"],
        findings.map(row),
    )
}

fn given_up_row(
    GivenUp {
        file,
        at,
        bytes,
        content,
    }: &GivenUp,
) -> [String; 4] {
    let content = match content {
        Knowledge::Known => "is known",
        Knowledge::Indexed => {
            "is known from the index, and for transactions as far as the snapshot tells"
        }
        Knowledge::Unknown => "cannot be known, except from gaps in offsets and from the snapshot",
    };
    [
        file.display().to_string(),
        at.to_string(),
        bytes.to_string(),
        content.into(),
    ]
}

fn loss_row(loss: &Loss) -> [String; 4] {
    let (kind, queue, which) = match loss {
        Loss::Messages { queue, offsets } => match offsets.end - offsets.start {
            1 => ("message", queue, format!("offset {}", offsets.start)),
            _ => (
                "messages",
                queue,
                format!("offsets {} to {}", offsets.start, offsets.end.0 - 1),
            ),
        },
        Loss::Timer { queue, id, due } => (
            "delayed message",
            queue,
            format!("physical offset {id}, due at {due}"),
        ),
        Loss::Half { queue, id } => ("half message", queue, format!("physical offset {id}")),
        Loss::Resolution { id } => (
            "verdict",
            &None,
            format!("on physical offset {id}, which stays settled"),
        ),
        Loss::Firing { id } => (
            "timer's firing",
            &None,
            format!("of physical offset {id}, which stays settled"),
        ),
    };
    let queue: Option<&QueueKey> = queue.as_ref();
    [
        kind.into(),
        cell(queue.map(|queue| &queue.topic)),
        cell(queue.map(|queue| queue.id)),
        which,
    ]
}

fn step_row(step: &Step) -> [String; 2] {
    let (action, file) = match step {
        Step::Create(file) => ("create, empty", file),
        Step::Write(file) => ("write", file),
        Step::Remove(file) => ("remove", file),
    };
    [action.into(), file.display().to_string()]
}

pub(super) fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// A path that is not UTF-8 is the one thing that can fail.
fn to_json(value: &impl Serialize) -> io::Result<serde_json::Value> {
    Ok(serde_json::to_value(value)?)
}

pub(super) fn json_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    writeln!(out, "{}", escape_controls(&serde_json::to_string(value)?))
}

/// Prints nothing without rows, and otherwise an empty line after them.
fn table<const N: usize>(
    out: &mut impl Write,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut lines = vec![titles.map(String::from)];
    lines.extend(rows.map(|row| row.map(|cell| escape_controls(&cell))));
    if lines.len() == 1 {
        return Ok(());
    }
    let widths: [usize; N] = std::array::from_fn(|column| {
        lines
            .iter()
            .map(|line| line[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    for line in &lines {
        let cells = line
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:<0$}  ", width.min(u16::MAX.into())));
        writeln!(out, "{}", cells.collect::<String>().trim_end())?;
    }
    writeln!(out)
}
