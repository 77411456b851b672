//! A builder loop on the library: try each idea on the tree, and commit those that pass verification.
//!
//! ```sh
//! cargo run --example builder_loop -- 'cargo test' 'cargo fmt' ./first-idea ./second-idea
//! ```
//!
//! `Job` does all this and more in one call. Here the steps are spelled out, to be changed.

use std::error::Error;

use overlay_run::{Attempt, AttemptOptions, Step, Tree, TreeOptions};

fn main() -> Result<(), Box<dyn Error>> {
    run(&std::env::args().skip(1).collect::<Vec<_>>())
}

/// Works on the tree around the current directory.
pub fn run(args: &[String]) -> Result<(), Box<dyn Error>> {
    let [verify, fix, ideas @ ..] = args else { return Err("usage: builder_loop VERIFY FIX IDEA...".into()) };
    let tree = Tree::find(".", &TreeOptions::default())?;
    for idea in ideas {
        let mut attempt = tree.begin(&AttemptOptions::default())?;
        if !attempt.run(Step::shell("builder", idea))?.succeeded() || !passes(&mut attempt, verify, fix)? {
            attempt.roll_back()?;
            println!("rolled back: {idea}");
            continue;
        }
        let report = attempt.commit()?;
        println!("committed: {idea}");
        for change in report.changes {
            println!("  {} by {}", change.path.display(), change.by.join(", "));
        }
    }
    Ok(())
}

/// Verifies and, if that fails, gives the fixer one chance.
fn passes(attempt: &mut Attempt, verify: &str, fix: &str) -> overlay_run::Result<bool> {
    let built = attempt.savepoint()?;
    if attempt.run(Step::shell("verify:1", verify))?.succeeded() {
        return Ok(true);
    }
    // The fixer starts from the builder's work, without what the failed verifier left lying about.
    attempt.return_to(&built)?;
    attempt.run(Step::shell("fix:1", fix))?;
    Ok(attempt.run(Step::shell("verify:1", verify))?.succeeded())
}
