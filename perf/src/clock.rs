//! One clock for pacing, latencies and due times.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};

/// The time since the Unix epoch. It starts from the wall clock and then never steps.
pub fn now() -> Duration {
    static START: LazyLock<(Duration, Instant)> = LazyLock::new(|| {
        let wall = SystemTime::now().duration_since(UNIX_EPOCH);
        (wall.unwrap_or_default(), Instant::now())
    });
    START.0 + START.1.elapsed()
}

/// Repeats `attempt` until it succeeds, or returns its last error once `patience` has run out.
pub fn retry<T>(patience: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < patience => pause(start),
            outcome => return outcome.with_context(|| format!("gave up after {patience:?}")),
        }
    }
}

/// Sleeps between looks at something that began at `start`, blurring its duration by about 2%.
pub fn pause(start: Instant) {
    thread::sleep((start.elapsed() / 50).max(Duration::from_micros(500)));
}

/// Reads a command-line value in seconds.
pub fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse::<f64>()?;
    anyhow::ensure!(
        (0.0..=1e8).contains(&seconds),
        "not between 0 and 100000000 seconds"
    );
    Ok(Duration::from_secs_f64(seconds))
}
