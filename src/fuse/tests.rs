//! Tests that the kernel's caches follow the layer back to a savepoint, under a real mount.

use std::io::Read;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::change::Root;
use crate::layer::{Contents, Layer, Options};
use crate::process::{Control, Exit, Launch, MountPlan, Namespace};
use crate::sys::dir::Dir;

const POPULATE: &str = "mkdir -p d/s e; echo one >d/s/f; seq 90000 >big; echo two >small; ln -s small link; : >e/g";

/// Reads everything that the kernel caches, and names that are absent too.
const VIEW: &str = "find . -type d -printf '%p %m %n %T@\\n' -o -printf '%p %y %m %n %s %T@ %l\\n' | sort
    find . -type f | sort | xargs cksum; for name in new made d/s/f d/new moved e/g; do test -e $name || echo no $name; done";

const CHANGES: [&str; 5] = [
    "echo more >>small; echo less >big; chmod 700 d e/g; touch -d @5 d/s/f; echo 1 >new",
    "mv d moved; rm -r e; mkdir made; mv small made/; ln -sf big link; ln big made/twin",
    "printf X | dd of=big conv=notrunc status=none; sed -i s/o/0/ small d/s/f; echo 1 >d/new; mv e d/s/",
    "mv d/s s; mv d s/d; mv s d; rm big; mkdir big",
    "rm -rf ./*",
];

#[test]
fn the_mount_shows_a_savepoint_again_after_a_return_to_it() {
    let (tree, held) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let path = tree.path().canonicalize().unwrap();
    assert!(Command::new("sh").args(["-ec", POPULATE]).current_dir(&path).status().unwrap().success());
    let (namespace, mut devices) =
        Namespace::create(&MountPlan { points: vec![path.clone()], source: "test".into() }).unwrap();
    let identity = if namespace.is_rootless() { Identity::of_this_process() } else { Identity::All };
    let contents = Contents::new(Dir::open(held.path()).unwrap(), 0, Default::default());
    let layer = Arc::new(Layer::new(Root::at(&path).unwrap(), contents, Options::default()).unwrap());
    let server = Server::start(layer.clone(), devices.remove(0), identity, Arc::default()).unwrap();
    let run = |script: &str| {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let launch = Launch {
            argv: ["sh", "-ec", script].map(Into::into).into(),
            env: std::env::vars_os().collect(),
            cwd: path.clone(),
            stdio: [None, Some(writer.into()), None],
            timeout: Some(Duration::from_secs(60)),
            foreground: false,
        };
        layer.begin_step("step");
        assert_eq!(namespace.run(launch, &Control::default()).unwrap(), Exit::Code(0), "{script}");
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        text
    };

    // First over the tree's own files, then over ones that the layer holds. The pause outlasts the unwatched start.
    for before in ["sleep 0.05", "echo 1 | tee -a big small d/s/f; ln small twin; mv e old; mkdir e; : >e/g"] {
        run(before);
        let (mark, shown) = (layer.mark(), run(VIEW));
        for change in CHANGES {
            run(change);
            assert_ne!(run(VIEW), shown, "{change}");
            server.invalidate(&layer.return_to(mark).unwrap());
            assert_eq!(run(VIEW), shown, "{change}");
        }
    }
    layer.contents().check().unwrap();
    drop(namespace);
    server.join();
}
