//! The server's figures, gathered on request for Prometheus and the console.
//!
//! - Nothing is gathered while nobody asks.
//! - [`Vitals`] cost the same on any broker. A [`Survey`] follows the number of names and offsets, so
//!   it yields as it goes, and a large one serves many requests.
//! - The number of series is bounded, whatever clients create.

mod acl;
mod broker;
mod clients;
mod names;
mod namesrv;
mod page;
mod replication;
mod shards;
mod survey;
mod vitals;

use std::cell::RefCell;
use std::rc::Rc;

use corestage_shards::signal::{Semaphore, completion};
use corestage_shards::{Group, Topic, runtime};

pub use self::clients::{consume_mode, language_name, version_name};
use self::names::Roster;
pub use self::namesrv::{NamesrvProbe, NamesrvQuestions};
use self::page::Page;
pub use self::survey::{Pace, Progress, Survey};
pub use self::vitals::Vitals;
use crate::broker::Broker;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A running broker as its observers see it. It lives on the control core.
pub struct Monitor {
    pub broker: Rc<Broker>,
    survey: RefCell<Option<Rc<Survey>>>,
    survey_turn: Semaphore,
    topics: Roster<Topic>,
    subscriptions: Roster<(Topic, Group)>,
}

impl Monitor {
    pub fn new(broker: Rc<Broker>) -> Self {
        Self {
            broker,
            survey: RefCell::default(),
            survey_turn: Semaphore::new(1),
            topics: Roster::default(),
            subscriptions: Roster::default(),
        }
    }

    pub async fn survey(&self) -> Rc<Survey> {
        let _turn = self.survey_turn.acquire().await;
        let kept = self.survey.take().filter(|survey| survey.is_fresh());
        let survey = match kept {
            Some(survey) => survey,
            None => Rc::new(Survey::take(&self.broker).await),
        };
        self.survey.replace(Some(survey.clone()));
        survey
    }
}

/// The text of `/metrics`.
pub async fn scrape(broker: Option<&Monitor>, namesrv: Option<&NamesrvProbe>) -> String {
    let mut page = Page::default();
    if let Some(monitor) = broker {
        let config = monitor.broker.config();
        page.set_node(&[
            ("cluster", &config.broker_cluster_name),
            ("node_id", &config.broker_name),
            ("node_type", "broker"),
        ]);
        let vitals = Vitals::take(&monitor.broker).await;
        broker::write(&mut page, monitor, &vitals);
        replication::write(&mut page, &vitals.replication);
        acl::write(&mut page, &monitor.broker).await;
        shards::write(&mut page, &monitor.broker, &vitals);
        clients::write(&mut page, &monitor.broker.router.service()).await;
        names::write(&mut page, monitor).await;
    }
    if let Some(probe) = namesrv {
        page.set_node(&[("node_type", "namesrv")]);
        namesrv::write(&mut page, probe).await;
    }
    page.encode().await
}

/// Runs `work` at background priority on this core, whatever the caller's.
async fn in_background<T: 'static>(work: impl Future<Output = T> + 'static) -> T {
    let (done, result) = completion();
    runtime::spawn_background(async move { done(work.await) });
    result.await
}
