//! Whose certificates pass, which files can be read, and reloads.

use std::fs;

use corestage::net::blocking::Client;
use rustls::version::{TLS12, TLS13};

use crate::common::{Node, PATIENCE, wait_until};
use crate::pki::{Authority, Issued};
use crate::{dial, fixture, is_served, question, text};

fn from_openssl(certificate: &str, key: &str) -> Issued {
    Issued {
        certificate: fixture(certificate).into(),
        key: fixture(key).into(),
    }
}

fn is_trusted(node: &Node, authorities: &str) -> bool {
    is_served(dial(node.namesrv_addr(), &[("trustCertPath", authorities)]))
}

#[test]
fn clients_need_the_certificates_that_the_settings_ask_for() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let (good, foreign, expired) = (
        ours.issue("a"),
        theirs.issue("a"),
        ours.issue_until("a", 2020),
    );
    for (need, switch, has_file, expected) in [
        ("none", None, true, [true, true, true, true]),
        ("optional", None, true, [true, true, false, false]),
        ("require", None, true, [false, true, false, false]),
        ("require", Some(true), true, [false, true, false, false]),
        // As RocketMQ's guide has it.
        ("require", Some(false), true, [false, true, false, false]),
        ("require", Some(false), false, [false, true, true, true]),
    ] {
        let mut node = Node::namesrv()
            .enforcing()
            .showing(&ours.issue("server"))
            .asking(need, if has_file { &ours.file } else { "" });
        if let Some(switch) = switch {
            node.configure("tls.server.authClient", switch);
        }
        let node = node.start();
        let clients = [
            &[][..],
            &good.as_client(),
            &foreign.as_client(),
            &expired.as_client(),
        ];
        let served = clients.map(|it| is_served(dial(node.namesrv_addr(), it)));
        assert_eq!(served, expected, "{need}, {switch:?}, {has_file}");
        assert_eq!(node.log().contains("a self-made one passes"), !has_file);
    }
}

#[test]
fn requiring_certificates_shuts_out_plain_clients_unless_the_mode_lets_them_in() {
    let authority = Authority::new();
    let node = Node::namesrv().showing(&authority.issue("server"));
    let mut node = node.asking("require", &authority.file).start();
    let serves_plain = |node: &Node| {
        let address = node.namesrv_addr().to_string();
        is_served(Client::connect(&address, PATIENCE))
    };
    assert!(!serves_plain(&node));
    node.kill();
    assert!(serves_plain(
        &node.set("tls.server.mode", "permissive").start()
    ));
}

#[test]
fn a_broker_with_a_trust_file_does_not_register_with_a_stranger() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let namesrv = Node::namesrv().showing(&theirs.issue("stranger")).start();
    let broker = Node::broker(&[namesrv.namesrv_addr()]).set("tls.enable", true);
    let broker = broker.set("tls.client.authServer", false);
    let broker = broker.trusting(&ours.file).start();
    broker.wait_for_log("invalid peer certificate");
    let mut client = dial(namesrv.namesrv_addr(), &[]).unwrap();
    let brokers = client.call_ok(&question()).unwrap();
    assert!(!String::from_utf8_lossy(brokers.body()).contains("broker-a"));
}

#[test]
fn a_certificate_is_worth_nothing_without_its_key() {
    let authority = Authority::new();
    let (modern, other) = (authority.issue("a"), authority.issue("b"));
    let both = fs::read_to_string(&authority.file).unwrap()
        + &fs::read_to_string(fixture("ca.pem")).unwrap();
    let node = Node::namesrv();
    let file = node.dir().join("both.pem");
    fs::write(&file, both).unwrap();
    let node = node
        .showing(&authority.issue("127.0.0.1"))
        .asking("require", text(&file))
        .start();
    for version in [&TLS12, &TLS13] {
        for (certificate, key, expected) in [
            (text(&modern.certificate), text(&modern.key), true),
            (text(&modern.certificate), text(&other.key), false),
            (&fixture("client.pem"), &fixture("client-plain.key"), true),
            (&fixture("client.pem"), &fixture("server-plain.key"), false),
            (
                &fixture("client-expired.pem"),
                &fixture("client-plain.key"),
                false,
            ),
        ] {
            let answer = authority
                .stock_client(version, certificate, key)
                .ask(node.namesrv_addr());
            assert_eq!(
                answer.is_ok(),
                expected,
                "{version:?} {certificate} {key}: {answer:?}"
            );
        }
    }
}

#[test]
fn a_server_is_checked_by_its_chain_and_by_its_name_only_on_request() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    for name in ["elsewhere.example", "127.0.0.1"] {
        let node = Node::namesrv().showing(&ours.issue(name)).start();
        assert!(is_trusted(&node, &ours.file));
        assert!(!is_trusted(&node, &theirs.file));
        let strict = [
            ("authServer", "true"),
            ("trustCertPath", &ours.file),
            ("verifyHostname", "true"),
        ];
        assert_eq!(
            is_served(dial(node.namesrv_addr(), &strict)),
            name == "127.0.0.1"
        );
    }
}

#[test]
fn version_1_and_self_signed_certificates_pass_only_with_their_own_authority() {
    for (certificate, authority) in [
        ("server.pem", "ca.pem"),
        ("self-signed.pem", "self-signed.pem"),
    ] {
        let node = Node::namesrv()
            .showing(&from_openssl(certificate, "server-plain.key"))
            .start();
        for trusted in ["ca.pem", "namesake.pem", "self-signed.pem"] {
            assert_eq!(
                is_trusted(&node, &fixture(trusted)),
                trusted == authority,
                "{certificate}, {trusted}"
            );
        }
    }
}

#[test]
fn keys_are_read_in_the_forms_that_openssl_writes() {
    let with = |key, password| {
        Node::namesrv()
            .showing(&from_openssl("server.pem", key))
            .set("tls.server.keyPassword", password)
    };
    assert!(is_trusted(
        &with("server-pkcs1.key", "").start(),
        &fixture("ca.pem")
    ));
    for key in ["server.key", "server-3des.key", "server-aes.key"] {
        assert!(
            is_trusted(&with(key, "123456").start(), &fixture("ca.pem")),
            "{key}"
        );
        let log = with(key, "not-this").refusal();
        assert!(
            log.contains("the password does not open") && !log.contains("not-this"),
            "{log}"
        );
    }
    for (key, password, expected) in [
        ("server.key", "", "is encrypted; set tls.server.keyPassword"),
        ("server-md5.key", "123456", "openssl pkcs8 -topk8"),
        ("server-traditional.key", "123456", "openssl pkcs8 -topk8"),
        (
            "client.key",
            "123456",
            "is not the key of the first certificate",
        ),
        ("server.pem", "", "holds no private key"),
        ("absent.key", "", "cannot read"),
    ] {
        let log = with(key, password).refusal();
        assert!(log.contains(expected) && log.contains(key), "{log}");
    }
}

#[test]
fn new_files_are_taken_up_once_they_are_whole_and_connections_stay() {
    let (old, new) = (Authority::new(), Authority::new());
    let (live, next) = (old.issue("server"), new.issue("server"));
    let node = Node::serve().showing(&live).start();
    let mut connected = [node.namesrv_addr(), node.broker_addr()].map(|it| dial(it, &[]).unwrap());

    let chain = fs::read(&next.certificate).unwrap();
    for (content, complaint) in [
        (&chain[..chain.len() - 40], "in the middle"),
        (&chain, "is not the key"),
    ] {
        fs::write(&live.certificate, content).unwrap();
        node.wait_for_log(complaint);
        assert!(is_trusted(&node, &old.file));
    }
    fs::rename(&next.key, &live.key).unwrap();
    node.wait_for_log("reloaded the TLS certificates");
    assert!(is_trusted(&node, &new.file) && !is_trusted(&node, &old.file));
    assert!(is_served(dial(
        node.broker_addr(),
        &[("authServer", "true"), ("trustCertPath", &new.file)]
    )));
    for client in &mut connected {
        client.call(&question()).unwrap();
    }
}

#[test]
fn a_changed_authority_decides_on_the_next_client() {
    let (old, new) = (Authority::new(), Authority::new());
    let (veteran, newcomer) = (old.issue("a"), new.issue("b"));
    let node = Node::namesrv()
        .enforcing()
        .asking("require", &old.file)
        .start();
    let passes = |client: &Issued| is_served(dial(node.namesrv_addr(), &client.as_client()));
    assert!(passes(&veteran) && !passes(&newcomer));
    fs::copy(&new.file, &old.file).unwrap();
    wait_until("the reload", || passes(&newcomer));
    assert!(!passes(&veteran));
}
