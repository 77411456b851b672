//! Classifies a path within a git directory by its name: object, ref, hook, config and so on.

pub mod configured_paths;
pub mod sequencer;

use std::borrow::Cow;

use crate::change::RelPath;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A content-addressed file: a loose object, part of a pack, an LFS object or a shared index.
    Object,
    /// A directory that holds such files.
    ObjectDir,
    /// A cache that git can do without.
    Derived,
    Lock,
    /// A file such as `FETCH_HEAD`, which git overwrites each time it runs the command that writes it.
    Scratch,
    Index,
    /// A ref, a log, a list of refs, or a directory of them.
    Ref,
    /// `commondir` or a list of alternates, which redirects git to another directory.
    Pointer,
    /// A directory that holds hooks, or something else that git may run.
    HookDir,
    Hook,
    Config,
    /// The to-do list or options of a rebase or a cherry-pick in progress, which can name programs.
    Todo,
    Plain,
}

impl Role {
    pub fn of(within: &[u8]) -> Self {
        match Self::of_exact(within) {
            // Where the filesystem ignores case, git takes `HOOKS` for `hooks`.
            Self::Plain => Some(Self::of_exact(&fold_case(within)))
                .filter(|role| role.can_run_code() || *role == Self::Pointer)
                .unwrap_or(Self::Plain),
            role => role,
        }
    }

    fn of_exact(within: &[u8]) -> Self {
        let names: Vec<&[u8]> = within.split(|&byte| byte == b'/').collect();
        let is_hex = |name: &[u8]| name.iter().all(u8::is_ascii_hexdigit);
        match names[..] {
            [b"hooks" | b"rebase-merge" | b"rebase-apply" | b"sequencer" | b"remotes" | b"branches"] => Self::HookDir,
            [b"rebase-merge" | b"rebase-apply" | b"sequencer", name] if sequencer::is_screened(name) => Self::Todo,
            // The old ways to define a remote, whose URL can name a program.
            [b"remotes" | b"branches", ..] => Self::Hook,
            [b"hooks", name] if name.ends_with(b".sample") => Self::Plain,
            [b"hooks", ..] => Self::Hook,
            [b"config" | b"config.worktree"] => Self::Config,
            [b"commondir"] | [b"objects", b"info", b"alternates" | b"http-alternates"] => Self::Pointer,
            [name] | [b"refs" | b"logs" | b"reftable" | b"objects" | b"info", .., name] if name.ends_with(b".lock") => {
                Self::Lock
            }
            [b"objects", b"info", b"packs" | b"commit-graph" | b"commit-graphs", ..] => Self::Derived,
            [b"objects", b"pack", name, ..] if name.starts_with(b"multi-pack-index") => Self::Derived,
            [b"objects"] | [b"objects", b"pack" | b"info"] => Self::ObjectDir,
            [b"objects", fan] if fan.len() == 2 && is_hex(fan) => Self::ObjectDir,
            [b"objects", fan, rest] if fan.len() == 2 && rest.len() >= 38 && is_hex(fan) && is_hex(rest) => {
                Self::Object
            }
            [b"objects", b"pack", name] if super::objects::packs::is_part_of_a_pack(name) => Self::Object,
            [b"lfs"] | [b"lfs", b"objects"] | [b"lfs", b"objects", _] | [b"lfs", b"objects", _, _] => Self::ObjectDir,
            [b"lfs", b"objects", _, _, name] if name.len() == 64 && is_hex(name) => Self::Object,
            [name] if name.strip_prefix(b"sharedindex.").is_some_and(is_hex) => Self::Object,
            [b"FETCH_HEAD" | b"ORIG_HEAD" | b"COMMIT_EDITMSG"] | [b"info", b"refs"] => Self::Scratch,
            [b"index"] => Self::Index,
            [b"HEAD" | b"packed-refs"] | [b"refs" | b"logs" | b"reftable", ..] => Self::Ref,
            _ => Self::Plain,
        }
    }

    /// Whether a change to such a path can make git run a program.
    pub fn can_run_code(self) -> bool {
        matches!(self, Self::HookDir | Self::Hook | Self::Config | Self::Todo)
    }
}

/// Normalises `path` as a case-insensitive filesystem would. FAT also ignores dots and spaces at the end of a name, and
/// HFS+ ignores some invisible characters.
pub fn fold_case(path: &[u8]) -> Cow<'_, [u8]> {
    let is_folded = |name: &[u8]| {
        name.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) && !matches!(name, [.., b'.' | b' '])
    };
    if path.split(|&byte| byte == b'/').all(is_folded) {
        return path.into();
    }
    let is_invisible = |letter| matches!(letter, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    // Converting to upper case first splits ligatures, such as the one in `conﬁg`.
    let text = String::from_utf8_lossy(path).replace(is_invisible, "").to_uppercase().to_lowercase();
    Vec::from_iter(text.split('/').map(|name| name.trim_end_matches(['.', ' ']))).join("/").into_bytes().into()
}

/// Whether `path` is named like an object or a pack. Git never rewrites one in place, but often updates its mtime.
pub fn is_named_after_contents(path: &RelPath) -> bool {
    let dir = path.ancestors().nth(2);
    let within = dir.and_then(|dir| path.strip(&dir));
    [Some(path.name()), within].into_iter().flatten().any(|within| Role::of_exact(within) == Role::Object)
}

/// Whether `path` may be an index or a list of refs, whose old entries are needed to tell a rewrite from a change.
pub fn is_index(path: &RelPath) -> bool {
    matches!(path.name(), b"index" | b"index.lock")
        || path.name().starts_with(b"next-index-")
        || super::refs::may_hold_refs(path)
}
