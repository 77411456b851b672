//! Orders the steps of all roots, and finds the runs among them that can be taken side by side.
//!
//! The steps of a wave move no directory, go the same way, and share no place or inode. So any of them can be taken or
//! reversed whatever became of the others, and recovery need not know of waves.

use std::collections::HashSet;
use std::ops::Range;

use super::plan::Plan;
use crate::change::Phase;
use crate::commit::journal::{Op, Place, Rename};
use crate::commit::options::BATCH_SIZE;
use crate::sys::stat::Kind;

/// Joins the steps of `plans`, phase by phase. Also returns where the main phase lies among them.
pub fn sequence(plans: &mut [Plan]) -> (Vec<Op>, Range<usize>) {
    let mut ops: Vec<_> = plans.iter_mut().flat_map(|plan| std::mem::take(&mut plan.opening)).collect();
    let [start, end, _] = [Phase::First, Phase::Main, Phase::Last].map(|phase| {
        ops.extend(plans.iter_mut().filter_map(|plan| plan.renames.remove(&phase)).flatten());
        ops.len()
    });
    ops.extend(plans.iter_mut().flat_map(|plan| std::mem::take(&mut plan.closing)));
    (ops, start..end)
}

/// Cuts `ops` into waves. Outside the `main` phase each step goes alone, since other programs rely on that order.
pub fn batches(ops: &[Op], main: Range<usize>) -> impl Iterator<Item = &[Op]> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let start = next;
        next += if main.contains(&start) { first_batch_len(ops.get(start..main.end)?) } else { 1 };
        ops.get(start..next)
    })
}

/// How many of `ops` make their first wave: one at least.
fn first_batch_len<'a>(ops: &'a [Op]) -> usize {
    let (mut places, mut inodes, mut inwards) = (HashSet::new(), HashSet::new(), None);
    let joins = |op: &&'a Op| {
        let Op::Rename(Rename { from, to, node, displaced }) = op else { return false };
        let [from_slot, to_slot] = [from, to].map(|place| matches!(place, Place::Slot(_)));
        from_slot != to_slot
            // Where case is ignored, a name that is taken out may be the one that is put in.
            && *inwards.get_or_insert(from_slot) == from_slot
            // There, or under a bind mount, two places can be one entry.
            && std::iter::once(node).chain(displaced).all(|found| found.kind() != Kind::Dir && inodes.insert(found.ino))
            && places.insert(from)
            && places.insert(to)
    };
    ops.iter().take(BATCH_SIZE).take_while(joins).count().max(1)
}
