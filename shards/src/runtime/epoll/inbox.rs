//! How other threads wake a core's tasks. It takes a system call only while the core sleeps.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};

use async_task::Runnable;
use concurrent_queue::ConcurrentQueue;
use rustix::event::{EventfdFlags, eventfd};

use crate::env::Priority;

pub(super) struct Inbox {
    /// A task is in it at most once.
    woken: ConcurrentQueue<(Priority, Runnable)>,
    is_asleep: AtomicBool,
    /// Every write is an edge, so it is never read.
    eventfd: OwnedFd,
}

impl Inbox {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            woken: ConcurrentQueue::unbounded(),
            is_asleep: AtomicBool::new(false),
            eventfd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    pub fn push(&self, priority: Priority, runnable: Runnable) {
        let pushed = self.woken.push((priority, runnable));
        assert!(pushed.is_ok(), "the queue has no bound and is never closed");
        // Pairs with the fence in `sleep_if_empty`: either we see the flag, or the core sees the task.
        fence(Ordering::SeqCst);
        if self.is_asleep.load(Ordering::Relaxed) && self.is_asleep.swap(false, Ordering::Relaxed) {
            rustix::io::write(&self.eventfd, &1u64.to_ne_bytes())
                .expect("an eventfd takes 2⁶⁴ writes");
        }
    }

    pub fn pop(&self) -> Option<(Priority, Runnable)> {
        self.woken.pop().ok()
    }

    /// `sleep` must end when this inbox's descriptor is written to.
    pub fn sleep_if_empty<T>(&self, sleep: impl FnOnce() -> T) -> Option<T> {
        self.is_asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let slept = self.woken.is_empty().then(sleep);
        self.is_asleep.store(false, Ordering::Relaxed);
        slept
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_wake_of_a_sleep_is_a_system_call() {
        let inbox = Inbox::new().unwrap();
        let push = || inbox.push(Priority::Normal, async_task::spawn(async {}, |_| {}).0);
        let writes = || {
            let mut count = [0; 8];
            rustix::io::read(&inbox, &mut count).map_or(0, |_| u64::from_ne_bytes(count))
        };
        push();
        assert_eq!(inbox.sleep_if_empty(|| ()), None);
        assert_eq!(writes(), 0);

        inbox.pop().unwrap();
        inbox
            .sleep_if_empty(|| (0..3).for_each(|_| push()))
            .unwrap();
        assert_eq!(writes(), 1);
    }
}
