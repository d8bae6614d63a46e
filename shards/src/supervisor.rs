//! Runs a shard's tasks. They end together, when the shard closes or one of them fails.

use std::cell::RefCell;
use std::rc::Rc;

use futures_lite::future::or;

use crate::AppendError;
use crate::env::{Priority, Tasks};
use crate::error::{Result, ShardError};
use crate::signal::Signal;

enum End {
    Closed,
    Failed(ShardError),
}

pub(crate) struct Supervisor {
    tasks: Rc<dyn Tasks>,
    end: RefCell<Option<End>>,
    ended: Signal,
}

impl Supervisor {
    pub fn new(tasks: Rc<dyn Tasks>) -> Rc<Self> {
        Rc::new(Self {
            tasks,
            end: RefCell::new(None),
            ended: Signal::default(),
        })
    }

    /// Runs `task` until it or the shard ends; its error fails the shard. Being dropped at any `.await`
    /// must be safe for it, as it is for anything that survives kill -9.
    pub fn spawn(
        self: &Rc<Self>,
        priority: Priority,
        task: impl Future<Output = Result<()>> + 'static,
    ) {
        let supervisor = self.clone();
        let supervised = async move {
            if let Ok(Err(error)) = supervisor.unless_ended(task).await {
                supervisor.fail(error);
            }
        };
        self.tasks.spawn(priority, Box::pin(supervised));
    }

    pub fn fail(&self, error: ShardError) {
        self.finish(End::Failed(error));
    }

    pub fn close(&self) {
        self.finish(End::Closed);
    }

    fn finish(&self, end: End) {
        self.end.borrow_mut().get_or_insert(end);
        self.ended.notify();
    }

    /// What to answer a write with, once the shard has ended.
    pub fn refusal(&self) -> Option<AppendError> {
        self.end.borrow().as_ref().map(|end| match end {
            End::Closed => AppendError::Stopping,
            End::Failed(_) => AppendError::Failed,
        })
    }

    pub fn error(&self) -> Option<ShardError> {
        match &*self.end.borrow() {
            Some(End::Failed(error)) => Some(error.clone()),
            _ => None,
        }
    }

    pub async fn failure(&self) -> ShardError {
        self.until(|| self.error()).await
    }

    /// The result of `work`, which is not polled again once the shard has ended.
    pub async fn unless_ended<T>(&self, work: impl Future<Output = T>) -> Result<T, AppendError> {
        or(async { Err(self.until(|| self.refusal()).await) }, async {
            Ok(work.await)
        })
        .await
    }

    async fn until<T>(&self, check: impl Fn() -> Option<T>) -> T {
        loop {
            match check() {
                Some(found) => return found,
                None => self.ended.notified().await,
            }
        }
    }
}
