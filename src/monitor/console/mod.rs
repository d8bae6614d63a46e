//! The web console: a static page, and the JSON under `/api/` that it draws.
//!
//! - It answers only to IP addresses, `localhost` and `consoleAllowedHosts`, so that a page from
//!   elsewhere cannot read it by pointing a name of its own at this address.
//! - With access control on, no route answers without an admin's login. Without it, only this
//!   machine is answered, unless the operator has opened it.
//! - Users' text leaves here only as JSON strings and as plain text, never in HTML.
//! - Offsets are strings in JSON, since JavaScript rounds numbers above 2^53.
//! - Every list is paged or has a bound.

mod groups;
mod login;
mod messages;
mod overview;
mod topics;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use hyper::header::HOST;
use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode, Uri};
use serde_json::Value;
use smol_str::SmolStr;

use super::metrics::Monitor;
use super::{Failure, Reply, reply};
use crate::auth::Principal;
use crate::broker::Admin;
use crate::broker::admin::Listing;
use crate::metadata::Catalog;

/// Whoever has been let in may see everything.
const VISITOR: &Principal = &Principal::Trusted;
const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Path, type and content.
#[rustfmt::skip]
const ASSETS: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/app.js", SCRIPT, include_str!("assets/app.js")),
    ("/chart.js", SCRIPT, include_str!("assets/chart.js")),
    ("/groups.js", SCRIPT, include_str!("assets/groups.js")),
    ("/messages.js", SCRIPT, include_str!("assets/messages.js")),
    ("/overview.js", SCRIPT, include_str!("assets/overview.js")),
    ("/topics.js", SCRIPT, include_str!("assets/topics.js")),
    ("/view.js", SCRIPT, include_str!("assets/view.js")),
];

type Json = Result<Value, Failure>;

pub async fn answer(
    monitor: &Monitor,
    peer: IpAddr,
    headers: &HeaderMap,
    uri: &Uri,
) -> Result<Reply, Failure> {
    let host = headers.get(HOST).and_then(|it| it.to_str().ok());
    let host = host.unwrap_or_default();
    let config = monitor.admin.config();
    if !is_allowed(host, &config.console_allowed_hosts) {
        let reason = "the console does not answer to this host name; add it to consoleAllowedHosts";
        return Err(Failure::new(StatusCode::FORBIDDEN, reason));
    }
    let (authorizer, allows_anonymous) =
        (monitor.admin.authorizer(), config.console_allow_anonymous);
    if let Some(refusal) = login::refusal(authorizer, allows_anonymous, peer, headers) {
        return Ok(refusal);
    }
    if let Some((_, kind, content)) = ASSETS.iter().find(|asset| asset.0 == uri.path()) {
        return Ok(reply(kind, (*content).to_owned()));
    }
    let (admin, query) = (&monitor.admin, Query(uri.query().unwrap_or_default()));
    let json = match uri.path() {
        "/api/overview" => overview::overview(admin).await,
        "/api/topics" => topics::list(admin, query).await?,
        "/api/topic" => topics::describe(monitor, query).await?,
        "/api/dead-letters" => topics::dead_letters(admin, query).await?,
        "/api/groups" => groups::list(monitor, query).await,
        "/api/group" => groups::describe(monitor, query).await?,
        "/api/mismatches" => groups::mismatches(admin).await,
        "/api/queue" => messages::in_queue(admin, query).await?,
        "/api/search" => messages::search(admin, query).await?,
        "/api/message" => messages::describe(admin, query).await?,
        _ => return Err(Failure::not_found("there is no such page")),
    };
    Ok(reply("application/json", json.to_string()))
}

fn is_allowed(host: &str, allowed: &[String]) -> bool {
    let Some(authority) = Authority::from_str(host)
        .ok()
        .filter(|_| !host.contains('@'))
    else {
        return false;
    };
    let name = authority.host();
    let bracketed = name.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let is_name = |other: &str| {
        other
            .trim_end_matches('.')
            .eq_ignore_ascii_case(name.trim_end_matches('.'))
    };
    name.parse::<Ipv4Addr>().is_ok()
        || bracketed.is_some_and(|it| it.parse::<Ipv6Addr>().is_ok())
        || is_name("localhost")
        || allowed.iter().any(|it| is_name(it))
}

/// The parameters of a request. An empty one counts as absent.
#[derive(Clone, Copy)]
struct Query<'a>(&'a str);

impl<'a> Query<'a> {
    fn text(self, name: &str) -> Option<Cow<'a, str>> {
        let mut pairs = form_urlencoded::parse(self.0.as_bytes());
        let found = pairs.find(|(key, value)| key == name && !value.is_empty());
        found.map(|(_, value)| value)
    }

    /// The entries of a table that follow `after`, hold `filter` in any case, and are `wanted`.
    async fn page<V: Clone + Send + 'static>(
        self,
        admin: &Admin,
        table: fn(&Catalog) -> &BTreeMap<SmolStr, V>,
        wanted: impl Fn(&str) -> bool + Send + 'static,
    ) -> Listing<V> {
        let filter = self.text("filter").unwrap_or_default().to_ascii_lowercase();
        let wanted = move |name: &str| wanted(name) && name.to_ascii_lowercase().contains(&filter);
        let after = self.text("after").unwrap_or_default();
        admin.list(table, after.into(), wanted).await
    }

    fn optional<T: FromStr>(self, name: &str) -> Result<Option<T>, Failure> {
        let parsed = self.text(name).map(|text| text.parse()).transpose();
        parsed.map_err(|_| Failure::bad_request(format_args!("the parameter {name} is malformed")))
    }

    fn required<T: FromStr>(self, name: &str) -> Result<T, Failure> {
        let missing = || Failure::bad_request(format_args!("the parameter {name} is missing"));
        self.optional(name)?.ok_or_else(missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_and_listed_names_are_answered() {
        let allowed = ["mq.example".to_owned()];
        for host in [
            "127.0.0.1:5557",
            "10.0.0.1",
            "[::1]:80",
            "LocalHost:1",
            "MQ.example.:443",
        ] {
            assert!(is_allowed(host, &allowed), "{host}");
        }
        for host in [
            "",
            "example",
            "mq.example.evil.example",
            "localhost.evil.example",
            "127.0.0.1.evil.example",
            "evil.example@localhost",
            "[evil]",
        ] {
            assert!(!is_allowed(host, &allowed), "{host}");
        }
    }
}
