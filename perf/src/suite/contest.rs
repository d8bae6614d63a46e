//! Runs in turn, so that a slow minute of the machine falls on every server alike.

use anyhow::{Error, Result};

use super::figure::{Figure, Sample};
use super::results::{Measured, Series};
use crate::latency::Latencies;

/// Points on a latency curve between one nine and the next.
const POINTS_PER_DECADE: u32 = 8;
/// A percentile with fewer samples above it is left out.
const TAIL_SAMPLES_MIN: f64 = 5.0;

pub type Run<'a> = Box<dyn FnMut() -> Result<Sample> + 'a>;

/// The servers of one row. One that fails is reported and left out, and the others go on.
pub struct Contest<'a> {
    pub row: &'a mut Measured,
    /// Measures the generator's ceiling. It runs in each round, and the best counts.
    pub ceiling: Option<Box<dyn Fn() -> Result<Option<f64>> + 'a>>,
    lanes: Vec<Lane<'a>>,
}

struct Lane<'a> {
    series: Series,
    latencies: Latencies,
    run: Run<'a>,
    failure: Option<Error>,
}

impl<'a> Contest<'a> {
    pub fn new(row: &'a mut Measured) -> Self {
        Self {
            row,
            ceiling: None,
            lanes: Vec::new(),
        }
    }

    pub fn enter(&mut self, series: Series, prepare: impl FnOnce() -> Result<Run<'a>>) {
        match prepare() {
            Ok(run) => self.lanes.push(Lane {
                series,
                latencies: Latencies::default(),
                run,
                failure: None,
            }),
            Err(error) => self.row.fail(&series.name, &error),
        }
    }

    fn raise_ceiling(&mut self) {
        match self.ceiling.as_ref().map_or(Ok(None), |measure| measure()) {
            Ok(rate) => {
                let best = &mut self.row.generator_ceiling;
                *best = rate.into_iter().chain(*best).reduce(f64::max);
            }
            Err(error) => {
                self.row.fail("the server that does nothing", &error);
                self.ceiling = None;
            }
        }
    }

    /// Each round begins with another server.
    pub fn hold(mut self, rounds: usize) {
        let (count, shown) = (self.lanes.len(), self.row.goals[0].figure);
        for round in 0..rounds {
            self.raise_ceiling();
            for turn in 0..count {
                let lane = &mut self.lanes[(round + turn) % count];
                if lane.failure.is_none() {
                    lane.failure = lane.run_once().err();
                }
            }
            let latest = self.lanes.iter().filter_map(|lane| {
                let value = *lane.series.runs.get(&shown)?.get(round)?;
                Some(format!("{} {}", lane.series.name, shown.show(value)))
            });
            eprintln!("  {}", latest.collect::<Vec<_>>().join("; "));
        }
        for mut lane in self.lanes {
            match lane.failure {
                Some(error) => self.row.fail(&lane.series.name, &error),
                None => {
                    lane.series.latency = curve(&lane.latencies);
                    self.row.series.push(lane.series);
                }
            }
        }
    }
}

impl Lane<'_> {
    fn run_once(&mut self) -> Result<()> {
        let sample = (self.run)()?;
        let finite = |(_, value): &(Figure, f64)| value.is_finite();
        for (figure, value) in sample.figures.into_iter().filter(finite) {
            self.series.runs.entry(figure).or_default().push(value);
        }
        self.latencies.add(&sample.latencies);
        Ok(())
    }
}

fn curve(latencies: &Latencies) -> Vec<(f64, f64)> {
    let above = (3..=4 * POINTS_PER_DECADE)
        .map(|step| 0.1_f64.powf(f64::from(step) / f64::from(POINTS_PER_DECADE)));
    std::iter::once(0.5)
        .chain(above)
        .take_while(|share| share * latencies.count() as f64 >= TAIL_SAMPLES_MIN)
        .map(|share| (1e6 * (1.0 - share)).round() / 1e4)
        .map(|percentile| (percentile, latencies.percentile_millis(percentile)))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use anyhow::ensure;

    use super::super::results::Part;
    use super::super::rows::ROWS;
    use super::*;

    #[test]
    fn servers_take_turns_and_one_that_fails_is_left_out() {
        let (order, mut row) = (
            &RefCell::new(String::new()),
            Measured::new(&ROWS[0], String::new()),
        );
        let mut contest = Contest::new(&mut row);
        for name in ["a", "b", "c"] {
            let run = move || {
                order.borrow_mut().push_str(name);
                ensure!(!order.borrow().ends_with("abcbc"), "a message is lost");
                Ok(Sample::default().with(Figure::Rate, 1.0))
            };
            contest.enter(Series::new(name, Part::Other), || Ok(Box::new(run)));
        }
        contest.hold(3);
        assert_eq!(*order.borrow(), "abcbcaab");
        assert_eq!(row.errors, ["c: a message is lost"]);
        let runs = row
            .series
            .iter()
            .map(|series| series.runs[&Figure::Rate].len());
        assert_eq!(runs.collect::<Vec<_>>(), [3, 3]);
    }
}
