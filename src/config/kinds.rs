//! The kinds of value that a key can take. For each, `parse(render(value))` gives `value` back.

use std::fmt::Display;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use corestage_shards::runtime;

pub(super) use super::addresses::*;
use super::host;

/// Each delay level is a queue of the schedule topic.
const DELAY_LEVELS_MAX: usize = 1024;
const NAME_BYTES_MAX: usize = 127;

pub(super) trait Kind {
    type Value;
    fn parse(&self, text: &str) -> Option<Self::Value>;
    fn render(&self, value: &Self::Value) -> String;
    /// Completes "it must be ...".
    fn allowed(&self) -> String;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum FlushDiskType {
    AsyncFlush,
    SyncFlush,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum IoBackend {
    Auto,
    Uring,
    Epoll,
}

impl From<IoBackend> for Option<runtime::IoBackend> {
    fn from(wanted: IoBackend) -> Self {
        match wanted {
            IoBackend::Auto => None,
            IoBackend::Uring => Some(runtime::IoBackend::Uring),
            IoBackend::Epoll => Some(runtime::IoBackend::Epoll),
        }
    }
}

/// What a disk that is short of space may lose before it has expired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum EarlyDeletion {
    /// Only messages that no active group awaits, of topics that somebody has begun to read.
    #[value(name = "auto")]
    Unprotected,
    #[value(name = "true")]
    Any,
    #[value(name = "false")]
    Never,
}

/// The name of one of an enum's variants, in any letter case.
pub(super) struct Choice<T>(PhantomData<T>);

pub(super) const fn choice<T>() -> Choice<T> {
    Choice(PhantomData)
}

impl<T: ValueEnum> Kind for Choice<T> {
    type Value = T;
    fn parse(&self, text: &str) -> Option<T> {
        T::from_str(text, true).ok()
    }
    fn render(&self, value: &T) -> String {
        let word = value.to_possible_value().expect("every value has a word");
        word.get_name().to_owned()
    }
    fn allowed(&self) -> String {
        let words = Vec::from_iter(T::value_variants().iter().map(|it| self.render(it)));
        let (last, others) = words.split_last().expect("a choice has words");
        format!("{} or {last}", others.join(", "))
    }
}

/// A whole number between two inclusive bounds.
pub(super) struct Number<T>(pub T, pub T);

impl<T: FromStr + Display + PartialOrd + Copy> Kind for Number<T> {
    type Value = T;
    fn parse(&self, text: &str) -> Option<T> {
        text.parse().ok().filter(|n| (self.0..=self.1).contains(n))
    }
    fn render(&self, value: &T) -> String {
        value.to_string()
    }
    fn allowed(&self) -> String {
        format!("a whole number from {} to {}", self.0, self.1)
    }
}

/// A whole number of some unit of time. The top is Java's largest `int`, so no sum overflows.
pub(super) struct Time {
    unit: Duration,
    unit_name: &'static str,
    count: Number<u32>,
}

const fn time(unit: Duration, unit_name: &'static str, min: u32) -> Time {
    Time {
        unit,
        unit_name,
        count: Number(min, i32::MAX as u32),
    }
}

pub(super) const fn millis_from(min: u32) -> Time {
    time(Duration::from_millis(1), "milliseconds", min)
}

pub(super) const fn seconds_from(min: u32) -> Time {
    time(Duration::from_secs(1), "seconds", min)
}

pub(super) const HOURS: Time = time(Duration::from_secs(3600), "hours", 0);
pub(super) const MICROS: Time = time(Duration::from_micros(1), "microseconds", 0);

impl Kind for Time {
    type Value = Duration;
    fn parse(&self, text: &str) -> Option<Duration> {
        Some(self.unit * self.count.parse(text)?)
    }
    fn render(&self, value: &Duration) -> String {
        (value.as_micros() / self.unit.as_micros()).to_string()
    }
    fn allowed(&self) -> String {
        let Number(min, max) = self.count;
        format!("whole {} from {min} to {max}", self.unit_name)
    }
}

/// A kind given by its three parts.
pub(super) struct Form<T> {
    pub parse: fn(&str) -> Option<T>,
    pub render: fn(&T) -> String,
    pub allowed: &'static str,
}

impl<T> Kind for Form<T> {
    type Value = T;
    fn parse(&self, text: &str) -> Option<T> {
        (self.parse)(text)
    }
    fn render(&self, value: &T) -> String {
        (self.render)(value)
    }
    fn allowed(&self) -> String {
        self.allowed.to_owned()
    }
}

pub(super) const BOOL: Form<bool> = Form {
    parse: |text| text.to_ascii_lowercase().parse().ok(),
    render: bool::to_string,
    allowed: "true or false",
};

pub(super) const NAME: Form<String> = Form {
    parse: |text| {
        let is_foreign = |c: char| c.is_whitespace() || c.is_control() || "\"'\\".contains(c);
        let fits = (1..=NAME_BYTES_MAX).contains(&text.len());
        (fits && !text.contains(is_foreign)).then(|| text.to_owned())
    },
    render: String::clone,
    allowed: "a name of 1 to 127 bytes, without spaces or quotes",
};

pub(super) const KEY_LIST: Form<Vec<String>> = Form {
    parse: |text| items(text).map(|item| NAME.parse(item)).collect(),
    render: |keys| keys.join(";"),
    allowed: "keys, separated by semicolons",
};

pub(super) const PATH: Form<PathBuf> = Form {
    parse: |text| {
        let has_comment = text.contains(" #") || text.contains(char::is_control);
        if has_comment || text.starts_with(['"', '\'']) || is_for_another_system(text) {
            return None;
        }
        match Path::new(text).strip_prefix("~") {
            Ok(below_home) => Some(host::home().join(below_home)),
            Err(_) => std::path::absolute(text).ok(),
        }
    },
    render: |path| path.display().to_string(),
    allowed: "a Linux path, without quotes, unknown variables or a comment behind it",
};

/// A Windows path, or one with a variable that nothing has replaced. Taken as they are, both would
/// make a folder below the working directory.
fn is_for_another_system(path: &str) -> bool {
    let has_drive = matches!(path.as_bytes(), [letter, b':', ..] if letter.is_ascii_alphabetic());
    let is_other_home = path.starts_with('~') && !Path::new(path).starts_with("~");
    let has_variable = path.starts_with(['$', '%']) || path.contains("${");
    has_drive || is_other_home || has_variable || (path.contains('\\') && !path.starts_with('/'))
}

pub(super) const PATH_LIST: Form<Vec<PathBuf>> = Form {
    parse: |text| items(text).map(|item| PATH.parse(item)).collect(),
    render: |paths| Vec::from_iter(paths.iter().map(PATH.render)).join(","),
    allowed: "Linux paths separated by commas, without quotes, unknown variables or a comment behind them",
};

pub(super) const HOURS_OF_DAY: Form<Vec<u8>> = Form {
    parse: |text| items(text).map(|hour| Number(0, 23).parse(hour)).collect(),
    render: |hours| Vec::from_iter(hours.iter().map(|hour| format!("{hour:02}"))).join(";"),
    allowed: "hours from 00 to 23, separated by semicolons",
};

const DELAY_UNITS: [(char, u64); 4] = [('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)];

pub(super) const DELAY_LEVELS: Form<Vec<Duration>> = Form {
    parse: |text| {
        let levels: Option<Vec<_>> = text.split_whitespace().map(parse_delay).collect();
        levels.filter(|levels| (1..=DELAY_LEVELS_MAX).contains(&levels.len()))
    },
    render: |levels| Vec::from_iter(levels.iter().map(render_delay)).join(" "),
    allowed: "1 to 1024 times such as 5s, 10m, 2h or 1d, separated by spaces",
};

fn parse_delay(text: &str) -> Option<Duration> {
    DELAY_UNITS.into_iter().find_map(|(unit, seconds)| {
        let count: u32 = text.strip_suffix(unit)?.parse().ok()?;
        Some(Duration::from_secs(u64::from(count) * seconds))
    })
}

fn render_delay(delay: &Duration) -> String {
    let total = delay.as_secs();
    let divides = |&(_, seconds): &(char, u64)| total >= seconds && total.is_multiple_of(seconds);
    let (unit, seconds) = DELAY_UNITS.into_iter().find(divides).unwrap_or(('s', 1));
    format!("{}{unit}", total / seconds)
}

pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    let items = list.split([';', ',']).map(str::trim);
    items.filter(|item| !item.is_empty())
}
