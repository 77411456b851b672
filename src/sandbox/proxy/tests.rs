use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::request::Request;
use super::rules::Rules;
use super::target::{Host, Target, is_local};
use super::upstream::Upstreams;

fn target(text: &str) -> Target {
    let (host, port) = Host::with_port(text).unwrap();
    Target { host, port: port.unwrap() }
}

fn status(request: &str) -> &'static str {
    Request::read(&mut request.as_bytes()).map_or_else(|refusal| &refusal.status[..3], |_| "ok")
}

#[test]
fn a_rule_allows_its_host_in_any_spelling_and_no_other() {
    let hosts = ["Example.com", "*.below.test", "other.test:8443", "192.0.2.1", "[2001:db8::1]"].map(String::from);
    let rules = Rules::new(&hosts, &[]).unwrap();
    let allowed = "example.com:443 EXAMPLE.COM.:80 a.below.test:443 a.b.below.test:80 other.test:8443 192.0.2.1:80 \
        [::ffff:192.0.2.1]:80 [2001:DB8:0::1]:443";
    let refused = "example.com:22 www.example.com:443 example.com.evil.test:443 anexample.com:443 below.test:443 \
        xbelow.test:443 other.test:443 192.0.2.2:80";
    allowed.split_whitespace().for_each(|text| assert!(rules.allows(&target(text)), "{text}"));
    refused.split_whitespace().for_each(|text| assert!(!rules.allows(&target(text)), "{text}"));
}

#[test]
fn a_rule_that_is_no_host_is_refused_with_its_remedy() {
    for (rule, remedy) in [
        ("https://example.com/", "leave out the scheme"),
        ("a.test,b.test", "one at a time"),
        ("*", "--net"),
        ("", "one at a time"),
        ("a.test:0", "one at a time"),
        ("a.test:65536", "one at a time"),
        ("*.192.0.2.1", "one at a time"),
        ("bücher.test", "xn--"),
        ("127.0.0.1:80", "--allow-port"),
        ("[::1]", "--allow-port"),
    ] {
        let error = Rules::new(&[rule.into()], &[]).err().unwrap();
        assert!(error.hint().unwrap().contains(remedy), "{rule}");
    }
    assert!(Rules::new(&[], &[0]).is_err());
}

#[test]
fn every_form_of_a_local_address_is_known() {
    let local = "127.0.0.1 127.9.9.9 0.0.0.0 0.1.2.3 169.254.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 ff02::1 \
        ::ffff:127.0.0.1 ::ffff:169.254.0.1 ::127.0.0.1 64:ff9b::127.0.0.1";
    local.split_whitespace().for_each(|text| assert!(is_local(text.parse().unwrap()), "{text}"));
    for text in ["192.0.2.1", "10.0.0.1", "2001:db8::1", "::ffff:192.0.2.1", "64:ff9b::192.0.2.1"] {
        assert!(!is_local(text.parse().unwrap()), "{text}");
    }
}

#[test]
fn a_request_that_could_be_read_in_two_ways_is_refused() {
    assert_eq!(status("GET http://a.test?q HTTP/1.1\r\n\r\n"), "ok");
    for start in [
        "CONNECT a.test",
        "CONNECT a\0.test:443",
        "CONNECT a\r.test:443",
        "CONNECT 127.1:443",
        "CONNECT 0x7f000001:443",
        "CONNECT a.test:+443",
        "GET /",
        "GET https://a.test/",
        "GET http://a.test@b.test/",
        "GET http://a.test\\.b.test/",
        "GET http://b.test#.a.test/",
        "GET http://a%2etest/",
    ] {
        assert_eq!(status(&format!("{start} HTTP/1.1\r\n\r\n")), "400", "{start:?}");
    }
    let with = |headers: &str| status(&format!("POST http://a.test/ HTTP/1.1\r\n{headers}\r\n"));
    assert_eq!(with("Content-Length: 1\r\nTransfer-Encoding: chunked\r\n"), "400");
    assert_eq!(with("Content-Length: 1\r\nContent-Length: 2\r\n"), "400");
    assert_eq!(with("Content-Length: +1\r\n"), "400");
    assert_eq!(with("Transfer-Encoding: gzip, chunked\r\n"), "400");
    assert_eq!(with(&"A: b\r\n".repeat(129)), "431");
    assert_eq!(with(&format!("A: {}\r\n", "b".repeat(64 << 10))), "431");
    assert_eq!(status("TRACE http://a.test/ HTTP/1.1\r\n\r\n"), "405");
}

#[test]
fn the_callers_proxy_is_read_as_curl_reads_it() {
    let from = |set: &[(&str, &str)]| Upstreams::from(|name| Some(set.iter().find(|it| it.0 == name)?.1.into()));
    let set =
        [("HTTPS_PROXY", "http://me:p%40ss@up.test:3128/"), ("all_proxy", "all.test"), ("NO_PROXY", ".In.test, b:1")];
    let upstreams = from(&set).unwrap();
    let via = |text, is_tunnel| upstreams.for_target(&target(text), is_tunnel).map(|it| it.target.to_string());
    assert_eq!(
        [via("a.test:443", true), via("a.test:80", false)].map(Option::unwrap),
        ["up.test:3128", "all.test:1080"]
    );
    assert_eq!([via("in.test:443", true), via("a.in.test:443", true), via("b:1", true)], [None, None, None]);
    assert!(via("bin.test:443", true).is_some() && via("b:2", true).is_some());
    let ranges = from(&[("all_proxy", "all.test"), ("no_proxy", "192.0.2.0/25,2001:db8::/32")]).unwrap();
    let hosts = ["192.0.2.127:1", "192.0.2.128:1", "[2001:db8::1]:1", "[2001:db9::1]:1", "a.test:1"];
    assert_eq!(hosts.map(|it| ranges.for_target(&target(it), true).is_some()), [false, true, false, true, true]);
    let headers = &upstreams.for_target(&target("a.test:443"), true).unwrap().headers;
    assert_eq!(headers, "Proxy-Authorization: Basic bWU6cEBzcw==\r\n");
    let error = from(&[("https_proxy", "socks5://me:secret@up.test")]).err().unwrap().to_string();
    assert!(error.contains("https_proxy") && !error.contains("secret"), "{error}");
}

fn requests() -> impl Strategy<Value = Vec<u8>> {
    let samples = vec![
        "CONNECT a.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
        "GET http://[2001:db8::1]:81/p?q HTTP/1.0\r\nHost: b.test\r\nProxy-Authorization: x\r\n\r\n",
        "POST http://a.test/ HTTP/1.1\r\nContent-Length: 3\r\n\r\nabcGET http://b.test/ HTTP/1.1\r\n\r\n",
        "PUT http://a.test HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n3;x\r\nabc\r\n0\r\nT: t\r\n\r\nGET",
    ];
    let byte = prop_oneof![any::<u8>(), prop::sample::select(&b"\r\n\0 :@/.[]0"[..])];
    let edits = prop::collection::vec((any::<prop::sample::Index>(), 0..3usize, prop::option::of(byte)), 0..4);
    (prop::sample::select(samples), edits).prop_map(|(sample, edits)| {
        let mut bytes = sample.as_bytes().to_vec();
        for (at, removed, added) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + removed), added);
        }
        bytes
    })
}

proptest! {
    #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_mutated_request_is_refused_or_passed_on_as_one_request(bytes in requests()) {
        super::invariants::check(&bytes);
    }
}
