// Attempts of one name on their way to the trash and back, beside retention, the deleter and a commit.
//
// Each event is one system call, or one that nobody else can see until it is done. No event needs the process that made
// the last one, so every trace also stands for one with kills between its events.
module trash

// The controls. Each is a design known to be wrong; overlay-run is the one with none of them.
abstract sig Flaw {}
lone sig DeletesInPlace, SweepIgnoresLock, CutsBeforeSharing, MovesSharedFile extends Flaw {}

// A content file. It stands for the work of one run.
sig File {}
var sig Written, InTree, Edited in File {}

// `Unlisted` is a folder that is still being put together.
enum Place { Attempts, Trash, Garbage, Unlisted }

sig Folder {
  var place: lone Place,
  // The files that its log names, and those that it has a hard link to.
  var needs: set File,
  var links: set File,
  // The file of a run that has not been kept.
  var unkept: lone File
}
var sig Locked, Used in Folder {}

// For the promises only: the work that landed, or that the user or retention chose to give up.
var sig Settled in File {}

fun listed: set Folder { place.(Attempts + Trash) }
pred moves[f: Folder, to: lone Place] { place' = place - f -> Place + f -> to }
pred sameFiles { needs' = needs and links' = links and unkept' = unkept and Written' = Written and Used' = Used }
pred sameTree { InTree' = InTree and Edited' = Edited }
pred onlyMoves[f: Folder, to: lone Place] { moves[f, to] and sameFiles and sameTree }

// ---- Runs

// A run begins an attempt or continues the kept one, and logs a new file.
pred work[f: Folder] {
  f not in Locked and no f.unkept and (f.place = Attempts or (f not in Used and no place.Attempts))
  some new: File - Written {
    Written' = Written + new and needs' = needs + f -> new and links' = links + f -> new and unkept' = unkept + f -> new
  }
  moves[f, Attempts] and Locked' = Locked + f and Used' = Used + f and sameTree and Settled' = Settled
}

// The run keeps its attempt. So does whoever finds a dead run that was to be kept.
pred keep[f: Folder] {
  f.place = Attempts and some f.unkept and unkept' = unkept - f -> File and Locked' = Locked - f
  place' = place and needs' = needs and links' = links and Written' = Written and Used' = Used
  sameTree and Settled' = Settled
}

pred die[f: Folder] { f in Locked and Locked' = Locked - f and onlyMoves[f, f.place] and Settled' = Settled }

// ---- Rollback

// A run rolls back its new attempt, or `rollback` a kept one.
pred discard[f: Folder] {
  f.place = Attempts and (f in Locked => f.needs = f.unkept else no f.unkept)
  onlyMoves[f, Trash] and Locked' = Locked - f and Settled' = Settled
}

// Another command finds a dead run by its free lock.
pred sweep[f: Folder] {
  f.place = Attempts and f.needs = f.unkept and (f not in Locked or some SweepIgnoresLock)
  onlyMoves[f, Trash] and Locked' = Locked and Settled' = Settled
}

// To roll back only the last run: link the attempt into a new folder, move that to the trash, and then cut the log.
pred share[f: Folder] {
  f.place = Attempts and some f.unkept and f.needs != f.unkept
  some copy: Folder - Used {
    moves[copy, Unlisted] and Used' = Used + copy
    needs' = needs + copy -> f.needs and links' = links + copy -> f.links
  }
  unkept' = unkept and Written' = Written and Locked' = Locked and sameTree and Settled' = Settled
}

// If its maker has died, the folder is garbage.
pred finishSharing[f: Folder] {
  f.place = Unlisted and (onlyMoves[f, Trash] or onlyMoves[f, Garbage]) and Locked' = Locked and Settled' = Settled
}

pred cutLastRun[f: Folder] {
  f.place = Attempts and some f.unkept and f.needs != f.unkept
  some CutsBeforeSharing or f.unkept in place.Trash.needs
  needs' = needs - f <: unkept and links' = links - f <: unkept and unkept' = unkept - f -> File
  place' = place and Written' = Written and Used' = Used and Locked' = Locked - f and sameTree and Settled' = Settled
}

// ---- Out of the trash

// The rename never replaces an attempt. `--as` is left out, so the name must be free.
pred restore[f: Folder] {
  f.place = Trash and no place.Attempts and moves[f, Attempts] and unkept' = unkept - f -> File
  needs' = needs and links' = links and Written' = Written and Used' = Used
  Locked' = Locked and sameTree and Settled' = Settled
}

// Retention, or `gc --trash`, takes an entry out by one rename. The deleter works only on garbage.
pred evict[f: Folder] {
  f.place = Trash and onlyMoves[f, Garbage] and Locked' = Locked and Settled' = Settled + f.needs
}

pred unlink[f: Folder] {
  f.place = Garbage or (some DeletesInPlace and f.place = Trash)
  some gone: f.links | links' = links - f -> gone
  place' = place and needs' = needs and unkept' = unkept and Written' = Written and Used' = Used
  Locked' = Locked and sameTree and Settled' = Settled
}

// ---- The tree. commit.als shows that a commit is all or nothing, so here it is one event.

// A file that another folder links to is copied. Any other is moved.
pred commit[f: Folder] {
  f.place = Attempts and f not in Locked and no f.unkept and moves[f, Garbage] and sameFiles
  InTree' = InTree + f.needs - (some MovesSharedFile => none else (Folder - f).links)
  Edited' = Edited and Locked' = Locked and Settled' = Settled + f.needs
}

pred editInPlace {
  some file: InTree | Edited' = Edited + file
  place' = place and sameFiles and InTree' = InTree and Locked' = Locked and Settled' = Settled
}

pred rest { place' = place and sameFiles and sameTree and Locked' = Locked and Settled' = Settled }

fact traces {
  no place and no needs and no links and no unkept and no Written + InTree + Edited + Settled and no Locked + Used
  always (rest or editInPlace or some f: Folder {
    work[f] or keep[f] or die[f] or discard[f] or sweep[f] or share[f] or finishSharing[f] or cutLastRun[f]
    or restore[f] or evict[f] or unlink[f] or commit[f]
  })
}

// ---- The promises

pred whatIsListedIsWhole { always all f: listed | f.needs in f.links - Edited }
pred noWorkVanishes { always Written - Settled in listed.needs }
pred runningAttemptsStay { always Locked in place.Attempts }

check WhatIsListedIsWhole { no Flaw => whatIsListedIsWhole } for 3 Folder, 3 File, 12..12 steps expect 0
check NoWorkVanishes { no Flaw => noWorkVanishes } for 3 Folder, 3 File, 12..12 steps expect 0
check RunningAttemptsStay { no Flaw => runningAttemptsStay } for 3 Folder, 3 File, 12..12 steps expect 0

// ---- The controls: each must break the promise that it is checked against.

check DeleteInsideTheTrash { some DeletesInPlace and one Flaw => whatIsListedIsWhole }
  for 3 Folder, 3 File, 12..12 steps expect 1
check CommitMovesASharedFile { some MovesSharedFile and one Flaw => whatIsListedIsWhole }
  for 3 Folder, 3 File, 12..12 steps expect 1
check CutTheLogBeforeSharing { some CutsBeforeSharing and one Flaw => noWorkVanishes }
  for 3 Folder, 3 File, 12..12 steps expect 1
check SweepWithNoLock { some SweepIgnoresLock and one Flaw => runningAttemptsStay }
  for 3 Folder, 3 File, 12..12 steps expect 1

// ---- The checks are not empty: these all happen within their bounds.

run DeadRunIsRestoredAndLands {
  no Flaw and some f: Folder | eventually (die[f] and eventually (sweep[f] and eventually commit[f]))
} for 3 Folder, 3 File, 12..12 steps expect 1
run RolledBackRunOutlivesItsAttempt {
  no Flaw and some disj f, copy: Folder {
    eventually (cutLastRun[f] and eventually (commit[f] and eventually (no f.links and restore[copy] and #copy.needs = 2)))
  }
} for 3 Folder, 3 File, 12..12 steps expect 1
