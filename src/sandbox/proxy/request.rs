//! Parses a client's request, and writes it anew for the server. Nothing of its framing is passed on as it came, so no
//! second request can hide in it.
//!
//! It uses only `std` and `httparse`, so that the fuzzer can include it.

use std::io::{self, BufRead, Read, Write};

use super::target::{Host, Target};

/// The most bytes in the head of a request or a response.
pub const MAX_HEAD: u64 = 64 << 10;
const MAX_HEADERS: usize = 128;

/// These concern one connection, and so stop at a proxy.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "upgrade",
];

#[derive(Debug)]
pub enum Request {
    Connect(Target),
    Plain(PlainRequest),
}

/// A request for an `http://` address.
#[derive(Debug)]
pub struct PlainRequest {
    pub target: Target,
    method: String,
    path: String,
    minor_version: u8,
    /// Whole lines, without `Host` and those that frame the body.
    headers: Vec<u8>,
    body: Body,
}

#[derive(Clone, Copy, Debug)]
enum Body {
    None,
    Length(u64),
    Chunked,
}

/// An answer that the proxy gives itself.
#[derive(Debug)]
pub struct Refusal {
    pub status: &'static str,
    pub why: String,
}

impl Refusal {
    fn bad(why: &str) -> Self {
        Self { status: "400 Bad Request", why: why.into() }
    }

    fn too_large() -> Self {
        let why = format!("a request may have {MAX_HEADERS} headers, of {} KiB in all", MAX_HEAD >> 10);
        Self { status: "431 Request Header Fields Too Large", why }
    }

    pub fn too_many_connections(most: u64) -> Self {
        Self { status: "503 Service Unavailable", why: format!("a sandbox may have {most} connections open") }
    }
}

/// Reads up to and including the empty line. Fails with `FileTooLarge` beyond [`MAX_HEAD`].
pub fn read_head(reader: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let (mut head, mut reader) = (Vec::new(), reader.take(MAX_HEAD));
    while !(head.ends_with(b"\n\r\n") || head.ends_with(b"\n\n")) {
        if reader.read_until(b'\n', &mut head)? == 0 {
            let is_full = reader.limit() == 0;
            return Err(if is_full { io::ErrorKind::FileTooLarge } else { io::ErrorKind::UnexpectedEof }.into());
        }
    }
    Ok(head)
}

pub fn is_hop_by_hop(name: &[u8]) -> bool {
    HOP_BY_HOP.iter().any(|known| name.eq_ignore_ascii_case(known.as_bytes()))
}

impl Request {
    /// Reads the head, and leaves the body in `reader`.
    pub fn read(reader: &mut impl BufRead) -> Result<Self, Refusal> {
        let head = read_head(reader).map_err(|error| match error.kind() {
            io::ErrorKind::FileTooLarge => Refusal::too_large(),
            _ => Refusal::bad("the request did not arrive whole"),
        })?;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        let (method, uri, minor_version) = match (parsed.parse(&head), parsed.method, parsed.path, parsed.version) {
            (Ok(httparse::Status::Complete(_)), Some(method), Some(uri), Some(version)) => (method, uri, version),
            (Err(httparse::Error::TooManyHeaders), ..) => return Err(Refusal::too_large()),
            _ => return Err(Refusal::bad("the request is not HTTP/1")),
        };
        let no_host = || Refusal::bad("the request names no valid host");
        if method == "CONNECT" {
            let (host, port) = Host::with_port(uri).ok_or_else(no_host)?;
            return Ok(Self::Connect(Target { host, port: port.ok_or_else(no_host)? }));
        }
        // The caller's own proxy would answer it with our request, and so with the credentials for that proxy.
        if method.eq_ignore_ascii_case("TRACE") {
            return Err(Refusal { status: "405 Method Not Allowed", why: "TRACE is not passed on".into() });
        }
        let address = uri.split_at_checked(7).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("http://"));
        let (_, rest) = address.ok_or_else(|| Refusal::bad("use CONNECT, or a whole http:// address"))?;
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (host, port) = Host::with_port(authority).ok_or_else(no_host)?;
        let (headers, body) = end_to_end(parsed.headers)?;
        let path = if path.starts_with('/') { path.into() } else { format!("/{path}") };
        let target = Target { host, port: port.unwrap_or(80) };
        Ok(Self::Plain(PlainRequest { target, method: method.into(), path, minor_version, headers, body }))
    }
}

/// The headers to pass on, and how the body is framed.
fn end_to_end(headers: &[httparse::Header]) -> Result<(Vec<u8>, Body), Refusal> {
    let (mut lines, mut body) = (Vec::new(), Body::None);
    let unclear = || Refusal::bad("the length of the request's body is unclear");
    for httparse::Header { name, value } in headers {
        match (name.to_ascii_lowercase().as_str(), body) {
            ("content-length", Body::None) if value.iter().all(u8::is_ascii_digit) => {
                body = Body::Length(String::from_utf8_lossy(value).parse().map_err(|_| unclear())?);
            }
            ("transfer-encoding", Body::None) if value.eq_ignore_ascii_case(b"chunked") => body = Body::Chunked,
            ("content-length" | "transfer-encoding", _) => return Err(unclear()),
            // With `Max-Forwards`, the caller's own proxy could answer in the server's place.
            ("host" | "max-forwards", _) => {}
            _ if is_hop_by_hop(name.as_bytes()) => {}
            _ => lines.extend([name.as_bytes(), b": ", value, b"\r\n"].concat()),
        }
    }
    Ok((lines, body))
}

impl PlainRequest {
    /// Its head for the server or, if `for_proxy` gives the header lines to add, for another proxy.
    pub fn head(&self, for_proxy: Option<&str>) -> Vec<u8> {
        let Self { target, method, path, minor_version, headers, body } = self;
        let host = if target.port == 80 { target.host.to_string() } else { target.to_string() };
        let origin = for_proxy.map(|_| format!("http://{host}")).unwrap_or_default();
        let framing = match body {
            Body::None => String::new(),
            Body::Length(length) => format!("Content-Length: {length}\r\n"),
            Body::Chunked => "Transfer-Encoding: chunked\r\n".into(),
        };
        let added = for_proxy.unwrap_or_default();
        let start = format!("{method} {origin}{path} HTTP/1.{minor_version}\r\nHost: {host}\r\n{added}{framing}");
        [start.as_bytes(), headers, b"Connection: close\r\n\r\n"].concat()
    }

    /// Copies its body as that arrives, and not a byte more.
    pub fn copy_body(&self, from: &mut impl BufRead, to: &mut impl Write) -> io::Result<()> {
        match self.body {
            Body::None => Ok(()),
            Body::Length(length) => copy_exactly(from, to, length),
            Body::Chunked => copy_chunks(from, to),
        }
    }
}

/// It drops extensions and trailers.
fn copy_chunks(from: &mut impl BufRead, to: &mut impl Write) -> io::Result<()> {
    loop {
        let mut line = Vec::new();
        from.take(MAX_HEAD).read_until(b'\n', &mut line)?;
        let Ok(httparse::Status::Complete((_, size))) = httparse::parse_chunk_size(&line) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        to.write_all(format!("{size:x}\r\n").as_bytes())?;
        copy_exactly(from, to, size)?;
        to.write_all(b"\r\n")?;
        if size == 0 {
            return Ok(());
        }
        from.read_exact(&mut [0; 2])?;
    }
}

fn copy_exactly(from: &mut impl BufRead, to: &mut impl Write, length: u64) -> io::Result<()> {
    if io::copy(&mut from.take(length), to)? == length { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
