//! Which hosts and ports a sandbox may reach.

use std::collections::BTreeSet;

use super::target::{Host, Target, is_local};
use crate::error::{Error, Result};

const WEB_PORTS: [u16; 2] = [80, 443];
/// Each forwarded port holds two descriptors.
const MAX_PORTS: usize = 64;

#[derive(Default)]
pub struct Rules {
    hosts: Vec<HostRule>,
    /// Of the host's loopback.
    ports: BTreeSet<u16>,
}

struct HostRule {
    host: Host,
    /// It matches the names below `host`, and not `host` itself.
    is_wildcard: bool,
    port: Option<u16>,
}

impl Rules {
    pub fn new(hosts: &[String], ports: &[u16]) -> Result<Self> {
        let ports = BTreeSet::from_iter(ports.iter().copied());
        if ports.contains(&0) || ports.len() > MAX_PORTS {
            return Err(Error::usage(format!("--allow-port takes up to {MAX_PORTS} ports, each from 1 to 65535"))
                .with_hint("name the port on which the service listens"));
        }
        Ok(Self { hosts: hosts.iter().map(|text| HostRule::parse(text)).collect::<Result<_>>()?, ports })
    }

    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty() && self.ports.is_empty()
    }

    pub fn has_hosts(&self) -> bool {
        !self.hosts.is_empty()
    }

    pub fn ports(&self) -> &BTreeSet<u16> {
        &self.ports
    }

    pub(super) fn allows(&self, target: &Target) -> bool {
        self.hosts.iter().any(|rule| rule.allows(target))
    }
}

impl HostRule {
    fn parse(text: &str) -> Result<Self> {
        let refuse = |why: &str, hint: &str| Error::usage(format!("cannot allow {text:?}: {why}")).with_hint(hint);
        let below = text.trim().strip_prefix("*.");
        match Host::with_port(below.unwrap_or(text.trim())) {
            Some((Host::Address(address), _)) if is_local(address) => Err(refuse(
                "the proxy never connects to this machine or its link",
                "`--allow-port PORT` reaches a service on this machine's loopback",
            )),
            Some((host, port)) if below.is_none() || matches!(host, Host::Name(_)) => {
                Ok(Self { host, is_wildcard: below.is_some(), port })
            }
            _ if text.contains('/') => Err(refuse("it is not a host", "leave out the scheme and the path")),
            _ if !text.is_ascii() => Err(refuse("it is not ASCII", "write the name in its `xn--` form")),
            _ => Err(refuse(
                "it is not a host",
                "give one at a time, such as example.com, '*.example.com' or example.com:8443; --net allows all",
            )),
        }
    }

    fn allows(&self, Target { host, port }: &Target) -> bool {
        let has_host = match (&self.host, host) {
            (Host::Name(domain), Host::Name(name)) if self.is_wildcard => {
                name.strip_suffix(domain).is_some_and(|below| below.ends_with('.'))
            }
            (allowed, host) => allowed == host,
        };
        has_host && self.port.map_or(WEB_PORTS.contains(port), |allowed| allowed == *port)
    }
}
