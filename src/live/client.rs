//! Runs a command in a live attempt.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use crate::attempt::Tree;
use crate::attempt::environment::StepEnvironment;
use crate::error::{Error, Result};
use crate::process::{Control, Entrance, Launch};
use crate::report::StepRecord;
use crate::runner::Step;
use crate::sandbox::Sandbox;
use crate::socket::{Attached, Detached, Reply, Request};
use crate::store::Name;

/// How much of a command line the attempt records, in bytes.
const RECORDED: usize = 16 << 10;
/// How long a client that has been interrupted waits for the server to record its command.
const LAST_WAIT: Duration = Duration::from_secs(5);

/// An attempt that its own server holds mounted. Dropping this leaves it live.
///
/// [`Tree`] has the calls that work in other states too, such as [`Tree::checkpoint`] and [`Tree::roll_back`].
#[derive(Clone, Debug)]
pub struct LiveAttempt {
    tree: Tree,
    name: Name,
    warnings: Vec<String>,
}

/// How to run a command in a live attempt.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExecOptions {
    /// Lets another thread interrupt it.
    pub control: Control,
    /// Take a checkpoint when it has ended, whatever its status.
    pub checkpoint: bool,
    /// Let git ask for credentials on the terminal, and start an editor or a pager.
    pub allow_prompts: bool,
    /// Fail unless the attempt is sandboxed.
    pub needs_sandbox: bool,
}

/// How a command in a live attempt went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Executed {
    /// Its status and duration.
    pub step: StepRecord,
    /// The number of the checkpoint that was taken after it.
    pub checkpoint: Option<usize>,
    /// What else the user should know.
    pub warnings: Vec<String>,
}

impl LiveAttempt {
    pub(super) fn new(tree: &Tree, name: Name, warnings: Vec<String>) -> Self {
        Self { tree: tree.clone(), name, warnings }
    }

    /// The name that it was given, or that was chosen for it.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// What the user should know of how it started.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Runs a command to its end. Several can run at once, from any thread or process. What it leaves in the background
    /// lives until the attempt stops. A command that runs and fails is not an error.
    pub fn exec(&self, step: Step, options: &ExecOptions) -> Result<Executed> {
        step.check()?;
        let Step { id, argv, env, stdio, timeout, foreground } = step;
        let name = &self.name;
        let connect = || {
            self.tree.connect_to_live(name)?.ok_or_else(|| {
                Error::failed(format!("the attempt {name} is no longer live"))
                    .with_hint(format!("`overlay-run start {name}` makes it live again"))
            })
        };
        let attach = Request::Attach { id: id.clone(), command: recorded(&argv) };
        let is_interrupted = || options.control.received().map_or(Ok(()), |signal| Err(Error::interrupted(signal)));
        let mut server = connect()?;
        let (reply, descriptors) = match server.ask_until(&attach, is_interrupted) {
            // A server that has just been killed or stopped can still be connected to. Nothing has run yet.
            Err(_) if server.has_ended() => {
                server = self.tree.join(name.as_str()).and_then(|_| connect())?;
                server.ask_until(&attach, is_interrupted)?
            }
            answer => answer?,
        };
        let Reply::Attached(Attached { entrance, sandbox, keep_git_env, variables }) = reply else {
            return Err(server.unexpected());
        };
        if options.needs_sandbox && sandbox.is_none() {
            server.ask(&Request::Detach { exit: None, checkpoint: false })?;
            return Err(Error::usage(format!("the attempt {name} is live, and has no sandbox"))
                .with_hint(format!("run `overlay-run stop {name}` first")));
        }
        let sandbox = sandbox.map(|env| Sandbox { env, ..Sandbox::default() });
        let environment = StepEnvironment {
            tree: &self.tree,
            attempt: name.as_str(),
            try_number: 1,
            sandbox: sandbox.as_ref(),
            keep_git_env,
            allow_prompts: options.allow_prompts,
        };
        let mut launch = Launch {
            env: environment.of(&argv, env),
            argv: argv.clone(),
            cwd: self.tree.start.clone(),
            stdio,
            timeout,
            foreground,
        };
        launch.set_variables(variables);
        let (mut descriptors, started) = (descriptors.into_iter(), Instant::now());
        let lifeline = descriptors.next();
        // It is dropped last, so that the launcher exits while the server answers.
        let mut entered = None;
        let exit = Entrance::new(entrance, descriptors).and_then(|entrance| {
            entered.insert(entrance).run(launch, lifeline.ok_or_else(|| server.unexpected())?, &options.control)
        });
        let took = started.elapsed();
        let checkpoint = options.checkpoint && exit.is_ok();
        let detach = Request::Detach { exit: exit.as_ref().ok().copied(), checkpoint };
        let gives_up = || if started.elapsed() > took + LAST_WAIT { is_interrupted() } else { Ok(()) };
        match server.ask_until(&detach, gives_up)?.0 {
            Reply::Detached(Detached { checkpoint, warnings }) => {
                Ok(Executed { step: StepRecord::new(id, &argv, 1, exit?, took), checkpoint, warnings })
            }
            _ => Err(server.unexpected()),
        }
    }
}

/// The start of a command line.
fn recorded(argv: &[OsString]) -> Vec<String> {
    let (mut words, mut room) = (Vec::new(), RECORDED);
    for word in argv.iter().map(|word| word.to_string_lossy()) {
        let Some(left) = room.checked_sub(word.len() + 1) else {
            words.push(format!("{}…", &word[..word.floor_char_boundary(room)]));
            break;
        };
        words.push(word.into_owned());
        room = left;
    }
    words
}
