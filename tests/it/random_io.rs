//! Random reads and writes on files that existed before, from several processes at once, held against a model.
//!
//! The model writes each process a list of orders, with the bytes that every read must give. A file has one owner, who
//! may change its size, or is shared in stripes that end in mid-page.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::filesystem::compile;
use crate::support::{Run, Scratch, each_user};

const WORKERS: usize = 4;
const ORDERS: usize = 400;
const PAGE: usize = 4096;
const STRIPE: usize = 10_000;
/// The largest file that the layer holds in memory.
const SMALL: usize = 256 << 10;
const SHARED: [usize; 3] = [STRIPE * WORKERS, STRIPE * WORKERS * 6, STRIPE * WORKERS * 15];
/// Enough that the layer starts to write small files out behind the step.
const OWNED: usize = 100;
const SIZES: [usize; 10] = [0, 1, 300, PAGE, 5000, 20_000, 70_000, SMALL - 1, SMALL, SMALL + 50_000];

/// An order is five 32-bit numbers, then its bytes. A file stays open, and so dirty, until an order closes it.
const WORKER: &str = r#"
    static char bytes[1 << 21], got[1 << 21]; static int fds[200]; char name[16];
    struct { unsigned kind, file, at, length, count; } o;
    for (int number = 0; fread(&o, sizeof o, 1, stdin); number++) {
        assert(fread(bytes, 1, o.count, stdin) == o.count);
        sprintf(name, "%u", o.file);
        if (!fds[o.file]) fds[o.file] = open(name, O_RDWR);
        int fd = fds[o.file], other, ok = 0; char *map;
        switch (o.kind) {
        case 'w': ok = pwrite(fd, bytes, o.count, o.at) == o.count; break;
        case 'r': ok = pread(fd, got, o.length, o.at) == o.count && !memcmp(got, bytes, o.count); break;
        case 'a': case 'o':
            other = open(name, O_WRONLY | (o.kind == 'a' ? O_APPEND : O_TRUNC));
            ok = write(other, bytes, o.count) == o.count && !close(other); break;
        case 'W': case 'R':
            map = mmap(0, o.at + o.count, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0); assert(map != MAP_FAILED);
            if (o.kind == 'W') memcpy(map + o.at, bytes, o.count);
            ok = !memcmp(map + o.at, bytes, o.count) && !munmap(map, o.at + o.count); break;
        case 't': ok = !ftruncate(fd, o.at); break;
        case 'f': ok = !fallocate(fd, 0, o.at, o.length); break;
        case 'p': ok = !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, o.at, o.length); break;
        case 'd': ok = lseek(fd, o.at, SEEK_DATA) == o.at; break;
        case 'e': ok = !fsync(fd) && !posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED); break;
        case 'c': ok = !close(fd); fds[o.file] = 0; break;
        case 'n': ok = !usleep(10000); break;
        }
        if (!ok) {
            fprintf(stderr, "order %d: %c in file %u at %u for %u: %m\n", number, o.kind, o.file, o.at, o.length);
            return 1;
        }
    }"#;

struct Model {
    seed: u64,
    draws: u64,
    /// What writes are cut from. It has no zeroes, so it passes for text and is never taken for a hole.
    noise: Vec<u8>,
    files: Vec<Vec<u8>>,
    orders: Vec<u8>,
}

impl Model {
    /// Fills the tree: the shared files first. Some of the others have a hole.
    fn new(scratch: &Scratch, seed: u64) -> Self {
        let mut model = Self { seed, draws: 0, noise: Vec::new(), files: Vec::new(), orders: Vec::new() };
        model.noise = (0..65_521).map(|_| 1 + model.below(255) as u8).collect::<Vec<_>>().repeat(16);
        for (file, size) in SHARED.into_iter().chain(SIZES.into_iter().cycle().take(OWNED)).enumerate() {
            let hole = if file % 7 == 6 { size / 2 } else { 0 };
            let bytes = model.noise(size - hole);
            fs::File::create(scratch.tree.join(file.to_string())).unwrap().write_all_at(&bytes, hole as u64).unwrap();
            model.files.push([vec![0; hole], bytes].concat());
        }
        model
    }

    fn below(&mut self, limit: usize) -> usize {
        self.draws += 1;
        xxhash_rust::xxh3::xxh3_64_with_seed(&self.draws.to_le_bytes(), self.seed) as usize % limit
    }

    fn noise(&mut self, length: usize) -> Vec<u8> {
        let start = self.below(self.noise.len() - length);
        self.noise[start..start + length].to_vec()
    }

    /// A script that starts the workers on new orders, and fails unless they all succeed.
    fn round(&mut self, scratch: &Scratch, name: &str) -> String {
        for worker in 0..WORKERS {
            let owned: Vec<_> = (SHARED.len()..self.files.len()).skip(worker).step_by(WORKERS).collect();
            for number in 0..ORDERS {
                match (self.below(4), self.below(owned.len())) {
                    (0, _) => self.draw_in_stripe(worker),
                    (_, index) => self.draw_in_owned(owned[index]),
                }
                if number % 50 == 49 {
                    self.order(b'n', 0, 0, 0);
                }
            }
            for file in owned {
                self.order(b'e', file, 0, 0);
                self.order(b'r', file, 0, self.files[file].len() + 1);
                // So that the step ends with dirty pages.
                self.order(b'w', file, 0, 1);
            }
            fs::write(scratch.out.join(format!("{name}.{worker}")), std::mem::take(&mut self.orders)).unwrap();
        }
        format!(
            r#"for orders in "$OUT"/{name}.*; do "$OUT/worker" <"$orders" & set -- "$@" $!; done; for job; do wait $job; done"#
        )
    }

    fn draw_in_owned(&mut self, file: usize) {
        let size = self.files[file].len();
        let reach = [size + 1, size + 1, size + 1, size + 2 * PAGE, SMALL + 9000][self.below(5)];
        let most = [20, 20, 5000, 5000, 70_000][self.below(5)];
        let (at, length) = (self.below(reach.min(3 * SMALL)), 1 + self.below(most));
        let within = length.min(size.saturating_sub(at));
        match b"wwwwwwrrrrWWWRRaaottfpdeeeccc"[self.below(29)] {
            b'W' | b'R' if within == 0 => self.order(b'r', file, at, length),
            kind @ (b'W' | b'R') => self.order(kind, file, at, within),
            kind => self.order(kind, file, at, length),
        }
    }

    fn draw_in_stripe(&mut self, worker: usize) {
        let file = self.below(SHARED.len());
        let start = (self.below(SHARED[file] / STRIPE / WORKERS) * WORKERS + worker) * STRIPE;
        let skipped = self.below(STRIPE);
        let length = 1 + self.below(STRIPE - skipped);
        match b"wwwrrrWWWRRpdeec"[self.below(16)] {
            // The kernel does not order a FUSE hole against another process's mapping of the same page.
            b'p' => self.order(b'p', file, start.next_multiple_of(PAGE), PAGE),
            kind => self.order(kind, file, start + skipped, length),
        }
    }

    /// Carries out an order in the model, and adds it to the list.
    fn order(&mut self, kind: u8, file: usize, at: usize, length: usize) {
        let mut bytes = if b"wWao".contains(&kind) { self.noise(length) } else { Vec::new() };
        let held = &mut self.files[file];
        let existing = at.min(held.len())..(at + length).min(held.len());
        let grow = |held: &mut Vec<u8>, size: usize| held.extend(vec![0; size.saturating_sub(held.len())]);
        match kind {
            b'w' | b'W' => {
                grow(held, at + length);
                held[at..at + length].copy_from_slice(&bytes);
            }
            b'r' | b'R' => bytes = held[existing].to_vec(),
            b'a' => held.extend(&bytes),
            b'o' => held.clone_from(&bytes),
            b't' if at < held.len() => held.truncate(at),
            b't' => grow(held, at),
            b'f' => grow(held, at + length),
            b'p' => held[existing].fill(0),
            // Zeroes may or may not be a hole.
            b'd' if held.get(at).is_none_or(|&byte| byte == 0) => return,
            _ => {}
        }
        self.orders.extend([kind.into(), file, at, length, bytes.len()].map(|n| (n as u32).to_ne_bytes()).concat());
        self.orders.extend(bytes);
    }

    #[track_caller]
    fn assert_landed(&self, scratch: &Scratch) {
        for (file, expected) in self.files.iter().enumerate() {
            let found = fs::read(scratch.tree.join(file.to_string())).unwrap();
            let first = || found.iter().zip(expected).position(|(found, expected)| found != expected);
            assert!(
                found == *expected,
                "file {file}: {} bytes for {}, from {:?}",
                found.len(),
                expected.len(),
                first()
            );
        }
    }
}

/// `PROPTEST_RNG_SEED` asks for another search.
fn prepare(scratch: &Scratch, salt: u64) -> Model {
    compile(scratch, "worker", WORKER);
    let seed = std::env::var("PROPTEST_RNG_SEED").map_or(1, |seed| seed.parse().expect("a number"));
    Model::new(scratch, seed ^ salt << 32)
}

#[test]
fn random_io_by_several_processes_is_rolled_back_then_committed_then_undone() {
    each_user(|scratch| {
        let mut model = prepare(scratch, 0);
        let round = model.round(scratch, "only");
        let (before, exactly) = (scratch.snapshot(), scratch.exact_snapshot());
        scratch.attempt(&["-q"], &format!("{round}; exit 7")).exits(7);
        scratch.exact_snapshot().assert_same(&exactly);

        let mut running = scratch.builder(&["-q"], &format!("{round}; pause")).start();
        let threads = scratch.while_paused(&mut running, |running| {
            scratch.sh(&format!("cat /proc/{}/task/*/comm || true", running.child.id()))
        });
        running.finish().succeeds();
        assert!(threads.lines().any(|name| name == "write-behind"), "{threads}");
        model.assert_landed(scratch);
        scratch.overlay(&["undo"]).run().succeeds();
        scratch.snapshot().assert_same(&before);
    });
}

#[test]
fn random_io_goes_on_from_a_kept_attempt_and_from_a_savepoint() {
    each_user(|scratch| {
        let mut model = prepare(scratch, 1);
        let [kept, retried, verifier] = ["kept", "retried", "verifier"].map(|name| model.round(scratch, name));
        scratch.attempt(&["-q", "--keep", "--name=io"], &kept).succeeds();
        let builder = format!("{retried}; echo $OVERLAY_RUN_TRY; test $OVERLAY_RUN_TRY = 2");
        let options = ["-q", "--name=io", "--retries=1", "--verify", &format!("set -e; {verifier}")];
        assert_eq!(scratch.attempt(&options, &builder).succeeds().stdout, "1\n2\n");
        model.assert_landed(scratch);
    });
}
