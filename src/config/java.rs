//! The options for the JVM, which RocketMQ's scripts take from the environment.

use super::error::Origin;
use super::properties::Entry;

const VARIABLES: [&str; 2] = ["JAVA_OPT", "JAVA_OPT_EXT"];

/// The variables that are set, with their values.
pub fn java_options() -> Vec<(&'static str, String)> {
    let read = |name| Some((name, std::env::var_os(name)?.to_string_lossy().into_owned()));
    VARIABLES.into_iter().filter_map(read).collect()
}

/// The last value of one property.
pub fn java_property(options: &[(&'static str, String)], key: &str) -> Option<String> {
    let last = entries(options).into_iter().rfind(|it| it.key == key);
    last.map(|it| it.value)
}

/// Every `-Dkey=value`. The scripts split the variables at white space, and so does this.
pub(super) fn entries(options: &[(&'static str, String)]) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (variable, text) in options {
        // An environment file keeps the quotes that a shell would have removed.
        let mut open_quote = None;
        for mut word in text.split_whitespace() {
            if let Some(rest) = word.strip_prefix(['"', '\'']) {
                (open_quote, word) = (word.chars().next(), rest);
            }
            if let Some(rest) = open_quote.and_then(|quote| word.strip_suffix(quote)) {
                (open_quote, word) = (None, rest);
            }
            if let Some(property) = word.strip_prefix("-D") {
                let (key, value) = property.split_once('=').unwrap_or((property, ""));
                entries.push(Entry::new(key, value, Origin::Environment(variable)));
            }
        }
    }
    entries
}
