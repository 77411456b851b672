//! The loop of a job: run the builder, verify, fix, and decide whether to retry.

use std::path::PathBuf;

use super::job::Job;
use super::score;
use crate::attempt::{Attempt, protect};
use crate::error::{Context, Error, Result};
use crate::git::Patterns;
use crate::report::{REJECTED, Reason, StepRecord, TIMED_OUT, Verdict};
use crate::runner::{Capture, FAILURE_LOG, Output, OutputMode, Step};

impl Job {
    /// Runs the steps in `attempt`, and says whether it passed. Follow with [`Attempt::end`].
    pub fn run(&self, attempt: &mut Attempt) -> Verdict {
        let verdict = JobRun::new(self, attempt, OutputMode::Plain).and_then(|mut run| run.run_to_verdict(None));
        self.conclude(attempt, verdict)
    }

    /// Makes the git commit if the attempt has passed, and records the verdict.
    pub(super) fn conclude(&self, attempt: &mut Attempt, verdict: Result<Verdict>) -> Verdict {
        let recorded = verdict.and_then(|verdict| match self.git_commit.as_ref().filter(|_| verdict.passed()) {
            Some(message) => attempt.record(message, self.allow_git_config).map(|_| verdict),
            None => Ok(verdict),
        });
        let verdict = recorded.unwrap_or_else(|error| Verdict::from(&error));
        attempt.set_verdict(verdict.clone());
        verdict
    }
}

/// Why a try, or a whole run, does not pass.
enum Stop {
    /// A fixer or a retry may still make it pass.
    Failed {
        verdict: Verdict,
        output: Vec<u8>,
    },
    /// Nothing more is to run.
    Final(Verdict),
    Error(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

/// One run of a job in an attempt.
pub(super) struct JobRun<'a> {
    job: &'a Job,
    attempt: &'a mut Attempt,
    output_mode: OutputMode,
    protected: Patterns,
    /// The score to equal or beat.
    to_beat: Option<f64>,
}

impl<'a> JobRun<'a> {
    /// Fails, before any step runs, if the job's options are inconsistent.
    pub fn new(job: &'a Job, attempt: &'a mut Attempt, output_mode: OutputMode) -> Result<Self> {
        if !job.fix.is_empty() && job.verify.is_empty() && job.score.is_none() {
            return Err(Error::usage("a fixer runs only when verification fails").with_hint("add --verify or --score"));
        }
        if job.git_commit.is_some() {
            attempt.tree().layout.check_repository()?;
        }
        Ok(Self { job, attempt, output_mode, protected: Patterns::new(&job.protect)?, to_beat: None })
    }

    /// Runs every try. `to_beat` is the tree's own score, if that is known already.
    pub fn run_to_verdict(&mut self, to_beat: Option<f64>) -> Result<Verdict> {
        self.to_beat = to_beat;
        let verdict = match self.run_with_retries() {
            Ok(()) => Verdict::default(),
            Err(Stop::Failed { verdict, .. } | Stop::Final(verdict)) => verdict,
            Err(Stop::Error(error)) => return Err(error),
        };
        self.attempt.store_changes()?;
        if verdict.passed() { self.attempt.check().map(|()| verdict) } else { Ok(verdict) }
    }

    /// Scores the attempt before the builder runs, and rolls back the scorer's writes. The inner error is the verdict
    /// if scoring failed.
    pub fn baseline_score(&mut self) -> Result<Result<Option<f64>, Verdict>> {
        let Some(command) = &self.job.score else { return Ok(Ok(None)) };
        let start = self.attempt.savepoint()?;
        let score = match self.score(command) {
            Ok(score) => Ok(Some(score)),
            Err(Stop::Failed { verdict, .. } | Stop::Final(verdict)) => Err(verdict),
            Err(Stop::Error(error)) => return Err(error),
        };
        self.attempt.steps_mut().last_mut().into_iter().for_each(|step| step.try_number = 0);
        self.attempt.return_to(&start).map(|()| score)
    }

    fn run_with_retries(&mut self) -> Result<(), Stop> {
        if self.to_beat.is_none() {
            self.to_beat = self.baseline_score()?.map_err(Stop::Final)?;
        }
        let start = (self.job.retries > 0).then(|| self.attempt.savepoint()).transpose()?;
        let mut log = None;
        self.attempt.set_try_number(1);
        loop {
            match (self.try_once(log), &start) {
                (Err(Stop::Failed { output, verdict }), Some(start)) if self.has_retries_left() => {
                    log = Some(self.write_log(&output, &verdict)?);
                    self.attempt.return_to(start)?;
                    self.attempt.set_try_number(self.attempt.try_number() + 1);
                }
                (result, _) => return result,
            }
        }
    }

    fn has_retries_left(&self) -> bool {
        self.attempt.try_number() <= self.job.retries
    }

    fn try_once(&mut self, log: Option<PathBuf>) -> Result<(), Stop> {
        self.build(log)?;
        self.check_protected()?;
        let mut result = self.verify();
        for (number, command) in (1..).zip(&self.job.fix) {
            let Err(Stop::Failed { output, verdict }) = &result else { break };
            let log = self.write_log(output, verdict)?;
            if self.fix(Step::shell(format!("fix:{number}"), command).env(FAILURE_LOG, log))? {
                self.check_protected()?;
                result = self.verify();
            }
        }
        result?;
        if self.job.verify.is_empty() && self.job.score.is_none() { Ok(()) } else { self.check_protected() }
    }

    fn build(&mut self, log: Option<PathBuf>) -> Result<(), Stop> {
        let step =
            log.into_iter().fold(Step::new("builder", &self.job.builder), |step, log| step.env(FAILURE_LOG, log));
        let (built, output) = self.step(step, if self.has_retries_left() { Capture::All } else { Capture::Nothing })?;
        let is_listed = self.job.ok_exit.iter().any(|&status| i32::from(status) == built.exit_code);
        let has_exited = built.signal.is_none() && !built.timed_out;
        let succeeded = if self.job.ok_exit.is_empty() { built.succeeded() } else { is_listed && has_exited };
        let control = self.attempt.control();
        // An interactive builder may handle Ctrl-C itself and go on to succeed. That does not interrupt the job.
        if built.succeeded()
            && matches!(control.received(), Some(libc::SIGINT | libc::SIGQUIT))
            && self.output_mode == OutputMode::Plain
        {
            control.forget();
        }
        self.check_ended(&built, &output)?;
        if succeeded {
            return Ok(());
        }
        let exit_code = if built.succeeded() { REJECTED } else { built.exit_code };
        Err(Stop::Failed {
            verdict: Verdict::failed(Reason::BuilderFailed, exit_code, built.failure()),
            output: output.all,
        })
    }

    fn verify(&mut self) -> Result<(), Stop> {
        for (number, command) in (1..).zip(&self.job.verify) {
            let (verified, output) = self.check(Step::shell(format!("verify:{number}"), command), Capture::All)?;
            self.check_ended(&verified, &output)?;
            if !verified.succeeded() {
                let verdict = Verdict::failed(Reason::VerifyFailed, REJECTED, verified.failure());
                return Err(Stop::Failed { verdict, output: output.all });
            }
        }
        self.job.score.as_ref().map_or(Ok(()), |command| self.score(command).map(drop))
    }

    fn score(&mut self, command: &str) -> Result<f64, Stop> {
        let (scored, output) = self.check(Step::shell("score", command), Capture::StdoutApart)?;
        self.check_ended(&scored, &output)?;
        let score = score::parse(&output.stdout);
        self.attempt.steps_mut().last_mut().into_iter().for_each(|step| step.score = score.as_ref().ok().copied());
        let verdict = match (score, self.to_beat) {
            (Err(error), _) => Verdict::from(&error),
            (Ok(score), Some(to_beat)) if score > to_beat => {
                Verdict::failed(Reason::ScoreWorse, REJECTED, format!("the score rose from {to_beat} to {score}"))
            }
            (Ok(score), _) => return Ok(score),
        };
        Err(Stop::Failed { verdict, output: output.all })
    }

    /// Runs a fixer. Returns `false` if it timed out or died by a signal, in which case its writes are rolled back.
    fn fix(&mut self, step: Step) -> Result<bool, Stop> {
        let before = self.attempt.savepoint()?;
        let (fixed, _) = self.check(step, Capture::All)?;
        self.check_interrupted(&fixed)?;
        // A shell whose command died by signal N exits with 128+N.
        let has_died = fixed.timed_out || fixed.signal.is_some() || (129..160).contains(&fixed.exit_code);
        if has_died {
            self.attempt.return_to(&before)?;
            self.attempt.add_warning(format!("{} was rolled back: {}", fixed.id, fixed.failure()));
        }
        Ok(!has_died)
    }

    fn check_protected(&mut self) -> Result<(), Stop> {
        let mut violation = protect::violation(self.attempt, &self.protected)?;
        if violation.is_none() && self.job.protect_untracked {
            violation = protect::untracked_violation(self.attempt)?;
        }
        violation.map_or(Ok(()), |verdict| Err(Stop::Failed { verdict, output: Vec::new() }))
    }

    /// Runs a verifier, a fixer or the scorer. If it fails, the end of its output goes in its record.
    fn check(&mut self, step: Step, capture: Capture) -> Result<(StepRecord, Output)> {
        let (record, output) = self.step(step.without_stdin()?, capture)?;
        if let Some(stored) = self.attempt.steps_mut().last_mut().filter(|_| !record.succeeded()) {
            stored.output = output.tail();
        }
        Ok((record, output))
    }

    fn step(&mut self, step: Step, capture: Capture) -> Result<(StepRecord, Output)> {
        let control = self.attempt.control().clone();
        self.output_mode.run_step(step.timeout(self.job.timeout), capture, &control, |step| self.attempt.run(step))
    }

    /// Fails if the step was interrupted or timed out.
    fn check_ended(&self, step: &StepRecord, output: &Output) -> Result<(), Stop> {
        self.check_interrupted(step)?;
        if !step.timed_out {
            return Ok(());
        }
        Err(Stop::Failed {
            verdict: Verdict::failed(Reason::Timeout, TIMED_OUT, step.failure()),
            output: output.all.clone(),
        })
    }

    fn check_interrupted(&self, step: &StepRecord) -> Result<(), Stop> {
        let Some(signal) = self.attempt.control().received() else { return Ok(()) };
        let exit_code = if step.id == "builder" && !step.succeeded() { step.exit_code } else { 128 + signal };
        Err(Stop::Final(Verdict::interrupted(signal, exit_code)))
    }

    /// Writes the failure log: the failing step's output, and the reason for the failure if its exit status is not the
    /// reason.
    fn write_log(&mut self, output: &[u8], verdict: &Verdict) -> Result<PathBuf> {
        let speaks_for_itself = matches!(verdict.reason, Reason::BuilderFailed | Reason::VerifyFailed);
        let why = verdict.message.as_ref().filter(|_| !speaks_for_itself).map(|why| format!("overlay-run: {why}\n"));
        let path = self.attempt.log_dir()?.join("failure.log");
        // A step had access to the previous log, and may have replaced it with anything, such as a symlink.
        let _ = std::fs::remove_file(&path);
        let written = std::fs::File::create_new(&path).and_then(|mut file| {
            std::io::Write::write_all(&mut file, &[output, why.unwrap_or_default().as_bytes()].concat())
        });
        written.context(|| format!("cannot write {}", path.display())).map(|()| path)
    }
}
