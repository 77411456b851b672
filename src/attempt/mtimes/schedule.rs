//! Chooses the new mtimes: all later than any file that exists, and in the order of the old ones.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use super::outputs::{IncomingFile, maybe_stale};
use super::periods::coarse_now;
use crate::attempt::tree::Tree;
use crate::sys::dir::Dir;
use crate::sys::stat::Time;

/// The distance between two new times, unless there are so many that they would take longer than `SPREAD` in all.
const STEP: Duration = Duration::from_micros(1);
const SPREAD: Duration = Duration::from_millis(50);
/// The longest wait for the clock to advance. There is a limit because someone may set the clock back.
const MAX_WAIT: Duration = Duration::from_millis(1100);

/// The new mtime of each file in `incoming` that needs one. `has_unseen_changes` says that sources may be newer than
/// they are in the real directory `dir`.
///
/// On return the clock has passed every new time, so whatever is built next is newer.
pub fn schedule(
    tree: &Tree,
    dir: &Dir,
    contents: &Dir,
    incoming: &[IncomingFile],
    has_unseen_changes: bool,
) -> Vec<Option<Time>> {
    let (stale, now) = (maybe_stale(tree, dir, contents, incoming, has_unseen_changes), Time::now());
    let free = || incoming.iter().zip(&stale).map(|(file, stale)| (!stale && file.mtime <= now).then_some(file));
    // A file whose contents stay the same also gets a new mtime, if that is needed to keep it newer than one that
    // changes.
    let first = free().flatten().filter(|file| file.is_change).map(|file| file.mtime).min();
    let moving = || free().map(|file| file.filter(|file| first.is_some_and(|first| file.mtime >= first)));
    let order = Vec::from_iter(moving().flatten().map(|file| file.mtime).collect::<BTreeSet<_>>());
    if moving().flatten().any(|file| would_fool_python(file, now)) {
        wait_until(Time { seconds: now.seconds + 1, nanos: 0 });
    }
    let (start, step) = (SystemTime::now(), STEP.min(SPREAD / order.len().max(1) as u32));
    let time_of =
        |file: &IncomingFile| Time::from(start + step * order.partition_point(|old| *old <= file.mtime) as u32);
    let times: Vec<_> = moving().map(|file| file.map(time_of)).collect();
    times.iter().flatten().max().into_iter().for_each(|last| wait_until(*last));
    times
}

/// Python reuses its cached bytecode if the source has the same size and an mtime in the same second.
fn would_fool_python(file: &IncomingFile, now: Time) -> bool {
    let looks_the_same = file.replaced.is_some_and(|old| (old.size, old.mtime.seconds) == (file.size, now.seconds));
    looks_the_same && file.is_change && file.path.ends_with(b".py")
}

fn wait_until(time: Time) {
    let started = Instant::now();
    while coarse_now() < time && started.elapsed() < MAX_WAIT {
        std::thread::sleep(Duration::from_millis(1));
    }
}
