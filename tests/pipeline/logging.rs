//! The logging stage.

use std::fmt::Debug;

use loopgroup::pipeline::{Idle, Logging};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::fixtures::*;
use crate::support::isolated;

/// Logs the fields of each event that names a stage.
struct Capture(Log);

impl Subscriber for Capture {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.fields().field("stage").is_some()
    }

    fn event(&self, event: &Event<'_>) {
        assert_eq!(*event.metadata().level(), Level::DEBUG);
        let mut fields = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            fields.push(format!("{field}={value:?}"))
        });
        self.0.push(fields.join(" "));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn every_event_and_message_is_logged_and_none_is_changed() {
    isolated(&[], || {
        let log = Log::default();
        tracing::subscriber::set_global_default(Capture(log.clone())).unwrap();
        let (mut channel, _) = start(async |stream, _| {
            lines(stream)
                .idle_event(Idle::All, secs(1))
                .duplex(Logging::new("wire"))
                .run(async |line, ctx| ctx.write(line.to_uppercase()).await)
                .await
        });
        channel.push("hi\n");
        assert_eq!(channel.take(), "HI\n");
        channel.advance(secs(1));
        channel.reset();
        assert_eq!(
            failure(&mut channel).kind(),
            std::io::ErrorKind::ConnectionReset
        );

        let (info, id) = (channel.info(), channel.info().id());
        let active = format!("active: {info:?}");
        let messages = [
            &active,
            r#"read "hi""#,
            r#"write "HI""#,
            "idle: All",
            "error: connection reset",
            "inactive",
        ];
        assert_eq!(
            log.take(),
            messages.map(|message| format!(r#"message={message} stage="wire" channel={id}"#))
        );
    });
}
