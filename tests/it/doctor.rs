//! `doctor`: each check passes on a sound host, and fails with its remedy on one that lacks the feature.

use std::collections::BTreeMap;
use std::process::Command;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde_json::Value;

use crate::support::hosts::{can_confine, can_run_elsewhere, confined, each_user_elsewhere, keep_mounts_private};
use crate::support::{Outcome, Run, Scratch, each_user};

const DOCTOR: &str = r#""$OVERLAY_RUN" doctor --json"#;

/// The findings of a `doctor --json`, which are checked for what holds of them all.
struct Findings(Vec<Value>);

impl Findings {
    #[track_caller]
    fn of(outcome: Outcome) -> Self {
        let all: Value = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome}"));
        let findings = all["findings"].as_array().unwrap().clone();
        let is_ready = findings.iter().all(|finding| finding["status"] != "failed");
        assert_eq!((&all["version"], &all["ready"]), (&1.into(), &is_ready.into()));
        for finding in &findings {
            assert_eq!(
                finding["hint"].as_str().is_some_and(|hint| !hint.is_empty()),
                finding["status"] != "ok",
                "{finding}"
            );
        }
        outcome.exits(if is_ready { 0 } else { 125 });
        Self(findings)
    }

    /// Asserts that `check` has this status, and `words` in its message or remedy.
    #[track_caller]
    fn has(&self, check: &str, status: &str, words: &str) -> &Self {
        let found: Vec<_> = self.0.iter().filter(|finding| finding["check"] == check).collect();
        let fits = |finding: &&Value| finding["status"] == status && finding.to_string().contains(words);
        assert!(found.iter().any(fits), "{check} is not {status} with {words:?}: {found:?}");
        self
    }
}

fn each_host(test: impl FnOnce(&Scratch)) {
    keep_mounts_private();
    each_user(|scratch| {
        if can_confine() {
            test(scratch);
        }
    });
}

#[track_caller]
fn after(scratch: &Scratch, breakage: &str) -> Findings {
    Findings::of(confined(scratch, &format!("{breakage} {DOCTOR}")).run())
}

/// Runs `command` from a thread on which the system call `call` fails with `errno`.
fn lacking(call: i64, errno: i32, mut command: Command) -> Findings {
    let (rules, arch) = (BTreeMap::from([(call, Vec::new())]), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(errno as u32), arch).unwrap();
    let run = move || {
        seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
        command.run()
    };
    Findings::of(std::thread::spawn(run).join().unwrap())
}

#[test]
fn a_sound_host_passes_and_nothing_is_touched() {
    each_user_elsewhere(|scratch| {
        scratch.sh("git init -q; echo >file");
        let before = scratch.exact_snapshot();
        let found = Findings::of(scratch.overlay(&["doctor", "--json"]).run());
        let checks = "kernel dev-fuse user-namespaces mount proc sandbox landlock elsewhere exchange reflink \
            state-directory inotify git-config";
        assert!(found.0.iter().map(|finding| &finding["check"]).eq(checks.split(' ')));
        // Those two depend on the disk and on the machine's settings.
        for check in checks.split(' ').filter(|check| !matches!(*check, "reflink" | "inotify")) {
            found.has(check, "ok", "");
        }
        let can_clone = scratch.command("sh").args(["-c", "echo >$OUT/a; cp --reflink=always $OUT/a $OUT/b"]).run();
        found.has("reflink", if can_clone.status.success() { "ok" } else { "warning" }, "");

        assert!(scratch.overlay(&["doctor"]).run().succeeds().stdout.contains("ok       mount "));
        assert!(!scratch.overlay(&["doctor", "-q"]).run().succeeds().stdout.contains("ok   "));
        scratch.exact_snapshot().assert_same(&before);
        assert_eq!(scratch.sh("ls -A $TMPDIR"), "");
    });
}

#[test]
fn a_missing_device_names_the_flags_for_containers() {
    each_host(|scratch| {
        after(scratch, "mount -t tmpfs x /dev; : >/dev/null;")
            .has("dev-fuse", "failed", "--device /dev/fuse --cap-add SYS_ADMIN")
            .has("mount", "failed", "runArgs")
            .has("proc", "warning", "not tried");
    });
}

#[test]
fn missing_user_namespaces_fail_only_a_user_who_needs_them() {
    each_host(|scratch| {
        let off = "echo 0 >/proc/sys/user/max_user_namespaces;";
        after(scratch, off).has("user-namespaces", "warning", "max_user_namespaces").has("mount", "ok", "");
        after(scratch, &format!("{off} setpriv --bounding-set -sys_admin"))
            .has("user-namespaces", "failed", "--apparmor-profile")
            .has("mount", "failed", "--elsewhere");
    });
}

#[test]
fn a_masked_proc_is_a_warning() {
    each_host(|scratch| {
        after(scratch, "mount --bind /dev/null /proc/uptime; setpriv --bounding-set -sys_admin")
            .has("mount", "ok", "")
            .has("proc", "warning", "systempaths=unconfined")
            .has("sandbox", "warning", "systempaths=unconfined");
    });
}

#[test]
fn a_state_directory_on_another_mount_is_a_warning_and_one_that_cannot_be_made_a_failure() {
    each_host(|scratch| {
        let apart = r#"mkdir "$OVERLAY_RUN_STATE_DIR"; mount -t tmpfs -o mode=700 x "$OVERLAY_RUN_STATE_DIR";"#;
        after(scratch, apart).has("state-directory", "warning", "OVERLAY_RUN_STATE_DIR");
        after(scratch, ": >$OUT/file; OVERLAY_RUN_STATE_DIR=$OUT/file/state").has("state-directory", "failed", "");
    });
}

#[test]
fn a_tree_on_a_filesystem_of_its_own_is_tried_there_and_left_empty() {
    each_host(|scratch| {
        let script = format!(r#"mount -t tmpfs x "$TREE"; cd "$TREE"; {DOCTOR}; test -z "$(ls -A)""#);
        Findings::of(confined(scratch, &script).run()).has("exchange", "ok", "").has("reflink", "warning", "Btrfs");
        after(scratch, r#"mount -t tmpfs -r x "$TREE"; cd "$TREE";"#).has("exchange", "warning", "Read-only");
    });
}

#[test]
fn low_inotify_limits_name_their_sysctl() {
    each_host(|scratch| {
        for (limit, value, sysctl) in
            [("instances", 0, "max_user_instances"), ("watches", 0, "max_user_watches"), ("watches", 99, "only 99")]
        {
            after(scratch, &format!("echo {value} >/proc/sys/user/max_inotify_{limit};"))
                .has("inotify", "warning", sysctl)
                .has("mount", "ok", "");
        }
    });
}

#[test]
fn missing_system_calls_are_named() {
    each_host(|scratch| {
        let doctor = |options: &[&str]| scratch.overlay(&[&["doctor", "--json"], options].concat());
        lacking(libc::SYS_openat2, libc::ENOSYS, doctor(&[])).has("kernel", "failed", "Linux 5.8");
        lacking(libc::SYS_renameat2, libc::EINVAL, doctor(&[])).has("exchange", "warning", "cannot exchange");
        let landlock = libc::SYS_landlock_create_ruleset;
        lacking(landlock, libc::EOPNOTSUPP, doctor(&[])).has("landlock", "warning", "lsm=").has("mount", "ok", "");
        lacking(landlock, libc::ENOSYS, doctor(&["--elsewhere"])).has("landlock", "failed", "Linux 6.2").has(
            "elsewhere",
            "failed",
            "needs Landlock",
        );
    });
}

#[test]
fn a_missing_fusermount3_names_its_package() {
    each_host(|scratch| {
        if can_run_elsewhere() {
            let hide = r#"for dir in $(echo $PATH | tr : ' ') /usr/bin; do
                ! test -f $dir/fusermount3 || mount --bind /dev/null $dir/fusermount3; done;"#;
            after(scratch, hide).has("elsewhere", "warning", "`fuse3`").has("mount", "ok", "");
        }
    });
}

#[test]
fn each_remedy_for_a_leaked_git_dir_repairs_the_config() {
    keep_mounts_private();
    each_user(|scratch| {
        scratch.sh("git init -q; echo >file; git add file
            cd $OUT; export GIT_DIR=$TREE/.git; git init -q --bare; git config user.email test@example.com");
        let doctor = || Findings::of(scratch.overlay(&["doctor", "--json"]).run());
        let found = doctor();
        found.has("git-config", "warning", "core.bare").has("git-config", "warning", "test@example.com");
        for finding in found.0.iter().filter(|finding| finding["check"] == "git-config") {
            scratch.sh(finding["hint"].as_str().unwrap().split('`').nth(1).unwrap());
        }
        doctor().has("git-config", "ok", "");
        assert_eq!(scratch.sh("git status --short"), "A  file\n");
    });
}

#[test]
fn the_apparmor_profile_names_the_running_program_or_is_refused() {
    let scratch = Scratch::new();
    let profile = |name: &str| {
        let script = r#"ln "$OVERLAY_RUN" "$1" 2>/dev/null || cp "$OVERLAY_RUN" "$1"; "$1" doctor --apparmor-profile"#;
        scratch.command("sh").args(["-ec", script, "sh"]).arg(scratch.out.join(name)).run()
    };
    let expected =
        format!("profile overlay-run \"{}/my copy\" flags=(unconfined) {{\n  userns,", scratch.out.display());
    assert!(profile("my copy").succeeds().stdout.contains(&expected));
    profile("any*").exits(125).says("special characters");
}
