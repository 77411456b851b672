//! Runs many system calls in parallel on scoped threads. If no thread can start, the calling thread does all the work.

use std::hash::{BuildHasher, Hash};
use std::io;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{Builder, JoinHandle, scope};

use dashmap::DashMap;

use super::signal::DeferredSignals;

/// Fewer files than this are not worth a thread.
const MANY: usize = 128;
/// How many items a thread takes at a time.
const BATCH: usize = 32;
/// More than there may be cores, since some calls wait for the disk.
const THREADS: usize = 6;

pub fn is_many(files: usize) -> bool {
    files >= MANY
}

/// Runs both jobs: in parallel if they concern many `files`, and otherwise `aside` first.
pub fn beside<A: Send, B>(files: usize, aside: impl Fn() -> A + Sync, here: impl FnOnce() -> B) -> (A, B) {
    scope(|scope| {
        let Some(Ok(thread)) = is_many(files).then(|| Builder::new().spawn_scoped(scope, &aside)) else {
            return (aside(), here());
        };
        let ours = here();
        (thread.join().unwrap_or_else(|panic| resume_unwind(panic)), ours)
    })
}

/// Maps `items` through `work`, in parallel if there are many. The results keep their order.
pub fn spread<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    spread_batches(items, |batch| batch.iter().map(&work).collect())
}

/// As [`spread`], but `work` gets a batch of neighbouring items at a time.
pub fn spread_batches<T: Sync, R: Send>(items: &[T], work: impl Fn(&[T]) -> Vec<R> + Sync) -> Vec<R> {
    if !is_many(items.len()) {
        return work(items);
    }
    let next = AtomicUsize::new(0);
    let take_batches = || {
        let batch = || {
            let number = next.fetch_add(1, Relaxed);
            Some((number, work(items.chunks(BATCH).nth(number)?)))
        };
        std::iter::from_fn(batch).collect::<Vec<_>>()
    };
    let mut batches = scope(|scope| {
        let helpers = (1..THREADS).filter_map(|_| Builder::new().spawn_scoped(scope, take_batches).ok());
        let helpers: Vec<_> = helpers.collect();
        let mut batches = take_batches();
        batches
            .extend(helpers.into_iter().flat_map(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic))));
        batches
    });
    batches.sort_unstable_by_key(|(number, _)| *number);
    batches.into_iter().flat_map(|(_, results)| results).collect()
}

/// As [`spread`], but no item is begun once one has failed.
pub fn try_spread<T: Sync, R: Send, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let failed = AtomicBool::new(false);
    let work = |item: &T| (!failed.load(Relaxed)).then(|| work(item).inspect_err(|_| failed.store(true, Relaxed)));
    spread(items, work).into_iter().flatten().collect()
}

/// Runs `job` on a thread of its own. That thread blocks all signals, and so do the threads that it starts. Otherwise
/// they would receive those that a commit is deferring.
pub fn spawn<T: Send + 'static>(name: &str, job: impl FnOnce() -> T + Send + 'static) -> io::Result<JoinHandle<T>> {
    let _deferred = DeferredSignals::new();
    Builder::new().name(name.into()).spawn(job)
}

/// As [`spawn`], for a thread that nobody waits for. If none can start, `job` is dropped.
pub fn detach(name: &str, job: impl FnOnce() + Send + 'static) {
    let _ = spawn(name, job);
}

/// How many cores this process may use.
pub fn cores() -> usize {
    rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize)
}

/// An empty concurrent map. `DashMap::default` would read several files of the cgroup to choose its number of shards.
pub fn sharded_map<K: Eq + Hash, V, S: BuildHasher + Clone + Default>() -> DashMap<K, V, S> {
    DashMap::with_hasher_and_shard_amount(S::default(), (4 * cores()).next_power_of_two())
}

#[cfg(test)]
mod tests {
    #[test]
    fn spread_work_keeps_its_order() {
        for length in [0, 1, 127, 128, 1000] {
            let items: Vec<_> = (0..length).collect();
            assert_eq!(super::spread(&items, |item| item + 1), (1..=length).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_detached_thread_takes_no_signal() {
        use nix::sys::signal::{SigSet, Signal};
        let (mask, (sender, receiver)) = (|| SigSet::thread_get_mask().unwrap(), std::sync::mpsc::channel());
        let before = mask();
        super::detach("test", move || sender.send(mask()).unwrap());
        assert!(receiver.recv().unwrap().contains(Signal::SIGTERM) && mask() == before);
    }

    #[test]
    fn no_item_is_begun_after_a_failure() {
        let (items, begun) = (Vec::from_iter(0..1000), super::AtomicUsize::new(0));
        let fail = |_: &i32| Err::<(), _>(begun.fetch_add(1, super::Relaxed));
        super::try_spread(&items, fail).unwrap_err();
        assert!(begun.into_inner() <= super::THREADS);
    }
}
