//! A member's vote on disk, and what a member does that has none.
//!
//! It may have voted and acknowledged before its disk was emptied, and Raft counts on both. So it first asks
//! every other member. Then it takes their highest term, with its vote spent, and votes for no log, its own included,
//! that is less up to date than the best of theirs. Whatever it had promised, one of them was the member that it promised it to.
//! A new group is the case where all the logs are empty.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_lite::future::or;
use serde::{Deserialize, Serialize};

use super::envelope::{Body, Envelope, Incarnation};
use super::{Member, MemberId};
use crate::AppendError;
use crate::directory::{Directory, VOTE};
use crate::error::Result;
use crate::log::frame::{Link, Term};
use crate::replica::Replica;

const INQUIRY_PERIOD: Duration = Duration::from_millis(100);
const INQUIRIES_PER_WARNING: u64 = 300;
const SPACE_RETRY: Duration = Duration::from_millis(200);

/// Orders logs by how up to date they are: by the term of the last frame, and then by its sequence.
pub(super) type Freshness = (Term, u64);

pub(super) fn freshness(last: Link) -> Freshness {
    (last.term, last.sequence.0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Vote {
    pub term: Term,
    pub cast_for: Option<MemberId>,
    /// The member votes for no log that is short of this, and so does not stand while its own is.
    pub owes: Freshness,
}

impl Vote {
    /// A damaged file counts as none.
    pub async fn load(replica: &Replica) -> Result<Option<Self>> {
        let content = Directory(replica.env.disk.clone())
            .read(VOTE)
            .await?
            .unwrap_or_default();
        Ok(replica
            .shard()
            .salt()
            .unwrap(&content)
            .and_then(|payload| postcard::from_bytes(payload).ok()))
    }

    /// Waits for space if it has to: the member may say nothing until this is on the disk.
    pub async fn save(&self, member: &Member) -> Result<()> {
        let env = &member.replica.env;
        let content = member
            .replica
            .shard()
            .salt()
            .wrap(&postcard::to_stdvec(self).expect("a vote is plain numbers"));
        loop {
            match Directory(env.disk.clone()).replace(VOTE, &content).await {
                Err(error) if error.is_disk_full() && !member.stopping.get() => {
                    tracing::warn!(
                        "{error}; this member takes no part in its group until there is space"
                    );
                    env.clock.sleep(SPACE_RETRY).await;
                }
                saved => return saved,
            }
        }
    }
}

/// Answers an inquiry from the run `to` of a peer.
pub(super) fn report(member: &Member, peer: MemberId, to: Incarnation, term: Term, is_voter: bool) {
    let last = member.replica.shard().log.link();
    post(
        member,
        peer,
        Some(to),
        is_voter,
        Body::Report { term, last },
    );
}

fn post(member: &Member, peer: MemberId, to: Option<Incarnation>, is_voter: bool, body: Body) {
    let shard = member.replica.shard();
    if let Some(outbox) = member.outbox(peer) {
        outbox.post(Envelope {
            from: member.incarnation,
            to,
            log_start: shard.log_start(),
            log_end: shard.log.link().end,
            is_voter,
            is_fit: member.is_fit(),
            body,
        });
    }
}

/// Asks the others, and saves the vote that follows from their answers.
pub(super) async fn join(member: &Member) -> Result<Vote> {
    let own = member.replica.shard().log.link();
    let mut reports = BTreeMap::from([(member.config.id, (own.term, freshness(own)))]);
    for round in 1.. {
        let missing: Vec<MemberId> = member
            .config
            .members
            .iter()
            .copied()
            .filter(|peer| !reports.contains_key(peer))
            .collect();
        if missing.is_empty() {
            break;
        }
        if round % INQUIRIES_PER_WARNING == 0 {
            tracing::warn!(
                "this member starts empty, so it must hear from all the others, and still waits for {missing:?}"
            );
        }
        missing
            .iter()
            .for_each(|&peer| post(member, peer, None, false, Body::Inquiry));
        let listen = async {
            while reports.len() < member.config.members.len() && !member.stopping.get() {
                let Some((peer, message)) = member.next_message() else {
                    member.work.notified().await;
                    continue;
                };
                match Envelope::decode(&message) {
                    Some((
                        Envelope {
                            from,
                            body: Body::Inquiry,
                            ..
                        },
                        _,
                    )) => report(member, peer, from, own.term, false),
                    // A report for an earlier run can be older than what this member then promised.
                    Some((
                        Envelope {
                            to,
                            body: Body::Report { term, last },
                            ..
                        },
                        _,
                    )) if to == Some(member.incarnation) => {
                        reports.insert(peer, (term.max(last.term), freshness(last)));
                    }
                    _ => {}
                }
            }
        };
        or(listen, member.replica.env.clock.sleep(INQUIRY_PERIOD)).await;
        if member.stopping.get() {
            return Err(AppendError::Stopping.into());
        }
    }
    let term = reports
        .values()
        .map(|report| report.0)
        .max()
        .unwrap_or_default();
    let owes = reports
        .values()
        .map(|report| report.1)
        .max()
        .unwrap_or_default();
    let vote = Vote {
        term,
        cast_for: (term > Term(0)).then_some(member.config.id),
        owes,
    };
    vote.save(member).await?;
    Ok(vote)
}
