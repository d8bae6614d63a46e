//! The broker's zone. RocketMQ takes it from the JVM or the environment, never from the config file.

use crate::config::java_options;

const VARIABLE: &str = "ROCKETMQ_ZONE";
const JAVA_OPTION: &str = "-Drocketmq.zone=";

pub(super) fn of_this_process() -> Option<String> {
    let options = java_options();
    let options = options.iter().map(|(_, text)| text.as_str());
    choose(options, std::env::var(VARIABLE).ok().as_deref())
}

/// The last JVM option outranks the variable.
fn choose<'a>(options: impl Iterator<Item = &'a str>, variable: Option<&'a str>) -> Option<String> {
    // An environment file keeps the quotes that a shell would have removed.
    let words = options.flat_map(|text| text.trim().trim_matches(['"', '\'']).split_whitespace());
    let option = words.filter_map(|it| it.strip_prefix(JAVA_OPTION)).last();
    let zone = option.or(variable).filter(|zone| !zone.trim().is_empty());
    zone.map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_java_option_outranks_the_variable() {
        let options = [
            "-Drocketmq.zone=a",
            "'-Drocketmq.zone.mode=true -Drocketmq.zone=b'",
        ];
        assert_eq!(choose(options.into_iter(), Some("c")).unwrap(), "b");
        assert_eq!(choose(["-Xmx1g"].into_iter(), Some("c")).unwrap(), "c");
        assert_eq!(choose([].into_iter(), Some(" ")), None);
    }
}
