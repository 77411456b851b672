//! The caller's own proxies, from the variables that curl reads. Their credentials never enter the sandbox.

use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use super::target::{Host, Target};
use crate::error::{Error, Result};

/// The port that curl assumes.
const DEFAULT_PORT: u16 = 1080;

#[derive(Default)]
pub struct Upstreams {
    for_http: Option<Upstream>,
    for_tunnels: Option<Upstream>,
    /// The entries of `no_proxy`, in lower case.
    exempt: Vec<String>,
}

pub struct Upstream {
    pub target: Target,
    /// Whole lines, to add to each request.
    pub headers: String,
}

impl Upstreams {
    pub fn from(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let set = |name: &str| {
            let value = |name: String| Some((variable(&name)?.trim().to_owned(), name));
            [name.into(), name.to_uppercase()].into_iter().filter_map(value).find(|(value, _)| !value.is_empty())
        };
        let upstream = |name| set(name).or_else(|| set("all_proxy")).map(|(url, name)| Upstream::parse(&url, &name));
        let exempt = set("no_proxy").unwrap_or_default().0.to_lowercase();
        Ok(Self {
            for_http: upstream("http_proxy").transpose()?,
            for_tunnels: upstream("https_proxy").transpose()?,
            exempt: exempt.split([',', ' ']).filter(|entry| !entry.is_empty()).map(String::from).collect(),
        })
    }

    pub fn for_target(&self, target: &Target, is_tunnel: bool) -> Option<&Upstream> {
        let is_named = |entry: &String| {
            if let (Ok(range), Host::Address(address)) = (entry.parse::<IpNet>(), &target.host) {
                return range.contains(address);
            }
            let Some((host, port)) = Host::with_port(entry.trim_start_matches(['*', '.'])) else { return entry == "*" };
            let is_below = target.host.to_string().ends_with(&format!(".{host}"));
            (host == target.host || is_below) && port.is_none_or(|port| port == target.port)
        };
        let upstream = if is_tunnel { &self.for_tunnels } else { &self.for_http };
        upstream.as_ref().filter(|_| !self.exempt.iter().any(is_named))
    }
}

impl Upstream {
    fn parse(url: &str, variable: &str) -> Result<Self> {
        // The value may hold a password, so the message leaves it out.
        let unusable = || {
            Error::usage(format!("the sandbox's proxy cannot go through the one in {variable}"))
                .with_hint("set it to http://[USER:PASSWORD@]HOST:PORT, or unset it")
        };
        let rest = match url.split_once("://") {
            Some((scheme, rest)) => Some(rest).filter(|_| scheme.eq_ignore_ascii_case("http")).ok_or_else(unusable)?,
            None => url,
        };
        let (login, address) = rest.rsplit_once('@').map_or((None, rest), |(login, address)| (Some(login), address));
        let (host, port) = Host::with_port(address.trim_end_matches('/')).ok_or_else(unusable)?;
        let header = |login: &str| {
            let login = if login.contains(':') { login.into() } else { format!("{login}:") };
            let encoded = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login)));
            format!("Proxy-Authorization: Basic {encoded}\r\n")
        };
        Ok(Self {
            target: Target { host, port: port.unwrap_or(DEFAULT_PORT) },
            headers: login.map(header).unwrap_or_default(),
        })
    }
}
