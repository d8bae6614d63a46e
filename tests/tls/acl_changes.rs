//! Where a change to the ACL may come from.

use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::{fs, io, thread};

use corestage::config::BrokerConfig;
use corestage::net::blocking::Client;
use corestage::protocol::signature::Credentials;
use corestage::protocol::{Request, RequestCode as Code};
use socket2::{Domain, Socket, Type};

use crate::common::{Node, PATIENCE};
use crate::pki::Authority;
use crate::{dial, skip};

const RULES: &str = "accounts: [{accessKey: operator, secretKey: hush-operator, admin: true}]";

/// A port for one connection, which reaches the broker's loopback port from this machine's address `from`.
fn relay(from: IpAddr, node: &Node) -> SocketAddr {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(from, 0).into()).unwrap();
    socket.connect(&node.broker_addr().into()).unwrap();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (client, broker) = (listener.accept().unwrap().0, TcpStream::from(socket));
        let copy = |mut from: &TcpStream, mut to: &TcpStream| {
            let _ = io::copy(&mut from, &mut to);
            let _ = to.shutdown(Shutdown::Both);
        };
        thread::scope(|scope| {
            scope.spawn(|| copy(&client, &broker));
            copy(&broker, &client);
        });
    });
    address
}

/// Whether an admin's changes are made. If not, each is refused by the key's name, and no file changes.
#[track_caller]
fn may_change(node: &Node, client: io::Result<Client>) -> bool {
    let (mut client, file) = (client.unwrap(), node.dir().join("acl.yml"));
    client.set_credentials(Some(Credentials::new("operator", "hush-operator")));
    client
        .call_ok(&Request::new(Code::GET_BROKER_CLUSTER_ACL_CONFIG))
        .unwrap();
    let before = fs::read(&file).unwrap();
    let answers = [
        Request::new(Code::UPDATE_AND_CREATE_ACL_CONFIG)
            .field("accessKey", "newcomer")
            .field("secretKey", "hush-newcomer"),
        Request::new(Code::DELETE_ACL_CONFIG).field("accessKey", "newcomer"),
        Request::new(Code::UPDATE_GLOBAL_WHITE_ADDRS_CONFIG).field("globalWhiteAddrs", "127.0.0.9"),
    ]
    .map(|request| client.call(&request).unwrap());
    let is_changed = fs::read(&file).unwrap() != before;
    for answer in answers {
        let remark = answer.remark().to_string();
        assert_eq!(
            remark.contains("aclAllowRemoteChanges"),
            !is_changed,
            "{remark}"
        );
        assert_eq!(answer.success().is_ok(), is_changed, "{remark}");
    }
    // Where it comes from is checked before what it says.
    let malformed = client.call(&Request::new(Code::DELETE_ACL_CONFIG)).unwrap();
    assert_eq!(malformed.remark().contains("needs accessKey"), is_changed);
    is_changed
}

#[test]
fn they_need_loopback_a_checked_certificate_or_the_key() {
    let own = BrokerConfig::default()
        .broker_ip1
        .parse::<IpAddr>()
        .unwrap();
    if own.is_loopback() || own.is_ipv6() {
        return skip("remote changes to the ACL are not tested, for want of an IPv4 address");
    }
    let start = |node: Node| {
        let home = node.dir().display().to_string();
        fs::write(node.dir().join("acl.yml"), RULES).unwrap();
        let node = node.set("aclEnable", true).set("rocketmqHome", home);
        node.set("rocketmq.acl.plain.file", "acl.yml").start()
    };
    let plain = |address| Client::connect(address, PATIENCE);
    let authority = Authority::new();
    let identity = authority.issue("operator");
    let certified = |address| dial(address, &identity.as_client());

    let node = start(Node::broker(&[]).asking("optional", &authority.file));
    assert!(!may_change(&node, plain(relay(own, &node))));
    assert!(!may_change(&node, dial(relay(own, &node), &[])));
    assert!(may_change(&node, certified(relay(own, &node))));
    assert!(may_change(&node, plain(node.broker_addr())));

    let unchecking = start(Node::broker(&[]).asking("optional", ""));
    assert!(!may_change(&unchecking, certified(relay(own, &unchecking))));

    let open = start(Node::broker(&[]).set("aclAllowRemoteChanges", true));
    assert!(may_change(&open, plain(relay(own, &open))));
}
