//! Requests about the store as a whole.

use crate::broker::{Answer, Call};
use crate::control;
use crate::protocol::Response;

/// Answers once the expired segments are gone.
pub async fn delete_expired(call: Call) -> Answer {
    control::call(&call.core, |it| async move { it.delete_expired().await }).await?;
    Ok(Response::success())
}

/// Removes the queues and offsets of topics that the broker's table no longer lists.
pub async fn clean_unused_topics(call: Call) -> Answer {
    control::call(&call.core, |it| async move { it.purge_unlisted().await }).await?;
    Ok(Response::success())
}
