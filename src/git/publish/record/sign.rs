//! Signs a commit that was made in a sandbox, where the key is hidden. Git outside makes the same commit again.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::error::{Context, Error, Result};
use crate::git::program::{Git, line};

/// The headers and the message of a commit object.
pub struct CommitText<'a> {
    header: &'a [u8],
    pub message: &'a [u8],
}

impl<'a> CommitText<'a> {
    pub fn parse(id: &str, text: &'a [u8]) -> Result<Self> {
        let end = text.windows(2).position(|pair| pair == b"\n\n").ok_or_else(|| unreadable(id))?;
        let (header, message) = text.split_at(end + 2);
        Ok(Self { header, message })
    }

    fn fields(&self, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
        let lines = self.header.split(|&byte| byte == b'\n');
        lines.filter_map(move |line| line.strip_prefix(name.as_bytes())?.strip_prefix(b" "))
    }

    /// `git` with the name, email and date of the commit's `author` or `committer`.
    pub fn with_identity<'g>(&self, git: &Git<'g>, role: &'a str) -> Option<Git<'g>> {
        let parts = self.fields(role).next()?.split(|byte| b"<>".contains(byte));
        let mut parts = parts.map(|part| OsStr::from_bytes(part.trim_ascii()));
        // The `@` makes git read any number as seconds since the epoch.
        let (name, email, date) = (parts.next()?, parts.next()?, format!("@{}", parts.next()?.display()));
        let variable = |part: &str| format!("GIT_{}_{part}", role.to_uppercase());
        Some(git.with(&variable("NAME"), name).with(&variable("EMAIL"), email).with(&variable("DATE"), date))
    }
}

pub fn unreadable(id: &str) -> Error {
    Error::failed(format!("the commit {id} cannot be read"))
}

impl Git<'_> {
    /// Writes a commit of `tree`, signed if the user signs, and returns its id. No ref moves and no hook runs.
    pub(in crate::git) fn commit_tree(&self, tree: &str, parent: Option<&str>, message: &[u8]) -> Result<String> {
        let mut args = vec!["commit-tree", tree];
        args.extend(parent.iter().flat_map(|parent| ["-p", parent]));
        args.extend((self.signer.is_none() && self.is_to_sign()?).then_some("-S"));
        let id = line(&self.feed(&args, message)?);
        Ok(self.sign_outside(&id)?.unwrap_or(id))
    }

    /// Writes a signed copy of the commit `id`, and returns its id. `None` unless git is in a sandbox and the user signs.
    pub(super) fn sign_outside(&self, id: &str) -> Result<Option<String>> {
        let Some(signer) = self.signer.as_deref() else { return Ok(None) };
        if !signer.is_to_sign()? {
            return Ok(None);
        }
        let text = self.run(&["cat-file", "commit", id])?;
        let commit = CommitText::parse(id, &text)?;
        // `commit-tree` reads the tree and the parents, and nothing may be written to the real repository yet.
        let objects = tempfile::TempDir::with_prefix("overlay-run-").context(|| "cannot make a temporary directory")?;
        let signer = commit.with_identity(signer, "author").and_then(|git| commit.with_identity(&git, "committer"));
        let signer = signer.ok_or_else(|| unreadable(id))?.with("GIT_OBJECT_DIRECTORY", objects.path());
        let mut args = Vec::from(["commit-tree", "-S"].map(String::from));
        let parents = commit.fields("parent").map(|parent| ("commit", parent));
        for (kind, object) in commit.fields("tree").take(1).map(|tree| ("tree", tree)).chain(parents) {
            let object = str::from_utf8(object).ok().filter(|it| it.bytes().all(|byte| byte.is_ascii_hexdigit()));
            let bytes = self.run(&["cat-file", kind, object.ok_or_else(|| unreadable(id))?])?;
            args.extend((kind == "commit").then(|| "-p".into()));
            args.push(line(&signer.feed(&["hash-object", "-w", "--literally", "-t", kind, "--stdin"], &bytes)?));
        }
        let signed = line(&signer.feed(&Vec::from_iter(args.iter().map(String::as_str)), commit.message)?);
        let signed = signer.run(&["cat-file", "commit", &signed])?;
        self.feed(&["hash-object", "-w", "-t", "commit", "--stdin"], &signed).map(|id| Some(line(&id)))
    }

    fn is_to_sign(&self) -> Result<bool> {
        Ok(self.ask(&["config", "--type=bool", "commit.gpgSign"])?.is_some_and(|sign| sign == "true"))
    }
}
