//! The broker's zone. RocketMQ takes it from the JVM or the environment, never from the config file.

use crate::config::{java_options, java_property};

pub(super) fn of_this_process() -> Option<String> {
    choose(&java_options(), std::env::var("ROCKETMQ_ZONE").ok())
}

/// The last JVM option outranks the variable.
fn choose(options: &[(&'static str, String)], variable: Option<String>) -> Option<String> {
    let zone = java_property(options, "rocketmq.zone").or(variable);
    zone.filter(|zone| !zone.trim().is_empty())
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
        let choose = |options: &[&str], variable: &str| {
            let options = Vec::from_iter(options.iter().map(|it| ("JAVA_OPT", it.to_string())));
            choose(&options, Some(variable.to_owned()))
        };
        assert_eq!(choose(&options, "c").unwrap(), "b");
        assert_eq!(choose(&["-Xmx1g"], "c").unwrap(), "c");
        assert_eq!(choose(&[], " "), None);
    }
}
