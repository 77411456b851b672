//! Serves one connection from the sandbox. A connection to the proxy carries one request.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use super::dial::{Dialer, Route};
use super::relay::{both_ways, pass_on};
use super::request::{MAX_HEAD, PlainRequest, Refusal, Request, is_hop_by_hop, read_head};
use super::target::Target;

/// How long a client may pause within the head of its request. After the head there is no limit.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a refused client may go on sending.
const LINGER: Duration = Duration::from_secs(1);

type Reader<'a> = BufReader<&'a TcpStream>;

pub fn forward_port(client: &TcpStream, port: u16, dialer: &Dialer) -> io::Result<()> {
    let server = dialer.dial_loopback(port)?;
    client.set_nodelay(true)?;
    tunnel(BufReader::new(client), BufReader::new(&server))
}

pub fn serve(client: &TcpStream, dialer: &Dialer) -> io::Result<()> {
    client.set_nodelay(true)?;
    client.set_read_timeout(Some(HEAD_TIMEOUT))?;
    let mut reader = BufReader::new(client);
    let request = Request::read(&mut reader);
    client.set_read_timeout(None)?;
    let served = request.and_then(|request| match request {
        Request::Connect(target) => connect(reader, &target, &dialer.dial(&target, true)?),
        Request::Plain(request) => Ok(forward(reader, &request, &dialer.dial(&request.target, false)?)),
    });
    served.unwrap_or_else(|refusal| {
        refuse(client, &refusal);
        // Closing a socket that has unread bytes resets it, and the client may then never read the answer.
        client.set_read_timeout(Some(LINGER))?;
        io::copy(&mut client.take(16 * MAX_HEAD), &mut io::sink()).map(drop)
    })
}

pub fn refuse(client: &TcpStream, Refusal { status, why }: &Refusal) {
    reply(client, status, why);
}

fn reply(mut client: &TcpStream, status: &str, why: &str) {
    let text = format!("overlay-run: {why}\n");
    let head = format!("HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\n", text.len());
    let _ = client.write_all(format!("{head}Connection: close\r\n\r\n{text}").as_bytes());
    let _ = client.shutdown(Shutdown::Write);
}

fn connect(client: Reader, target: &Target, route: &Route) -> Result<io::Result<()>, Refusal> {
    let mut server = BufReader::new(&route.stream);
    if let Some(added) = route.for_proxy {
        let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{added}\r\n");
        let answer = (&route.stream).write_all(request.as_bytes()).and_then(|()| read_head(&mut server));
        // Its own text stays outside, since that may repeat the credentials.
        let why = match answer.map(|head| status_of(&head)) {
            Ok(Some(200..300)) => None,
            Ok(Some(status)) => Some(format!("your own proxy answered {status} for {target}")),
            Ok(None) | Err(_) => Some(format!("your own proxy gave no answer for {target}")),
        };
        why.map_or(Ok(()), |why| Err(Refusal { status: "502 Bad Gateway", why }))?;
    }
    let established = (&mut &**client.get_ref()).write_all(b"HTTP/1.1 200 Connection established\r\n\r\n");
    Ok(established.and_then(|()| tunnel(client, server)))
}

fn tunnel(client: Reader, server: Reader) -> io::Result<()> {
    let (near, far) = (*client.get_ref(), *server.get_ref());
    both_ways([near, far], || pass_on(client, far), || pass_on(server, near))
}

fn forward(mut client: Reader, request: &PlainRequest, route: &Route) -> io::Result<()> {
    let (near, mut far) = (*client.get_ref(), &route.stream);
    let send = move || {
        far.write_all(&request.head(route.for_proxy))?;
        // A server may answer before it has read the body, and that answer must still arrive.
        match request.copy_body(&mut client, &mut far) {
            Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {}
            copied => copied?,
        }
        // What follows has not been checked. This only waits for the client to leave.
        io::copy(&mut client, &mut io::sink())?;
        far.shutdown(Shutdown::Write)
    };
    both_ways([near, far], send, || answer(BufReader::new(far), near, route.for_proxy))
}

/// Passes on a response, and tells the client not to use the connection again.
fn answer(mut server: Reader, mut client: &TcpStream, sent_to_proxy: Option<&str>) -> io::Result<()> {
    loop {
        let head = read_head(&mut server)?;
        match status_of(&head) {
            Some(100..200) => client.write_all(&head)?,
            Some(407) if sent_to_proxy.is_some() => {
                let why = "your own proxy answered 407, so check its credentials".into();
                refuse(client, &Refusal { status: "502 Bad Gateway", why });
                return Ok(());
            }
            // A proxy's error page may quote the request, and so the credentials.
            Some(status @ 400..) if sent_to_proxy.is_some_and(|credentials| !credentials.is_empty()) => {
                let why = format!("the answer through your own proxy was {status}");
                reply(client, &format!("{status} Error"), &why);
                return Ok(());
            }
            _ => {
                let is_passed = |line: &&[u8]| {
                    let name = line.split(|&byte| byte == b':').next().unwrap_or_default();
                    !line.trim_ascii().is_empty() && !is_hop_by_hop(name)
                };
                let lines = Vec::from_iter(head.split_inclusive(|&byte| byte == b'\n').filter(is_passed));
                client.write_all(&[&lines.concat()[..], b"Connection: close\r\n\r\n"].concat())?;
                return pass_on(server, client);
            }
        }
    }
}

fn status_of(head: &[u8]) -> Option<u16> {
    let mut response = httparse::Response::new(&mut []);
    // It has no room for the headers, but reads the status first.
    let _ = response.parse(head);
    response.code
}
