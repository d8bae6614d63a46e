//! Lets bulk work, such as serving a backlog, run in short slices with everything else in between.
//!
//! glommio's task queues cannot do that: a task's queue is fixed when it starts, before it knows what
//! it will find, and a queue that has the core keeps it for a whole slice.
//!
//! - Tasks get their slices in the order in which they asked.
//! - The longer other work keeps the core, the more slices are given at once, so bulk work keeps about
//!   a quarter of a core that is full.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_lite::future::yield_now;

use super::slices;
use crate::signal::completion;

const BULK_SLICE: Duration = Duration::from_micros(60);
/// A send passes through the run queue this often: the set of sockets, its connection, its shard,
/// and its connection again.
const HOPS_PER_REQUEST: usize = 4;

/// Bulk work is owed one part in this many of the time since it was last let in.
const SHARE: u32 = 4;

type Waiters = RefCell<VecDeque<Box<dyn FnOnce(())>>>;

thread_local! {
    /// The core's busy time at which the current slice is over.
    static BULK_SLICE_END: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    /// It exists for as long as [`admit_waiters`] runs.
    static WAITERS: RefCell<Weak<Waiters>> = const { RefCell::new(Weak::new()) };
}

/// Resolves when the caller may do a short piece of bulk work.
pub async fn bulk_slice() {
    bulk_slice_with(SHARE).await
}

async fn bulk_slice_with(share: u32) {
    let waiting = WAITERS.with_borrow(Weak::upgrade);
    if waiting.is_none() && is_on() {
        return;
    }
    let (admit, admitted) = completion();
    match waiting {
        Some(waiters) => waiters.borrow_mut().push_back(Box::new(admit)),
        None => {
            let waiters: Rc<Waiters> = Rc::default();
            waiters.borrow_mut().push_back(Box::new(admit));
            WAITERS.set(Rc::downgrade(&waiters));
            super::spawn(admit_waiters(waiters, share));
        }
    }
    admitted.await;
}

fn is_on() -> bool {
    slices::count();
    slices::busy_time() < BULK_SLICE_END.get()
}

async fn admit_waiters(waiters: Rc<Waiters>, share: u32) {
    let mut last_start = slices::busy_time();
    while !waiters.borrow().is_empty() {
        let mut count = 1;
        if !is_on() {
            slices::next_turn().await;
            for _ in 0..HOPS_PER_REQUEST {
                yield_now().await;
            }
            let start = slices::busy_time();
            let owed = (start - std::mem::replace(&mut last_start, start)) / share;
            count += owed.div_duration_f32(BULK_SLICE) as usize;
            BULK_SLICE_END.set(start + BULK_SLICE + owed);
        }
        let next = || waiters.borrow_mut().pop_front();
        std::iter::from_fn(next)
            .take(count)
            .for_each(|admit| admit(()));
        yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::io_backend::on_each_backend;
    use crate::runtime::{block_on, spawn};
    use crate::signal::Signal;

    fn use_up_the_slice() {
        while is_on() {}
    }

    /// The order in which three bulk tasks and the tasks that they wake get to run.
    fn order(share: u32, beside: impl Future<Output = ()>) -> Vec<String> {
        let order = block_on(async {
            let (order, grown) = (
                Rc::new(RefCell::new(Vec::new())),
                Rc::new(Signal::default()),
            );
            for number in 0..3 {
                let (order, grown) = (order.clone(), grown.clone());
                let note = move |what: &str| {
                    order.borrow_mut().push(format!("{what} {number}"));
                    grown.notify();
                };
                spawn(async move {
                    bulk_slice_with(share).await;
                    use_up_the_slice();
                    note("bulk");
                    yield_now().await;
                    note("other");
                });
            }
            let whole = grown.until(|| order.borrow().len() == 6);
            futures_lite::future::or(whole, beside).await;
            order.take()
        });
        order.unwrap()
    }

    #[test]
    fn slices_come_in_order_with_other_work_between() {
        on_each_backend(|| {
            let expected = [
                "bulk 0", "other 0", "bulk 1", "other 1", "bulk 2", "other 2",
            ];
            assert_eq!(order(u32::MAX, std::future::pending()), expected);
        });
    }

    #[test]
    fn a_core_that_never_runs_out_of_work_still_gives_slices() {
        on_each_backend(|| {
            let endless = async {
                loop {
                    yield_now().await;
                }
            };
            assert_eq!(order(SHARE, endless).len(), 6);
        });
    }

    #[test]
    fn long_turns_of_other_work_are_repaid_with_several_slices_at_once() {
        on_each_backend(|| {
            let heavy = async {
                loop {
                    let end = slices::busy_time() + SHARE * BULK_SLICE;
                    while slices::busy_time() < end {
                        slices::count();
                    }
                    yield_now().await;
                }
            };
            assert_eq!(order(SHARE, heavy)[..3], ["bulk 0", "bulk 1", "bulk 2"]);
        });
    }
}
