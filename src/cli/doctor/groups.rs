//! The consumer groups that a store holds.

use super::{Check, Finding, split_remedy};
use crate::config::BrokerConfig;
use crate::metadata::Catalog;

const GROUPS: Check = Check("groups");

pub(super) fn examine(config: &BrokerConfig) -> Vec<Finding> {
    let warn = |text: String| {
        let (detail, remedy) = split_remedy(&text);
        GROUPS.warn(detail, remedy)
    };
    match Catalog::read_saved(&config.metadata_dir()) {
        Ok(catalog) => catalog
            .groups_without_retries()
            .map(|fault| warn(fault.to_string()))
            .collect(),
        Err(error) => vec![warn(error.to_string())],
    }
}
