//! A progress bar for commits that take a while.

use std::io::IsTerminal;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::context::Global;

/// A commit that is done sooner shows nothing.
const DELAY: Duration = Duration::from_millis(300);

/// The callback that draws a commit's progress, if a terminal shows it. The bar is cleared when it is dropped.
pub fn bar(global: &Global) -> Option<Arc<dyn Fn(u64, u64) + Send + Sync>> {
    if global.quiet || !std::io::stderr().is_terminal() {
        return None;
    }
    let (started, bar) = (OnceLock::new(), OnceLock::new());
    Some(Arc::new(move |done, total| {
        if started.get_or_init(Instant::now).elapsed() >= DELAY {
            let style = || {
                ProgressStyle::with_template("committing {wide_bar} {percent:>3}%")
                    .unwrap_or(ProgressStyle::default_bar())
            };
            bar.get_or_init(|| ProgressBar::new(total).with_style(style()).with_finish(ProgressFinish::AndClear))
                .set_position(done);
        }
    }))
}
