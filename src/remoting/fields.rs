//! The fields that many requests share.

use std::borrow::Cow;

use corestage_shards::{Group, QueueKey, Topic};
use smol_str::SmolStr;

use super::Call;
use crate::protocol::FieldError;

impl Call {
    pub(super) fn group(&self, key: &'static str) -> Result<Group, FieldError> {
        Ok(Group::new(&self.frame.required::<Cow<str>>(key)?))
    }

    pub(super) fn topic(&self) -> Result<Topic, FieldError> {
        Ok(Topic::new(&self.frame.required::<Cow<str>>("topic")?))
    }

    pub(super) fn queue(&self) -> Result<QueueKey, FieldError> {
        Ok(QueueKey {
            topic: self.topic()?,
            id: self.frame.required("queueId")?,
        })
    }

    /// Clients and tools send a blank for "any" or "none".
    pub(super) fn name_if_any(&self, key: &'static str) -> Result<Option<SmolStr>, FieldError> {
        let name: Option<SmolStr> = self.frame.optional(key)?;
        Ok(name.filter(|name| !name.trim().is_empty()))
    }

    pub(super) fn group_if_any(&self, key: &'static str) -> Result<Option<Group>, FieldError> {
        Ok(self.name_if_any(key)?.as_deref().map(Group::new))
    }

    /// A flag that is off unless it is given.
    pub(super) fn is_set(&self, key: &'static str) -> Result<bool, FieldError> {
        Ok(self.frame.optional(key)? == Some(true))
    }
}
