//! Typed values attached to a channel.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use crate::panic;
use crate::sync::lock;

pub(crate) type Value = Arc<dyn Any + Send + Sync>;

/// A channel's attributes: at most one value of each type.
///
/// Give each attribute a type of its own. One that must change in place holds a lock or an atomic.
///
/// ```
/// #[derive(Debug, PartialEq)]
/// struct User(String);
///
/// # loopgroup::block_on(async {
/// # let channel = loopgroup::net::UdpChannel::bind("127.0.0.1:0").await?;
/// channel.attributes().insert(User("root".into()));
/// assert_eq!(channel.attributes().get::<User>().as_deref(), Some(&User("root".into())));
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Default)]
pub struct Attributes(OnceLock<Box<Mutex<Vec<Value>>>>);

impl Attributes {
    /// Attaches `value`, and returns the one of its type that it replaces.
    pub fn insert<T: Send + Sync + 'static>(&self, value: T) -> Option<Arc<T>> {
        self.insert_shared(Arc::new(value))?.downcast().ok()
    }

    /// The value of type `T`.
    pub fn get<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let values = lock(self.0.get()?);
        let found = values.iter().find(|value| value.is::<T>())?;
        found.clone().downcast().ok()
    }

    /// Takes the value of type `T` away.
    pub fn remove<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let mut values = lock(self.0.get()?);
        let position = values.iter().position(|value| value.is::<T>())?;
        values.swap_remove(position).downcast().ok()
    }

    pub(crate) fn remove_if(&self, is_unwanted: impl Fn(&dyn Any) -> bool) {
        let Some(values) = self.0.get() else { return };
        let _dropped_after_the_lock: Vec<_> = lock(values)
            .extract_if(.., |value| is_unwanted(&**value))
            .collect();
    }

    pub(crate) fn insert_shared(&self, new: Value) -> Option<Value> {
        let mut values = lock(self.0.get_or_init(Box::default));
        let is_same_type = |old: &Value| (**old).type_id() == (*new).type_id();
        let old = values.iter().position(is_same_type);
        values.push(new);
        Some(values.swap_remove(old?))
    }
}

impl Drop for Attributes {
    fn drop(&mut self) {
        let Some(values) = self.0.get() else { return };
        // A channel may be dropped while its handler unwinds, and a second panic would abort.
        for value in std::mem::take(&mut *lock(values)) {
            panic::contain("the destructor of an attribute", || drop(value));
        }
    }
}

impl fmt::Debug for Attributes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attributes")
            .field("len", &self.0.get().map_or(0, |values| lock(values).len()))
            .finish()
    }
}
