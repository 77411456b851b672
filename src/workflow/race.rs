//! Runs several builders at once, each in its own attempt, and chooses at most one.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::Mutex;

use super::job::Job;
use super::retry_loop::JobRun;
use crate::attempt::{Attempt, AttemptOptions, Tree};
use crate::error::{Context, Error, Result};
use crate::process::Control;
use crate::report::{Candidate, Reason, Verdict};
use crate::runner::OutputMode;

/// Builders that compete. Each sees the tree at its own path, and nothing of the others. Each line of their output is
/// labelled with the candidate's number, and they have no stdin.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Race {
    /// The builders, each run with `sh -c`.
    pub candidates: Vec<String>,
    /// How each is judged. Its own builder is not used. With a scorer the lowest score wins, else the first to pass.
    pub job: Job,
    /// How many run at once; by default, all.
    pub at_once: Option<NonZeroUsize>,
}

/// What the candidates' threads share.
struct RaceState<'a> {
    race: &'a Race,
    tree: &'a Tree,
    options: &'a AttemptOptions,
    controls: Vec<Control>,
    to_beat: Option<f64>,
    next: AtomicUsize,
    standings: Mutex<Standings>,
}

struct Standings {
    candidates: Vec<Candidate>,
    /// The best so far. Every other attempt is rolled back as soon as it is beaten.
    leader: Option<(usize, Attempt, Verdict)>,
    is_decided: bool,
    error: Option<Error>,
}

impl Race {
    /// Runs the race. Returns the winner or, if none passed, the earliest candidate that failed; follow with
    /// [`Attempt::end`], whose report compares them all. The others are rolled back, and do not go to the trash.
    ///
    /// With a name in `options`, the attempts are `NAME-1`, `NAME-2` and so on.
    pub fn run(&self, tree: &Tree, options: &AttemptOptions) -> Result<(Attempt, Verdict)> {
        let kept = tree.kept()?;
        let mut names = (0..self.candidates.len()).filter_map(|index| name_of(options, index));
        if let Some(taken) = names.find(|name| kept.iter().any(|kept| kept.name == *name)) {
            return Err(Error::usage(format!("a race cannot continue the kept attempt {taken}"))
                .with_hint("choose another name"));
        }
        let mut first = tree.begin(&AttemptOptions { name: None, ..options.clone() })?;
        let to_beat =
            match JobRun::new(&self.job, &mut first, OutputMode::Labelled("[tree] ".into()))?.baseline_score()? {
                Ok(score) => score,
                Err(verdict) => return Ok(self.concluded(first, verdict)),
            };
        let earlier = std::mem::take(first.steps_mut());
        first.delete();

        let unrun = |command: &String| Candidate {
            command: command.clone(),
            won: false,
            verdict: None,
            score: None,
            seconds: 0.0,
            steps: Vec::new(),
        };
        let standings = Standings {
            candidates: self.candidates.iter().map(unrun).collect(),
            leader: None,
            is_decided: false,
            error: None,
        };
        let controls = self.candidates.iter().map(|_| options.control.branch()).collect();
        let state = RaceState {
            race: self,
            tree,
            options,
            controls,
            to_beat,
            next: AtomicUsize::new(0),
            standings: Mutex::new(standings),
        };
        let workers = self.at_once.map_or(usize::MAX, NonZeroUsize::get).min(self.candidates.len());
        std::thread::scope(|scope| {
            (0..workers)
                .try_for_each(|_| std::thread::Builder::new().spawn_scoped(scope, || state.run_worker()).map(drop))
        })
        .context(|| "cannot start a thread")?;

        let Standings { mut candidates, leader, error, .. } = state.standings.into_inner();
        let none = || Error::usage("the race has no candidate").with_hint("give at least one builder");
        let (index, mut attempt, verdict) = leader.ok_or_else(|| error.unwrap_or_else(none))?;
        let verdict = options.control.received().map_or(verdict, |signal| Verdict::interrupted(signal, 128 + signal));
        candidates.get_mut(index).into_iter().for_each(|leader| leader.won = verdict.passed());
        attempt.steps_mut().splice(..0, earlier);
        attempt.set_candidates(candidates);
        attempt.set_control(options.control.clone());
        Ok(self.concluded(attempt, verdict))
    }

    fn concluded(&self, mut attempt: Attempt, verdict: Verdict) -> (Attempt, Verdict) {
        let verdict = self.job.conclude(&mut attempt, Ok(verdict));
        (attempt, verdict)
    }
}

fn name_of(options: &AttemptOptions, index: usize) -> Option<String> {
    options.name.as_ref().map(|name| format!("{name}-{}", index + 1))
}

impl RaceState<'_> {
    /// Runs one candidate after another, until none is left or wanted.
    fn run_worker(&self) {
        loop {
            let index = self.next.fetch_add(1, SeqCst);
            let Some((command, control)) = self.race.candidates.get(index).zip(self.controls.get(index)) else {
                return;
            };
            // The first always starts, so that even an interrupted race has an attempt to report on.
            if self.standings.lock().is_decided || (index > 0 && control.received().is_some()) {
                return;
            }
            let options =
                AttemptOptions { name: name_of(self.options, index), control: control.clone(), ..self.options.clone() };
            let started = Instant::now();
            match self.tree.begin(&options) {
                Ok(mut attempt) => {
                    let job = Job { builder: ["sh", "-c", command].map(Into::into).into(), ..self.race.job.clone() };
                    let run = JobRun::new(&job, &mut attempt, OutputMode::Labelled(format!("[{}] ", index + 1)));
                    let verdict = run
                        .and_then(|mut run| run.run_to_verdict(self.to_beat))
                        .unwrap_or_else(|error| Verdict::from(&error));
                    self.finish(index, attempt, verdict, started).into_iter().for_each(Attempt::delete);
                }
                Err(error) => {
                    let mut standings = self.standings.lock();
                    standings
                        .candidates
                        .get_mut(index)
                        .into_iter()
                        .for_each(|it| it.verdict = Some(Verdict::from(&error)));
                    standings.error = Some(error);
                }
            }
        }
    }

    /// Records a result. Returns the attempt that is out of the race, to be deleted outside the lock.
    fn finish(&self, index: usize, attempt: Attempt, verdict: Verdict, started: Instant) -> Option<Attempt> {
        let standings = &mut *self.standings.lock();
        let steps = attempt.steps().to_vec();
        let candidate = standings.candidates.get_mut(index)?;
        candidate.score = steps.iter().rev().filter(|step| !step.rolled_back).find_map(|step| step.score);
        (candidate.seconds, candidate.steps) = (started.elapsed().as_micros() as f64 / 1e6, steps);
        candidate.verdict =
            Some(verdict.clone()).filter(|verdict| !standings.is_decided || verdict.reason != Reason::Interrupted);
        let rank = |index: usize, verdict: &Verdict| {
            let score = standings.candidates.get(index).and_then(|it| it.score).filter(|_| verdict.passed());
            (!verdict.passed(), score, index)
        };
        let leads =
            standings.leader.as_ref().is_none_or(|(other, _, theirs)| rank(index, &verdict) < rank(*other, theirs));
        if standings.is_decided || !leads {
            return Some(attempt);
        }
        if verdict.passed() && self.race.job.score.is_none() {
            standings.is_decided = true;
            self.controls.iter().for_each(Control::kill);
        }
        standings.leader.replace((index, attempt, verdict)).map(|(_, beaten, _)| beaten)
    }
}
