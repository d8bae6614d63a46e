//! The spellings of flags that `mqbroker` and `mqnamesrv` take and clap does not.

use std::ffi::OsString;

/// Their parser takes these behind one dash too, and cut short.
const LONG_FLAGS: [&str; 5] = [
    "configFile",
    "namesrvAddr",
    "printConfigItem",
    "printImportantConfig",
    "help",
];
/// The proxy's flags. Clap would read `-pc` as `-p -c`, print the config and exit.
const PROXY_FLAGS: [(&str, &str); 3] = [
    ("-bc", "--brokerConfigPath"),
    ("-pc", "--proxyConfigPath"),
    ("-pm", "--proxyMode"),
];

/// Rewrites the arguments of `broker` and `namesrv`. The first is the program.
pub(super) fn respell(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let has_proxy = arguments.iter().any(|it| it == "--enable-proxy");
    if let [_, command, rest @ ..] = &mut arguments[..]
        && (command == "broker" || command == "namesrv")
    {
        for argument in rest {
            if let Some(respelled) = argument.to_str().and_then(|it| respell_one(it, has_proxy)) {
                *argument = respelled.into();
            }
        }
    }
    arguments
}

fn respell_one(argument: &str, has_proxy: bool) -> Option<String> {
    // Quotes that no shell has removed, as in a compose file's list of arguments.
    if let Some(quoted) = argument.strip_prefix('"') {
        return quoted.strip_suffix('"').map(str::to_owned);
    }
    let (flag, value) = argument.split_at(argument.find('=').unwrap_or(argument.len()));
    if let Some((_, long)) = PROXY_FLAGS.iter().find(|it| has_proxy && it.0 == flag) {
        return Some(format!("{long}{value}"));
    }
    let name = flag.strip_prefix("--").or_else(|| flag.strip_prefix('-'))?;
    let is_short = flag.len() <= 2;
    let long = LONG_FLAGS
        .iter()
        .find(|it| !is_short && it.starts_with(name))?;
    Some(format!("--{long}{value}"))
}
