//! Random commands, checkpoints, returns, forks, stops and kills must agree with plain copies of a directory.

use std::path::{Path, PathBuf};

use proptest::prelude::*;

use crate::checkpoints::Attempts;
use crate::player::runner;
use crate::support::{Run, Scratch, Snapshot, each_user};

pub const TREE: &str = "mkdir -p d/d e; echo one >a; seq 3000 >b; seq 70000 >d/a; echo two >d/d/b; ln -s a e/b";
const PATHS: [&str; 11] = ["a", "b", "c", "d", "e", "d/a", "d/b", "d/d", "d/d/b", "e/a", "e/b"];
/// Prints all that must be the same in the attempt and in its copy.
pub const LIST: &str = "
    find . -mindepth 1 -type d -printf '%p/ %m\\n' -o -printf '%p %y %m %s %n %l\\n' | sort
    find . -type f -exec cksum {} + | sort
";
/// Prints what a patch carries.
const LIST_PATCHED: &str = "
    find . -type l -printf '%p %l\\n' -o -type f -perm -100 -print | sort
    find . -type f -exec cksum {} + | sort
";

/// A number stands for one of the attempts, or of their numbers, modulo how many there are.
#[derive(Clone, Debug)]
enum Op {
    Exec { script: String, checkpoint: bool },
    Run(String),
    Checkpoint,
    Return(usize),
    Fork(Option<usize>),
    Switch(usize),
    Diff(usize, Option<usize>),
    Stop,
    Kill,
}

pub fn script() -> impl Strategy<Value = String> {
    let path = || prop::sample::select(&PATHS[..]);
    let command = (0..14, path(), path(), 1..1000u32).prop_map(|(kind, a, b, n)| match kind {
        0 => format!("echo {n} >{a}"),
        1 => format!("seq {n} 2000 >{a}"),
        2 => format!("seq {n} 80000 >{a}"),
        3 | 4 => format!("seq {n} >>{a}"),
        5 => format!("echo {n} | dd of={a} bs=301 seek={n} conv=notrunc"),
        6 => format!("truncate -s {} {a}", n * n / 2),
        7 | 8 => format!("mv -T {a} {b}"),
        9 => format!("rm -r {a}"),
        10 => format!("mkdir {a}"),
        11 => format!("chmod {} {a}", [755, 700, 751][n as usize % 3]),
        12 => format!("ln -sT {} {a}", ["a", "b", "missing"][n as usize % 3]),
        _ => format!("ln -T {a} {b}"),
    });
    let line = command.prop_map(|command| format!("({command}) 2>/dev/null || echo failed\n"));
    prop::collection::vec(line, 1..6).prop_map(|lines| lines.concat())
}

fn op() -> impl Strategy<Value = Op> {
    let number = || 0..60usize;
    prop_oneof![
        8 => (script(), any::<bool>()).prop_map(|(script, checkpoint)| Op::Exec { script, checkpoint }),
        1 => script().prop_map(Op::Run),
        2 => Just(Op::Checkpoint),
        5 => number().prop_map(Op::Return),
        2 => prop::option::of(number()).prop_map(Op::Fork),
        2 => number().prop_map(Op::Switch),
        2 => (number(), prop::option::of(number())).prop_map(|(from, to)| Op::Diff(from, to)),
        1 => Just(Op::Stop),
        1 => Just(Op::Kill),
    ]
}

/// What an attempt should hold.
#[derive(Clone)]
struct Model {
    name: String,
    now: PathBuf,
    /// Its start, and then each run and checkpoint.
    numbered: Vec<PathBuf>,
    is_live: bool,
}

struct Player<'a> {
    scratch: &'a Scratch,
    attempts: Attempts<'a>,
}

impl Player<'_> {
    fn copy(&self, from: &Path) -> PathBuf {
        let to = tempfile::tempdir_in(&self.scratch.out).unwrap().keep().join("copy");
        self.scratch.command("cp").arg("-a").args([from, &to]).run().succeeds();
        to
    }

    fn plainly(&self, dir: &Path, script: &str) -> String {
        self.scratch.command("sh").args(["-ec", script]).current_dir(dir).run().succeeds().stdout
    }

    fn verb(&self, args: &[&str]) -> String {
        self.scratch.overlay(args).run().succeeds().stdout
    }

    /// Runs `script` both with `verb` and in the model, and compares all that the two hold afterwards.
    fn both(&self, model: &Model, verb: &[&str], script: &str) {
        let script = format!("{script}{LIST}");
        assert_eq!(self.verb(&[verb, &["--", "sh", "-ec", &script]].concat()), self.plainly(&model.now, &script));
    }

    fn number(&self, model: &mut Model) {
        model.numbered.push(self.copy(&model.now));
    }

    fn play(&self, op: &Op, models: &mut Vec<Model>) {
        let (count, model) = (models.len(), &mut models[0]);
        let (name, last) = (&model.name.clone()[..], model.numbered.len() - 1);
        match *op {
            Op::Exec { ref script, checkpoint } => {
                self.both(model, &["exec", name, "--checkpoint"][..2 + usize::from(checkpoint)], script);
                model.is_live = true;
                if checkpoint {
                    self.number(model);
                }
            }
            Op::Run(ref script) => {
                self.play(&Op::Stop, models);
                self.both(&models[0], &["--keep", "--name", name], script);
                self.number(&mut models[0]);
            }
            Op::Checkpoint => {
                assert_eq!(self.verb(&["checkpoint", name]), format!("{}\n", last + 1));
                self.number(model);
            }
            Op::Return(to) if last > 0 => {
                let to = 1 + to % last;
                self.verb(&["rollback", "--to", &to.to_string(), name]);
                model.numbered.truncate(to + 1);
                model.now = self.copy(&model.numbered[to]);
                if model.is_live {
                    self.both(model, &["exec", name], "");
                }
            }
            Op::Fork(at) => {
                let at = at.filter(|_| last > 0).map(|at| 1 + at % last);
                let (new, option) = (format!("fork-{count}"), at.map(|at| format!("--at={at}")));
                self.verb(&Vec::from_iter(["fork", name, &new].into_iter().chain(option.as_deref())));
                let now = self.copy(at.map_or(&model.now, |at| &model.numbered[at]));
                let numbered = model.numbered[..=at.unwrap_or(last)].into();
                models.push(Model { name: new, now, numbered, is_live: false });
            }
            Op::Switch(to) => models.swap(0, to % count),
            Op::Diff(from, to) => {
                let (from, to) = (from % (last + 1), to.map(|to| to % (last + 1)));
                let (to_option, patched) = (to.map(|to| format!("--to={to}")), self.copy(&model.numbered[from]));
                let mut diff = self.scratch.overlay(&["diff", name, "--from", &from.to_string()]);
                std::fs::write(patched.with_file_name("patch"), diff.args(to_option).run().succeeds().stdout).unwrap();
                let apply = "find . -mindepth 1 -type d -empty -delete; [ ! -s ../patch ] || git apply ../patch";
                let wanted = self.plainly(to.map_or(&model.now, |to| &model.numbered[to]), LIST_PATCHED);
                assert_eq!(self.plainly(&patched, &format!("{apply}{LIST_PATCHED}")), wanted);
            }
            Op::Stop if std::mem::take(&mut model.is_live) => drop(self.verb(&["stop", name])),
            Op::Kill if std::mem::take(&mut model.is_live) => self.attempts.kill(name),
            Op::Return(_) | Op::Stop | Op::Kill => {}
        }
    }
}

fn check(ops: &[Op]) {
    let scratch = &Scratch::new();
    scratch.sh(TREE);
    let (player, untouched) = (Player { scratch, attempts: Attempts(scratch) }, scratch.exact_snapshot());
    player.verb(&["start", "first"]);
    let (now, numbered) = (player.copy(&scratch.tree), vec![player.copy(&scratch.tree)]);
    let mut models = vec![Model { name: "first".into(), now, numbered, is_live: true }];
    ops.iter().for_each(|op| player.play(op, &mut models));
    models[1..].iter().for_each(|model| player.both(model, &["exec", &model.name], ""));
    scratch.exact_snapshot().assert_same(&untouched);
    player.verb(&["commit", &models[0].name]);
    scratch.snapshot().assert_same(&Snapshot::of(&models[0].now));
}

#[test]
fn live_attempts_agree_with_plain_copies() {
    each_user(|_| {
        let test = |ops: Vec<Op>| {
            check(&ops);
            Ok(())
        };
        runner(3).run(&prop::collection::vec(op(), 1..30), test).unwrap();
    });
}
