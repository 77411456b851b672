//! The options of a sandbox as an attempt stores them, so that they hold in its later runs. They only add up.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::options::Sandbox;

/// These values are no secrets. A profile turns off an agent's telemetry with one, and that must last.
const SWITCHES: [&str; 4] = ["0", "1", "false", "true"];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeptOptions {
    net: bool,
    shown: Vec<Shown>,
    /// Only the names, since a value may be a secret.
    env: BTreeSet<OsString>,
    /// Those of them that were last given one of the [`SWITCHES`], with that.
    switches: BTreeMap<String, String>,
    allow_hosts: BTreeSet<String>,
    allow_ports: BTreeSet<u16>,
    keep_home: bool,
    add_files: BTreeMap<String, String>,
}

/// A path of `--read` or `--write`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Shown {
    path: OsString,
    /// What it led to when it was given. A commit may change a symlink on the way, and must not choose what is shown.
    target: OsString,
    is_writable: bool,
}

impl KeptOptions {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds what is `asked` for, and has that ask for all that is kept. Returns the paths that it cannot show any more.
    pub fn merge(&mut self, asked: &mut Sandbox, start: &Path) -> Vec<String> {
        let real = |path: &Path| start.join(path).canonicalize().ok().map(PathBuf::into_os_string);
        let named = [&asked.read, &asked.write, &asked.hide].into_iter().flatten();
        let named = BTreeSet::from_iter(named.filter_map(|path| real(path)));
        self.shown.retain(|shown| !named.contains(&shown.target));
        let (usable, gone): (Vec<_>, Vec<_>) =
            self.shown.iter().cloned().partition(|shown| real(shown.path.as_ref()).as_ref() == Some(&shown.target));
        for (paths, is_writable) in [(&mut asked.read, false), (&mut asked.write, true)] {
            let shown =
                |path: &PathBuf| Some(Shown { path: start.join(path).into(), target: real(path)?, is_writable });
            self.shown.extend(paths.iter().filter_map(shown));
            paths.extend(
                usable.iter().filter(|shown| shown.is_writable == is_writable).map(|it| it.path.clone().into()),
            );
        }

        self.merge_variables(&mut asked.env);
        self.allow_hosts.extend(asked.allow_hosts.drain(..));
        self.allow_ports.extend(asked.allow_ports.drain(..));
        self.add_files.extend(asked.add_files.drain(..).map(|(path, text)| (path.to_string_lossy().into(), text)));
        (self.net, self.keep_home) = (self.net || asked.net, self.keep_home || asked.keep_home);
        (asked.net, asked.keep_home) = (self.net, self.keep_home);
        asked.allow_hosts.extend(self.allow_hosts.iter().cloned());
        asked.allow_ports.extend(&self.allow_ports);
        asked.add_files.extend(self.add_files.iter().map(|(path, text)| (path.into(), text.clone())));
        gone.iter().map(|shown| shown.path.display().to_string()).collect()
    }

    fn merge_variables(&mut self, asked: &mut Vec<(OsString, Option<OsString>)>) {
        for (name, value) in asked.iter().filter_map(|(name, value)| Some((name.to_str()?, value))) {
            match value.as_ref().and_then(|value| SWITCHES.into_iter().find(|switch| value == switch)) {
                Some(switch) => self.switches.insert(name.into(), switch.into()),
                None => self.switches.remove(name),
            };
        }
        let switch = |name: &OsString| self.switches.get(name.to_str()?).filter(|_| std::env::var_os(name).is_none());
        let given = BTreeSet::from_iter(asked.iter().map(|(name, _)| name.clone()));
        asked.extend(self.env.difference(&given).map(|name| (name.clone(), switch(name).map(Into::into))));
        self.env.extend(given);
    }
}
