//! Gives freed memory back to the kernel on a thread of its own.
//!
//! Left alone, mimalloc does that on whichever thread calls it next. After a large answer, that holds a core for 10 ms or more.

#![allow(unsafe_code)]

use std::ffi::c_long;
use std::time::Duration;
use std::{hint, io, thread};

use libmimalloc_sys::{mi_collect, mi_option_set, mi_option_t};

/// `mi_option_purge_delay`, which the crate does not name.
const PURGE_DELAY: mi_option_t = 15;
/// So long that no other thread ever finds a purge due.
const PURGE_DELAY_MILLIS: c_long = 3_600_000;
const PURGE_PERIOD: Duration = Duration::from_secs(1);

/// Call this before the process starts any other thread.
pub(super) fn purge_in_background() -> io::Result<()> {
    // SAFETY: the option exists, and no other thread reads it meanwhile.
    unsafe { mi_option_set(PURGE_DELAY, PURGE_DELAY_MILLIS) };
    let purge = || {
        // A thread that has allocated nothing collects nothing.
        drop(hint::black_box(Box::new(0)));
        loop {
            thread::sleep(PURGE_PERIOD);
            // SAFETY: any thread may call it at any time, and it touches only memory that is free.
            unsafe { mi_collect(true) };
        }
    };
    thread::Builder::new()
        .name("purge".into())
        .spawn(purge)
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_option_is_the_one_whose_default_is_a_second() {
        // SAFETY: it only reads a number, and no test sets one.
        assert_eq!(unsafe { libmimalloc_sys::mi_option_get(PURGE_DELAY) }, 1000);
    }
}
