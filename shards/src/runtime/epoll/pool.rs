//! The threads that make a core's blocking calls.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use futures_channel::oneshot;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::runtime::cores::BLOCKING_THREADS;

/// This many reads of a core can be at the disk, and as many of its writes and syncs.
const DISK_THREADS_MAX: usize = 8;

/// They are apart so that a send never waits for a thread behind a backlog's reads.
pub(super) struct Pools {
    pub helpers: Pool,
    pub reads: Pool,
    pub writes: Pool,
}

impl Pools {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            helpers: Pool::new("helper", BLOCKING_THREADS)?,
            reads: Pool::new("disk-read", DISK_THREADS_MAX)?,
            writes: Pool::new("disk-write", DISK_THREADS_MAX)?,
        })
    }
}

type Job = Box<dyn FnOnce(&AtomicUsize) + Send>;

/// It starts with one thread, and adds one whenever all are busy. They end after it, once its jobs are done.
pub(super) struct Pool {
    name: &'static str,
    /// Each job is that of a waiting task or of an open file.
    jobs: (flume::Sender<Job>, flume::Receiver<Job>),
    unfinished: Arc<AtomicUsize>,
    threads: Cell<usize>,
    threads_max: usize,
    /// A thread that is started later would inherit the one CPU to which its core is pinned by then.
    cpus: Option<CpuSet>,
}

impl Pool {
    fn new(name: &'static str, threads_max: usize) -> io::Result<Self> {
        let pool = Self {
            name,
            jobs: flume::unbounded(),
            unfinished: Arc::default(),
            threads: Cell::new(0),
            threads_max,
            cpus: sched_getaffinity(None).ok(),
        };
        pool.add_thread()?;
        Ok(pool)
    }

    /// The work is handed over now, and runs to its end even if nobody waits for it.
    pub fn run<T, W>(&self, work: W) -> impl Future<Output = T> + use<T, W>
    where
        T: Send + 'static,
        W: FnOnce() -> T + Send + 'static,
    {
        let busy = self.unfinished.fetch_add(1, Ordering::Relaxed);
        if self.threads.get() <= busy && self.threads.get() < self.threads_max {
            // Without it, the job waits for one of the threads that there are.
            let _ = self.add_thread();
        }
        let (answer, answered) = oneshot::channel();
        let job: Job = Box::new(|unfinished| {
            let result = work();
            // Before the answer, or the job that it leads to would find this thread busy.
            unfinished.fetch_sub(1, Ordering::Relaxed);
            drop(answer.send(result));
        });
        self.jobs.0.send(job).expect("the pool holds a receiver");
        async { answered.await.expect("a blocking call has panicked") }
    }

    fn add_thread(&self) -> io::Result<()> {
        let (jobs, unfinished, cpus) = (self.jobs.1.clone(), self.unfinished.clone(), self.cpus);
        let work = move || {
            if let Some(cpus) = cpus {
                // If that fails, the thread shares its core's CPU.
                let _ = sched_setaffinity(None, &cpus);
            }
            jobs.iter().for_each(|job| job(&unfinished));
        };
        let thread = thread::Builder::new().name(self.name.to_owned());
        thread.spawn(work)?;
        self.threads.set(self.threads.get() + 1);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use futures_lite::future::block_on;
    use futures_util::future::join_all;

    use super::*;

    #[test]
    fn it_grows_only_for_jobs_that_overlap_and_only_to_its_bound() {
        let pool = Pool::new("test", 3).unwrap();
        (0..100).for_each(|_| block_on(pool.run(|| ())));
        assert_eq!(pool.threads.get(), 1);

        let all_there = Arc::new(Barrier::new(3));
        let meet = |_| {
            let all_there = all_there.clone();
            pool.run(move || all_there.wait())
        };
        block_on(join_all((0..30).map(meet)));
        assert_eq!(pool.threads.get(), 3);
    }

    #[test]
    fn a_thread_that_a_pinned_core_adds_is_not_pinned() {
        let (pool, all) = (Pool::new("test", 2).unwrap(), sched_getaffinity(None));
        let mut one = CpuSet::new();
        one.set(crate::runtime::usable_cpus()[0].0);
        sched_setaffinity(None, &one).unwrap();
        let both_there = Arc::new(Barrier::new(2));
        let cpus = |_| {
            let both_there = both_there.clone();
            pool.run(move || {
                both_there.wait();
                sched_getaffinity(None)
            })
        };
        assert_eq!(block_on(join_all((0..2).map(cpus))), [all, all]);
        sched_setaffinity(None, &all.unwrap()).unwrap();
    }
}
