//! Takes up certificates and keys that change on disk.
//!
//! It compares contents, so it sees a swapped symbolic link as well as a write. A change counts
//! once two looks in a row agree, since a chain that is half written can be valid.

use std::thread;
use std::time::Duration;

use super::files::Files;
use super::{Sides, Summary, Tls, TlsError};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

impl Tls {
    /// Loads the files, and keeps up with them for as long as the process runs.
    pub fn start(&self, sides: Sides) -> Result<(), TlsError> {
        let files = self.read(sides);
        describe(&self.install(&files, sides)?);
        if !files.is_empty() {
            let tls = self.clone();
            let watcher = thread::Builder::new().name("tls-reload".to_owned());
            let spawned = watcher.spawn(move || tls.watch(files, sides));
            let failed = "cannot start the thread that reloads certificates";
            spawned.map_err(|error| TlsError(format!("{failed}: {error}")))?;
        }
        Ok(())
    }

    fn watch(&self, mut last_seen: Files, sides: Sides) {
        let mut is_news = false;
        loop {
            thread::sleep(LOOK_INTERVAL);
            let files = self.read(sides);
            if files != last_seen {
                (last_seen, is_news) = (files, true);
            } else if std::mem::take(&mut is_news) {
                match self.install(&files, sides) {
                    Ok(summaries) => {
                        describe(&summaries);
                        tracing::info!("reloaded the TLS certificates");
                    }
                    Err(error) => tracing::warn!("keeping the old TLS certificates: {error}"),
                }
            }
        }
    }
}

fn describe(summaries: &[Summary]) {
    for summary in summaries {
        match summary.concern() {
            Some(concern) => tracing::warn!("{summary} {concern}"),
            None => tracing::info!("TLS uses {summary}"),
        }
    }
}
