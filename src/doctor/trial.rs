//! Runs and commits a whole attempt on a scratch tree, with a scratch state directory.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use crate::attempt::{AttemptOptions, Tree};
use crate::error::{Context, Error, Result};
use crate::git::Layout;
use crate::runner::Step;
use crate::store::Store;

const SCRIPT: &str = r#"read -r old <old && echo "$old" >new"#;

/// The scratch tree is made outside `roots` if possible.
pub fn run(options: &AttemptOptions, roots: &[PathBuf]) -> Result<()> {
    crate::process::check_kernel()?;
    let making = || "cannot make a scratch tree";
    let base = std::env::temp_dir().canonicalize().ok();
    let base = base.filter(|base| !roots.iter().any(|root| base.starts_with(root))).unwrap_or("/tmp".into());
    let scratch = tempfile::TempDir::with_prefix_in("overlay-run-doctor-", base)
        .context(making)
        .map_err(|error| error.with_hint("set TMPDIR to a directory that you can write"))?;
    let path = scratch.path().canonicalize().context(making)?.join("tree");
    fs::create_dir(&path).and_then(|()| fs::write(path.join("old"), "read\n")).context(making)?;
    // `Tree::find` would pick up a repository that encloses the temporary directory.
    let store = Store::open(&scratch.path().join("state"), &path)?;
    let tree = Tree::new(Layout::plain(&path), store, path.clone());

    let null = || File::options().write(true).open("/dev/null").context(|| "cannot open /dev/null");
    let step = Step::new("builder", ["/bin/sh", "-c", SCRIPT]).without_stdin()?.stdout(null()?).stderr(null()?);
    let mut attempt = tree.begin(options)?;
    let record = attempt.run(step.detached().timeout(Duration::from_secs(30)))?;
    let was_captured = record.succeeded() && !path.join("new").exists();
    attempt.commit()?;
    match fs::read_to_string(path.join("new")).unwrap_or_default().as_str() {
        "read\n" if was_captured => Ok(()),
        _ => Err(Error::failed(format!("a write in the mount went astray; its step exited {}", record.exit_code))
            .with_hint("OVERLAY_RUN_LOG=debug shows more")),
    }
}
