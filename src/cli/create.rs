//! `create` for topics and groups. It can be repeated, and it changes what exists only when told to.

use std::collections::BTreeMap;

use clap::Args;
use serde::Serialize;
use serde_json::json;
use smol_str::SmolStr;

use super::failure::{Done, Failure};
use super::session::{Placement, Session};
use crate::tools::client::{Broker, Cluster, Error};

#[derive(Args)]
pub(super) struct CreateArgs {
    /// Where it exists already, apply the settings that are given and keep the others
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    placement: Placement,
}

/// The settings of a topic or a group on one broker.
pub(super) trait Settings: Clone + PartialEq {
    const KIND: &str;

    fn fresh(name: &str) -> Self;
    fn read(cluster: &mut Cluster, address: &str) -> Result<BTreeMap<SmolStr, Self>, Error>;
    fn summary(&self) -> String;
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
enum Effect {
    Created,
    Updated,
    Unchanged,
}

/// What each broker now has.
pub(super) struct Created<S>(Vec<(SmolStr, (Effect, S))>);

impl CreateArgs {
    /// Writes nothing unless every broker could be read and none is in conflict. `write` takes a
    /// broker from its old settings, if it has any, to the new.
    pub fn apply<S: Settings>(
        &self,
        session: &mut Session,
        name: &str,
        edit: impl Fn(&mut S),
        write: impl Fn(&mut Cluster, &Broker, Option<&S>, &S) -> Done,
    ) -> Result<Created<S>, Failure> {
        let brokers = session.place(&self.placement)?;
        let plans = session.on_each(&brokers, |cluster, broker| {
            let old = S::read(cluster, broker.master()?)?.remove(name);
            let mut new = old.clone().unwrap_or_else(|| S::fresh(name));
            edit(&mut new);
            match old {
                Some(old) if old != new && !self.update => {
                    let problem = format!("the {} {name} exists with {}", S::KIND, old.summary());
                    Err(Failure::failed(problem).remedy("add --update to change it"))
                }
                old => Ok((old, new)),
            }
        })?;
        session.require_no_failure()?;
        let plans: BTreeMap<_, _> = plans.into_iter().collect();
        let done = session.on_each(&brokers, |cluster, broker| {
            let (old, new) = plans[broker.name()].clone();
            let effect = match &old {
                Some(old) if *old == new => return Ok((Effect::Unchanged, new)),
                Some(_) => Effect::Updated,
                None => Effect::Created,
            };
            write(cluster, broker, old.as_ref(), &new)?;
            Ok((effect, new))
        })?;
        Ok(Created(done))
    }
}

impl<S: Settings> Created<S> {
    pub fn changed(&self) -> impl Iterator<Item = (&SmolStr, &S)> {
        let changed = self.0.iter().filter(|it| it.1.0 != Effect::Unchanged);
        changed.map(|(broker, (_, settings))| (broker, settings))
    }

    pub fn print(&self, session: &mut Session, name: &str) -> Done {
        let brokers = self.0.iter();
        let brokers = brokers.map(|(name, (effect, _))| json!({"broker": name, "result": effect}));
        let json = json!({S::KIND: name, "brokers": brokers.collect::<Vec<_>>()});
        session.out.result(json, |out| {
            self.0.iter().try_for_each(|(broker, (effect, settings))| {
                let verb = match effect {
                    Effect::Created => "Created",
                    Effect::Updated => "Updated",
                    Effect::Unchanged => "Kept the existing",
                };
                let (kind, summary) = (S::KIND, settings.summary());
                out.line(format_args!("{verb} {kind} {name} on {broker}: {summary}."))
            })
        })
    }
}
