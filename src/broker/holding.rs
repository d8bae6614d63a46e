//! Holding a question while this broker does not know the answer.
//!
//! A client acts on whatever it is told. After an error or "not found" a consumer skips to the queue's end, and with a
//! short list of members it takes queues that others are reading. With no answer it changes nothing, and asks again.

use std::time::Duration;

use corestage_shards::{Group, runtime};

use super::Broker;
use crate::clients::ClientRegistry;
use crate::model::{ErrorKind, Result};
use crate::replication;

/// Clients have given up by then.
const HOLD_MAX: Duration = Duration::from_secs(10);
const CHECK_PERIOD: Duration = Duration::from_millis(25);

impl Broker {
    /// Resolves once this broker has caught up with its group. A master has.
    pub(super) async fn known(&self) -> Result<()> {
        self.hold_until(async || replication::has_caught_up(&self.replication).await)
            .await
    }

    /// Like [`known`](Self::known), and every consumer that the last master had in the group has found this broker.
    pub(super) async fn members_known(&self, group: &Group) -> Result<()> {
        self.known().await?;
        self.hold_until(async || {
            let group = group.clone();
            let has_all = move |it: &ClientRegistry| !it.awaits_consumers_of(&group);
            self.router.ask_control(has_all).await
        })
        .await
    }

    async fn hold_until(&self, knows: impl AsyncFn() -> bool) -> Result<()> {
        if knows().await {
            return Ok(());
        }
        let hold = async {
            while self.tasks.sleep(CHECK_PERIOD).await {
                if knows().await {
                    return Some(());
                }
            }
            None
        };
        let held = runtime::timeout(HOLD_MAX, hold).await.flatten();
        held.ok_or_else(|| {
            ErrorKind::NotKnown.because("this broker has not caught up with its group yet")
        })
    }
}
