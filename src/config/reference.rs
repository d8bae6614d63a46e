//! The key tables as Markdown. A test holds `docs/configuration.md` to this text.

use super::table::{Change, DefaultValue, Key, Table};
use super::{BrokerConfig, NamesrvConfig, TlsConfig, apache_keys};

pub fn reference_tables() -> String {
    let mut lines = Vec::new();
    describe_keys(BrokerConfig::KEYS, &mut lines);
    describe_keys(NamesrvConfig::KEYS, &mut lines);
    describe_keys(TlsConfig::KEYS, &mut lines);
    lines.push("\n### Keys that stop start-up\n".to_owned());
    lines.push("| Keys | Accepted only as | Corestage lacks |\n|---|---|---|".to_owned());
    for row in apache_keys::UNSUPPORTED {
        let (keys, harmless) = (code_list(row.keys), code_list(row.harmless));
        lines.push(format!("| {keys} | {harmless} | {} |", row.feature));
    }
    lines.join("\n") + "\n"
}

fn describe_keys<C>(keys: &[Key<C>], lines: &mut Vec<String>) {
    for section in keys.chunk_by(|a, b| a.section == b.section) {
        lines.push(format!("\n### {}\n", section[0].section));
        lines.push("| Key | Default | Live | Meaning | Values |\n|---|---|---|---|---|".to_owned());
        for key in section {
            let default = match key.default {
                DefaultValue::Text(text) => code_list(&[text]),
                DefaultValue::Computed(words, _) => words.to_owned(),
            };
            let live = match key.change {
                Change::Live => "yes",
                Change::Restart => "",
            };
            let (name, doc, allowed) = (key.name, key.doc.trim(), (key.allowed)());
            lines.push(format!(
                "| `{name}` | {default} | {live} | {doc} | {allowed} |"
            ));
        }
    }
}

fn code_list(words: &[&str]) -> String {
    let as_code = |word: &&str| match *word {
        "" => "empty".to_owned(),
        word => format!("`{word}`"),
    };
    words.iter().map(as_code).collect::<Vec<_>>().join(", ")
}
