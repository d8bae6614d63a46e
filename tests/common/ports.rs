use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

const BLOCK_PORTS: u16 = 8;
/// Ports 20000 to 32000: below those that the kernel hands to outgoing connections.
const BLOCKS: Range<u16> = 2500..4000;

/// A block of free ports that no other test takes, even while its server is down.
pub struct Ports {
    first: u16,
    /// An abstract socket is a machine-wide lock that ends with the process.
    _claim: UnixDatagram,
}

impl Ports {
    pub fn claim() -> Self {
        super::wait_for("free ports", || {
            let first = fastrand::u16(BLOCKS) * BLOCK_PORTS;
            let name = net::SocketAddr::from_abstract_name(format!("corestage-test-{first}"));
            let _claim = UnixDatagram::bind_addr(&name.unwrap()).ok()?;
            let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
            let all_free = (first..first + BLOCK_PORTS).all(is_free);
            all_free.then_some(Self { first, _claim })
        })
    }

    pub fn vip(&self) -> SocketAddr {
        self.nth(0)
    }

    pub fn broker(&self) -> SocketAddr {
        self.nth(2)
    }

    pub fn replication(&self) -> SocketAddr {
        self.nth(3)
    }

    pub fn namesrv(&self) -> SocketAddr {
        self.nth(5)
    }

    pub fn metrics(&self) -> SocketAddr {
        self.nth(6)
    }

    pub fn grpc(&self) -> SocketAddr {
        self.nth(4)
    }

    fn nth(&self, n: u16) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.first + n).into()
    }
}
