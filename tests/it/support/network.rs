//! A network of the test's own, with no way out, and servers in it.
//!
//! `a.test`, `b.test` and `x.below.test` have the address [`FAR`], which stands for the internet. `near.test` is the
//! loopback. Any other name goes to a name server at [`FAR`], if the test starts one.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use nix::sched::{CloneFlags, unshare};

use super::hosts::keep_mounts_private;
use super::{Run, Scratch, each_user, is_root, needs};

pub const FAR: &str = "192.0.2.1";

const SET_UP: &str = r#"
    ip link set lo up; ip address add 192.0.2.1/32 dev lo; echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
    printf '127.0.0.1 localhost near.test\n192.0.2.1 a.test b.test x.below.test\n' >hosts
    printf 'nameserver 192.0.2.1\noptions timeout:1 attempts:1\n' >resolv.conf
    for file in hosts resolv.conf; do chmod 644 $file; mount --bind $file /etc/$file; done
"#;

/// As [`each_user`], in that network. Root makes it for this thread, and `nobody` inherits it.
#[track_caller]
pub fn each_user_offline(test: impl FnOnce(&Scratch)) {
    let files = tempfile::tempdir().unwrap();
    let is_inherited = std::fs::read_to_string("/etc/hosts").is_ok_and(|hosts| hosts.contains("x.below.test"));
    if !(needs::tool("curl") && needs::tool("python3") && (is_inherited || needs::root() && needs::tool("ip"))) {
        return;
    }
    if is_root() {
        keep_mounts_private();
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        super::git::isolate(&mut Command::new("sh")).args(["-ec", SET_UP]).current_dir(&files).run().succeeds();
    }
    each_user(test);
}

/// Dropping it stops it.
pub struct Server {
    pub port: u16,
    listener: TcpListener,
    heard: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// Calls `answer` with the head of each request, and the rest of its connection.
    pub fn start(address: &str, answer: impl Fn(&str, BufReader<TcpStream>) + Send + Sync + 'static) -> Self {
        let (listener, heard) = (TcpListener::bind((address, 0)).unwrap(), Arc::<Mutex<Vec<String>>>::default());
        let (accepting, log, answer) = (listener.try_clone().unwrap(), heard.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            while let Ok((stream, _)) = accepting.accept() {
                let (log, answer) = (log.clone(), answer.clone());
                std::thread::spawn(move || {
                    let (mut reader, mut head) = (BufReader::new(stream), String::new());
                    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head).is_ok_and(|length| length > 0) {}
                    log.lock().unwrap().push(head.clone());
                    answer(&head, reader);
                });
            }
        });
        Self { port: listener.local_addr().unwrap().port(), listener, heard }
    }

    /// Answers every request with `text`.
    pub fn saying(address: &str, text: &'static str) -> Self {
        Self::start(address, move |_, reader| reply(reader.get_ref(), "200 OK", text))
    }

    /// What each connection began with.
    pub fn heard(&self) -> Vec<String> {
        self.heard.lock().unwrap().clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

/// `status` may be followed by header lines.
pub fn reply(mut stream: &TcpStream, status: &str, text: &str) {
    let _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{text}", text.len());
}
