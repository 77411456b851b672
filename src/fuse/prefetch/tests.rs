//! Tests prefetching under a real mount, with a clock that does not depend on the machine's load.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::change::Root;
use crate::fuse::{Counts, Identity, Server};
use crate::layer::{Contents, Layer, Options};
use crate::process::{Control, Exit, Launch, MountPlan, Namespace};
use crate::sys::dir::Dir;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn listings(clock: fn() -> Instant, script: &str) -> u64 {
    serve(clock, script).0
}

/// Runs `script` in a tree of 20 directories with 40 files each. Returns how many listings were served, and how many
/// directories had their lookups delayed.
fn serve(clock: fn() -> Instant, script: &str) -> (u64, u32) {
    let (tree, held) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let path = tree.path().canonicalize().unwrap();
    for dir in (1..=20).map(|number| path.join(number.to_string())) {
        fs::create_dir(&dir).unwrap();
        (1..=40).for_each(|number| fs::write(dir.join(number.to_string()), "").unwrap());
    }
    let (namespace, mut devices) =
        Namespace::create(&MountPlan { points: vec![path.clone()], source: "test".into() }).unwrap();
    let identity = if namespace.is_rootless() { Identity::of_this_process() } else { Identity::All };
    let contents = Contents::new(Dir::open(held.path()).unwrap(), 0, Default::default());
    let layer = Arc::new(Layer::new(Root::at(&path).unwrap(), contents, Options::default()).unwrap());
    let counts = Arc::<Counts>::default();
    let server = Server::start_with_clock(layer.clone(), devices.remove(0), identity, counts.clone(), clock).unwrap();
    layer.begin_step("step");
    let listing = server.prefetch(namespace.open_mount(0).unwrap());
    let launch = Launch {
        argv: ["sh", "-ec", script].map(Into::into).into(),
        env: std::env::vars_os().collect(),
        cwd: path,
        stdio: [None, None, None],
        timeout: Some(Duration::from_secs(60)),
        foreground: false,
    };
    assert_eq!(namespace.run(launch, &Control::default()).unwrap(), Exit::Code(0));
    let state = listing.prefetcher.state.lock();
    let delayed = state.entered - (state.last_undelayed - state.undelayed);
    drop(state);
    drop(listing);
    server.wait_for_helpers();
    drop(namespace);
    server.join();
    (counts.by_kind().find(|(kind, _)| kind == "readdir").map_or(0, |(_, count)| count), delayed)
}

#[test]
fn dense_lookups_are_served_by_listings_and_sparse_ones_are_not() {
    let look_up = |dirs| format!("for d in $(seq {dirs}); do for f in $(seq 40); do test -f $d/$f; done; done");
    let frozen = || *START;
    let slow = || {
        static SECONDS: AtomicU64 = AtomicU64::new(0);
        *START + Duration::from_secs(SECONDS.fetch_add(1, Relaxed))
    };
    assert!(listings(frozen, &look_up(20)) > 0);
    assert_eq!(listings(frozen, &look_up(1)), 0);
    assert_eq!(listings(slow, &look_up(20)), 0);
}

#[test]
fn lookups_that_block_their_listing_are_soon_not_delayed() {
    let append = "for d in $(seq 20); do for f in $(seq 40); do echo >>$d/$f; done; done";
    assert!((1..5).contains(&serve(|| *START, append).1));
}
