//! Follows the list of name servers that the operator's HTTP address server publishes.
//!
//! A failed fetch, an empty list or a malformed one leaves the current list in force.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use super::{Registration, TopicSource};
use crate::config::parse_address_list;
use crate::model::excerpt;
use crate::thread;

const DEFAULT_PORT: u16 = 8080;
/// For connecting, and again for the reply.
const TIMEOUT: Duration = Duration::from_secs(3);
const REPLY_BYTES_MAX: usize = 64 << 10;
/// Each name server costs a task and a connection.
const NAME_SERVERS_MAX: usize = 64;

pub(super) async fn follow(owner: Rc<Registration>, source: Rc<dyn TopicSource>) {
    let config = owner.config();
    let authority = match &config.address_server_domain {
        domain if domain.contains(':') => domain.clone(),
        host => format!("{host}:{DEFAULT_PORT}"),
    };
    let url = format!(
        "http://{authority}/rocketmq/{}",
        config.address_server_subgroup
    );
    let mut was_failing = false;
    while !owner.tasks.is_stopping() {
        let target = url.clone();
        let fetched = thread::run(move || fetch(&target)).await;
        match &fetched {
            Ok(addresses) => owner.set_name_servers(addresses, &source),
            Err(_) if was_failing => {}
            Err(error) => tracing::warn!("cannot fetch name servers from {url}: {error}; retrying"),
        }
        was_failing = fetched.is_err();
        owner.tasks.sleep(config.fetch_namesrv_addr_interval).await;
    }
}

fn fetch(url: &str) -> io::Result<Vec<String>> {
    // Only the configured server is dialled: no proxy of the environment, and no redirect.
    let request = ureq::get(url).config().proxy(None).max_redirects(0);
    let request = request
        .timeout_connect(Some(TIMEOUT))
        .timeout_global(Some(2 * TIMEOUT));
    let request = request.max_response_header_size(REPLY_BYTES_MAX).build();
    let mut reply = request.call().map_err(ureq::Error::into_io)?;
    if reply.status() != 200 {
        return Err(io::Error::other(format!("it answered {}", reply.status())));
    }
    let body = reply.body_mut().with_config().limit(REPLY_BYTES_MAX as u64);
    let body = body.read_to_vec().map_err(ureq::Error::into_io)?;
    let body = String::from_utf8_lossy(&body);
    let body = body.trim_start_matches('\u{FEFF}').trim();
    let list = body.lines().next().unwrap_or_default();
    let addresses = parse_address_list(list).filter(|a| (1..=NAME_SERVERS_MAX).contains(&a.len()));
    addresses.ok_or_else(|| {
        let list = excerpt(list);
        io::Error::other(format!(
            "{list:?} is not 1 to {NAME_SERVERS_MAX} host:port pairs"
        ))
    })
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    /// Fetches from a server that gives this reply.
    fn name_servers_in(reply: &[u8]) -> io::Result<Vec<String>> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let reply = reply.to_vec();
        std::thread::spawn(move || {
            let (mut socket, _) = listener.accept().unwrap();
            let mut request = BufReader::new(&socket).lines();
            request.find(|line| line.as_ref().unwrap().is_empty());
            socket.write_all(&reply).ok();
        });
        fetch(&url)
    }

    #[test]
    fn the_first_line_of_the_body_is_the_list() {
        let reply = b"HTTP/1.1 200 OK\r\nServer: x\r\n\r\n\xEF\xBB\xBF a:1;b:2; \r\nc:3";
        assert_eq!(name_servers_in(reply).unwrap(), ["a:1", "b:2"]);
    }

    #[test]
    fn anything_but_a_list_is_an_error() {
        for reply in [
            "",
            "HTTP/1.1 404 Not Found\r\n\r\na:1",
            "HTTP/1.1 302 Found\r\nLocation: /\r\nContent-Length: 3\r\n\r\na:1",
            &format!("HTTP/1.1 200 OK\r\n\r\na:1{}", " ".repeat(REPLY_BYTES_MAX)),
            "HTTP/1.1 200 OK\r\n\r\n",
            "HTTP/1.1 200 OK\r\n\r\n<html>",
        ] {
            assert!(name_servers_in(reply.as_bytes()).is_err(), "{reply}");
        }
    }
}
