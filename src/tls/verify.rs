//! Which peers are accepted.
//!
//! rustls checks chains, except for two kinds of certificate that Java accepts and it does not:
//!
//! - One that is itself in the file of authorities, as a self-signed one from `openssl req -x509` is.
//! - X.509 version 1, which is what the commands in RocketMQ's guide make. It must be signed
//!   directly by an authority that has no name constraints, and it never vouches for another.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};
use x509_cert::der::asn1::{AnyRef, BitStringRef};
use x509_cert::der::{self, Any, Decode, Encode, Reader, SliceReader};
use x509_cert::{Certificate, Version};

use super::TlsError;
use super::contexts::provider;
use super::files::{Files, damaged_certificate};
use crate::config::ClientAuth;

static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> =
    LazyLock::new(|| provider().signature_verification_algorithms);

#[derive(Debug)]
pub(super) struct Authorities {
    listed: Vec<CertificateDer<'static>>,
    roots: Arc<RootCertStore>,
}

impl Authorities {
    pub fn read(path: Option<&Path>, files: &Files) -> Result<Option<Self>, TlsError> {
        let Some(path) = path else { return Ok(None) };
        let (listed, mut roots) = (files.certificates(path)?, RootCertStore::empty());
        for certificate in &listed {
            let added = roots.add(certificate.clone());
            added.map_err(|error| damaged_certificate(path, error))?;
        }
        let roots = Arc::new(roots);
        Ok(Some(Self { listed, roots }))
    }

    /// Decides on the two special kinds, and leaves every other certificate to `check_chain`.
    fn check(
        &self,
        der: &CertificateDer<'_>,
        now: UnixTime,
        check_chain: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Ok(certificate) = Certificate::from_der(der) else {
            return check_chain();
        };
        let content = &certificate.tbs_certificate;
        if !self.listed.contains(der) {
            if content.version != Version::V1 {
                return check_chain();
            }
            if !self.have_signed(der, &certificate).map_err(bad_encoding)? {
                return Err(CertificateError::UnknownIssuer.into());
            }
        }
        if now.as_secs() < content.validity.not_before.to_unix_duration().as_secs() {
            return Err(CertificateError::NotValidYet.into());
        }
        if now.as_secs() > content.validity.not_after.to_unix_duration().as_secs() {
            return Err(CertificateError::Expired.into());
        }
        Ok(())
    }

    fn have_signed(&self, der: &[u8], certificate: &Certificate) -> der::Result<bool> {
        let content = &certificate.tbs_certificate;
        let signed = SliceReader::new(AnyRef::from_der(der)?.value())?.tlv_bytes()?;
        let issuer = Any::encode_from(&content.issuer)?;
        let algorithm = Any::encode_from(&content.signature)?;
        let mut algorithms = ALGORITHMS.all.to_vec();
        algorithms.retain(|it| *it.signature_alg_id() == *algorithm.value());
        for root in &self.roots.roots {
            let (key, signature) = (&root.subject_public_key_info, &certificate.signature);
            if *root.subject == *issuer.value()
                && root.name_constraints.is_none()
                && is_signature(key, &algorithms, signed, signature.raw_bytes())?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// `key_info` is the content of a SubjectPublicKeyInfo.
fn is_signature(
    key_info: &[u8],
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> der::Result<bool> {
    let mut reader = SliceReader::new(key_info)?;
    let (kind, key): (AnyRef<'_>, BitStringRef<'_>) = (reader.decode()?, reader.decode()?);
    Ok(algorithms.iter().any(|it| {
        let fits = *it.public_key_alg_id() == *kind.value();
        fits && (it.verify_signature(key.raw_bytes(), message, signature)).is_ok()
    }))
}

fn bad_encoding(_: der::Error) -> Error {
    CertificateError::BadEncoding.into()
}

/// The SubjectPublicKeyInfo of a version 1 certificate.
fn version_1_key(der: &[u8]) -> Option<Vec<u8>> {
    let content = Certificate::from_der(der).ok()?.tbs_certificate;
    let key = content.subject_public_key_info.to_der().ok();
    key.filter(|_| content.version == Version::V1)
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! checks_proofs {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            proof: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let Some(key) = version_1_key(certificate) else {
                return crypto::verify_tls12_signature(message, certificate, proof, &ALGORITHMS);
            };
            let key = AnyRef::from_der(&key).map_err(bad_encoding)?;
            let scheme = ALGORITHMS.mapping.iter().find(|it| it.0 == proof.scheme);
            let algorithms = scheme.map(|it| it.1).unwrap_or_default();
            let is_valid = is_signature(key.value(), algorithms, message, proof.signature());
            match is_valid.map_err(bad_encoding)? {
                true => Ok(HandshakeSignatureValid::assertion()),
                false => Err(CertificateError::BadSignature.into()),
            }
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            proof: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let Some(key) = version_1_key(certificate) else {
                return crypto::verify_tls13_signature(message, certificate, proof, &ALGORITHMS);
            };
            crypto::verify_tls13_signature_with_raw_key(message, &key.into(), proof, &ALGORITHMS)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            ALGORITHMS.supported_schemes()
        }
    };
}

#[derive(Debug)]
pub(super) struct ServerVerifier {
    /// Without them any certificate passes.
    pub authorities: Option<Authorities>,
    pub checks_name: bool,
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(authorities) = &self.authorities {
            let parsed = || ParsedCertificate::try_from(certificate);
            let (roots, all) = (&authorities.roots, ALGORITHMS.all);
            authorities.check(certificate, now, || {
                verify_server_cert_signed_by_trust_anchor(&parsed()?, roots, chain, now, all)
            })?;
            if self.checks_name {
                // Version 1 has no place for names.
                let parsed = parsed().map_err(|_| CertificateError::NotValidForName)?;
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    checks_proofs!();
}

#[derive(Debug)]
pub(super) struct ClientVerifier {
    need: ClientAuth,
    /// Without them any certificate passes.
    authorities: Option<(Authorities, Arc<dyn ClientCertVerifier>)>,
}

impl ClientVerifier {
    pub fn new(need: ClientAuth, authorities: Option<Authorities>) -> Self {
        let authorities = authorities.map(|authorities| {
            let builder =
                WebPkiClientVerifier::builder_with_provider(authorities.roots.clone(), provider());
            (authorities, builder.build().expect("there is an authority"))
        });
        Self { need, authorities }
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn offer_client_auth(&self) -> bool {
        self.need != ClientAuth::None
    }

    fn client_auth_mandatory(&self) -> bool {
        self.need == ClientAuth::Require
    }

    /// A RocketMQ client has one certificate, so it needs no help in choosing.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if let Some((authorities, chains)) = &self.authorities {
            let check_chain = || chains.verify_client_cert(certificate, chain, now).map(drop);
            authorities.check(certificate, now, check_chain)?;
        }
        Ok(ClientCertVerified::assertion())
    }

    checks_proofs!();
}
