//! An attempt as its server holds it: mounted, with commands that come and go in other processes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::attempt::tree::Tree;
use crate::attempt::work::{LiveSettings, Protection, Work};
use crate::attempt::{Attempt, AttemptOptions, Ending, mtimes};
use crate::error::{Context, Error, Result};
use crate::git::{Baseline, Patterns};
use crate::mount::{Checkpointer, Marks, Mounted, StepGuards};
use crate::process::Exit;
use crate::report::{Outcome, Report, StepRecord};
use crate::socket::{Attached, ClientId, Listener, Reply, Request};
use crate::store::{LIVE_SOCKET, MarkKind, Name};
use crate::sys::stat::Time;

/// The trash gets the states from before this many of the latest returns. Each costs a link to every content file.
const RETURNS_IN_TRASH: usize = 3;
/// How many refused hosts the client of a command is told of.
const NAMED_HOSTS: usize = 20;

pub struct HostOptions {
    pub attempt: AttemptOptions,
    pub mount: Option<PathBuf>,
    pub protection: Protection,
    /// Fail unless the attempt was kept.
    pub must_exist: bool,
}

pub struct Host {
    // Fields drop in order, and the mounts are in `attempt`.
    checkpointer: Checkpointer,
    /// Held while a command is attached.
    guards: Option<StepGuards>,
    attempt: Attempt,
    /// For each number that this server can return to at once: its savepoint, and how many steps had run.
    savepoints: BTreeMap<usize, (Marks, usize)>,
    /// The id to which changes are credited now.
    credited: String,
    /// A return may have dropped the changes that the recorded preconditions are for.
    has_returned: bool,
    /// How many marks of damage there were when a client was last told of a fault, or after a later return.
    damage_told: Option<usize>,
}

impl Host {
    /// Mounts a new or kept attempt, and opens its socket.
    pub fn start(tree: &Tree, options: HostOptions) -> Result<(Self, Listener)> {
        let HostOptions { attempt: mut options, mount, protection, must_exist } = options;
        Patterns::new(&protection.globs)?;
        // Until it is live, a failure must leave nothing behind.
        (options.no_trash, options.keep_if_interrupted) = (true, true);
        let mut attempt = if must_exist { tree.open(&options)? } else { tree.begin(&options)? };
        attempt.go_live(mount, protection)?;
        let folder = attempt.attempt_lock.folder().to_owned();
        let listener = attempt.mount()?.listen(&folder, LIVE_SOCKET).context(|| "cannot open the attempt's socket")?;
        let (checkpointer, steps) = (attempt.checkpointer()?, attempt.work.history.steps.len());
        // This starts the helper while the server is small.
        checkpointer.sync();
        attempt.mount()?.entrance()?;
        let mut savepoints = BTreeMap::new();
        if let Ok(last) = attempt.attempt_lock.appender().find(None)?
            && checkpointer.find(last.number).is_ok_and(|numbered| numbered == last)
        {
            savepoints.insert(last.number, (attempt.mount()?.mark(), steps));
        }
        attempt.options.no_trash = false;
        let (guards, credited, has_returned, damage_told) = Default::default();
        let mut host = Self { checkpointer, guards, attempt, savepoints, credited, has_returned, damage_told };
        // An editor may write before any command does.
        host.credit_to("exec")?;
        Ok((host, listener))
    }

    pub fn name(&self) -> &Name {
        self.attempt.attempt_lock.name()
    }

    pub fn folder(&self) -> &Path {
        self.attempt.attempt_lock.folder()
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.attempt.notes)
    }

    /// The commands that are attached.
    pub fn attached(&self) -> impl Iterator<Item = (ClientId, &StepRecord)> {
        self.attempt.live.iter().flat_map(|live| &live.attached).map(|(client, (step, _))| (*client, step))
    }

    /// Fails if the mounts no longer work.
    pub fn check_served(&self) -> Result<()> {
        self.attempt.mounted.as_ref().map_or(Ok(()), Mounted::check_served)
    }

    /// Prepares for a command that `client` is about to run. Returns what it needs for that. `has_processes` says
    /// whether any process of an earlier command is left.
    pub fn attach(
        &mut self,
        client: ClientId,
        id: &str,
        command: &[String],
        has_processes: bool,
    ) -> Result<(Attached, Vec<BorrowedFd<'_>>)> {
        if self.guards.is_none() {
            self.follow_git()?;
            let has_editor = self.attempt.live.as_ref().is_some_and(|live| live.mount.is_some());
            let mounted = self.attempt.mount()?;
            mounted.catch_up();
            mounted.forget_outdated_reads(has_processes || has_editor);
            self.guards = Some(mounted.guard_step());
        } else {
            self.attempt.mount()?.catch_up();
        }
        self.credit_to(id)?;
        let argv = Vec::from_iter(command.iter().map(OsString::from));
        let killed = StepRecord::new(id.into(), &argv, 1, Exit::Signal(libc::SIGKILL), Duration::ZERO);
        self.attempt.live.get_or_insert_default().attached.insert(client, (killed, Time::now()));
        self.log_notes(false)?;
        let AttemptOptions { sandbox, keep_git_env, .. } = self.attempt.options.clone();
        let mounted = self.attempt.mount()?;
        let variables = mounted.variables();
        let (entrance, descriptors) = mounted.entrance()?;
        Ok((Attached { entrance, sandbox: sandbox.map(|sandbox| sandbox.env), keep_git_env, variables }, descriptors))
    }

    /// Records how the command of `client` ended, and logs its changes. Returns the warnings for that client.
    pub fn detach(&mut self, client: ClientId, exit: Option<Exit>) -> Result<Vec<String>> {
        let attached = &mut self.attempt.live.get_or_insert_default().attached;
        let Some((step, started)) = attached.remove(&client) else { return Ok(Vec::new()) };
        if attached.is_empty() {
            self.guards = None;
        }
        let argv = Vec::from_iter(step.command.iter().map(OsString::from));
        let took = SystemTime::from(started).elapsed().unwrap_or_default();
        self.attempt.work.history.steps.extend(exit.map(|exit| StepRecord::new(step.id, &argv, 1, exit, took)));
        let refused = self.attempt.count_traffic().into_iter().filter(|traffic| !traffic.allowed);
        let refused = refused.take(NAMED_HOSTS).map(|traffic| format!("refused {}", traffic.explanation()));
        self.log_notes(true)?;
        let damage = self.attempt.mount()?.damage_count();
        let fault = self.attempt.check().err().filter(|_| self.damage_told.replace(damage) < Some(damage));
        let name = self.name();
        let fault = fault.map(|fault| format!("{fault}; `overlay-run status {name}` names the damaged paths"));
        Ok(fault.into_iter().chain(refused).collect())
    }

    pub fn checkpoint(&mut self, label: Option<String>) -> Result<usize> {
        let (steps, mut marks) = (self.attempt.work.history.steps.len(), None);
        let mounted = self.attempt.mount()?;
        let number = self.checkpointer.mark(MarkKind::Checkpoint(label), || marks = Some(mounted.mark()))?.number;
        self.savepoints.extend(marks.map(|marks| (number, (marks, steps))));
        Ok(number)
    }

    /// Answers a request that an ordinary run would answer in the same way.
    pub fn answer(&self, request: Request) -> Result<Reply> {
        self.checkpointer.answer(request)
    }

    /// Fails if there is no run or checkpoint `number`.
    pub fn check_number(&self, number: usize) -> Result<()> {
        self.checkpointer.find(number).map(drop)
    }

    /// Returns to the run or checkpoint `number`, and withdraws the later ones.
    pub fn return_to(&mut self, number: usize, no_trash: bool) -> Result<()> {
        // This also has the kernel pass on its dirty pages, which must not arrive after the return.
        self.checkpointer.flush()?;
        let (marks, steps) = match self.savepoints.get(&number).cloned() {
            Some((marks, steps)) => {
                self.save_for_trash(number, no_trash)?;
                (self.return_to_savepoint(&marks, steps)?, steps)
            }
            None => {
                let then = self.read_logged(number)?;
                self.save_for_trash(number, no_trash)?;
                self.return_to_logged(then)?
            }
        };
        self.savepoints.entry(number).or_insert((marks, steps));
        self.attempt.work.history.steps.truncate(steps);
        self.savepoints.split_off(&(number + 1));
        let damage = self.attempt.mount()?.damage_count();
        (self.has_returned, self.damage_told) = (true, self.damage_told.map(|_| damage));
        self.log_notes(false)?;
        self.checkpointer.mark(MarkKind::Return(number), || {}).map(drop)
    }

    /// Logs that the trash is to get the present state. A kill must find that in the log once the state is gone.
    fn save_for_trash(&mut self, returning_to: usize, no_trash: bool) -> Result<()> {
        if no_trash || !self.checkpointer.has_gone_on_since(returning_to) {
            return Ok(());
        }
        let discarded = self.checkpointer.mark(MarkKind::Snapshot, || {})?;
        let returned = &mut self.attempt.live.get_or_insert_default().returned;
        returned.push(discarded);
        returned.drain(..returned.len().saturating_sub(RETURNS_IN_TRASH));
        self.log_notes(false)
    }

    fn return_to_savepoint(&mut self, marks: &Marks, steps: usize) -> Result<Marks> {
        let marks = self.attempt.mount()?.return_in_use(marks, None)?;
        let Attempt { tree, work, mounted, .. } = &self.attempt;
        if let Some(mount) = mounted.as_ref().and_then(Mounted::of_tree) {
            mtimes::after_return(tree, &work.history.periods, mount, steps > 0);
        }
        Ok(marks)
    }

    fn read_logged(&self, number: usize) -> Result<Work> {
        let Attempt { tree, attempt_lock, work, .. } = &self.attempt;
        let missing = || Error::failed(format!("cannot find number {number} in the attempt's log"));
        let (mut then, _) = tree.as_if_kept(attempt_lock.load_run(number)?.ok_or_else(missing)?, attempt_lock)?;
        mtimes::before_rewind(tree, &work.history.periods, &mut then.changes, attempt_lock, number);
        Ok(then)
    }

    /// Rebuilds the layers, for a state from before this server began.
    fn return_to_logged(&mut self, then: Work) -> Result<(Marks, usize)> {
        let missing = || Error::failed("cannot return that far while the attempt is live");
        let start = self.attempt.mount()?.start().ok_or_else(missing)?;
        self.savepoints.clear();
        let marks = self.attempt.mount()?.return_in_use(&start, Some(&then.changes))?;
        (self.attempt.work.git, self.attempt.work.history.recorded) = (then.git, then.history.recorded);
        self.attempt.log_baseline()?;
        Ok((marks, then.history.steps.len()))
    }

    /// Puts the states that returns have discarded in the trash.
    pub fn fill_trash(&mut self) -> Result<()> {
        while let Some(&marked) = self.attempt.live.as_ref().and_then(|live| live.returned.first()) {
            self.attempt.tree.trash_state(&self.attempt.attempt_lock, marked, |to| self.checkpointer.share_home(to))?;
            self.attempt.live.get_or_insert_default().returned.remove(0);
            self.log_notes(true)?;
        }
        Ok(())
    }

    /// Keeps the attempt. The commands must have been told to end.
    pub fn stop(mut self) -> Report {
        self.guards = None;
        self.attempt.mounted.iter_mut().for_each(Mounted::end_shared_sandbox);
        self.checkpointer.sync();
        self.attempt.mounted.iter().for_each(Mounted::shut);
        let failure = self.fill_trash().err();
        let Self { checkpointer, mut attempt, .. } = self;
        drop(checkpointer);
        attempt.notes.extend(failure.map(|error| error.to_string()));
        attempt.work_is_stale = true;
        attempt.count_traffic();
        attempt.end(Ending::Keep)
    }

    /// A new step would make the layers hold the version that each file has now, so one begins only for a new id.
    fn credit_to(&mut self, id: &str) -> Result<()> {
        if self.credited != id {
            self.attempt.mount()?.begin_step(id);
            self.credited = id.into();
        }
        Ok(())
    }

    /// If git has moved on outside, later commands build on the repository as it is now, as a new run would.
    fn follow_git(&mut self) -> Result<()> {
        let now = Baseline::take(&self.attempt.tree.layout);
        let has_old_conditions = std::mem::take(&mut self.has_returned) && !self.attempt.work.git.is_empty();
        if has_old_conditions || !now.save().is_same_state(&self.attempt.baseline.save()) {
            self.attempt.work_is_stale = true;
            self.attempt.report(Outcome::Kept)?;
            self.attempt.baseline = now;
            self.attempt.log_baseline()?;
        }
        Ok(())
    }

    fn log_notes(&self, at_once: bool) -> Result<()> {
        self.attempt.log_last_step(at_once)
    }
}

impl Attempt {
    /// What it was last started with still holds, unless other values are given. Protection only grows.
    fn go_live(&mut self, mount: Option<PathBuf>, protection: Protection) -> Result<()> {
        let (history, options) = (&mut self.work.history, &mut self.options);
        options.max_size = options.max_size.or(history.live.max_size);
        options.max_files = options.max_files.or(history.live.max_files);
        options.elsewhere |= history.live.elsewhere && options.sandbox.is_none() && mount.is_none();
        let AttemptOptions { max_size, max_files, elsewhere, .. } = *options;
        history.live = LiveSettings { max_size, max_files, elsewhere, is_sandboxed: options.sandbox.is_some() };
        history.protection.add(protection);
        self.supersede_verdict()?;
        self.measure_kept_runs()?;
        self.attempt_lock.take_no_number();
        self.live.get_or_insert_default().mount = mount.map(Into::into);
        self.is_saved = false;
        Ok(())
    }
}
