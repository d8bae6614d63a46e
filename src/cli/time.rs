//! Times and durations, as people type and read them. Times of day are in the local time zone.

use std::time::Duration;

use corestage_shards::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::output::or_dash;
use crate::config::time_zone;
use crate::tools::client::Position;

const UNITS: [(&str, u64); 5] = [
    ("d", 86_400_000),
    ("h", 3_600_000),
    ("m", 60_000),
    ("s", 1000),
    ("ms", 1),
];
const DURATION_MAX: Duration = Duration::from_secs(3650 * 86_400);
/// Fewer digits are more likely seconds, an offset or a date than milliseconds since 1970.
const EPOCH_MILLIS_DIGITS: usize = 13;

pub(super) fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let (count, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let unit = UNITS.iter().find(|(name, _)| *name == unit);
    let millis = unit.zip(count.parse::<u64>().ok());
    match millis.map(|((_, unit), count)| Duration::from_millis(count.saturating_mul(*unit))) {
        Some(Duration::ZERO) => Err("it must be more than 0"),
        Some(duration) if duration > DURATION_MAX => Err("it must be at most 3650d"),
        Some(duration) => Ok(duration),
        None => Err("write a whole number and a unit, such as 500ms, 10s, 5m, 2h or 1d"),
    }
}

pub(super) fn parse_position(text: &str) -> Result<Position, &'static str> {
    match text {
        "start" => Ok(Position::Start),
        "end" => Ok(Position::End),
        _ => parse_time(text, Timestamp::now(), &time_zone::local())
            .map(Position::Time)
            .ok_or(
                "write start, end, an age such as 10m, a time such as '2030-01-31 08:00' or \
                 2030-01-31T08:00:00Z, or 13 digits of milliseconds since 1970",
            ),
    }
}

pub(super) fn parse_moment(text: &str) -> Result<Timestamp, &'static str> {
    parse_time(text, Timestamp::now(), &time_zone::local()).ok_or(
        "write an age such as 10m, a time such as '2030-01-31 08:00' or 2030-01-31T08:00:00Z, or 13 digits of milliseconds since 1970",
    )
}

fn parse_time(text: &str, now: Timestamp, zone: &TimeZone) -> Option<Timestamp> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        let millis = text.parse().ok().map(Timestamp);
        return millis.filter(|_| text.len() == EPOCH_MILLIS_DIGITS);
    }
    if let Ok(age) = parse_duration(text) {
        return Some(Timestamp(now.0 - age.as_millis() as i64));
    }
    let local = || zone.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let time = text.parse::<jiff::Timestamp>().ok().or_else(local)?;
    Some(Timestamp(time.as_millisecond()))
}

/// `None` for the 0 with which brokers say "never".
pub(super) fn known(time: Timestamp) -> Option<Timestamp> {
    Some(time).filter(|time| time.0 > 0)
}

/// A dash for "never".
pub(super) fn to_second(time: Timestamp) -> String {
    or_dash(known(time).map(|time| local(time, "%F %T")))
}

pub(super) fn to_millisecond(time: Timestamp) -> String {
    local(time, "%F %T%.3f")
}

fn local(time: Timestamp, format: &str) -> String {
    let Ok(instant) = jiff::Timestamp::from_millisecond(time.0) else {
        return time.to_string();
    };
    let local = time_zone::local().to_datetime(instant);
    local.strftime(format).to_string()
}

/// In its two largest units, such as `3d 4h`.
pub(super) fn span(duration: Duration) -> String {
    let millis = duration.as_secs().saturating_mul(1000);
    let mut pairs = UNITS[..4].iter().zip(&UNITS[1..4]);
    match pairs.find(|((_, large), _)| millis >= *large) {
        Some(((first, large), (second, small))) => {
            let (count, rest) = (millis / large, millis % large / small);
            format!("{count}{first} {rest}{second}")
        }
        None => format!("{}s", duration.as_secs()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_write_a_time_gives_the_same_instant() {
        let wanted = Timestamp(1_896_048_000_000);
        let (now, zone) = (
            wanted + Duration::from_secs(600),
            TimeZone::fixed(jiff::tz::offset(8)),
        );
        for text in [
            "10m",
            "1896048000000",
            "2030-01-31 08:00",
            "2030-01-31T08:00:00",
            "2030-01-31T00:00:00Z",
            "2030-01-30T19:00:00-05:00",
        ] {
            assert_eq!(parse_time(text, now, &zone), Some(wanted), "{text}");
        }
        for text in ["", "5", "1896048000", "0s", "10 m", "2030-02-30", "soon"] {
            assert_eq!(parse_time(text, now, &zone), None, "{text}");
        }
    }

    #[test]
    fn a_span_keeps_its_two_largest_units() {
        let spans = [0, 59, 61, 3660, 97_200].map(|it| span(Duration::from_secs(it)));
        assert_eq!(spans, ["0s", "59s", "1m 1s", "1h 1m", "1d 3h"]);
    }
}
