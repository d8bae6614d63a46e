//! Requests that end a transaction, or open an expired one again.

use corestage_shards::Resolution;
use corestage_shards::record::sys_flag;

use super::{Answer, Call};
use crate::broker::TransactionId;
use crate::model::MessageId;
use crate::protocol::{Refusal, Response};

pub async fn end(
    Call {
        broker, who, frame, ..
    }: Call,
) -> Answer {
    let resolution = match frame.required("commitOrRollback")? {
        sys_flag::TRANSACTION_COMMIT => Resolution::Commit,
        sys_flag::TRANSACTION_ROLLBACK => Resolution::Rollback,
        // The producer does not know yet, and will be asked again.
        0 => return Ok(Response::success()),
        other => {
            return Err(Refusal::system_error(format_args!(
                "commitOrRollback is {other}, not 0, 8 or 12"
            )));
        }
    };
    let id = TransactionId {
        offset: frame.required("commitLogOffset")?,
        number: frame.required("tranStateTableOffset")?,
        producer_group: frame.required("producerGroup")?,
    };
    broker.end_transaction(&who, id, resolution).await?;
    Ok(Response::success())
}

pub async fn resume(
    Call {
        broker, who, frame, ..
    }: Call,
) -> Answer {
    broker
        .resume_transaction(&who, frame.required::<MessageId>("msgId")?)
        .await?;
    Ok(Response::success())
}
