//! Finds a repository's hash algorithm and content conversions, which a patch must match.
//!
//! `git apply` runs a file through the clean filter, `ident`, `working-tree-encoding` and line-ending conversion before
//! it looks for a hunk. So the patch has to be between the converted forms. Only git itself can produce those.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use git2::{ObjectType, Oid};

use crate::change::RelPath;
use crate::error::{Context, Result};
use crate::git::layout::Layout;
use crate::git::program::{BUDGET, Git, Place, line};
use crate::process::Control;

const ATTRIBUTES: [&str; 5] = ["filter", "ident", "working-tree-encoding", "text", "eol"];

type Converted = BTreeMap<RelPath, Vec<Vec<u8>>>;

/// The form of patches for one tree.
pub struct Format {
    layout: Layout,
    control: Control,
    is_sha256: bool,
    /// The files that git converts, by path in the tree, each with its values of the [`ATTRIBUTES`].
    converted: Converted,
    /// The `filter.*` settings, each as `key=value`. A sandbox has a fresh home, and would miss the user's own.
    filters: Vec<String>,
}

impl Format {
    /// Asks git about the files at `paths`. Without a repository, or without git, no file is converted.
    pub fn of<'p>(layout: &Layout, paths: impl Iterator<Item = &'p RelPath>) -> Self {
        let (layout, control) = (layout.clone(), Control::default());
        let mut format = Self { layout, control, is_sha256: false, converted: BTreeMap::new(), filters: Vec::new() };
        match format.ask_git(paths).and_then(|answers| Ok((answers, format.ask_for_filters()?))) {
            Ok(answers) => ((format.is_sha256, format.converted), format.filters) = answers,
            Err(error) => tracing::debug!("the patch ignores git's settings: {error}"),
        }
        format
    }

    fn git(&self) -> Result<Git<'_>> {
        let git = Git::new(&self.layout, Place::Outside(&self.control), std::env::vars_os().collect(), false, None)?;
        Ok(git.with("GIT_OPTIONAL_LOCKS", "0").with("GIT_ALLOW_PROTOCOL", ""))
    }

    fn in_work_tree(&self, git: &Git<'_>, path: &RelPath) -> Option<RelPath> {
        RelPath::within(&git.repository.work_tree, &self.layout.tree.join(path.as_path()))
    }

    fn ask_git<'p>(&self, paths: impl Iterator<Item = &'p RelPath>) -> Result<(bool, Converted)> {
        let git = self.git()?;
        let is_sha256 = git.ask(&["rev-parse", "--show-object-format"])?.is_some_and(|hash| hash == "sha256");
        let autocrlf = git.ask(&["config", "--type=bool-or-str", "core.autocrlf"])?.unwrap_or_default();
        let eol_is_crlf = git.ask(&["config", "core.eol"])?.is_some_and(|eol| eol == "crlf") && autocrlf != "input";
        let paths: Vec<_> = paths.filter_map(|path| Some((path, self.in_work_tree(&git, path)?))).collect();
        let input: Vec<_> = paths.iter().flat_map(|(_, name)| [&name[..], b"\0"].concat()).collect();
        let listing = git.feed(&[&["check-attr", "-z", "--stdin"], &ATTRIBUTES[..]].concat(), &input)?;
        // Each answer is a path, an attribute and a value.
        let values: Vec<_> = listing.split(|&byte| byte == 0).skip(2).step_by(3).collect();
        let is_set = |value: &[u8]| !matches!(value, b"unspecified" | b"unset");
        let is_converted = |values: &[&[u8]]| {
            let &[filter, ident, encoding, text, eol] = values else { return false };
            // Convert line endings only if git would restore the CRs. Otherwise the raw bytes give a more exact patch,
            // which also applies.
            let gets_crlf = eol == b"crlf" || (eol != b"lf" && (autocrlf == "true" || (is_set(text) && eol_is_crlf)));
            [filter, ident, encoding].into_iter().any(is_set) || (text != b"unset" && gets_crlf)
        };
        let answers = paths.iter().zip(values.chunks(ATTRIBUTES.len())).filter(|(_, values)| is_converted(values));
        let owned = |values: &[&[u8]]| values.iter().map(|value| value.to_vec()).collect();
        Ok((is_sha256, answers.map(|((path, _), values)| ((*path).clone(), owned(values))).collect()))
    }

    fn ask_for_filters(&self) -> Result<Vec<String>> {
        let listing = self.git()?.ask(&["config", "-z", "--get-regexp", r"^filter\."])?.unwrap_or_default();
        let setting = |entry: &str| {
            let (key, value) = entry.split_once('\n').unwrap_or((entry, "true"));
            format!("{key}={value}")
        };
        Ok(listing.split_terminator('\0').map(setting).collect())
    }

    /// Whether git applies the same conversions at both paths.
    pub fn converts_alike(&self, one: &RelPath, other: &RelPath) -> bool {
        self.converted.get(one) == self.converted.get(other)
    }

    /// Whether converting the file at `path` runs a program, which may do anything with its bytes and write anywhere.
    pub fn runs_filter(&self, path: &RelPath) -> bool {
        let driver = self.converted.get(path).and_then(|values| values.first());
        let prefix = driver.map(|driver| format!("filter.{}.", String::from_utf8_lossy(driver)));
        prefix.is_some_and(|prefix| self.filters.iter().any(|setting| setting.starts_with(&prefix)))
    }

    /// What git would store for a file at `path` that holds `bytes`, where that runs no filter. `None` if it stores
    /// them as they are.
    pub fn convert(&self, path: &RelPath, bytes: &[u8]) -> Result<Option<Vec<u8>>> {
        if !self.converted.contains_key(path) {
            return Ok(None);
        }
        let objects = tempfile::TempDir::with_prefix("overlay-run-").context(|| "cannot make a temporary directory")?;
        self.convert_with(&self.git()?.with("GIT_OBJECT_DIRECTORY", objects.path()), path, bytes).map(Some)
    }

    /// As [`Self::convert`], but may run a filter. Git converts a file only by storing it, so `git` must not be able to
    /// write to the real object directory.
    pub fn convert_with(&self, git: &Git<'_>, path: &RelPath, bytes: &[u8]) -> Result<Vec<u8>> {
        let name = self.in_work_tree(git, path).unwrap_or_else(|| path.clone());
        let mut args: Vec<_> = self.filters.iter().flat_map(|setting| ["-c", setting]).collect();
        args.extend(["-c", "core.safecrlf=false", "hash-object", "-w", "--stdin", "--path"]);
        let id = git.call_with(&args, Some(OsStr::from_bytes(&name)), bytes, BUDGET)?.checked(&args)?;
        git.run(&["cat-file", "blob", &line(&id)])
    }

    /// The id of a blob with these bytes; for `None`, the id that stands for no file.
    pub fn id(&self, bytes: Option<&[u8]>) -> Result<String> {
        match (bytes, self.is_sha256) {
            (None, is_sha256) => Ok("0".repeat(if is_sha256 { 64 } else { 40 })),
            (Some(bytes), true) => {
                self.git()?.feed(&["hash-object", "--no-filters", "--stdin"], bytes).map(|id| line(&id))
            }
            (Some(bytes), false) => {
                Oid::hash_object(ObjectType::Blob, bytes).map(|id| id.to_string()).context(|| "cannot hash a file")
            }
        }
    }
}
