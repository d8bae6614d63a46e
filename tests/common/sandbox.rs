//! Takes things away from a child process, the way a container or a strict host does.
//! Each works the same for root and for other users.

#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter,
};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set, set_no_new_privs};

pub fn limit(command: &mut Command, resource: Resource, soft: u64, hard: u64) {
    let (current, maximum) = (Some(soft), Some(hard));
    let apply = move || Ok(setrlimit(resource, Rlimit { current, maximum })?);
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(apply) };
}

pub fn obey_file_permissions(command: &mut Command) {
    let apply = || {
        // This fails for other users than root, who obey them anyway.
        let _ = remove_capability_from_bounding_set(CapabilitySet::DAC_OVERRIDE);
        Ok(())
    };
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(apply) };
}

pub const IO_URING_CALLS: [libc::c_long; 3] = [
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

pub fn block_io_uring(command: &mut Command) {
    for call in IO_URING_CALLS {
        block(command, call);
    }
}

/// Fails a system call with EPERM, as Docker's default profile does.
pub fn block(command: &mut Command, call: libc::c_long) {
    fail(command, call, libc::EPERM);
}

pub fn fail(command: &mut Command, call: libc::c_long, errno: i32) {
    let program = vec![
        load(offset_of!(seccomp_data, nr)),
        unless(BPF_JEQ, call as u32, 1),
        fail_with(errno),
    ];
    install(command, program);
}

/// Fails an `openat` that has O_DIRECT with EINVAL, as a filesystem without it does.
pub fn refuse_o_direct(command: &mut Command) {
    let flags_low_word = 2 * size_of::<u64>() + if cfg!(target_endian = "big") { 4 } else { 0 };
    let program = vec![
        load(offset_of!(seccomp_data, nr)),
        unless(BPF_JEQ, libc::SYS_openat as u32, 3),
        load(offset_of!(seccomp_data, args) + flags_low_word),
        unless(BPF_JSET, libc::O_DIRECT as u32, 1),
        fail_with(libc::EINVAL),
    ];
    install(command, program);
}

fn install(command: &mut Command, mut program: Vec<sock_filter>) {
    program.push(instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let apply = move || {
        set_no_new_privs(true)?;
        let filter = libc::sock_fprog {
            len: program.len() as u16,
            filter: program.as_mut_ptr(),
        };
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: `filter` describes `program`, which outlives the call; the kernel copies it.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe { command.pre_exec(apply) };
}

fn load(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0)
}

fn unless(test: u32, value: u32, skip: u8) -> sock_filter {
    instruction(BPF_JMP | test, value, skip)
}

fn fail_with(errno: i32) -> sock_filter {
    instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0)
}

fn instruction(code: u32, k: u32, jf: u8) -> sock_filter {
    let code = code as u16;
    sock_filter { code, jt: 0, jf, k }
}
