//! The keys, sharded by loop.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use loopgroup::EventLoop;

use crate::resp::Reply;

type Shard = HashMap<Bytes, Bytes>;

thread_local! {
    /// A loop is one thread for life, so this is that loop's shard.
    static SHARD: RefCell<Shard> = RefCell::default();
}

#[derive(Clone)]
pub(crate) struct Store {
    owners: Arc<[EventLoop]>,
    hasher: RandomState,
}

impl Store {
    pub(crate) fn new(owners: &[EventLoop]) -> Self {
        Self {
            owners: owners.into(),
            hasher: RandomState::new(),
        }
    }

    pub(crate) async fn get(&self, key: Bytes) -> io::Result<Reply> {
        self.on_shard(key, |shard, key| Reply::Bulk(shard.get(&key).cloned()))
            .await
    }

    pub(crate) async fn set(&self, key: Bytes, value: Bytes) -> io::Result<Reply> {
        self.on_shard(key, move |shard, key| {
            insert(shard, &key, &value);
            Reply::Status("OK")
        })
        .await
    }

    pub(crate) async fn increment(&self, key: Bytes) -> io::Result<Reply> {
        self.on_shard(key, |shard, key| {
            let old = shard.get(&key).map_or(Some(0), |text| {
                str::from_utf8(text).ok()?.parse::<i64>().ok()
            });
            let Some(new) = old.and_then(|old| old.checked_add(1)) else {
                return Reply::Error("value is not an integer or out of range".into());
            };
            insert(shard, &key, new.to_string().as_bytes());
            Reply::Integer(new)
        })
        .await
    }

    pub(crate) async fn delete(&self, key: Bytes) -> io::Result<Reply> {
        self.on_shard(key, |shard, key| {
            Reply::Integer(shard.remove(&key).is_some().into())
        })
        .await
    }

    /// Runs `operation` on the loop that owns `key`.
    async fn on_shard(
        &self,
        key: Bytes,
        operation: impl FnOnce(&mut Shard, Bytes) -> Reply + Send + 'static,
    ) -> io::Result<Reply> {
        let owner = &self.owners[self.hasher.hash_one(&key) as usize % self.owners.len()];
        let run = || SHARD.with_borrow_mut(|shard| operation(shard, key));
        Ok(if owner.in_event_loop() {
            run()
        } else {
            owner.submit(run).await?
        })
    }
}

/// Copies, because a decoded word shares the whole buffer that it was read into.
fn insert(shard: &mut Shard, key: &[u8], value: &[u8]) {
    shard.insert(Bytes::copy_from_slice(key), Bytes::copy_from_slice(value));
}
