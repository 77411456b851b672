//! The connections that a sandbox's steps asked for.

use serde::{Deserialize, Serialize};

/// How many targets a list names, of those that were allowed and again of those that were refused.
const NAMED: usize = 200;
/// Stands for all further targets.
const OTHERS: &str = "*";

/// The connections to one host and port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// A name in lower case, or an address. A step chose it. Past 200 targets, `*` stands for the others.
    pub host: String,
    /// 0 if the host is `*`.
    pub port: u16,
    /// Whether the proxy tried to connect.
    pub allowed: bool,
    /// How many connections were asked for.
    pub count: u64,
    /// Whether the host is this machine or on its link, or resolved to such an address.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub local: bool,
}

impl Traffic {
    pub(crate) fn new(host: String, port: u16, allowed: bool, local: bool) -> Self {
        Self { host, port, allowed, count: 1, local }
    }

    pub(crate) fn add_to(mut self, totals: &mut Vec<Self>) {
        let position = |it: &Self, totals: &[Self]| {
            let key = (&it.host, it.port, it.allowed, it.local);
            totals.iter().position(|other| (&other.host, other.port, other.allowed, other.local) == key)
        };
        let is_full = totals.iter().filter(|other| other.allowed == self.allowed).count() >= NAMED;
        if is_full && position(&self, totals).is_none() {
            (self.host, self.port, self.local) = (OTHERS.into(), 0, false);
        }
        match position(&self, totals) {
            Some(index) => totals[index].count = totals[index].count.saturating_add(self.count),
            None => totals.push(self),
        }
    }

    /// Names a refused target, and the option that would allow it.
    pub fn explanation(&self) -> String {
        let Self { host, port, .. } = self;
        let rule = if matches!(port, 80 | 443) { host.clone() } else { format!("{host}:{port}") };
        match self.local {
            _ if host == OTHERS => "other hosts, which are too many to name".into(),
            true => format!(
                "{host}:{port}, which leads to this machine or its link; `--allow-port {port}` reaches your loopback"
            ),
            false if host.starts_with('[') => format!("{host}:{port}; `--allow-host '{rule}'` allows it"),
            false => format!("{host}:{port}; `--allow-host {rule}` allows it"),
        }
    }
}
