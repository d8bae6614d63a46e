//! Settles transactions.
//!
//! The first resolution claims the transaction before it waits for anything, and one entry both delivers
//! the message and closes the transaction. So that resolution is final, across any crash that keeps it.

use std::ops::Bound;

use super::Shard;
use super::append::{Writer, entry_bytes};
use super::read::Copied;
use crate::error::Result;
use crate::log::entry::{Checks, Held, Meta, NOTE_BYTES_MAX};
use crate::record::{Record, sys_flag};
use crate::state::transactions::Transaction;
use crate::{
    AppendError, LogPosition, OpenTransaction, PhysicalOffset, Resolution, Settlement,
    StoredMessage,
};

impl Shard {
    /// The transaction, if it still waits for a resolution.
    pub fn transaction(&self, id: PhysicalOffset) -> Option<OpenTransaction> {
        let origin = self.position(id)?;
        self.describe(origin, self.state.borrow().transactions.open.get(&origin)?)
    }

    /// The next `count` open transactions after `after`, by id.
    pub fn transactions(
        &self,
        after: Option<PhysicalOffset>,
        count: usize,
    ) -> Vec<OpenTransaction> {
        let start = after.map_or(Bound::Unbounded, |id| Bound::Excluded(id.position()));
        let state = self.state.borrow();
        let open = state.transactions.open.range((start, Bound::Unbounded));
        open.filter_map(|(&origin, transaction)| self.describe(origin, transaction))
            .take(count)
            .collect()
    }

    /// The half message of an open transaction, wherever retention has carried it.
    pub async fn half_message(&self, id: PhysicalOffset) -> Result<Option<StoredMessage>> {
        let Some(origin) = self.position(id) else {
            return Ok(None);
        };
        Ok(self.copy_half(origin).await?.map(StoredMessage::from))
    }

    /// Resolves once the resolution is as safe as the flush mode promises.
    pub async fn settle(&self, id: PhysicalOffset, resolution: Resolution) -> Result<Settlement> {
        let Some(claim) = self
            .position(id)
            .and_then(|origin| self.claim(origin, resolution))
        else {
            return Ok(Settlement::NotOpen);
        };
        let half = if resolution == Resolution::Commit {
            self.copy_half(claim.origin).await?
        } else {
            None
        };
        self.room(
            half.as_ref()
                .map_or(NOTE_BYTES_MAX, |half| entry_bytes(half.record_bytes.len())),
            Writer::Shard,
        )
        .await?;
        // Retention drops a half message that was given up or whose topic is gone.
        if !self
            .state
            .borrow()
            .transactions
            .open
            .contains_key(&claim.origin)
        {
            self.safe().await?;
            return Ok(Settlement::Discarded);
        }
        let settles = Held::Transaction {
            origin: claim.origin,
        };
        let stored = half.and_then(|half| {
            let record = half.record();
            let sys_flag = record.sys_flag & !sys_flag::TRANSACTION | sys_flag::TRANSACTION_COMMIT;
            self.deliver(
                &half,
                Record {
                    sys_flag,
                    prepared_offset: id,
                    ..record
                },
                settles,
            )
        });
        if stored.is_none() {
            self.write(Meta::Discard { settles }, None);
        }
        self.safe().await?;
        Ok(stored.map_or(Settlement::Discarded, Settlement::Delivered))
    }

    /// Logs that the transaction's producer was asked once more.
    pub async fn count_check(&self, id: PhysicalOffset) -> Result<(), AppendError> {
        self.log_checks(id, |checks| Checks {
            count: checks.count.saturating_add(1),
            ..checks
        })
        .await?;
        self.safe().await
    }

    /// Shuts out the producer's resolution, for good once this returns true. False if the transaction is not open.
    pub async fn expire_transaction(&self, id: PhysicalOffset) -> Result<bool, AppendError> {
        let expired = self
            .log_checks(id, |checks| Checks {
                expired: true,
                ..checks
            })
            .await?;
        // Synced in every mode: the copy that follows goes to another log, which a power cut may spare.
        self.durable().await?;
        Ok(expired)
    }

    async fn log_checks(
        &self,
        id: PhysicalOffset,
        change: impl Fn(Checks) -> Checks,
    ) -> Result<bool, AppendError> {
        self.room(NOTE_BYTES_MAX, Writer::Shard).await?;
        let Some(open) = self.transaction(id) else {
            return Ok(false);
        };
        let checks = change(Checks {
            count: open.checks,
            expired: open.expired,
        });
        self.write(
            Meta::Checked {
                origin: id.position(),
                checks,
            },
            None,
        );
        Ok(true)
    }

    /// A half message that is not yet safe has not been answered, so nobody can know of it.
    fn describe(&self, origin: LogPosition, transaction: &Transaction) -> Option<OpenTransaction> {
        (self.is_leading() && !transaction.deciding && origin < self.log.safe()).then(|| {
            OpenTransaction {
                id: self.physical(origin),
                number: transaction.number,
                producer_group: transaction.group.clone(),
                store_time: transaction.since,
                immunity: transaction.immunity,
                checks: transaction.checks.count,
                expired: transaction.checks.expired,
            }
        })
    }

    async fn copy_half(&self, origin: LogPosition) -> Result<Option<Copied>> {
        let copied = self.despite_retention(async || {
            let span = self
                .state
                .borrow()
                .transactions
                .open
                .get(&origin)
                .map(|transaction| transaction.span);
            match span {
                Some(span) => self.copy(span).await.map(Some),
                None => Ok(None),
            }
        });
        let copied = copied.await;
        match &copied {
            Ok(_) => self.note_half(origin, None),
            Err(error) if error.is_fault_of_file() => self.note_half(origin, Some(error)),
            Err(_) => {}
        }
        copied
    }

    fn claim(&self, origin: LogPosition, resolution: Resolution) -> Option<Claim<'_>> {
        let mut state = self.state.borrow_mut();
        let transaction = state.transactions.open.get_mut(&origin)?;
        if transaction.deciding || transaction.checks.expired != (resolution == Resolution::Abandon)
        {
            return None;
        }
        transaction.deciding = true;
        Some(Claim {
            shard: self,
            origin,
        })
    }
}

/// The right to settle a transaction. If that fails, the transaction is open again and will be checked.
struct Claim<'a> {
    shard: &'a Shard,
    origin: LogPosition,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Some(transaction) = self
            .shard
            .state
            .borrow_mut()
            .transactions
            .open
            .get_mut(&self.origin)
        {
            transaction.deciding = false;
        }
    }
}
