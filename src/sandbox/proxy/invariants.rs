//! What must hold for any bytes that a client sends. The property test and the fuzzer both check it.

use super::request::Request;
use super::target::Host;

pub fn check(mut bytes: &[u8]) {
    let Ok(request) = Request::read(&mut bytes) else { return };
    let target = match &request {
        Request::Connect(target) => target,
        Request::Plain(request) => &request.target,
    };
    let name = target.to_string();
    assert!(name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:[]".contains(&byte)), "{name:?}");
    assert_eq!(Host::with_port(&name), Some((target.host.clone(), Some(target.port))));
    let Request::Plain(request) = &request else { return };

    // Whatever the client sent, the next proxy gets one request, and that is for the host that was checked.
    let mut sent = request.head(Some(""));
    let head = String::from_utf8_lossy(&sent).to_lowercase();
    assert_eq!((head.matches("\nhost:").count(), head.matches("\nproxy-authorization:").count()), (1, 0));
    assert_eq!([head.matches('\r').count(), head.matches('\n').count()], [head.matches("\r\n").count(); 2]);
    let is_whole = request.copy_body(&mut bytes, &mut sent).is_ok();
    let mut unread = &sent[..];
    match Request::read(&mut unread) {
        Ok(Request::Plain(again)) => {
            assert_eq!(again.target, request.target);
            let mut sent_again = again.head(Some(""));
            assert_eq!(again.copy_body(&mut unread, &mut sent_again).is_ok(), is_whole);
            assert_eq!(sent_again, sent);
        }
        // The added headers can take it past a limit.
        Err(refusal) if refusal.status.starts_with("431") => {}
        other => panic!("{other:?}"),
    }
}
