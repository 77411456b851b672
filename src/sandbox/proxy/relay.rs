//! Copies bytes between two sockets as they arrive.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::sockopt;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};

const BUFFER: usize = 64 << 10;
/// A stream that has carried this much goes on through a pipe, which saves copying it in and out of this process.
const SPLICE_FROM: usize = 1 << 20;
const PIPE_SIZE: usize = 1 << 20;
/// How many streams have a pipe at once. The kernel limits the room in all of a user's pipes together.
const MAX_PIPES: usize = 8;
/// After so long a silence, the kernel asks whether a peer is still there.
const PROBE_AFTER: Duration = Duration::from_secs(30);

static PIPES: AtomicUsize = AtomicUsize::new(0);

/// Runs both directions of a connection to their ends. If either fails, that ends the other, and both peers get a reset
/// once the sockets are closed. A clean end would make a download that was cut look whole.
pub fn both_ways(
    sockets @ [_, server]: [&TcpStream; 2],
    out: impl FnOnce() -> io::Result<()> + Send,
    back: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let cut = |_: &io::Error| {
        for socket in sockets {
            let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
            let _ = socket.shutdown(Shutdown::Read);
        }
    };
    for socket in sockets {
        sockopt::set_socket_keepalive(socket, true)?;
        sockopt::set_tcp_keepidle(socket, PROBE_AFTER)?;
    }
    // A client that has sent its end may still be reading. If it is gone, a silent server must not hold its place.
    let wait_for_client_to_leave = |()| {
        let mut hangups = sockets.map(|socket| PollFd::new(socket, PollFlags::empty()));
        let _ = retry_on_intr(|| poll(&mut hangups, None));
        if !hangups[0].revents().is_empty() {
            let _ = server.shutdown(Shutdown::Read);
        }
    };
    std::thread::scope(|scope| {
        let out = || out().map(wait_for_client_to_leave).inspect_err(cut);
        std::thread::Builder::new().name("proxy-out".into()).spawn_scoped(scope, out)?;
        back().inspect_err(cut)
    })
}

/// Copies all that is left in `from`, and then passes on its end.
pub fn pass_on(mut from: BufReader<&TcpStream>, mut to: &TcpStream) -> io::Result<()> {
    let buffered = from.buffer().len();
    let mut copy = || {
        to.write_all(from.buffer())?;
        from.consume(buffered);
        copy(from.get_ref(), to)
    };
    match copy() {
        // The receiver has stopped reading. What it has sent must still arrive.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        copied => copied.map(|()| _ = to.shutdown(Shutdown::Write)),
    }
}

fn copy(mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    let (mut buffer, mut copied) = (vec![0; BUFFER], 0usize);
    loop {
        let length = match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            length => length?,
        };
        to.write_all(&buffer[..length])?;
        copied = copied.saturating_add(length);
        if copied >= SPLICE_FROM
            && PIPES.try_update(Relaxed, Relaxed, |open| (open < MAX_PIPES).then_some(open + 1)).is_ok()
        {
            let spliced = io::pipe().map(|pipe| splice_through(&pipe, from, to));
            PIPES.fetch_sub(1, Relaxed);
            if let Ok(ended) = spliced {
                return ended;
            }
        }
    }
}

fn splice_through((out, into): &(io::PipeReader, io::PipeWriter), from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    let _ = fcntl_setpipe_size(into, PIPE_SIZE);
    loop {
        let mut waiting = retry_on_intr(|| splice(from, None, into, None, PIPE_SIZE, SpliceFlags::MOVE))?;
        if waiting == 0 {
            return Ok(());
        }
        while waiting > 0 {
            waiting -= retry_on_intr(|| splice(out, None, to, None, waiting, SpliceFlags::MOVE))?;
        }
    }
}
