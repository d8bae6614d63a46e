//! The local time zone, as a Java process with the same environment would have it.

use std::sync::LazyLock;

use jiff::Timestamp;
use jiff::tz::{Offset, TimeZone};

use super::{java_options, java_property};

/// The first call reads files.
pub fn local() -> TimeZone {
    static LOCAL: LazyLock<TimeZone> = LazyLock::new(|| {
        let property = java_property(&java_options(), "user.timezone");
        let found = match &property {
            Some(name) => java_offset(name).map_or_else(|| TimeZone::get(name), Ok),
            None => {
                let variable = std::env::var("TZ").unwrap_or_default();
                java_offset(&variable).map_or_else(TimeZone::try_system, Ok)
            }
        };
        found.unwrap_or_else(|error| {
            if property.is_some() || std::env::var_os("TZ").is_some() {
                tracing::warn!(
                    "the time zone is unknown, so local times are in UTC: {error}; \
                     install tzdata, or name an offset such as GMT+8"
                );
            }
            TimeZone::UTC
        })
    });
    LOCAL.clone()
}

pub fn local_hour() -> u8 {
    local().to_datetime(Timestamp::now()).hour() as u8
}

/// `GMT+8`, `GMT+08:00` and `GMT+0800` lie east of Greenwich in Java, and the first two west of it in POSIX.
fn java_offset(name: &str) -> Option<TimeZone> {
    let name = name.strip_prefix(':').unwrap_or(name);
    let (sign, digits) = name.strip_prefix("GMT")?.split_at_checked(1)?;
    let sign = [("+", 1), ("-", -1)].into_iter().find(|it| it.0 == sign)?.1;
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() > 2 => digits.split_at_checked(digits.len() - 2)?,
        None => (digits, "0"),
    };
    let number = |text: &str, end| text.parse::<u8>().ok().filter(|&it| it < end);
    let (hours, minutes) = (number(hours, 24)?, number(minutes, 60)?);
    let seconds = sign * (i32::from(hours) * 3600 + i32::from(minutes) * 60);
    Offset::from_seconds(seconds).ok().map(TimeZone::fixed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_from_gmt_has_javas_sign() {
        let minutes =
            |name| java_offset(name).map(|it| it.to_offset(Timestamp::UNIX_EPOCH).seconds() / 60);
        assert_eq!(
            ["GMT+8", "GMT+08:00", "GMT+0800", ":GMT+8"].map(minutes),
            [Some(480); 4]
        );
        assert_eq!(["GMT-3:30", "GMT-330"].map(minutes), [Some(-210); 2]);
        assert_eq!(
            ["Etc/GMT+8", "CST-8", "GMT", "GMT+24", "GMT+é0"].map(minutes),
            [None; 5]
        );
    }
}
