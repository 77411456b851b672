// Trees and blobs, and what a user does to them. A rename moves a node between places, with all that is beneath it.
module tree

abstract sig Node {}
sig Dir extends Node {}
abstract sig Blob extends Node {}
// A file of the old tree or of the attempt.
sig Original extends Blob {}
// A file that the user has yet to make.
sig Draft extends Blob {}
one sig Root extends Dir {}

abstract sig Place { var holds: lone Node }
// A name in a directory.
sig Entry extends Place { dir: one Dir }
// A name in a staging area, which the user cannot reach.
sig Slot extends Place {}

// The blobs that the user has saved since the attempt began: each is a version that no plan expects.
var sig Saved in Blob {}
// The blobs that the user has deleted or saved over. Nothing else may ever be lost.
var sig Dropped in Blob {}

fun children[at: Place -> Node]: Node -> Node { ~dir.at }
fun beneath[at: Place -> Node, top: set Node]: set Node { top.*(children[at]) }
fun reachable[at: Place -> Node]: set Entry { dir.(beneath[at, Root]) }
// What a listing of the tree would show.
fun tree[at: Place -> Node]: Entry -> Node { reachable[at] <: at }

pred wellFormed[at: Place -> Node] {
  no Place.at & Root
  all n: Node | lone at.n
  no d: Dir | d in d.^(children[at])
}

// RENAME_EXCHANGE; or RENAME_NOREPLACE, if `b` is empty.
fun exchanged[at: Place -> Node, a, b: Place]: Place -> Node {
  at - (a + b) -> Node + a -> b.at + b -> a.at
}

pred saveInPlace[e: Entry] {
  some e.holds & (Blob - Saved)
  holds' = holds and Saved' = Saved + e.holds and Dropped' = Dropped
}

// Also how a file is created.
pred saveByRename[e: Entry] {
  e.holds in Blob
  some b: Draft - Saved | holds' = holds ++ e -> b and Saved' = Saved + b
  Dropped' = Dropped + e.holds
}

pred delete[e: Entry] {
  some e.holds & Blob
  holds' = holds - e -> Node and Saved' = Saved and Dropped' = Dropped + e.holds
}
