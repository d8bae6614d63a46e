//! The gRPC port follows the broker's TLS settings.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use rustls::version::{TLS12, TLS13};

use crate::common::{Node, PATIENCE};
use crate::pki::{Authority, Issued};
use crate::text;

/// Opens an HTTP/2 connection, and tells whether the broker acknowledges its settings.
fn speaks_http2(mut stream: impl Read + Write) -> bool {
    const SETTINGS_ACK: [u8; 9] = [0, 0, 0, 4, 1, 0, 0, 0, 0];
    let mut heard = Vec::new();
    let mut talk = || -> io::Result<()> {
        stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")?;
        while !heard.ends_with(&SETTINGS_ACK) {
            let mut byte = [0];
            stream.read_exact(&mut byte)?;
            heard.extend(byte);
        }
        Ok(())
    };
    let outcome = talk().map_err(|error| error.kind());
    assert_ne!(
        outcome,
        Err(io::ErrorKind::WouldBlock),
        "neither served nor refused"
    );
    outcome.is_ok()
}

#[test]
fn the_mode_and_the_client_certificates_decide_who_is_served() {
    let (ours, theirs) = (Authority::new(), Authority::new());
    let (good, foreign) = (ours.issue("a"), theirs.issue("a"));
    // The clients are: plain text, one with our certificate, and one with a stranger's.
    for (mode, need, expected) in [
        ("disabled", "none", [true, false, false]),
        ("permissive", "none", [true, true, true]),
        ("enforcing", "none", [false, true, true]),
        ("enforcing", "require", [false, true, false]),
    ] {
        let node = Node::serve().showing(&ours.issue("127.0.0.1"));
        let address = node.ports.grpc();
        let _node = (node.set("grpcServerPort", address.port()))
            .set("tls.server.mode", mode)
            .asking(need, &ours.file)
            .start();
        for version in [&TLS12, &TLS13] {
            let plain = TcpStream::connect(address).unwrap();
            plain.set_read_timeout(Some(PATIENCE)).unwrap();
            let showing = |it: &Issued| {
                let client = ours.stock_client(version, text(&it.certificate), text(&it.key));
                speaks_http2(client.connect(address))
            };
            let served = [speaks_http2(plain), showing(&good), showing(&foreign)];
            assert_eq!(served, expected, "{mode}, {need}, {version:?}");
        }
    }
}
