//! The time for which a virtual machine's host kept its CPUs from running.
//!
//! A host that enforces a quota does so in pauses of many milliseconds, and they fall on whichever
//! server works the cores and the disk hardest. Its tail latency then says little about the server.

use std::fs;

/// A row gets a note from this share of the time that the CPUs had work.
const NOTED_SHARE: f64 = 0.05;

/// Of all CPUs together, since the boot.
#[derive(Clone, Copy)]
pub struct Ticks {
    worked: u64,
    stolen: u64,
}

impl Ticks {
    pub fn now() -> Option<Self> {
        Self::parse(&fs::read_to_string("/proc/stat").ok()?)
    }

    fn parse(stat: &str) -> Option<Self> {
        let fields = stat.lines().next()?.split_whitespace().skip(1);
        let ticks: Vec<u64> = fields.map_while(|field| field.parse().ok()).collect();
        let &[user, nice, system, _idle, _disk, irq, softirq, stolen] = ticks.first_chunk()?;
        Some(Self {
            worked: user + nice + system + irq + softirq,
            stolen,
        })
    }

    pub fn note_since(self, earlier: Self) -> Option<String> {
        let stolen = self.stolen.checked_sub(earlier.stolen)? as f64;
        let share = stolen / (stolen + self.worked.checked_sub(earlier.worked)? as f64);
        (share >= NOTED_SHARE).then(|| {
            format!(
                "The machine's host withheld {:.0}% of the CPU time that this row asked for.",
                100.0 * share
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note_at(stat: &str) -> Option<String> {
        let earlier = Ticks::parse("cpu  10 0 10 500 5 0 0 40 0 0\ncpu0 1 1").unwrap();
        Ticks::parse(stat).unwrap().note_since(earlier)
    }

    #[test]
    fn idle_time_does_not_thin_out_what_was_stolen() {
        let note = note_at("cpu  50 5 30 9000 900 5 5 65 0 0").unwrap();
        assert!(note.contains(" 25% "), "{note}");
    }

    #[test]
    fn little_or_nothing_gets_no_note() {
        assert_eq!(note_at("cpu  106 0 10 500 5 0 0 44 0 0"), None);
        assert_eq!(note_at("cpu  10 0 10 900 5 0 0 40 0 0"), None);
    }

    #[test]
    fn the_kernels_line_is_understood_and_a_short_one_is_not() {
        assert!(Ticks::now().is_some());
        assert!(Ticks::parse("cpu  1 2 3 4").is_none());
    }
}
