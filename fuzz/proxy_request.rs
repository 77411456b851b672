//! Feeds the proxy's request parser what libFuzzer makes up. `scripts/check-fuzz` builds and runs it.

#![no_main]
#![allow(dead_code)]

#[path = "../src/sandbox/proxy/invariants.rs"]
mod invariants;
#[path = "../src/sandbox/proxy/request.rs"]
mod request;
#[path = "../src/sandbox/proxy/target.rs"]
mod target;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| invariants::check(bytes));
