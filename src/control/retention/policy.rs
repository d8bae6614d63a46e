//! When segments go and when sends are refused: pure functions of the config and the disk's figures.
//!
//! | Pressure | By percentage used | With `diskMinFreeBytes` | Effect |
//! |---|---|---|---|
//! | `Filling` | over `diskMaxUsedSpaceRatio` | | expired segments go at any hour |
//! | `Short` | over `diskSpaceCleanForciblyRatio` | less than that free | unexpired ones go too |
//! | `Full` | over `diskSpaceWarningLevelRatio` | less than half of it free | sends are refused, until the disk is no longer short |

use corestage_shards::{OldestSegment, Timestamp};

use crate::config::BrokerConfig;

/// The store's filesystem. Space that only the superuser may take is in neither figure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Disk {
    pub used_bytes: u64,
    pub free_bytes: u64,
}

impl Disk {
    /// Rounded up, as `df` shows it.
    fn used_percent(self) -> u8 {
        let (used, free) = (u128::from(self.used_bytes), u128::from(self.free_bytes));
        (used * 100).div_ceil((used + free).max(1)) as u8
    }

    pub fn after_freeing(self, bytes: u64) -> Self {
        Self {
            used_bytes: self.used_bytes.saturating_sub(bytes),
            free_bytes: self.free_bytes.saturating_add(bytes),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Pressure {
    Easy,
    Filling,
    Short,
    Full,
}

/// Which segments may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sweep {
    Nothing,
    Expired,
    Any,
}

/// What a pass knows at its start.
#[derive(Clone, Copy, Debug)]
pub struct Situation {
    /// `None` if the filesystem does not tell.
    pub disk: Option<Disk>,
    pub local_hour: u8,
    /// An operator asked for the pass.
    pub is_requested: bool,
    /// A shard could not allocate a segment. On a small disk that comes before any threshold.
    pub is_out_of_segments: bool,
}

pub fn sweep(config: &BrokerConfig, situation: Situation) -> Sweep {
    let pressure = situation.disk.map_or(Pressure::Easy, |disk| {
        let is_stuck = situation.is_out_of_segments && disk.free_bytes < config.segment_bytes();
        let least = if is_stuck {
            Pressure::Short
        } else {
            Pressure::Easy
        };
        pressure(config, disk).max(least)
    });
    if pressure >= Pressure::Short && config.clean_file_forcibly_enable {
        Sweep::Any
    } else if pressure >= Pressure::Filling
        || situation.is_out_of_segments
        || situation.is_requested
        || config.delete_when.contains(&situation.local_hour)
    {
        Sweep::Expired
    } else {
        Sweep::Nothing
    }
}

pub fn has_expired(config: &BrokerConfig, segment: OldestSegment, now: Timestamp) -> bool {
    let newest = segment.last_store_time;
    newest.is_none_or(|newest| now.since(newest) >= config.file_reserved_time)
}

/// Why sends must be refused, if they must.
pub fn refusal(config: &BrokerConfig, disk: Disk, is_refusing: bool) -> Option<String> {
    let threshold = if is_refusing {
        Pressure::Short
    } else {
        Pressure::Full
    };
    (pressure(config, disk) >= threshold).then(|| match config.disk_min_free_bytes {
        0 => format!(
            "the store's disk is full: {}% of it is used, and sends are refused from over {}% (diskSpaceWarningLevelRatio) until it is back at {}%",
            disk.used_percent(),
            config.disk_space_warning_level_ratio,
            short_percent(config),
        ),
        min_free => format!(
            "the store's disk is full: {} bytes are free, and sends are refused until {min_free} are (diskMinFreeBytes)",
            disk.free_bytes,
        ),
    })
}

fn pressure(config: &BrokerConfig, disk: Disk) -> Pressure {
    match (config.disk_min_free_bytes, disk.used_percent()) {
        (0, used) if used > config.disk_space_warning_level_ratio => Pressure::Full,
        (0, used) if used > short_percent(config) => Pressure::Short,
        (0, used) if used > config.disk_max_used_space_ratio.clamp(10, 95) => Pressure::Filling,
        (min_free, _) if disk.free_bytes < min_free / 2 => Pressure::Full,
        (min_free, _) if disk.free_bytes < min_free => Pressure::Short,
        _ => Pressure::Easy,
    }
}

fn short_percent(config: &BrokerConfig) -> u8 {
    let forcibly = config.disk_space_clean_forcibly_ratio;
    forcibly.min(config.disk_space_warning_level_ratio)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const GIB: u64 = 1 << 30;

    fn config(settings: &str) -> BrokerConfig {
        let config = BrokerConfig::default();
        config.with_tunables(settings.as_bytes()).unwrap()
    }

    /// A disk of 1000 GiB.
    fn disk(used_gib: u64) -> Disk {
        Disk {
            used_bytes: used_gib * GIB,
            free_bytes: (1000 - used_gib) * GIB,
        }
    }

    fn noon(disk: Disk) -> Situation {
        Situation {
            disk: Some(disk),
            local_hour: 12,
            is_requested: false,
            is_out_of_segments: false,
        }
    }

    #[test]
    fn the_default_percentages_are_rocketmqs() {
        let config = config("");
        let sweeps = [750, 751, 850, 851].map(|used| sweep(&config, noon(disk(used))));
        let expected = [Sweep::Nothing, Sweep::Expired, Sweep::Expired, Sweep::Any];
        assert_eq!(sweeps, expected);
    }

    #[test]
    fn sends_are_refused_over_90_percent_until_use_is_back_at_85() {
        let (config, mut is_refusing) = (config(""), false);
        let refusals = [900, 901, 851, 850, 900].map(|used| {
            is_refusing = refusal(&config, disk(used), is_refusing).is_some();
            is_refusing
        });
        assert_eq!(refusals, [false, true, true, false, false]);
    }

    #[test]
    fn expired_segments_go_in_their_hour_or_on_request() {
        let config = config("deleteWhen=04;23");
        let at = |local_hour, is_requested| {
            let situation = Situation {
                local_hour,
                is_requested,
                ..noon(disk(1))
            };
            sweep(&config, situation)
        };
        assert_eq!(
            [at(4, false), at(23, false), at(5, true)],
            [Sweep::Expired; 3]
        );
        assert_eq!(at(5, false), Sweep::Nothing);
    }

    #[test]
    fn nothing_unexpired_goes_unless_forcing_is_enabled() {
        let config = config("cleanFileForciblyEnable=false");
        assert_eq!(sweep(&config, noon(disk(1000))), Sweep::Expired);
    }

    #[test]
    fn by_free_bytes_a_nearly_full_disk_with_room_is_left_alone() {
        let config = config(&format!("diskMinFreeBytes={}", 4 * GIB));
        let verdict = |used| {
            let is_refused = refusal(&config, disk(used), false).is_some();
            (sweep(&config, noon(disk(used))), is_refused)
        };
        assert_eq!(verdict(996), (Sweep::Nothing, false));
        assert_eq!(verdict(998), (Sweep::Any, false));
        assert_eq!(verdict(999), (Sweep::Any, true));
    }

    #[test]
    fn a_shard_without_a_segment_forces_cleaning_only_until_one_fits() {
        let config = config("");
        let stuck = |free_bytes| Situation {
            is_out_of_segments: true,
            ..noon(Disk {
                used_bytes: config.segment_bytes(),
                free_bytes,
            })
        };
        let needed = config.segment_bytes();
        assert_eq!(sweep(&config, stuck(needed - 1)), Sweep::Any);
        assert_eq!(sweep(&config, stuck(needed)), Sweep::Expired);
    }

    #[test]
    fn a_segment_expires_with_its_newest_message() {
        let config = config("fileReservedTime=2");
        let segment = OldestSegment {
            bytes: 1,
            first_store_time: Some(Timestamp(0)),
            last_store_time: Some(Timestamp(1)),
        };
        let two_hours = Duration::from_secs(2 * 3600);
        assert!(!has_expired(&config, segment, Timestamp(0) + two_hours));
        assert!(has_expired(&config, segment, Timestamp(1) + two_hours));
    }
}
