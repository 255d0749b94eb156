//! What the library logs through `tracing`.

use std::fmt::Debug;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber, field::Field};

/// Gives each later event of the whole process to `hear`. A process can call this only once.
pub fn on_log(hear: impl Fn(&Event<'_>) + Send + Sync + 'static) {
    tracing::subscriber::set_global_default(Listener(hear)).unwrap();
}

/// The values of an event's fields, which begin with its message.
pub fn text_of(event: &Event<'_>) -> String {
    let mut text = String::new();
    event.record(&mut |_: &Field, value: &dyn Debug| text += &format!("{value:?}"));
    text
}

struct Listener<F>(F);

impl<F: Fn(&Event<'_>) + 'static> Subscriber for Listener<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, event: &Event<'_>) {
        self.0(event);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        unreachable!("spans are not enabled")
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
