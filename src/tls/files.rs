//! The certificate and key files as they were at one moment.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use pem::Pem;
use rustls::pki_types::CertificateDer;

use super::{Summary, TlsError};
use crate::config::TlsConfig;

/// Several times a bundle of all public authorities.
const FILE_BYTES_MAX: u64 = 4 << 20;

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
        let sides = [
            (
                listens,
                "server",
                config.server_identity(),
                "clients",
                config.client_authorities(),
            ),
            (
                dials,
                "client",
                config.client_identity(),
                "servers",
                config.server_authorities(),
            ),
        ];
        for (_, side, identity, peers, authorities) in sides.into_iter().filter(|it| it.0) {
            if let Some(identity) = identity {
                files.add(identity.certificate, Some(Purpose::Identity(side)));
                files.add(identity.key, None);
            }
            if let Some(path) = authorities {
                files.add(path, Some(Purpose::Authorities(peers)));
            }
        }
        files
    }

    fn add(&mut self, path: &Path, purpose: Option<Purpose>) {
        let content = || read(path).map_err(|error| error.to_string());
        self.contents.entry(path.to_owned()).or_insert_with(content);
        self.purposes
            .extend(purpose.map(|it| (it, path.to_owned())));
    }

    pub fn is_empty(&self) -> bool {
        self.contents.is_empty()
    }

    pub fn sections(&self, path: &Path) -> Result<Vec<Pem>, TlsError> {
        let content = self.contents[path]
            .as_ref()
            .map_err(|cause| TlsError::Unreadable {
                path: path.to_owned(),
                cause: cause.clone(),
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

pub(super) fn malformed(path: &Path, problem: impl ToString) -> TlsError {
    TlsError::Malformed {
        path: path.to_owned(),
        problem: problem.to_string(),
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    File::open(path)?
        .take(FILE_BYTES_MAX + 1)
        .read_to_end(&mut content)?;
    match content.len() as u64 > FILE_BYTES_MAX {
        true => Err(io::Error::other("it is larger than 4 MiB")),
        false => Ok(content),
    }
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
            let found: Vec<_> = parse_pem(text.as_bytes())
                .unwrap()
                .into_iter()
                .map(Pem::into_contents)
                .collect();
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
