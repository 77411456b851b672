//! `--allow-host` and `--allow-port`: what gets out of a sandbox, and what does not.

use std::io::{BufRead, Read, Write};
use std::net::UdpSocket;

use serde_json::json;

use crate::live_exec::Live;
use crate::support::network::{FAR, Server, each_user_offline, reply};
use crate::support::{Run, each_user};

/// `send(text)` gives the proxy those bytes on a new connection, and returns the status line of its answer.
const RAW: &str = r#"
import os, socket
proxy = ("127.0.0.1", int(os.environ["http_proxy"].rsplit(":", 1)[1]))
def send(text):
    with socket.create_connection(proxy) as it:
        it.sendall(text.encode())
        return it.makefile().readline().strip()
"#;

fn python(script: &str) -> String {
    format!("python3 - <<'END'\n{RAW}\n{script}\nEND")
}

#[test]
fn an_allowed_host_is_reached_and_each_refused_one_is_named_with_its_option() {
    each_user_offline(|scratch| {
        let server = Server::saying(FAR, "hello\n");
        let port = server.port;
        let options = [format!("--allow-host=A.test:{port}"), format!("--allow-host=*.below.test:{port}")];
        let script = format!(
            "curl -sf a.test:{port}; curl -sfp a.test:{port}; curl -sfp x.below.test:{port}
             ! curl -sf b.test:{port}; ! curl -sf https://a.test; ! curl -sf https://a.test; true"
        );
        let outcome = scratch.attempt(&[&options[0], &options[1]], &script).succeeds();
        assert_eq!(outcome.stdout, "hello\n".repeat(3));
        outcome.says(&format!("`--allow-host b.test:{port}` allows it")).says("`--allow-host a.test` allows it");
        let traffic =
            |host, port, allowed, count| json!({"host": host, "port": port, "allowed": allowed, "count": count});
        let expected = [
            traffic("a.test", port, true, 2),
            traffic("x.below.test", port, true, 1),
            traffic("b.test", port, false, 1),
            traffic("a.test", 443, false, 2),
        ];
        assert_eq!(scratch.report()["network"], json!(expected));
        assert_eq!(server.heard().len(), 3);
    });
}

#[test]
fn nothing_gets_out_directly_or_by_dns_udp_a_literal_a_redirect_or_a_name_of_the_loopback() {
    each_user_offline(|scratch| {
        let (other, near) = (Server::saying(FAR, "other"), Server::saying("127.0.0.1", "near"));
        let (to, here) = (other.port, near.port);
        let moved = format!("302 Found\r\nLocation: http://b.test:{to}/");
        let allowed = Server::start(FAR, move |_, reader| reply(reader.get_ref(), &moved, ""));
        let name_server = UdpSocket::bind((FAR, 53)).unwrap();
        name_server.set_nonblocking(true).unwrap();
        let options = [("a.test", allowed.port), ("a.test", to), ("near.test", here), ("localhost", here)];
        let options = options.map(|(host, port)| format!("--allow-host={host}:{port}"));
        let udp = format!("import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b\"x\", (\"{FAR}\", 53))");
        let ways = [
            format!("curl -sf --noproxy '*' a.test:{to}"),
            format!("curl -sf --noproxy '*' {FAR}:{to}"),
            format!("curl -sf {FAR}:{to}"),
            format!("curl -sfp '[::ffff:{FAR}]:{to}'"),
            format!("curl -sfL a.test:{}", allowed.port),
            format!("curl -sf near.test:{here}"),
            format!("curl -sfp near.test:{here}"),
            format!("curl -sf --noproxy '' localhost:{here}"),
            format!("curl -sf 127.0.0.1:{here}"),
            format!("python3 -c '{udp}' 2>/dev/null"),
            "getent hosts secret.example.test".into(),
            "curl -sf secret.example.test".into(),
        ];
        let script = ways.iter().map(|way| format!("if {way} >/dev/null; then echo out; else echo in; fi\n"));
        let script = String::from_iter(script);
        let outcome = scratch.attempt(&options.each_ref().map(String::as_str), &script).succeeds();
        assert_eq!(outcome.stdout, "in\n".repeat(ways.len()));
        outcome.says(&format!("near.test:{here}, which leads to this machine"));
        assert_eq!([other.heard().len(), near.heard().len(), allowed.heard().len()], [0, 0, 1]);
        assert!(name_server.recv(&mut [0; 512]).is_err());

        // With the whole network, each of them does get out. The name server does not answer.
        let (control, _) = script.split_at(script.find("if getent").unwrap());
        let outcome = scratch.attempt(&["--sandbox", "--net"], control).succeeds();
        assert_eq!(outcome.stdout, "out\n".repeat(ways.len() - 2));
        assert!(name_server.recv(&mut [0; 512]).is_ok());
    });
}

#[test]
fn an_allowed_port_of_the_loopback_appears_inside_and_no_other_does() {
    each_user_offline(|scratch| {
        let (allowed, other) = (Server::saying("127.0.0.1", "hello\n"), Server::saying("127.0.0.1", "other"));
        let (port, closed) = (allowed.port, other.port);
        let script =
            format!("curl -sf localhost:{port}; curl -sf --noproxy '' 127.0.0.1:{port}; ! curl -s localhost:{closed}");
        let verify = format!("--verify=curl -sf localhost:{port}");
        let outcome = scratch.attempt(&[&format!("--allow-port={port}"), &verify], &script).succeeds();
        assert_eq!((outcome.stdout, other.heard().len()), ("hello\n".repeat(3), 0));
    });
}

#[test]
fn a_stream_is_passed_on_as_it_comes_and_arrives_whole() {
    each_user_offline(|scratch| {
        // It answers each line at once, and then sends back all that follows.
        let server = Server::start(FAR, |_, mut reader| {
            let (mut stream, mut line) = (reader.get_ref().try_clone().unwrap(), String::new());
            reader.read_line(&mut line).unwrap();
            stream.write_all(line.as_bytes()).unwrap();
            let mut rest = Vec::new();
            reader.read_to_end(&mut rest).unwrap();
            stream.write_all(&rest).unwrap();
        });
        let script = python(&format!(
            r#"
it = socket.create_connection(proxy)
answers, large = it.makefile("rb"), os.urandom(5 << 20)
it.sendall(b"CONNECT a.test:{} HTTP/1.1\r\n\r\nhead\r\n\r\nping\n")
print([answers.readline() for _ in range(3)][2].decode(), end="")
it.sendall(large)
it.shutdown(socket.SHUT_WR)
print(answers.read() == large)"#,
            server.port
        ));
        let outcome = scratch.attempt(&[&format!("--allow-host=a.test:{}", server.port)], &script).succeeds();
        assert_eq!(outcome.stdout, "ping\nTrue\n");
    });
}

#[test]
fn requests_past_a_limit_are_refused_and_names_stay_text() {
    each_user_offline(|scratch| {
        let script = python(
            r#"
print(send("GET http://a.test/ HTTP/1.1\r\nA: " + "b" * 70000 + "\r\n\r\n"))
print(send("CONNECT \x1b[2J$(reboot).test:443 HTTP/1.1\r\n\r\n"))
for number in range(210): send(f"CONNECT n{number}.test:443 HTTP/1.1\r\n\r\n")
held = [socket.create_connection(proxy) for _ in range(256)]
print(socket.create_connection(proxy).makefile().readline().strip())"#,
        );
        let outcome = scratch.attempt(&["--allow-host=a.test"], &script).succeeds().says("and 181 more");
        let statuses = Vec::from_iter(outcome.stdout.lines().map(|line| &line[9..12]));
        assert_eq!(statuses, ["431", "400", "503"]);
        assert!(!outcome.stderr.contains("reboot"), "{outcome}");
        assert_eq!(scratch.report()["network"][200], json!({"host": "*", "port": 0, "allowed": false, "count": 10}));
    });
}

#[test]
fn a_download_that_was_cut_does_not_look_whole() {
    each_user_offline(|scratch| {
        let server = Server::start(FAR, |_, reader| {
            reader.get_ref().write_all(b"HTTP/1.0 200 OK\r\n\r\npartial").unwrap();
            rustix::net::sockopt::set_socket_linger(reader.get_ref(), Some(std::time::Duration::ZERO)).unwrap();
        });
        let host = format!("a.test:{}", server.port);
        let script = format!("for how in -s -sp; do curl $how {host} || echo \" $?\"; done");
        let outcome = scratch.attempt(&["--allow-host", &host], &script).succeeds();
        assert_eq!(outcome.stdout, "partial 56\n".repeat(2));
    });
}

#[test]
fn clients_that_have_left_a_silent_server_free_their_places() {
    each_user_offline(|scratch| {
        let open = std::sync::Mutex::new(Vec::new());
        let silent = Server::start(FAR, move |_, reader| {
            reader.get_ref().write_all(b"ended\n").unwrap();
            open.lock().unwrap().push(reader);
        });
        let script = python(&format!(
            r#"import struct
for _ in range(300):
    with socket.create_connection(proxy) as it, it.makefile() as answer:
        it.sendall(b"CONNECT a.test:{} HTTP/1.1\r\n\r\n")
        it.shutdown(socket.SHUT_WR)
        assert [answer.readline() for _ in range(3)][2] == "ended\n"
        it.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
print("done")"#,
            silent.port
        ));
        let outcome = scratch.attempt(&["--allow-host", &format!("a.test:{}", silent.port)], &script).succeeds();
        assert_eq!(outcome.stdout, "done\n");
    });
}

#[test]
fn the_callers_proxy_gets_only_allowed_requests_and_its_credentials_stay_outside() {
    each_user_offline(|scratch| {
        let rest = std::sync::Arc::new(std::sync::Mutex::new(String::new()));
        let seen = rest.clone();
        let upstream = Server::start("127.0.0.1", move |head, mut reader| match head.split(' ').nth(1).unwrap() {
            "a.test:443" => reply(reader.get_ref(), "407 Denied", head),
            "http://a.test/down" => reply(reader.get_ref(), "503 Down", head),
            "a.test:80" => _ = reader.get_ref().write_all(b"HTTP/1.1 200 OK\r\n\r\nHTTP/1.0 200 OK\r\n\r\ntunnel\n"),
            _ => {
                reader.get_ref().set_read_timeout(Some(std::time::Duration::from_millis(200))).unwrap();
                let _ = reader.read_to_string(&mut seen.lock().unwrap());
                reply(reader.get_ref(), "200 OK", "plain\n");
            }
        });
        let smuggle = r#"print(send("POST http://a.test/ HTTP/1.1\r\nHost: b.test\r\nContent-Length: 2\r\n\r\nokGET http://b.test/ HTTP/1.1\r\n\r\n"))"#;
        let script = format!(
            "env; curl -sp a.test; ! curl -sv https://a.test 2>&1; ! curl -sf b.test; curl -si a.test/down\n{}",
            python(smuggle)
        );
        let url = format!("http://me:secret@127.0.0.1:{}", upstream.port);
        let mut run = scratch.builder(&["--allow-host=a.test"], &script);
        let outcome = run.envs([("http_proxy", &url), ("HTTPS_PROXY", &url)]).run().succeeds();
        assert!(outcome.stdout.contains("\ntunnel\n") && outcome.stdout.ends_with("200 OK\n"), "{outcome}");
        assert!(!outcome.stdout.contains("secret") && !outcome.stdout.contains("bWU6c2VjcmV0"), "{outcome}");
        let heard = upstream.heard();
        assert!(heard.len() == 4 && heard.iter().all(|it| it.contains("Basic bWU6c2VjcmV0") && !it.contains("b.test")));
        assert_eq!(*rest.lock().unwrap(), "ok");
    });
}

#[test]
fn a_live_attempt_has_the_proxy_even_after_it_was_stopped() {
    each_user_offline(|scratch| {
        let server = Server::saying(FAR, "hello\n");
        let _live = Live::start(scratch, &[&format!("--allow-host=a.test:{}", server.port)]);
        let script = format!("curl -sf a.test:{}; curl -sf b.test", server.port);
        for _ in 0..2 {
            let outcome = scratch.overlay(&["exec", "a", "--", "sh", "-c", &script]).run().exits(22);
            assert_eq!(outcome.says("`--allow-host b.test` allows it").stdout, "hello\n");
            scratch.overlay(&["stop", "a"]).run().succeeds();
        }
        assert_eq!(scratch.json(&["status", "--json"])["network"][1]["count"], 2);
    });
}

#[test]
fn a_bad_rule_or_a_trees_own_is_refused_before_anything_runs() {
    each_user(|scratch| {
        scratch.attempt(&["--allow-host=https://a.test"], "touch f").exits(2).says("leave out the scheme");
        scratch.attempt(&["--allow-port=0"], "touch f").exits(2).says("--allow-port");
        scratch.attempt(&["--allow-host=a.test", "--net"], "touch f").exits(2).says("cannot be used with");
        for setting in ["allow-host = 'a.test'", "allow-port = 80", "keep-home = true", "add-file = '/etc/a=b'"] {
            scratch.sh(&format!("printf '[profile.claude]\\n%s\\n' \"{setting}\" >.overlay-run.toml"));
            scratch.attempt(&["-p", "claude"], "touch f").exits(2).says("a tree's profile cannot set");
        }
        assert_eq!(scratch.sh("ls"), "");
    });
}
