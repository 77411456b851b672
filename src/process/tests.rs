//! Steps in real namespaces, over a filesystem that is one empty directory.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, UNIX_EPOCH};

use fuser::{FileAttr, FileHandle, FileType, INodeNo, ReplyAttr, ReplyEntry, Request, Session, SessionACL};
use rustix::process::{getegid, geteuid, getpid};
use tempfile::TempDir;

use super::*;
use crate::error::{ErrorKind, Result};

/// Looking this up kills the server before it answers.
const FATAL_NAME: &str = "fatal";

struct Empty;

impl fuser::Filesystem for Empty {
    fn lookup(&self, _: &Request, _: INodeNo, name: &std::ffi::OsStr, reply: ReplyEntry) {
        if name == FATAL_NAME {
            crate::sys::signal::send(getpid(), libc::SIGKILL);
        }
        reply.error(fuser::Errno::ENOENT);
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let [atime, mtime, ctime, crtime] = [UNIX_EPOCH; 4];
        let (uid, gid, kind) = (geteuid().as_raw(), getegid().as_raw(), FileType::Directory);
        let (size, blocks, perm, nlink, rdev, flags, blksize) = (0, 0, 0o755, 2, 0, 0, 512);
        let attr = FileAttr {
            ino,
            size,
            blocks,
            atime,
            mtime,
            ctime,
            crtime,
            kind,
            perm,
            nlink,
            uid,
            gid,
            rdev,
            flags,
            blksize,
        };
        reply.attr(&Duration::ZERO, &attr);
    }
}

/// Mounts over `a` and `b`, each of which holds a file named `real`.
struct Mounted {
    namespace: Namespace,
    servers: Vec<JoinHandle<io::Result<()>>>,
    top: TempDir,
}

impl Mounted {
    fn new() -> Self {
        let top = TempDir::new().unwrap();
        let points = ["a", "b"].map(|name| top.path().join(name)).to_vec();
        for point in &points {
            fs::create_dir(point).unwrap();
            fs::write(point.join("real"), "").unwrap();
        }
        // The thread that creates a namespace need not stay.
        let plan = MountPlan { points, source: "empty".into() };
        let (namespace, devices) = thread::spawn(move || Namespace::create(&plan)).join().unwrap().unwrap();
        let serve = |device| {
            let session = Session::from_fd(Empty, device, SessionACL::All, fuser::Config::default()).unwrap();
            thread::spawn(move || session.run())
        };
        Self { namespace, servers: devices.into_iter().map(serve).collect(), top }
    }

    fn launch(&self, argv: &[&str]) -> Launch {
        Launch {
            argv: argv.iter().map(OsString::from).collect(),
            env: vec![("PATH".into(), format!("{}:/usr/bin:/bin", self.top.path().display()).into())],
            cwd: self.top.path().join("a"),
            stdio: [None, None, None],
            timeout: Some(Duration::from_secs(60)),
            foreground: false,
        }
    }

    /// Also returns the step's stdout, whose end shows that nothing holds the pipe any more.
    fn run(&self, launch: Launch, control: &Control) -> Result<(Exit, String)> {
        let (mut reader, writer) = io::pipe().unwrap();
        let exit = self.namespace.run(Launch { stdio: [None, Some(writer.into()), None], ..launch }, control)?;
        let mut output = String::new();
        reader.read_to_string(&mut output).unwrap();
        Ok((exit, output))
    }

    fn sh(&self, script: &str) -> (Exit, String) {
        self.run(self.launch(&["sh", "-ec", script]), &Control::default()).unwrap()
    }

    /// Calls `act` once `script` has printed something.
    fn interrupt(&self, script: &str, control: &Control, act: impl FnOnce() + Send) -> Exit {
        let (mut reader, writer) = io::pipe().unwrap();
        let launch = Launch { stdio: [None, Some(writer.into()), None], ..self.launch(&["sh", "-c", script]) };
        thread::scope(|scope| {
            scope.spawn(|| reader.read_exact(&mut [0]).map(|()| act()));
            self.namespace.run(launch, control).unwrap()
        })
    }
}

/// Repeats the current test in a process of its own, in which this returns `None`.
fn repeat_alone() -> Option<Output> {
    const ALONE: &str = "OVERLAY_RUN_TEST_ALONE";
    if std::env::var_os(ALONE).is_some() {
        return None;
    }
    let scratch = TempDir::new().unwrap();
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", thread::current().name().unwrap()]).env(ALONE, "1").env("TMPDIR", scratch.path());
    // Keeps glibc from recycling fuser's 16 MiB buffers, which it would have to clear each time.
    again.env("MALLOC_MMAP_THRESHOLD_", "1000000");
    let (done, ended) = mpsc::channel();
    thread::spawn(move || done.send(again.output().unwrap()));
    Some(ended.recv_timeout(Duration::from_secs(120)).expect("the process hung"))
}

#[test]
fn a_server_killed_while_waiting_on_its_own_mount_still_dies() {
    if let Some(output) = repeat_alone() {
        return assert_eq!(output.status.signal(), Some(libc::SIGKILL), "{output:?}");
    }
    let mounted = Mounted::new();
    let root = mounted.namespace.open_mount(0).unwrap();
    let _ = fs::metadata(format!("/proc/self/fd/{}/{FATAL_NAME}", root.as_raw_fd()));
}

#[test]
fn each_point_is_covered_for_the_step_alone() {
    let mounted = Mounted::new();
    let script = "test ! -e real; test ! -e ../b/real; grep -c ' - fuse.overlay-run empty ' /proc/self/mountinfo";
    assert_eq!(mounted.sh(script), (Exit::Code(0), "2\n".into()));
    assert!(mounted.top.path().join("a/real").exists());
}

#[test]
fn the_host_reaches_a_mount_by_its_descriptor() {
    let mounted = Mounted::new();
    let root = mounted.namespace.open_mount(1).unwrap();
    let status = fs::metadata(format!("/proc/self/fd/{}/.", root.as_raw_fd())).unwrap();
    assert_eq!(status.modified().unwrap(), UNIX_EPOCH);
    assert!(mounted.namespace.open_mount(2).is_err());
}

#[test]
fn dropping_the_namespace_ends_its_servers() {
    let Mounted { namespace, servers, top: _top } = Mounted::new();
    drop(namespace);
    let (done, ended) = mpsc::channel();
    thread::spawn(move || done.send(servers.into_iter().all(|server| server.join().is_ok())));
    assert_eq!(ended.recv_timeout(Duration::from_secs(60)), Ok(true));
}

#[test]
fn a_death_by_signal_is_told_from_an_exit_status() {
    let mounted = Mounted::new();
    assert_eq!(mounted.sh("exit 137").0, Exit::Code(137));
    for signal in [libc::SIGKILL, libc::SIGPIPE, libc::SIGUSR1, libc::SIGRTMAX()] {
        assert_eq!(mounted.sh(&format!("kill -{signal} $$")).0, Exit::Signal(signal));
    }
}

#[test]
fn a_signal_reaches_the_running_command_and_is_remembered() {
    let (mounted, control) = (Mounted::new(), Control::default());
    let script = "trap 'exit 7' TERM; echo; sleep 600 & wait";
    assert_eq!(mounted.interrupt(script, &control, || control.signal(libc::SIGTERM)), Exit::Code(7));
    assert_eq!(control.received(), Some(libc::SIGTERM));
    assert_eq!(mounted.run(mounted.launch(&["true"]), &control).unwrap().0, Exit::Code(0));
}

#[test]
fn a_signal_between_steps_keeps_the_next_from_starting() {
    let (mounted, control) = (Mounted::new(), Control::default());
    control.signal(libc::SIGHUP);
    assert_eq!(mounted.run(mounted.launch(&["echo"]), &control).unwrap(), (Exit::Signal(libc::SIGHUP), "".into()));
}

#[test]
fn kill_ends_the_running_step_and_every_later_one() {
    let (mounted, control) = (Mounted::new(), Control::default());
    assert_eq!(mounted.interrupt("echo; sleep 600", &control, || control.kill()), Exit::Signal(libc::SIGKILL));
    for _ in 0..2 {
        assert_eq!(mounted.run(mounted.launch(&["echo"]), &control).unwrap(), (Exit::Signal(libc::SIGKILL), "".into()));
    }
}

#[test]
fn the_command_is_found_as_by_execvp() {
    let mounted = Mounted::new();
    mounted.sh("cd ..; echo 'echo \"$1\"' >bare; echo '#!/absent' >orphan; chmod +x bare orphan; : >plain; : >true");
    let run = |name| mounted.run(mounted.launch(&[name, "a b"]), &Control::default()).map_err(|error| error.kind());
    assert_eq!(run("bare"), Ok((Exit::Code(0), "a b\n".into())));
    assert_eq!(run("true"), Ok((Exit::Code(0), "".into())));
    for name in ["absent", "", "./real"] {
        assert_eq!(run(name), Err(ErrorKind::CommandNotFound), "{name}");
    }
    for name in ["plain", "orphan", "../b"] {
        assert_eq!(run(name), Err(ErrorKind::CommandNotRunnable), "{name}");
    }
    assert_eq!(run("a\0b"), Err(ErrorKind::Usage));
}

#[test]
fn a_working_directory_that_the_mount_lacks_stops_the_step() {
    let mounted = Mounted::new();
    let cwd = mounted.top.path().join("a/only-beneath");
    fs::create_dir(&cwd).unwrap();
    let error = mounted.run(Launch { cwd, ..mounted.launch(&["true"]) }, &Control::default()).unwrap_err();
    assert!(error.to_string().contains("only-beneath inside the attempt"), "{error}");
}

#[test]
fn points_that_cannot_be_covered_are_refused() {
    let top = TempDir::new().unwrap();
    fs::create_dir(top.path().join("inner")).unwrap();
    let refusal = |points: &[&Path]| {
        let plan = MountPlan { points: points.iter().map(PathBuf::from).collect(), source: "empty".into() };
        Namespace::create(&plan).err().unwrap().to_string()
    };
    assert!(refusal(&[top.path(), &top.path().join("inner")]).contains("one holds the other"));
    assert!(refusal(&[Path::new("/")]).contains("root directory"));
}

#[test]
fn namespaces_work_side_by_side() {
    thread::scope(|scope| {
        for number in 0..8 {
            scope.spawn(move || {
                for _ in 0..5 {
                    assert_eq!(Mounted::new().sh(&format!("echo {number}")), (Exit::Code(0), format!("{number}\n")));
                }
            });
        }
    });
}

#[test]
fn many_cycles_leak_no_descriptor_thread_or_child() {
    if let Some(output) = repeat_alone() {
        return assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed;"), "{output:?}");
    }
    let count = |dir| fs::read_dir(dir).unwrap().count();
    let (descriptors, threads) = (count("/proc/self/fd"), count("/proc/self/task"));
    for cycle in 0..500 {
        let mounted = Mounted::new();
        let result = mounted.run(mounted.launch(&[["true", "absent"][cycle % 2]]), &Control::default());
        assert_eq!(result.is_ok(), cycle % 2 == 0);
        drop(mounted.namespace);
        mounted.servers.into_iter().for_each(|server| drop(server.join().unwrap()));
    }
    assert_eq!(count("/proc/self/fd"), descriptors);
    // The last cycle's three threads may be listed for a moment after they have been joined.
    assert!(count("/proc/self/task") <= threads + 3);
    assert_eq!(crate::sys::fork::wait_any(libc::WNOHANG), Err(nix::Error::ECHILD));
}
