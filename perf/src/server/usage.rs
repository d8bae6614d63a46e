//! What a process and its store use, as the kernel counts it.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Advice, fadvise};
use rustix::param::clock_ticks_per_second;

#[derive(Clone, Copy)]
pub struct Pid(pub u32);

impl Pid {
    pub fn own() -> Self {
        Self(std::process::id())
    }

    /// User and system time of all threads, those that have ended included.
    pub fn cpu_time(self) -> Result<Duration> {
        let stat = self.read("stat")?;
        // The name before the last parenthesis may hold spaces; utime and stime come 11 fields later.
        let fields = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace();
        let ticks: u64 = fields
            .skip(11)
            .take(2)
            .map(str::parse::<u64>)
            .sum::<Result<_, _>>()?;
        Ok(Duration::from_secs_f64(
            ticks as f64 / clock_ticks_per_second() as f64,
        ))
    }

    /// The CPU time of the living threads whose names `is_counted` takes.
    pub fn threads_cpu_time(self, is_counted: impl Fn(&str) -> bool) -> Result<Duration> {
        let nanos = |text: &str| text.split(' ').next()?.parse().ok();
        let total = self.sum_over_threads(is_counted, "schedstat", nanos);
        total.map(Duration::from_nanos)
    }

    /// How often those threads have gone to sleep.
    pub fn threads_sleeps(self, is_counted: impl Fn(&str) -> bool) -> Result<u64> {
        self.sum_over_threads(is_counted, "status", |text| {
            let mut lines = text.lines();
            let count = lines.find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            count?.trim().parse().ok()
        })
    }

    fn sum_over_threads(
        self,
        is_counted: impl Fn(&str) -> bool,
        file: &str,
        number: impl Fn(&str) -> Option<u64>,
    ) -> Result<u64> {
        let mut total = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.0))? {
            let thread = thread?.path();
            let read = |file| fs::read_to_string(thread.join(file)).unwrap_or_default();
            if is_counted(read("comm").trim_end()) {
                total += number(&read(file)).unwrap_or(0);
            }
        }
        Ok(total)
    }

    /// The bytes that had to be fetched from a disk.
    pub fn disk_read_bytes(self) -> Result<u64> {
        let io = self.read("io")?;
        let bytes = io
            .lines()
            .find_map(|line| line.strip_prefix("read_bytes: "));
        Ok(bytes.context("the kernel does not count reads")?.parse()?)
    }

    pub fn cpu_during<T>(self, work: impl FnOnce() -> Result<T>) -> Result<(T, Duration)> {
        let before = self.cpu_time()?;
        let value = work()?;
        Ok((value, self.cpu_time()?.saturating_sub(before)))
    }

    /// Resident memory, mapped files included.
    pub fn memory_mib(self) -> Result<f64> {
        self.status_mib("VmRSS:")
    }

    /// The most that [`Self::memory_mib`] has been since the process started.
    pub fn peak_memory_mib(self) -> Result<f64> {
        self.status_mib("VmHWM:")
    }

    /// Descriptors of every kind, sockets included.
    pub fn open_files(self) -> Result<f64> {
        Ok(fs::read_dir(format!("/proc/{}/fd", self.0))?.count() as f64)
    }

    /// Runs `work` while another thread calls `sample` at its start, every `interval`, and at its end.
    pub fn watch<T, S: Send>(
        self,
        interval: Duration,
        sample: impl Fn(Self) -> Result<S> + Send,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Vec<S>)> {
        let (working, finished) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let watcher = scope.spawn(move || {
                let mut samples = vec![sample(self)?];
                while finished.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                    samples.push(sample(self)?);
                }
                samples.push(sample(self)?);
                anyhow::Ok(samples)
            });
            let value = work();
            drop(working);
            Ok((value?, watcher.join().expect("the watcher panicked")?))
        })
    }

    fn status_mib(self, key: &str) -> Result<f64> {
        let status = self.read("status")?;
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"));
        Ok(kib.context("the server has ended")?.trim().parse::<f64>()? / 1024.0)
    }

    pub(super) fn read(self, file: &str) -> Result<String> {
        let path = format!("/proc/{}/{file}", self.0);
        fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))
    }
}

/// The space that a directory's files take, preallocated space included.
pub fn disk_bytes(directory: &Path) -> Result<u64> {
    let mut bytes = 0;
    each_file(directory, &mut |_, metadata| {
        bytes += metadata.blocks() * 512;
        Ok(())
    })?;
    Ok(bytes)
}

/// Writes a directory's files out and takes them out of the page cache.
pub fn drop_cached_pages(directory: &Path) -> Result<()> {
    Ok(each_file(directory, &mut |path, _| {
        let file = File::open(path)?;
        file.sync_data()?;
        Ok(fadvise(&file, 0, None, Advice::DontNeed)?)
    })?)
}

/// Passes over what a running server deletes meanwhile.
fn each_file(
    directory: &Path,
    visit: &mut dyn FnMut(&Path, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let outcome = entry.metadata().and_then(|metadata| {
            if metadata.is_dir() {
                each_file(&entry.path(), visit)
            } else {
                visit(&entry.path(), &metadata)
            }
        });
        match outcome {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_was_touched_shows_in_the_peak() {
        std::hint::black_box(vec![1_u8; 64 << 20]);
        assert!((60.0..4096.0).contains(&Pid::own().peak_memory_mib().unwrap()));
    }

    #[test]
    fn disk_use_counts_nested_files() {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("inner")).unwrap();
        let noise: Vec<u8> = (0..1 << 16).map(|_| fastrand::u8(..)).collect();
        fs::write(directory.path().join("inner/file"), noise).unwrap();
        drop_cached_pages(directory.path()).unwrap();
        assert!(disk_bytes(directory.path()).unwrap() >= 1 << 16);
    }
}
