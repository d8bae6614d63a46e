//! The kernel and the process's limits. A server raises its soft limits, so the hard ones count.

use corestage_shards::runtime;
use rustix::process::{Resource, getrlimit};

use super::{Check, Finding, Status};
use crate::config::IoBackend;

const KERNEL_MIN: (u32, u32) = (5, 8);
/// Before this, the kernel counts each ring, and not only its buffers, as locked memory.
const KERNEL_WITH_FREE_RINGS: (u32, u32) = (5, 12);
const MEMLOCK_BYTES_ADVISED_BEFORE: u64 = 64 << 20;
const OPEN_FILES_ADVISED: u64 = 4096;

pub(super) fn examine(wanted: IoBackend) -> Vec<Finding> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut findings = vec![kernel(&release)];
    if wanted != IoBackend::Epoll {
        // The limit is raised before a ring is tried, as at a start.
        findings.extend([memlock(&release), io_uring()]);
    }
    if runtime::choose_io_backend(wanted.into()).is_ok() {
        let name = runtime::io_backend_name();
        // What fails above is needed only by io_uring.
        for finding in &mut findings {
            if finding.status == Status::Fail && name == "epoll" {
                finding.status = Status::Warn;
            }
        }
        findings.push(Check("ioBackend").ok(format_args!("the server would run on {name}")));
    }
    findings.push(open_files());
    findings
}

fn version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

fn kernel(release: &str) -> Finding {
    let (check, detail) = (Check("kernel"), format!("Linux {release}"));
    let remedy = format!("run Linux {}.{} or later", KERNEL_MIN.0, KERNEL_MIN.1);
    match version(release) {
        Some(version) if version >= KERNEL_MIN => check.ok(detail),
        Some(_) => check.fail(detail + " is too old", remedy),
        None => check.warn(detail + " has no version that can be read", remedy),
    }
}

fn io_uring() -> Finding {
    let check = Check("io_uring");
    match runtime::check_io_uring() {
        Ok(()) => check.ok("available"),
        Err(error) => check.fail_with(error),
    }
}

fn memlock(release: &str) -> Finding {
    let check = Check("memlock");
    if let Err(error) = runtime::check_memlock() {
        return check.fail_with(error);
    }
    let Some(bytes) = getrlimit(Resource::Memlock).current else {
        return check.ok("unlimited");
    };
    let detail = format!("{} KiB", bytes >> 10);
    match version(release) < Some(KERNEL_WITH_FREE_RINGS) && bytes < MEMLOCK_BYTES_ADVISED_BEFORE {
        true => check.warn(
            detail + ", which may not suffice for many cores on this kernel",
            "raise it with `ulimit -l unlimited`, or LimitMEMLOCK=infinity in a systemd unit",
        ),
        false => check.ok(detail),
    }
}

fn open_files() -> Finding {
    let check = Check("open files");
    match getrlimit(Resource::Nofile).maximum {
        None => check.ok("unlimited"),
        Some(limit @ OPEN_FILES_ADVISED..) => check.ok(format_args!("up to {limit}")),
        Some(limit) => check.warn(
            format_args!("only {limit} files and connections can be open at once"),
            "raise the hard limit with `ulimit -n`, or LimitNOFILE in a systemd unit",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        assert!(kernel("5.10.0-8-amd64").status == Status::Ok);
        assert!(kernel("6.1").status == Status::Ok);
        assert!(kernel("5.4.0-150-generic").status == Status::Fail);
        assert!(kernel("4.18.0-553.el8_10.x86_64").status == Status::Fail);
        assert!(kernel("custom").status == Status::Warn);
    }
}
