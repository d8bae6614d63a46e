//! Finds out what would make glommio panic or fail obscurely, and says what to do about it.
//!
//! Every io_uring operation that glommio submits for us is in Linux 5.6, and its rings take no flag but
//! IOPOLL. Anything newer than 5.8 needs a probe here, and a fallback.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// glommio refuses to start below this.
const MEMLOCK_BYTES_MIN: u64 = 512 << 10;
const MEMLOCK_REMEDY: &str = "raise it with `ulimit -l unlimited`, LimitMEMLOCK=infinity in a systemd unit, \
                              or `--ulimit memlock=-1` for a container, or set ioBackend=epoll";
const IORING_REGISTER_PROBE: libc::c_long = 8;

#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
    #[error(
        "io_uring is not available ({0}); it needs Linux 5.8 or later, the sysctl kernel.io_uring_disabled=0 and, \
         in a container, a seccomp profile that allows io_uring_setup, io_uring_enter and io_uring_register"
    )]
    IoUring(io::Error),
    #[error(
        "the locked-memory limit is {} KiB and io_uring needs at least {} KiB; {MEMLOCK_REMEDY}",
        .bytes >> 10,
        MEMLOCK_BYTES_MIN >> 10
    )]
    Memlock { bytes: u64 },
    #[error(
        "io_uring found no room within the locked-memory limit of {} KiB, which all of this user's processes \
         share; {MEMLOCK_REMEDY}",
        .bytes >> 10
    )]
    MemlockSpent { bytes: u64 },
    #[error(
        "could not start an executor ({0}); check the limits on locked memory, threads and open files"
    )]
    Executor(String),
}

impl RuntimeError {
    /// Before Linux 5.12 a ring counts as locked memory, and going over the limit gives ENOMEM.
    pub(super) fn of_ring(error: io::Error, otherwise: impl FnOnce(io::Error) -> Self) -> Self {
        match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
            (Some(libc::ENOMEM), Some(bytes)) => Self::MemlockSpent { bytes },
            _ => otherwise(error),
        }
    }
}

/// Raises the soft locked-memory limit to the hard one, and checks that this is enough.
pub fn check_memlock() -> Result<(), RuntimeError> {
    let Rlimit { current, maximum } = getrlimit(Resource::Memlock);
    let raised = setrlimit(
        Resource::Memlock,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .is_ok();
    match if raised { maximum } else { current } {
        Some(bytes) if bytes < MEMLOCK_BYTES_MIN => Err(RuntimeError::Memlock { bytes }),
        _ => Ok(()),
    }
}

/// Sets up the smallest ring, tries the other two calls on it, and closes it again.
#[allow(unsafe_code)]
pub fn check_io_uring() -> Result<(), RuntimeError> {
    let mut parameters = [0u64; 15];
    // SAFETY: `parameters` is as large and as aligned as `struct io_uring_params` (120 bytes), all
    // zeros is a valid value of it, and the kernel keeps no pointer to it.
    let ring = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1u32, parameters.as_mut_ptr()) };
    if ring < 0 {
        let error = io::Error::last_os_error();
        return Err(RuntimeError::of_ring(error, RuntimeError::IoUring));
    }
    // SAFETY: the call above returned a new descriptor that nothing else owns.
    let ring = unsafe { OwnedFd::from_raw_fd(ring as i32) };
    let descriptor = libc::c_long::from(ring.as_raw_fd());
    let check = |result| match result {
        0.. => Ok(()),
        _ => Err(RuntimeError::IoUring(io::Error::last_os_error())),
    };
    // SAFETY: with nothing to submit, nothing to wait for and no signal mask, the call touches nothing.
    check(unsafe {
        libc::syscall(
            libc::SYS_io_uring_enter,
            descriptor,
            0usize,
            0usize,
            0usize,
            0usize,
            0usize,
        )
    })?;
    // Linux 5.1 to 5.5 have rings but cannot list their operations, at which glommio panics.
    let mut probe = [0u64; 2];
    // SAFETY: `probe` is as large as a `struct io_uring_probe` with no entries (16 bytes), and none
    // is asked for.
    check(unsafe {
        libc::syscall(
            libc::SYS_io_uring_register,
            descriptor,
            IORING_REGISTER_PROBE,
            probe.as_mut_ptr(),
            0usize,
        )
    })
}
