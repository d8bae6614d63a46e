//! Finds out what would make glommio panic or fail obscurely, and says what to do about it.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// glommio refuses to start below this.
const MEMLOCK_BYTES_MIN: u64 = 512 << 10;

#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
    #[error(
        "io_uring is not available ({0}); it needs Linux 5.8 or later, the sysctl kernel.io_uring_disabled=0 and, \
         in a container, a seccomp profile that allows io_uring_setup, io_uring_enter and io_uring_register"
    )]
    IoUring(io::Error),
    #[error(
        "the locked-memory limit is {} KiB and io_uring needs at least {} KiB; raise it with `ulimit -l unlimited`, \
         LimitMEMLOCK=infinity in a systemd unit, or `--ulimit memlock=-1` for a container",
        .bytes >> 10,
        MEMLOCK_BYTES_MIN >> 10
    )]
    Memlock { bytes: u64 },
    #[error(
        "could not start an executor ({0}); check the limits on locked memory, threads and open files"
    )]
    Executor(String),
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

/// Sets up the smallest ring and closes it again, and tries the other two calls.
#[allow(unsafe_code)]
pub fn check_io_uring() -> Result<(), RuntimeError> {
    let mut parameters = [0u64; 15];
    // SAFETY: `parameters` is as large and as aligned as `struct io_uring_params` (120 bytes), all
    // zeros is a valid value of it, and the kernel keeps no pointer to it.
    let ring = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1u32, parameters.as_mut_ptr()) };
    if ring < 0 {
        return Err(RuntimeError::IoUring(io::Error::last_os_error()));
    }
    // SAFETY: the call above returned a new descriptor that nothing else owns.
    drop(unsafe { OwnedFd::from_raw_fd(ring as i32) });
    for call in [libc::SYS_io_uring_enter, libc::SYS_io_uring_register] {
        // SAFETY: the descriptor is invalid and every pointer is null, so the call touches nothing.
        unsafe { libc::syscall(call, -1isize, 0usize, 0usize, 0usize, 0usize, 0usize) };
        // A call that reaches the kernel complains of its arguments; these come from a filter.
        let error = io::Error::last_os_error();
        if let Some(libc::EPERM | libc::EACCES | libc::ENOSYS) = error.raw_os_error() {
            return Err(RuntimeError::IoUring(error));
        }
    }
    Ok(())
}
