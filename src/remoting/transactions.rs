//! Requests that end a transaction, or open an expired one again.

use std::rc::Rc;

use corestage_shards::Resolution;
use corestage_shards::record::sys_flag;

use super::{Answer, Call};
use crate::broker::{Broker, TransactionId};
use crate::model::{ErrorKind, Result};
use crate::protocol::{Refusal, Response, ResponseCode};

pub async fn end(broker: Rc<Broker>, call: Call) -> Answer {
    let resolution = match call.required("commitOrRollback")? {
        sys_flag::TRANSACTION_COMMIT => Resolution::Commit,
        sys_flag::TRANSACTION_ROLLBACK => Resolution::Rollback,
        // The producer does not know yet, and will be asked again.
        0 => return on_master(broker.require_master()),
        other => {
            return Err(Refusal::system_error(format_args!(
                "commitOrRollback is {other}, not 0, 8 or 12"
            )));
        }
    };
    let id = TransactionId {
        offset: call.required("commitLogOffset")?,
        number: call.required("tranStateTableOffset")?,
        producer_group: call.required("producerGroup")?,
    };
    on_master(broker.end_transaction(&call.who, id, resolution).await)
}

fn on_master(ended: Result<()>) -> Answer {
    match ended {
        Ok(()) => Ok(Response::success()),
        // As RocketMQ's slave answers it.
        Err(error) if error.kind == ErrorKind::NotMaster => {
            Err(Refusal::new(ResponseCode::SLAVE_NOT_AVAILABLE, error))
        }
        Err(error) => Err(error.into()),
    }
}

pub async fn resume(broker: Rc<Broker>, call: Call) -> Answer {
    let id = call.required("msgId")?;
    broker.resume_transaction(&call.who, id).await?;
    Ok(Response::success())
}
