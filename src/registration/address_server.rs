//! Follows the list of name servers that the operator's HTTP address server publishes.
//!
//! A failed fetch, an empty list or a malformed one leaves the current list in force.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::rc::Rc;
use std::time::{Duration, Instant};

use corestage_shards::runtime;

use super::{Registration, TopicSource};
use crate::config::parse_address_list;
use crate::model::excerpt;
use crate::thread;

const DEFAULT_PORT: u16 = 8080;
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
    let path = format!("/rocketmq/{}", config.address_server_subgroup);
    let url = format!("http://{authority}{path}");
    let mut was_failing = false;
    while !owner.stopping.get() {
        let (authority, path) = (authority.clone(), path.clone());
        let fetched = thread::run(move || name_servers_in(&get(&authority, &path)?)).await;
        match &fetched {
            Ok(addresses) => owner.set_name_servers(addresses, &source),
            Err(_) if was_failing => {}
            Err(error) => tracing::warn!("cannot fetch name servers from {url}: {error}; retrying"),
        }
        was_failing = fetched.is_err();
        runtime::sleep(config.fetch_namesrv_addr_interval).await;
    }
}

/// HTTP/1.0, so that the reply is not chunked and ends with the connection.
fn get(authority: &str, path: &str) -> io::Result<Vec<u8>> {
    let mut connected = Err(io::Error::other("its name has no address"));
    for address in authority.to_socket_addrs()? {
        connected = connected.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
    }
    let mut stream = connected?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {authority}\r\n\r\n").as_bytes())?;
    let started = Instant::now();
    let mut reply = Vec::new();
    let mut buffer = [0; 4096];
    loop {
        match stream.read(&mut buffer) {
            Ok(0) => return Ok(reply),
            Ok(bytes) if started.elapsed() < TIMEOUT => reply.extend_from_slice(&buffer[..bytes]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => return Err(io::ErrorKind::TimedOut.into()),
        }
        if reply.len() > REPLY_BYTES_MAX {
            return Err(io::Error::other("its reply is larger than 64 KiB"));
        }
    }
}

fn name_servers_in(reply: &[u8]) -> io::Result<Vec<String>> {
    let reply = String::from_utf8_lossy(reply);
    let (head, body) = reply.split_once("\r\n\r\n").unwrap_or((&reply, ""));
    let status = head.lines().next().unwrap_or_default();
    if status.split(' ').nth(1) != Some("200") {
        return Err(io::Error::other(format!(
            "it answered {:?}",
            excerpt(status)
        )));
    }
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
    use super::*;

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
            "HTTP/1.1 200 OK\r\n\r\n",
            "HTTP/1.1 200 OK\r\n\r\n<html>",
        ] {
            assert!(name_servers_in(reply.as_bytes()).is_err(), "{reply}");
        }
    }
}
