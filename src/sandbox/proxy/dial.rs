//! Decides whether a target may be reached, and connects to it. It connects to the very address that it checked.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use super::request::Refusal;
use super::rules::Rules;
use super::target::{Host, Target, is_local};
use super::traffic::TrafficLog;
use super::upstream::Upstreams;
use crate::error::Result;
use crate::report::Traffic;

/// How long each address gets to accept a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Dialer {
    rules: Rules,
    upstreams: Upstreams,
    traffic: Arc<TrafficLog>,
}

/// A connection to a target, or to the caller's own proxy.
pub struct Route<'a> {
    pub stream: TcpStream,
    /// If it leads to that proxy, the header lines which that needs.
    pub for_proxy: Option<&'a str>,
}

impl Dialer {
    pub fn new(rules: Rules, traffic: Arc<TrafficLog>) -> Result<Self> {
        let upstreams = rules.has_hosts().then(|| Upstreams::from(|name| std::env::var(name).ok())).transpose()?;
        Ok(Self { rules, upstreams: upstreams.unwrap_or_default(), traffic })
    }

    pub fn dial(&self, target: &Target, is_tunnel: bool) -> Result<Route<'_>, Refusal> {
        let unreachable =
            |error: io::Error| Refusal { status: "502 Bad Gateway", why: format!("cannot reach {target}: {error}") };
        let direct = |stream| Route { stream, for_proxy: None };
        if target.host.is_loopback() && self.rules.ports().contains(&target.port) {
            return self.dial_loopback(target.port).map(direct).map_err(unreachable);
        }
        let is_local_host = target.host.is_loopback() || matches!(target.host, Host::Address(it) if is_local(it));
        if is_local_host || !self.rules.allows(target) {
            return Err(self.refuse(target, is_local_host));
        }
        let found = resolve(target);
        if found.iter().flatten().any(|address| is_local(address.ip())) {
            return Err(self.refuse(target, true));
        }
        self.traffic.count(Traffic::new(target.host.to_string(), target.port, true, false));
        // Behind a proxy, often only that can resolve names.
        let Some(upstream) = self.upstreams.for_target(target, is_tunnel) else {
            return found.and_then(connect).map(direct).map_err(unreachable);
        };
        let stream = resolve(&upstream.target).and_then(connect);
        let stream = stream.map_err(|error| unreachable(io::Error::other(format!("your own proxy: {error}"))))?;
        Ok(Route { stream, for_proxy: Some(&upstream.headers) })
    }

    /// `port` must be an allowed one.
    pub fn dial_loopback(&self, port: u16) -> io::Result<TcpStream> {
        self.traffic.count(Traffic::new("localhost".into(), port, true, true));
        connect(vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()])
    }

    fn refuse(&self, target: &Target, is_local: bool) -> Refusal {
        let refused = Traffic::new(target.host.to_string(), target.port, false, is_local);
        let why = format!("refused {}", refused.explanation());
        self.traffic.count(refused);
        Refusal { status: "403 Forbidden", why }
    }
}

fn resolve(Target { host, port }: &Target) -> io::Result<Vec<SocketAddr>> {
    match host {
        Host::Name(name) => Ok((name.as_str(), *port).to_socket_addrs()?.collect()),
        Host::Address(address) => Ok(vec![(*address, *port).into()]),
    }
}

fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut first_error = None;
    for address in addresses {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    Err(first_error.unwrap_or_else(|| io::ErrorKind::NotFound.into()))
}
