//! The TLS keys, which name servers, brokers and the commands share, and the places they come from.
//!
//! In rising order of rank: `-Dtls.*` in the JVM's options, `tls.config.file`, and ordinary keys.
//! For `tls.server.mode` and `tls.enable` the JVM's options outrank that file, from which RocketMQ
//! never takes them.

use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;

use super::error::{ConfigError, Note, Notes, Origin};
use super::java;
use super::kinds::*;
use super::properties::Entry;
use super::replication::{SECRET, Secret};
use super::sources::read_file;
use super::table::DefaultValue::{Computed, Text};
use super::table::{Table, table};
use super::unknown_keys::{self, Guarded};

const FILE_KEY: &str = "tls.config.file";
const DEFAULT_FILE: &str = "/etc/rocketmq/tls.properties";
/// RocketMQ's guide gives this to brokers, though its code does not read it.
const DEAD_MODE_KEY: &str = "org.apache.rocketmq.remoting.ssl.mode";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TlsMode {
    Disabled,
    Permissive,
    Enforcing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ClientAuth {
    None,
    Optional,
    Require,
}

const OPTIONAL_BOOL: Form<Option<bool>> = Form {
    parse: |text| match text {
        "" => Some(None),
        _ => BOOL.parse(text).map(Some),
    },
    render: |value| value.map(|it| it.to_string()).unwrap_or_default(),
    allowed: "true or false",
};
const OPTIONAL_FILE: Form<Option<PathBuf>> = Form {
    parse: |text| match text {
        "" => Some(None),
        _ => PATH.parse(text).map(Some),
    },
    render: |path| path.as_ref().map(|it| PATH.render(it)).unwrap_or_default(),
    allowed: PATH.allowed,
};

table! {
    /// Everything that an operator can set about TLS.
    pub struct TlsConfig {}

    ["TLS"]
    /// `permissive` takes TLS and plain connections on the same ports, `enforcing` only TLS.
    mode: TlsMode = "tls.server.mode", choice::<TlsMode>(), Computed("`enforcing` if clients must have a certificate, else `permissive`", || "permissive".to_owned()), Restart;
    /// A broker dials name servers and other replicas with TLS.
    enable: bool = "tls.enable", BOOL, Computed("true when `enforcing`, or with `tls.client.trustCertPath`", || false.to_string()), Restart;
    /// The same under its name in `broker.conf`. It outranks `tls.enable`.
    use_tls: bool = "useTLS", BOOL, Computed("`tls.enable`", || false.to_string()), Restart;
    /// A properties file with further `tls.*` keys.
    file: Option<PathBuf> = "tls.config.file", OPTIONAL_FILE, Computed("`/etc/rocketmq/tls.properties` if it exists", String::new), Restart;
    /// True ignores the certificates and checks below. False insists on `tls.server.certPath`.
    test_mode: Option<bool> = "tls.test.mode.enable", OPTIONAL_BOOL, Text(""), Restart;
    /// The server's certificate and then its chain, in PEM. Empty is a generated test certificate.
    server_cert_path: Option<PathBuf> = "tls.server.certPath", OPTIONAL_FILE, Text(""), Restart;
    /// That certificate's private key, in PEM.
    server_key_path: Option<PathBuf> = "tls.server.keyPath", OPTIONAL_FILE, Text(""), Restart;
    /// That key's password. It is never shown.
    server_key_password: Secret = "tls.server.keyPassword", SECRET, Text(""), Restart;
    /// Whether TLS clients are asked for a certificate, and must have one.
    need_client_auth: ClientAuth = "tls.server.need.client.auth", choice::<ClientAuth>(), Text("none"), Restart;
    /// Check clients' certificates. With false and no trust file, any certificate passes.
    auth_client: bool = "tls.server.authClient", BOOL, Computed("true with a trust file, or under `require`", || false.to_string()), Restart;
    /// The authorities that clients' certificates are checked against, in PEM. Naming it turns the check on, and needs `tls.server.need.client.auth`.
    server_trust_cert_path: Option<PathBuf> = "tls.server.trustCertPath", OPTIONAL_FILE, Text(""), Restart;
    /// The certificate to dial with. Empty is none, or the server's if that requires one of its own clients.
    client_cert_path: Option<PathBuf> = "tls.client.certPath", OPTIONAL_FILE, Text(""), Restart;
    /// That certificate's private key, in PEM.
    client_key_path: Option<PathBuf> = "tls.client.keyPath", OPTIONAL_FILE, Text(""), Restart;
    /// That key's password. It is never shown.
    client_key_password: Secret = "tls.client.keyPassword", SECRET, Text(""), Restart;
    /// Check the certificates of the servers that are dialled. With no trust file, any certificate passes.
    auth_server: bool = "tls.client.authServer", BOOL, Computed("true with a trust file", || false.to_string()), Restart;
    /// The authorities that servers' certificates are checked against, in PEM. Naming it turns TLS and the check on.
    client_trust_cert_path: Option<PathBuf> = "tls.client.trustCertPath", OPTIONAL_FILE, Text(""), Restart;
    /// Also check that a server's certificate names the host that was dialled. RocketMQ has no such key.
    verify_hostname: bool = "tls.client.verifyHostname", BOOL, Text("false"), Restart;
    /// How long a client may take over its handshake. RocketMQ has no such key.
    handshake_timeout: Duration = "tls.server.handshakeTimeoutMillis", millis_from(1), Text("10000"), Restart;
}

/// A certificate and its key.
#[derive(Clone, Copy)]
pub struct IdentityFiles<'a> {
    pub certificate: &'a Path,
    pub key: &'a Path,
    pub password: &'a Secret,
    /// The key that sets the password.
    pub password_key: &'static str,
}

/// What is in effect, once test mode and the switches are taken into account.
impl TlsConfig {
    fn is_test(&self) -> bool {
        self.test_mode == Some(true)
    }

    /// `None` for a generated certificate.
    pub fn server_identity(&self) -> Option<IdentityFiles<'_>> {
        let files = IdentityFiles {
            certificate: self.server_cert_path.as_deref()?,
            key: self.server_key_path.as_deref()?,
            password: &self.server_key_password,
            password_key: "tls.server.keyPassword",
        };
        (!self.is_test()).then_some(files)
    }

    pub fn client_identity(&self) -> Option<IdentityFiles<'_>> {
        let Some(certificate) = self.client_cert_path.as_deref() else {
            // Replicas are set up alike, so the others will ask for one.
            let is_needed = self.client_auth() == ClientAuth::Require;
            return self.server_identity().filter(|_| is_needed);
        };
        let files = IdentityFiles {
            certificate,
            key: self.client_key_path.as_deref()?,
            password: &self.client_key_password,
            password_key: "tls.client.keyPassword",
        };
        (!self.is_test()).then_some(files)
    }

    pub fn client_auth(&self) -> ClientAuth {
        match self.is_test() {
            true => ClientAuth::None,
            false => self.need_client_auth,
        }
    }

    /// `None` if any certificate of a client passes.
    pub fn client_authorities(&self) -> Option<&Path> {
        let is_checked = self.auth_client && self.client_auth() != ClientAuth::None;
        self.server_trust_cert_path
            .as_deref()
            .filter(|_| is_checked)
    }

    /// `None` if any certificate of a server passes.
    pub fn server_authorities(&self) -> Option<&Path> {
        let is_checked = self.auth_server && !self.is_test();
        self.client_trust_cert_path
            .as_deref()
            .filter(|_| is_checked)
    }

    /// Whether anything at all is dialled with TLS.
    pub fn dials_securely(&self) -> bool {
        self.use_tls || self.mode == TlsMode::Enforcing
    }

    /// The other replicas have this one's mode, and take only what that allows.
    pub fn dials_replicas_securely(&self) -> bool {
        self.dials_securely() && self.mode != TlsMode::Disabled
    }

    /// The keys that were set. Defaults that were read back would outrank the JVM's options.
    pub(super) fn configured_pairs(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.pairs().filter(|(key, _)| self.is_configured(key))
    }
}

impl TlsConfig {
    /// Fills in the defaults that follow other keys, and checks the keys for dialling.
    pub(super) fn complete(&mut self, notes: &mut Vec<Note>) -> Result<(), ConfigError> {
        self.complete_checks(notes);
        if !self.is_configured("tls.enable") {
            self.enable = self.mode == TlsMode::Enforcing || self.server_authorities().is_some();
        }
        if !self.is_configured("useTLS") {
            self.use_tls = self.enable;
        }
        if self.enable && !self.use_tls {
            notes.warn(
                "useTLS=false outranks tls.enable, so name servers are dialled without TLS; remove useTLS",
            );
        }
        if !self.dials_securely() {
            return Ok(());
        }
        if self.is_test() {
            if self.auth_server || self.client_cert_path.is_some() {
                notes.warn(
                    "tls.test.mode.enable is true, so the tls.client certificates and checks are not used; set it to false",
                );
            }
            return Ok(());
        }
        self.needs("tls.client.certPath", "tls.client.keyPath")?;
        self.needs("tls.client.keyPath", "tls.client.certPath")?;
        self.needs("tls.client.authServer", "tls.client.trustCertPath")?;
        self.needs("tls.client.verifyHostname", "tls.client.trustCertPath")
    }

    /// A trust file outranks a switch that says false, because RocketMQ's guide has people write both.
    fn complete_checks(&mut self, notes: &mut Vec<Note>) {
        let is_required = self.client_auth() == ClientAuth::Require;
        if is_required && !self.is_configured("tls.server.mode") {
            self.mode = TlsMode::Enforcing;
        }
        if is_required && !self.is_configured("tls.server.authClient") {
            self.auth_client = true;
        }
        for (switch, file) in [
            ("tls.server.authClient", "tls.server.trustCertPath"),
            ("tls.client.authServer", "tls.client.trustCertPath"),
        ] {
            let is_off = self.is_configured(switch) && !self.is_on(switch);
            if is_off && self.is_on(file) && !self.is_test() {
                notes.warn(format!(
                    "{file} turns checking on, and outranks {switch}=false; remove one of them"
                ));
            }
        }
        self.auth_client |= self.server_trust_cert_path.is_some();
        self.auth_server |= self.client_trust_cert_path.is_some();
    }

    /// Refuses a trust file that would not be used for name servers. It is for whatever dials them.
    pub(super) fn check_client(&self) -> Result<(), ConfigError> {
        if self.use_tls || self.server_authorities().is_none() {
            return Ok(());
        }
        let switch = match self.is_configured("useTLS") {
            true => "useTLS",
            false => "tls.enable",
        };
        let problem = "is false, so name servers would be dialled without TLS, and not be checked against \
                       tls.client.trustCertPath; remove one of them";
        Err(self.conflict(switch, problem))
    }

    /// Checks the keys for listening, and names what protects less than it seems to.
    pub(super) fn check_server(&self, notes: &mut Vec<Note>) -> Result<(), ConfigError> {
        let asks = self.need_client_auth != ClientAuth::None;
        if self.is_test() && (asks || self.server_cert_path.is_some()) {
            notes.warn(
                "tls.test.mode.enable is true, so the tls.server certificates and checks are not used; set it to false",
            );
        }
        if self.mode == TlsMode::Disabled {
            return Ok(());
        }
        if self.mode == TlsMode::Enforcing && self.server_identity().is_none() {
            notes.warn(
                "TLS uses a generated test certificate, so clients cannot tell this server from an impostor; set tls.server.certPath and tls.server.keyPath",
            );
        }
        if self.is_test() {
            return Ok(());
        }
        if asks && !self.auth_client {
            notes.warn(
                "clients' certificates are not checked, so a self-made one passes; set tls.server.trustCertPath",
            );
        }
        if self.auth_client && !asks {
            notes.warn(
                "the check of clients' certificates has no effect, as no client is asked for a certificate; set tls.server.need.client.auth=require",
            );
        }
        if self.need_client_auth == ClientAuth::Require && self.mode == TlsMode::Permissive {
            notes.warn(
                "a client needs no certificate if it connects without TLS; set tls.server.mode=enforcing",
            );
        }
        self.needs("tls.server.certPath", "tls.server.keyPath")?;
        self.needs("tls.server.keyPath", "tls.server.certPath")?;
        if self.test_mode == Some(false) && self.server_cert_path.is_none() {
            return Err(self.alone("tls.test.mode.enable", "tls.server.certPath"));
        }
        let has_authorities = self.server_trust_cert_path.is_some();
        if has_authorities && !self.is_configured("tls.server.need.client.auth") {
            let problem = "would check nothing, as no client is asked for a certificate; \
                           set tls.server.need.client.auth to require, optional or none";
            return Err(self.conflict("tls.server.trustCertPath", problem));
        }
        if self.auth_client && !has_authorities && !self.is_configured("tls.server.authClient") {
            let problem = "would let a self-made certificate pass; set tls.server.trustCertPath, \
                           or tls.server.authClient=false if that is meant";
            return Err(self.conflict("tls.server.need.client.auth", problem));
        }
        if asks {
            self.needs("tls.server.authClient", "tls.server.trustCertPath")?;
        }
        Ok(())
    }

    /// Whether a switch is true, or a file is named.
    fn is_on(&self, key: &str) -> bool {
        !["", "false"].contains(&self.value(key).as_str())
    }

    fn needs(&self, key: &str, other: &str) -> Result<(), ConfigError> {
        match self.is_on(key) && !self.is_on(other) {
            true => Err(self.alone(key, other)),
            false => Ok(()),
        }
    }

    fn alone(&self, key: &str, other: &str) -> ConfigError {
        self.conflict(key, format!("cannot take effect alone; set {other} too"))
    }
}

pub(super) fn is_tls_key(key: &str) -> bool {
    key.get(..4)
        .is_some_and(|it| it.eq_ignore_ascii_case("tls."))
}

/// Every property, whether or not it is about TLS.
pub(super) fn java_entries(
    options: &[(&'static str, String)],
    notes: &mut Vec<Note>,
) -> Vec<Entry> {
    let entries = java::entries(options);
    for Entry { key, origin, .. } in entries.iter().filter(|it| it.key == DEAD_MODE_KEY) {
        notes.warn(format!(
            "{origin}: {key} is ignored, as it is by RocketMQ; set tls.server.mode"
        ));
    }
    entries
}

/// Puts the entries of the JVM's options and of the TLS file before the `ordinary` ones.
pub(super) fn rank(
    java: Vec<Entry>,
    ordinary: Vec<Entry>,
    notes: &mut Vec<Note>,
) -> Result<Vec<Entry>, ConfigError> {
    let named = java.iter().chain(&ordinary).rfind(|it| it.key == FILE_KEY);
    let (mut filed, ignored) = read_tls_file(named, notes)?;
    let (java, mut others): (Vec<_>, Vec<_>) = java.into_iter().partition(|it| is_tls_key(&it.key));
    others.extend(ignored);
    for entry in &java {
        let winner = ordinary.iter().rfind(|it| it.key == entry.key);
        if let Some(winner) = winner.filter(|it| it.value != entry.value) {
            notes.warn(format!(
                "{}: {} is set again at {}, which wins; remove one of them",
                entry.origin, entry.key, winner.origin
            ));
        }
    }
    let is_switch = |key: &str| ["tls.server.mode", "tls.enable"].contains(&key);
    filed.retain(|entry| !(is_switch(&entry.key) && java.iter().any(|it| it.key == entry.key)));
    let ranked = [java, filed, ordinary].concat();
    refuse_near_misses(&others, &ranked)?;
    Ok(ranked)
}

/// Fails if one of the `ignored` entries is a mistyped `tls.*` key that those `in_force` do not set.
pub(super) fn refuse_near_misses(ignored: &[Entry], in_force: &[Entry]) -> Result<(), ConfigError> {
    let mut guarded = Guarded::all_of(&TlsConfig::default());
    guarded.extend(Guarded::unsupported());
    guarded.retain(|it| is_tls_key(it.name));
    let is_set = |key: &str| in_force.iter().any(|it| it.key == key);
    (ignored.iter()).try_for_each(|entry| unknown_keys::check(entry, &guarded, is_set).map(drop))
}

/// The file's TLS entries, and its others. A default file that cannot be read may hold the checks,
/// so only its absence is no error.
fn read_tls_file(
    named: Option<&Entry>,
    notes: &mut Vec<Note>,
) -> Result<(Vec<Entry>, Vec<Entry>), ConfigError> {
    let named = named.filter(|entry| !entry.value.is_empty());
    // A value that is no path is refused with the other keys.
    let Some(path) = PATH.parse(named.map_or(DEFAULT_FILE, |entry| &entry.value)) else {
        return Ok(Default::default());
    };
    let file = path.display();
    let entries = match (read_file(&path), named) {
        (Err(ConfigError::Unreadable { source, .. }), Some(entry)) => {
            let problem = format!("names {file}, which cannot be read: {source}; check the path");
            return Err(entry.origin.clone().conflict(FILE_KEY, problem));
        }
        (Err(ConfigError::Unreadable { source, .. }), None) => {
            if matches!(source.kind(), NotFound | NotADirectory) {
                return Ok(Default::default());
            }
            let problem = format!(
                "is {file}, which cannot be read: {source}; let this user read it, or name another file"
            );
            return Err(Origin::Default.conflict(FILE_KEY, problem));
        }
        (read, _) => read?,
    };
    let belongs = |entry: &Entry| is_tls_key(&entry.key) && entry.key != FILE_KEY;
    let (entries, ignored): (Vec<_>, Vec<_>) = entries.into_iter().partition(belongs);
    for Entry { origin, .. } in &ignored {
        // The line is not shown, as it may be the rest of a password.
        notes.warn(format!(
            "{origin}: this line is ignored; keep only TLS settings in this file"
        ));
    }
    if entries.is_empty() {
        notes.warn(format!("{file} sets no key; is it the right file?"));
    }
    Ok((entries, ignored))
}
