//! What POP promises about leases and acknowledgements, and a recall about its timer.

use std::collections::BTreeMap;
use std::time::Duration;

use corestage_shards::Timestamp;

use super::Checker;
use crate::machines::CLOCK_SKEW_MAX;

/// From a lease's deadline to the next lease, if a pop is waiting.
const LATE_MAX: Duration = Duration::from_millis(100);

/// Counts the times that the master may have lost the end of its log, and with it leases, acks and recalls.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Losses(u32);

/// When a request was sent.
#[derive(Clone, Copy)]
pub struct Asked {
    pub at: Duration,
    losses: Losses,
}

/// A message as one pop has given it.
#[derive(Clone, Copy)]
pub struct Popped {
    pub number: usize,
    pub repeats: i32,
    /// By the broker's clock.
    pub granted: Timestamp,
    pub invisible: Duration,
    pub asked: Asked,
}

struct Lease {
    popped: Popped,
    hidden_until: Duration,
    is_changed: bool,
}

pub struct Timer {
    pub sent: Asked,
    pub fate: Fate,
}

#[derive(Clone, Copy)]
pub enum Fate {
    /// Its send or its recall has had no answer that tells.
    Unknown,
    Due,
    Recalled(Asked),
}

#[derive(Default)]
pub struct Leases {
    losses: Losses,
    pub(super) is_disturbed: bool,
    pub has_stepped_clock: bool,
    /// The latest of each message, by its number.
    leases: BTreeMap<usize, Lease>,
    /// When each was answered.
    acks: BTreeMap<usize, (Asked, Duration)>,
    pub timers: Vec<Timer>,
}

impl Leases {
    pub fn allow_losses(&mut self) {
        self.losses.0 += 1;
    }
}

impl Checker {
    pub fn asking(&self) -> Asked {
        Asked {
            at: self.world.now(),
            losses: self.leases.borrow().losses,
        }
    }

    pub fn popped(&self, popped: Popped, is_orderly: bool) {
        let (own, now) = (&mut *self.leases.borrow_mut(), self.world.now());
        let messages = self.messages.borrow();
        let message = messages.get(popped.number);
        if let Some((asked, answered)) = own.acks.get(&popped.number) {
            assert!(
                asked.losses != own.losses || popped.asked.at < *answered,
                "returned: {message} is popped again, after its ack was answered at {answered:.3?}"
            );
        }
        let before = own.leases.get(&popped.number);
        if let Some(before) = before.filter(|it| it.popped.asked.losses == own.losses) {
            // Answers may overtake each other.
            if popped.repeats < before.popped.repeats || popped.asked.losses != own.losses {
                return;
            }
            self.world.count("clients: messages popped again");
            // A deadline is a time on the clock of whichever broker is the master.
            let skew = CLOCK_SKEW_MAX * u32::from(self.plan.brokers > 1);
            let until = before.hidden_until;
            assert!(
                popped.repeats > before.popped.repeats,
                "forgotten: {message} is popped twice with {} repeats",
                popped.repeats
            );
            assert!(
                own.has_stepped_clock || now + skew >= until,
                "early: {message} is popped again, and was to be hidden until {until:.3?}"
            );
            let is_next = popped.repeats == before.popped.repeats + 1 && !before.is_changed;
            if is_next && !(own.is_disturbed || is_orderly) && popped.asked.at + LATE_MAX < until {
                let deadline = before.popped.granted + before.popped.invisible;
                let late = popped.granted.since(deadline);
                self.world.count("clients: expiries timed");
                assert!(
                    late <= LATE_MAX,
                    "late: {message} is popped again {late:?} past its deadline"
                );
            }
        }
        let lease = Lease {
            popped,
            hidden_until: popped.asked.at + popped.invisible,
            is_changed: false,
        };
        own.leases.insert(popped.number, lease);
    }

    /// Call it when the request is sent, and again if it has succeeded.
    pub fn hiding(&self, popped: &Popped, until: Duration, has_succeeded: bool) {
        let mut own = self.leases.borrow_mut();
        let lease = own.leases.get_mut(&popped.number);
        if let Some(lease) = lease.filter(|it| it.popped.granted == popped.granted) {
            lease.is_changed = true;
            if has_succeeded || until < lease.hidden_until {
                lease.hidden_until = until;
            }
        }
    }

    pub fn acked(&self, number: usize, asked: Asked) {
        self.world.count("clients: acks");
        let answered = self.world.now();
        (self.leases.borrow_mut().acks).insert(number, (asked, answered));
    }

    /// `delivered` has the number of each timer message that the master holds. It fails with one that is missing.
    pub fn check_timers(&self, delivered: &[usize]) -> Result<(), String> {
        let own = self.leases.borrow();
        let may_be_missing = own.has_stepped_clock || self.messages.borrow().may_be_trimmed();
        for (number, timer) in own.timers.iter().enumerate() {
            let count = delivered.iter().filter(|&&it| it == number).count();
            assert!(
                count <= 1,
                "twice: the timer r{number} has fired {count} times"
            );
            match timer.fate {
                Fate::Recalled(asked) if asked.losses == own.losses => {
                    assert!(
                        count == 0,
                        "returned: the recalled timer r{number} has fired"
                    )
                }
                Fate::Due if count == 0 && timer.sent.losses == own.losses && !may_be_missing => {
                    return Err(format!("the timer r{number} has not fired"));
                }
                _ => {}
            }
        }
        Ok(())
    }
}
