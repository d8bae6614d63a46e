//! The kinds of value that name a machine, in every form that Java takes. Each is kept in one form.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::host;
use super::kinds::{Form, Kind, Number, items};

const HOST_BYTES_MAX: usize = 253;

pub(super) const IP: Form<IpAddr> = Form {
    parse: |text| match text {
        "localhost" => Some(Ipv4Addr::LOCALHOST.into()),
        _ => parse_ip(text).or_else(|| is_host_name(text).then(|| host::resolve(text))?),
    },
    render: IpAddr::to_string,
    allowed: "an IP address, or a host name that resolves",
};

pub(super) const HOST: Form<String> = Form {
    parse: |text| match parse_ip(text) {
        Some(ip) => Some(ip.to_string()),
        None => is_host_name(text).then(|| text.to_owned()),
    },
    render: String::clone,
    allowed: "an IP address or host name that clients can dial, without a port",
};

pub(super) const HOST_LIST: Form<Vec<String>> = Form {
    parse: |text| items(text).map(|item| HOST.parse(item)).collect(),
    render: |hosts| hosts.join(";"),
    allowed: "host names without ports, separated by semicolons",
};

pub(super) const OPTIONAL_HOST_AND_PORT: Form<String> = Form {
    parse: |text| match text.is_empty() || is_host_name(text) {
        true => Some(text.to_owned()),
        false => parse_address(text),
    },
    render: String::clone,
    allowed: "host or host:port",
};

pub(super) const ADDRESS_LIST: Form<Vec<String>> = Form {
    parse: parse_address_list,
    render: |addresses| addresses.join(";"),
    allowed: "host:port pairs separated by semicolons",
};

/// Reads a list of `host:port` in the form of `namesrvAddr`, dropping repeats.
pub fn parse_address_list(text: &str) -> Option<Vec<String>> {
    let address = |item: &str| parse_address(item.strip_prefix("http://").unwrap_or(item));
    let unique: indexmap::IndexSet<_> = items(text).map(address).collect::<Option<_>>()?;
    Some(unique.into_iter().collect())
}

/// As in RocketMQ, the port follows the last colon, so an IPv6 host needs no brackets, and no host
/// is this machine.
pub(super) fn parse_address(text: &str) -> Option<String> {
    let (host, port) = text.rsplit_once(':')?;
    let port = Number(1, u16::MAX).parse(port)?;
    let host = if host.is_empty() { "127.0.0.1" } else { host };
    Some(with_port(&HOST.parse(host)?, port))
}

/// Whether the text is `0.0.0.0` or `::`.
pub(super) fn is_wildcard(text: &str) -> bool {
    text.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
}

/// `host:port`, with an IPv6 address in brackets.
pub(super) fn with_port(host: &str, port: u16) -> String {
    match host.contains(':') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    }
}

/// Java writes an IPv6 address as `[address%interface]`. The interface matters only to a link-local
/// one, which is no use to other machines.
fn parse_ip(text: &str) -> Option<IpAddr> {
    if let Ok(ip) = text.parse::<IpAddr>() {
        return Some(ip.to_canonical());
    }
    let bracketed = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let ip: Ipv6Addr = bracketed.unwrap_or(text).split('%').next()?.parse().ok()?;
    (!(text.contains('%') && ip.is_unicast_link_local())).then(|| ip.to_canonical())
}

/// A DNS name or an IPv4 address. Digits and dots that are no address are a typing mistake.
fn is_host_name(text: &str) -> bool {
    if text.bytes().all(|b| b.is_ascii_digit() || b == b'.') {
        return text.parse::<IpAddr>().is_ok();
    }
    let is_host_byte = |b: u8| b.is_ascii_alphanumeric() || b"-._".contains(&b);
    text.len() <= HOST_BYTES_MAX && text.bytes().all(is_host_byte)
}
