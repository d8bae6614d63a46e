//! The defaults that depend on the machine. Nothing here contacts another host, DNS aside.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use socket2::{Domain, Socket, Type};

pub(super) fn home() -> PathBuf {
    std::env::home_dir().unwrap_or_else(|| "/".into())
}

pub(super) fn name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}

/// The address on which a listener takes every family that this machine has.
pub(super) fn every_address() -> IpAddr {
    let both = SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0));
    let socket = Socket::new(Domain::IPV6, Type::STREAM, None);
    match socket.and_then(|it| it.set_only_v6(false).and_then(|()| it.bind(&both.into()))) {
        Ok(()) => both.ip(),
        Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}

/// The address that other machines most likely reach this one by. As in RocketMQ, IPv4 comes
/// first and 192.168/16 after other networks; a container bridge is the last resort.
pub(super) fn reachable_ip() -> IpAddr {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let candidates = interfaces
        .iter()
        .filter(|interface| !interface.is_loopback() && !interface.is_link_local());
    let best = candidates.min_by_key(|interface| {
        let bridges = ["docker", "br-", "virbr", "cni"];
        let is_bridge = bridges.iter().any(|name| interface.name.starts_with(name));
        let is_home = matches!(interface.ip(), IpAddr::V4(ip) if ip.octets()[..2] == [192, 168]);
        (is_bridge, interface.ip().is_ipv6(), is_home)
    });
    best.map_or(Ipv4Addr::LOCALHOST.into(), |interface| interface.ip())
}

/// Prefers IPv4, since C++ clients cannot read records whose store host is IPv6.
pub(super) fn resolve(host: &str) -> Option<IpAddr> {
    let addresses = (host, 0).to_socket_addrs().ok()?;
    addresses.map(|a| a.ip()).min_by_key(IpAddr::is_ipv6)
}
