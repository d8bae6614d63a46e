//! Takes the place of the C library's clock and random bytes, for the threads that ask for it.
//!
//! The linker prefers this binary's symbols to the library's, so `Instant`, `SystemTime` and the `getrandom` crate all
//! come here, and the product needs no clock of its own to pass around.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::time::Duration;

use libc::{c_int, c_uint, c_void, clockid_t, size_t, ssize_t, timespec};

/// An `Instant` has room to count back from here.
const BOOT: Duration = Duration::from_secs(1_000_000);

thread_local! {
    /// The time since the world began, and the wall clock.
    static CLOCKS: Cell<Option<(Duration, Duration)>> = const { Cell::new(None) };
}

/// Until this thread [leaves](leave) the simulation.
pub fn set_clocks(elapsed: Duration, wall: Duration) {
    CLOCKS.set(Some((elapsed, wall)));
}

pub fn leave() {
    CLOCKS.set(None);
}

/// # Safety
///
/// `time` must be valid for a write, as for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    let now = match (CLOCKS.get(), clock) {
        (Some((elapsed, _)), libc::CLOCK_MONOTONIC) => BOOT + elapsed,
        (Some((_, wall)), libc::CLOCK_REALTIME) => wall,
        // SAFETY: these are the system call's own arguments, and the caller vouches for them.
        _ => return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int,
    };
    let now = timespec {
        tv_sec: now.as_secs() as _,
        tv_nsec: now.subsec_nanos().into(),
    };
    // SAFETY: the caller vouches for the pointer.
    unsafe { time.write(now) };
    0
}

/// # Safety
///
/// `buffer` must be valid for writes of `bytes` bytes, as for the C library's function.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut c_void, bytes: size_t, flags: c_uint) -> ssize_t {
    let Some((elapsed, wall)) = CLOCKS.get() else {
        // SAFETY: these are the system call's own arguments, and the caller vouches for them.
        return unsafe { libc::syscall(libc::SYS_getrandom, buffer, bytes, flags) } as ssize_t;
    };
    // Libraries ask once for a thread's keys, in whichever seed comes first, so no call may affect the next.
    let mut random = fastrand::Rng::with_seed((elapsed + wall).as_nanos() as u64);
    for index in 0..bytes {
        // SAFETY: the byte lies within the buffer.
        unsafe { buffer.cast::<u8>().add(index).write(random.u8(..)) };
    }
    bytes as ssize_t
}
