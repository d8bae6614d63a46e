//! Finds out that a client has read what was written to it, by a ping that follows it.

use std::cell::Cell;
use std::time::Duration;

use corestage_shards::runtime;
use corestage_shards::signal::Signal;
use h2::{Ping, PingPong};

/// All answers of this time share one ping.
const GATHERING_TIME: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Pings {
    is_wanted: Cell<bool>,
    wanted: Signal,
    sent: Cell<u64>,
    answered: Cell<u64>,
    pong: Signal,
}

impl Pings {
    /// Resolves once the client has answered a ping that was sent after this call.
    pub async fn round_trip(&self) {
        let next = self.sent.get() + 1;
        self.is_wanted.set(true);
        self.wanted.notify();
        self.pong.until(|| self.answered.get() >= next).await;
    }

    pub async fn run(&self, mut line: PingPong) -> Result<(), h2::Error> {
        loop {
            self.wanted.until(|| self.is_wanted.get()).await;
            runtime::sleep(GATHERING_TIME).await;
            self.is_wanted.set(false);
            self.sent.update(|count| count + 1);
            line.ping(Ping::opaque()).await?;
            self.answered.set(self.sent.get());
            self.pong.notify();
        }
    }
}
