//! A host and a port, in the one spelling that is matched, resolved and reported.
//!
//! It uses only `std`, so that the fuzzer can include it.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// In lower case, with no final dot. It holds only letters, digits, `-`, `_` and dots.
    Name(String),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl Host {
    /// Parses `HOST` or `HOST:PORT`. An IPv6 address is in brackets.
    pub fn with_port(text: &str) -> Option<(Self, Option<u16>)> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, digits)) if digits.bytes().all(|byte| byte.is_ascii_digit()) => {
                (host, Some(digits.parse().ok().filter(|&port| port != 0)?))
            }
            Some(_) => return None,
            None => (text, None),
        };
        Some((Self::parse(host)?, port))
    }

    fn parse(text: &str) -> Option<Self> {
        if let Some(address) = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')) {
            return Some(Self::Address(address.parse::<Ipv6Addr>().ok()?.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        if let Ok(address) = name.parse::<Ipv4Addr>() {
            return Some(Self::Address(address.into()));
        }
        let is_label = |label: &str| {
            let is_plain = label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
            is_plain && (1..64).contains(&label.len()) && !label.starts_with('-')
        };
        // A resolver would read `127.1` or `0x7f000001` as an address.
        let last = name.rsplit('.').next()?;
        let is_number = last.bytes().all(|byte| byte.is_ascii_digit()) || last.starts_with("0x");
        (name.len() < 254 && name.split('.').all(is_label) && !is_number).then_some(Self::Name(name))
    }

    /// Whether it means this machine, whatever a resolver may say.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name == "localhost" || name.ends_with(".localhost"),
            Self::Address(address) => address.is_loopback(),
        }
    }
}

/// Whether `address` leads to this machine or its link, where services trust whoever connects.
pub fn is_local(address: IpAddr) -> bool {
    /// Metadata services that are not link-local: Alibaba Cloud's, and Amazon's over IPv6.
    const METADATA: (Ipv4Addr, Ipv6Addr) =
        (Ipv4Addr::new(100, 100, 100, 200), Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254));
    match address {
        IpAddr::V4(it) => {
            let is_for_many = it.is_multicast() || it.is_broadcast();
            it.is_loopback() || it.is_link_local() || it.octets()[0] == 0 || is_for_many || it == METADATA.0
        }
        IpAddr::V6(it) => match it.segments() {
            // These hold an IPv4 address: compatible, mapped, and translated by NAT64. `::` and `::1` are among them.
            [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
                is_local(Ipv4Addr::from_bits(it.to_bits() as u32).into())
            }
            _ => it.is_unicast_link_local() || it.is_multicast() || it == METADATA.1,
        },
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => out.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(out),
            Self::Address(IpAddr::V6(address)) => write!(out, "[{address}]"),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.host, self.port)
    }
}
