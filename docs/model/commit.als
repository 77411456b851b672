// One attempt from its builder to its end, with outside edits, failures, kills and power cuts between any two calls.
module commit

open tree
open plan

// The controls. Each is a design known to be wrong; overlay-run is the one with none of them.
abstract sig Flaw {}
// The builder writes in the tree. Rollback restores what is tracked and deletes the rest.
lone sig TwoBuckets extends Flaw { tracked: set Entry }
lone sig NoJournal, NoConfirm, NoSync extends Flaw {}

enum Phase { Building, Kept, Swapping, Landed, Reverting, Withdrawing, Returning, Committed, Reverted, RolledBack }

one sig Run {
  var phase: one Phase,
  // In memory, so a crash loses them: the step at hand, and `Aborter::reserved`.
  var step: lone Step,
  var spokenFor: set Place,
  // The tree as the attempt sees it.
  var layer: Entry -> lone Node,
  // What a power cut would leave.
  var durable: Place -> lone Node,
  var rescued: set Node
}

pred goTo[p: Phase, s: lone Step] { Run.phase' = p and Run.step' = s }
pred sync { Run.durable' = holds' }
// Renames reach the disk in order, at any time.
pred writeBack { sync or durable' = durable }
pred keepsTheRest { layer' = layer and rescued' = rescued and spokenFor' = spokenFor }
pred movesNothing { holds' = holds and writeBack }
pred moves[a, b: Place] { holds' = exchanged[holds, a, b] and writeBack }

// `OpenDirs::place`: a name can be used only while its directory is in the tree.
pred canReach[s: Step] { site[s] in reachable[holds] }
fun found[p: Place]: lone Node { (p & (Slot + reachable[holds])).holds }
pred is[a, b: lone Node] { some a and a = b }

// `unexpected` finds nothing in `top`: every node there is where `at` has it, and has not been saved.
pred asIn[at: Place -> Node, top: lone Node] {
  let nodes = beneath[holds, top] | no nodes & Saved and dir.nodes <: holds in at
}

// ---- The attempt

pred build {
  Run.phase = Building and goTo[Kept, none]
  Run.layer' = newTree and rescued' = rescued and spokenFor' = spokenFor
  holds' = (some TwoBuckets => newTree else holds) and sync
}

pred rollback {
  Run.phase = Kept and goTo[RolledBack, none]
  no layer' and rescued' = rescued and spokenFor' = spokenFor
  holds' = (some TwoBuckets => TwoBuckets.tracked <: oldTree else holds) and sync
}

// ---- The commit: src/commit/transaction.rs and steps/apply.rs

// Check, stage, and publish the journal. A conflict leaves the attempt kept.
pred prepare {
  Run.phase = Kept and goTo[Swapping, firstStep] and keepsTheRest
  all s: Step | site[s].holds = site[s].oldTree and asIn[oldTree, site[s].holds]
  holds' = holds + Attempt.staged and sync
}

// src/commit/steps/batches.rs, for batches of two.
pred shareAWave[s, t: Step] {
  no (s + t).(node + displaced) & Dir and no s.(from + to) & t.(from + to)
  (s + t).from in Slot or (s + t).to in Slot
}

// The step after `s`, if another thread may take it first.
fun beside[s: Step]: lone Step { { t: s.following | shareAWave[s, t] } }
pred isTaken[t: Step] { t.to in Slot => some t.to.holds else t.from.holds != t.node }
fun nextToTake[s: Step]: lone Step { (some t: beside[s] | isTaken[t]) => s.following.following else s.following }

// The look before a rename is left out, since a save can always follow it. The look after it is what counts.
pred swap {
  Run.phase = Swapping and keepsTheRest
  some due: Run.step, s: due + { t: beside[due] | not isTaken[t] } {
    canReach[s] and some s.from.holds and (some s.displaced iff some s.to.holds)
    moves[s.from, s.to]
    let cameOut = ((s.from + s.to) & Slot).holds', expected = (s.to in Slot => s.node else s.displaced) |
      (some NoConfirm or (cameOut = expected and no cameOut & Saved))
        => goTo[Swapping, s = due => nextToTake[s] else due] else goTo[Reverting, lastStep]
  }
}

// Sync, confirm all that was displaced, and rename the journal: the commit point.
pred land {
  Run.phase = Swapping and no Run.step and keepsTheRest
  holds' = holds and (some NoSync => writeBack else sync)
  (some NoConfirm or asIn[oldTree, Slot.holds]) => goTo[Landed, none] else goTo[Reverting, lastStep]
}

// The slots become the undo record, and the attempt is removed.
pred seal {
  Run.phase = Landed and goTo[Committed, none]
  no layer' and rescued' = rescued and spokenFor' = spokenFor
  holds' = holds and sync
}

// ---- Crashes. A call that fails ends the same way as a kill: by what is on disk.

pred restart {
  Run.phase in Swapping + Landed + Reverting + Withdrawing + Returning
  Run.phase = Landed => goTo[Landed, none] else goTo[Reverting, some NoJournal => none else lastStep]
  no spokenFor' and layer' = layer and rescued' = rescued
}

pred kill { restart and movesNothing }
pred powerCut { restart and holds' = Run.durable and sync }

// ---- Recovery: src/commit/recovery/abort.rs and recovery/mod.rs

pred goOn[s: Step, speaksFor: set Place] {
  goTo[Reverting, following.s] and Run.spokenFor' = Run.spokenFor + speaksFor
}

pred putBack[s: Step] {
  goOn[s, none]
  canReach[s] and some s.to.holds and no s.from.holds and (s.to.holds = s.node or s.to not in Run.spokenFor)
    => moves[s.to, s.from] else movesNothing
}

pred isAsBrought[s: Step, n: lone Node] {
  n = s.node and (n in newNodes => asIn[Attempt.staged, n])
}

pred takeBack[s: Step] {
  movesNothing
  let atFrom = found[s.from], atTo = found[s.to] |
    (is[atFrom, s.node] or (is[atTo, s.displaced] and not is[atFrom, s.displaced])) => goOn[s, none]
    else not is[atTo, s.node] => goOn[s, some s.displaced => s.from else none]
    else (no s.displaced or is[atFrom, s.displaced] or (some atFrom and s.from not in Run.spokenFor))
         and isAsBrought[s, atTo] => (goTo[Withdrawing, s] and spokenFor' = spokenFor)
    else goOn[s, s.from]
}

// `carry`: an exchange needs both names, and a rename needs the second to be free.
pred canCarry[s: Step, a, b: Place] { some a.holds and (some s.displaced iff some b.holds) }

// A rename that cannot be made is passed over, and an exchange that cannot be made is a call that fails.
pred cannotCarry[s: Step] { no s.displaced and movesNothing and goOn[s, s.from] }

// The user may have saved since `takeBack` looked, so what came out is looked at again.
pred withdraw[s: Step] {
  canCarry[s, s.to, s.from] => {
    moves[s.to, s.from]
    isAsBrought[s, s.to.holds] => goOn[s, none] else (goTo[Returning, s] and spokenFor' = spokenFor)
  } else cannotCarry[s]
}

pred giveBack[s: Step] {
  canCarry[s, s.from, s.to] => (moves[s.from, s.to] and goOn[s, s.from]) else cannotCarry[s]
}

pred revert {
  layer' = layer and rescued' = rescued
  some s: Run.step {
    Run.phase = Reverting and (s.to in Slot => putBack[s] else takeBack[s])
    or Run.phase = Withdrawing and withdraw[s]
    or Run.phase = Returning and giveBack[s]
  }
}

// Rescue what is not ours, sync, remove the journal, and delete the slots.
pred clearUp {
  Run.phase = Reverting and no Run.step and goTo[Reverted, none]
  let ours = { p: Slot | p.holds in madeIn[p] and asIn[Attempt.staged, p.holds] } |
    Run.rescued' = (Slot - ours).holds
  holds' = Entry <: holds and sync and layer' = layer and spokenFor' = spokenFor
}

// ---- Traces

// The user syncs each save, so a power cut is never to blame for its loss.
pred outsideEdit {
  not hasEnded
  some e: reachable[holds] | saveInPlace[e] or saveByRename[e] or delete[e]
  sync and goTo[Run.phase, Run.step] and keepsTheRest
}

pred hasEnded { Run.phase in Committed + Reverted + RolledBack }
pred stayEnded { hasEnded and goTo[Run.phase, none] and keepsTheRest and holds' = holds and sync }

fact traces {
  holds = oldTree and Run.durable = oldTree and Run.layer = oldTree and Run.phase = Building
  no step and no spokenFor and no rescued and no Saved + Dropped
  always (outsideEdit or {
    Saved' = Saved and Dropped' = Dropped
    build or rollback or prepare or swap or land or seal or kill or powerCut or revert or clearUp or stayEnded
  })
}

// ---- The promises

pred undisturbed { no Saved + Dropped }
fun inTree: set Node { beneath[holds, Root] }

// After a rollback, the tree differs from the old one by exactly what the user did.
pred rollbackChangesNothing {
  always (Run.phase = RolledBack => {
    oldTree - Entry -> Dropped in tree[holds]
    tree[holds] in oldTree + Entry -> Saved
    Saved - Dropped in inTree
  })
}

pred endsWhollyOldOrWhollyNew {
  always (undisturbed => {
    Run.phase = Reverted => tree[holds] = oldTree and Run.layer = newTree and no rescued
    Run.phase = Committed => tree[holds] = newTree and oldNodes in inTree + beneath[holds, Slot.holds]
  })
}

// Only what the attempt was based on may go to the undo record, which does not last. A save never does.
pred noVersionIsLost {
  always (hasEnded => {
    Saved - Dropped in inTree + beneath[holds, Run.rescued]
    oldNodes - Dropped in inTree + beneath[holds, Run.rescued + Slot.holds]
  })
}

check RollbackChangesNothing { no Flaw => rollbackChangesNothing }
  for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 6..6 steps expect 0
check RecoveryEndsWhollyOldOrWhollyNew { no Flaw and always undisturbed => endsWhollyOldOrWhollyNew }
  for exactly 2 Original, exactly 0 Draft, exactly 2 Dir, exactly 3 Entry, exactly 2 Slot, 3 Step, 13..13 steps expect 0
check NoVersionIsLost { no Flaw => noVersionIsLost }
  for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 12..12 steps expect 0
check NoDirectoryIsInsideItself { no Flaw => always wellFormed[holds] }
  for exactly 1 Original, exactly 0 Draft, exactly 3 Dir, exactly 3 Entry, exactly 1 Slot, 2 Step, 6..6 steps expect 0

// ---- The controls: each must break the promise that it is checked against.

check TwoBucketRollback { some TwoBuckets and one Flaw and always undisturbed => rollbackChangesNothing }
  for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 6..6 steps expect 1
check CommitWithNoJournal { some NoJournal and one Flaw => endsWhollyOldOrWhollyNew }
  for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 7..7 steps expect 1
check CommitWithNoSync { some NoSync and one Flaw => endsWhollyOldOrWhollyNew }
  for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 8..8 steps expect 1
check CommitWithNoConfirm { some NoConfirm and one Flaw => noVersionIsLost }
  for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 8..8 steps expect 1

// ---- The checks are not empty: these all happen within their bounds.

run RollbackAfterASave { no Flaw and eventually (Run.phase = RolledBack and some Saved) }
  for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 6..6 steps expect 1
run DirectoryMoveLandsDespiteAPowerCut {
  no Flaw and some s: to.Entry | s.node in oldNodes & Dir and some s.node.(children[oldTree])
  always undisturbed and eventually (powerCut and after eventually Run.phase = Committed)
} for exactly 2 Original, exactly 0 Draft, exactly 2 Dir, exactly 3 Entry, exactly 2 Slot, 3 Step, 13..13 steps expect 1
run EveryStepIsTakenAndReversed {
  no Flaw and always undisturbed
  eventually (tree[holds] = newTree and no Run.step and kill and eventually Run.phase = Reverted)
} for exactly 2 Original, exactly 0 Draft, exactly 2 Dir, exactly 3 Entry, exactly 2 Slot, 3 Step, 13..13 steps expect 1
run RecoveryIsItselfKilled {
  no Flaw and always undisturbed
  eventually (revert and holds' != holds and after (kill and eventually Run.phase = Reverted))
} for exactly 2 Original, exactly 0 Draft, exactly 2 Dir, exactly 3 Entry, exactly 2 Slot, 3 Step, 13..13 steps expect 1
run KilledWithOnlyALaterStepTaken {
  no Flaw and always undisturbed
  eventually (Run.step = firstStep and (some t: beside[firstStep] | isTaken[t]) and Run.phase = Swapping and kill)
  eventually Run.phase = Reverted
} for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 12..12 steps expect 1
run SaveDuringRecoveryGoesBack {
  no Flaw and eventually (Run.phase = Returning and eventually (Run.phase = Reverted and some Saved & inTree))
} for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 12..12 steps expect 1
run SaveIsRescued { no Flaw and eventually some Run.rescued & Saved }
  for exactly 2 Original, exactly 1 Draft, exactly 2 Dir, exactly 2 Entry, exactly 2 Slot, 2 Step, 12..12 steps expect 1
