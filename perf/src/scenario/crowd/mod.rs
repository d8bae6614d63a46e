//! What many members, large tables and long requests do to a core's turns and to the broker's memory.
//!
//! Each kind of load gets a broker of its own.

mod bodies;
mod members;
mod probe;
mod tables;

use std::num::NonZeroU32;

use anyhow::Result;
use clap::{Args, ValueEnum};

use self::probe::Probe;
use crate::report::Report;
use crate::server::Setup;

#[derive(Args)]
pub struct Crowd {
    /// The loads to run.
    #[arg(long, value_delimiter = ',', default_value = "members,tables,bodies")]
    loads: Vec<Load>,
    /// Members of the group.
    #[arg(long, default_value = "3000")]
    members: NonZeroU32,
    /// Queues in all, with a message each.
    #[arg(long, default_value = "100000")]
    queues: NonZeroU32,
    /// Queues in each topic.
    #[arg(long, default_value = "16")]
    queues_per_topic: NonZeroU32,
    /// Groups with an offset in every queue.
    #[arg(long, default_value = "10")]
    groups: NonZeroU32,
    /// The longest turn that the members and the tables may cause, in milliseconds. It is 20 at the broker's limits.
    #[arg(long, default_value = "5")]
    turn_millis: f64,
    #[command(flatten)]
    setup: Setup,
}

#[derive(Clone, Copy, ValueEnum)]
enum Load {
    /// A large group joins, changes its subscription, and loses half of its members.
    Members,
    /// Scrapes, the console and admin requests, with many queues and offsets.
    Tables,
    /// Requests at their limits and past them.
    Bodies,
}

impl Crowd {
    pub fn run(self, report: &mut Report) -> Result<()> {
        let bench = self.setup.prepare()?;
        let size = tables::Size {
            topics: self.queues.get().div_ceil(self.queues_per_topic.get()),
            queues_per_topic: self.queues_per_topic.get(),
            groups: self.groups.get(),
        };
        for load in self.loads {
            let probe = |turn_millis| Probe::start(&bench, turn_millis);
            match load {
                Load::Members => members::run(
                    &probe(self.turn_millis)?,
                    self.members.get() as usize,
                    report,
                )?,
                Load::Tables => tables::run(&probe(self.turn_millis)?, &size, report)?,
                Load::Bodies => bodies::run(&probe(bodies::TURN_MILLIS)?, report)?,
            }
        }
        Ok(())
    }
}
