//! The references in a value of a config file. The first line is the value, and each other is `name=text`.

#![no_main]

use corestage::config::replace_variables;
use corestage_fuzz::plant;

const SEEDS: [&str; 3] = [
    "${user.home}/store\nuser.home=/home/rocketmq",
    "$HOME/${a}${b}\nHOME=/root\na=${b}\nb=é",
    "${unknown}/${",
];

libfuzzer_sys::fuzz_target!(init: plant("variables", SEEDS), |input: &str| {
    let (value, definitions) = input.split_once('\n').unwrap_or((input, ""));
    let look_up = |name: &str| {
        let mut pairs = definitions.lines().filter_map(|line| line.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
    };
    let replaced = replace_variables(value, look_up);
    if !value.starts_with('$') && !value.contains("${") {
        assert_eq!(replaced.as_deref(), Some(value));
    }
    assert!(replaced.is_none_or(|it| it.len() <= (16 << 10) + input.len()));
});
