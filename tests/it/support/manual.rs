//! Reading the manual's examples, and running them as they are written.

use std::path::Path;

use super::{Outcome, Run, Scratch};

/// Built in, because `nobody` may be unable to read the checkout.
pub const README: &str = include_str!("../../../README.md");

pub fn project() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The text of each block in `page` that is fenced as `language`.
pub fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// Runs `example` in the tree, with `overlay-run` on `PATH`.
#[track_caller]
pub fn follow(scratch: &Scratch, example: &str) -> Outcome {
    scratch.sh(r#"ln -sf "$OVERLAY_RUN" "$OUT/../bin/overlay-run""#);
    scratch.command("sh").args(["-ec", example]).run()
}
