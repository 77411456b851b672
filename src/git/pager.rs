//! Finds the pager that `git diff` would use.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::layout::{Layout, Repository};
use super::program::{Git, Place};
use crate::process::Control;

impl Layout {
    /// A command for `sh -c`, by the order of git-var(1), with `pager.diff` before `core.pager`. `None` for no pager.
    pub fn pager(&self) -> Option<OsString> {
        // Outside a repository, git still reads the user's own settings.
        let (tree, control) = (self.tree.clone(), Control::default());
        let none = Repository { work_tree: tree.clone(), git_dir: tree.clone(), common_dir: tree };
        let layout = Self { repository: self.checked_out().cloned().or(Some(none)), ..self.clone() };
        let git = Git::new(&layout, Place::Outside(&control), std::env::vars_os().collect(), false, None).ok();
        let setting = |args: &[&str]| {
            let mut value = git.as_ref()?.run(&[&["config", "-z"], args].concat()).ok()?;
            value.pop().map(|_| OsString::from_vec(value))
        };
        let for_diff = match setting(&["--type=bool", "--get", "pager.diff"]) {
            Some(switch) if switch == "false" => return None,
            Some(_) => None,
            None => setting(&["--get", "pager.diff"]),
        };
        let has_less = || std::env::split_paths(&std::env::var_os("PATH")?).find(|dir| dir.join("less").is_file());
        let chosen = std::env::var_os("GIT_PAGER").or(for_diff).or_else(|| setting(&["--get", "core.pager"]));
        let chosen = chosen.or_else(|| std::env::var_os("PAGER")).or_else(|| has_less().map(|_| "less".into()));
        chosen.filter(|pager| !pager.is_empty() && pager != "cat")
    }
}
