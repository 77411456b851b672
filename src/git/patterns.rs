//! Matches paths against patterns in the syntax of `.gitignore`. No repository is needed.

use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::{Pattern, wildmatch};

use crate::change::RelPath;
use crate::error::{Error, Result};

/// The lines of a `.gitignore` at the top of the tree.
pub struct Patterns(Vec<Pattern>);

impl Patterns {
    /// Parses `lines`. A pattern that can never match is an error, because the user would believe that it protects
    /// something.
    pub fn new(lines: &[String]) -> Result<Self> {
        let parse = |line: &String| {
            // In git, `./src` matches nothing. The user means `/src`.
            let anchored = line.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(line);
            let climbs = anchored.split('/').any(|name| name == ".." || name == ".");
            let unclosed =
                anchored.rsplit_once('[').is_some_and(|(before, rest)| !before.ends_with('\\') && !rest.contains(']'));
            match &Vec::from_iter(gix_ignore::parse(anchored.as_bytes(), false))[..] {
                [(pattern, ..)] if !climbs && !unclosed => Ok(pattern.clone()),
                _ => Err(Error::usage(format!("the pattern {line:?} can match no path"))
                    .with_hint("write one line as in a .gitignore at the top of the tree, such as tests/** or *.lock")),
            }
        };
        lines.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the patterns match `path` or one of its ancestors.
    pub fn matches(&self, path: &RelPath, is_dir: bool) -> bool {
        let ends = path.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(end, _)| (end, true));
        ends.chain([(path.len(), is_dir)]).any(|(end, is_dir)| {
            let path = &path[..end];
            let name_start = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
            let mode = wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
            let applies = |pattern: &&Pattern| {
                pattern.matches_repo_relative_path(path.into(), name_start, Some(is_dir), Case::Sensitive, mode)
            };
            !path.is_empty() && self.0.iter().rfind(applies).is_some_and(|pattern| !pattern.is_negative())
        })
    }
}
