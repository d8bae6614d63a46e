//! Where settings come from. In rising order of rank: the environment, `key=value` words on the
//! start line, the file, the few JVM properties that RocketMQ puts above the file, and flags.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::error::{ConfigError, Note, Notes, Origin};
use super::listeners::{GRPC_PORT, GRPC_PORT_KEY};
use super::properties::{self, Entry};
use super::{java, variables};

/// Stops `-c` from swallowing a log segment or a device.
const FILE_BYTES_MAX: u64 = 1 << 20;
const START_LINE: Origin = Origin::Flag("the start line");
const DOMAIN: &str = "rocketmq.namesrv.domain";
const SUBGROUP: &str = "rocketmq.namesrv.domain.subgroup";
const ACL_FILE: &str = "rocketmq.acl.plain.file";
const HOME: &str = "rocketmqHome";
const WARNING_RATIO: &str = "diskSpaceWarningLevelRatio";
const FORCIBLY_RATIO: &str = "diskSpaceCleanForciblyRatio";
/// The JVM properties that `mqbroker` reads, but for those of TLS, each with its key.
const JAVA_PROPERTIES: [(&str, &str); 7] = [
    (ACL_FILE, ACL_FILE),
    ("rocketmq.home.dir", HOME),
    ("rocketmq.broker.diskSpaceWarningLevelRatio", WARNING_RATIO),
    (
        "rocketmq.broker.diskSpaceCleanForciblyRatio",
        FORCIBLY_RATIO,
    ),
    ("rocketmq.namesrv.addr", "namesrvAddr"),
    (DOMAIN, DOMAIN),
    (SUBGROUP, SUBGROUP),
];
/// The keys whose JVM property outranks the file.
const ABOVE_THE_FILE: [&str; 3] = [HOME, WARNING_RATIO, FORCIBLY_RATIO];
/// What `broker.conf` calls two of those.
const SYNONYMS: [(&str, &str); 2] = [
    ("rmqAddressServerDomain", DOMAIN),
    ("rmqAddressServerSubGroup", SUBGROUP),
];
/// Values that only say that a key keeps its default.
const AS_IF_UNSET: [(&str, &str); 3] = [
    ("metricsPromExporterHost", ""),
    ("brokerIP2", ""),
    ("brokerIP2", "${brokerIP1}"),
];

/// What the command line and the environment say.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub namesrv_addr_variable: Option<String>,
    /// See [`java_options`](super::java_options).
    pub java_options: Vec<(&'static str, String)>,
    /// What the start line has besides its flags.
    pub words: Vec<String>,
    pub file: Option<PathBuf>,
    pub namesrv_addr_flag: Option<String>,
    pub enables_proxy: bool,
    /// Each is `key=value`.
    pub assignments: Vec<String>,
}

impl Sources {
    /// Every entry, the highest in rank last.
    pub(super) fn gather(
        &self,
        java: Vec<Entry>,

        notes: &mut Vec<Note>,
    ) -> Result<Vec<Entry>, ConfigError> {
        let name_servers = |list: &Option<String>, origin| {
            list.as_ref()
                .map(|list| Entry::new("namesrvAddr", list, origin))
        };
        let mut higher = self.file.as_deref().map_or(Ok(Vec::new()), read_file)?;
        let (above, java): (Vec<_>, Vec<_>) = java
            .into_iter()
            .partition(|it| ABOVE_THE_FILE.contains(&&*it.key));
        for winner in above {
            let loser = higher.iter().rfind(|it| it.key == winner.key);
            if let Some(loser) = loser.filter(|it| it.value != winner.value) {
                notes.warn(format!(
                    "{}: {} is set again in {}, which wins; remove one of them",
                    loser.origin, loser.key, winner.origin
                ));
            }
            higher.push(winner);
        }
        higher.extend(name_servers(&self.namesrv_addr_flag, Origin::Flag("-n")));
        for assignment in &self.assignments {
            let origin = Origin::Flag("--set");
            let Some((key, value)) = assignment.split_once('=') else {
                let problem = "write each setting as key=value";
                return Err(ConfigError::Syntax(origin, problem));
            };
            higher.push(Entry::new(key, value, origin));
        }

        let variable = Origin::Environment("NAMESRV_ADDR");
        let mut entries = Vec::from_iter(name_servers(&self.namesrv_addr_variable, variable));
        let port = GRPC_PORT.to_string();
        let proxy = || Entry::new(GRPC_PORT_KEY, &port, Origin::Flag("--enable-proxy"));
        entries.extend(self.enables_proxy.then(proxy));
        entries.extend(java);
        entries.extend(self.read_words(&higher, notes)?);
        entries.extend(higher);
        for entry in &mut entries {
            if let Some((_, key)) = SYNONYMS.iter().find(|it| it.0 == entry.key) {
                entry.key = (*key).to_owned();
            }
        }
        for (key, unset) in AS_IF_UNSET {
            let last = entries.iter().rfind(|it| it.key == key);
            if last.is_some_and(|it| it.value == unset) {
                entries.retain(|it| it.key != key);
            }
        }
        variables::replace_all(&mut entries)?;
        Ok(entries)
    }

    pub(super) fn java_properties(&self) -> Result<Vec<Entry>, ConfigError> {
        let mut entries = Vec::new();
        for property in java::entries(&self.java_options) {
            let Some(&(_, key)) = JAVA_PROPERTIES.iter().find(|it| it.0 == property.key) else {
                continue;
            };
            let value = property.value.trim_matches(['"', '\'']);
            let value = match key {
                // RocketMQ appends it to its home, with a slash or without.
                ACL_FILE => value.trim_start_matches('/').to_owned(),
                HOME | WARNING_RATIO | FORCIBLY_RATIO if value.is_empty() => continue,
                WARNING_RATIO | FORCIBLY_RATIO => percentage(value)
                    .ok_or_else(|| property.wrong_value("a fraction from 0.01 to 1".to_owned()))?,
                _ => value.to_owned(),
            };
            entries.push(Entry::new(key, &value, property.origin));
        }
        Ok(entries)
    }

    /// RocketMQ skips these words, so a broker that moves over may change its ways. The notes say so.
    fn read_words(
        &self,

        higher: &[Entry],
        notes: &mut Vec<Note>,
    ) -> Result<Vec<Entry>, ConfigError> {
        let mut entries = Vec::new();
        for (word, place) in self.words.iter().zip(1..) {
            let Some((key, value)) = word.split_once('=').filter(|it| !it.0.is_empty()) else {
                if self.file.is_none() && Path::new(word).is_file() {
                    let problem = "a file is named without a flag, so none of its keys would count; write -c before it";
                    return Err(ConfigError::Syntax(START_LINE, problem));
                }
                // The word is not shown, as it may be the rest of a secret.
                notes.warn(format!(
                    "{START_LINE}: word {place} of those without a flag is ignored, as it is by Apache RocketMQ; \
                     write key=value without spaces"
                ));
                continue;
            };
            let word = Entry::new(key, value, START_LINE);
            let key = &word.key;
            match higher.iter().rfind(|it| it.key == *key) {
                Some(winner) if winner.value == word.value => {}
                Some(winner) => notes.warn(format!(
                    "{START_LINE}: {key} is ignored, as it is by Apache RocketMQ, because {} sets it; remove one of them",
                    winner.origin
                )),
                None => {
                    notes.warn(format!(
                        "{START_LINE}: {key} is read, though Apache RocketMQ ignored it there; \
                         write --set before it, or remove it to keep the default"
                    ));
                    entries.push(word);
                }
            }
        }
        Ok(entries)
    }
}

/// The whole percentage that is nearest to a fraction.
fn percentage(fraction: &str) -> Option<String> {
    let fraction = fraction.parse().ok().filter(|it| (0.01..=1.0).contains(it));
    fraction.map(|it: f64| (it * 100.0).round().to_string())
}

pub(super) fn read_file(path: &Path) -> Result<Vec<Entry>, ConfigError> {
    let origin = |line| Origin::File {
        path: path.to_owned(),
        line,
    };
    let mut content = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut content))
        .map_err(|source| ConfigError::Unreadable {
            path: path.to_owned(),
            source,
        })?;
    if content.len() as u64 > FILE_BYTES_MAX {
        let problem = "the file is larger than 1 MiB, so it is not a config file";
        return Err(ConfigError::Syntax(origin(1), problem));
    }
    properties::parse(&content, origin)
}
