//! Listening on IPv4 and IPv6. A machine without IPv6 runs the IPv4 half.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};

use crate::common::Node;
use crate::traffic::{User, draft};

fn loopbacks() -> Vec<IpAddr> {
    let both: [IpAddr; 2] = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
    let usable = both
        .into_iter()
        .filter(|&ip| TcpListener::bind((ip, 0)).is_ok());
    usable.collect()
}

#[test]
fn with_no_bind_address_every_port_takes_both_families() {
    let namesrv = Node::namesrv().unset("bindAddress").start();
    let broker = Node::broker(&[namesrv.namesrv_addr()]).unset("bindAddress");
    let broker = broker.set("brokerIP1", "127.0.0.1").start();
    User::of(&broker).create_topic("T", 1);
    for (offset, ip) in (0..).zip(loopbacks()) {
        for port in [
            namesrv.namesrv_addr(),
            broker.ports.vip(),
            broker.ports.replication(),
        ] {
            TcpStream::connect((ip, port.port())).unwrap();
        }
        let mut client = User::at(SocketAddr::new(ip, broker.broker_addr().port()));
        client.produce(draft("T", 0, "m"));
        assert_eq!(client.message("T", 0, offset).record().born_host.ip(), ip);
    }
    TcpStream::connect(broker.ports.metrics()).unwrap();
    TcpListener::bind(("127.0.0.2", broker.ports.metrics().port())).unwrap();
}

#[test]
fn an_ipv4_white_list_holds_on_a_listener_for_both_families() {
    let broker = Node::broker(&[]).unset("bindAddress");
    let file = broker.dir().join("acl.yml");
    fs::write(&file, "globalWhiteRemoteAddresses:\n- 127.0.0.1\n").unwrap();
    let broker = broker.set("rocketmq.acl.plain.file", file.display());
    let broker = broker
        .set("brokerIP1", "127.0.0.1")
        .set("aclEnable", true)
        .start();
    User::of(&broker).create_topic("T", 1);
    for ip in loopbacks() {
        let mut client = User::at(SocketAddr::new(ip, broker.broker_addr().port()));
        assert_eq!(client.send_code(draft("T", 0, "m")) == 0, ip.is_ipv4());
    }
    assert!(!broker.log().contains("::ffff:"));
}

#[test]
fn the_ipv4_wildcard_takes_ipv6_only_if_that_is_advertised() {
    for advertised in loopbacks() {
        let broker = Node::broker(&[]).set("bindAddress", "0.0.0.0");
        let broker = broker.set("metricsExporterType", "DISABLE");
        let broker = broker.set("brokerIP1", advertised).start();
        let over_ipv6 = TcpStream::connect((Ipv6Addr::LOCALHOST, broker.broker_addr().port()));
        assert_eq!(over_ipv6.is_ok(), advertised.is_ipv6());
    }
}

#[test]
fn a_slave_follows_its_master_over_either_family() {
    for ip in loopbacks() {
        let namesrv = Node::namesrv().unset("bindAddress").start();
        let broker = |role| {
            let node = Node::broker(&[SocketAddr::new(ip, namesrv.namesrv_addr().port())]);
            node.unset("bindAddress")
                .set("brokerIP1", ip)
                .set("brokerRole", role)
        };
        let master = broker("SYNC_MASTER").start();
        let _slave = broker("SLAVE").set("brokerId", 1).start();
        let mut client = User::of(&master);
        client.create_topic("T", 1);
        crate::common::wait_until("the slave to confirm a send", || {
            client.send_code(draft("T", 0, "m")) == 0
        });
    }
}
