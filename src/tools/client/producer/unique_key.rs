//! The ids that a producer gives its messages, in Java's layout: tools read the time out of one to
//! know where to search.

use jiff::tz::TimeZone;

pub(super) struct UniqueKeys {
    prefix: String,
    counter: u16,
    zone: TimeZone,
}

impl UniqueKeys {
    pub fn new() -> Self {
        // Tools try to dial the address at the start of an id, so it is loopback's.
        let prefix = format!("7F000001{:012X}", fastrand::u64(..1 << 48));
        Self {
            prefix,
            counter: 0,
            zone: crate::config::time_zone::local(),
        }
    }

    pub fn next(&mut self) -> String {
        let now = jiff::Timestamp::now();
        let month = self.zone.to_datetime(now).first_of_month().start_of_day();
        let month = self.zone.to_timestamp(month).unwrap_or(now);
        let millis = (now.as_millisecond() - month.as_millisecond()) as u32;
        self.counter = self.counter.wrapping_add(1);
        format!("{}{millis:08X}{:04X}", self.prefix, self.counter)
    }
}
