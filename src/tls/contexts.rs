//! From settings and files to rustls's configs.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ServerConfig};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

use super::files::{Files, damaged_certificate};
use super::verify::{Authorities, ClientVerifier, ServerVerifier};
use super::{TlsError, key};
use crate::config::{IdentityFiles, TlsConfig};

const HAS_VERSIONS: &str = "ring has cipher suites for TLS 1.2 and 1.3";

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, as docs/tls.md says"
)]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub(super) fn server(config: &TlsConfig, files: &Files) -> Result<Arc<ServerConfig>, TlsError> {
    let identity = match config.server_identity() {
        Some(identity) => read_identity(identity, files)?,
        None => generate_identity().map_err(|error| TlsError(format!("cannot make a test certificate: {error}; set tls.server.certPath and tls.server.keyPath")))?,
    };
    let authorities = Authorities::read(config.client_authorities(), files)?;
    let verifier = ClientVerifier::new(config.client_auth(), authorities);
    let mut server = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect(HAS_VERSIONS)
        .with_client_cert_verifier(Arc::new(verifier))
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    server.session_storage = Arc::new(NoServerSessionStorage {});
    server.send_tls13_tickets = 0;
    Ok(Arc::new(server))
}

pub(super) fn client(config: &TlsConfig, files: &Files) -> Result<Arc<ClientConfig>, TlsError> {
    let verifier = ServerVerifier {
        authorities: Authorities::read(config.server_authorities(), files)?,
        checks_name: config.verify_hostname,
    };
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect(HAS_VERSIONS)
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut client = match config.client_identity() {
        Some(identity) => {
            let identity = SingleCertAndKey::from(read_identity(identity, files)?);
            builder.with_client_cert_resolver(Arc::new(identity))
        }
        None => builder.with_no_client_auth(),
    };
    client.resumption = Resumption::disabled();
    Ok(Arc::new(client))
}

/// It matches the key to the certificate itself, since rustls cannot do so for X.509 version 1.
fn read_identity(identity: IdentityFiles<'_>, files: &Files) -> Result<CertifiedKey, TlsError> {
    let chain = files.certificates(identity.certificate)?;
    let certified = Certificate::from_der(&chain[0])
        .and_then(|it| it.tbs_certificate.subject_public_key_info.to_der())
        .map_err(|error| damaged_certificate(identity.certificate, error))?;
    let key = key::read(identity, files)?;
    if key.public_key().is_some_and(|public| *public != *certified) {
        let (key, certificate) = (identity.key.display(), identity.certificate.display());
        return Err(TlsError(format!(
            "{key} is not the key of the first certificate in {certificate}; use a matching pair, with the chain after the certificate"
        )));
    }
    Ok(CertifiedKey::new(chain, key))
}

fn generate_identity() -> Result<CertifiedKey, Box<dyn std::error::Error>> {
    let pair = rcgen::KeyPair::generate()?;
    let mut parameters = rcgen::CertificateParams::new(["corestage.invalid".to_owned()])?;
    parameters
        .distinguished_name
        .push(rcgen::DnType::CommonName, "Corestage test certificate");
    let certificate = parameters.self_signed(&pair)?;
    let key = any_supported_type(&PrivateKeyDer::Pkcs8(pair.serialize_der().into()))?;
    Ok(CertifiedKey::new(vec![certificate.der().clone()], key))
}
