//! The seccomp filter. It denies system calls that bypass the namespaces, or that would give a step capabilities again.
//!
//! These fail with `EPERM`, and all others are allowed. A call for another architecture kills its process.

use std::collections::BTreeMap;

use libc::c_long;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use crate::error::{Context, Result};

const REFUSED: &[c_long] = &[
    // The keyring belongs to the user, whatever the namespace.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    // Loading code into the kernel, or inspecting it.
    libc::SYS_bpf,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    libc::SYS_perf_event_open,
    libc::SYS_syslog,
    libc::SYS_userfaultfd,
    // io_uring's operations bypass seccomp.
    libc::SYS_io_uring_setup,
    // Changing mounts, or bypassing them.
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_mount_setattr,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_setns,
    libc::SYS_open_by_handle_at,
];

/// Marks the calls of x86-64's x32 ABI, which are the same calls under other numbers.
const X32: u32 = 0x4000_0000;
const PIDFD_SIGNAL_PROCESS_GROUP: u64 = 4;

/// Compiles the filter. Unless Landlock already scopes signals, it also denies signals to the caller's process group,
/// if that may be the host's.
pub fn compile(signals_are_scoped: bool, may_share_group: bool) -> Result<BpfProgram> {
    let eperm_rules =
        eperm_rules(signals_are_scoped, may_share_group).context(|| "cannot build the sandbox's seccomp filter")?;
    Ok(enosys_prelude().into_iter().chain(eperm_rules).collect())
}

fn eperm_rules(signals_are_scoped: bool, may_share_group: bool) -> Result<BpfProgram, BackendError> {
    // The kernel ignores the upper half of each of these arguments, so the filter must too.
    let when = |argument, test, value| {
        SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?])
    };
    let equals = |argument, value| when(argument, SeccompCmpOp::Eq, value);
    let has = |argument, flag| when(argument, SeccompCmpOp::MaskedEq(flag), flag);
    let is = |argument, value| SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
    let own_group = SeccompRule::new(vec![is(0, libc::PRIO_PGRP as u64)?, is(1, 0)?])?;
    let new_users = libc::CLONE_NEWUSER as u64;
    let terminal = [libc::TIOCSTI, libc::TIOCLINUX, libc::TIOCSETD].map(|request| equals(1, request as _));
    let mut rules: BTreeMap<_, _> = REFUSED.iter().map(|&call| (call, Vec::new())).collect();
    rules.extend([
        (libc::SYS_ioctl, terminal.into_iter().collect::<Result<_, _>>()?),
        (libc::SYS_clone, vec![has(0, new_users)?]),
        (libc::SYS_unshare, vec![has(0, new_users)?]),
        // The caller's process group may be the host's.
        (libc::SYS_setpriority, vec![own_group]),
        // Network namespaces do not isolate vsock, which leads from a virtual machine to its host.
        (libc::SYS_socket, vec![equals(0, libc::AF_VSOCK as u64)?]),
    ]);
    if !signals_are_scoped {
        rules.extend(may_share_group.then_some((libc::SYS_kill, vec![equals(0, 0)?])));
        rules.insert(libc::SYS_pidfd_send_signal, vec![has(3, PIDFD_SIGNAL_PROCESS_GROUP)?]);
    }
    let rules = rules.into_iter().map(|(call, rules)| (call as _, rules)).collect();
    let refuse = SeccompAction::Errno(libc::EPERM as u32);
    SeccompFilter::new(rules, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?.try_into()
}

/// Instructions that make x32 calls and `clone3` fail with `ENOSYS`. A filter cannot read the flags of `clone3`, and on
/// `ENOSYS` programs fall back to `clone`.
fn enosys_prelude() -> [sock_filter; 4] {
    let instruction = |code: u32, k, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    [
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, X32, 1, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_clone3 as u32, 0, 1),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
    ]
}
