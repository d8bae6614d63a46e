//! What a member does that has no vote on its disk.
//!
//! It may have voted and acknowledged before its disk was emptied, and Raft counts on both. So it first asks
//! every other member. Then it takes their highest term, with its vote spent, and votes for no log, its own included,
//! that is less up to date than the best of theirs. Whatever it had promised, one of them was the member that it promised it to.
//! A new group is the case where all the logs are empty.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::envelope::{Body, Envelope, Incarnation, Report};
use super::promises::{Vote, freshness};
use super::{Member, Past};
use crate::error::Result;
use crate::log::frame::{Link, Term};
use crate::members::{MemberId, Members};
use crate::{AppendError, ShardError};

const INQUIRY_PERIOD: Duration = Duration::from_millis(100);
const INQUIRIES_PER_WARNING: u64 = 300;

/// Answers an inquiry from the run `to` of a peer, whose log ends in `theirs`.
pub(super) fn report(member: &Member, peer: MemberId, to: Incarnation, theirs: Link, term: Term) {
    let shard = member.replica.shard();
    let report = Report {
        term,
        last: shard.log.link(),
        has_yours: shard.has_frame(theirs.sequence, theirs.term),
        members: latest_members(member),
    };
    member.post(peer, Some(to), Body::Report(report));
}

/// Those that count now, which need not be committed.
pub(super) fn latest_members(member: &Member) -> Members {
    let committed = member.members();
    match member.replica.shard().logged_members() {
        Some((it, _))
            if it.epoch == committed.epoch && it.version > committed.version && it.is_sound() =>
        {
            it
        }
        _ => (*committed).clone(),
    }
}

/// Asks the others, and saves the vote that follows from their answers.
pub(super) async fn join(member: &Member) -> Result<Vote> {
    let shard = member.replica.shard();
    let (own, reports) = (shard.log.link(), inquire(member).await?);
    // Two slaves must not vouch for each other's frames.
    let vouches = |(&peer, it): (&MemberId, &Report)| it.has_yours && it.members.is_voter(peer);
    let is_continued = own.end == shard.log_start() || reports.iter().any(vouches);
    if member.config.past == Past::Slave && !is_continued {
        let path = shard.directory().to_owned();
        return Err(ShardError::Diverged { path, at: own.end });
    }
    let promised = reports
        .values()
        .filter(|_| member.config.past != Past::Nothing);
    let terms = promised.clone().map(|it| it.term.max(it.last.term));
    let (term, logs) = (
        terms.fold(own.term, Term::max),
        promised.map(|it| freshness(it.last)),
    );
    let vote = Vote {
        term,
        cast_for: (term > Term(0)).then_some(member.config.id),
        owes: logs.fold(freshness(own), Ord::max),
    };
    vote.save(member).await?;
    Ok(vote)
}

async fn inquire(member: &Member) -> Result<BTreeMap<MemberId, Report>> {
    let (clock, mut reports) = (&member.replica.env.clock, BTreeMap::new());
    let own = member.replica.shard().log.link();
    for round in 1.. {
        let Some(missing) = missing(member, &reports) else {
            break;
        };
        if round % INQUIRIES_PER_WARNING == 0 {
            tracing::warn!(
                "this member starts empty, so it must hear from all the others, and still waits for {missing:?}"
            );
        }
        for peer in missing {
            member.post(peer, None, Body::Inquiry { last: own });
        }
        clock.sleep(INQUIRY_PERIOD).await;
        while let Some((peer, message)) = member.next_message() {
            let Some((envelope, _)) = Envelope::decode(&message) else {
                continue;
            };
            member.compare_members(peer, &envelope).await?;
            match envelope.body {
                Body::Inquiry { last } => report(member, peer, envelope.from, last, own.term),
                // A report for an earlier run can be older than what this member then promised.
                Body::Report(it) if envelope.to == Some(member.incarnation) => {
                    reports.insert(peer, it);
                }
                _ => {}
            }
        }
        if member.stopping.get() {
            return Err(AppendError::Stopping.into());
        }
    }
    Ok(reports)
}

/// Whom to ask next. `None` once this member knows enough.
fn missing(member: &Member, reports: &BTreeMap<MemberId, Report>) -> Option<BTreeSet<MemberId>> {
    let (own, committed) = (latest_members(member), member.members());
    let reported = reports.values().map(|it| &it.members);
    let latest = reported
        .max_by_key(|it| it.version)
        .filter(|it| it.version > own.version);
    let is_missing = |id: &MemberId| member.is_peer(*id) && !reports.contains_key(id);
    let mut missing = BTreeSet::from_iter(latest.unwrap_or(&own).ids().filter(is_missing));
    if committed.is_sound() && (missing.is_empty() || member.config.past == Past::Nothing) {
        return None;
    }
    // Those may be gone, and the ones that the config names may know of that.
    let named = member.config.members.ids();
    missing.extend(named.filter(|id| is_missing(id) || !committed.is_sound()));
    Some(missing)
}
