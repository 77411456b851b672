//! A private pseudo-terminal for a command whose processes may outlive it, and must then not have the caller's terminal.
//!
//! A thread of the host relays between the two while the command runs. The supervisor leads the private terminal's
//! session and holds its master, so nothing is hung up when the command or the host ends.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::{Errno, ioctl_fionbio, read, write};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios, isatty, tcgetattr, tcgetwinsize, tcsetattr,
    tcsetwinsize,
};

use crate::process::child::channel::{Channel, Order};
use crate::process::child::descriptors::above_stdio;
use crate::process::{Exit, Launch};
use crate::sys::threads::spawn;
use crate::sys::{process_group, stop};

/// How often to look for what no descriptor reports: a resize, `fg`, new modes, or a process that waits for keys.
const INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 25_000_000 };
/// More than a pseudo-terminal holds. It bounds the last reads, since a background process may never stop writing.
const CAPACITY: usize = 128 << 10;
const CHUNK: usize = 4096;

pub struct PrivateTerminal {
    /// Reading and writing these never waits. The command's slave is opened separately.
    pub master: OwnedFd,
    pub slave: OwnedFd,
}

impl PrivateTerminal {
    /// Reads output and drops it. Fit for a forked child.
    pub fn discard_output(&self) {
        let _ = read(&self.master, &mut [0; CHUNK]);
    }
}

/// Dropping this passes on the last output, and restores the caller's terminal.
pub struct Relay {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    private: PrivateTerminal,
    /// The caller's terminal, for input and for output.
    keyboard: OwnedFd,
    screen: OwnedFd,
    /// Whether to pass on keys without a sign that the command wants them.
    is_eager: bool,
    first_modes: LocalModes,
    end: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// While keys are passed on: the modes that the keyboard had, and the raw ones that it has now.
    taken: Option<(Termios, Termios)>,
    /// Keys that the private terminal has had no room for.
    keys: Vec<u8>,
    /// The last signal that was typed. Only the private terminal's processes got it.
    typed: Option<Signal>,
}

impl Relay {
    /// Puts a private terminal in place of each terminal in `launch.stdio`. `None` if the command would get no terminal.
    pub fn start(launch: &mut Launch) -> io::Result<Option<Self>> {
        let inherited = (io::stdin(), io::stdout(), io::stderr());
        let mut stdio = [inherited.0.as_fd(), inherited.1.as_fd(), inherited.2.as_fd()];
        for (slot, given) in stdio.iter_mut().zip(&launch.stdio) {
            *slot = given.as_ref().map_or(*slot, AsFd::as_fd);
        }
        let terminals @ [input, output, errors] = stdio.map(|fd| isatty(fd).then_some(fd));
        let own = rustix::fs::open(c"/dev/tty", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok();
        let controlling = own.as_ref().map(AsFd::as_fd);
        let given = output.or(errors).or(input);
        let Some(any) = given.or(controlling.filter(|_| launch.foreground)) else { return Ok(None) };
        // Where they are the same terminal, `/dev/tty` is better: reading it never waits, and it can be written to.
        let keyboard = input.filter(|&fd| process_group::foreground(fd).is_err()).or(controlling).unwrap_or(any);
        let screen = output.or(errors).unwrap_or(keyboard);

        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = above_stdio(openpt(flags)?)?;
        unlockpt(&master)?;
        let open_slave = || ioctl_tiocgptpeer(&master, flags).and_then(above_stdio);
        let (slave, commands_slave) = (open_slave()?, open_slave()?);
        ioctl_fionbio(&master, true)?;
        ioctl_fionbio(&slave, true)?;
        // While we are in the background, the modes are another job's. Raw ones may be another relay's.
        let callers = tcgetattr(keyboard).ok().filter(|modes| is_ours(keyboard) && !is_raw(modes));
        let modes = callers.map_or_else(|| tcgetattr(&slave), Ok)?;
        tcsetattr(&slave, OptionalActions::Now, &modes)?;
        let shared = Arc::new(Shared {
            private: PrivateTerminal { master, slave },
            keyboard: keyboard.try_clone_to_owned()?,
            screen: screen.try_clone_to_owned()?,
            // A pager further down the pipeline reads the same keyboard.
            is_eager: launch.foreground && input.is_some() && !stdio.into_iter().any(is_pipe),
            first_modes: modes.local_modes,
            end: eventfd(0, EventfdFlags::CLOEXEC)?,
            state: Mutex::default(),
        });
        let replaced = terminals.map(|terminal| terminal.is_some());
        for (slot, _) in launch.stdio.iter_mut().zip(replaced).filter(|&(_, is_replaced)| is_replaced) {
            *slot = Some(commands_slave.try_clone()?);
        }
        shared.copy_size();
        let threads = Arc::clone(&shared);
        // With every signal blocked, the thread cannot get this process stopped for using the terminal.
        let thread = spawn("terminal", move || threads.relay())?;
        Ok(Some(Self { shared, thread: Some(thread) }))
    }

    pub fn terminal(&self) -> &PrivateTerminal {
        &self.shared.private
    }

    /// Stops the host, because `signal` has stopped the command. Returns when the host runs again.
    pub fn follow_stop(&self, signal: i32, channel: &Channel) {
        let own_signal = match Signal::try_from(signal) {
            Ok(signal) if process_group::parent_has_job_control() => Some(signal),
            // Unlike `SIGSTOP`, this has no effect where there is no shell to continue us.
            _ => (signal == libc::SIGTSTP).then_some(Signal::SIGTSTP),
        };
        if let Some(signal) = own_signal {
            let mut state = self.shared.state.lock();
            self.shared.settle(&mut state);
            if state.typed.take() == Some(Signal::SIGTSTP) {
                stop::suspend_rest_of_group();
            }
            stop::stop_until_message(signal, channel.as_fd());
            self.shared.copy_size();
        }
        channel.send(Order::Resume { continues_command: own_signal.is_some() });
    }

    /// Ends the relay. If a key killed the command, our process group gets the signal too, so that a script ends.
    pub fn finish(self, exit: Option<Exit>) {
        let typed = self.shared.state.lock().typed;
        drop(self);
        if let Some(signal) = typed.filter(|&signal| exit == Some(Exit::Signal(signal as i32))) {
            let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(0), signal);
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = write(&self.shared.end, &1u64.to_ne_bytes());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn relay(&self) {
        let master = &self.private.master;
        loop {
            let mut state = self.state.lock();
            self.copy_size();
            self.take_or_release_keyboard(&mut state);
            if state.taken.is_some() && state.keys.is_empty() {
                self.read_keys(&mut state);
            }
            if let Ok(length) = write(master, &state.keys) {
                state.keys.drain(..length);
            }
            self.pass_output();
            let has_room = state.keys.is_empty();
            let watched = if state.taken.is_some() && has_room { 3 } else { 2 };
            drop(state);
            let mut events = [
                PollFd::new(&self.end, PollFlags::IN),
                PollFd::new(master, if has_room { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT }),
                PollFd::new(&self.keyboard, PollFlags::IN),
            ];
            let _ = poll(&mut events[..watched], Some(&INTERVAL));
            if !events[0].revents().is_empty() {
                return self.settle(&mut self.state.lock());
            }
        }
    }

    /// Passes on all that has been written, and gives the keyboard back.
    fn settle(&self, state: &mut State) {
        let mut passed = 0;
        while let Some(length) = self.pass_output().filter(|_| passed < CAPACITY) {
            passed += length;
        }
        self.release_keyboard(state);
    }

    /// The kernel sends `SIGWINCH` if the size is new.
    fn copy_size(&self) {
        let _ = tcgetwinsize(&self.screen).and_then(|size| tcsetwinsize(&self.private.master, size));
    }

    fn wants_keys(&self, modes: &Termios) -> bool {
        let local = modes.local_modes;
        self.is_eager
            || (local != self.first_modes && !local.contains(LocalModes::ICANON | LocalModes::ECHO))
            || self.has_reader()
    }

    /// A terminal admits one reader at a time, so a read of no bytes fails only while another is under way.
    fn has_reader(&self) -> bool {
        read(&self.private.slave, &mut [0u8; 0]) == Err(Errno::AGAIN)
    }

    /// Keeps the keyboard raw while the command wants keys. The private terminal then echoes, edits and signals.
    fn take_or_release_keyboard(&self, state: &mut State) {
        let (Ok(private), Ok(now)) = (tcgetattr(&self.private.master), tcgetattr(&self.keyboard)) else {
            // It was hung up, so each reader gets an end of file.
            state.taken = None;
            if state.keys.is_empty() && self.has_reader() {
                let modes = tcgetattr(&self.private.master);
                state.keys.extend(modes.map(|modes| modes.special_codes[SpecialCodeIndex::VEOF]));
            }
            return;
        };
        if !is_ours(self.keyboard.as_fd()) || !self.wants_keys(&private) {
            return self.release_keyboard(state);
        }
        // Someone else may have set the modes, as a shell does while we are stopped.
        let saved = state.taken.take().filter(|(_, raw)| is_same(raw, &now)).map_or(now.clone(), |(saved, _)| saved);
        if now.local_modes.contains(LocalModes::ICANON) {
            // Raw mode would turn an end of file that was typed ahead into a NUL.
            while let Some(length) = self.read_keys(state).filter(|_| state.keys.len() < CAPACITY) {
                state.keys.extend((length == 0).then_some(private.special_codes[SpecialCodeIndex::VEOF]));
            }
        }
        let mut raw = saved.clone();
        raw.make_raw();
        raw.control_modes = saved.control_modes;
        // Other processes may be writing lines to it.
        raw.output_modes = saved.output_modes;
        // If it was raw already, another relay may have it, and would save our change as the caller's modes.
        if !is_raw(&saved) && !private.output_modes.contains(OutputModes::OPOST | OutputModes::ONLCR) {
            raw.output_modes.remove(OutputModes::OPOST);
        }
        if is_same(&raw, &now) || tcsetattr(&self.keyboard, OptionalActions::Now, &raw).is_ok() {
            state.taken = Some((saved, raw));
        }
    }

    fn release_keyboard(&self, state: &mut State) {
        if let Some((saved, raw)) = state.taken.take()
            && is_ours(self.keyboard.as_fd())
            && tcgetattr(&self.keyboard).is_ok_and(|now| is_same(&raw, &now))
        {
            let _ = tcsetattr(&self.keyboard, OptionalActions::Now, &saved);
        }
    }

    /// Queues what has been typed, and returns its length.
    fn read_keys(&self, state: &mut State) -> Option<usize> {
        let mut event = [PollFd::new(&self.keyboard, PollFlags::IN)];
        poll(&mut event, Some(&Timespec::default())).ok().filter(|_| event[0].revents() == PollFlags::IN)?;
        let mut buffer = [0; CHUNK];
        let length = read(&self.keyboard, &mut buffer).ok()?;
        state.keys.extend(&buffer[..length]);
        // The caller's modes say which keys signal. The command must not choose that for the caller's processes.
        let modes = state.taken.as_ref().map(|(saved, _)| saved);
        state.typed = modes.and_then(|modes| buffer[..length].iter().rev().find_map(|&key| signal_of(key, modes)));
        Some(length)
    }

    /// Copies some output, and returns its length. What the screen refuses is dropped.
    fn pass_output(&self) -> Option<usize> {
        let mut buffer = [0; CHUNK];
        let mut length = read(&self.private.master, &mut buffer[..CHUNK - 1]).ok().filter(|&length| length > 0)?;
        if buffer[length - 1] == b'\r' {
            length += read(&self.private.master, &mut buffer[length..=length]).unwrap_or(0);
        }
        let mut bytes = buffer[..length].to_vec();
        let adds_returns = OutputModes::OPOST | OutputModes::ONLCR;
        if tcgetattr(&self.screen).is_ok_and(|modes| modes.output_modes.contains(adds_returns)) {
            let mut following = buffer[1..length].iter();
            bytes.retain(|&byte| (byte, following.next()) != (b'\r', Some(&b'\n')));
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match write(&self.screen, rest) {
                Ok(written) => rest = &rest[written..],
                Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&self.screen, PollFlags::OUT)], None),
                Err(_) => break,
            }
        }
        Some(length)
    }
}

fn signal_of(key: u8, modes: &Termios) -> Option<Signal> {
    let keys = [
        (SpecialCodeIndex::VINTR, Signal::SIGINT),
        (SpecialCodeIndex::VQUIT, Signal::SIGQUIT),
        (SpecialCodeIndex::VSUSP, Signal::SIGTSTP),
    ];
    keys.into_iter().find(|&(index, _)| key != 0 && modes.special_codes[index] == key).map(|(_, signal)| signal)
}

/// Whether we are in the foreground of `terminal`. Only a controlling terminal has a background.
fn is_ours(terminal: BorrowedFd<'_>) -> bool {
    process_group::foreground(terminal).ok().is_none_or(|group| group == process_group::own())
}

/// Some shells make their pipelines of sockets.
fn is_pipe(fd: BorrowedFd<'_>) -> bool {
    let kind = rustix::fs::fstat(fd).map(|stat| FileType::from_raw_mode(stat.st_mode));
    matches!(kind, Ok(FileType::Fifo | FileType::Socket))
}

fn is_raw(modes: &Termios) -> bool {
    !modes.local_modes.intersects(LocalModes::ICANON | LocalModes::ISIG)
}

fn is_same(one: &Termios, other: &Termios) -> bool {
    (one.input_modes, one.output_modes, one.local_modes) == (other.input_modes, other.output_modes, other.local_modes)
}
