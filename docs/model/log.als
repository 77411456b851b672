// An attempt's log and its contents while a step writes, with a kill or a power cut between any two calls.
module log

open util/ordering[Write] as writes
open util/ordering[Batch] as batches

// The controls. Each is a design known to be wrong; overlay-run is the one with none of them.
abstract sig Flaw {}
lone sig NoContentChecksum, SkipsBadBatch, OverwritesSealed, ReleasesEarly, ReleasesKept, NoContentSync extends Flaw {}

sig Path {}
// The builder makes these in order. Each stands for the bytes of one version of a file, and for their checksum.
sig Write { target: one Path }
// A place for bytes in the content files.
sig Extent {}
// A batch says what some paths now are. It has a checksum, so it is read whole or not at all.
sig Batch { extent: Path -> lone Extent, checksum: Path -> lone Write }

enum Phase { Running, Killed, PowerCut }

one sig Attempt {
  var phase: one Phase,
  // In memory, so a crash loses them: the last write, the layer, and the batch that the flusher is about to append.
  var latest: lone Write,
  var layer: Path -> lone Extent,
  var dirty: set Path,
  var sealed: lone Batch,
  // The files, as the page cache has them.
  var stored: Extent -> lone Write,
  var logged: set Batch,
  // What a power cut may spoil.
  var unsynced: set Extent + Batch,
  // The batches that end a run which was kept.
  var marks: set Batch,
  // For the promises only: the batches that were ever appended.
  var appended: set Batch
}

fun upTo[b: Batch]: set Batch { b + batches/prevs[b] }
fun lastFor[bs: set Batch, p: Path]: lone Batch { batches/max[{ b: bs | some b.extent[p] }] }
fun extents[bs: set Batch]: Path -> Extent { { p: Path, e: lastFor[bs, p].extent[p] } }
fun checksums[bs: set Batch]: Path -> Write { { p: Path, w: lastFor[bs, p].checksum[p] } }
// The files as the builder saw them after `w`.
fun stateAfter[w: lone Write]: Path -> Write { { p: Path, v: writes/max[(w + writes/prevs[w]) & target.p] } }

// ---- The step and the flusher

// What no write may alter: the extents that the sealed batch, the end of the log or a mark names.
fun held: set Extent {
  Path.(Attempt.sealed.extent)
  + (Path - (some ReleasesEarly => Attempt.sealed.extent.Extent else none)).(extents[Attempt.logged])
  + (some ReleasesKept => none else { e: Extent | some m: Attempt.marks | e in Path.(extents[upTo[m]]) })
}

// A released extent may be used again at once, which is the worst that can happen to its bytes.
pred write {
  some w: (some Attempt.latest => Attempt.latest.(writes/next) else writes/first), e: Extent {
    e not in (Path - w.target).(Attempt.layer)
    e not in held or (some OverwritesSealed and e = Attempt.layer[w.target])
    Attempt.latest' = w and Attempt.dirty' = Attempt.dirty + w.target
    Attempt.layer' = Attempt.layer ++ w.target -> e
    Attempt.stored' = Attempt.stored ++ e -> w and Attempt.unsynced' = Attempt.unsynced + e
  }
  sealed' = sealed and logged' = logged and marks' = marks and appended' = appended
}

// The flusher takes all dirty paths at one moment, and seals their bytes.
pred seal {
  no sealed and some dirty
  some b: batches/min[Batch - Attempt.logged] {
    b.extent = Attempt.dirty <: Attempt.layer and b.checksum = b.extent.(Attempt.stored)
    Attempt.sealed' = b and no dirty'
  }
  latest' = latest and layer' = layer and stored' = stored and unsynced' = unsynced
  logged' = logged and marks' = marks and appended' = appended
}

// It does not sync. Only after this are the bytes of the versions that the batch replaces released.
pred append {
  some sealed and no sealed'
  logged' = logged + sealed and appended' = appended + sealed and unsynced' = unsynced + sealed
  latest' = latest and layer' = layer and dirty' = dirty and stored' = stored and marks' = marks
}

// A run ends and is kept. A crash before the last sync has returned finds the state before this.
pred keep {
  no sealed and no dirty and some logged
  Attempt.marks' = Attempt.marks + batches/max[Attempt.logged]
  Attempt.unsynced' = (some NoContentSync => Attempt.unsynced & Extent else none)
  latest' = latest and layer' = layer and dirty' = dirty and sealed' = sealed
  stored' = stored and logged' = logged and appended' = appended
}

// ---- Crashes. A batch that is half written counts as not logged.

pred forget {
  latest' = latest and no layer' and no dirty' and no sealed' and no unsynced' and marks' = marks and appended' = appended
}
pred kill { Attempt.phase' = Killed and forget and stored' = stored and logged' = logged }

// Any of the unsynced batches may be lost, and an unsynced extent may hold anything.
pred powerCut {
  Attempt.phase' = PowerCut and forget
  logged - unsynced in logged' and logged' in logged
  (Extent - Attempt.unsynced) <: Attempt.stored' = (Extent - Attempt.unsynced) <: Attempt.stored
}

pred stayDead { phase' = phase and forget and stored' = stored and logged' = logged }

fact traces {
  Attempt.phase = Running and no latest and no layer and no dirty and no sealed
  no stored and no logged and no unsynced and no marks and no appended
  always (Attempt.phase = Running => (kill or powerCut or (phase' = phase and (write or seal or append or keep))) else stayDead)
}

// ---- Reading a dead run's attempt

// Replay stops at the first batch that is not whole.
fun replayed: set Batch { some SkipsBadBatch => Attempt.logged else { b: Batch | upTo[b] in Attempt.logged } }
fun bytes[bs: set Batch]: Path -> Write { extents[bs].(Attempt.stored) }
// A commit refuses such an attempt.
pred isDamaged[bs: set Batch] { no NoContentChecksum and bytes[bs] != checksums[bs] }

// ---- The promises

pred landsOnlyAStateThatItHad {
  always (Attempt.phase != Running and not isDamaged[replayed] => {
    no bytes[replayed] or some w: Attempt.latest + writes/prevs[Attempt.latest] | bytes[replayed] = stateAfter[w]
  })
}

pred killLosesNoFlush {
  always (Attempt.phase = Killed => replayed = Attempt.appended and bytes[replayed] = checksums[replayed])
}

pred keptRunsStayWhole {
  always all m: Attempt.marks | m in replayed and bytes[upTo[m]] = checksums[upTo[m]]
}

check LandsOnlyAStateThatItHad { no Flaw => landsOnlyAStateThatItHad }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 0
check KillLosesNoFlush { no Flaw => killLosesNoFlush }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 0
check KeptRunsStayWhole { no Flaw => keptRunsStayWhole }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 0

// ---- The controls: each must break the promise that it is checked against.

check ContentsWithNoChecksum { some NoContentChecksum and one Flaw => landsOnlyAStateThatItHad }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 1
check ReplayPastABadBatch { some SkipsBadBatch and one Flaw => landsOnlyAStateThatItHad }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 1
check WriteOverSealedBytes { some OverwritesSealed and one Flaw => killLosesNoFlush }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 1
check ReleaseBeforeTheAppend { some ReleasesEarly and one Flaw => killLosesNoFlush }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 1
check ReleaseWhatAMarkNames { some ReleasesKept and one Flaw => keptRunsStayWhole }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 1
check KeepWithNoSyncOfContents { some NoContentSync and one Flaw => keptRunsStayWhole }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 1

// ---- The checks are not empty: these all happen within their bounds.

run KilledAfterAnExtentIsUsedAgain {
  no Flaw and eventually (Attempt.phase = Killed and some b: replayed | b.checksum not in b.extent.(Attempt.stored))
} for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 1
run PowerCutLeavesAnEarlierState {
  no Flaw and eventually (some replayed and replayed != Attempt.appended and not isDamaged[replayed])
} for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 1
run PowerCutDamagesOnlyTheLastRun { no Flaw and eventually (some marks and isDamaged[replayed]) }
  for 2 Path, 4 Write, 4 Extent, 3 Batch, 13..13 steps expect 1
