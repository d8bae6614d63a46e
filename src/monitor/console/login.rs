//! Who may see the console, which shows message bodies.
//!
//! - With access control on it is for admins, who log in by HTTP's basic scheme. White lists do not
//!   count: behind a proxy, every visitor has the proxy's address.
//! - Without it there is no login, so it is for this machine alone, unless `consoleAllowAnonymous` is set.

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use hyper::{HeaderMap, StatusCode};

use crate::auth::Authorizer;
use crate::monitor::{Failure, Reply};

/// A header whose name has one of these in it was added by a proxy.
const PROXY_MARKS: [&str; 5] = [
    "forwarded",
    "real-ip",
    "client-ip",
    "connecting-ip",
    "x-envoy-",
];

/// The answer that turns this visitor away, unless the visitor may come in.
pub(super) fn refusal(
    authorizer: &Authorizer,
    allows_anonymous: bool,
    peer: IpAddr,
    headers: &HeaderMap,
) -> Option<Reply> {
    if authorizer.is_on() {
        return challenge(authorizer, headers);
    }
    let reason = "without a login the console answers only on loopback, and not through a proxy; \
                  set aclEnable=true for a login, or consoleAllowAnonymous=true to open it to everybody";
    let may_enter = allows_anonymous || is_local(peer, headers);
    (!may_enter).then(|| Failure::new(StatusCode::FORBIDDEN, reason).into_reply())
}

fn is_local(peer: IpAddr, headers: &HeaderMap) -> bool {
    let is_proxys = |name: &str| name == "via" || PROXY_MARKS.iter().any(|it| name.contains(it));
    peer.to_canonical().is_loopback() && !headers.keys().any(|name| is_proxys(name.as_str()))
}

/// The answer that makes a browser ask for a login, unless it is there.
fn challenge(authorizer: &Authorizer, headers: &HeaderMap) -> Option<Reply> {
    let is_admin = |login: String| {
        let keys = login.split_once(':');
        keys.is_some_and(|(access_key, secret_key)| authorizer.log_in(access_key, secret_key))
    };
    if login(headers).is_some_and(is_admin) {
        return None;
    }
    let reason = "log in with the access key and the secret key of an admin account";
    let mut reply = Failure::new(StatusCode::UNAUTHORIZED, reason).into_reply();
    let scheme = HeaderValue::from_static(r#"Basic realm="Corestage", charset="UTF-8""#);
    reply.headers_mut().insert(WWW_AUTHENTICATE, scheme);
    Some(reply)
}

fn login(headers: &HeaderMap) -> Option<String> {
    let (scheme, encoded) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let decoded = STANDARD.decode(encoded.trim()).ok();
    String::from_utf8(decoded.filter(|_| scheme.eq_ignore_ascii_case("Basic"))?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_local_in_either_family() {
        let is_local = |peer: &str| is_local(peer.parse().unwrap(), &HeaderMap::new());
        for peer in ["127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1"] {
            assert!(is_local(peer), "{peer}");
        }
        for peer in [
            "10.0.0.1",
            "::ffff:10.0.0.1",
            "::127.0.0.1",
            "fe80::1",
            "::",
        ] {
            assert!(!is_local(peer), "{peer}");
        }
    }
}
