//! Takes appends to a shard on another core, and their results back.
//!
//! A producer sends to all queues over one connection, so on many cores nearly every send comes this way. Consecutive
//! ones that a core has for a shard in one turn travel as one batch. The batch returns with the results and the appends, so
//! memory is freed on the core that allocated it, and it is then used again.

use std::cell::RefCell;
use std::rc::Rc;

use corestage_shards::mesh::Job;
use corestage_shards::runtime::CoreId;
use corestage_shards::{Append, AppendError, AppendResults, Done, ShardId, Stored};
use slab::Slab;

use super::Router;

const BATCH_APPENDS_MAX: usize = 256;
const SPARE_BATCHES_MAX: usize = 32;

type Callback = Box<dyn FnOnce(Result<Stored, AppendError>)>;

/// One core's batches.
#[derive(Default)]
// A batch stays in the box in which it travels.
#[allow(clippy::vec_box)]
pub(super) struct Batches {
    /// For each batch of this core's, a callback for each of its appends.
    callbacks: RefCell<Slab<Vec<Callback>>>,
    spare: RefCell<Vec<Box<Batch>>>,
    /// Other cores' batches, until the shard has given all their results.
    arrived: RefCell<Slab<Box<Batch>>>,
}

struct Batch {
    origin: CoreId,
    /// Of its callbacks, on that core.
    key: usize,
    shard: ShardId,
    appends: Vec<Append>,
    results: Vec<Option<Result<Stored, AppendError>>>,
    unanswered: usize,
}

impl Router {
    /// Hands an append to its shard with no task. `done` runs on this core.
    pub fn append(
        &self,
        shard: ShardId,
        append: Append,
        done: impl FnOnce(Result<Stored, AppendError>) + 'static,
    ) {
        let owner = self.core_of(shard);
        if owner == self.core() {
            return self.shard(shard).append(append, done);
        }
        self.mesh.gather(
            owner,
            |batch: &Batch| batch.shard == shard && batch.appends.len() < BATCH_APPENDS_MAX,
            || self.empty_batch(shard),
            |batch| {
                batch.appends.push(append);
                self.batches.callbacks.borrow_mut()[batch.key].push(Box::new(done));
            },
        );
    }

    fn empty_batch(&self, shard: ShardId) -> Box<Batch> {
        let spare = self.batches.spare.borrow_mut().pop();
        let mut batch = spare.unwrap_or_else(|| {
            Box::new(Batch {
                origin: self.core(),
                key: self.batches.callbacks.borrow_mut().insert(Vec::new()),
                shard,
                appends: Vec::new(),
                results: Vec::new(),
                unanswered: 0,
            })
        });
        batch.shard = shard;
        batch
    }

    fn store_batch(self: &Rc<Self>, mut batch: Box<Batch>) {
        let (shard, appends) = (self.shard(batch.shard), std::mem::take(&mut batch.appends));
        batch.results.resize(appends.len(), None);
        // One more, so that the batch does not leave without its appends if the shard refuses them all at once.
        batch.unanswered = appends.len() + 1;
        let key = self.batches.arrived.borrow_mut().insert(batch);
        for (index, append) in appends.iter().enumerate() {
            shard.append_borrowed(append, Done::Numbered(self.clone(), key, index));
        }
        self.note_answer(key, |batch| batch.appends = appends);
    }

    fn note_answer(&self, key: usize, note: impl FnOnce(&mut Batch)) {
        let mut arrived = self.batches.arrived.borrow_mut();
        let batch = &mut arrived[key];
        note(batch);
        batch.unanswered -= 1;
        if batch.unanswered == 0 {
            self.mesh.give_back(batch.origin, arrived.remove(key));
        }
    }

    fn finish_batch(&self, mut batch: Box<Batch>) {
        // A callback may make another append.
        let mut callbacks = std::mem::take(&mut self.batches.callbacks.borrow_mut()[batch.key]);
        batch.appends.clear();
        for (callback, result) in callbacks.drain(..).zip(batch.results.drain(..)) {
            callback(result.expect("a batch returns with every result"));
        }
        let mut spare = self.batches.spare.borrow_mut();
        if spare.len() < SPARE_BATCHES_MAX {
            self.batches.callbacks.borrow_mut()[batch.key] = callbacks;
            spare.push(batch);
        } else {
            self.batches.callbacks.borrow_mut().remove(batch.key);
        }
    }
}

impl Job<Router> for Batch {
    fn run(self: Box<Self>, router: &Rc<Router>) {
        match self.origin == router.core() {
            true => router.finish_batch(self),
            false => router.store_batch(self),
        }
    }
}

impl AppendResults for Router {
    fn take(&self, key: usize, index: usize, result: Result<Stored, AppendError>) {
        self.note_answer(key, |batch| batch.results[index] = Some(result));
    }
}
