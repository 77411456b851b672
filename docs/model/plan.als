// An attempt, and the steps that land it. Instead of one planner's order, it allows every order of the same shape.
module plan

open tree
open util/ordering[Step]

// `Rename` in src/commit/journal.rs.
sig Step {
  from, to: one Place,
  node: one Node,
  displaced: lone Node,
  // Where every node is after this step, if nobody interferes.
  result: Place -> lone Node
}

one sig Attempt {
  // The tree when the attempt began.
  base: Entry -> lone Node,
  // The new nodes, each built whole in a slot.
  staged: Place -> lone Node
}

fun firstStep: one Step { first }
fun lastStep: one Step { last }
fun following: Step -> Step { ordering/next }

fun oldTree: Entry -> Node { Attempt.base }
fun newTree: Entry -> Node { tree[last.result] }
fun oldNodes: set Node { Entry.oldTree }
fun newNodes: set Node { Place.(Attempt.staged) }
fun madeIn[p: Place]: set Node { beneath[Attempt.staged, (p & Slot).(Attempt.staged)] }
fun site[s: Step]: one Entry { (s.from + s.to) & Entry }

fact baseAndStagedAreApart {
  oldTree = tree[oldTree]
  newNodes = madeIn[Slot]
  no oldNodes & newNodes and no Draft & (oldNodes + newNodes)
  Entry.dir in Root + oldNodes + newNodes
  (Attempt.staged.Node & Entry).dir in newNodes
  wellFormed[oldTree + Attempt.staged]
}

fact stepsFollowOneAnother {
  all s: Step | let at = (s = first => oldTree + Attempt.staged else s.prev.result) {
    one site[s] and one (s.from + s.to) & Slot
    site[s] in reachable[at]
    s.node = s.from.at and s.displaced = s.to.at
    s.result = exchanged[at, s.from, s.to]
  }
}

fact stepsHaveThePlannersShape {
  // A node of the old tree is taken out into a slot that nothing has used.
  all s: to.Slot | no madeIn[s.to] and s.to not in s.prevs.(from + to)
  all s: Step | (s.to in Slot => s.node else s.displaced) in oldNodes
  // What has been put in is never moved again, and it does not go back where it was.
  all s: to.Entry | s.node not in s.nexts.(node + displaced) and s.to -> s.node not in oldTree
  newNodes + to.Entry.node in Entry.newTree
}
