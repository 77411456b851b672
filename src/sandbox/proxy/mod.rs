//! The sandbox's only way out: an HTTP proxy for the allowed hosts, and forwarders for the allowed ports.
//!
//! The listeners are bound inside the sandbox's network namespace, which has only a loopback. This process serves them
//! from outside. It never opens TLS, and never resolves a name that is not allowed.

mod connection;
mod dial;
#[cfg(test)]
mod invariants;
mod relay;
mod request;
mod rules;
mod target;
#[cfg(test)]
mod tests;
mod traffic;
mod upstream;

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, getrlimit};

use self::dial::Dialer;
use self::request::Refusal;
pub use self::rules::Rules;
pub use self::traffic::TrafficLog;
use crate::error::{Context, Result};
use crate::git::Variables;
use crate::sys::threads::{detach, spawn};

/// How many connections may be open at once. With a low `ulimit -n` it is an eighth of that, so that the layers still
/// have descriptors.
const MAX_CONNECTIONS: u64 = 256;
/// How long to pause when this process has no descriptor left for a client.
const BACK_OFF: Duration = Duration::from_millis(50);
/// The names that a client reaches without the proxy: the sandbox's own loopback.
const LOOPBACK: &str = "localhost,127.0.0.1,::1";

/// Dropping it ends every connection.
pub struct Proxy {
    port: u16,
    clients: Arc<Clients>,
    stop: PipeWriter,
    thread: Option<JoinHandle<()>>,
}

/// The open connections, by serial number.
type Clients = Mutex<HashMap<u64, Arc<TcpStream>>>;

impl Proxy {
    /// Where to listen inside the sandbox. The proxy comes last, and takes any free port.
    pub fn addresses(rules: &Rules) -> Vec<SocketAddr> {
        let both = |&port: &u16| [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
        rules.ports().iter().flat_map(both).chain([(Ipv4Addr::LOCALHOST, 0).into()]).collect()
    }

    /// Serves `listeners`, which are bound to [`Self::addresses`].
    pub fn start(listeners: Vec<TcpListener>, rules: Rules, traffic: Arc<TrafficLog>) -> Result<Self> {
        let (dialer, clients) = (Arc::new(Dialer::new(rules, traffic)?), Arc::<Clients>::default());
        let start = || -> io::Result<Self> {
            let with_port = |listener: TcpListener| Ok((listener.local_addr()?.port(), listener));
            let listeners = listeners.into_iter().map(with_port).collect::<io::Result<Vec<_>>>()?;
            let port = listeners.last().ok_or(io::ErrorKind::NotFound)?.0;
            let (stopped, stop) = io::pipe()?;
            let acceptor = Acceptor { listeners, port, dialer, clients: clients.clone(), stopped };
            let thread = spawn("proxy", move || acceptor.run())?;
            Ok(Self { port, clients, stop, thread: Some(thread) })
        };
        start().context(|| "cannot start the sandbox's proxy")
    }

    /// The variables that send programs to the proxy. `given` are those that steps get otherwise.
    pub fn variables(&self, given: &Variables) -> Vec<(OsString, OsString)> {
        let (port, url) = (self.port, format!("http://127.0.0.1:{}", self.port));
        let in_both_cases = [("http_proxy", &*url), ("https_proxy", &url), ("no_proxy", LOOPBACK)]
            .into_iter()
            .flat_map(|(name, value)| [(name.into(), value.into()), (name.to_uppercase().into(), value.into())]);
        let mut java = given.get(std::ffi::OsStr::new("JAVA_TOOL_OPTIONS")).cloned().unwrap_or_default();
        for scheme in ["http", "https"] {
            let space = if java.is_empty() { "" } else { " " };
            java.push(format!("{space}-D{scheme}.proxyHost=127.0.0.1 -D{scheme}.proxyPort={port}"));
        }
        in_both_cases.chain([("NODE_USE_ENV_PROXY".into(), "1".into()), ("JAVA_TOOL_OPTIONS".into(), java)]).collect()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked still shares the descriptor.
        let _ = rustix::io::write(&self.stop, b"!");
        self.thread.take().map(JoinHandle::join);
        self.clients.lock().values().for_each(|client| _ = client.shutdown(Shutdown::Both));
    }
}

struct Acceptor {
    listeners: Vec<(u16, TcpListener)>,
    /// The proxy's. Any other is forwarded.
    port: u16,
    dialer: Arc<Dialer>,
    clients: Arc<Clients>,
    stopped: PipeReader,
}

/// A connection's place among the [`Clients`]. Dropping it frees that.
struct Slot(Arc<Clients>, u64);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

impl Acceptor {
    fn run(self) {
        let most = getrlimit(Resource::Nofile).current.map_or(MAX_CONNECTIONS, |most| MAX_CONNECTIONS.min(most / 8));
        let mut serial = 0;
        loop {
            let sources = self.listeners.iter().map(|(_, listener)| listener.as_fd()).chain([self.stopped.as_fd()]);
            let mut events = Vec::from_iter(sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            let _ = poll(&mut events, None);
            if events.last().is_some_and(|stop| !stop.revents().is_empty()) {
                return;
            }
            for ((port, listener), _) in self.listeners.iter().zip(&events).filter(|(_, it)| !it.revents().is_empty()) {
                match listener.accept() {
                    Ok((client, _)) if self.clients.lock().len() as u64 >= most => {
                        if *port == self.port {
                            connection::refuse(&client, &Refusal::too_many_connections(most));
                        }
                    }
                    Ok((client, _)) => self.serve(client, (*port != self.port).then_some(*port), serial),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(_) => std::thread::sleep(BACK_OFF),
                }
                serial += 1;
            }
        }
    }

    fn serve(&self, client: TcpStream, forwarded: Option<u16>, serial: u64) {
        let (client, dialer, slot) = (Arc::new(client), self.dialer.clone(), Slot(self.clients.clone(), serial));
        self.clients.lock().insert(serial, client.clone());
        detach("proxy-client", move || {
            let _slot = slot;
            let served = match forwarded {
                Some(port) => connection::forward_port(&client, port, &dialer),
                None => connection::serve(&client, &dialer),
            };
            if let Err(error) = served {
                tracing::debug!("a connection through the proxy ended: {error}");
            }
        });
    }
}
