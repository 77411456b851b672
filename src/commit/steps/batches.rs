//! Orders the steps of all roots, and groups them into batches whose steps can run in parallel.
//!
//! The steps of a batch move no directory, all go into the tree or all out of it, and share no place or inode. So each
//! can be carried out or reversed independently, and recovery need not know about batches.

use std::ops::Range;

use foldhash::HashSet;

use super::plan::Plan;
use crate::change::Phase;
use crate::commit::journal::{Op, Place, Rename};
use crate::commit::options::BATCH_SIZE;
use crate::sys::stat::Kind;

/// Joins the steps of `plans`, phase by phase. Also returns the range of the main phase.
pub fn sequence(plans: &mut [Plan]) -> (Vec<Op>, Range<usize>) {
    let mut ops: Vec<_> = plans.iter_mut().flat_map(|plan| std::mem::take(&mut plan.opening)).collect();
    let [start, end, _] = [Phase::First, Phase::Main, Phase::Last].map(|phase| {
        ops.extend(plans.iter_mut().filter_map(|plan| plan.renames.remove(&phase)).flatten());
        ops.len()
    });
    ops.extend(plans.iter_mut().flat_map(|plan| std::mem::take(&mut plan.closing)));
    (ops, start..end)
}

/// Cuts `ops` into batches. Outside the `main` phase each step runs alone, since other programs rely on that order.
pub fn batches(ops: &[Op], main: Range<usize>) -> impl Iterator<Item = &[Op]> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next;
        next += if main.contains(&start) { first_batch_len(ops.get(start..main.end)?) } else { 1 };
        ops.get(start..next)
    })
}

/// How many of `ops` form the first batch. It is at least one.
fn first_batch_len<'a>(ops: &'a [Op]) -> usize {
    let (mut places, mut inodes, mut inwards) = (HashSet::default(), HashSet::default(), None);
    let joins = |op: &&'a Op| {
        let Op::Rename(Rename { from, to, node, displaced }) = op else { return false };
        let [from_slot, to_slot] = [from, to].map(|place| matches!(place, Place::Slot(_)));
        from_slot != to_slot
            // On a case-insensitive filesystem, a name that is taken out may equal one that is put in.
            && *inwards.get_or_insert(from_slot) == from_slot
            // On such a filesystem, or under a bind mount, two paths can name one entry.
            && std::iter::once(node).chain(displaced).all(|found| found.kind() != Kind::Dir && inodes.insert(found.ino))
            && places.insert(from)
            && places.insert(to)
    };
    ops.iter().take(BATCH_SIZE).take_while(joins).count().max(1)
}
