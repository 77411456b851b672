//! Works out where a plain `git push` sends the current branch, by the rules in git-push(1) and git-config(1).

use crate::error::Result;
use crate::git::program::Git;

const KEYS: &str = r"^(branch\..*\.(remote|pushremote|merge)|remote\.pushdefault|remote\..*\.(push|mirror)|push\.(default|autosetupremote))$";

/// The settings that choose a remote and the refs there, as keys and values in the order in which git reads them.
pub struct PushConfig(Vec<(String, String)>);

/// Where a branch goes.
pub struct Destination {
    pub remote: String,
    pub refs: Vec<String>,
    /// Whether it goes only if the remote has a branch of that name already.
    pub must_exist: bool,
}

impl PushConfig {
    pub fn read(git: &Git<'_>) -> Result<Self> {
        let listing = git.ask(&["config", "--null", "--get-regexp", KEYS])?.unwrap_or_default();
        let settings =
            listing.split_terminator('\0').map(|setting| setting.split_once('\n').unwrap_or((setting, "true")));
        Ok(Self(settings.map(|(key, value)| (key.into(), value.into())).collect()))
    }

    fn all(&self, key: &str) -> Vec<&str> {
        self.0.iter().filter(|(name, _)| name == key).map(|(_, value)| value.as_str()).collect()
    }

    fn last(&self, key: &str) -> Option<&str> {
        self.all(key).pop()
    }

    fn is_on(&self, key: &str) -> bool {
        self.last(key).is_some_and(|value| !["", "0", "false", "no", "off"].contains(&&*value.to_ascii_lowercase()))
    }

    /// Where the branch with the full name `local` goes, or why git would not push it. `remotes` has a name a line.
    pub fn destination(&self, local: &str, remotes: &str) -> Result<Destination, String> {
        let branch = local.strip_prefix("refs/heads/").unwrap_or(local);
        let setting = |name: &str| format!("branch.{branch}.{name}");
        let tracked = self.last(&setting("remote"));
        let fetches_from = tracked.unwrap_or(if remotes.lines().count() == 1 { remotes } else { "origin" });
        let remote = self.last(&setting("pushremote")).or(self.last("remote.pushdefault")).unwrap_or(fetches_from);
        // A branch's setting can also be a bare URL.
        if !remotes.lines().any(|known| known == remote) {
            return Err(format!("the branch {branch} has no remote to push to"));
        }
        let to = |refs, must_exist| Ok(Destination { remote: remote.into(), refs, must_exist });
        let same_name = || vec![local.to_owned()];

        let refspecs = self.all(&format!("remote.{remote}.push"));
        if !refspecs.is_empty() {
            let refspecs: Vec<_> = refspecs.iter().map(|refspec| refspec.trim_start_matches('+')).collect();
            let mut negative = refspecs.iter().filter_map(|refspec| refspec.strip_prefix('^'));
            let refs = targets(&refspecs, local);
            let is_matching = refs.is_empty() && refspecs.contains(&":");
            let refs = if is_matching { same_name() } else { refs };
            // Git matches a negative refspec against the remote ref. Here, one that matches the local branch excludes
            // it too.
            let is_excluded = negative.any(|pattern| {
                refs.iter()
                    .map(String::as_str)
                    .chain([local])
                    .any(|name| is_named(pattern, name) || star(pattern, name).is_some())
            });
            if refs.is_empty() || is_excluded {
                return Err(format!("remote.{remote}.push does not send the branch {branch} anywhere"));
            }
            return to(refs, is_matching);
        }
        if self.is_on(&format!("remote.{remote}.mirror")) {
            return to(same_name(), false);
        }
        let upstreams = self.all(&setting("merge"));
        match (self.last("push.default").unwrap_or("simple"), &upstreams[..]) {
            ("current", _) => to(same_name(), false),
            ("matching", _) => to(same_name(), true),
            ("simple", _) if remote != fetches_from => to(same_name(), false),
            ("upstream" | "tracking", _) if remote != fetches_from => {
                Err(format!("push.default is upstream, and {remote} is not the upstream of {branch}"))
            }
            ("simple" | "upstream" | "tracking", []) if self.is_on("push.autosetupremote") => to(same_name(), false),
            // Git would ask for an upstream first. Push anyway if the remote has the branch, because it is public
            // already.
            ("simple", []) => to(same_name(), true),
            ("simple", &[upstream]) if tracked.is_some() && upstream == local => to(same_name(), false),
            ("simple", &[upstream]) if tracked.is_some() => {
                Err(format!("push.default is simple, and the upstream of {branch} has another name, {upstream}"))
            }
            ("upstream" | "tracking", &[upstream]) if tracked.is_some() => to(vec![upstream.into()], false),
            ("simple" | "upstream" | "tracking", [_, _, ..]) => {
                Err(format!("the branch {branch} has several upstreams"))
            }
            ("simple" | "upstream" | "tracking", _) => Err(format!("the branch {branch} has no upstream")),
            (mode, _) => Err(format!("push.default is {mode}")),
        }
    }
}

/// The refs to which `refspecs` send `local`: by each that names it, and by the first pattern that matches it.
fn targets(refspecs: &[&str], local: &str) -> Vec<String> {
    let sides = || {
        refspecs.iter().map(|refspec| refspec.rsplit_once(':').map_or((*refspec, None), |(from, to)| (from, Some(to))))
    };
    let named = sides().filter(|(from, _)| ["HEAD", "@"].contains(from) || is_named(from, local));
    let mut refs: Vec<_> = named.map(|(_, to)| to.unwrap_or(local).to_owned()).collect();
    refs.extend(sides().find_map(|(from, to)| Some(to.unwrap_or(from).replacen('*', star(from, local)?, 1))));
    refs.sort();
    refs.dedup();
    refs
}

/// Whether `name`, which may be short, stands for the branch `full`.
fn is_named(name: &str, full: &str) -> bool {
    ["", "refs/", "refs/heads/"].iter().any(|prefix| full.strip_prefix(prefix) == Some(name))
}

/// The part of `name` that the `*` in `pattern` stands for, if it matches.
fn star<'a>(pattern: &str, name: &'a str) -> Option<&'a str> {
    let (start, end) = pattern.split_once('*')?;
    name.strip_prefix(start)?.strip_suffix(end)
}
