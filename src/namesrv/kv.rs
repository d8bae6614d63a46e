//! The KV config: namespaces of keys and values, kept in `kvConfig.json`.
//!
//! A change is visible, and acknowledged, only once it is on disk. One that fails leaves no trace.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use corestage_shards::runtime;
use corestage_shards::signal::Semaphore;
use serde::{Deserialize, Serialize};

use crate::durable::{self, LoadError, SaveError};
use crate::protocol::FRAME_BYTES_MAX;
use crate::{json, thread};

/// Any namespace then fits a reply.
const FILE_BYTES_MAX: usize = FRAME_BYTES_MAX / 2;

pub struct KvConfig {
    path: PathBuf,
    saved: RefCell<Arc<Saved>>,
    changing: Semaphore,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct KvFile {
    config_table: BTreeMap<String, BTreeMap<String, String>>,
}

struct Saved {
    file: KvFile,
    /// Each namespace as an answer's body. Every registration is answered with one.
    bodies: BTreeMap<String, Bytes>,
}

impl Saved {
    fn new(file: KvFile) -> Arc<Self> {
        let body = |table| json::to_vec(&BTreeMap::from([("table", table)])).into();
        let namespaces = file.config_table.iter();
        let bodies = namespaces
            .map(|(name, table)| (name.clone(), body(table)))
            .collect();
        Arc::new(Self { file, bodies })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum KvError {
    #[error("the KV config would grow past {FILE_BYTES_MAX} bytes; delete some keys first")]
    Full,
    #[error(transparent)]
    Save(#[from] SaveError),
}

impl KvConfig {
    pub fn load(path: &Path) -> Result<Self, LoadError> {
        let saved =
            durable::load(path, |text| json::from_slice::<KvFile>(text))?.unwrap_or_default();
        Ok(Self {
            path: path.to_owned(),
            saved: RefCell::new(Saved::new(saved)),
            changing: Semaphore::new(1),
        })
    }

    pub fn get(&self, namespace: &str, key: &str) -> Option<String> {
        self.saved
            .borrow()
            .file
            .config_table
            .get(namespace)?
            .get(key)
            .cloned()
    }

    /// As a `KvTable` in JSON. A namespace outlives its last key: that is how brokers learn that no order topic is left.
    pub fn namespace(&self, namespace: &str) -> Option<Bytes> {
        self.saved.borrow().bodies.get(namespace).cloned()
    }

    /// Sets a key, or deletes it if `value` is `None`.
    pub async fn set(
        &self,
        namespace: String,
        key: String,
        value: Option<String>,
    ) -> Result<(), KvError> {
        let _turn = self.changing.acquire().await;
        if self.get(&namespace, &key) == value {
            return Ok(());
        }
        let (saved, path) = (self.saved.borrow().clone(), self.path.clone());
        let save = move || {
            let (mut file, grows) = (saved.file.clone(), value.is_some());
            let table = file.config_table.entry(namespace).or_default();
            match value {
                Some(value) => table.insert(key, value),
                None => table.remove(&key),
            };
            let text = json::to_vec_pretty(&file);
            if grows && text.len() > FILE_BYTES_MAX {
                return Err(KvError::Full);
            }
            durable::save(&path, &text)?;
            Ok(Saved::new(file))
        };
        let saved = runtime::blocking(save).await?;
        thread::discard(self.saved.replace(saved));
        Ok(())
    }
}
