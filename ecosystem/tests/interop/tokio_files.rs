//! tokio's file writes in a drain.

use std::path::Path;

use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, shutting_down};
use tokio::io::AsyncWriteExt;

use crate::fixtures::*;
use crate::support::run;

#[test]
fn a_file_that_a_handler_has_left_to_a_task_of_tokios_is_written_whole() {
    let name = format!("upload-{}", std::process::id());
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    run(async {
        let workers = EventLoopGroup::builder().size(1).shutdown_timeout(NEVER);
        let (workers, path) = (workers.with_tokio().build().unwrap(), path.clone());
        let handler = async move |mut channel: TcpChannel| {
            let mut file = tokio::fs::File::create(path).await?;
            channel.write_all(b"ready").await?;
            shutting_down().await;
            file.write_all(b"first").await?;
            // This job covers the pauses between the writes, which a busy machine may stretch.
            let (writing, written) = std::sync::mpsc::channel::<()>();
            tokio::task::spawn_blocking(move || written.recv());
            // The last write is still under way when the file is dropped.
            tokio::spawn(async move {
                let _writing = writing;
                for _ in 0..20 {
                    file.write_all(&pattern(50_000)).await.unwrap();
                }
            });
            Ok(())
        };
        let server = listen(&workers, handler).await;
        read_through(&mut dial(server.local_addr(), b"").await, "ready").await;
        let report = workers.shutdown_gracefully().await;
        assert!(
            report.is_clean() && report.dropped_tokio_tasks() == 0,
            "{report}"
        );
    });
    let written = std::fs::read(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    assert!(written == [b"first".to_vec(), pattern(50_000).repeat(20)].concat());
}
