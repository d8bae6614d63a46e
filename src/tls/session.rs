//! One connection's encryption. No I/O happens here.
//!
//! rustls reads 4 KiB at a time and writes record by record. This puts whole buffers on both sides
//! of it, so that a socket sees one large read or write.

use std::io::{self, Read, Write};

use rustls::{AlertDescription, Connection};

pub(super) struct Session {
    connection: Connection,
    /// Bytes from the socket that rustls has not seen. It is at most one read, and mostly empty.
    unread: Vec<u8>,
}

impl Session {
    pub fn new(mut connection: Connection) -> Self {
        // What is encrypted is taken out again at once.
        connection.set_buffer_limit(None);
        Self {
            connection,
            unread: Vec::new(),
        }
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    pub fn peer_has_certificate(&self) -> bool {
        let chain = self.connection.peer_certificates();
        chain.is_some_and(|it| !it.is_empty())
    }

    /// Takes the peer's bytes during the handshake. Data behind that is kept for [`Self::decrypt`].
    pub fn shake(&mut self, mut received: &[u8]) -> io::Result<()> {
        if received.is_empty() {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the peer hung up during the TLS handshake",
            ));
        }
        while self.is_handshaking() && !received.is_empty() {
            self.feed(&mut received)?;
        }
        self.unread.extend_from_slice(received);
        Ok(())
    }

    /// Fills `plain` from what was kept and from `received`. `None` if that is no whole record yet,
    /// and 0 at the end of the stream. Pass new bytes only after a `None`.
    pub fn decrypt(&mut self, received: &[u8], plain: &mut [u8]) -> io::Result<Option<usize>> {
        let kept = std::mem::take(&mut self.unread);
        debug_assert!(kept.is_empty() || received.is_empty());
        let mut rest = if kept.is_empty() { received } else { &kept };
        let mut filled = 0;
        while filled < plain.len() {
            match self.connection.reader().read(&mut plain[filled..]) {
                Ok(0) => return Ok(Some(filled)),
                Ok(bytes) => filled += bytes,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if rest.is_empty() => return Ok((filled > 0).then_some(filled)),
                Err(_) => self.feed(&mut rest)?,
            }
        }
        self.unread = rest.to_vec();
        Ok(Some(filled))
    }

    fn feed(&mut self, received: &mut &[u8]) -> io::Result<()> {
        if self.connection.read_tls(received)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.connection
            .process_new_packets()
            .map(drop)
            .map_err(explain)
    }

    /// Appends `plain` to `sealed` as records, behind whatever else TLS has to say.
    pub fn encrypt(&mut self, plain: &[u8], sealed: &mut Vec<u8>) -> io::Result<()> {
        self.connection.writer().write_all(plain)?;
        self.take_output(sealed);
        Ok(())
    }

    pub fn take_output(&mut self, sealed: &mut Vec<u8>) {
        while self.connection.wants_write() {
            self.connection
                .write_tls(sealed)
                .expect("a Vec takes any write");
        }
    }

    /// Repeating it adds nothing.
    pub fn close(&mut self, sealed: &mut Vec<u8>) {
        self.connection.send_close_notify();
        self.take_output(sealed);
    }
}

fn explain(error: rustls::Error) -> io::Error {
    use AlertDescription::{
        BadCertificate, CertificateExpired, CertificateRequired, CertificateUnknown, UnknownCA,
    };
    let hint = match &error {
        rustls::Error::AlertReceived(CertificateRequired) => {
            " (set tls.client.certPath and tls.client.keyPath)"
        }
        rustls::Error::AlertReceived(
            BadCertificate | CertificateExpired | CertificateUnknown | UnknownCA,
        ) => " (the peer does not accept this side's certificate)",
        _ => "",
    };
    io::Error::new(io::ErrorKind::InvalidData, format!("TLS: {error}{hint}"))
}
