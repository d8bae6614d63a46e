//! Where each term began. Two logs agree up to the end of the last term that they share.

use serde::{Deserialize, Serialize};

use super::frame::{Link, Sequence, Term};
use crate::LogPosition;

/// Older terms are forgotten. One is added by each start of a master and by each election.
const TERMS_MAX: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct History(Vec<TermStart>);

/// The first frame that is known of a term: its very first, unless the log started within the term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct TermStart {
    term: Term,
    sequence: Sequence,
    position: LogPosition,
}

impl History {
    /// Takes note of the frame from `position` to `link`.
    pub fn note(&mut self, position: LogPosition, link: Link) {
        if self.0.last().is_none_or(|last| last.term < link.term) {
            if self.0.len() >= TERMS_MAX {
                self.0.remove(0);
            }
            self.0.push(TermStart {
                term: link.term,
                sequence: link.sequence,
                position,
            });
        }
    }

    /// A frame before all that is known counts as being of the first known term.
    pub fn term_of(&self, sequence: Sequence) -> Term {
        let later = self
            .0
            .partition_point(|start| start.sequence.0 <= sequence.0);
        let start = self
            .0
            .get(later.saturating_sub(1))
            .filter(|_| sequence.0 > 0);
        start.map(|start| start.term).unwrap_or_default()
    }

    /// The term of the frame that ends at `position`.
    pub fn term_before(&self, position: LogPosition) -> Term {
        let later = self.0.partition_point(|start| start.position < position);
        let start = self.0.get(later.saturating_sub(1));
        let start = start.filter(|start| start.position <= position && position.0 > 0);
        start.map(|start| start.term).unwrap_or_default()
    }

    /// The log's last term up to `term`, and where it passed from that to a later one. `None` if it is not known to have.
    pub fn left_after(&self, term: Term) -> Option<(Term, LogPosition)> {
        let later = self.0.partition_point(|start| start.term <= term);
        let left = self.0.get(later.checked_sub(1)?)?;
        Some((left.term, self.0.get(later)?.position))
    }

    /// How far this log, which ends at `end`, is the same as another. `None` if they share no term.
    pub fn agreement(
        &self,
        end: LogPosition,
        other: &Self,
        other_end: LogPosition,
    ) -> Option<LogPosition> {
        let shared = |start: &TermStart| {
            Some(
                self.end_of(start.term, end)?
                    .min(other.end_of(start.term, other_end)?),
            )
        };
        self.0.iter().rev().find_map(shared)
    }

    /// Whether all that is known of this log lies at or after `position`.
    pub fn starts_from(&self, position: LogPosition) -> bool {
        self.0
            .first()
            .is_some_and(|first| first.position >= position)
    }

    fn end_of(&self, term: Term, log_end: LogPosition) -> Option<LogPosition> {
        let index = self
            .0
            .binary_search_by_key(&term, |start| start.term)
            .ok()?;
        Some(self.0.get(index + 1).map_or(log_end, |next| next.position))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_skipped_a_term_left_an_earlier_one() {
        let start = |term, position| TermStart {
            term: Term(term),
            sequence: Sequence(position),
            position: LogPosition(position),
        };
        let history = History(vec![start(2, 0), start(5, 900)]);
        let left = [1, 2, 3, 5].map(|term| history.left_after(Term(term)));
        let at_900 = Some((Term(2), LogPosition(900)));
        assert_eq!(left, [None, at_900, at_900, None]);
    }

    /// Frames of 100 bytes, with these terms.
    fn history(terms: &[u64]) -> (History, LogPosition) {
        let (mut history, mut end) = (History::default(), LogPosition(0));
        for (sequence, &term) in (1..).zip(terms) {
            history.note(
                end,
                Link {
                    end: end + 100,
                    term: Term(term),
                    sequence: Sequence(sequence),
                    checksum: None,
                },
            );
            end = end + 100;
        }
        (history, end)
    }

    #[test]
    fn logs_agree_to_the_shorter_end_of_their_last_shared_term() {
        let agreement = |ours: &[u64], theirs: &[u64]| {
            let ((ours, end), (theirs, their_end)) = (history(ours), history(theirs));
            ours.agreement(end, &theirs, their_end)
                .map(|position| position.0)
        };
        assert_eq!(agreement(&[1, 1], &[1, 1, 1, 2]), Some(200));
        assert_eq!(agreement(&[1, 1, 1], &[1, 1, 2, 2]), Some(200));
        assert_eq!(agreement(&[1, 2, 2, 3], &[1, 2, 4, 4]), Some(200));
        assert_eq!(agreement(&[1], &[2]), None);
    }

    #[test]
    fn each_frame_has_its_term() {
        let (history, _) = history(&[3, 3, 7]);
        assert_eq!(
            [0, 1, 2, 3].map(|sequence| history.term_of(Sequence(sequence)).0),
            [0, 3, 3, 7]
        );
    }
}
