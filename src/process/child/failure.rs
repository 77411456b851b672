//! The stages at which setting up can fail, and the cause and remedy that the user is given for each.

use std::io;
use std::path::Path;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind};

const DOCKER: &str = "in Docker, run the container with `--device /dev/fuse --cap-add SYS_ADMIN --security-opt \
    apparmor=unconfined`; a dev container takes these in `runArgs`";
const PROFILE: &str = "install the profile that `overlay-run doctor --apparmor-profile` prints";
const ELSEWHERE: &str =
    "or add `--elsewhere`, which needs no namespace: it runs the command in a mount at another path";
const OUTER_FILTER: &str = "check whether a container or another sandbox around this one forbids it";
const APPARMOR_SWITCH: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Fork,
    UserNamespace,
    MountNamespace,
    MapIds,
    Propagation,
    Device,
    Mount,
    Fusermount,
    ProtectTree,
    Handover,
    Join,
    Supervise,
    Descriptors,
    Privileges,
    NewRoot,
    /// Carries the index of one of the sandbox's mounts.
    SandboxMount(usize),
    Isolate,
    Network,
    Proc,
    ProcessLimit,
    Landlock,
    Seccomp,
    WorkingDirectory,
    FindCommand,
    FindInterpreter,
    Exec,
}

/// A stage and an errno: an error that a forked process can report without allocating.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub stage: Stage,
    errno: i32,
}

/// Names the stage at which a system call failed.
pub trait At<T> {
    fn at(self, stage: Stage) -> Result<T, Failure>;
}

impl<T> At<T> for nix::Result<T> {
    fn at(self, stage: Stage) -> Result<T, Failure> {
        self.map_err(|errno| Failure::new(stage, errno))
    }
}

impl<T> At<T> for rustix::io::Result<T> {
    fn at(self, stage: Stage) -> Result<T, Failure> {
        self.map_err(|errno| Failure { stage, errno: errno.raw_os_error() })
    }
}

impl Failure {
    pub fn new(stage: Stage, errno: Errno) -> Self {
        Self { stage, errno: errno as i32 }
    }

    /// Turns this into an error with a message and a hint. `subject` is the mount point, the working directory or the
    /// command, as the stage requires.
    pub fn explain(self, subject: &Path) -> Error {
        let error = self.describe(subject);
        // At this stage the errno is a placeholder: the program explains itself in its output.
        if self.stage == Stage::Fusermount {
            error
        } else {
            error.with_source(io::Error::from_raw_os_error(self.errno))
        }
    }

    fn describe(self, subject: &Path) -> Error {
        let (name, cause) = (subject.display(), io::Error::from_raw_os_error(self.errno));
        let failed = |doing: &str| Error::failed(format!("cannot {doing}: {cause}"));
        let not_runnable = |why: &str| Error::new(ErrorKind::CommandNotRunnable, format!("cannot run `{name}`: {why}"));
        match (self.stage, Errno::from_raw(self.errno)) {
            (Stage::Fork, _) | (Stage::UserNamespace | Stage::MountNamespace, Errno::EAGAIN | Errno::ENOMEM) => {
                failed("start a process").with_hint("check free memory and the limit on processes (`ulimit -u`)")
            }
            (_, Errno::EMFILE) => failed("open a descriptor").with_hint("raise the limit on open files (`ulimit -n`)"),
            (Stage::UserNamespace, Errno::ENOSPC) => {
                Error::failed("cannot create a user namespace: they are switched off, or their limit is reached")
                    .with_hint(allow_or_do_without(
                        "raise the sysctls `user.max_user_namespaces` and `user.max_mnt_namespaces`",
                    ))
            }
            (Stage::UserNamespace, _) => failed("create a user namespace").with_hint(namespace_remedy()),
            (Stage::MountNamespace, _) => failed("create a mount namespace")
                .with_hint(format!("raise the sysctl `user.max_mnt_namespaces`\n{ELSEWHERE}")),
            (Stage::MapIds | Stage::Handover | Stage::Supervise, Errno::ENOENT) => {
                failed("use /proc").with_hint("mount /proc for this PID namespace: `mount -t proc proc /proc`")
            }
            (Stage::MapIds, _) => failed("map your ids into a user namespace").with_hint(namespace_remedy()),
            (Stage::Propagation, Errno::EINVAL) => failed("make the mounts private")
                .with_hint("in a chroot, bind-mount its directory onto itself before entering it"),
            (Stage::Propagation, _) => failed("make the mounts private").with_hint(namespace_remedy()),
            (Stage::Device, Errno::EACCES) => failed("open /dev/fuse")
                .with_hint("let every user open it, as most systems do: `sudo chmod 666 /dev/fuse`"),
            (Stage::Device, _) => {
                failed("open /dev/fuse").with_hint(format!("load the driver with `sudo modprobe fuse`; {DOCKER}"))
            }
            (Stage::Mount, Errno::EPERM | Errno::EACCES) => {
                failed(&format!("mount over {name}")).with_hint(namespace_remedy())
            }
            (Stage::Mount, _) => failed(&format!("mount over {name}"))
                .with_hint("check that it is a directory and that /dev/fuse is the FUSE device (character 10, 229)"),
            (Stage::Fusermount, _) => {
                Error::failed(format!("cannot mount at {name} through fusermount3")).with_hint(format!(
                    "it must be setuid root, and cannot work under `no_new_privs` or inside another attempt\n{DOCKER}"
                ))
            }
            (Stage::ProtectTree, _) => {
                failed("enforce the Landlock rules that protect the real tree").with_hint(OUTER_FILTER)
            }
            (Stage::Handover, _) => failed("take over the mount"),
            (Stage::Join, _) => failed("enter the attempt's namespaces").with_hint(namespace_remedy()),
            (Stage::Supervise, _) => failed("watch over the command's processes"),
            (Stage::Descriptors, _) => failed("pass descriptors to the command"),
            (Stage::Privileges, _) => failed("drop the namespace's privileges").with_hint(OUTER_FILTER),
            (Stage::NewRoot | Stage::SandboxMount(_), Errno::ENOSYS) => {
                failed("build the sandbox's root directory").with_hint("the sandbox needs Linux 5.12 or later")
            }
            (Stage::NewRoot, _) => failed("build the sandbox's root directory")
                .with_hint(format!("the sandbox cannot be used in a chroot or an initramfs; {DOCKER}")),
            (Stage::SandboxMount(_), _) => failed(&format!("mount {name} in the sandbox"))
                .with_hint("check that you can reach it, or leave it out of PATH, `--read` and `--write`"),
            (Stage::Isolate, _) => failed("give the sandbox its PID, IPC and UTS namespaces")
                .with_hint("check the sysctls `user.max_*_namespaces`, and that no seccomp filter forbids them"),
            (Stage::Network, _) => failed("give the sandbox a private network")
                .with_hint("check the sysctl `user.max_net_namespaces`, or share the host's network with `--net`"),
            (Stage::Proc, _) => failed("give the sandbox a private /proc")
                .with_hint("no part of /proc may be masked; in Docker, add `--security-opt systempaths=unconfined`"),
            (Stage::ProcessLimit, _) => failed("limit the sandbox's processes").with_hint(OUTER_FILTER),
            (Stage::Landlock, _) => failed("enforce the sandbox's Landlock rules").with_hint(OUTER_FILTER),
            (Stage::Seccomp, _) => failed("install the sandbox's seccomp filter")
                .with_hint("the kernel needs CONFIG_SECCOMP_FILTER, and no outer filter may forbid another"),
            (Stage::WorkingDirectory, _) => failed(&format!("enter {name} inside the attempt"))
                .with_hint("start from a directory that you can reach by its path, and that no step removes"),
            (Stage::FindCommand, _) => Error::new(ErrorKind::CommandNotFound, format!("command not found: {name}"))
                .with_hint("check its spelling and PATH; shell syntax needs a shell, as in `sh -c '...'`"),
            (Stage::FindInterpreter, _) => not_runnable("its interpreter does not exist")
                .with_hint("check its `#!` line, which must not end in a carriage return, or its dynamic loader"),
            (Stage::Exec, Errno::EACCES) => not_runnable(&cause.to_string())
                .with_hint("it must be a file with execute permission (`chmod +x`), on a mount without `noexec`"),
            (Stage::Exec, _) => not_runnable(&cause.to_string()),
        }
    }
}

fn namespace_remedy() -> String {
    remedy_where(std::fs::read(APPARMOR_SWITCH).is_ok_and(|value| value.starts_with(b"1")))
}

fn remedy_where(apparmor_restricts: bool) -> String {
    if apparmor_restricts {
        return format!("AppArmor restricts user namespaces here; {PROFILE}\n{ELSEWHERE}");
    }
    allow_or_do_without(&format!(
        "allow user namespaces (`sudo sysctl kernel.unprivileged_userns_clone=1` where that exists); {DOCKER}"
    ))
}

fn allow_or_do_without(remedy: &str) -> String {
    format!("{remedy}\nwhere AppArmor restricts them, {PROFILE}\n{ELSEWHERE}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_host_is_offered_both_remedies_whether_or_not_apparmor_shows_itself() {
        for remedy in [true, false].map(super::remedy_where) {
            assert!(remedy.contains("doctor --apparmor-profile") && remedy.contains("--elsewhere"), "{remedy}");
        }
    }
}
