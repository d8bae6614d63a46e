//! The name server's series. It has an executor of its own, so they are asked for by message.

use std::cell::RefCell;
use std::time::Duration;

use corestage_shards::runtime;
use futures_channel::{mpsc, oneshot};
use futures_util::StreamExt;

use super::Page;
use super::families::*;
use crate::model::Census;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Questions past this many find the name server not answering.
const QUESTIONS_MAX: usize = 256;

/// Asks a name server, from any executor.
pub struct NamesrvProbe(RefCell<mpsc::Sender<oneshot::Sender<Census>>>);

/// The name server's end of a [`NamesrvProbe`].
pub struct NamesrvQuestions(mpsc::Receiver<oneshot::Sender<Census>>);

impl NamesrvProbe {
    pub fn pair() -> (Self, NamesrvQuestions) {
        let (sender, receiver) = mpsc::channel(QUESTIONS_MAX);
        (Self(sender.into()), NamesrvQuestions(receiver))
    }

    /// `None` if the name server is stalled or has stopped.
    pub async fn census(&self) -> Option<Census> {
        let (question, answer) = oneshot::channel();
        self.0.borrow_mut().try_send(question).ok()?;
        runtime::timeout(ANSWER_TIMEOUT, answer).await?.ok()
    }
}

impl NamesrvQuestions {
    /// Never ends: drop it when the server stops.
    pub async fn answer(mut self, census: impl Fn() -> Census) {
        while let Some(question) = self.0.next().await {
            // Whoever asked may have given up.
            let _ = question.send(census());
        }
        std::future::pending().await
    }
}

pub(super) async fn write(page: &mut Page, probe: &NamesrvProbe) {
    let census = probe.census().await;
    page.set(corestage_namesrv_up, census.is_some());
    if let Some(census) = census {
        page.set(corestage_namesrv_brokers, census.brokers as f64);
        page.set(corestage_namesrv_connections, census.connections as f64);
    }
}
