//! The logging stage, and what a pipeline logs by itself.

use std::fmt::Debug;
use std::io;

use loopgroup::pipeline::{Idle, Logging};
use tracing::Level;
use tracing::field::Field;

use crate::fixtures::*;
use crate::support::{isolated, on_log};

/// Logs the fields of each event that comes from a pipeline, and expects it at this level.
fn capture(log: Log, level: Level) {
    on_log(move |event| {
        if event.metadata().target().starts_with("loopgroup::pipeline") {
            assert_eq!(*event.metadata().level(), level);
            let mut fields = Vec::new();
            event.record(&mut |field: &Field, value: &dyn Debug| {
                fields.push(format!("{field}={value:?}"))
            });
            log.push(fields.join(" "));
        }
    });
}

#[test]
fn every_event_and_message_is_logged_and_none_is_changed() {
    isolated(&[], || {
        let log = Log::default();
        capture(log.clone(), Level::DEBUG);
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
        assert_eq!(failure(&mut channel).kind(), io::ErrorKind::ConnectionReset);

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

#[test]
fn the_end_of_input_is_logged_with_its_cause() {
    isolated(&[], || {
        let log = Log::default();
        capture(log.clone(), Level::DEBUG);
        let (mut channel, _) =
            start(async |stream, _| lines(stream).handler(Logging::new("wire")).run(echo).await);
        channel.push_eof();
        let id = channel.info().id();
        assert_eq!(
            log.take()[1],
            format!(r#"message=end of input: Eof stage="wire" channel={id}"#)
        );
    });
}

#[test]
fn of_two_errors_at_one_event_the_first_is_returned_and_the_second_logged() {
    isolated(&[], || {
        let log = Log::default();
        capture(log.clone(), Level::WARN);
        let (mut channel, _) = start(async |stream, _| {
            let pipeline = lines(stream).handler(Refuse("first"));
            pipeline.handler(Refuse("second")).run(echo).await
        });
        assert_eq!(failure(&mut channel).to_string(), "first");
        let info = channel.info();
        assert_eq!(
            log.take(),
            [format!(
                "message=another handler of {info} failed too: second"
            )]
        );
    });
}
