//! The certificate and key files as they were at one moment.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use pem::Pem;
use rustls::pki_types::CertificateDer;

use super::{Summary, TlsError};
use crate::config::{IdentityFiles, TlsConfig};
use crate::durable;

/// Several times a bundle of all public authorities.
const FILE_BYTES_MAX: usize = 4 << 20;

#[derive(Default, PartialEq, Eq)]
pub(super) struct Files {
    /// Each file's content, or why it has none.
    contents: BTreeMap<PathBuf, Result<Vec<u8>, String>>,
    /// The files that hold certificates, each with what it is for.
    purposes: Vec<(Purpose, PathBuf)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Identity(&'static str),
    Authorities(&'static str),
}

impl Files {
    pub fn read(config: &TlsConfig, listens: bool, dials: bool) -> Self {
        let mut files = Self::default();
        if listens {
            files.add_identity(config.server_identity(), "server");
            files.add(config.client_authorities(), Purpose::Authorities("clients"));
        }
        if dials {
            files.add_identity(config.client_identity(), "client");
            files.add(config.server_authorities(), Purpose::Authorities("servers"));
        }
        files
    }

    fn add_identity(&mut self, identity: Option<IdentityFiles<'_>>, side: &'static str) {
        self.add(identity.map(|it| it.certificate), Purpose::Identity(side));
        identity.inspect(|it| self.load(it.key));
    }

    fn add(&mut self, certificates: Option<&Path>, purpose: Purpose) {
        if let Some(path) = certificates {
            self.load(path);
            self.purposes.push((purpose, path.to_owned()));
        }
    }

    fn load(&mut self, path: &Path) {
        let content = || durable::read_up_to(path, FILE_BYTES_MAX).map_err(|it| it.to_string());
        self.contents.entry(path.to_owned()).or_insert_with(content);
    }

    pub fn is_empty(&self) -> bool {
        self.contents.is_empty()
    }

    pub fn sections(&self, path: &Path) -> Result<Vec<Pem>, TlsError> {
        let content = self.contents[path].as_ref().map_err(|cause| {
            let advice = "check the path, and that this user may read it";
            TlsError(format!("cannot read {}: {cause}; {advice}", path.display()))
        })?;
        parse_pem(content).map_err(|problem| malformed(path, problem))
    }

    /// At least one.
    pub fn certificates(&self, path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
        let sections = self.sections(path)?.into_iter();
        let certificates =
            sections.filter(|it| ["CERTIFICATE", "X509 CERTIFICATE"].contains(&it.tag()));
        let certificates: Vec<_> = certificates.map(|it| it.into_contents().into()).collect();
        match certificates.is_empty() {
            true => Err(malformed(path, "holds no certificate")),
            false => Ok(certificates),
        }
    }

    pub fn summaries(&self) -> Vec<Summary> {
        let summarise = |(purpose, path): &(Purpose, PathBuf)| {
            Summary::new(*purpose, path, &self.certificates(path).ok()?)
        };
        self.purposes.iter().filter_map(summarise).collect()
    }
}

pub(super) fn malformed(path: &Path, problem: impl Display) -> TlsError {
    let advice = "it must be a whole PEM file, which `openssl` can convert other formats to";
    TlsError(format!("{} {problem}; {advice}", path.display()))
}

pub(super) fn damaged_certificate(path: &Path, error: impl Display) -> TlsError {
    malformed(path, format_args!("holds a damaged certificate ({error})"))
}

fn parse_pem(content: &[u8]) -> Result<Vec<Pem>, &'static str> {
    // The library takes all that comes before an empty line for headers, and pasted files have such lines.
    let text = String::from_utf8_lossy(content);
    let text = match text.contains("Proc-Type:") {
        true => text.into_owned(),
        false => text.replace('\n', " "),
    };
    // Its errors can quote a key.
    let sections = pem::parse_many(&text).map_err(|_| "has a damaged section")?;
    // It passes over a last section with no end, which a file has while it is being written.
    match text.matches("-----BEGIN ").count() == sections.len() {
        true => Ok(sections),
        false => Err("ends in the middle of a section"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: &str = "-----BEGIN A-----\nAQID\nBA==\n-----END A-----";

    #[test]
    fn sections_are_found_however_the_file_was_put_together() {
        let spaced = ONE.replace('\n', " \r\n  ");
        for text in [
            format!("{ONE}{ONE}"),
            format!("{ONE}\n{ONE}").replace('\n', "\n\n"),
            format!("\u{FEFF}Bag Attributes\n{spaced}\n\n{ONE}\n"),
        ] {
            let sections = parse_pem(text.as_bytes()).unwrap();
            let found = Vec::from_iter(sections.iter().map(Pem::contents));
            assert_eq!(found, [[1, 2, 3, 4]; 2], "{text}");
        }
    }

    #[test]
    fn a_file_that_is_cut_inside_a_section_is_refused() {
        for length in "-----BEGIN ".len()..ONE.len() {
            assert!(
                parse_pem(format!("{ONE}\n{}", &ONE[..length]).as_bytes()).is_err(),
                "{length}"
            );
        }
    }
}
