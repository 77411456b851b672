//! Runs verifiers on exactly what a commit would land, in a mount of their own. What they write is thrown away.

use std::time::Instant;

use super::options::CommitOptions;
use crate::attempt::Attempt;
use crate::change::RelPath;
use crate::error::{Error, ErrorKind, Result};
use crate::git::{self, GitFiles};
use crate::report::{LastVerdict, Reason, Report, StepRecord};
use crate::runner::{Capture, OutputMode, Step};
use crate::sys::dir::Dir;

impl Attempt {
    /// Fails unless each verifier exits 0. The attempt's own mount must have ended.
    pub(in crate::attempt) fn verify_landing(&self, options: &CommitOptions, report: &mut Report) -> Result<()> {
        let (name, contents) = (self.name(), self.attempt_lock.contents());
        if !options.force {
            // A verdict on the attempt's side of a conflict would say nothing of what can land.
            let conflicts = self.work.conflicts_of(&self.work.changes, &self.tree, contents)?;
            let hint =
                format!("see `overlay-run status {name}`, then add --merge, or run `overlay-run resolve {name}`");
            self.work.refuse("also changed outside the attempt", &conflicts).map_err(|error| error.with_hint(hint))?;
        }
        let git_files = GitFiles { layout: &self.tree.layout, contents };
        let mut landing = git_files.rewrite(&self.work.changes, options.allow_git_config)?.0.into_owned();
        for changes in &mut landing.roots {
            Dir::open(changes.root.path()).iter().for_each(|tree| changes.share_new_dirs(&RelPath::root(), tree));
        }
        let (mounted, control) = (self.mount_with(&landing, false)?, &self.options.control);
        for (number, command) in (1..).zip(&options.verify) {
            let step =
                Step::shell(format!("verify:{number}"), command).timeout(options.verify_timeout).without_stdin()?;
            let (mut record, output) = OutputMode::Plain.run_step(step, Capture::All, control, |step| {
                let ((id, launch), started) = (self.launch(step), Instant::now());
                let argv = launch.argv.clone();
                let exit = git::interruptible(control, || mounted.run(&id, launch, control))?;
                Ok(StepRecord::new(id, &argv, self.try_number, exit, started.elapsed()))
            })?;
            let failure = (!record.succeeded()).then(|| record.failure());
            (record.rolled_back, record.output) = (true, failure.as_ref().and_then(|_| output.tail()));
            report.steps.push(record);
            if let Some(failure) = failure {
                let hint =
                    format!("{name} is as it was; choose another part, or mend it with `overlay-run shell {name}`");
                return Err(Error::new(ErrorKind::Rejected, failure).with_hint(hint));
            }
            mounted.check()?;
        }
        report.verdict.reason = Reason::Passed;
        report.last_verdict = Some(LastVerdict { reason: Reason::Passed, message: None, changed_since: false });
        Ok(())
    }
}
