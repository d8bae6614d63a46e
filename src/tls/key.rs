//! Private keys, plain or encrypted.
//!
//! Besides PBES2, which OpenSSL writes today, this reads the two PKCS #12 ciphers that keys made for
//! Java tend to have. RocketMQ's guide prescribes the one with RC4.

use std::sync::Arc;

use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::consts::U16;
use cbc::cipher::{BlockDecryptMut, KeyInit, KeyIvInit, StreamCipher};
use pem::Pem;
use pkcs8::der::Decode;
use pkcs12::kdf::{Pkcs12KeyType, derive_key_utf8};
use pkcs12::pbe_params::{EncryptedPrivateKeyInfo, Pkcs12PbeParams};
use pkcs12::{
    PKCS_12_PBE_WITH_SHAAND3_KEY_TRIPLE_DES_CBC as TRIPLE_DES,
    PKCS_12_PBE_WITH_SHAAND128_BIT_RC4 as RC4,
};
use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::SigningKey;

use super::TlsError;
use super::files::{Files, malformed};
use crate::config::IdentityFiles;

enum Failure {
    Cipher,
    Password,
    NoPassword,
    Kind,
}

pub(super) fn read(
    identity: IdentityFiles<'_>,
    files: &Files,
) -> Result<Arc<dyn SigningKey>, TlsError> {
    let mut sections = files.sections(identity.key)?.into_iter();
    let section = sections.find(|it| it.tag().ends_with("PRIVATE KEY"));
    let section = section.ok_or_else(|| malformed(identity.key, "holds no private key"))?;
    let (path, password_key) = (identity.key.display(), identity.password_key);
    parse(&section, identity.password.reveal()).map_err(|failure| {
        TlsError(match failure {
            Failure::NoPassword => format!("the key {path} is encrypted; set {password_key}"),
            Failure::Password => format!("the password does not open the key {path}; check {password_key}"),
            Failure::Cipher => format!(
                "the key {path} is encrypted in a way that Corestage cannot read; convert it with `openssl pkcs8 -topk8 \
                 -v2 aes-256-cbc -in {path} -out new.key`, adding `-provider legacy -provider default` on OpenSSL 3"
            ),
            Failure::Kind => format!(
                "the key {path} is damaged or of a kind that is not supported; use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519"
            ),
        })
    })
}

fn parse(section: &Pem, password: Option<&[u8]>) -> Result<Arc<dyn SigningKey>, Failure> {
    let der = section.contents();
    let key = match section.tag() {
        // OpenSSL's old encryption.
        _ if section.headers().get("Proc-Type").is_some() => return Err(Failure::Cipher),
        "PRIVATE KEY" => PrivateKeyDer::Pkcs8(der.into()),
        "RSA PRIVATE KEY" => PrivateKeyDer::Pkcs1(der.into()),
        "EC PRIVATE KEY" => PrivateKeyDer::Sec1(der.into()),
        "ENCRYPTED PRIVATE KEY" => {
            PrivateKeyDer::Pkcs8(decrypt(der, password.ok_or(Failure::NoPassword)?)?.into())
        }
        _ => return Err(Failure::Kind),
    };
    any_supported_type(&key).map_err(|_| Failure::Kind)
}

fn decrypt(der: &[u8], password: &[u8]) -> Result<Vec<u8>, Failure> {
    let plain = match pkcs8::EncryptedPrivateKeyInfo::from_der(der) {
        Ok(info) if info.encryption_algorithm.pbes2().is_some() => {
            let plain = info.decrypt(password).map_err(|_| Failure::Password)?;
            plain.as_bytes().to_vec()
        }
        _ => decrypt_pkcs12(der, &String::from_utf8_lossy(password))?,
    };
    // These ciphers have no check of their own.
    pkcs8::PrivateKeyInfo::from_der(&plain).map_err(|_| Failure::Password)?;
    Ok(plain)
}

fn decrypt_pkcs12(der: &[u8], password: &str) -> Result<Vec<u8>, Failure> {
    let info = EncryptedPrivateKeyInfo::from_der(der).map_err(|_| Failure::Cipher)?;
    let algorithm = info.encryption_algorithm;
    let parameters = algorithm.parameters.and_then(|it| it.decode_as().ok());
    let Pkcs12PbeParams { salt, iterations } = parameters.ok_or(Failure::Cipher)?;
    if salt.is_empty() || iterations < 1 {
        return Err(Failure::Cipher);
    }
    let derive = |kind, bytes| {
        derive_key_utf8::<sha1::Sha1>(password, salt.as_bytes(), kind, iterations, bytes)
            .map_err(|_| Failure::Password)
    };
    let mut data = info.encrypted_data.into_bytes();
    match algorithm.oid {
        RC4 => {
            let key = derive(Pkcs12KeyType::EncryptionKey, 16)?;
            rc4::Rc4::<U16>::new(key.as_slice().into()).apply_keystream(&mut data);
            Ok(data)
        }
        TRIPLE_DES => {
            let key = derive(Pkcs12KeyType::EncryptionKey, 24)?;
            let iv = derive(Pkcs12KeyType::Iv, 8)?;
            let cipher = cbc::Decryptor::<des::TdesEde3>::new(key[..].into(), iv[..].into());
            let plain = cipher.decrypt_padded_mut::<Pkcs7>(&mut data);
            plain.map(<[u8]>::to_vec).map_err(|_| Failure::Password)
        }
        _ => Err(Failure::Cipher),
    }
}
