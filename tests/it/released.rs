//! What a release stored still opens whole.
//!
//! Stored state names inodes and their birth and change times, so each fixture is a small ext4 image, with the trees
//! and the state directory that the released binary left. `scripts/check-compat --write-fixture` makes one.

use crate::support::manual::project;
use crate::support::{Run, Scratch, needs};

const IN_THE_IMAGE: &str = r#"
    gzip --decompress <"$1" >"$OUT/image"
    mount -o loop "$OUT/image" "$TREE" && cd "$TREE"
    sh "$2"
"#;

#[test]
fn kept_attempts_undo_records_and_an_interrupted_commit_of_format_1_still_work() {
    if !needs::root() || !needs::that(std::fs::exists("/dev/loop-control").unwrap(), "loop devices") {
        return;
    }
    let inputs = ["format-1.ext4.gz", "read-state.sh"].map(|name| project().join("tests/it/released").join(name));
    Scratch::new().command("unshare").args(["--mount", "sh", "-ec", IN_THE_IMAGE, "sh"]).args(inputs).run().succeeds();
}
